"""Every kernel that the casts of one recipe may launch, whatever the shapes and strides."""

from __future__ import annotations

from dataclasses import replace

from mxgen.formats import E4M3, Format, Number
from mxgen.plan.cast.dequantize import plan_dequantize
from mxgen.plan.cast.problem import Cast, Result, Source
from mxgen.plan.cast.quantize import plan_quantize
from mxgen.plan.matrix import Matrix
from mxgen.plan.program import Buffer, Kernel, Pointer
from mxgen.targets import Machine

_SIZE = 1024
_ANYWHERE = Pointer(Buffer("x", 4 * _SIZE * _SIZE))


def quantize_kernels(
    format: Format,
    *,
    source: Number,
    swizzled: bool,
    scale_rounding: str | None,
    prologue: str | None,
    machine: Machine,
    main_only: bool = False,
) -> list[Kernel]:
    """Those of a row-wise call first. The options for training, and `offs`, select further kernels."""
    prologue = None if prologue == "none" else prologue
    x = Source(source, _ANYWHERE, _SIZE, _SIZE, _SIZE)
    matrix = Matrix.dense("q", format, _SIZE, _SIZE, swizzled=swizzled)
    result = Result(replace(matrix, global_scale=_ANYWHERE), derive=format.scale == E4M3)
    casts = [Cast(x, result, scale_rounding=scale_rounding, prologue=prologue, other=x if prologue else None)]
    if not main_only and not prologue:
        casts += [replace(casts[0], x=x.transposed()), replace(casts[0], transposed=result)]
    return list(dict.fromkeys(kernel for cast in casts for kernel in plan_quantize(cast, machine).kernels))


def dequantize_kernels(format: Format, *, out: Number, swizzled: bool, machine: Machine) -> list[Kernel]:
    return plan_dequantize(Matrix.dense("q", format, _SIZE, _SIZE, swizzled=swizzled), _ANYWHERE, out, machine).kernels
