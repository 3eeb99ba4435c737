"""Parts of a QTensor: matrices of a stack, and ranges of rows or of K that keep groups whole."""

from __future__ import annotations

import math
from typing import Any

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import swizzled_size
from mxgen.ops.cast.swizzle_call import swizzle_scales, unswizzle_scales
from mxgen.ops.chunks import data_index, scale_index
from mxgen.ops.qtensor import FORMATS, QTensor, scale_shape


class OutOfRangeError(ArgumentError, IndexError):
    """An index lies outside a stack. As an IndexError, it also ends a `for` loop over the stack."""


def select(q: QTensor, index: Any) -> QTensor:
    if q.scale_layout == "grouped" or q.ndim < 2:
        raise ArgumentError(f"q: got {q}, expected a matrix or a stack with plain or swizzled scales")
    format = FORMATS[q.format]
    *stack, row_slice, k_slice = _one_for_each_axis(index, q.shape)
    codes_per_word = 8 // math.gcd(format.element.bits, 8)
    top, bottom = _bounds(row_slice, q.shape[-2], format.group_rows or 1, "rows")
    left, right = _bounds(k_slice, q.k, format.group_k or codes_per_word, "K")
    part = slice(top, bottom), slice(left, right)
    data = q.data[(*stack, *data_index(part, format))]

    scale_rows, scale_columns = scale_index(part, format)
    if q.scale_layout == "plain":
        scale = q.scale[(*stack, scale_rows, scale_columns)]
    else:
        tiled = q.scale.view(scale_shape(format, tuple(q.shape), swizzled=True))[tuple(stack)]
        scale = _swizzled_part(tiled, *format.scale_shape(q.shape[-2], q.k), scale_rows, scale_columns)

    outer = q.global_scale
    if outer is not None and outer.numel() != 1:
        outer = outer[(*stack, slice(top, bottom))] if outer.dim() == q.ndim else outer[tuple(stack)]
    return QTensor._wrap(data, scale, q.format, outer, q.scale_layout, right - left)


def _one_for_each_axis(index: Any, shape: torch.Size) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    gap = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    before, after = items[:gap], items[gap + 1 :]
    if len(before) + len(after) > len(shape):
        raise ArgumentError(f"index: got {len(before) + len(after)} indices, expected at most {len(shape)}")
    items = [*before, *[slice(None)] * (len(shape) - len(before) - len(after)), *after]
    for axis, item in enumerate(items):
        if isinstance(item, slice):
            continue
        if type(item) is not int or axis >= len(shape) - 2:
            raise ArgumentTypeError(f"index: got {item!r} for axis {axis}, expected a slice, or an int into a stack")
        if not -shape[axis] <= item < shape[axis]:
            raise OutOfRangeError(f"index: got {item}, expected one within the {shape[axis]} entries of axis {axis}")
    return items


def _bounds(part: slice, size: int, unit: int, axis: str) -> tuple[int, int]:
    try:
        start, stop, step = part.indices(size)
    except (TypeError, ValueError):
        raise ArgumentError(f"index: got {part} along {axis}, expected integer bounds and step 1") from None
    if step != 1 or any(bound % unit and bound != size for bound in (start, stop)):
        raise ArgumentError(
            f"index: got {start}:{stop}:{step} along {axis}, expected step 1, cut at multiples of {unit} or the end"
        )
    return start, max(start, stop)


def _swizzled_part(tiled: torch.Tensor, rows: int, columns: int, row_part: slice, column_part: slice) -> torch.Tensor:
    """Whole rows of tiles lie together, so they need no copy. Any other part is swizzled anew."""
    if column_part == slice(0, columns) and row_part.start % 128 == 0 and row_part.stop in (rows, row_part.stop & -128):
        return tiled[..., swizzled_size(row_part.start, columns) : swizzled_size(row_part.stop, columns)].contiguous()
    return swizzle_scales(unswizzle_scales(tiled, rows, columns)[..., row_part, column_part])
