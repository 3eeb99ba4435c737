"""The sizes at which contenders are timed."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Literal


@dataclass(frozen=True)
class Shape:
    """An M by K input times N by K weights. With `groups`, these are the sizes of each. A cast has no N."""

    m: int
    n: int
    k: int
    groups: int = 0
    _: KW_ONLY
    grouping: Literal["m", "k", "stack"] = "m"  # the axis that offsets cut; a stack of inputs shares one weight
    empty: int = 0  # further groups along M, which have weights and no rows
    uneven: bool = False  # whether the size along the cut axis is only the groups' mean

    @property
    def rows(self) -> int:
        """Of the result, as one matrix."""
        return self.m * max(self.groups, 1)

    @property
    def has_offsets(self) -> bool:
        return self.groups > 0 and self.grouping != "stack"

    @property
    def a(self) -> tuple[int, ...]:
        return (self.m, self.groups * self.k) if self.grouping == "k" else self.result(self.k)

    @property
    def w(self) -> tuple[int, ...]:
        if self.grouping == "k":
            return self.n, self.groups * self.k
        return (self.groups + self.empty, self.n, self.k) if self.has_offsets else (self.n, self.k)

    def result(self, width: int) -> tuple[int, ...]:
        return (self.rows, width) if self.grouping == "m" else (self.groups, self.m, width)

    def __str__(self) -> str:
        sizes = "x".join(str(size) for size in (self.m, self.n, self.k) if size)
        if not self.groups:
            return sizes
        how = {"m": "", "k": " along K", "stack": " in a stack"}[self.grouping]
        return f"{self.groups} of {sizes}{how}{', uneven' * self.uneven}{f', {self.empty} empty' * bool(self.empty)}"


@dataclass(frozen=True)
class ExpertsShape:
    """The gated experts in one layer of a model. Each token takes `top` of them."""

    model: str
    count: int
    top: int
    hidden: int
    inner: int
    epilogue: str = "swiglu"
    interleaved: bool = False
    biased: bool = False


@dataclass(frozen=True)
class MoeShape:
    """M tokens. With `skewed`, the expert of rank r is drawn in proportion to 1 / r."""

    experts: ExpertsShape
    m: int
    skewed: bool = False

    def __str__(self) -> str:
        return f"{self.experts.model}, {self.m} token{'s' * (self.m != 1)}, {'skewed' if self.skewed else 'uniform'}"


AnyShape = Shape | MoeShape
