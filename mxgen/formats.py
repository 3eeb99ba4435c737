"""Number types and block-scaled formats, as data. Nothing else in mxgen branches on a format's name."""

from __future__ import annotations

import difflib
import functools
import hashlib
import itertools
import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from mxgen.errors import ArgumentError, ArgumentTypeError, checked_flag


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
    kind: ClassVar[str] = "float"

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


@dataclass(frozen=True)
class IntegerType:
    """Whole numbers times 2^`tiny_exponent`.

    Levels count the codes from the lowest value up. A code stands for its level less the zero point, which is
    `middle` unless the format stores its own.
    """

    name: str
    bits: int
    twos_complement: bool  # else a code is its level
    lowest: int  # at which a cast saturates
    tiny_exponent: int = 0
    kind: ClassVar[str] = "integer"

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def top_level(self) -> int:
        return (1 << self.bits) - 1

    @property
    def flipped_bits(self) -> int:
        """Those in which a code and its level differ."""
        return self.middle * self.twos_complement

    @property
    def values(self) -> tuple[float, ...]:
        levels = (code ^ self.flipped_bits for code in range(1 << self.bits))
        return tuple(math.ldexp(level - self.middle, self.tiny_exponent) for level in levels)

    @property
    def max(self) -> float:
        return math.ldexp(self.middle - 1, self.tiny_exponent)

    @property
    def mantissa_bits(self) -> int:
        """Of the largest values, after their leading one."""
        return self.bits - 2

    @property
    def emax(self) -> int:
        return self.tiny_exponent + self.mantissa_bits

    def bytes_for(self, count: int) -> int:
        return ceil_div(count * self.bits, 8)


@dataclass(frozen=True)
class Table:
    """Sixteen fp32 values, one for each 4-bit code. `table_of` makes one."""

    name: str  # fit for source code. Formats spell the values out, unless this is one of `ALL_ELEMENTS`
    values: tuple[float, ...]
    kind: ClassVar[str] = "table"

    @property
    def bits(self) -> int:
        return 4

    @property
    def max(self) -> float:
        """The largest magnitude."""
        return max(map(abs, self.values))

    @property
    def mantissa_bits(self) -> int:
        return 0

    @property
    def emax(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def ascending_codes(self) -> list[int]:
        return sorted(range(len(self.values)), key=self.values.__getitem__)

    @property
    def thresholds(self) -> list[float]:
        """The midpoints between neighbours, as fp32. A cast takes the upper neighbour for anything above one."""
        pairs = itertools.pairwise(sorted(self.values))
        return [middle if (middle := _fp32((low + high) / 2)) < high else low for low, high in pairs]

    def bytes_for(self, count: int) -> int:
        return ceil_div(count * self.bits, 8)


Element = Number | IntegerType | Table


def _fp32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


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

INT4 = IntegerType("int4", 4, twos_complement=False, lowest=-8)
INT8 = IntegerType("int8", 8, twos_complement=True, lowest=-127)
MXINT8 = IntegerType("mxint8", 8, twos_complement=True, lowest=-127, tiny_exponent=-6)
# fmt: off
NF4 = Table("nf4", tuple(map(_fp32, (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
))))
# fmt: on

ALL_ELEMENTS: dict[str, Element] = {**ELEMENTS, **{each.name: each for each in (INT4, INT8, MXINT8, NF4)}}
"""Those that have a name. Any other is a table."""

TABLE_SIZE = 16
_TABLE_LIMITS = 2.0**-8, FP16.max  # of the largest magnitude: a global scale stays finite, and fp16 holds the values


def table_fault(values: object) -> tuple[str, str] | None:
    """What `values` are and what they should be, if they do not make a table."""
    wanted = f"a list of {TABLE_SIZE} numbers"
    if not isinstance(values, list | tuple):
        return type(values).__name__, wanted
    if len(values) != TABLE_SIZE:
        return f"{len(values)} values", wanted
    for index, value in enumerate(values):
        if isinstance(value, bool) or not isinstance(value, int | float):
            return f"{type(value).__name__} at index {index}", wanted
        if not abs(value) <= _TABLE_LIMITS[1]:
            return f"{value} at index {index}", f"finite values, of at most {_TABLE_LIMITS[1]:g} in magnitude"
        if (first := [_fp32(each) for each in values[: index + 1]].index(_fp32(value))) != index:
            return f"{value} at both index {first} and index {index}", "values that all differ in fp32"
    if (largest := max(map(abs, values))) < _TABLE_LIMITS[0]:
        return f"a largest magnitude of {largest}", f"at least {_TABLE_LIMITS[0]}"
    return None


def table_of(values: Sequence[float], argument: str = "table") -> Table:
    """The element whose code i stands for `values[i]`, rounded to fp32."""
    if fault := table_fault(values):
        raise ArgumentError(f"{argument}: got {fault[0]}, expected {fault[1]}")
    rounded = tuple(_fp32(value) + 0.0 for value in values)  # the sum turns -0 into 0
    name = f"table_{hashlib.sha256(repr(rounded).encode()).hexdigest()[:12]}"
    return NF4 if rounded == NF4.values else Table(name, rounded)


def _spelling(element: Element) -> str:
    if not isinstance(element, Table) or element.name in ALL_ELEMENTS:
        return element.name
    texts = ((f"{value:.{digits}g}" for digits in range(6, 10)) for value in element.values)
    shortest = (next(t for t in each if _fp32(float(t)) == v) for each, v in zip(texts, element.values, strict=True))
    return f"table[{','.join(shortest)}]"


UNSCALED = {n.name: n for n in (BF16, FP16)}
SCALES = {n.name: n for n in (E8M0, E4M3, FP32, BF16, FP16)}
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
    "256": (1, 256),
    "128x128": (128, 128),
    "row": (1, WHOLE),
    "tensor": (WHOLE, WHOLE),
}


@dataclass(frozen=True)
class Format:
    """How a matrix is stored: its element type, and one scale for each `group_rows` by `group_k` elements.

    A bf16 or fp16 operand is a format with no scale. A `tensor` group spans one matrix of a stack.
    """

    element: Element
    scale: Number | None = None
    group_rows: int = WHOLE
    group_k: int = WHOLE
    zero_point: bool = False  # a uint8 beside each scale

    @property
    def group(self) -> str:
        return next(name for name, extent in GROUPS.items() if extent == (self.group_rows, self.group_k))

    @property
    def name(self) -> str:
        """The preset's name, else `element_scale_group`, and "_zp" for a zero point. `get_format` reads either."""
        return self._named(_spelling(self.element))

    @property
    def label(self) -> str:
        """The name as part of a kernel's, where a hash stands for the values of a table."""
        return self._named(self.element.name)

    def _named(self, element: str) -> str:
        if self.scale is None:
            return element
        if self.zero_point:
            return replace(self, zero_point=False)._named(element) + "_zp"
        return _PRESET_NAMES.get(self) or f"{element}_{self.scale.name}_{self.group}"

    @property
    def has_wide_scales(self) -> bool:
        """Whether they have 16 or 32 bits."""
        return self.scale is not None and self.scale.bits > 8

    @property
    def takes_zero_point(self) -> bool:
        return self.element in (INT4, INT8) and self.has_wide_scales and self.group_rows == 1

    @property
    def zero_code(self) -> int | None:
        """The code that stands for 0 in every group, if there is one."""
        if isinstance(self.element, Number):
            return 0
        return self.element.values.index(0) if 0 in self.element.values and not self.zero_point else None

    @property
    def rounds_with_scale(self) -> bool:
        """Whether a matmul may round each value, scale included, to the 16-bit type that it multiplies in."""
        in_groups = self.scaled_along_k or self.zero_point
        return not isinstance(self.element, Number) and self.has_wide_scales and in_groups

    @property
    def suits_moe_rows(self) -> bool:
        """Whether `moe` can cast its matmuls' inputs to it."""
        return self.zero_code == 0 and not self.may_round

    @property
    def may_round(self) -> bool:
        """Whether it may round anything: those values, or else a table's before their scale."""
        return self.rounds_with_scale or isinstance(self.element, Table)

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
        if not self.grouped_along_rows or self.zero_point:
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
    "int4_g128": Format(INT4, BF16, 1, 128),
    "int4_g32": Format(INT4, BF16, 1, 32),
    "int8_row": Format(INT8, FP32, 1, WHOLE),
    "mxint8": Format(MXINT8, E8M0, 1, 32),
    "nf4": Format(NF4, FP32, 1, 64),
}
_PRESET_NAMES = {preset: name for name, preset in PRESETS.items()}

ZERO_POINT_FORMATS = "int4 or int8 elements under bf16, fp16 or fp32 scales, in groups within a row"
"""`Format.takes_zero_point`, for messages."""

MOE_ROW_FORMATS = "float elements, or 8-bit integers with no zero point under one-byte scales or one scale a row"
"""`Format.suits_moe_rows`, for messages."""

FormatLike = str | Format | Mapping[str, object]


@functools.cache
def all_formats() -> dict[str, Format]:
    """Every format of `ALL_ELEMENTS`, under each of its names."""
    spelt_out = {
        f"{element.name}_{scale.name}_{group}": Format(element, scale, *extent)
        for element in ALL_ELEMENTS.values()
        for scale in SCALES.values()
        for group, extent in GROUPS.items()
    }
    scaled = PRESETS | spelt_out
    scaled |= {f"{name}_zp": replace(each, zero_point=True) for name, each in scaled.items() if each.takes_zero_point}
    return scaled | {name: Format(number) for name, number in UNSCALED.items()}


def with_zero_point(format: Format, argument: str = "zero_point") -> Format:
    if not format.takes_zero_point:
        raise ArgumentError(f"{argument}: got one for {format.name}, expected it only with {ZERO_POINT_FORMATS}")
    return replace(format, zero_point=True)


def _of_keys(keys: Mapping[str, Any], argument: str) -> Format:
    if set(keys) - {"zero_point"} != {"dtype", "scale_format", "group_size"}:
        raise ArgumentError(
            f"{argument}: got the keys {list(keys)}, expected dtype, scale_format, group_size and perhaps zero_point"
        )
    element, size = keys["dtype"], keys["group_size"]
    if isinstance(element, Mapping):
        if set(element) != {"table"}:
            raise ArgumentError(f"{argument}: dtype: got the keys {list(element)}, expected table")
        element = _spelling(table_of(element["table"], f"{argument}: dtype.table"))
    group = "x".join(map(str, size)) if isinstance(size, list | tuple) else size
    format = get_format(f"{element}_{keys['scale_format']}_{group}", argument)
    flag = f"{argument}: zero_point"
    return with_zero_point(format, flag) if checked_flag(flag, keys.get("zero_point", False)) else format


def _of_table_name(name: str, argument: str) -> Format | None:
    number = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
    if not (match := re.fullmatch(rf"table\[({number}(?:,{number})*)\](_\w+)", name)):
        return None
    like = all_formats().get(NF4.name + match[2])
    return like and replace(like, element=table_of([float(text) for text in match[1].split(",")], argument))


def get_format(value: FormatLike, argument: str = "format") -> Format:
    """The format for a preset's name, an `element_scale_group` name, or a mapping of a spec's format keys."""
    if isinstance(value, Format):
        return value
    if isinstance(value, Mapping):
        return _of_keys(value, argument)
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{argument}: got {type(value).__name__}, expected a name such as 'mxfp8'")
    name = value.strip().lower()
    found = all_formats().get(name) or _of_table_name(name, argument)
    if found is None:
        close = difflib.get_close_matches(value.lower(), PRESETS, n=1)
        raise ArgumentError(
            f"{argument}: got {value!r}{f' (did you mean {close[0]!r}?)' if close else ''}, expected one of "
            f"{', '.join(PRESETS)}, or element_scale_group with an element of {', '.join(ALL_ELEMENTS)}, "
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
