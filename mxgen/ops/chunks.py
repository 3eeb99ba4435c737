"""Cuts the work on CPU tensors into chunks, since the reference needs tens of bytes for each element it is given."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mxgen.formats import Format, ceil_div
from mxgen.reference.quantized import Quantized, global_values

ELEMENTS = 1 << 18
"""The size of a chunk. It hides Python's share of the time. Larger ones lose more to page faults than BLAS gains."""

Chunk = tuple[slice, ...]
"""A start and a stop for every axis of (..., rows, K), in elements."""


def length(span: slice) -> int:
    return span.stop - span.start


def spans(whole: slice, across: int, unit: int = 1) -> list[slice]:
    """Cuts an axis at multiples of `unit`, given `across` elements to each entry. An empty axis is one span."""
    step = max(ELEMENTS // max(across, 1) // unit, 1) * unit
    return [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)] or [whole]


def chunks(shape: Sequence[int], row_unit: int, k_unit: int) -> Iterator[Chunk]:
    """Covers `shape` in order. Later axes are cut last, so a chunk's rows are consecutive ones of the whole stack."""
    axes = [spans(slice(0, shape[-1]), min(row_unit, shape[-2]), k_unit)]
    across, unit = length(axes[0][0]), row_unit
    for size in reversed(shape[:-1]):
        axes.append(spans(slice(0, size), across, unit))
        across, unit = across * length(axes[-1][0]), 1
    return itertools.product(*reversed(axes))


def within(array: np.ndarray, chunk: Chunk) -> np.ndarray:
    """The view that `chunk` needs of an array that broadcasts against the whole."""
    index = zip(array.shape, chunk[-array.ndim :], strict=True)
    return array[tuple(slice(None) if size == 1 else span for size, span in index)]


def _groups_in(span: slice, extent: int) -> slice:
    """The groups of `extent` entries that start in `span`, or the one that spans the whole axis."""
    return slice(ceil_div(span.start, extent), ceil_div(span.stop, extent)) if extent else slice(0, 1)


def data_index(chunk: Chunk, format: Format) -> Chunk:
    """Where the codes lie of a chunk that starts on a byte."""
    return (*chunk[:-1], slice(format.element.bytes_for(chunk[-1].start), format.element.bytes_for(chunk[-1].stop)))


def scale_index(chunk: Chunk, format: Format) -> Chunk:
    """Where the plain scales lie of a chunk that starts with a group."""
    return (*chunk[:-2], _groups_in(chunk[-2], format.group_rows), _groups_in(chunk[-1], format.group_k))


def part_of(q: Quantized, chunk: Chunk) -> Quantized:
    """A chunk as an operand of its own. It may start at any row, and along K with a group and on a byte."""
    format, scale = q.format, None
    if q.scale is not None:
        *stack, rows, columns = scale_index(chunk, format)
        scale = q.scale[(*stack, slice(None), columns)]
        if format.group_rows > 1:
            of_each_row = np.arange(chunk[-2].start, chunk[-2].stop) // format.group_rows
            scale, format = scale[..., of_each_row, :], replace(format, group_rows=1)
        else:
            scale = scale[..., rows, :]
    outer = None if q.global_scale is None else within(global_values(q.global_scale, q.shape), chunk)
    zero_point = None if q.zero_point is None else q.zero_point[scale_index(chunk, format)]
    return Quantized(q.data[data_index(chunk, format)], scale, format, length(chunk[-1]), outer, zero_point)
