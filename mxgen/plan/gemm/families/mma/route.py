"""The arithmetic of an mma.sync matmul: which instruction multiplies a pair of formats, and where each scale goes.

A route does not depend on sizes or tiles, so all tilings sum a row in the same order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mxgen.formats import BF16, E2M1, E4M3, E8M0, FP16, FP32, Format, Number
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import folds_into
from mxgen.targets import Target

PROMOTION = 128
"""Elements of K after which exact sums leave the FP8 tensor cores."""

Scaling = Literal["epilogue", "values", "sums", "instruction"]
"""Where a scale is applied: once at the end, to the decoded values, to each group's fp32 sum, or by the hardware."""

PACKED_KINDS = {Format(E2M1, E8M0, 1, 32): "mxf4", Format(E2M1, E4M3, 1, 16): "mxf4nvf4"}
"""The block-scaled instructions that take two elements a byte, by the format that both operands must have."""


@dataclass(frozen=True)
class Feed:
    """How one operand reaches the instruction."""

    format: Format
    number: Number  # of its fragments
    scaling: Scaling


@dataclass(frozen=True)
class Route:
    a: Feed
    w: Feed
    part: str  # gemm/mma/multiply_<part> multiplies
    bits: int  # that an element takes in a fragment
    kind: str = ""  # of a block-scaled instruction
    promotes: bool = False  # the instruction's own sums are too coarse to keep

    @property
    def feeds(self) -> tuple[Feed, Feed]:
        return self.a, self.w

    @property
    def depth(self) -> int:
        """K of one instruction."""
        return 256 // self.bits

    @property
    def direct(self) -> bool:
        """Whether both operands are stored as the instruction takes them."""
        return all(feed.format.element.bits == self.bits for feed in self.feeds)

    @property
    def span(self) -> int:
        """K after which the tensor cores' sums are scaled and added to the totals; 0 if they are the totals."""
        groups = [feed.format.group_k for feed in self.feeds if feed.scaling == "sums"]
        return min(groups + [PROMOTION] * self.promotes, default=0)

    @property
    def slice(self) -> int:
        """K that a warp reads from shared memory at a time."""
        return self.depth if self.direct else min(32, self.span or 32)

    @property
    def label(self) -> str:
        return "mma_scaled" if self.kind else "mma_fp8_fast" if self.bits == 8 and not self.span else "mma"


def _scaling(format: Format, early: Scaling | None = None) -> Scaling:
    return (early or "sums") if format.scaled_along_k else "epilogue"


def _fills_bytes(format: Format) -> bool:
    """Whether an 8-bit instruction can take it: that sums 32 elements before any scale."""
    return format.element.bits <= 8 and format.group_k % 32 == 0


def _suits_fp8(format: Format) -> bool:
    coarse = format.scale == FP32 or format.group_k % PROMOTION == 0
    return format.element.bits == 8 and _fills_bytes(format) and coarse


def _wide(formats: tuple[Format, Format]) -> Number:
    """The 16-bit type to multiply in: an operand's own, else fp16, which decodes faster, unless bf16 folds more."""
    for number in (BF16, FP16):
        if any(format.element == number for format in formats):
            return number
    return max((FP16, BF16), key=lambda wide: sum(folds_into(format, wide) for format in formats))


def portable_route(problem: Problem, target: Target) -> Route:
    formats = problem.a.format, problem.w.format
    if target.fp8_mma and all(map(_suits_fp8, formats)):
        a, w = (Feed(format, format.element, _scaling(format)) for format in formats)
        return Route(a, w, "plain", 8, promotes=problem.precision == "exact" or "sums" in (a.scaling, w.scaling))
    if {format.element for format in formats} == {BF16, FP16}:
        a, w = (Feed(format, format.element, _scaling(format)) for format in formats)
        return Route(a, w, "two_terms", 16)
    wide = _wide(formats)
    a, w = (Feed(format, wide, _scaling(format, "values" if folds_into(format, wide) else None)) for format in formats)
    return Route(a, w, "plain", 16)


def has_scaled_route(problem: Problem) -> bool:
    a, w = problem.a.format, problem.w.format
    return (a == w and a in PACKED_KINDS) or (_fills_bytes(a) and _fills_bytes(w))


def scaled_route(problem: Problem) -> Route:
    """Scales that the instruction cannot take are replaced by ones there: on GeForce it is still the faster one."""
    formats = problem.a.format, problem.w.format
    if formats[0] == formats[1] and formats[0] in PACKED_KINDS:
        feed = Feed(formats[0], E2M1, "instruction")
        return Route(feed, feed, "block_scaled", 4, PACKED_KINDS[feed.format])
    a, w = (Feed(f, f.element, _scaling(f, "instruction" if f.scale == E8M0 else None)) for f in formats)
    return Route(a, w, "block_scaled", 8, "mxf8f6f4")
