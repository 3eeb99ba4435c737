"""How a matmul is cut into blocks. Each family adds its own choices to these."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace
from typing import Self

from mxgen.formats import ceil_div
from mxgen.plan.gemm.problem import Problem

RASTER_ROWS = 2048
MAX_STAGES = 16  # that a schedule may ask for

MAY_SPLIT = 2
"""For `split_k` in an offered config: any number will do."""


@dataclass(frozen=True)
class Config:
    """A block of the named family computes `m` by `n` outputs, `k` deep at a time."""

    family: str
    m: int
    n: int
    k: int
    split_k: int = field(default=1, kw_only=True)  # blocks that take different ranges of K; a pass reduces them
    stages: int = field(default=0, kw_only=True)  # of the pipeline, if a schedule pins them

    # What the tile scheduler and the selection read. A family that can vary one declares it again.
    cluster_m: int = field(default=1, init=False, repr=False)
    cluster_n: int = field(default=1, init=False, repr=False)
    k_slices: int = field(default=1, init=False, repr=False)  # groups of warps that share each K tile (sliced-K)
    stream_k: bool = field(default=False, init=False, repr=False)

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.m, self.n, self.k

    @property
    def unsplit(self) -> Self:
        return self if self.split_k == 1 else replace(self, split_k=1)

    @property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def raster_group(self) -> int:
        """Rows of clusters' tiles that are taken together, so that they share operands in L2."""
        return max(1, RASTER_ROWS // (self.m * self.cluster_m))

    @property
    def options(self) -> dict[str, int]:
        """The choices beside the tile that are not at their defaults."""
        chosen = {each: getattr(self, each.name) for each in fields(self) if each.init and each.kw_only}
        return {each.name: value for each, value in chosen.items() if value != each.default}

    @property
    def label(self) -> str:
        """The part of a kernel's name that tells configs apart. `split_k` is a run-time argument."""
        options = (name if value is True else f"{name}{value}" for name, value in self.options.items())
        return "_".join([f"{self.m}x{self.n}x{self.k}", *(each for each in options if "split_k" not in each)])

    def __str__(self) -> str:
        return f"{self.family} {self.label}" + f" in {self.split_k} splits" * (self.split_k > 1)

    def busy_splits(self, k: int) -> int:
        """Those that get any of K."""
        iterations = ceil_div(k, self.k)
        return ceil_div(iterations, ceil_div(iterations, self.split_k)) if iterations else 1

    def work_items(self, problem: Problem, *, typical: bool = False) -> int:
        """How many cluster-sized tiles there are at most, or with `typical`, when rows fall to groups at random."""

        def along(axis: str, size: int, step: int) -> int:
            if problem.grouping != axis:
                return ceil_div(size, step)
            if typical:
                return _typical_steps(size, problem.groups, step)
            return min(size, size // step + problem.groups)

        tiles = along("m", problem.m, self.m * self.cluster_m) * along("n", problem.n, self.n * self.cluster_n)
        return tiles * self.split_k * (problem.groups if problem.grouping in ("batch", "k") else 1)


def _typical_steps(size: int, groups: int, step: int) -> int:
    """The mean number of steps that cover all groups, whose sizes spread as Poisson's would, up to twice as far."""
    mean = size / groups
    spread = math.sqrt(2 * mean * min(1 + mean / 4, 4))
    sure = max(1, int((mean - 3 * spread) / step))  # every group that has any rows has this many steps
    ends = range(sure * step, int(mean + 3 * spread) + 1, step)
    likely = sum(math.erfc((end + 0.5 - mean) / spread) / 2 for end in ends)
    return min(max(round(groups * (-math.expm1(-mean) * sure + likely)), ceil_div(size, step)), size)
