"""A matmul operand as the tensor cores may see it: what the error bound needs to know of one side."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mxgen.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP32, Number
from mxgen.reference.codes import nearest
from mxgen.reference.quantized import Quantized, element_values, global_values, multiply_groups, scale_values
from mxgen.targets import FP8_TYPES, NARROW_TYPES

PROMOTION = 128
"""Elements of K after which a product is promoted from the FP8 tensor cores, unless the precision lets it stay."""


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.float64, copy=False)


def _smallest_normal(number: Number) -> float:
    return 2.0**number.emin


class TensorCoreOperand:
    """Arrays are (..., rows, K). NaN and Inf count as zero: no output that they reach is finite."""

    def __init__(self, q: Quantized, precision: str) -> None:
        self.format = format = q.format
        self.codes = _finite(element_values(q))
        self.scales = multiply_groups(np.ones(q.shape), _finite(scale_values(q)), format)
        self.outer = _finite(global_values(q.global_scale, q.shape))
        self.values = self.codes * self.scales * self.outer

        may_shift = format.scale == E8M0 and format.element in (*FP8_TYPES, *NARROW_TYPES)
        self.shifted = may_shift and (format.element == E2M1 or precision in ("fast", "fp8"))
        self.container = E5M2 if format.element == E5M2 else E4M3
        self._fine_groups = 0 < format.group_k < PROMOTION and format.scale != FP32
        self.fits_fp8 = self.shifted or (format.element in FP8_TYPES and not self._fine_groups)
        self.run = 0 if self.shifted else format.group_k
        """Elements of K after which a scale must be applied to the sum; 0 for never."""

    @cached_property
    def inner(self) -> np.ndarray:
        """Magnitudes before the factors that are applied in fp32."""
        return np.abs(self.codes if self.format.scale == FP32 else self.codes * self.scales)

    @cached_property
    def factors(self) -> np.ndarray:
        """The most that multiplies a sum in fp32, for every 16 of K. One-byte scales of small groups go in earlier."""
        scales = np.abs(self.scales[..., ::16])
        return (np.ones_like(scales) if self._fine_groups else scales) * np.maximum(np.abs(self.outer), 1)

    @cached_property
    def unshrunk(self) -> np.ndarray:
        """Magnitudes without their factors below 1: the most that an underflowed factor can be multiplied by."""
        headroom = 2.0**self._shift if self.shifted else 1
        return np.abs(self.codes) * np.maximum(np.abs(self.scales), headroom) * np.maximum(np.abs(self.outer), 1)

    @cached_property
    def _shift(self) -> int:
        """log2 of the largest power of two that keeps the element type's Max inside the container."""
        return int(np.floor(np.log2(self.container.max / self.format.element.max)))

    @cached_property
    def _row_factor(self) -> np.ndarray:
        largest = self.scales.max(-1, keepdims=True, where=self.codes != 0, initial=2.0**E8M0.tiny_exponent)
        return largest * 2.0**-self._shift

    def change(self, on_fp8: bool) -> np.ndarray:
        """How far each value may move before it is multiplied."""
        if self.format.scale != E8M0:
            return np.zeros_like(self.values)
        step = 2.0**BF16.tiny_exponent
        change = np.where(np.rint(self.inner / step) * step == self.inner, 0, np.minimum(self.inner, step))
        if on_fp8 and self.shifted and self.format.element != E2M1:
            moved = nearest(self.inner / self._row_factor, self.container) * self._row_factor
            change = np.maximum(change, np.abs(moved - self.inner))
        return change * np.abs(self.outer)

    def aligned(self, on_fp8: bool) -> np.ndarray:
        """Signed values, raised to what decides a sum's alignment: a subnormal counts as the smallest normal."""
        floor = _smallest_normal(self.format.element) * np.abs(self.scales)
        if self.format.scale == E8M0:
            floor = np.maximum(floor, _smallest_normal(BF16))
        if on_fp8 and self.shifted:
            floor = np.maximum(floor, _smallest_normal(self.container) * self._row_factor)
        return np.sign(self.values) * np.maximum(np.abs(self.values) + self.change(on_fp8), floor * np.abs(self.outer))

    def last_bits(self) -> np.ndarray:
        """The value of each element's lowest set bit, scales included; Inf for a zero."""
        fraction, exponent = np.frexp(np.abs(self.codes))
        steps = (fraction * 256).astype(np.int32)
        last = np.ldexp((steps & -steps) / 256, exponent) * np.abs(self.scales * self.outer)
        return np.where(last == 0, np.inf, last)
