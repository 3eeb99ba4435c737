"""How a matmul is cut into blocks, and what a kernel family must say about itself."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from mxgen.formats import ceil_div
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.program import Program
from mxgen.targets import Machine

BAND_ROWS = 2048

MAY_SPLIT = 2
"""For `splits` in an offered tiling: any number will do."""


@dataclass(frozen=True)
class Tiling:
    """A block computes `m` by `n` outputs, `k` deep at a time, with the kernel family named."""

    family: str
    m: int
    n: int
    k: int
    cluster_m: int = 1
    cluster_n: int = 1
    k_ways: int = 1  # groups of warps in one block that take different parts of each K tile
    splits: int = 1  # blocks that take different ranges of K; a second kernel adds up their sums
    variant: str = ""  # anything else that the family lets vary
    streams: bool = False  # blocks share the tiles of the last round along K, and add up the sums among themselves
    overlaps: bool = False  # the matmul converts the operands' later rows itself, while it multiplies the first

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def band(self) -> int:
        """Rows of clusters' tiles that are taken together, so that they share operands in L2."""
        return max(1, BAND_ROWS // (self.m * self.cluster_m))

    @property
    def label(self) -> str:
        """The part of a kernel's name that tells tilings apart. `splits` is a run-time argument."""
        parts = [f"{self.m}x{self.n}x{self.k}", self.variant]
        parts += [f"cluster{self.cluster_m}x{self.cluster_n}"] * (self.cluster > 1)
        parts += [f"kways{self.k_ways}"] * (self.k_ways > 1)
        parts += ["stream"] * self.streams + ["overlap"] * self.overlaps
        return "_".join(filter(None, parts))

    def __str__(self) -> str:
        return f"{self.family} {self.label}" + f" in {self.splits} splits" * (self.splits > 1)

    def work_items(self, problem: Problem, *, typical: bool = False) -> int:
        """How many cluster-sized tiles there are at most, or with `typical`, when the groups are even."""

        def along(axis: str, size: int, step: int) -> int:
            if problem.grouping != axis:
                return ceil_div(size, step)
            if typical:
                return min(size, problem.groups * ceil_div(ceil_div(size, problem.groups), step))
            return min(size, size // step + problem.groups)

        tiles = along("m", problem.m, self.m * self.cluster_m) * along("n", problem.n, self.n * self.cluster_n)
        return tiles * self.splits * (problem.groups if problem.grouping in ("batch", "k") else 1)


@dataclass(frozen=True)
class Cost:
    """What the cost model needs to know of a family with one tiling."""

    step_cycles: float  # for which one block's K tile keeps its SM busy
    tile_cycles: float  # spent once for each output tile, on the epilogue and on refilling the pipeline
    a_bits: float  # for each element of A as the matmul kernel reads it
    w_bits: float
    blocks_per_sm: int = 1
    start_cycles: float = 4900  # spent once, from the launch to the first product
    traffic: float = 1.0  # from L2, for each byte of the operands
    passes: int = 0  # other launches
    pass_bytes: int = 0  # that they read and write
    workspace_bytes: int = 0  # that they fill
    copies_weights: bool = False  # ruled out at small M, where only bytes read count


class Family(Protocol):
    """One way of running matmuls. Splitting K and adding up the parts is done around it, in `select`."""

    name: str

    def serves(self, problem: Problem, machine: Machine) -> bool:
        """Whether it can run these formats, this precision and this grouping here. Sizes do not count."""
        ...

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterable[Tiling]:
        """The few tilings that cover all sizes, or with `wide` all that are worth a search. Some may not fit.

        Sizes do not count. Those with `splits` above 1 say that the tiling may be split, by any number.
        Likewise, one that `streams` is also used without.
        """
        ...

    def misfit(self, problem: Problem, machine: Machine, tiling: Tiling) -> str | None:
        """Why this tiling, which may be a user's, cannot be built."""
        ...

    def cost(self, problem: Problem, machine: Machine, tiling: Tiling) -> Cost | None:
        """None if the tiling is not meant for these sizes."""
        ...

    def emit(self, program: Program, problem: Problem, tiling: Tiling) -> None:
        """Appends the launches. When K is split, `problem.out` is fp32 with one matrix for each split."""
        ...
