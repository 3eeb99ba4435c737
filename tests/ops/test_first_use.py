"""A Blackwell kernel serves nobody until it has passed its trial. The child process runs the emulator here."""

import os
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from mxgen import reference
from mxgen.errors import DeviceError, MxgenWarning
from mxgen.formats import BF16, E4M3, FP32, get_format
from mxgen.ops.cast import quantize
from mxgen.ops.dispatch import PREPARED, device_for
from mxgen.ops.gemm import gemm
from mxgen.ops.gemm.call import _planner
from mxgen.ops.qtensor import to_reference
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import candidates, plan_gemm
from mxgen.runtime import isolated
from mxgen.targets import TARGETS
from mxgen.verify import cases as trials
from mxgen.verify import first_use as proving
from tests.emulator import emulated
from tests.kernels.test_mma import assert_product, operand, tensor
from tests.support.proving_rig import EmulatorRig
from tests.support.routing import assert_layer_exact, exact_layer

WRONG = ("INSTRUCTION | scale % 4 << 29", "INSTRUCTION")
CRASHING = ("{tile.out_batch, m + row, n}", "{tile.out_batch, m + row, n - 64}")
HANGING = ("    admit_next_kernel();  //", "    while (p.m) {}  //")


@pytest.fixture(autouse=True)
def children(monkeypatch, tmp_path):
    """The programs that were sent to a child, starting from no verdicts."""
    sent = []

    def counted(rig, program, contents):
        sent.append(program)
        return isolated.run_isolated(rig, program, contents)

    monkeypatch.setenv("MXGEN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(proving, "run_isolated", counted)
    monkeypatch.setattr(proving, "_failed", set())
    monkeypatch.setattr(isolated, "RUN_SECONDS", 120.0)  # the emulator is slow on a busy machine
    return sent


@pytest.fixture
def chip(monkeypatch):
    """Emulates a target whose kernels have one piece of text replaced, in this process and in the child."""

    def emulate(target, damage=("", ""), **options):
        rig = EmulatorRig(damage, **options)
        monkeypatch.setattr(proving, "rig_for", lambda device: rig)
        return emulated(target, render=rig.render)

    return emulate


def multiply(place, name="mxfp8", m=9):
    """With fewer rows, the portable kernel for them could serve."""
    a, w = operand(name, m, 128), operand(name, 40, 128)
    assert_product(gemm(tensor(a, place), tensor(w, place), out_dtype=torch.float32), a, w)


def family_used(place):
    problem = example_problem(get_format("mxfp8"), get_format("mxfp8"), 9, 40, 128, out=FP32)
    templates = [kernel.template for kernel in _planner(device_for(place), problem)(problem).kernels]
    return next(template for template in templates if template != "gemm/passes/convert.cu.j2")


def restart():
    """Forgets what a new process would not know."""
    proving._failed.clear()
    PREPARED.clear()


def test_a_sound_kernel_is_tried_once(chip, children):
    with chip("sm_100") as place, warnings.catch_warnings():
        warnings.simplefilter("error", MxgenWarning)
        multiply(place)
        restart()
        multiply(place, m=11)
        assert family_used(place) == "gemm/tcgen05/kernel.cu.j2"
    assert len(children) == 1


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(WRONG, "elements are wrong"), (CRASHING, "it crashed"), (HANGING, "did not end within 0.5 s")],
    ids=["wrong", "crashing", "hanging"],
)
def test_a_broken_kernel_gives_way_to_the_portable_one(chip, children, monkeypatch, damage, reason):
    if damage is HANGING:
        monkeypatch.setattr(isolated, "RUN_SECONDS", 0.5)
    with chip("sm_100", damage, cpu_seconds=2 * (damage is HANGING)) as place:
        for _ in range(2):
            with pytest.warns(MxgenWarning, match=f"tcgen05.*portable.*{reason}.*report.*mxgen doctor") as caught:
                multiply(place)
                multiply(place, "nvfp4")
                assert family_used(place) == "gemm/mma/kernel.cu.j2"
            assert len(caught) == 1
            restart()
    assert len(children) == 1


def test_a_broken_block_scaled_mma_gives_way(chip):
    damage = ".e4m3.e4m3.f32.ue8m0", ".e5m2.e4m3.f32.ue8m0"
    with chip("sm_120", damage) as place, pytest.warns(MxgenWarning, match="mma_scaled.*elements are wrong"):
        multiply(place)


@pytest.mark.parametrize(("name", "broken"), [("nvfp4", False), ("mxfp6_e2m3", False), ("mxfp4", True)])
def test_casts_prove_their_conversions(chip, children, name, broken):
    x = torch.linspace(-9, 9, 3 * 64).view(3, 64).bfloat16()
    damage = ("e2m1x2.f32 codes, %1, %2", "e2m1x2.f32 codes, %2, %1") if broken else ("", "")
    with chip("sm_120", damage), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = to_reference(quantize(x, name, scale_layout="swizzled"))
        quantize(x, "mxfp8")
    assert np.array_equal(got.data, reference.quantize(x.float().numpy(), name).data)
    assert (len(children), sum("FP4 and FP6 cast" in str(each.message) for each in caught)) == (1, broken)


UNKNOWN = replace(TARGETS["sm_86"], name="sm_88", arch="sm_88", known=False)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8_tensor", "fp8_128x128"])
def test_an_unknown_chip_tries_its_portable_kernels_once(chip, children, name):
    x = torch.linspace(-9, 9, 3 * 128).view(3, 128).bfloat16()
    with chip(UNKNOWN), warnings.catch_warnings():
        warnings.simplefilter("error", MxgenWarning)
        for _ in range(2):
            q = quantize(x, name)
            assert_product(gemm(x, q, out_dtype=torch.float32), to_reference(x), to_reference(q))
            restart()
    assert [program.kernels[-1].template.startswith("gemm/") for program in children] == [False, True]


def test_an_unknown_chip_that_fails_its_trial_serves_nothing(chip, children):
    with chip(UNKNOWN, ("a_factor * column.w_factor", "a_factor + column.w_factor")) as place:
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"portable kernels did not pass.*elements are wrong"):
                multiply(place)
    assert len(children) == 1


def test_a_layer_of_experts_tries_both_its_matmuls(chip, children):
    with chip("sm_100") as place, warnings.catch_warnings():
        warnings.simplefilter("error", MxgenWarning)
        assert_layer_exact(exact_layer("mxfp8", "mxfp8", tokens=40, gated=False), place)  # too many for gemv
    assert [program.kernels[0].template for program in children] == ["gemm/tcgen05/kernel.cu.j2"] * 2


def test_a_layer_whose_matmul_fails_its_trial_takes_the_portable_ones(chip):
    with chip("sm_100", WRONG) as place, pytest.warns(MxgenWarning, match="tcgen05"):
        assert_layer_exact(exact_layer("mxfp8", "mxfp8"), place)


def test_an_unknown_chip_tries_a_whole_layer(chip, children):
    call = exact_layer("mxfp4", "fp8_row")
    with chip(UNKNOWN) as place:
        assert_layer_exact(call, place)
    assert [program.kernels[-1].template for program in children] == ["moe/combine.cu.j2"]
    with (
        chip(UNKNOWN, ("sums[1] = fmaf(weight", "sums[1] = fmaf(-weight"), name="a faulty chip") as place,
        pytest.raises(DeviceError, match="elements are wrong"),
    ):
        assert_layer_exact(call, place)


def test_verdicts_are_not_shared_between_sources_devices_or_compilers(chip, children, monkeypatch):
    def crash(rig, program, contents):
        children.append(program)
        raise DeviceError("it crashed")

    def trials_so_far(target="sm_100", **options):
        restart()
        with chip(target, **options) as place, pytest.warns(MxgenWarning):
            family_used(place)
        return len(children)

    monkeypatch.setattr(proving, "run_isolated", crash)
    assert [trials_so_far(), trials_so_far(), trials_so_far(name="another driver")] == [1, 1, 2]
    monkeypatch.setattr(proving, "nvrtc_version", lambda: "99.0")
    assert trials_so_far() == 3
    monkeypatch.setattr(proving, "render", lambda kernel: "another source")
    assert trials_so_far() == 4


def test_a_child_that_cannot_start_leaves_no_verdict(chip, monkeypatch):
    with chip("sm_100") as place:
        with monkeypatch.context() as patch, pytest.warns(MxgenWarning, match="no child process started"):
            patch.setattr("sys.executable", os.devnull)
            multiply(place)
        assert proving._VERDICTS.entries() == []


def test_an_unwritable_cache_costs_one_trial_a_process(chip, children, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MXGEN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with chip("sm_100") as place, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mxgen cannot write")
        assert family_used(place) == family_used(place) == "gemm/tcgen05/kernel.cu.j2"
    assert len(children) == 1


@pytest.mark.parametrize(
    ("target", "a", "w", "options"),
    [
        ("sm_100", "mxfp6_e3m2", "mxfp4", {"a_layout": "swizzled", "grouping": "m", "groups": 3}),
        ("sm_103", "fp8_1x128", "fp8_128x128", {"out": E4M3, "precision": "fast_accum"}),
        ("sm_120", "nvfp4", "nvfp4", {"w_layout": "swizzled", "grouping": "k", "groups": 2}),
        ("sm_121", "fp8_row", "fp8_tensor", {"out": BF16, "grouping": "n", "groups": 2, "batch_invariant": True}),
    ],
)
def test_a_trial_runs_the_very_kernel_that_the_call_would(target, a, w, options):
    with emulated(target) as place:
        machine = device_for(place).machine
    problem = example_problem(get_format(a), get_format(w), 300, 256, 8192, **options)
    configs = candidates(problem, machine)
    for config in configs:
        tried = trials.gemm_trial(problem, machine, config).program.kernels
        assert set(plan_gemm(problem, machine, config).kernels) <= set(tried)
    trial = trials.gemm_trial(problem, machine, min(configs, key=lambda config: config.m * config.n))
    contents, judge = trial.setup()
    memory = {name: np.frombuffer(data, np.uint8).copy() for name, data in contents.items()}
    assert judge(memory) is not None
    EmulatorRig().load(trial.program, memory)()
    assert judge(memory) is None


@pytest.mark.gpu
def test_a_real_trial_during_graph_capture(children, monkeypatch):
    """Any GPU will do: its own matmul families are treated as unproven."""
    from mxgen.plan.gemm.families import FAMILIES

    monkeypatch.setattr(proving, "UNPROVEN_FAMILIES", set(FAMILIES))
    PREPARED.clear()
    a, w = operand("fp8_row", 5, 128), operand("fp8_row", 40, 128)
    operands, graph = [tensor(q, torch.device("cuda")) for q in (a, w)], torch.cuda.CUDAGraph()
    with warnings.catch_warnings(), torch.cuda.graph(graph):
        warnings.simplefilter("error", MxgenWarning)
        got = gemm(*operands, out_dtype=torch.float32)
    graph.replay()
    assert_product(got, a, w)
    assert len(children) == 1
