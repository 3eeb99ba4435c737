"""How an operand reaches the tensor cores. A family chooses that once, and passes, kernels and costs all follow it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from mxgen.formats import BF16, E2M1, E4M3, E8M0, FP16, FP32, UNSCALED, WHOLE, Format, Number, Table
from mxgen.plan.k_order import KOrder
from mxgen.plan.shared_memory import Region
from mxgen.targets import NARROW_TYPES

ROW_AS_GROUPS = 128
"""Main loops take zero points by groups. So a row that has one counts as groups of this size, which all read it."""

PAIR_TABLE_BYTES = 256 * 32 * 4
LEAST_SUMMED_K = 64  # in a group, for which scaling its sum pays

Site = Literal["nowhere", "pass", "registers"]
"""Where codes become the type that the tensor cores take: they are that type, or in a pass, or in the main loop."""

Scaling = Literal["epilogue", "values", "accumulator", "instruction", "row", "table"]
"""Where the scale applies.

| epilogue    | once, since it does not change along K                                         |
| values      | to the decoded values, which hold the product exactly unless the decode `rounds` |
| accumulator | to each group's product, as it is added to the accumulator in fp32             |
| instruction | in a block-scaled instruction                                                  |
| row         | the values shift onto one power of two for each row, which the epilogue applies |
| table       | the scale picks a table of values, relative to a power of two for each row     |
"""


@dataclass(frozen=True)
class Decode:
    format: Format  # as stored
    to: Number  # the type that the tensor cores take
    site: Site
    scaling: Scaling
    deferred_exponent: int = 0  # values come out this many binades too small, which saves a multiply
    k_order: KOrder | None = None  # in which the tensor cores take K. A pass reorders activations that come in another

    @property
    def in_kernel(self) -> Decode:
        """What is left for the matmul kernel to do, once any pass has run."""
        if self.site != "pass":
            return self
        if self.scaling == "row":
            format = Format(self.to, FP32, 1, WHOLE)
        else:
            format = Format(self.to) if self.scaling == "values" else replace(self.format, element=self.to)
        return replace(as_stored(format), k_order=self.k_order)

    @property
    def rounds(self) -> bool:
        """Whether each value is made from its code, its zero point and its scale, and then rounded once."""
        return self.format.rounds_with_scale and self.scaling == "values"

    @property
    def pairs_apart(self) -> bool:
        """Whether the cheapest pairs of a word's eight codes are i and i + 4, which already lie 16 bits apart."""
        nibbles = self.format.element.bits == 4 and (self.rounds or self.scales_sums)
        return self.e2m1_to_bf16 or (nibbles and not self.pair_table)

    @property
    def scales_sums(self) -> bool:
        """Whether a scale that could round with each value follows their sum, which saves its multiplies."""
        return self.format.rounds_with_scale and self.scaling == "accumulator"

    @property
    def pair_table(self) -> bool:
        """Whether each byte of codes looks up its two values in shared memory."""
        return self.scales_sums and isinstance(self.format.element, Table)

    @property
    def e2m1_to_bf16(self) -> bool:
        """This pair has shorter instruction sequences of its own."""
        return self.format.element == E2M1 and self.to == BF16


@dataclass(frozen=True)
class Shift(Decode):
    """A decode whose scaling is "row"."""

    marks_rows: bool = False  # rows that lose bits are marked, to be computed again

    @property
    def _element(self) -> Number:
        assert isinstance(self.format.element, Number)
        return self.format.element

    @property
    def headroom(self) -> int:
        """Binades by which the elements move up, so that the largest just fits under any mantissa of its scale."""
        element = self._element
        binades = self.to.emax - element.emax
        return binades - (element.max * 2**binades > self.to.max) - (self.format.scale != E8M0)

    @property
    def spread(self) -> int:
        """How many binades a block's scale may lie below its row's largest with no loss."""
        return self._element.tiny_exponent + self.headroom - self.to.tiny_exponent

    @property
    def magnitude_masks(self) -> list[int]:
        """The bits that are not signs, in the words that hold 16 packed elements."""
        bits = self.format.element.bits
        signs = sum(1 << (bits * i + bits - 1) for i in range(16))
        return [~signs >> (32 * word) & 0xFFFFFFFF for word in range(bits // 2)]


def as_stored(format: Format, scaling: Scaling = "accumulator", *, slot_bits: int = 0) -> Decode:
    """The tensor cores take these elements. Narrow ones are spread out in registers if they need wider slots."""
    assert isinstance(format.element, Number), f"no tensor core takes {format.element.name}"
    site: Site = "registers" if slot_bits > format.element.bits else "nowhere"
    return Decode(format, format.element, site, scaling if format.scaled_along_k else "epilogue")


def widened(format: Format, wide: Number, site: Site, *, defers: bool = False) -> Decode:
    """To a 16-bit type. With `defers`, the epilogue may be left to correct part of the exponent's bias."""
    element, scale = format.element, format.scale
    if element.bits == wide.bits:
        return as_stored(format)
    if scale is None or not folds_into(format, wide):
        return Decode(format, wide, site, "accumulator" if format.scaled_along_k else "epilogue")
    if not isinstance(element, Number):
        return Decode(replace(format, group_k=format.group_k or ROW_AS_GROUPS), wide, site, "values")
    can_defer = defers and scale != E8M0 and element.specials == "none"
    return Decode(format, wide, site, "values", scale.emax - element.bias if can_defer else 0)


def scaling_sums(format: Format, wide: Number) -> Decode | None:
    """For 4-bit integers and tables at few rows, where decoding sets the pace. fp16 may not hold a bare table."""
    plain = format.rounds_with_scale and format.element.bits == 4 and format.group_rows == 1 and not format.zero_point
    is_table = isinstance(format.element, Table)
    if not plain or format.group_k < LEAST_SUMMED_K or (is_table and wide != BF16):
        return None
    return Decode(format, wide, "registers", "accumulator", 2 if wide == BF16 and not is_table else 0)


def pair_table_region(decode: Decode) -> Region:
    nbytes = PAIR_TABLE_BYTES * decode.pair_table
    return Region("pairs", nbytes, "the two values of each byte of codes, once for each lane")


def shifted(format: Format, precision: str) -> Shift | None:
    """To e4m3 under one power of two for each row, if `precision` allows that. Not for elements that have Inf."""
    if not format.scaled_along_k or format.element not in (E4M3, *NARROW_TYPES) or format.scale in (BF16, FP16):
        return None
    shift = Shift(format, E4M3, "pass", "row")
    if precision == "fp8":
        return shift
    if format.scale == E8M0 and format.element == E2M1:
        return replace(shift, marks_rows=True)
    return shift if format.scale == E8M0 and precision == "fast" else None


def wide_type(a: Format, w: Format) -> Number | None:
    """The 16-bit type that holds both operands' elements."""
    unscaled = {UNSCALED[format.element.name] for format in (a, w) if format.scale is None}
    return None if len(unscaled) > 1 else unscaled.pop() if unscaled else BF16


def folds_into(format: Format, wide: Number) -> bool:
    """Whether the scale can be applied before the tensor cores: the product is exact in `wide`, or may be rounded."""
    element, scale = format.element, format.scale
    if format.rounds_with_scale:
        return True
    if scale is None or format.has_wide_scales or not format.scaled_along_k:
        return False
    if scale == E8M0:
        return wide.exponent_bits == scale.exponent_bits
    return (
        not isinstance(element, Table)
        and element.mantissa_bits + scale.mantissa_bits + 1 <= wide.mantissa_bits
        and element.max * scale.max <= wide.max
        and element.tiny_exponent + scale.tiny_exponent >= wide.tiny_exponent
    )
