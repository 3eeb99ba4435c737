"""FP4 weights to e4m3 in registers, by byte permutes: each block's scale picks a table of its eight magnitudes.

The tables cover a window of scales, under which every magnitude is a normal e4m3 number. Each row places that window
for itself. A block whose scale lies outside is an outlier: it decodes to zeros, and is added exactly afterwards.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mxgen.formats import E2M1, E4M3, E8M0, Format, Number
from mxgen.plan.gemm.decode import Decode
from mxgen.plan.k_order import BY_BLOCKS


@dataclass(frozen=True)
class Lookup(Decode):
    @property
    def _scale(self) -> Number:
        assert self.format.scale is not None
        return self.format.scale

    @property
    def binade(self) -> int:
        """Scale codes from one power of two to the next. A window starts on a multiple of it."""
        return 1 << self._scale.mantissa_bits

    @property
    def first_exponent(self) -> int:
        """log2 of the scale under which the first table holds the magnitudes."""
        return self.to.emin - E2M1.tiny_exponent

    @property
    def first_code(self) -> int:
        return self._scale.code_of(2.0**self.first_exponent)

    @property
    def nan_code(self) -> int:
        return self._scale.magnitude_mask

    @property
    def tables(self) -> int:
        """The window's width: as many as do not overflow, and such that it can end just below NaN."""
        fraction, exponent = math.frexp(self.to.max / self.format.element.max)
        fitting = (exponent - 1 - self.first_exponent) * self.binade + int((2 * fraction - 1) * self.binade) + 1
        return fitting - (fitting - self.nan_code) % self.binade

    @property
    def lowest_start(self) -> int:
        """Subnormal scales are always outliers."""
        return self.binade if self._scale.mantissa_bits else 0

    @property
    def headroom(self) -> int:
        """Codes by which a row's largest scale is taken to exceed those of its first blocks, where it is not known."""
        return 5 * self.binade


def looked_up(format: Format, precision: str) -> Lookup | None:
    """Scales that are powers of two lose nothing. Others round the values, which `precision` must allow."""
    allowed = format.scale == E8M0 or (format.scale == E4M3 and precision == "fp8")
    if format.element != E2M1 or not allowed or (format.group_rows, format.group_k) not in ((1, 16), (1, 32)):
        return None
    return Lookup(format, E4M3, "registers", "table", k_order=BY_BLOCKS)
