"""A spec's call at given sizes is planned as the op's own call on real tensors is."""

import pytest
import torch

import mxgen
from mxgen import op as ops
from mxgen.op import call_program, planning_machine
from mxgen.ops.dispatch import substituted
from mxgen.plan.calls import call_sizes, matmul_call
from mxgen.plan.gemm import select, tuned
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.variants import spec_kernels
from mxgen.targets import TARGETS
from mxgen.tune.saving import add_choices
from tests.support.recording import Recorder, outline

CPU = torch.device("cpu")


def launched(op, *arguments, target="sm_90"):
    """The program that a call would run."""
    with substituted(CPU, recorder := Recorder(planning_machine(op.spec, target))):
        op(*arguments)
    (program,) = recorder.programs
    return program


def wide(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def q(format, *shape, **options):
    return mxgen.quantize(wide(*shape), format, **options)


def ends(groups, size):
    return torch.arange(1, groups + 1, dtype=torch.int32) * size


def layer(format, tokens, experts, top, hidden, inner):
    weights = q(format, experts, 2 * inner, hidden), q(format, experts, hidden, inner)
    return wide(tokens, hidden), *weights, ends(tokens * top, 0).view(tokens, top), torch.ones(tokens, top)


def cut(rows, k, offs, axis):
    return q("mxfp8", rows, k, scale_layout="swizzled", offs=offs, offs_axis=axis)


SWIZZLED = {"op": "grouped_gemm", "format": "mxfp8", "scale_layout": "swizzled"}
CALLS = [
    ("weight_mxfp4", "3x256x512", lambda: (wide(3, 512), q("mxfp4", 256, 512))),
    ("weight_nvfp4", (40, 128, 256), lambda: (wide(40, 256), q("nvfp4", 128, 256))),
    ("fp8_row_bf16", "2x24x64x128", lambda: (q("fp8_row", 2, 24, 128), q("fp8_row", 2, 64, 128))),
    (
        {"a": "bf16", "b": "mxfp4", "epilogue": "swiglu", "out_format": "nvfp4"},
        "16x128x256",
        lambda: (wide(16, 256), q("mxfp4", 128, 256)),
    ),
    ("grouped_weight_mxfp4", "4x20x64x128", lambda: (wide(80, 128), q("mxfp4", 4, 64, 128), ends(4, 20))),
    (
        SWIZZLED,
        "2x5x64x128",
        lambda: (cut(10, 128, ends(2, 5), 0), q("mxfp8", 2, 64, 128, scale_layout="swizzled"), ends(2, 5)),
    ),
    (
        SWIZZLED | {"grouping": "k"},
        "2x5x64x128",
        lambda: (cut(5, 256, ends(2, 128), 1), cut(64, 256, ends(2, 128), 1), ends(2, 128)),
    ),
    ("moe_mxfp4", "5x4x2x128x64", lambda: layer("mxfp4", 5, 4, 2, 128, 64)),
    ({"op": "moe", "a": "bf16", "b": "nvfp4"}, "1x4x1x128x64", lambda: layer("nvfp4", 1, 4, 1, 128, 64)),
    ("quantize_nvfp4", "20x64", lambda: (wide(20, 64),)),
    ("rmsnorm_mxfp8", "20x64", lambda: (wide(20, 64), wide(64))),
    ("swiglu_mxfp8", "20x64", lambda: (wide(20, 64), wide(20, 64))),
    ({"op": "dequantize", "format": "nvfp4"}, "20x64", lambda: (q("nvfp4", 20, 64),)),
]


@pytest.mark.parametrize(("spec", "shape", "operands"), CALLS, ids=[str(call[0]) for call in CALLS])
def test_the_plan_is_that_of_the_real_call(spec, shape, operands):
    op = mxgen.load(spec)
    real, told = launched(op, *operands()), op.launches(shape, "sm_90")
    assert outline(call_program(op.spec, shape, "sm_90")) == outline(real)
    assert [(each.name, each.grid) for each in told] == [(each.kernel.name, each.grid) for each in real.launches]
    assert len(told.choices) == (2 if op.spec.op == "moe" else op.spec.is_matmul)
    for choice in told.choices:
        assert any("x".join(map(str, choice.tile)) in each.name for each in told) and choice.config in str(told)


def test_weights_are_as_aligned_as_new_tensors_are():
    """Blackwell reads FP4 beside FP8 in place only from rows that start on 32 bytes."""
    op = mxgen.load({"op": "moe", "a": "mxfp8", "b": "mxfp4"})
    real = launched(op, *layer("mxfp4", 256, 2, 2, 256, 128), target="sm_100")
    assert outline(call_program(op.spec, "256x2x2x256x128", "sm_100")) == outline(real)
    names = {kernel.name for kernel in real.kernels}
    assert any("tcgen05" in name for name in names) and names <= set(op.kernels("sm_100"))
    pinned = mxgen.load({"a": "mxfp8", "b": "mxfp4", "target": "sm_100", "schedule": {"family": "tcgen05"}})
    assert len(spec_kernels(pinned.spec, TARGETS["sm_100"], main_only=True)) == 1  # and no copy before it


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        ("weight_mxfp4", "16x64", "shape: got '16x64', expected positive sizes as MxNxK or GxMxNxK"),
        ("weight_mxfp4", (0, 64, 64), "expected positive sizes"),
        ("weight_mxfp4", "1x64x33", "got '1x64x33', expected K to fill whole bytes"),
        ("weight_mxfp4_swiglu", "1x63x64", "expected an even N"),
        ("grouped_fp8_row", "16x64x64", "as GxMxNxK for spec grouped_fp8_row"),
        ("quantize_mxfp8", "16x64x64", "as MxK"),
        ("moe_mxfp4", "1x5000x2x64x64", "expected G up to 4096"),
    ],
)
def test_wrong_shapes_are_refused(spec, shape, message):
    with pytest.raises(mxgen.ArgumentError, match=message):
        call_program(mxgen.load(spec).spec, shape, "sm_90")


@pytest.fixture
def h200(monkeypatch):
    """Plans are made for the SMs of the GPU that is present."""
    monkeypatch.setattr(ops.driver, "describe", lambda: (13020, [("H200", (9, 0), 132)]))
    monkeypatch.delenv("MXGEN_PORTABLE", raising=False)


def test_launches_give_arguments_maps_and_workspace(h200):
    told = mxgen.load("weight_mxfp8").launches((8192, 1024, 512))
    decode, matmul = told
    assert told.workspace == {"w_to of launch 1": (0, 2 * 1024 * 512)} and told.workspace_bytes == 2 * 1024 * 512
    assert (decode.arguments["w_data"], decode.arguments["w_to"], matmul.arguments["bias"]) == ("w", "workspace", None)
    assert [matmul.arguments[size] for size in "mnk"] == [8192, 1024, 512]
    w_map = matmul.tensor_maps["w_map"]
    assert (w_map["base"], w_map["dtype"], w_map["shape"]) == ("workspace", "u16", (512, 1024, 1))
    assert told.choices[0].copies_weights and "copies all the weights" in str(told)
    assert all(f"\n  {name} " in str(told) for launch in told for name in (*launch.arguments, *launch.tensor_maps))


def test_launches_are_for_the_gpu_present(monkeypatch):
    monkeypatch.setattr(ops.driver, "describe", lambda: (13020, [("H100 PCIe", (9, 0), 114)]))
    op = mxgen.load("fp8_row_bf16")
    assert op.launches("8192x8192x8192")[0].grid == (114, 1, 1)
    assert op.launches("8192x8192x8192", "sm_100")[0].grid == (148, 1, 1)


def test_every_family_is_weighed_or_has_its_reason(h200):
    (choice,) = mxgen.load("weight_mxfp4").launches("16x1024x1024").choices
    assert "cost model" in choice.reason and choice.estimates[choice.config] == min(choice.estimates.values())
    assert sorted([*{name.split()[0] for name in choice.estimates}, *choice.left_out]) == sorted(FAMILIES)
    assert "copy the weights" in choice.left_out["wgmma_decoded"] and "sizes" in choice.left_out["gemv"]
    assert "not for this GPU" in choice.left_out["tcgen05"] and "chip's own" in choice.left_out["mma"]


def test_a_measured_choice_names_its_entry_and_file(h200, tmp_path, monkeypatch, request):
    op, shape = mxgen.load("weight_mxfp4"), "16x8192x8192"
    assert op.launches(shape).choices[0].reason.endswith("n=8192 k=8192 m<=16' in the shipped choices.")
    monkeypatch.setenv("MXGEN_TUNING_FILE", str(tmp_path / "mine.json"))
    request.addfinalizer(tuned.reload)
    machine = planning_machine(op.spec)
    problem = matmul_call(op.spec, machine.target, call_sizes(op.spec, shape))
    slowest = select.candidates(problem, machine)[-1]
    add_choices(tuned.user_file(), {tuned.key_for(problem, machine): slowest})
    (choice,) = op.launches(shape).choices
    assert choice.config == str(slowest) and choice.reason.endswith("mine.json.")
