"""Carries the limits of a product through an epilogue's steps. Each step adds what a kernel's function can lose.

The losses are the documented worst errors of the instructions, rounded up. docs/epilogues.md lists them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from mxgen.epilogue import Expression
from mxgen.formats import FP32, Element
from mxgen.reference.codes import nearest
from mxgen.reference.epilogue import OPERATIONS, in_fp32_range, product_parts

_SMALLEST_NORMAL = 2.0**FP32.emin
_EXPONENT_LIMIT = 128.0  # past it, exp has overflowed or is flushed whatever its error
_ERF_LIMIT = 8.0  # below minus this, gelu's erff is exactly -1

_MINIMA = {"silu": -1.278464542761074, "gelu": -0.751791524693565, "gelu_tanh": -0.752461422071016}
"""Where each has its least value. All other functions are monotonic on either side of zero."""

_NEVER_NEGATIVE = ("exp", "sigmoid", "abs")


@dataclass(frozen=True)
class Interval:
    """For each element, the values from `low` to `high`, and NaN if `nan`. Ends of NaN leave no other value."""

    low: np.ndarray
    high: np.ndarray
    nan: np.ndarray
    signed_zeros: bool = False  # an end of zero has its true sign; otherwise it stands for both zeros

    def holds(self, values: np.ndarray) -> np.ndarray:
        return np.where(np.isnan(values), self.nan, (self.low <= values) & (values <= self.high))

    def reshaped(self, shape: tuple[int, ...]) -> Interval:
        return replace(self, low=self.low.reshape(shape), high=self.high.reshape(shape), nan=self.nan.reshape(shape))

    def rounded(self, number: Element) -> Interval:
        """Rounding keeps order, so the ends are simply rounded."""
        return Interval(nearest(self.low, number), nearest(self.high, number), self.nan)


@dataclass(frozen=True)
class _Loss:
    relative: np.ndarray | float
    absolute: np.ndarray | float = 0.0
    flushed_below: np.ndarray | float = 0.0  # a smaller magnitude may become zero


def _below_zero(x: np.ndarray, limit: float) -> np.ndarray:
    return np.clip(-x, 0, limit)


def _exp_loss(x: Interval) -> _Loss:
    """ex2 loses 2 ulp, and the two roundings in x * log2(e) grow with x."""
    size = np.minimum(np.maximum(-x.low, x.high), _EXPONENT_LIMIT)
    return _Loss(2.0**-21 + 2.0**-22 * size, flushed_below=_SMALLEST_NORMAL)


def _sigmoid_loss(x: Interval) -> _Loss:
    """As exp, with a sum and a reciprocal of 1 ulp. Above zero, the exponential is too small for its error to grow."""
    return _Loss(2.0**-20 + 2.0**-22 * _below_zero(x.low, _EXPONENT_LIMIT), flushed_below=_SMALLEST_NORMAL)


def _silu_loss(x: Interval) -> _Loss:
    return replace(_sigmoid_loss(x), flushed_below=_SMALLEST_NORMAL * _below_zero(x.low, _EXPONENT_LIMIT))


def _gelu_tanh_loss(x: Interval) -> _Loss:
    """As silu, with eight roundings in the sigmoid's argument."""
    argument = math.sqrt(8 / math.pi) * (x.low + 0.044715 * x.low**3)
    return replace(_silu_loss(x), relative=2.0**-20 * (1 + _below_zero(argument, _EXPONENT_LIMIT)))


def _gelu_loss(x: Interval) -> _Loss:
    """erff loses 2 ulp. Below zero, 1 + erf cancels, and that error no longer shrinks with the result."""
    return _Loss(2.0**-20, absolute=2.0**-22 * _below_zero(x.low, _ERF_LIMIT))


def _two_ulp(*_: Interval) -> _Loss:
    return _Loss(2.0**-21, absolute=2 * 2.0**FP32.tiny_exponent)


_LOSSES: dict[str, Callable[..., _Loss]] = {
    "divide": _two_ulp,
    "tanh": _two_ulp,
    "exp": _exp_loss,
    "sigmoid": _sigmoid_loss,
    "silu": _silu_loss,
    "gelu_tanh": _gelu_tanh_loss,
    "gelu": _gelu_loss,
}
"""The other operations are exact, or correctly rounded."""


def carry(expression: Expression, y: Interval, inputs: Mapping[str, ArrayLike], *, interleaved: bool) -> Interval:
    """The fp32 values that `expression` may give for a product within `y`."""
    low, high, nan = (product_parts(each, expression, interleaved) for each in (y.low, y.high, y.nan))
    values: list[Interval] = []
    with np.errstate(all="ignore"):
        for step in expression.steps:
            if step.arguments:
                value = _operation(step.op, [values[index] for index in step.arguments])
            elif step.op in low:
                value = Interval(low[step.op], high[step.op], nan[step.op])
            else:
                given = inputs[expression.inputs[step.index]] if step.op == "input" else step.value
                exact = np.asarray(given, np.float64)
                value = Interval(exact, exact, np.isnan(exact), signed_zeros=True)
            values.append(_in_fp32(value))
    return values[-1]


def _in_fp32(x: Interval) -> Interval:
    """Holds the values as a kernel rounds them, and also as the reference keeps them."""
    low, high = in_fp32_range(x.low), in_fp32_range(x.high)
    return replace(x, low=np.minimum(low, low.astype(np.float32)), high=np.maximum(high, high.astype(np.float32)))


def _operation(op: str, arguments: list[Interval]) -> Interval:
    low = high = np.asarray(np.nan)
    nan = np.asarray(False)
    for x in arguments:
        nan = nan | x.nan
    for points in itertools.product(*(_turning_points(op, x) for x in arguments)):
        value = OPERATIONS[op](*points)
        low, high, nan = np.fmin(low, value), np.fmax(high, value), nan | np.isnan(value)
    if op in _LOSSES:
        loss = _LOSSES[op](*arguments)
        low, high = _lowered(low, loss), -_lowered(-high, loss)
    if op in _NEVER_NEGATIVE:
        return Interval(np.abs(low), np.abs(high), nan, signed_zeros=True)
    return Interval(low, high, nan)


def _turning_points(op: str, x: Interval) -> list[np.ndarray]:
    """The values of `x` among which an operation has its extremes, and gives NaN if it does anywhere."""
    points = [x.low] if np.array_equal(x.low, x.high, equal_nan=True) else [x.low, x.high]
    if (has_zero := (x.low <= 0) & (x.high >= 0)).any():
        plus, minus = (~np.signbit(x.high), np.signbit(x.low)) if x.signed_zeros else (True, True)
        points += [np.where(has_zero & plus, 0.0, x.low), np.where(has_zero & minus, -0.0, x.low)]
    if np.isinf(x.low).any() or np.isinf(x.high).any():  # NaN at an infinite end says nothing of its neighbours
        points += [np.where(np.isinf(end) & (x.low < x.high), np.sign(end) * FP32.max, end) for end in (x.low, x.high)]
    if op in _MINIMA:
        points.append(np.clip(_MINIMA[op], x.low, x.high))
    return points


def _lowered(end: np.ndarray, loss: _Loss) -> np.ndarray:
    end = end * (1 - np.sign(end) * loss.relative) - loss.absolute
    return np.where((end > 0) & (end < loss.flushed_below), 0.0, end)
