"""Matmul contenders of mxgen, torch and DeepGEMM."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import mxgen
from mxgen import reference
from mxgen.bench import deepgemm_peer
from mxgen.bench.checks import result_differs
from mxgen.bench.groups import group_ends
from mxgen.bench.operands import Entry, Matrix, normal, operand, rotation, sample, spread
from mxgen.bench.suites import MatmulContender, Shape
from mxgen.formats import OUTPUTS, SCALE_LAYOUTS, WHOLE
from mxgen.ops.qtensor import DTYPES, FORMATS, QTensor

CHECKED_ROWS = 4
CHECKED_COLUMNS = 8

_RECIPES = {
    (WHOLE, WHOLE): F.ScalingType.TensorWise,
    (1, WHOLE): F.ScalingType.RowWise,
    (1, 128): F.ScalingType.BlockWise1x128,
    (128, 128): F.ScalingType.BlockWise128x128,
}


class Operands(NamedTuple):
    a: Any
    w: Any
    bias: torch.Tensor | None
    inputs: dict[str, Any]  # of the epilogue


def enter(matmul: MatmulContender, shape: Shape, place: torch.device) -> Entry:
    ends = group_ends(matmul, shape) if shape.has_offsets else []
    turns: list[Any] = [torch.tensor(each, dtype=torch.int32, device=place) for each in ends] or [None]
    a, w = _matrices(matmul, shape, place, matmul.swizzled, turns[0])
    bias = normal((shape.n,), place, 2) if matmul.bias else None
    inputs = {name: normal(shape.result(matmul.width(shape)), place, 3) for name in matmul.inputs}
    given = normal(a.shape, place, 0) if matmul.casts_a else a
    calls = [
        _bind(matmul, shape, Operands(a_copy, w_copy, bias, dict(zip(inputs, rest, strict=True))), offs)
        for a_copy, w_copy, *rest in rotation(given, w, *inputs.values())
        for offs in turns
    ]
    if matmul.by == "torch":
        return Entry(calls)
    if ends and any(matmul.swizzled):  # only plain scales can be sampled group by group
        a, w = _matrices(matmul, shape, place, (False, False), None)
    check = partial(_check, matmul, shape, calls[0], Operands(a, w, bias, inputs), set())
    return Entry(calls, check, lambda m: _bind(matmul, shape, Operands(given[:m], w, bias, inputs), None))


def _matrices(
    matmul: MatmulContender, shape: Shape, place: torch.device, swizzled: tuple[bool, bool], offs: torch.Tensor | None
) -> tuple[Matrix, Matrix]:
    """Scales that `offs` cuts are swizzled group by group."""
    cut_k = shape.grouping == "k"
    cut: dict[str, Any] = {} if offs is None else {"offs": offs, "offs_axis": int(cut_k)}
    a = operand(matmul.a, shape.a, place, 0, swizzled[0], matmul.wide_rows, **cut if swizzled[0] else {})
    return a, operand(matmul.w, shape.w, place, 1, swizzled[1], **cut if swizzled[1] and cut_k else {})


def _bind(
    matmul: MatmulContender, shape: Shape, given: Operands, ends: torch.Tensor | None
) -> Callable[..., torch.Tensor]:
    a, w = given.a, given.w
    if matmul.by == "deepgemm":
        return deepgemm_peer.bind(a, w, shape)
    if matmul.by == "gemm":
        w = w.repack() if matmul.repacked else w
        options: dict[str, Any] = {"precision": matmul.precision}
        options |= {"out_format": matmul.out_format} if matmul.out_format else {"out_dtype": DTYPES[matmul.out]}
        options |= {} if given.bias is None else {"bias": given.bias}
        options |= {"batch_invariant": True} if matmul.batch_invariant else {}
        if matmul.epilogue:
            options |= {"epilogue": matmul.epilogue, "inputs": given.inputs, "interleaved": matmul.interleaved}
        if matmul.casts_a:
            cast = partial(mxgen.quantize, a, matmul.a, scale_layout=SCALE_LAYOUTS[matmul.swizzled[0]])
            return lambda **changed: mxgen.gemm(cast(), w, **options | changed)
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
    matmul: MatmulContender, shape: Shape, call: Callable[..., Any], given: Operands, passed: set[bytes]
) -> str | None:
    """Every output must be written, and a few must be within the reference's bound.

    A quantised result is compared with that of the same call to fp32, which is checked in its place.
    `passed` spares the reference when tuning, where many configs give the same bits.
    """
    width, number = matmul.width(shape), "fp32" if matmul.out_format else matmul.out
    out = torch.full(shape.result(width), torch.nan, dtype=DTYPES[number], device=given.a.device)
    call(out=out, **{"out_format": None} if matmul.out_format else {})
    if matmul.out_format and (mismatch := result_differs("the quantised result", call(), out)):
        return mismatch
    values = out.float().view(-1, width)
    if unwritten := int(values.isnan().sum()):
        return f"{unwritten} of {out.numel()} outputs are NaN or were not written"

    columns = w_rows = spread(width, CHECKED_COLUMNS)
    if width != shape.n:  # the gates, and then what they multiply
        step, apart = (2, 1) if matmul.interleaved else (1, width)
        w_rows = [step * column + offset for offset in (0, apart) for column in columns]
    for rows, a, w in _samples(matmul, shape, given, w_rows):
        got = values[rows][:, columns].cpu().numpy()
        if (seen := repr(rows).encode() + got.tobytes()) in passed:
            continue
        bias = None if given.bias is None else given.bias[w_rows].float().cpu().numpy()
        inputs = {name: x.view(-1, width)[rows][:, columns].float().cpu().numpy() for name, x in given.inputs.items()}
        mismatch = reference.check_matmul(
            got, a, w, bias, out=OUTPUTS[number], precision=matmul.precision, epilogue=matmul.epilogue, inputs=inputs
        )
        if mismatch:
            return f"in rows {rows} and columns {columns}, {mismatch}"
        passed.add(seen)
    return None


def _samples(
    matmul: MatmulContender, shape: Shape, given: Operands, w_rows: list[int]
) -> Iterator[tuple[list[int], reference.Quantized, reference.Quantized]]:
    """For the first and the last group: some rows of the result as one matrix, and the operands that make them."""
    a, w, rows = given.a, given.w, spread(shape.m, CHECKED_ROWS)
    if not shape.groups:
        yield rows, sample(a, rows), sample(w, w_rows)
        return
    ends = group_ends(matmul, shape)[0].tolist()
    filled = [(group, start, end) for group, (start, end) in enumerate(pairwise([0, *ends])) if start < end]
    for group, start, end in (filled[0], filled[-1]):
        in_stack = [group * shape.m + row for row in rows]
        if shape.grouping == "stack":
            yield in_stack, sample(a, rows, group), sample(w, w_rows)
        elif shape.grouping == "k":
            yield in_stack, sample(a[:, start:end], rows), sample(w[:, start:end], w_rows)
        else:
            in_group = [start + row for row in spread(end - start, CHECKED_ROWS)]
            yield in_group, sample(a, in_group), sample(w, w_rows, group)
