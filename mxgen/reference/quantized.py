"""Stored matrices, the values they stand for, and their exact product."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mxgen.errors import ArgumentError
from mxgen.formats import FP32, Format, IntegerType, Number
from mxgen.reference.codes import decode, unpack


@dataclass(frozen=True, eq=False)
class Quantized:
    """A matrix or a stack of them. An element's value is (code - zero point) x scale x global scale."""

    data: np.ndarray  # uint8 (..., rows, bytes)
    scale: np.ndarray | None  # plain (..., *format.scale_shape(rows, k)): of `scale_dtype`; None if unscaled
    format: Format
    k: int
    global_scale: np.ndarray | None = None  # float32: one value, one per matrix (...), or one per row (..., rows, 1)
    zero_point: np.ndarray | None = None  # uint8, shaped like the scales, if the format has them

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.k)


def dequantize(q: Quantized) -> np.ndarray:
    """Every element's exact value, as float64."""
    values = element_values(q)
    if q.format.scale is not None or q.global_scale is not None:
        with np.errstate(invalid="ignore"):
            multiply_groups(values, scale_values(q) * global_values(q.global_scale, q.shape), q.format)
    return values


def matmul(a: Quantized, w: Quantized, bias: ArrayLike | None = None) -> np.ndarray:
    """a @ w.T + bias in float64. Stacks broadcast; `bias` is (N,) or one row for each matrix."""
    if a.k != w.k:
        raise ArgumentError(f"w: got K = {w.k}, expected a's K = {a.k}")
    with np.errstate(invalid="ignore"):
        product = dequantize(a) @ dequantize(w).mT
        return product if bias is None else product + bias_values(bias)


def bias_values(bias: ArrayLike) -> np.ndarray:
    return np.asarray(bias).astype(np.float64)[..., None, :]


def element_values(q: Quantized) -> np.ndarray:
    """The codes' values before any scale, and after any zero point."""
    element = q.format.element
    values = decode(unpack(q.data, element, q.k), element)
    if q.zero_point is None and not q.format.zero_point:
        return values
    shape = (*q.shape[:-2], *q.format.scale_shape(*q.shape[-2:]))
    got = None if q.zero_point is None else f"{q.zero_point.dtype} of shape {q.zero_point.shape}"
    if got != (expected := f"uint8 of shape {shape}" if q.format.zero_point else None):
        raise ArgumentError(f"zero_point: got {got}, expected {expected} for {q.format.name}")
    assert q.zero_point is not None and isinstance(element, IntegerType)
    check_zero_points(q.zero_point, element)
    return values + element.middle - for_each_column(q.zero_point, q.format, q.k)


def check_zero_points(zero_point: np.ndarray, integer: IntegerType) -> None:
    if (largest := zero_point.max(initial=0)) > integer.top_level:
        raise ArgumentError(
            f"zero_point: got {largest}, expected values from 0 to {integer.top_level} for {integer.name}"
        )


def scale_dtype(scale: Number | None) -> np.dtype:
    """fp32 scales are held as they are, and the others as their codes."""
    return np.dtype(np.float32 if scale == FP32 else np.uint16 if scale and scale.bits == 16 else np.uint8)


def scale_values(q: Quantized) -> np.ndarray:
    """Each row's scales as float64 (..., rows, groups along K). An unscaled operand has ones."""
    *leading, rows, k = q.shape
    if q.format.scale is None:
        return np.ones((*leading, rows, 1))
    shape = (*leading, *q.format.scale_shape(rows, k))
    dtype = scale_dtype(q.format.scale)
    if q.scale is None or q.scale.shape != shape or q.scale.dtype != dtype:
        got = None if q.scale is None else f"{q.scale.dtype} of shape {q.scale.shape}"
        raise ArgumentError(f"scale: got {got}, expected {dtype} of shape {shape}")
    with np.errstate(invalid="ignore"):
        scales = q.scale.astype(np.float64) if q.format.scale == FP32 else decode(q.scale, q.format.scale)
    return for_each_row(scales, q.format, rows)


def global_values(global_scale: ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    """The global scale of a tensor of `shape`, as float32 that broadcasts against (..., rows, 1)."""
    values = np.asarray(1 if global_scale is None else global_scale, np.float32)
    if values.size == 1:
        return values.reshape(1, 1)
    if values.shape == shape[:-2]:
        return values[..., None, None]
    if values.shape in ((*shape[:-1], 1), (*shape[:-2], 1, 1)):
        return values
    raise ArgumentError(
        f"global_scale: got shape {values.shape}, expected one value, one per matrix {shape[:-2]} "
        f"or one per row {(*shape[:-1], 1)}"
    )


def for_each_row(per_group: np.ndarray, format: Format, rows: int) -> np.ndarray:
    """Repeats an array shaped like the plain scales so that every row has its own entries."""
    if format.group_rows == 1:
        return per_group
    return np.repeat(per_group, min(format.group_rows or rows, rows), axis=-2)[..., :rows, :]


def for_each_column(per_group: np.ndarray, format: Format, k: int) -> np.ndarray:
    """The same along K. The result may leave that axis to broadcasting."""
    return np.repeat(per_group, format.group_k, axis=-1)[..., :k] if format.group_k else per_group


def multiply_groups(values: np.ndarray, factors: np.ndarray, format: Format) -> np.ndarray:
    """Multiplies `values` (..., rows, K) by `factors` (..., rows, groups along K), in place."""
    if not format.group_k:
        values *= factors
        return values
    whole = values.shape[-1] // format.group_k
    end = whole * format.group_k
    groups = values[..., :end].reshape(*values.shape[:-1], whole, format.group_k)  # splitting an axis never copies
    groups *= factors[..., :whole, None]
    if end < values.shape[-1]:
        values[..., end:] *= factors[..., whole:]
    return values


def group_maxima(magnitudes: np.ndarray, format: Format) -> np.ndarray:
    """The largest of each group's non-negative entries, shaped like the plain scales."""
    for axis, extent in ((-1, format.group_k), (-2, format.group_rows)):
        if not extent:
            magnitudes = magnitudes.max(axis, keepdims=True, initial=0)
        elif extent > 1:
            magnitudes = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[axis], extent), axis)
    return magnitudes
