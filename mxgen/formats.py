"""Number types and block-scaled formats, as data. Nothing else in mxgen branches on a format's name."""

from __future__ import annotations

import difflib
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from mxgen.errors import ArgumentError, ArgumentTypeError


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclass(frozen=True)
class Number:
    """A floating-point type, described by its bit fields.

    `specials` says what the largest exponent holds: only finite values ("none"), NaN at the all-ones
    code ("nan"), or Inf and NaN ("ieee").
    """

    name: str
    exponent_bits: int
    mantissa_bits: int
    specials: Literal["none", "nan", "ieee"]
    signed: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def magnitude_mask(self) -> int:
        """Every bit but the sign. As a code it is NaN, in a type that has NaN."""
        return (1 << (self.exponent_bits + self.mantissa_bits)) - 1

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        reserved = {"none": 0, "nan": 1, "ieee": 1 << self.mantissa_bits}[self.specials]
        return self.magnitude_mask - reserved

    @property
    def emin(self) -> int:
        """log2 of the smallest normal value."""
        return self.tiny_exponent + self.mantissa_bits

    @property
    def emax(self) -> int:
        return (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        steps = 1 << self.mantissa_bits
        return 2.0**self.emax * (1 + self.max_code % steps / steps)

    @property
    def tiny_exponent(self) -> int:
        """log2 of the smallest positive value. A type with no mantissa has no zero and no subnormals."""
        return 1 - self.bias - self.mantissa_bits if self.mantissa_bits else -self.bias

    def code_of(self, value: float) -> int:
        """The code of a positive, normal value that this type holds exactly."""
        fraction, exponent = math.frexp(value)
        mantissa = math.ldexp(2 * fraction - 1, self.mantissa_bits)
        if not (2.0**self.emin <= value <= self.max and mantissa.is_integer()):
            raise ArgumentError(f"value: got {value}, expected a positive, normal value of {self.name}")
        return ((exponent - 1 + self.bias) << self.mantissa_bits) + int(mantissa)

    def is_high_byte_of(self, wide: Number) -> bool:
        return self.bits == 8 and replace(self, name=wide.name, mantissa_bits=wide.mantissa_bits) == wide

    def bytes_for(self, count: int) -> int:
        return ceil_div(count * self.bits, 8)


E4M3 = Number("e4m3", 4, 3, "nan")
E5M2 = Number("e5m2", 5, 2, "ieee")
E2M3 = Number("e2m3", 2, 3, "none")
E3M2 = Number("e3m2", 3, 2, "none")
E2M1 = Number("e2m1", 2, 1, "none")
E8M0 = Number("e8m0", 8, 0, "nan", signed=False)
BF16 = Number("bf16", 8, 7, "ieee")
FP16 = Number("fp16", 5, 10, "ieee")
FP32 = Number("fp32", 8, 23, "ieee")


def checked_element(number: Number) -> Number:
    """Refuses a type that the kernels cannot pack, decode or scale from its bit fields."""
    if number.specials not in ("none", "nan", "ieee"):
        expected = "specials of 'none', 'nan' or 'ieee'"
    elif not number.signed or number.bits not in (4, 6, 8):
        expected = "a sign, and 4, 6 or 8 bits in all"
    elif number.exponent_bits < 1 or number.mantissa_bits < 1:
        expected = "at least one bit of exponent and one of mantissa"
    elif number.max < 4:
        expected = "a largest value of at least 4, so that every scale has a normal fp32 reciprocal"
    elif number.max > FP16.max:
        expected = "values that fp16 holds, since elements decode through it"
    else:
        return number
    raise ArgumentError(f"element: got {number}, expected {expected}")


ELEMENTS = {
    number.name: checked_element(number)
    for number in (
        E4M3,
        E5M2,
        E2M3,
        E3M2,
        E2M1,
        Number("e3m4", 3, 4, "ieee"),
    )
}
"""An entry here is all that a new float element needs."""

UNSCALED = {n.name: n for n in (BF16, FP16)}
SCALES = {n.name: n for n in (E8M0, E4M3, FP32)}
WIDE = {n.name: n for n in (BF16, FP16, FP32)}
OUTPUTS = {n.name: n for n in (BF16, FP16, FP32, E4M3, E5M2)}

SCALE_ROUNDINGS = ("floor", "rceil", "ceil", "even")
SCALE_LAYOUTS = ("plain", "swizzled")
PRECISIONS = ("exact", "fast_accum", "fast", "fp8")

_POWER_OF_TWO_FACTORS = (1.0, 0.5, 2.0)
_FINE_FACTORS = (1.0, *(sixteenths / 16 for sixteenths in range(12, 27) if sixteenths != 16))

WHOLE = 0
"""The extent of a group that spans its whole axis."""

GROUPS = {
    "16": (1, 16),
    "32": (1, 32),
    "64": (1, 64),
    "128": (1, 128),
    "128x128": (128, 128),
    "row": (1, WHOLE),
    "tensor": (WHOLE, WHOLE),
}


@dataclass(frozen=True)
class Format:
    """How a matrix is stored: its element type, and one scale for each `group_rows` by `group_k` elements.

    A bf16 or fp16 operand is a format with no scale. A `tensor` group spans one matrix of a stack.
    """

    element: Number
    scale: Number | None = None
    group_rows: int = WHOLE
    group_k: int = WHOLE

    @property
    def group(self) -> str:
        return next(name for name, extent in GROUPS.items() if extent == (self.group_rows, self.group_k))

    @property
    def name(self) -> str:
        """The preset's name, else `element_scale_group`. `get_format` reads either."""
        if self.scale is None:
            return self.element.name
        return _PRESET_NAMES.get(self) or f"{self.element.name}_{self.scale.name}_{self.group}"

    @property
    def scaled_along_k(self) -> bool:
        return self.scale is not None and self.group_k != WHOLE

    @property
    def grouped_along_rows(self) -> bool:
        return self.group_rows == 1 and self.group_k != WHOLE

    @property
    def can_swizzle(self) -> bool:
        """The 128x4 swizzle is defined for one-byte scales that belong to single rows."""
        return self.scale is not None and self.scale.bits == 8 and self.grouped_along_rows

    @property
    def search_factors(self) -> tuple[float, ...]:
        """A scale search tries the scales for these multiples of a group's largest magnitude. Empty if it has none."""
        if not self.grouped_along_rows:
            return ()
        return _POWER_OF_TWO_FACTORS if self.scale == E8M0 else _FINE_FACTORS

    def scale_shape(self, rows: int, k: int) -> tuple[int, int]:
        """Rows and columns of one matrix's plain scales."""
        return (
            ceil_div(rows, self.group_rows) if self.group_rows else 1,
            ceil_div(k, self.group_k) if self.group_k else 1,
        )


PRESETS = {
    "fp8_tensor": Format(E4M3, FP32, WHOLE, WHOLE),
    "fp8_row": Format(E4M3, FP32, 1, WHOLE),
    "fp8_1x128": Format(E4M3, FP32, 1, 128),
    "fp8_128x128": Format(E4M3, FP32, 128, 128),
    "mxfp8": Format(E4M3, E8M0, 1, 32),
    "mxfp8_e5m2": Format(E5M2, E8M0, 1, 32),
    "mxfp6_e2m3": Format(E2M3, E8M0, 1, 32),
    "mxfp6_e3m2": Format(E3M2, E8M0, 1, 32),
    "mxfp4": Format(E2M1, E8M0, 1, 32),
    "nvfp4": Format(E2M1, E4M3, 1, 16),
}
_PRESET_NAMES = {preset: name for name, preset in PRESETS.items()}

FormatLike = str | Format | Mapping[str, object]


@functools.cache
def all_formats() -> dict[str, Format]:
    """Every format under each of its names."""
    spelt_out = {
        f"{element.name}_{scale.name}_{group}": Format(element, scale, *extent)
        for element in ELEMENTS.values()
        for scale in SCALES.values()
        for group, extent in GROUPS.items()
    }
    return PRESETS | spelt_out | {name: Format(number) for name, number in UNSCALED.items()}


def get_format(value: FormatLike, argument: str = "format") -> Format:
    """The format for a preset's name, an `element_scale_group` name, or a mapping of a spec's three format keys."""
    if isinstance(value, Format):
        return value
    if isinstance(value, Mapping):
        if set(value) != {"dtype", "scale_format", "group_size"}:
            raise ArgumentError(f"{argument}: got the keys {list(value)}, expected dtype, scale_format and group_size")
        size = value["group_size"]
        group = "x".join(map(str, size)) if isinstance(size, list | tuple) else size
        value = f"{value['dtype']}_{value['scale_format']}_{group}"
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{argument}: got {type(value).__name__}, expected a name such as 'mxfp8'")
    found = all_formats().get(value.strip().lower())
    if found is None:
        close = difflib.get_close_matches(value.lower(), PRESETS, n=1)
        raise ArgumentError(
            f"{argument}: got {value!r}{f' (did you mean {close[0]!r}?)' if close else ''}, expected one of "
            f"{', '.join(PRESETS)}, or element_scale_group with an element of {', '.join(ELEMENTS)}, "
            f"a scale of {', '.join(SCALES)} and a group of {', '.join(GROUPS)}"
        )
    return found


def swizzled_size(rows: int, columns: int) -> int:
    """Bytes that a `rows` by `columns` matrix of scales takes in the 128x4 swizzle, padding included."""
    return round_up(rows, 128) * round_up(columns, 4)


def repacked_size(rows: int, columns: int) -> int:
    """Bytes that those scales take in a repacked weight: swizzled, and then each row's top, padded as the rows are."""
    return swizzled_size(rows, columns) + round_up(rows, 128)


def checked_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ArgumentError(f"precision: got {precision!r}, expected one of {', '.join(PRECISIONS)}")
    return precision
