"""Weights with e8m0 scales beside fp16 activations.

fp16 cannot hold e8m0's range, so in general each group's product is scaled in fp32. Within one fixed window of scales,
which covers the weights of real models, a value times its scale and 2^`RAISE` is exact in fp16. A main loop may fold
those scales into the values, and leave the accumulator in the tensor cores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from mxgen.formats import E8M0, FP16, IntegerType, Number
from mxgen.plan.gemm.decode import Decode


@dataclass(frozen=True)
class Window(Decode):
    RAISE: ClassVar[int] = 12  # so the window ends at blocks whose largest value is 16

    @property
    def least_exponent(self) -> int:
        """log2 of the least raised scale, under which it and every normal element are normal in fp16."""
        element = self.format.element
        assert isinstance(element, (Number, IntegerType))
        return self.to.emin - min(0, element.emin if isinstance(element, Number) else element.tiny_exponent)

    @property
    def most_exponent(self) -> int:
        """log2 of the largest. An integer's lowest value is one step further from zero than its highest."""
        element = self.format.element
        largest = -min(element.values) if isinstance(element, IntegerType) else element.max
        return self.to.emax - max(0, math.floor(math.log2(largest)))


def windowed(decode: Decode) -> Decode:
    """`decode` with a window, if it has any use for one. e5m2 leaves no room in fp16, and tables round."""
    element = decode.format.element
    fits = isinstance(element, IntegerType) or (isinstance(element, Number) and not element.is_high_byte_of(FP16))
    if not (fits and decode.to == FP16 and decode.format.scale == E8M0 and decode.scaling == "accumulator"):
        return decode
    return Window(decode.format, decode.to, decode.site, decode.scaling)
