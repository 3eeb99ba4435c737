"""How far a matmul's output may lie from the exact product, element by element. docs/numerics.md derives it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from mxgen.epilogue import Expression
from mxgen.formats import FP16, FP32, Number, ceil_div, checked_precision, round_up
from mxgen.reference.codes import nearest
from mxgen.reference.epilogue import check_inputs, checked_expression, evaluate, product_parts
from mxgen.reference.intervals import Interval, carry
from mxgen.reference.quantized import Quantized, bias_values, matmul
from mxgen.reference.tensor_core import PROMOTION, TensorCoreOperand

FP8_SUM_BITS = 13
"""Fraction bits that the FP8 tensor cores of sm_89 and sm_90 keep."""


def error_bound(
    a: Quantized,
    w: Quantized,
    bias: ArrayLike | None = None,
    *,
    out: Number,
    precision: str = "exact",
    epilogue: str | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    interleaved: bool = False,
) -> np.ndarray:
    """The most that |output - matmul(a, w, bias)| may be. Inf where the output may overflow; 0 at NaN and Inf.

    With an `epilogue`, the distance is from `apply_epilogue` of that product.
    """
    bound = OutputBound(a, w, bias, precision, epilogue, inputs, interleaved)
    limits, exact = bound.limits(out), bound.exact
    with np.errstate(invalid="ignore"):
        distance = np.maximum(np.abs(limits.high - exact), np.abs(exact - limits.low))
    if epilogue is not None:
        distance = np.where(limits.nan, np.inf, distance)
    return np.where(np.isfinite(exact), distance, 0)


def check_matmul(
    got: ArrayLike,
    a: Quantized,
    w: Quantized,
    bias: ArrayLike | None = None,
    *,
    out: Number,
    precision: str = "exact",
    epilogue: str | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    interleaved: bool = False,
) -> str | None:
    """Describes the first element of `got` that no correct kernel could give, or returns None.

    NaN must stand exactly where the exact product has it, and Inf must keep its sign (FP8 outputs saturate). Where
    rounding decides whether a step of the `epilogue` is finite, either outcome passes.
    """
    return OutputBound(a, w, bias, precision, epilogue, inputs, interleaved).check(got, out)


class OutputBound:
    """A matmul's exact output, after its epilogue if it has one, and the values that a correct kernel may give."""

    def __init__(
        self,
        a: Quantized,
        w: Quantized,
        bias: ArrayLike | None,
        precision: str,
        epilogue: str | Expression | None,
        inputs: Mapping[str, ArrayLike] | None,
        interleaved: bool,
    ) -> None:
        self._product = _ProductBound(a, w, bias, precision)
        self._inputs, self._interleaved = inputs or {}, interleaved
        self.exact, self.may_use_fp8 = self._product.exact, self._product.may_use_fp8
        self._expression = checked_expression(epilogue, self._inputs, interleaved)
        if self._expression is not None:
            parts = product_parts(self.exact, self._expression, interleaved)
            check_inputs(parts, self._inputs)
            self.exact = evaluate(self._expression, parts, self._inputs)

    def limits(self, out: Number, *, allow_fp8: bool = True) -> Interval:
        product, exact = self._product, self._product.exact
        on_fp8, nan = allow_fp8 and self.may_use_fp8, np.isnan(exact) | (product.overflows & np.isfinite(exact))
        if self._expression is None:
            return Interval(*product.limits(out, on_fp8), nan)
        low, high = product.limits(FP32, on_fp8)
        y = Interval(np.minimum(low, exact), np.maximum(high, exact), nan)
        return carry(self._expression, y, self._inputs, interleaved=self._interleaved).rounded(out)

    def check(self, got: ArrayLike, out: Number) -> str | None:
        exact, values = self.exact, np.asarray(got).astype(np.float64)
        if values.shape != exact.shape:
            return f"got shape {values.shape}, expected {exact.shape}"
        # The 16-bit route's limits are the narrower and much the cheaper, so they go first.
        for allow_fp8 in (False, True) if self.may_use_fp8 else (False,):
            limits = self.limits(out, allow_fp8=allow_fp8)
            wrong = ~limits.holds(values)
            if not wrong.any():
                return None
        at = tuple(int(index) for index in np.argwhere(wrong)[0])
        return (
            f"{wrong.sum()} of {wrong.size} elements are wrong; the first is at {at}: got {values[at]:.9g}, "
            f"expected {exact[at]:.9g} (from {limits.low[at]:.9g} to {limits.high[at]:.9g} in {out.name})"
        )


class _ProductBound:
    """The exact product, and the terms of its error bound."""

    def __init__(self, a: Quantized, w: Quantized, bias: ArrayLike | None, precision: str) -> None:
        checked_precision(precision)
        self.exact = matmul(a, w, bias)
        self.a, self.w = (TensorCoreOperand(q, precision, other.format.element) for q, other in ((a, w), (w, a)))
        self.k, self.precision = a.k, precision
        self.bias = 0 if bias is None else np.abs(bias_values(bias))
        self.may_use_fp8 = self.a.fits_fp8 and self.w.fits_fp8
        self.overflows = self._overflows()

    def limits(self, out: Number, on_fp8: bool) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest correct output. Rounding keeps order, so the ends are simply rounded."""
        a, w = self.a.aligned(on_fp8), self.w.aligned(on_fp8)
        reach = _reach(a, w)
        drift, error = self._operand_error(on_fp8)
        if on_fp8:
            error = error + self._fp8_sum_error(a, w, reach, moved=2 * error)  # a move's range includes 0
        error = error + self._fp32_steps() * 2.0**-24 * reach + 2.0**-22 * self.bias + self._underflow_error()
        error = np.where(self.overflows, np.inf, np.where(reach > 0, error, 0))
        error = np.where(np.isfinite(self.exact), error, 0)
        return nearest(self.exact + drift - error, out), nearest(self.exact + drift + error, out)

    def _operand_error(self, on_fp8: bool) -> tuple[np.ndarray, np.ndarray]:
        """The middle, and half the width, of what the operands' moves may add to the product."""
        moves = self.a.moves(on_fp8), self.w.moves(on_fp8)
        if not any(move.any() for pair in moves for move in pair):
            return np.zeros(()), np.zeros(())
        (middle_a, half_a), (middle_w, half_w) = (((high + low) / 2, (high - low) / 2) for low, high in moves)
        a, w = self.a.values + middle_a, self.w.values + middle_w
        drift = middle_a @ w.mT + self.a.values @ middle_w.mT
        return drift, half_a @ (np.abs(w) + half_w).mT + np.abs(a) @ half_w.mT

    def _fp32_steps(self) -> float:
        """Roundings, in units of 2^-24 of the largest partial sum.

        Eight products and the running sum are each cut to 24 fraction bits and their sum to 23: 11 units. One more
        covers adding partial sums in fp32, and 16 in all the scales and the epilogue.
        """
        elements = {self.a.format.element, self.w.format.element}
        terms = 2 if FP16 in elements and len(elements) > 1 else 1  # fp16 may be split into two bf16 terms
        return terms * 12 * round_up(self.k, PROMOTION) / 8 + 16

    def _underflow_error(self) -> np.ndarray:
        a, w = self.a, self.w
        later_factors = _later_factors(a) * _later_factors(w).mT
        return 2.0**FP32.tiny_exponent * (2 * a.unshrunk @ w.unshrunk.mT + self._fp32_steps() * later_factors)

    def _fp8_sum_error(self, a: np.ndarray, w: np.ndarray, reach: np.ndarray, moved: np.ndarray) -> np.ndarray:
        """What a 13-bit accumulator loses, run by run of K. A run whose products all lie on its grid loses nothing."""
        runs = [run for run in (self.a.run, self.w.run) if run]
        length = min(runs, default=PROMOTION)
        stays = self.precision != "exact" and not runs
        last_a, last_w = self.a.last_bits(), self.w.last_bits()
        error, total, least, greatest = (np.zeros_like(reach) for _ in range(4))
        finest = np.full_like(reach, np.inf)
        for start in range(0, self.k, length):
            run = np.s_[..., start : start + length]
            largest = _reach(a[run], w[run])
            last = last_a[run].min(-1, keepdims=True) * last_w[run].min(-1, keepdims=True).mT
            if stays:
                # The sum carried in began at some earlier run, since K may be split.
                carried = np.maximum(total - least, greatest - total) + error + moved
                largest = np.where(self.w.may_have_outliers.mT, reach, np.minimum(largest + carried, reach))
                last = finest = np.minimum(finest, last)
                total = total + self.a.values[run] @ self.w.values[run].mT
                least, greatest = np.minimum(least, total), np.maximum(greatest, total)
            # One cut for each product, and two for the running sum in every pass of 16.
            cuts = min(length, self.k - start) + 2 * ceil_div(length, 16)
            bits = np.frexp(largest / last * (1 + 2.0**-40))[1] - 1 - FP8_SUM_BITS
            error = error + cuts * np.ldexp(np.where(bits > 0, last, 0), bits)
        return error

    def _overflows(self) -> np.ndarray:
        """Where an operand leaves its 16-bit range, or fp32's is left by a sum or by the product of two scales."""
        a, w = self.a, self.w
        found = a.out_of_range | w.out_of_range.mT
        stages = [(a.inner, w.inner), (np.abs(a.values), np.abs(w.values))]
        if w.format.rounds_with_scale:  # its scales may follow the sums
            stages.append((a.inner, np.abs(w.codes)))
        if self.may_use_fp8 and (a.shifted or w.shifted):
            stages.append((a.accumulated, w.accumulated))
        for left, right in stages:
            if left.max(initial=0) * right.max(initial=0) * self.k > FP32.max:
                found = found | (_reach(left * np.sign(a.codes), right * np.sign(w.codes)) > FP32.max)
        if a.factors.max(initial=0) * w.factors.max(initial=0) > FP32.max:
            for run in range(a.factors.shape[-1]):
                found = found | (a.factors[..., :, None, run] * w.factors[..., None, :, run] > FP32.max)
        return np.asarray(found)


def _reach(a: np.ndarray, w: np.ndarray) -> np.ndarray:
    """The largest magnitude of any partial sum, in any order: that of all positive products or all negative ones."""
    return (np.abs(a) @ np.abs(w).mT + np.abs(a @ w.mT)) / 2


def _later_factors(operand: TensorCoreOperand) -> np.ndarray:
    """The most by which each row's fp32 accumulators may still be multiplied."""
    scales = np.abs(operand.scales).max(-1, keepdims=True, initial=1) if operand.format.has_wide_scales else 1
    quarters = 4 if operand.format.rounds_with_scale else 1  # int4 may decode to a quarter of its values
    return quarters * scales * np.maximum(np.abs(operand.outer), 1)
