"""Parts of a QTensor: matrices of a stack, and ranges of rows or of K that keep groups whole."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import Format, swizzled_size
from mxgen.ops.chunks import data_index, scale_index
from mxgen.ops.qtensor.repacking import repack_scales
from mxgen.ops.storage import scale_shape
from mxgen.ops.swizzle import swizzle_scales, unswizzle_scales


class OutOfRangeError(ArgumentError, IndexError):
    """An index lies outside a stack. As an IndexError, it also ends a `for` loop over the stack."""


class Selection(NamedTuple):
    """Part of the values of `shape`: an index into the stack, and bounds in elements along the last two axes."""

    format: Format
    shape: tuple[int, ...]
    stack: tuple[int | slice, ...]
    rows: slice
    columns: slice

    @property
    def has_whole_matrices(self) -> bool:
        return self.rows == slice(0, self.shape[-2]) and self.columns == slice(0, self.shape[-1])


def select(format: Format, shape: torch.Size, index: Any) -> Selection:
    *stack, row_slice, k_slice = _one_for_each_axis(index, shape)
    codes_per_word = 8 // math.gcd(format.element.bits, 8)
    rows = _bounds(row_slice, shape[-2], format.group_rows or 1, "rows")
    columns = _bounds(k_slice, shape[-1], format.group_k or codes_per_word, "K")
    return Selection(format, tuple(shape), tuple(stack), rows, columns)


def data_in(part: Selection, data: torch.Tensor) -> torch.Tensor:
    return data[(*part.stack, *data_index((part.rows, part.columns), part.format))]


def scale_in(part: Selection, scale: torch.Tensor, scale_layout: str) -> torch.Tensor:
    rows, columns = scale_index((part.rows, part.columns), part.format)
    if scale_layout == "plain":
        return scale[(*part.stack, rows, columns)]
    tiled = scale.view(scale_shape(part.format, part.shape, scale_layout))[part.stack]
    return _swizzled_part(tiled, *part.format.scale_shape(*part.shape[-2:]), rows, columns)


def repacked_scale_in(part: Selection, scale: torch.Tensor, part_data: torch.Tensor) -> torch.Tensor:
    """Whole matrices need no copy. Any other part is repacked anew."""
    if part.has_whole_matrices:
        return scale[part.stack].contiguous()
    tiles = scale_in(part, scale, "repacked")
    return repack_scales(part_data, tiles, part.format.name, "swizzled", part.columns.stop - part.columns.start)


def global_scale_in(part: Selection, global_scale: torch.Tensor | None) -> torch.Tensor | None:
    if global_scale is None or global_scale.numel() == 1:
        return global_scale
    per_row = global_scale.dim() == len(part.shape)
    return global_scale[(*part.stack, part.rows)] if per_row else global_scale[part.stack]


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


def _bounds(part: slice, size: int, unit: int, axis: str) -> slice:
    try:
        start, stop, step = part.indices(size)
    except (TypeError, ValueError):
        raise ArgumentError(f"index: got {part} along {axis}, expected integer bounds and step 1") from None
    if step != 1 or any(bound % unit and bound != size for bound in (start, stop)):
        raise ArgumentError(
            f"index: got {start}:{stop}:{step} along {axis}, expected step 1, cut at multiples of {unit} or the end"
        )
    return slice(start, max(start, stop))


def _swizzled_part(tiled: torch.Tensor, rows: int, columns: int, row_part: slice, column_part: slice) -> torch.Tensor:
    """Whole rows of tiles lie together, so they need no copy. Any other part is swizzled anew."""
    if column_part == slice(0, columns) and row_part.start % 128 == 0 and row_part.stop in (rows, row_part.stop & -128):
        return tiled[..., swizzled_size(row_part.start, columns) : swizzled_size(row_part.stop, columns)].contiguous()
    return swizzle_scales(unswizzle_scales(tiled, rows, columns)[..., row_part, column_part])
