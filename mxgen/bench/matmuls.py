"""Matmul contenders of mxgen and torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import mxgen
from mxgen import reference
from mxgen.bench.operands import Entry, Matrix, normal, operand, rotation, sample, spread
from mxgen.bench.suites import MatmulContender, Shape
from mxgen.formats import OUTPUTS, WHOLE
from mxgen.ops.qtensor import DTYPES, FORMATS, QTensor

CHECKED_ROWS = 4
CHECKED_COLUMNS = 8

_RECIPES = {
    (WHOLE, WHOLE): F.ScalingType.TensorWise,
    (1, WHOLE): F.ScalingType.RowWise,
    (1, 128): F.ScalingType.BlockWise1x128,
    (128, 128): F.ScalingType.BlockWise128x128,
}


def enter(matmul: MatmulContender, shape: Shape, place: torch.device) -> Entry:
    stack = (shape.groups,) if shape.groups else ()
    a = operand(matmul.a, (shape.rows, shape.k), place, 0, matmul.swizzled[0])
    w = operand(matmul.w, (*stack, shape.n, shape.k), place, 1, matmul.swizzled[1])
    ends = shape.m * torch.arange(1, shape.groups + 1, dtype=torch.int32, device=place) if shape.groups else None
    given = normal((shape.rows, shape.k), place, 0) if matmul.casts_a else a
    calls = [_bind(matmul, a_copy, w_copy, ends) for a_copy, w_copy in rotation(given, w)]
    return Entry(calls, partial(_check, matmul, shape, calls[0], a, w, set()) if matmul.ours else None)


def _bind(matmul: MatmulContender, a: Any, w: Any, ends: torch.Tensor | None) -> Callable[..., torch.Tensor]:
    if matmul.by == "gemm":
        w = w.repack() if matmul.repacked else w
        options: dict[str, Any] = {"precision": matmul.precision, "out_dtype": DTYPES[matmul.out]}
        if matmul.casts_a:
            return lambda **out: mxgen.gemm(mxgen.quantize(a, matmul.a), w, **options, **out)
        if ends is None:
            return partial(mxgen.gemm, a, w, **options)
        return partial(mxgen.grouped_gemm, a, w, ends, **options)
    if not isinstance(w, QTensor):
        return partial(torch.mm, a, w.T) if ends is None else partial(F.grouped_mm, a, w.mT, offs=ends)

    library: Any = mxgen if matmul.ours else F
    options = {"output_dtype": DTYPES[matmul.out], "use_fast_accum": matmul.precision == "fast_accum"}
    recipe_a, recipe_w = (_RECIPES[FORMATS[q.format].group_rows, FORMATS[q.format].group_k] for q in (a, w))
    if ends is None:
        scales = (_torch_scale(a), recipe_a, _torch_scale(w, second=True), recipe_w)
        return partial(library.scaled_mm, a.data, w.data.T, *scales, **options)
    scales = (a.scale.squeeze(-1), recipe_a, w.scale.squeeze(-1), recipe_w)
    return partial(library.scaled_grouped_mm, a.data, w.data.mT, *scales, offs=ends, **options)


def _torch_scale(q: QTensor, second: bool = False) -> torch.Tensor:
    """Plain fp32 scales in the layout that F.scaled_mm wants."""
    format, scale = FORMATS[q.format], q.scale.contiguous()
    if format.group_k == WHOLE:
        return scale.view(1, -1) if second else scale
    if format.group_rows == 1:
        return torch.empty(scale.shape[::-1], device=scale.device).T.copy_(scale)
    return F.pad(scale, (0, -scale.shape[1] % 4)).T


def _check(
    matmul: MatmulContender, shape: Shape, call: Callable[..., torch.Tensor], a: Matrix, w: Matrix, passed: set[bytes]
) -> str | None:
    """Every output must be written, and a few must be within the reference's bound.

    `passed` spares the reference when tuning, where many configs give the same bits.
    """
    out = torch.full((shape.rows, shape.n), torch.nan, dtype=DTYPES[matmul.out], device=a.device)
    call(out=out)
    values = out.float()
    if unwritten := int(values.isnan().sum()):
        return f"{unwritten} of {out.numel()} outputs are NaN or were not written"
    columns = spread(shape.n, CHECKED_COLUMNS)
    for group in spread(shape.groups, 2) if shape.groups else [None]:
        rows = [row + shape.m * (group or 0) for row in spread(shape.m, CHECKED_ROWS)]
        got = values[rows][:, columns].cpu().numpy()
        if (seen := repr(group).encode() + got.tobytes()) in passed:
            continue
        mismatch = reference.check_matmul(
            got, sample(a, rows), sample(w, columns, group), out=OUTPUTS[matmul.out], precision=matmul.precision
        )
        if mismatch:
            return f"in rows {rows} and columns {columns}, {mismatch}"
        passed.add(seen)
    return None
