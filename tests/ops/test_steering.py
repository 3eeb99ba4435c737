"""A spec's `n`, `k`, `tile` and `schedule` are obeyed, or refused with values that would work."""

import json
import pickle
import re
import warnings
from dataclasses import fields

import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.op import call_program
from mxgen.plan.gemm.config import MAX_STAGES
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.gemm.select import candidates, choose
from mxgen.plan.variants import large_problem, spec_kernels
from mxgen.spec import load_spec
from mxgen.spec.keys import FAMILY_NAMES, SCHEDULE_KEYS
from mxgen.spec.schedule import read_schedule
from mxgen.targets import TARGETS, Machine
from mxgen.verify import spec_check
from mxgen.verify.cases import gemm_trial
from tests.emulator import emulated
from tests.support.multiplying import assert_exact, integers, offsets, placed, same_bits
from tests.support.watching import watching

PACKED = {"a": "bf16", "b": "mxfp4", "target": "sm_90"}
FP8 = {"format": "fp8_row", "target": "sm_90"}
CPU = torch.device("cpu")

pytestmark = pytest.mark.filterwarnings("ignore:With .* every call copies")


@pytest.fixture(autouse=True)
def native(monkeypatch):
    monkeypatch.delenv("MXGEN_PORTABLE", raising=False)


def test_the_keys_are_the_families_and_their_options():
    options = {each.name for family in FAMILIES.values() for each in fields(family.config_type) if each.init}
    assert set(SCHEDULE_KEYS) == options - {"m", "n", "k", "cluster_m", "cluster_n"} | {"cluster"}
    assert set(FAMILY_NAMES) == set(FAMILIES) and SCHEDULE_KEYS["stages"].values["maximum"] == MAX_STAGES


def test_a_schedule_is_read_for_all_targets_or_for_each():
    pins = {"Split-K": "4", "family": "WGMMA", "cluster": "2x1", "stages": "auto", "swap_ab": "no"}
    spec = load_spec(FP8 | {"schedule": pins, "n": 1_048_576})
    expected = (("family", "wgmma"), ("cluster", (2, 1)), ("split_k", 4), ("swap_ab", False))
    assert spec.pins_for(TARGETS["sm_80"]) == expected == read_schedule(spec.schedules[0][1].text).pins
    assert pickle.loads(pickle.dumps(spec)) == spec and (spec.n, spec.k) == (1_048_576, None)
    own = load_spec(FP8 | {"schedule": {9.0: {"stages": 3}, "sm_80": "auto"}})
    assert [(target, schedule.pins) for target, schedule in own.schedules] == [("sm_90", (("stages", 3),))]
    assert load_spec(FP8 | {"schedule": "auto"}) == load_spec(FP8 | {"schedule": {}}) == load_spec(FP8)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"n": 0}, "n: got 0, expected an integer from 1 to"),
        ({"k": "many"}, "k: got 'many', expected an integer"),
        ({"k": 33}, "k: got 33, expected a number of elements that fills whole bytes"),
        ({"n": 33, "epilogue": "swiglu"}, "n: got 33, expected an even number"),
        ({"op": "grouped_gemm", "grouping": "k", "k": 64}, "k: got 64, expected no k with grouping k"),
        ({"op": "moe", "n": 64}, "n: this key is for op gemm or grouped_gemm"),
        ({"schedule": {"stage": 3}}, r"unknown key 'stage' \(did you mean 'stages'"),
        ({"schedule": {"stages": 1}}, "schedule.stages: got 1, expected an integer from 2 to 16"),
        ({"schedule": {"cluster": [2, 1, 1]}}, "schedule.cluster: got .*, expected the blocks along M and N"),
        ({"schedule": {"family": "wgma"}}, r"schedule.family: got 'wgma' \(did you mean 'wgmma'"),
        ({"schedule": {"stream_k": True}}, "schedule.stream_k: got it with no family"),
        ({"schedule": {"sm_75": {"stages": 3}}}, "schedule: got 'sm_75', expected one of sm_80"),
        ({"schedule": {"family": "gemv", "stages": 3}}, "expected no stages .*: it loads straight into registers"),
        ({"schedule": {"family": "gemv", "split_k": 2}}, "schedule.split_k: got 2, expected 1 on sm_90"),
        ({"schedule": {"split_k": 2}, "batch_invariant": True}, "expected 1 .*: K is not split .* batch_invariant"),
    ],
)
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(mxgen.SpecError, match=message):
        mxgen.load(PACKED | keys)


def refusal(keys):
    with pytest.raises(mxgen.SpecError) as caught:
        mxgen.load(keys)
    return str(caught.value)


@pytest.mark.parametrize(
    ("keys", "name", "value"),
    [
        (PACKED, "family", "wgmma"),
        (PACKED | {"tile": [64, 256, 128], "schedule": {"family": "wgmma_packed"}}, "stages", 2),
        (FP8 | {"tile": [128, 256, 128]}, "stages", 9),
        (FP8 | {"tile": [128, 256, 128]}, "cluster", [2, 2]),
        (FP8 | {"schedule": {"family": "wgmma"}}, "ping_pong", True),
    ],
)
def test_a_refused_schedule_offers_values_that_work(keys, name, value):
    def pinning(value):
        return keys | {"schedule": keys.get("schedule", {}) | {name: value}}

    message = refusal(pinning(value))
    assert message.startswith(f"spec: schedule.{name}: got ")
    offered = re.findall(r"\[.*?\]|\w+", re.search("expected (?:one of )?(.*?)(?: on sm_90|:)", message)[1])
    for each in set(offered) - {"or", "to"}:
        mxgen.load(pinning(each))


@pytest.mark.parametrize(
    ("keys", "tile", "rule"),
    [
        (FP8, [20, 128, 128], lambda m, n, k: m in (64, 128, 192, 256)),
        (FP8, [16, 100, 128], lambda m, n, k: n in (64, 128, 192, 256)),
        (PACKED | {"schedule": {"family": "gemv"}}, [3, 16, 1024], lambda m, n, k: m in (1, 2, 4) and m * k == 4096),
    ],
)
def test_the_tiles_that_a_refusal_offers_keep_the_rule_that_it_gives(keys, tile, rule):
    reason, _, offered = refusal(keys | {"tile": tile}).partition(". The nearest tiles that fit are ")
    tiles = json.loads(f"[{offered}]")
    assert "must be" in reason and not rule(*tile) and len(tiles) == 3
    for each in tiles:
        assert rule(*each) and mxgen.load(keys | {"tile": each})


def test_a_refusal_names_the_line(tmp_path):
    (tmp_path / "odd.yaml").write_text("format: fp8_row\ntarget: sm_90\nschedule: {family: tcgen05}\n")
    assert re.search(r"odd\.yaml:3: schedule\.family: got tcgen05", refusal(tmp_path / "odd.yaml"))


def test_a_pinned_split_keeps_to_the_work_and_to_the_workspace():
    op = mxgen.load(FP8 | {"schedule": {"split_k": 8}})
    for k, splits in ((8192, 8), (1024, 8), (384, 3), (64, 1)):
        assert op.launches((16, 512, k))[0].arguments["split_k"] == splits
    with pytest.raises(mxgen.SpecError, match=r"split_k: got 8, .* partial sums take 1024 MiB"):
        op.launches("4096x8192x8192")
    with pytest.raises(mxgen.SpecError, match="not split for stacks"):
        op.launches("2x16x512x8192")


def test_a_batch_invariant_schedule_keeps_one_kernel():
    """The few-rows kernels each add along K in an order of their own."""
    op = mxgen.load(PACKED | {"schedule": {"family": "gemv"}, "batch_invariant": True})
    assert len({op.launches((m, 4096, 4096))[0].name for m in (1, 2, 4, 64)}) == 1


def test_a_choice_that_copies_the_weights_says_so():
    keys, shape = PACKED | {"tile": [128, 128, 64]}, "16x8192x8192"
    with pytest.warns(mxgen.MxgenWarning, match=r"tile \[128, 128, 64\], every call copies .* choose wgmma_packed"):
        assert mxgen.load(keys).launches(shape).choices[0].copies_weights
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert mxgen.load(keys | {"schedule": {"family": "wgmma_packed"}}).launches(shape).workspace_bytes == 0
        assert mxgen.load(keys).launches("8192x8192x8192").choices[0].copies_weights  # as it would anyway


STEERED = [
    (FP8 | {"tile": [16, 128, 128], "schedule": {"stages": 2}}, "wgmma", {"swap_ab": True}),
    (FP8 | {"tile": [64, 64, 128], "schedule": {"cluster": [2, 1], "split_k": 3}}, "wgmma", {"cluster_m": 2}),
    (PACKED | {"schedule": {"family": "wgmma_packed", "stages": 3}, "n": 136, "k": 704}, "wgmma", {}),
    (PACKED | {"schedule": {"family": "gemv"}, "k": 704}, "gemv", {}),
    (FP8 | {"schedule": {"family": "mma", "stages": 5}, "n": 136}, "mma", {}),
    ({"format": "mxfp8", "target": "sm_100", "schedule": {"stages": 2}, "k": 704}, "tcgen05", {}),
]


def run_steered(keys, family, options, place):
    op, schedule = mxgen.load(keys | {"out_dtype": "fp32"}), keys["schedule"]
    a, w = integers(op.spec.a.format_name, 21, 704), integers(op.spec.b.format_name, 136, 704, seed=1)
    with watching() as launches:
        assert_exact(op(placed(a, place), placed(w, place)), reference.matmul(a, w))
    matmul = launches[0]
    plan, arguments = matmul.kernel.plan, {param.name: value for param, value in matmul.bound()}
    assert matmul.kernel.template == f"gemm/{family}/kernel.cu.j2" and options.items() <= plan.config.options.items()
    assert list(plan.config.tile) == keys.get("tile", list(plan.config.tile))
    assert "split_k" not in schedule or arguments["split_k"] == schedule["split_k"]
    assert "stages" not in schedule or f"int STAGES = {schedule['stages']};" in render(matmul.kernel)
    for axis in "nk":
        assert (axis in keys) == (f"static constexpr int {axis} = " in render(matmul.kernel)) == (axis not in arguments)
    assert {each.kernel for each in launches} <= set(spec_kernels(op.spec, matmul.kernel.target))


@pytest.mark.parametrize(("keys", "family", "options"), STEERED)
def test_the_kernel_that_runs_obeys(keys, family, options):
    with emulated(keys["target"]) as place:
        run_steered(keys, family, options, place)


@pytest.mark.gpu
@pytest.mark.parametrize(("keys", "family", "options"), STEERED)
def test_the_kernel_that_runs_obeys_on_the_gpu(keys, family, options, device):
    if torch.cuda.get_device_capability() != TARGETS[keys["target"]].capability:
        pytest.skip(f"is for {keys['target']}")
    run_steered(keys, family, options, device)


@pytest.mark.gpu
@pytest.mark.timeout(180)
@pytest.mark.parametrize(("a", "w"), [("fp8_1x128", "fp8_128x128"), ("bf16", "mxfp4"), ("mxfp4", "mxfp4")])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (5760, 2880), (8192, 512)])
def test_constant_sizes_change_no_bit_on_the_gpu(a, w, n, k, device):
    def operand(format, rows):
        x = torch.randn(rows, k, dtype=torch.bfloat16, device=device)
        return x if format == "bf16" else mxgen.quantize(x, format)

    op, weights = mxgen.load({"a": a, "b": w, "n": n, "k": k}), operand(w, n)
    for m in (1, 16, 200, 4096):
        x = operand(a, m)
        assert same_bits(op(x, weights), mxgen.gemm(x, weights)), m


def test_constant_sizes_reach_the_passes_and_compile():
    spec = load_spec(PACKED | {"n": 1024, "k": 16384, "epilogue": "swiglu"})
    matmul, finish = call_program(spec, "4x1024x16384").kernels[:1], call_program(spec, "64x1024x16384").kernels[-1:]
    assert finish[0].name.startswith("finish_")
    for kernel in (*matmul, *finish):
        binary = compile_source(render(kernel), kernel.target.arch)
        assert kernel.name.endswith("_n1024_k16384") and (binary.entries, binary.spill_bytes) == ([kernel.name], 0)


def test_the_op_refuses_other_sizes():
    x, offs = torch.zeros(4, 64, dtype=torch.bfloat16), offsets([1, 4], CPU)
    op = mxgen.load({"format": "bf16", "n": 8, "k": 64})
    grouped = mxgen.load({"op": "grouped_gemm", "format": "bf16", "n": 8, "out_format": "mxfp8"})
    assert op(x, x.new_zeros(8, 64)).shape == grouped(x, x.new_zeros(2, 8, 64), offs).shape == (4, 8)
    for call, message in [
        (lambda: op(x, x), "w: got N = 4, expected 8, which is the spec's n"),
        (lambda: op(x[:, :32], x.new_zeros(8, 32)), "w: got K = 32, expected 64"),
        (lambda: op(x[:0], x), "w: got N = 4"),
        (lambda: grouped(x, x.new_zeros(2, 4, 64), offs), "w: got N = 4"),
        (lambda: op.launches("4x8x32"), "shape: got '4x8x32', expected K = 64"),
    ]:
        with pytest.raises(mxgen.ArgumentError, match=message):
            call()


def test_a_steered_op_compiles_into_one_graph():
    op = mxgen.load({"format": "bf16", "n": 8, "k": 64, "schedule": {"stages": 3}})
    x, w = torch.randn(4, 64, dtype=torch.bfloat16), torch.randn(8, 64, dtype=torch.bfloat16)
    assert torch.equal(torch.compile(lambda x: op(x, w), fullgraph=True, backend="aot_eager")(x), mxgen.gemm(x, w))


def test_the_check_keeps_to_constant_sizes():
    op = mxgen.load({"format": "mxfp8", "n": 80, "k": 96, "epilogue": "gate * up * c", "inputs": {"c": "column"}})
    assert set(spec_check.run(op, CPU)) == {None}


def test_a_built_cache_has_the_kernels_that_go_on_trial():
    machine = Machine.typical(TARGETS["sm_100"])
    spec = load_spec({"format": "mxfp8", "n": 8192, "k": 8192, "schedule": {"stages": 3}})
    problem, listed = large_problem(spec, machine.target), set(spec_kernels(spec, machine.target))
    for config in candidates(problem, machine)[:2]:
        assert set(gemm_trial(problem, machine, config).program.kernels) <= listed
    assert choose(problem, machine).stages == 3
