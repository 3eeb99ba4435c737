"""Values to codes and back, and codes to bytes and back, from an element's description alone."""

from __future__ import annotations

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from mxgen.errors import ArgumentError
from mxgen.formats import Element, IntegerType, Number, Table, round_up


def encode(values: ArrayLike, number: Element) -> np.ndarray:
    """The nearest codes, ties to even, as unsigned integers.

    Types of 8 bits or fewer saturate, on Inf too; wider ones overflow to Inf. NaN becomes the all-ones magnitude,
    which is the largest value in a type that has no NaN. A table's ties go to the lower value.
    """
    values = np.asarray(values)
    if isinstance(number, Table):
        return np.array(number.ascending_codes, np.uint8).take(np.searchsorted(number.thresholds, values))
    if isinstance(number, IntegerType):
        with np.errstate(over="ignore", invalid="ignore"):
            steps = np.rint(values * 2.0**-number.tiny_exponent)
        return codes_of_levels(np.fmax(np.fmin(steps, number.middle - 1), number.lowest) + number.middle, number)
    if values.dtype == np.float32 and number.bits <= 8 and number.signed and number.mantissa_bits <= 5:
        # The lower half of an fp32 only matters as "zero or not", so it folds into the last bit of the upper half.
        # Of that half's 7 fraction bits, one more is needed for rounding, which leaves 5 for the mantissa.
        bits = values.view(np.uint32)
        return _codes_by_upper_half(number).take((((bits & 0xFFFF) + 0xFFFF) | bits) >> 16)
    with np.errstate(invalid="ignore"):
        return _nearest_codes(values.astype(np.float64, copy=False), number)


def codes_of_levels(levels: np.ndarray, integer: IntegerType) -> np.ndarray:
    return levels.astype(np.uint8) ^ np.uint8(integer.flipped_bits)


def decode(codes: ArrayLike, number: Element) -> np.ndarray:
    """The codes' values, as float64."""
    codes = np.asarray(codes)
    if not isinstance(number, Number):
        return np.take(number.values, codes)
    return _values_by_code(number).take(codes) if number.bits <= 16 else _values(codes, number)


def pack(codes: ArrayLike, number: Element) -> np.ndarray:
    """Each row's codes as one little-endian stream of bits, in uint8. A last partial byte is filled with zeros."""
    codes = np.asarray(codes)
    if number.bits % 8 == 0:
        return np.ascontiguousarray(codes, _code_dtype(number)).view(np.uint8)
    *leading, k = codes.shape
    per_word, word_bytes = _word(number)
    padded = np.zeros((*leading, round_up(k, per_word)), np.uint8)
    padded[..., :k] = codes
    data = np.zeros((*leading, padded.shape[-1] // per_word * word_bytes), np.uint8)
    for index in range(per_word):
        byte, shift = divmod(index * number.bits, 8)
        data[..., byte::word_bytes] |= padded[..., index::per_word] << shift
        if shift + number.bits > 8:
            data[..., byte + 1 :: word_bytes] |= padded[..., index::per_word] >> (8 - shift)
    return np.ascontiguousarray(data[..., : number.bytes_for(k)])


def unpack(data: np.ndarray, number: Element, k: int) -> np.ndarray:
    """The `k` codes of each row of bytes."""
    if data.dtype != np.uint8 or data.shape[-1] != number.bytes_for(k):
        raise ArgumentError(
            f"data: got {data.dtype} of shape {data.shape}, expected uint8 rows of {number.bytes_for(k)} bytes "
            f"for {k} {number.name} elements"
        )
    if number.bits % 8 == 0:
        return np.ascontiguousarray(data).view(_code_dtype(number))
    per_word, word_bytes = _word(number)
    if data.shape[-1] % word_bytes:
        data = np.pad(data, [(0, 0)] * (data.ndim - 1) + [(0, -data.shape[-1] % word_bytes)])
    codes = np.empty((*data.shape[:-1], round_up(k, per_word)), np.uint8)
    for index in range(per_word):
        byte, shift = divmod(index * number.bits, 8)
        code = data[..., byte::word_bytes] >> shift
        if shift + number.bits > 8:
            code |= data[..., byte + 1 :: word_bytes] << (8 - shift)
        codes[..., index::per_word] = code & ((1 << number.bits) - 1)
    return codes[..., :k]


def nearest(values: ArrayLike, number: Element) -> np.ndarray:
    """`values` rounded as `encode` rounds them, as float64."""
    return decode(encode(values, number), number)


def _word(number: Element) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    bits = math.lcm(number.bits, 8)
    return bits // number.bits, bits // 8


def _code_dtype(number: Element) -> np.dtype:
    return np.dtype(f"<u{number.bytes_for(1)}")


def _nearest_codes(values: np.ndarray, number: Number) -> np.ndarray:
    mantissa, lowest = number.mantissa_bits, number.emin
    magnitude = np.fmin(np.abs(values), number.max if number.bits <= 8 else 2.0 ** (number.emax + 1))
    if not mantissa:
        magnitude = np.maximum(magnitude, 2.0**lowest)
    exponent = np.frexp(np.maximum(magnitude, 2.0**lowest))[1] - 1
    # `steps` includes the hidden bit, so a value that rounds up to the next binade carries into the exponent.
    steps = np.rint(np.ldexp(magnitude, mantissa - exponent)).astype(np.int64)
    codes = ((exponent.astype(np.int64) + (number.bias - 1)) << mantissa) + steps
    magnitude_bits = number.exponent_bits + mantissa
    if number.signed:
        codes = codes | np.signbit(values).astype(np.int64) << magnitude_bits
    return np.where(np.isnan(values), (1 << magnitude_bits) - 1, codes).astype(_code_dtype(number))


def _values(codes: np.ndarray, number: Number) -> np.ndarray:
    mantissa = number.mantissa_bits
    sign, magnitude = np.divmod(codes.astype(np.int64), 1 << (number.exponent_bits + mantissa))
    exponent, fraction = np.divmod(magnitude, 1 << mantissa)
    subnormal = (exponent == 0) & (mantissa > 0)
    steps = np.where(subnormal, fraction, fraction + (1 << mantissa)).astype(np.float64)
    values = np.ldexp(steps, exponent + subnormal - number.bias - mantissa)
    special = np.where((number.specials == "ieee") & (fraction == 0), np.inf, np.nan)
    return np.where(magnitude > number.max_code, special, values) * (1 - 2 * sign)


@functools.cache
def _values_by_code(number: Number) -> np.ndarray:
    return _values(np.arange(1 << number.bits), number)


@functools.cache
def _codes_by_upper_half(number: Number) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return _nearest_codes((np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(np.float64), number)
