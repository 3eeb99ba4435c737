"""A matmul operand as the tensor cores may see it: what the error bound needs to know of one side."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from mxgen.formats import BF16, E2M1, E4M3, E5M2, E8M0, FP16, FP32, Element, IntegerType, Number
from mxgen.reference.codes import nearest
from mxgen.reference.quantized import Quantized, element_values, global_values, multiply_groups, scale_values
from mxgen.targets import FP8_TYPES, NARROW_TYPES

PROMOTION = 128
"""Elements of K after which a product is promoted from the FP8 tensor cores, unless the precision lets it stay."""


def _finite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, 0).astype(np.float64, copy=False)


def smallest_normal(number: Element) -> float:
    """Integers and tables reach the tensor cores in another type, and have no subnormals of their own."""
    return 2.0**number.emin if isinstance(number, Number) else 0


def rounding_type(other: Element) -> Number:
    """What an operand that `may_round` is rounded to, beside one with such elements."""
    return FP16 if other == FP16 else BF16


class TensorCoreOperand:
    """Arrays are (..., rows, K). NaN and Inf count as zero: no output that they reach is finite."""

    def __init__(self, q: Quantized, precision: str, other: Element = BF16) -> None:
        self._wide = rounding_type(other)
        self.format = format = q.format
        self.codes = _finite(element_values(q))
        self.scales = multiply_groups(np.ones(q.shape), _finite(scale_values(q)), format)
        self.outer = _finite(global_values(q.global_scale, q.shape))
        self.values = self.codes * self.scales * self.outer

        self.container = E5M2 if format.element == E5M2 else E4M3
        self._fine_groups = 0 < format.group_k < PROMOTION and not format.has_wide_scales
        self._runs_as_stored = as_stored = (
            format.element in FP8_TYPES and not self._fine_groups and format.group_k % 32 == 0
        )
        if format.scale == E8M0:
            allowed = precision == "fp8" or (precision == "fast" and format.element != E2M1)
            self._rounds = allowed and format.element in (*FP8_TYPES, *NARROW_TYPES)
        else:
            self._rounds = precision == "fp8" and format.element in (E4M3, *NARROW_TYPES) and not as_stored
        self.shifted = self._rounds or (format.scale == E8M0 and format.element == E2M1)
        self.fits_fp8 = self.shifted or (format.element in FP8_TYPES and not self._fine_groups)
        self.run = 0 if self.shifted else format.group_k
        """Elements of K after which a scale must be applied to the sum; 0 for never."""

    @cached_property
    def inner(self) -> np.ndarray:
        """Magnitudes before the factors that are applied in fp32."""
        scaled_later = self.format.has_wide_scales and not self.format.rounds_with_scale
        return np.abs(self.codes if scaled_later else self.codes * self.scales)

    @cached_property
    def out_of_range(self) -> np.ndarray:
        """Rows that leave the range of their 16-bit type. Code 0 counts too, since it fills up a ragged last group."""
        format, element = self.format, self.format.element
        limit, found = self._wide.max if format.rounds_with_scale else BF16.max, self.inner
        if format.zero_code != 0 and not isinstance(element, Number) and format.scaled_along_k | format.zero_point:
            filling = element.top_level if format.zero_point and isinstance(element, IntegerType) else element.values[0]
            found = np.concatenate([found, np.abs(filling * self.scales[..., -1:])], -1)
        return np.asarray((found > limit).any(-1, keepdims=True))

    @cached_property
    def factors(self) -> np.ndarray:
        """The most that multiplies a sum in fp32, for every 16 of K. One-byte scales of small groups go in earlier."""
        scales = np.abs(self.scales[..., ::16])
        scales = np.ones_like(scales) if self._fine_groups or self.format.rounds_with_scale else scales
        if self._rounds:  # a row of zeros keeps the factor 1
            scales = np.maximum(scales, np.maximum(self._row_factor, 1))
        return scales * np.maximum(np.abs(self.outer), 1)

    @cached_property
    def accumulated(self) -> np.ndarray:
        """Magnitudes as they reach an fp32 accumulator from the FP8 tensor cores, before the epilogue's factors."""
        scaled = np.abs(self.codes * self.scales)
        as_stored = (scaled if self.format.scaled_along_k else np.abs(self.codes)) * self._runs_as_stored
        return np.maximum(as_stored, nearest(scaled / self._row_factor, self.container)) if self.shifted else as_stored

    @cached_property
    def may_have_outliers(self) -> np.ndarray:
        """Rows of FP4 of which some blocks may be added apart from the rest, so that they cancel none of its sums."""
        assert self.format.scale is not None
        least, most = (extreme(self.scales, -1, keepdims=True) for extreme in (np.min, np.max))
        return (self.format.element == E2M1) & ((most > 16 * least) | (least < smallest_normal(self.format.scale)))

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
        """The power of two that a shifted row keeps. A scale with a mantissa takes one binade of the headroom."""
        scale = self.format.scale
        assert scale is not None
        largest = np.abs(self.scales).max(-1, keepdims=True, where=self.codes != 0, initial=2.0**-scale.bias)
        return np.ldexp(1.0, np.frexp(largest)[1] - 1 - self._shift + (scale != E8M0))

    @cached_property
    def _rounding_moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest move: a value stays, or rounds on its row's grid, or as a normal number does."""
        exact = self.codes * self.scales
        own_factor = np.ldexp(1.0, np.frexp(exact)[1])
        moves = [(nearest(exact / f, self.container) * f - exact) * self.outer for f in (self._row_factor, own_factor)]
        return np.minimum(np.minimum(*moves), 0), np.maximum(np.maximum(*moves), 0)

    @cached_property
    def _wide_moves(self) -> tuple[np.ndarray, np.ndarray]:
        """The same for a value that stays, or is rounded to 16 bits from its exact value or from fp32."""
        ways: list[tuple[np.ndarray, np.ndarray | int]]
        ways = [(self.codes * self.scales, 1)] if self.format.rounds_with_scale else []
        if not ways or self._wide == BF16:  # the scale follows
            ways.append((self.codes, self.scales))
        moves = [
            _finite(nearest(each, self._wide) - exact) * later * self.outer
            for exact, later in ways
            for each in (exact, nearest(exact, FP32))
        ]
        return np.minimum(np.min(moves, 0), 0), np.maximum(np.max(moves, 0), 0)

    def moves(self, on_fp8: bool) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest amount that may be added to each value before it is multiplied."""
        lost = np.zeros_like(self.values)
        if self.format.scale == E8M0:
            step = 2.0**BF16.tiny_exponent
            on_grid = np.rint(self.inner / step) * step == self.inner
            lost = np.where(on_grid, 0, np.minimum(self.inner, step)) * np.abs(self.outer)
        if self.format.may_round:
            least, greatest = self._wide_moves
            return least - lost, greatest + lost
        if not (on_fp8 and self._rounds):
            return -lost, lost
        least, greatest = self._rounding_moves
        return np.minimum(least, -lost), np.maximum(greatest, lost)

    def aligned(self, on_fp8: bool) -> np.ndarray:
        """Signed values, raised to what decides a sum's alignment: a subnormal counts as the smallest normal."""
        floor = smallest_normal(self.format.element) * np.abs(self.scales)
        if self.format.scale == E8M0:
            floor = np.maximum(floor, smallest_normal(BF16))
        if self.format.may_round:
            floor = np.maximum(
                floor, smallest_normal(self._wide) * (self.format.rounds_with_scale or np.abs(self.scales))
            )
        if on_fp8 and self.shifted:
            floor = np.maximum(floor, smallest_normal(self.container) * self._row_factor)
        least, greatest = self.moves(on_fp8)
        largest = np.maximum(np.abs(self.values + least), np.abs(self.values + greatest))
        return np.sign(self.values) * np.maximum(largest, floor * np.abs(self.outer))

    def last_bits(self) -> np.ndarray:
        """The value of each element's lowest set bit, scales included; Inf for a zero. Rounding only raises it."""
        summed, factors = (self.codes * self.scales, 1) if self.shifted else (self.codes, self.scales)
        fraction, exponent = np.frexp(np.abs(summed))
        steps = np.ldexp(fraction, 32).astype(np.int64)
        last = np.ldexp((steps & -steps) * 2.0**-32, exponent) * np.abs(factors * self.outer)
        return np.where(last == 0, np.inf, last)
