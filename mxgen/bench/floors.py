"""The least time that a call could take: its bytes at the card's read rate, or its arithmetic at the tensor cores'."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mxgen import reference
from mxgen.bench.moe_layers import experts_used
from mxgen.bench.results import Timing
from mxgen.bench.suites import (
    AnyShape,
    CastContender,
    Contender,
    MatmulContender,
    MoeContender,
    MoeShape,
    Read,
    Shape,
)
from mxgen.bench.suites.contenders import RESIDUAL, stored_bytes
from mxgen.bench.suites.standard import CAST, FP8_TENSOR_FAST, TORCH_BF16
from mxgen.formats import OUTPUTS, PRESETS
from mxgen.reference.tensor_core import TensorCoreOperand

MEMORY, WIDE_CORES, FP8_CORES = "memory", "16-bit tensor cores", "FP8 tensor cores"

_CUBE = Shape(8192, 8192, 8192)
PROBES: dict[str, tuple[Shape, tuple[Contender, ...]]] = {
    MEMORY: (CAST[0], (Read(),)),
    WIDE_CORES: (_CUBE, (replace(TORCH_BF16, by="gemm"), TORCH_BF16)),
    FP8_CORES: (_CUBE, (FP8_TENSOR_FAST, replace(FP8_TENSOR_FAST, by="torch"))),
}
"""A resource's rate is that of the fastest of these."""


def floor(contender: Contender, shape: AnyShape, rates: Mapping[str, Timing]) -> tuple[str, Timing]:
    """The unit of the work that takes longest at these `rates`, and that work with its time."""
    times = {}
    for resource, amount in demands(contender, shape).items():
        if not (rate := rates[resource].rate):
            return "", Timing(error=f"no rate for the {resource}: {rates[resource].error}")
        times["TB/s" if resource == MEMORY else "TFLOP/s"] = Timing(round(amount / rate / 1e6, 3), amount)
    return max(times.items(), key=lambda item: item[1].microseconds or 0)


def demands(contender: Contender, shape: AnyShape) -> dict[str, int]:
    """The bytes of a call's inputs and outputs, once each, and its operations on the fastest cores that it may use."""
    if isinstance(contender, MoeContender):
        assert isinstance(shape, MoeShape)
        return {MEMORY: _moe_bytes(contender, shape), _cores(contender): contender.amount(shape)}
    assert isinstance(shape, Shape)
    if isinstance(contender, CastContender):
        return {MEMORY: contender.amount(shape)}
    assert isinstance(contender, MatmulContender)
    return {MEMORY: _matmul_bytes(contender, shape), _cores(contender): contender.amount(shape)}


def _cores(call: MatmulContender | MoeContender) -> str:
    def fits_fp8(format: str) -> bool:
        return (
            format in PRESETS
            and TensorCoreOperand(reference.quantize(np.ones((1, 1), np.float32), format), call.precision).fits_fp8
        )

    return FP8_CORES if fits_fp8(call.a) and fits_fp8(call.w) else WIDE_CORES


def _matmul_bytes(matmul: MatmulContender, shape: Shape) -> int:
    a = stored_bytes("bf16" if matmul.casts_a else matmul.a, shape.rows, shape.k)
    w = stored_bytes(matmul.w, shape.n, shape.k) * (1 if shape.grouping == "stack" else max(shape.groups, 1))
    width = matmul.width(shape)
    if matmul.out_format:
        out = stored_bytes(matmul.out_format, shape.rows, width)
    else:
        out = OUTPUTS[matmul.out].bytes_for(shape.rows * width)
    return a + w + out + stored_bytes("bf16", shape.rows, width) * (RESIDUAL in matmul.inputs)


def _moe_bytes(moe: MoeContender, shape: MoeShape) -> int:
    hidden, inner = shape.experts.hidden, shape.experts.inner
    expert = stored_bytes(moe.w, 2 * inner, hidden) + stored_bytes(moe.w, hidden, inner)
    return round(experts_used(shape) * expert) + 2 * stored_bytes("bf16", shape.m, hidden)
