"""The arithmetic of an mma.sync matmul: which instruction multiplies a pair of formats, and how each is decoded.

A route does not depend on sizes or tiles, so all configs add along K in the same order.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from mxgen.formats import BF16, E2M1, E4M3, E8M0, FP16, FP32, Format, Number
from mxgen.plan.gemm.decode import Decode, as_stored, folds_into, widened
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes
from mxgen.targets import FP8_TYPES, NARROW_TYPES, Target

PROMOTION_K = 128
"""Elements of K after which an exact product leaves the FP8 tensor cores."""

PACKED_KINDS = {Format(E2M1, E8M0, 1, 32): "mxf4", Format(E2M1, E4M3, 1, 16): "mxf4nvf4"}
"""The block-scaled instructions that take two elements a byte, by the format that both operands must have."""


@dataclass(frozen=True)
class Route:
    a: Decode
    w: Decode
    multiply: Literal["plain", "two_terms", "block_scaled"]  # names its template
    bits: int  # that an element takes in a fragment
    kind: str = ""  # of a block-scaled instruction
    promotes: bool = False  # the instruction's own accumulator is too coarse to keep

    @property
    def decodes(self) -> Decodes:
        return {"a": self.a, "w": self.w}

    @property
    def in_kernel(self) -> Route:
        """Once any pass has run."""
        return replace(self, a=self.a.in_kernel, w=self.w.in_kernel)

    @property
    def mma_k(self) -> int:
        return 256 // self.bits

    @property
    def direct(self) -> bool:
        """Whether both operands are stored as the instruction takes them."""
        return self.a.site == self.w.site == "nowhere"

    @property
    def promotion_k(self) -> int:
        """K after which a product is scaled and added in fp32; 0 if the tensor cores accumulate to the end."""
        groups = [each.format.group_k for each in (self.a, self.w) if each.scaling == "accumulator"]
        return min([*groups, PROMOTION_K]) if groups or self.promotes else 0

    @property
    def fragment_k(self) -> int:
        """K that a warp reads from shared memory at a time."""
        return self.mma_k if self.direct else min(32, self.promotion_k or 32)

    @property
    def masks_end(self) -> bool:
        """Whether A must be cleared past the end of K, where both operands have code 0 and neither takes it for 0."""
        return self.a.format.zero_code != 0 and self.w.format.zero_code != 0

    @property
    def instruction_scale(self) -> Number | None:
        """The type of a block-scaled instruction's scales."""
        return self.w.format.scale if self.bits == 4 else E8M0

    @property
    def instruction_scales(self) -> int:
        """How many of them each row has in one instruction."""
        return self.mma_k // self.w.format.group_k if self.bits == 4 else 1

    @property
    def label(self) -> str:
        return "mma_scaled" if self.kind else "mma_fast_accum" if self.bits == 8 and not self.promotion_k else "mma"


def _fills_bytes(format: Format) -> bool:
    """Whether an 8-bit instruction can take it: that adds 32 products before any scale."""
    return format.element in FP8_TYPES + NARROW_TYPES and format.group_k % 32 == 0


def _suits_fp8(format: Format) -> bool:
    coarse = format.scale == FP32 or format.group_k % PROMOTION_K == 0
    return format.element in FP8_TYPES and _fills_bytes(format) and coarse


def _wide(formats: tuple[Format, Format]) -> Number:
    """The 16-bit type to multiply in: an operand's own, else fp16, which decodes faster, unless bf16 folds more."""
    for number in (BF16, FP16):
        if any(format.element == number for format in formats):
            return number
    if any(format.may_round for format in formats):
        return BF16  # as in every other family
    return max((FP16, BF16), key=lambda wide: sum(folds_into(format, wide) for format in formats))


def portable_route(problem: Problem, target: Target) -> Route:
    formats = problem.a.format, problem.w.format
    if target.fp8_mma and all(map(_suits_fp8, formats)):
        a, w = map(as_stored, formats)
        return Route(a, w, "plain", 8, promotes=problem.precision == "exact" or "accumulator" in (a.scaling, w.scaling))
    if {format.element for format in formats} == {BF16, FP16}:
        return Route(as_stored(formats[0]), as_stored(formats[1]), "two_terms", 16)
    a, w = (widened(format, _wide(formats), "registers") for format in formats)
    return Route(a, w, "plain", 16)


def scaled_route(problem: Problem, target: Target) -> Route | None:
    """Scales that the instruction cannot take are replaced by ones there: on GeForce it is still the faster one."""
    formats = problem.a.format, problem.w.format
    if not target.scaled_mma:
        return None
    if formats[0] == formats[1] and formats[0] in PACKED_KINDS:
        both = as_stored(formats[0], "instruction")
        return Route(both, both, "block_scaled", 4, PACKED_KINDS[both.format])
    if not all(map(_fills_bytes, formats)):
        return None
    a, w = (as_stored(f, "instruction" if f.scale == E8M0 else "accumulator", slot_bits=8) for f in formats)
    return Route(a, w, "block_scaled", 8, "mxf8f6f4")
