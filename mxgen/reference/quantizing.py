"""The casts' rules. Every step is one fp32 operation, so a kernel can match each byte."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mxgen.errors import ArgumentError, checked_flag
from mxgen.formats import (
    E4M3,
    E8M0,
    FP16,
    FP32,
    SCALE_ROUNDINGS,
    Element,
    Format,
    FormatLike,
    IntegerType,
    Number,
    get_format,
)
from mxgen.reference.codes import codes_of_levels, decode, encode, pack
from mxgen.reference.quantized import (
    Quantized,
    for_each_column,
    for_each_row,
    global_values,
    group_maxima,
    multiply_groups,
)
from mxgen.reference.scale_search import check_search, importance_values, searched_amax
from mxgen.reference.stochastic import encode_stochastically
from mxgen.reference.transforms import hadamard_transform

PER_MATRIX = "per_matrix"

SMALLEST_GLOBAL_SCALE = np.float32(2.0**-120)
"""Times the smallest block scale, 2^-6, this is still a normal fp32, and so is its reciprocal."""

_INFINITY_BITS = 0x7F800000
_FRACTION = 0x7FFFFF


def quantize(
    x: ArrayLike,
    format: FormatLike,
    *,
    scale_rounding: str | None = None,
    global_scale: ArrayLike | str | None = None,
    seed: int | None = None,
    hadamard: int | None = None,
    square_blocks: bool = False,
    scale_search: bool = False,
    importance: ArrayLike | None = None,
) -> Quantized:
    """Casts `x` (..., rows, K), read as fp32. A group with NaN or Inf gets the NaN scale and zero codes.

    `scale_rounding` is for e8m0 scales and `global_scale` for e4m3 scales. None takes one global scale from the
    largest finite magnitude, and "per_matrix" one for each matrix of a stack. `seed` rounds the elements
    stochastically. `hadamard` holds the signs of `hadamard_transform`. With `square_blocks`, 16 rows share each scale.
    `scale_search` keeps the candidate scale with the least squared error, weighted by `importance` along K if given.
    """
    format = get_format(format)
    check_options(format, scale_rounding, global_scale, hadamard, square_blocks)
    check_seed(format, seed)
    check_search(format, scale_search, importance, seed=seed, hadamard=hadamard, square_blocks=square_blocks)
    values = np.asarray(x, np.float32)
    if values.ndim < 2:
        raise ArgumentError(f"x: got shape {values.shape}, expected (..., rows, K)")
    if hadamard is not None:
        values = hadamard_transform(values, hadamard)
    weights = None if importance is None else importance_values(importance, values.shape)
    return quantize_part(values, format, scale_rounding, global_scale, seed, square_blocks, scale_search, weights)


def quantize_part(
    values: np.ndarray,
    format: Format,
    scale_rounding: str | None,
    global_scale: ArrayLike | str | None,
    seed: int | None,
    square_blocks: bool,
    scale_search: bool = False,
    importance: np.ndarray | None = None,
    *,
    largest: np.ndarray | None = None,
    origin: tuple[int, int] = (0, 0),
) -> Quantized:
    """`quantize` after its checks and its transform. `values` may be a part of a larger tensor.

    It then starts at the row and column `origin`. If its groups reach beyond it, `largest` holds their largest
    `magnitude_bits`. `importance` broadcasts against `values`.
    """
    values = np.array(values, np.float32, order="C")
    element, (rows, k) = format.element, values.shape[-2:]
    if format.scale is None:
        return Quantized(pack(encode(values, element), element), None, format, k)

    if format.zero_point:
        return _with_zero_points(values, format)

    magnitudes = magnitude_bits(values)
    blocks = replace(format, group_rows=format.group_k) if square_blocks else format
    if largest is None:
        largest = group_maxima(magnitudes, blocks)
    if square_blocks:
        largest = for_each_row(largest, blocks, rows)
    broken = largest >= _INFINITY_BITS
    amax = np.where(broken, 0, largest).view(np.float32)

    outer = None
    rule: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from amax to the scales and their multipliers
    with np.errstate(all="ignore"):
        if format.scale == E8M0:
            rule = partial(_power_of_two_scales, element=element, rounding=scale_rounding or "floor")
        elif format.scale == E4M3:
            if global_scale is None or isinstance(global_scale, str):
                outer = derived_global_scale(magnitudes if broken.any() else largest, element, global_scale is not None)
            else:
                outer = np.array(global_scale, np.float32)
            rule = partial(_two_level_scales, element=element, outer=_group_globals(outer, values.shape, blocks))
        else:
            rule = partial(_wide_scales, element=element, number=format.scale)
        if scale_search:
            amax = searched_amax(values, importance, amax, format, lambda each: rule(each)[1])
        scale, multiplier = rule(amax)
        multiply_groups(values, for_each_row(multiplier, format, rows), format)
        if seed is None:
            codes = encode(values, element)
        else:
            assert isinstance(element, Number)
            codes = encode_stochastically(values, element, seed, origin)
    if broken.any():
        scale[broken] = np.nan if format.scale == FP32 else encode(np.nan, format.scale)
        multiply_groups(codes, for_each_row(~broken, format, rows), format)
    return Quantized(pack(codes, element), scale, format, k, outer)


def _with_zero_points(values: np.ndarray, format: Format) -> Quantized:
    """The levels span each group's values and 0. `values` holds whole groups."""
    element, number, k = format.element, format.scale, values.shape[-1]
    assert isinstance(element, IntegerType) and number is not None
    broken, top = group_maxima(magnitude_bits(values), format) >= _INFINITY_BITS, np.float32(element.top_level)
    above, below = (group_maxima(np.where(side > 0, side, 0), format) for side in (values, -values))
    with np.errstate(all="ignore"):
        scale, multiplier = _nearest_scales(above / top + below / top, number)
        zero_point = np.where(broken, 0, np.fmin(np.rint(below * multiplier), top))
        levels = np.rint(multiply_groups(values, multiplier, format)) + for_each_column(zero_point, format, k)
    codes = multiply_groups(codes_of_levels(np.fmax(np.fmin(levels, top), 0), element), ~broken, format)
    scale[broken] = np.nan if number == FP32 else encode(np.nan, number)
    return Quantized(pack(codes, element), scale, format, k, zero_point=zero_point.astype(np.uint8))


def magnitude_bits(values: np.ndarray) -> np.ndarray:
    """fp32 magnitudes as integers, which keep their order. Inf and NaN come last."""
    return values.view(np.int32) & 0x7FFFFFFF


def derived_global_scale(magnitudes: np.ndarray, element: Element, per_matrix: bool) -> np.ndarray:
    """The global scale for the largest finite one of these `magnitude_bits`."""
    finite = np.where(magnitudes < _INFINITY_BITS, magnitudes, 0).view(np.float32)
    amax = finite.max(axis=(-2, -1) if per_matrix else None, initial=0)
    with np.errstate(under="ignore"):
        return np.asarray(np.maximum(amax / np.float32(E4M3.max * element.max), SMALLEST_GLOBAL_SCALE))


def check_options(
    format: Format, scale_rounding: str | None, global_scale: object, hadamard: int | None, square_blocks: bool
) -> None:
    """Raises for an option of `quantize` that does not apply to `format`."""
    if scale_rounding is not None and format.scale != E8M0:
        raise ArgumentError(f"scale_rounding: got {scale_rounding!r}, expected None: {format.name} has no e8m0 scales")
    if scale_rounding is not None and scale_rounding not in SCALE_ROUNDINGS:
        raise ArgumentError(f"scale_rounding: got {scale_rounding!r}, expected one of {', '.join(SCALE_ROUNDINGS)}")
    if global_scale is not None and format.scale != E4M3:
        raise ArgumentError(f"global_scale: got a value, expected None: {format.name} has no e4m3 scales")
    if isinstance(global_scale, str) and global_scale != PER_MATRIX:
        raise ArgumentError(f"global_scale: got {global_scale!r}, expected numbers, {PER_MATRIX!r} or None")
    if hadamard is not None and (type(hadamard) is not int or not 0 <= hadamard <= 0xFFFF):
        raise ArgumentError(f"hadamard: got {hadamard!r}, expected 16 sign bits as an int from 0 to 65535, or None")
    checked_flag("square_blocks", square_blocks)
    if square_blocks and format.group_k != 16:
        raise ArgumentError(f"square_blocks: got True, expected False: {format.name} does not have groups of 16")
    if square_blocks and format.zero_point:
        raise ArgumentError(f"square_blocks: got True, expected False: {format.name} has zero points")


def check_seed(format: Format, seed: object) -> None:
    if seed is not None and not isinstance(format.element, Number):
        raise ArgumentError(f"seed: got a value, expected None for {format.name}: only floats round stochastically")


def _power_of_two_scales(amax: np.ndarray, element: Element, rounding: str) -> tuple[np.ndarray, np.ndarray]:
    if rounding == "rceil":
        bits = (amax / np.float32(element.max)).view(np.int32)
        # Byte 0 stands for 2^-127, whose fp32 bits are 0x400000.
        byte = (bits >> 23) + (((bits & _FRACTION) != 0) & (bits > 0x400000))
    else:
        nudge = {"floor": 0, "ceil": _FRACTION, "even": 1 << (22 - element.mantissa_bits)}[rounding]
        byte = np.maximum(((amax.view(np.int32) + nudge) >> 23) - element.emax, 0)
    byte = np.minimum(byte, 254)  # only elements below 4 come this far
    return byte.astype(np.uint8), np.ldexp(np.float32(1), 127 - byte)


def _wide_scales(amax: np.ndarray, element: Element, number: Number) -> tuple[np.ndarray, np.ndarray]:
    return _nearest_scales(amax / np.float32(element.max), number)


def _nearest_scales(wanted: np.ndarray, number: Number) -> tuple[np.ndarray, np.ndarray]:
    """Of 16 or 32 bits: positive, finite, and with a finite reciprocal."""
    smallest = 2.0 ** (FP16.tiny_exponent if number == FP16 else FP32.emin)
    scale = np.clip(wanted, np.float32(smallest), np.float32(number.max))
    if number == FP32:
        return scale, np.float32(1) / scale
    codes = encode(scale, number)
    return codes, np.float32(1) / decode(codes, number).astype(np.float32)


def _two_level_scales(amax: np.ndarray, element: Element, outer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # fmax and fmin drop NaN, so zeros stay zeros under a given global scale of 0 or one too small to invert.
    scale = encode(np.fmax(amax / np.float32(element.max) / outer, np.float32(2.0**-6)), E4M3)
    multiplier = np.float32(1) / outer / decode(scale, E4M3).astype(np.float32)
    return scale, np.fmin(multiplier, np.float32(FP32.max))


def _group_globals(outer: np.ndarray, shape: tuple[int, ...], format: Format) -> np.ndarray:
    values = global_values(outer, shape)
    if values.shape[-2] != 1 and format.group_rows != 1:
        raise ArgumentError("global_scale: got one per row, expected one value or one per matrix: the groups span rows")
    return values
