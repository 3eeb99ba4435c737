"""A spec's call at given sizes is planned as the op's own call on real tensors is."""

import pytest
import torch

import mxgen
from mxgen.op import call_program, planning_machine
from mxgen.ops.dispatch import substituted
from mxgen.plan.program import Pointer, TensorMap

CPU = torch.device("cpu")


class Recorder:
    """A device that keeps its programs and runs none."""

    def __init__(self, machine):
        self.machine, self.programs = machine, []

    def prepare(self, program, buffers):
        self.programs.append(program)
        return lambda *_: None


def launched(op, *arguments):
    """The program that a call would run on sm_90."""
    with substituted(CPU, recorder := Recorder(planning_machine(op.spec, "sm_90"))):
        op(*arguments)
    (program,) = recorder.programs
    return program


def outline(program):
    """All but the buffers' sizes and alignments."""

    def plain(value):
        if isinstance(value, TensorMap):
            return plain(value.base), value.shape, value.strides, value.box
        return (value.buffer and value.buffer.name, value.offset) if isinstance(value, Pointer) else value

    return program.workspace_bytes, [
        (each.kernel, each.grid, {param.name: plain(value) for param, value in each.bound()})
        for each in program.launches
    ]


def wide(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def q(format, *shape, **options):
    return mxgen.quantize(wide(*shape), format, **options)


def ends(groups, size):
    return torch.arange(1, groups + 1, dtype=torch.int32) * size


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
        "moe_mxfp4",
        "5x4x2x128x64",
        lambda: (
            wide(5, 128),
            q("mxfp4", 4, 128, 128),
            q("mxfp4", 4, 128, 64),
            ends(10, 0).view(5, 2),
            torch.ones(5, 2),
        ),
    ),
    ("quantize_nvfp4", "20x64", lambda: (wide(20, 64),)),
    ("rmsnorm_mxfp8", "20x64", lambda: (wide(20, 64), wide(64))),
    ("swiglu_mxfp8", "20x64", lambda: (wide(20, 64), wide(20, 64))),
    ({"op": "dequantize", "format": "nvfp4"}, "20x64", lambda: (q("nvfp4", 20, 64),)),
]


@pytest.mark.parametrize(("spec", "shape", "operands"), CALLS, ids=[str(call[0]) for call in CALLS])
def test_the_plan_is_that_of_the_real_call(spec, shape, operands):
    op = mxgen.load(spec)
    assert outline(call_program(op.spec, shape, "sm_90")) == outline(launched(op, *operands()))


@pytest.mark.parametrize(
    ("spec", "shape", "message"),
    [
        ("weight_mxfp4", "16x64", "shape: got '16x64', expected positive sizes as MxNxK or GxMxNxK"),
        ("weight_mxfp4", (0, 64, 64), "expected positive sizes"),
        ("weight_mxfp4", "1x64x33", "K: got 33, expected one that fills whole bytes"),
        ("weight_mxfp4_swiglu", "1x63x64", "N: got 63, expected an even number"),
        ("grouped_fp8_row", "16x64x64", "as GxMxNxK for spec grouped_fp8_row"),
        ("quantize_mxfp8", "16x64x64", "as MxK"),
        ("moe_mxfp4", "1x5000x2x64x64", "G: got 5000, expected at most 4096"),
    ],
)
def test_wrong_shapes_are_refused(spec, shape, message):
    with pytest.raises(mxgen.ArgumentError, match=message):
        call_program(mxgen.load(spec).spec, shape, "sm_90")
