"""What a cast may do to its input first. The order of the fp32 operations is part of each definition."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

RUN = 16
"""Elements in a Hadamard transform, and in one fp32 partial sum of RMSNorm."""


def hadamard_transform(x: ArrayLike, signs: int) -> np.ndarray:
    """Negates element i of each run of 16 if bit i of `signs` is set, then applies the orthonormal Hadamard matrix.

    A last, shorter run is left as it is, so the transform is orthogonal for any K.
    """
    values = np.array(x, np.float32, order="C")
    end = values.shape[-1] // RUN * RUN
    factors = np.where(signs >> np.arange(RUN) & 1, -0.25, 0.25).astype(np.float32)
    with np.errstate(all="ignore"):
        runs = values[..., :end].reshape(-1, RUN) * factors
        for distance in (1, 2, 4, 8):
            low, high = np.moveaxis(runs.reshape(-1, 2, distance), 1, 0)
            runs = np.stack([low + high, low - high], 1)
    values[..., :end] = runs.reshape(*values.shape[:-1], end)
    return values


def rmsnorm(x: ArrayLike, weight: ArrayLike, eps: float = 1e-6) -> np.ndarray:
    """x / sqrt(mean(x * x) + eps) * weight along the last axis, in fp32."""
    values = np.asarray(x, np.float32)
    return normalized(values, inverse_rms(square_sums(values), values.shape[-1], eps), weight)


def square_sums(values: np.ndarray) -> np.ndarray:
    """RMSNorm's first step: the fp32 sum of squares of each run of 16."""
    *leading, k = values.shape
    with np.errstate(all="ignore"):
        squares = values * values
        sums = np.zeros((*leading, math.ceil(k / RUN)), np.float32)
        for index in range(RUN):
            column = squares[..., index::RUN]
            sums[..., : column.shape[-1]] += column
    return sums


def inverse_rms(sums: np.ndarray, k: int, eps: float) -> np.ndarray:
    """Its second: a factor for each row. The runs are added in float64, where their order does not show in fp32."""
    with np.errstate(all="ignore"):
        mean = sums.sum(-1, np.float64, keepdims=True).astype(np.float32) / np.float32(k)
        return np.float32(1) / np.sqrt(mean + np.float32(eps))


def normalized(values: np.ndarray, factors: np.ndarray, weight: ArrayLike) -> np.ndarray:
    """Its last."""
    with np.errstate(all="ignore"):
        return values * factors * np.asarray(weight, np.float32)


def swiglu(gate: ArrayLike, up: ArrayLike) -> np.ndarray:
    """gate / (1 + exp(-gate)) * up in fp32. The exponential is a polynomial, so that every machine agrees on it."""
    gate = np.asarray(gate, np.float32)
    with np.errstate(all="ignore"):
        exponent = np.fmin(np.fmax(gate * np.float32(-math.log2(math.e)), np.float32(-126)), np.float32(125))
        whole = np.rint(exponent)
        series = np.zeros_like(gate)
        for degree in range(6, -1, -1):
            series = _fma(series, exponent - whole, np.float32(math.log(2) ** degree / math.factorial(degree)))
        denominator = _fma(series, np.ldexp(np.float32(1), whole.astype(np.int32)), np.float32(1))
        return gate * np.where(exponent < 125, np.float32(1) / denominator, np.float32(0)) * np.asarray(up, np.float32)


def _fma(a: np.ndarray, b: np.ndarray, c: np.float32) -> np.ndarray:
    return (a.astype(np.float64) * b + c).astype(np.float32)
