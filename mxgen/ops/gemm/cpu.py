"""Matmuls on CPU tensors: the numpy reference, chunk by chunk."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, repeat
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mxgen import reference
from mxgen.errors import ArgumentError
from mxgen.formats import swizzled_size
from mxgen.operand import Operand
from mxgen.ops import chunks
from mxgen.ops.chunks import Chunk, length, part_of, scale_index, spans
from mxgen.ops.gemm.checks import Matmul
from mxgen.ops.planes import without_tops
from mxgen.ops.storage import NUMBERS, scales_to_numpy, to_numpy
from mxgen.reference import Quantized
from mxgen.reference.codes import nearest
from mxgen.reference.epilogue import evaluate, product_parts

_Stack = TypeVar("_Stack", Tensor, np.ndarray)

_K_UNIT = 128
"""Every format's bytes, and its groups up to this size, start at the multiples of this."""

_BAND_CHUNKS = 32


def run_reference(call: Matmul, out: Tensor) -> None:
    """Computes an arranged call into `out`, a `writable_view`."""
    out = out.detach()
    for entry, chunk, values in _computed(call, slice(0, math.prod(call.shape[:2])), slice(0, call.shape[2])):
        out[entry][chunk] = values


class ResultReader:
    """Gives chunks of an arranged call's fp32 result, whose own shape is `shape`. What no group covers is zero.

    It computes a band of rows at a time, so that W is decoded for many rows at once and the whole is never held.
    """

    def __init__(self, call: Matmul, shape: tuple[int, ...]) -> None:
        self._call, self._shape = call, shape
        self._start, self._band = 0, np.empty((0, shape[-1]), np.float32)

    def __call__(self, chunk: Chunk) -> np.ndarray:
        (*rows, columns), (*stack, n) = chunk, self._shape
        start, count = int(np.ravel_multi_index([span.start for span in rows], stack)), math.prod(map(length, rows))
        sizes, height = tuple(map(length, chunk)), _BAND_CHUNKS * chunks.ELEMENTS // n
        if count > height:
            return self._window(slice(start, start + count), columns).reshape(sizes)
        if not self._start <= start <= self._start + len(self._band) - count:
            band = slice(start, min(start + height, math.prod(stack)))
            self._start, self._band = start, self._window(band, slice(0, n))
        return self._band[start - self._start :][:count, columns].reshape(sizes)

    def _window(self, rows: slice, columns: slice) -> np.ndarray:
        window = np.zeros((length(rows), length(columns)), np.float32)
        for entry, (part, across), values in _computed(self._call, rows, columns):
            first = entry * self._call.shape[1] - rows.start
            window[_shifted(part, first), _shifted(across, -columns.start)] = values.numpy()
        return window


def _computed(call: Matmul, stack_rows: slice, out_columns: slice) -> Iterator[tuple[int, Chunk, Tensor]]:
    """A window of the result, as chunks with the index of their matrix. `stack_rows` count through all matrices."""
    a = _HostMatrices(call.a_name, call.a, is_cut=call.grouping in ("m", "k"))
    w = _HostMatrices(call.w_name, call.w, is_cut=call.grouping in ("n", "k"))
    k_unit = max(_K_UNIT, call.a.format.group_k, call.w.format.group_k)
    for group, (all_rows, all_columns, k) in enumerate(_groups(call)):
        a.unswizzle_group(group, (all_rows, k))
        w.unswizzle_group(group, (all_columns, k))
        entry, pair = group if call.shape[0] > 1 else 0, 2 if call.fusion.gated else 1
        wanted_rows = _common(all_rows, _shifted(stack_rows, -entry * call.shape[1]))
        wanted_columns = _common(slice(all_columns.start // pair, all_columns.stop // pair), out_columns)
        if length(wanted_rows) <= 0 or length(wanted_columns) <= 0:
            continue
        left, right = a.matrix(group), w.matrix(group)
        # Square chunks are decoded the fewest times. K and N are cut alike for every M, which batch invariance needs.
        steps = spans(k, min(length(all_columns), math.isqrt(chunks.ELEMENTS)), k_unit)
        for columns in spans(wanted_columns, pair * length(steps[0])):
            for rows in spans(wanted_rows, max(length(steps[0]), pair * length(columns))):
                products = [_product(call, group, left, right, (rows, each), steps) for each in _w_rows(call, columns)]
                yield entry, (rows, columns), _finished(call, np.concatenate(products, -1), group, (rows, columns))


def _shifted(span: slice, by: int) -> slice:
    return slice(span.start + by, span.stop + by)


def _common(one: slice, other: slice) -> slice:
    return slice(max(one.start, other.start), min(one.stop, other.stop))


def _w_rows(call: Matmul, columns: slice) -> list[slice]:
    """The rows of W that these columns of the output need."""
    if not call.fusion.gated:
        return [columns]
    if call.fusion.interleaved:
        return [slice(2 * columns.start, 2 * columns.stop)]
    return [columns, slice(columns.start + call.shape[-1], columns.stop + call.shape[-1])]


def _product(call: Matmul, group: int, a: Quantized, w: Quantized, chunk: Chunk, steps: list[slice]) -> np.ndarray:
    """Adds up the products of the parts along K, and the bias, in float64."""
    multiply, (rows, columns) = _row_by_row if call.batch_invariant else reference.matmul, chunk
    parts = (multiply(part_of(a, (rows, step)), part_of(w, (columns, step))) for step in steps)
    with np.errstate(all="ignore"):
        total = next(parts)
        for part in parts:
            total += part
        if call.bias is not None:
            total += _entry(call.bias.detach(), group)[columns].double().numpy()
    return total


def _finished(call: Matmul, values: np.ndarray, group: int, chunk: Chunk) -> Tensor:
    """Runs the epilogue in float64, and rounds once."""
    if expression := call.fusion.expression:
        inputs = {}
        for name, given in zip(expression.inputs, call.fusion.inputs.values(), strict=True):
            whole = _entry(given.tensor.detach(), group).expand(call.shape[1:])
            inputs[name] = whole[chunk].double().numpy()
        values = evaluate(expression, product_parts(values, expression, call.fusion.interleaved), inputs)
    if call.out_scale is not None:
        with np.errstate(all="ignore"):
            values = values / call.out_scale.item()
    return torch.from_numpy(nearest(values, NUMBERS[call.dtype])).to(call.dtype)


def _row_by_row(a: Quantized, w: Quantized) -> np.ndarray:
    """BLAS picks the order of a sum by the number of rows, and where terms cancel that shows even in bf16."""
    return (reference.dequantize(a)[:, None] @ reference.dequantize(w).T)[:, 0]


def _groups(call: Matmul) -> Iterator[Chunk]:
    """Each group's part of M, N and K. An offset counts as no less than the one before it."""
    whole = {"m": slice(0, call.a.rows), "n": slice(0, call.w.rows), "k": slice(0, call.a.k)}
    if call.offs is None:
        return repeat(tuple(whole.values()), call.groups)
    extent = whole[call.grouping].stop
    ends = [0, *call.offs.clamp(0, extent).cummax(0).values.tolist()]
    step = max(16, call.a.format.group_k, call.w.format.group_k)
    if call.grouping == "k" and any(end % step and end != extent for end in ends):
        raise ArgumentError(f"offs: got {call.offs.tolist()}, expected multiples of {step} along K")
    return (tuple((whole | {call.grouping: slice(*cut)}).values()) for cut in pairwise(ends))


def _entry(stack: _Stack, group: int) -> _Stack:
    return stack[group if len(stack) > 1 else 0]


class _HostMatrices:
    """An operand's matrices as the reference takes them: views, but for scales that are swizzled."""

    def __init__(self, name: str, operand: Operand[Tensor], *, is_cut: bool) -> None:
        operand = without_tops(operand)
        scale = None if operand.scale is None else scales_to_numpy(operand.scale)
        self._name, self._operand = name, replace(replace(operand, scale=None).map(to_numpy), scale=scale)
        self._plain_shape = operand.format.scale_shape(operand.rows, operand.k)
        # Scales that were swizzled group by group are gathered here, as the groups come.
        self._plain = np.empty(self._plain_shape, np.uint8) if is_cut and operand.swizzled else None
        self._position = 0

    def unswizzle_group(self, group: int, chunk: Chunk) -> None:
        """Must see every group in order, since each one's scales start where those of the last end."""
        if self._plain is None or self._operand.scale is None:
            return
        plain, flat = self._plain[scale_index(chunk, self._operand.format)], self._operand.scale[0]
        start, self._position = self._position, self._position + swizzled_size(*plain.shape)
        if self._position > len(flat):
            raise ArgumentError(
                f"{self._name}: got {len(flat)} swizzled scales, expected at least {self._position} "
                f"for groups 0 to {group}, each padded alone"
            )
        plain[...] = reference.unswizzle_scales(flat[start : self._position], *plain.shape)

    def matrix(self, group: int) -> Quantized:
        operand, scale = self._operand, self._plain
        if scale is None and operand.scale is not None:
            scale = _entry(operand.scale, group)
            if operand.swizzled:
                scale = reference.unswizzle_scales(scale, *self._plain_shape)
        outer = None if operand.global_scale is None else _entry(operand.global_scale, group)[:, None]
        zero_point = None if operand.zero_point is None else _entry(operand.zero_point, group)
        return Quantized(_entry(operand.data, group), scale, operand.format, operand.k, outer, zero_point)
