"""Stochastic rounding whose random bits depend only on a seed and an element's place."""

from __future__ import annotations

import math

import numpy as np

from mxgen.formats import Number, ceil_div

_GOLDEN = np.uint32(0x9E3779B9)


def encode_stochastically(values: np.ndarray, number: Number, seed: int, origin: tuple[int, int]) -> np.ndarray:
    """Codes for fp32 `values` (..., K), saturated. Each rounds up with a chance equal to its distance from below.

    `origin` is the row and the even column of the first value.
    """
    lowest = 1 - number.bias
    magnitude = np.fmin(np.abs(values), np.float32(number.max))
    exponent = np.frexp(np.maximum(magnitude, np.float32(2.0**lowest)))[1] - 1
    # Steps of the binade, with 16 bits of fraction. The hidden bit is among them and carries into the exponent.
    steps = np.rint(np.ldexp(magnitude, number.mantissa_bits + 16 - exponent)).astype(np.int32)
    steps += _random_halves(values.shape, seed, *origin)
    codes = ((exponent - lowest) << number.mantissa_bits) + (steps >> 16)
    return codes.astype(np.uint8) | np.signbit(values).astype(np.uint8) << (number.bits - 1)


def _random_halves(shape: tuple[int, ...], seed: int, row: int, column: int) -> np.ndarray:
    """16 bits for each element. Rows are counted through the whole stack, and two neighbours share one hash."""
    low, high = np.array([[seed & 0xFFFFFFFF], [seed >> 32 & 0xFFFFFFFF]], np.uint32)
    rows = np.arange(row, row + math.prod(shape[:-1])).astype(np.uint32)[:, None]
    pairs = np.arange(column // 2, ceil_div(column + shape[-1], 2)).astype(np.uint32)
    keys = _mix(_mix(_mix(low + _GOLDEN) ^ high) + rows * _GOLDEN)
    words = _mix(keys + pairs * _GOLDEN)
    return words.view("<u2")[:, : shape[-1]].reshape(shape)


def _mix(word: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16
