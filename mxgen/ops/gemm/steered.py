"""The operators for a spec that fixes N or K, or has a schedule."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxgen.errors import ArgumentError
from mxgen.ops.gemm.call import Arguments
from mxgen.ops.gemm.checks import Matmul
from mxgen.ops.gemm.functions import unpacked
from mxgen.ops.gemm.fused import call_fused, fused_operators
from mxgen.ops.qtensor import QTensor
from mxgen.spec.schedule import read_schedule


def steered_gemm(
    a: QTensor | Tensor,
    w: QTensor | Tensor,
    offs: Tensor | None = None,
    *,
    steering: tuple[int | None, int | None, str],
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    precision: str = "exact",
    batch_invariant: bool = False,
    tile: tuple[int, int, int] | None = None,
    epilogue: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    interleaved: bool = False,
    out_format: str | None = None,
    out_scale_layout: str = "plain",
    out_global_scale: Tensor | float | None = None,
    grouped: bool = False,
) -> Any:
    """`gemm` or `grouped_gemm`. `steering` is N and K where they are fixed, and a schedule's text."""
    a_data, a_scale, a_global, a_zero, a_format, a_layout, a_k = unpacked(a, grouped)
    w_data, w_scale, w_global, w_zero, w_format, w_layout, w_k = unpacked(w, grouped)
    return call_fused(
        (a_data, a_scale, a_global, w_data, w_scale, w_global, offs, bias, out_scale),
        () if a_zero is None and w_zero is None else (a_zero, w_zero),
        (*steering, a_format, a_layout, a_k, w_format, w_layout, w_k, out_dtype, precision, batch_invariant, tile),
        grouped,
        out,
        epilogue,
        inputs,
        interleaved,
        out_format,
        out_scale_layout,
        out_global_scale,
        _OPERATORS,
    )


def _steer(call: Matmul, given: Arguments) -> Matmul:
    constants = ""
    for axis, size in (("n", call.w.rows), ("k", call.w.k)):
        if (fixed := given[f"fixed_{axis}"]) is not None:
            if size != fixed:
                raise ArgumentError(f"w: got {axis.upper()} = {size}, expected {fixed}, which is the spec's {axis}")
            constants += axis
    return replace(call, constants=constants, schedule=_pins(given["schedule"]))


@functools.lru_cache(maxsize=1024)
def _pins(text: str) -> tuple[tuple[str, Any], ...]:
    schedule = read_schedule(text)
    return schedule.pins if schedule else ()


_OPERATORS = fused_operators("_steered", "int? fixed_n, int? fixed_k, str schedule, ", _steer)
