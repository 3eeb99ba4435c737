"""The part of write.py that uses the release's planner: a tuning file with every kind of choice that it could store."""

from dataclasses import replace

from mxgen.plan.gemm.catalogue import example_problem
from mxgen.tune.store import add_choices

from mxgen.formats import OUTPUTS, get_format
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.gemm.select import SPLITS, candidates, plan_gemm
from mxgen.targets import TARGETS, Machine

PLAIN = {"variant": "", "streams": False, "overlaps": False, "k_ways": 1}


def call(target, a, w, m, n, **options):
    return {"target": target, "a": a, "w": w, "m": m, "n": n, **options}


CALLS = [
    call("sm_90", "fp8_row", "fp8_row", 16, 512),
    call("sm_90", "fp8_row", "fp8_row", 2048, 2560),
    call("sm_90", "fp8_tensor", "fp8_tensor", 512, 512, precision="fast_accum", out="fp32"),
    call("sm_90", "fp8_1x128", "fp8_128x128", 512, 512, column_major_scales=True),
    call("sm_90", "bf16", "mxfp4", 2, 512),
    call("sm_90", "bf16", "mxfp4", 16, 512),
    call("sm_90", "bf16", "mxfp4", 512, 512),
    call("sm_90", "bf16", "mxfp4", 4096, 8192),
    call("sm_90", "bf16", "mxfp4", 64, 512, grouping="m", groups=4),
    call("sm_90", "bf16", "bf16", 16, 512),
    call("sm_90", "mxfp8", "mxfp8", 4096, 8192, precision="fast"),
    call("sm_90", "mxfp4", "mxfp4", 2048, 2560),
    call("sm_90", "mxfp8", "mxfp8", 512, 512, portable=True),
    call("sm_80", "mxfp8", "mxfp4", 64, 512),
    call("sm_100", "mxfp8", "mxfp8", 128, 512),
    call("sm_120", "nvfp4", "nvfp4", 128, 512),
]


def posed(call):
    a, w, out = get_format(call["a"]), get_format(call["w"]), OUTPUTS[call.get("out", "bf16")]
    options = {name: call[name] for name in ("precision", "grouping", "groups") if name in call}
    problem = example_problem(a, w, call["m"], call["n"], call["k"], out=out, **options)
    if call.get("column_major_scales"):
        problem = replace(problem, a=replace(problem.a, scale_strides=(0, 1, problem.m)))
    return problem, Machine(TARGETS[call["target"]], call["sms"], call.get("portable", False))


def traits(call, tiling):
    """What an entry is an example of."""
    by_family = {(tiling.family, name, getattr(tiling, name)) for name in PLAIN}
    by_family |= {(tiling.family, "splits", tiling.splits > 1), (tiling.family, tiling.streams, tiling.overlaps)}
    by_value = {("splits", tiling.splits), ("cluster", tiling.cluster_m, tiling.cluster_n)}
    return by_family | by_value | {(call["target"], call["a"], call["w"]), *call}


def write(path):
    """Returns each entry's call, and how the release launched it."""
    plans, covered, stored = {}, set(), set()

    def next_call(call):
        """Each entry has its own K, and so its own key. The choices leave out the untuned one."""
        call = call | {"sms": TARGETS[call["target"]].typical_sms, "k": 8192 + 512 * (len(plans) + 1)}
        untuned = candidates(*posed(call))[0]
        return call, [each for each in candidates(*posed(call), wide=True) if each != untuned]

    def store(call, tiling):
        problem, machine = posed(call)
        key, tile = tuned.key_for(problem, machine), f"{tiling.m}x{tiling.n}x{tiling.k}"
        add_choices(path, {key: tiling})
        launches = plan_gemm(problem, machine).launches
        assert launches == plan_gemm(problem, machine, tiling).launches
        matmul = next(launch for launch in launches if f"_{tile}" in launch.kernel.name)
        geometry = {"cluster": matmul.kernel.cluster, "threads": matmul.kernel.threads, "grid": matmul.grid}
        plans[key] = {"call": call, "tile": tile, "launches": len(launches), "kernel": matmul.kernel.name, **geometry}
        covered.update(traits(call, tiling))
        stored.add((call["a"], call["w"], tiling))

    for base in CALLS:
        while True:
            call, tilings = next_call(base)
            best = max(tilings, key=lambda tiling: len(traits(call, tiling) - covered))
            if traits(call, best) <= covered:
                break
            new = traits(call, best) - covered
            store(call, best)
            # A twin without the option shows whether the option still has an effect.
            for name in (name for name in PLAIN if (best.family, name, getattr(best, name)) in new):
                call, tilings = next_call(base)
                twin = replace(best, **{name: PLAIN[name]})
                if twin in tilings and (call["a"], call["w"], twin) not in stored:
                    store(call, twin)

    assert {(family, "variant", "") for family in FAMILIES} | {("splits", count) for count in SPLITS} <= covered
    path.with_name(f".{path.name}.lock").unlink()
    return plans
