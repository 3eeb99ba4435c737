"""When a Hopper matmul may convert the later rows of its operands itself, and which rows must be ready before."""

from __future__ import annotations

from collections.abc import Mapping

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import RASTER_ROWS, Config
from mxgen.plan.gemm.passes.convert import Rewrite
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import Machine

GAIN = 0.4  # of a conversion's time. The chip runs at its power limit, so the rest comes back as a lower clock
MIN_K = 4096  # claiming and counting a row takes as long as converting a short one
MIN_WAVES = 6


def keeps_pace(problem: Problem, machine: Machine, config: Config) -> bool:
    """Whether two warps in each block convert rows as fast as tiles ask for them. Many tiles must share each row."""
    large = min(problem.m, problem.n) >= RASTER_ROWS and problem.k >= MIN_K
    waves = config.work_items(problem) * config.cluster / machine.sms
    return large and waves >= MIN_WAVES and problem.a.aligned and problem.w.aligned


def first_rows(problem: Problem, machine: Machine, config: Config) -> dict[str, int]:
    """The rows of each operand that the first wave of tiles reads."""
    height, width = config.m * config.cluster_m, config.n * config.cluster_n
    down = min(config.raster_group, ceil_div(problem.m, height))
    across = ceil_div(machine.sms // config.cluster, down)
    return {"a": ceil_div(across, ceil_div(problem.n, width)) * down * height, "w": across * width}


def hidden_traffic(problem: Problem, machine: Machine, config: Config, passes: Mapping[str, Rewrite]) -> int:
    """The bytes of the conversion that take no time, as it runs beside the matmul."""
    first = first_rows(problem, machine, config)
    return int(GAIN * sum(max(0, each.rows - first[name]) * each.row_traffic for name, each in passes.items()))
