"""Matmuls on CPU tensors, through the numpy reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from mxgen import reference
from mxgen.errors import ArgumentError
from mxgen.formats import ceil_div, swizzled_size
from mxgen.ops.matmul import Matmul, Operand
from mxgen.ops.qtensor import NUMBERS, to_numpy
from mxgen.reference.codes import nearest


def run_reference(call: Matmul, out: Tensor) -> None:
    """Computes an arranged call into `out`, a `writable_view`."""
    cuts = _cuts(call)
    a_axis = {"m": "rows", "k": "k"}.get(call.grouping)
    w_axis = {"n": "rows", "k": "k"}.get(call.grouping)
    sides = zip(_groups(call.a, cuts, a_axis), _groups(call.w, cuts, w_axis), cuts, strict=True)
    for group, (a, w, cut) in enumerate(sides):
        rows, columns = cut if a_axis == "rows" else slice(None), cut if w_axis == "rows" else slice(None)
        target = _entry(out, group)[rows, columns]
        if target.numel():
            bias = None if call.bias is None else _entry(call.bias, group)[columns].double().numpy()
            target.copy_(_rounded(reference.matmul(a, w, bias), call))


def _rounded(result: np.ndarray, call: Matmul) -> Tensor:
    if call.out_scale is not None:
        with np.errstate(all="ignore"):
            result = result / call.out_scale.item()
    return torch.from_numpy(nearest(result, NUMBERS[call.dtype])).to(call.dtype)


def _cuts(call: Matmul) -> list[slice]:
    """Each group's part of the axis that is cut. An offset counts as no less than the one before it."""
    if call.offs is None:
        return [slice(None)] * call.groups
    extent = {"m": call.a.rows, "n": call.w.rows, "k": call.a.k}[call.grouping]
    ends = [0, *call.offs.clamp(0, extent).cummax(0).values.tolist()]
    step = max(16, call.a.format.group_k, call.w.format.group_k)
    if call.grouping == "k" and any(end % step and end != extent for end in ends):
        raise ArgumentError(f"offs: got {call.offs.tolist()}, expected multiples of {step} along K")
    return [slice(start, end) for start, end in pairwise(ends)]


def _entry(stack: Tensor, group: int) -> Tensor:
    return stack.detach()[group if len(stack) > 1 else 0]


def _groups(operand: Operand, cuts: list[slice], axis: str | None) -> Iterator[reference.Quantized]:
    """Each group's part of `operand`, with a plain row of scales for each of its rows."""
    format, position = operand.format, 0
    for group, cut in enumerate(cuts):
        rows = cut if axis == "rows" else slice(0, operand.rows)
        start, end = (cut.start, cut.stop) if axis == "k" else (0, operand.k)
        first, last = format.element.bytes_for(start), format.element.bytes_for(end)
        data = to_numpy(_entry(operand.data, group)[rows].contiguous())[:, first:last]
        if operand.scale is None:
            yield reference.Quantized(data, None, format, end - start)
            continue
        scale = to_numpy(_entry(operand.scale, group))
        height, width = len(data), format.scale_shape(1, end - start)[1]
        if operand.swizzled:
            size = swizzled_size(height, width)
            if position + size > len(scale):
                raise ArgumentError(
                    f"{operand.name}: got {len(scale)} swizzled scales, expected at least {position + size} "
                    f"for groups 0 to {group}, each padded alone"
                )
            scale = reference.unswizzle_scales(scale[position : position + size], height, width)
            position += size if axis else 0
        else:
            column = ceil_div(start, format.group_k) if format.group_k else 0
            row = np.arange(rows.start, rows.stop) // (format.group_rows or operand.rows)
            scale = scale[row, column : column + width]
        global_scale = None
        if operand.global_scale is not None:
            global_scale = to_numpy(_entry(operand.global_scale, group).expand(operand.rows)[rows, None])
        yield reference.Quantized(data, scale, replace(format, group_rows=1), end - start, global_scale)
