"""When a Hopper matmul may convert the later rows of its operands itself, and which rows must be ready before."""

from __future__ import annotations

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import BAND_ROWS, Tiling
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import Machine

GAIN = 0.4  # of a conversion's time. The chip runs at its power limit, so the rest comes back as a lower clock
MIN_K = 4096  # claiming and counting a row takes as long as converting a short one
MIN_ROUNDS = 6


def keeps_pace(problem: Problem, machine: Machine, tiling: Tiling) -> bool:
    """Whether two warps in each block convert rows as fast as tiles ask for them. Many tiles must share each row."""
    large = min(problem.m, problem.n) >= BAND_ROWS and problem.k >= MIN_K
    rounds = tiling.work_items(problem) * tiling.cluster / machine.sms
    return large and rounds >= MIN_ROUNDS and problem.a.aligned and problem.w.aligned


def first_rows(problem: Problem, machine: Machine, tiling: Tiling) -> dict[str, int]:
    """The rows of each operand that the first round of tiles reads."""
    height, width = tiling.m * tiling.cluster_m, tiling.n * tiling.cluster_n
    down = min(tiling.band, ceil_div(problem.m, height))
    across = ceil_div(machine.sms // tiling.cluster, down)
    return {"a": ceil_div(across, ceil_div(problem.n, width)) * down * height, "w": across * width}
