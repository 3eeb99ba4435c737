"""A mixture-of-experts layer, and the values that a correct kernel may give for it. docs/moe.md derives those."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mxgen.formats import E4M3, FP16, FP32, Format, FormatLike, Number, Table, get_format, round_up
from mxgen.reference.bound import FP8_SUM_BITS, OutputBound
from mxgen.reference.codes import nearest
from mxgen.reference.epilogue import checked_expression, evaluate, product_parts
from mxgen.reference.intervals import Interval, carry
from mxgen.reference.quantized import Quantized, dequantize, global_values, matmul, multiply_groups, scale_values
from mxgen.reference.quantizing import PER_MATRIX, quantize
from mxgen.reference.tensor_core import PROMOTION, TensorCoreOperand, smallest_normal

_MULTIPLIER_ERROR = 2.0**-22  # a cast rounds two reciprocals and a product
_UNDERFLOW = 2.0**FP32.emin


@dataclass(frozen=True, eq=False)
class MoeCall:
    """The arguments of `mxgen.moe` as arrays. `number` is the type of x and of the result."""

    x: ArrayLike
    w_in: Quantized
    w_out: Quantized
    expert_ids: ArrayLike
    expert_weights: ArrayLike
    number: Number
    bias_in: ArrayLike | None = None
    bias_out: ArrayLike | None = None
    epilogue: str | None = "swiglu"
    interleaved: bool = False
    activation: FormatLike | None = None
    precision: str = "exact"


def apply_moe(call: MoeCall) -> np.ndarray:
    """The layer with exact matmuls, and with the casts and roundings that define it."""
    outputs, weights = _by_pair(call), _weights(call)
    for expert in _experts(call):
        hidden = nearest(expert.hidden(), FP32 if call.activation else call.number)
        outputs[expert.pairs] = nearest(matmul(expert.cast(hidden), expert.w_out, expert.bias_out), call.number)
    total = np.zeros(np.shape(call.x))
    with np.errstate(invalid="ignore"):
        for choice in range(weights.shape[1]):
            total = nearest(total + weights[:, choice] * outputs[:, choice], FP32)
    return nearest(total, call.number)


def moe_limits(call: MoeCall) -> Interval:
    """The least and the greatest correct result. A token that may meet NaN or Inf on its way has no limits."""
    low, high, weights = _by_pair(call), _by_pair(call), _weights(call)
    with np.errstate(all="ignore"):
        for expert in _experts(call):
            low[expert.pairs], high[expert.pairs] = expert.output_limits()
        ends = weights * low, weights * high
        error = weights.shape[1] * (2.0**-23 * np.maximum(*np.abs(ends)).sum(1) + _UNDERFLOW * weights.any(1))
        least, greatest = np.minimum(*ends).sum(1) - error, np.maximum(*ends).sum(1) + error
    unknown = ~(np.isfinite(least) & np.isfinite(greatest))
    return Interval(np.where(unknown, -np.inf, least), np.where(unknown, np.inf, greatest), unknown).rounded(
        call.number
    )


def check_moe(got: ArrayLike, call: MoeCall) -> str | None:
    """Describes the first element of `got` that no correct kernel could give, or returns None."""
    values = np.asarray(got).astype(np.float64)
    if values.shape != np.shape(call.x):
        return f"got shape {values.shape}, expected {np.shape(call.x)}"
    limits = moe_limits(call)
    if not (wrong := ~limits.holds(values)).any():
        return None
    at = tuple(int(index) for index in np.argwhere(wrong)[0])
    return (
        f"{wrong.sum()} of {wrong.size} elements are wrong; the first is at {at}: got {values[at]:.9g}, "
        f"expected from {limits.low[at]:.9g} to {limits.high[at]:.9g} in {call.number.name}"
    )


def cast_rows(rows: ArrayLike, format: Format) -> Quantized:
    """Casts each row as a matrix of its own. The result's groups lie within rows."""
    q = quantize(np.asarray(rows)[:, None], format, global_scale=PER_MATRIX if format.scale == E4M3 else None)
    if q.scale is None:
        return replace(q, data=q.data[:, 0])
    outer = None if q.global_scale is None else q.global_scale[:, None]
    return Quantized(q.data[:, 0], q.scale[:, 0], replace(format, group_rows=1), q.k, outer)


def _by_pair(call: MoeCall) -> np.ndarray:
    return np.zeros((*np.shape(call.expert_ids), np.shape(call.x)[1]))


def _weights(call: MoeCall) -> np.ndarray:
    """(T, top, 1), with 0 for an absent expert."""
    ids = np.asarray(call.expert_ids)
    return np.where((ids >= 0) & (ids < call.w_in.shape[0]), np.asarray(call.expert_weights, np.float64), 0)[..., None]


def _experts(call: MoeCall) -> Iterator[_ExpertRows]:
    ids = np.asarray(call.expert_ids)
    return (_ExpertRows(call, int(index)) for index in np.unique(ids) if 0 <= index < call.w_in.shape[0])


def _matrix(stack: Quantized, index: int) -> Quantized:
    outer = None
    if stack.global_scale is not None:
        outer = np.broadcast_to(global_values(stack.global_scale, stack.shape), (*stack.shape[:2], 1))[index]
    scale, zero_point = (None if plane is None else plane[index] for plane in (stack.scale, stack.zero_point))
    return Quantized(stack.data[index], scale, stack.format, stack.k, outer, zero_point)


def _hull(*limits: Interval) -> Interval:
    low, high, nan = ([getattr(each, name) for each in limits] for name in ("low", "high", "nan"))
    return Interval(np.minimum.reduce(low), np.maximum.reduce(high), np.logical_or.reduce(nan))


class _ExpertRows:
    """One expert, and the pairs that chose it."""

    def __init__(self, call: MoeCall, index: int) -> None:
        self.call, self.pairs = call, np.nonzero(np.asarray(call.expert_ids) == index)
        self.format = get_format(call.activation, "activation") if call.activation else Format(call.number)
        self.w_in, self.w_out = _matrix(call.w_in, index), _matrix(call.w_out, index)
        self.bias_in, self.bias_out = (
            None if b is None else np.asarray(b)[index] for b in (call.bias_in, call.bias_out)
        )
        self.expression = checked_expression(call.epilogue, {}, call.interleaved)
        self.inputs = self.cast(np.asarray(call.x)[self.pairs[0]])

    def cast(self, rows: np.ndarray) -> Quantized:
        return cast_rows(rows, self.format)

    def hidden(self) -> np.ndarray:
        product = matmul(self.inputs, self.w_in, self.bias_in)
        if self.expression is None:
            return product
        return evaluate(self.expression, product_parts(product, self.expression, self.call.interleaved), {})

    def hidden_limits(self) -> Interval:
        """Before any cast. Gate and up may be rounded to 16 bits, and so may the values that a cast takes."""
        call, expression = self.call, self.expression
        values = OutputBound(self.inputs, self.w_in, self.bias_in, call.precision, None, None, False).limits(FP32)
        if expression is not None:
            values = _hull(values, values.rounded(call.number)) if expression.gated else values
            values = carry(expression, values, {}, interleaved=call.interleaved)
        return _hull(values, values.rounded(call.number)) if call.activation else values.rounded(call.number)

    def output_limits(self) -> tuple[np.ndarray, np.ndarray]:
        hidden = self.hidden_limits()
        known = (np.isfinite(hidden.low) & np.isfinite(hidden.high) & ~hidden.nan).all(-1, keepdims=True)
        low, high = np.where(known, hidden.low, 0), np.where(known, hidden.high, 0)
        subnormal: np.ndarray | float = smallest_normal(self.format.element)
        if self.format.scale:
            low, high, largest_scales = self._cast_limits(low, high)
            subnormal = subnormal * largest_scales
        most = np.maximum(-low, high)
        w = dequantize(self.w_out)
        bias = 0 if self.bias_out is None else self.bias_out.astype(np.float64)
        middle = (low + high) / 2 @ w.T + bias
        error = (high - low) / 2 @ np.abs(w).T + self._matmul_error(most, subnormal) + 2.0**-22 * np.abs(bias)
        error = np.where(known, error, np.inf)
        return nearest(middle - error, self.call.number), nearest(middle + error, self.call.number)

    def _cast_limits(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of the values that the cast of anything from `low` to `high` stands for, and each one's largest scale."""
        element, least, most = self.format.element, np.maximum(np.maximum(low, -high), 0), np.maximum(-low, high)
        assert not isinstance(element, Table)
        outers = self.cast(least).global_scale, self.cast(most).global_scale

        def scales(magnitudes: np.ndarray, under: np.ndarray | None, times: np.ndarray | None) -> np.ndarray:
            q = quantize(magnitudes, replace(self.format, group_rows=1), global_scale=under)
            return multiply_groups(np.ones(q.shape), scale_values(q) * global_values(times, q.shape), q.format)

        # A group's scale grows with its magnitudes, and shrinks as the global scale grows.
        small, large = scales(least, outers[1], outers[0]), scales(most, outers[0], outers[1])

        def lowest(end: np.ndarray) -> np.ndarray:
            end = end - _MULTIPLIER_ERROR * np.abs(end)
            code = nearest(np.minimum(end / small, end / large), element)
            half_step = np.maximum(np.abs(end) / 2**element.mantissa_bits, large * 2.0**element.tiny_exponent) / 2
            return np.maximum(np.minimum(code * small, code * large), np.minimum(end - half_step, element.max * small))

        return lowest(low), -lowest(-high), large

    def _matmul_error(self, most: np.ndarray, subnormal: np.ndarray | float) -> np.ndarray:
        """The second matmul's, for any A whose magnitudes are at most `most`. Those below `subnormal` count as that."""
        precision, k = self.call.precision, most.shape[-1]
        a, w = (
            TensorCoreOperand(self.cast(most), precision),
            TensorCoreOperand(self.w_out, precision, self.format.element),
        )
        on_fp8 = a.fits_fp8 and w.fits_fp8
        terms = 2 if FP16 in (a.format.element, w.format.element) else 1
        relative = 2.0**-24 * (terms * 12 * round_up(k, PROMOTION) / 8 + 16)
        moved = np.zeros_like(most)
        if on_fp8:
            run = min(k, PROMOTION) if precision == "exact" else k
            relative += 2.0**-FP8_SUM_BITS * round_up(run, 16) * 9 / 8
        if on_fp8 and a.shifted:  # e4m3 under a factor of at most 2^-6 of the row's largest magnitude
            largest = most.max(-1, keepdims=True)
            subnormal = np.maximum(subnormal, 2.0**-12 * largest)
            moved = np.where(most > 0, 2.0**-16 * largest, 0) + 2.0**-4 * most * (precision == "fp8")
        w_moved, w_most = np.maximum(*np.abs(w.moves(on_fp8))), np.abs(w.aligned(on_fp8))
        aligned = np.where(most > 0, np.maximum(most + moved, subnormal), 0)
        underflow = _UNDERFLOW * np.where(most > 0, 1 + most, 0) @ (1 + w_most).T
        return (moved + relative * aligned) @ w_most.T + most @ w_moved.T + underflow
