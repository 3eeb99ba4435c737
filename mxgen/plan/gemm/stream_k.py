"""Stream-K: the tiles that would leave the last wave of blocks part empty are shared out along K instead.

Their iterations, one for each K tile, are laid end to end, and each cluster takes one run of them. A run is at most as
long as a tile, so a cluster leaves at most one tile unfinished and finishes at most one that others began.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.program import Argument, Program
from mxgen.targets import Machine

MAX_SHARERS = 16  # of one tile; the lanes of one warp wait for them all
FLAG_BYTES = 8 * 16  # for each block, which has at most 16 consumer warps


@dataclass(frozen=True)
class StreamK:
    whole_tiles: int  # that one cluster computes alone
    shared_iterations: int
    cluster_iterations: int  # in one run
    clusters: int
    sharing_blocks: int  # that have a run
    workspace_bytes: int

    @classmethod
    def of(cls, problem: Problem, machine: Machine, config: Config) -> StreamK:
        tiles, iterations = config.work_items(problem), ceil_div(problem.k, config.k)
        wave = max(1, machine.sms // config.cluster)
        # Below this, the block that finishes a tile spends more on reading partials than a shorter run saves.
        partial_in_iterations = 4 * config.m * config.n / ((config.m + config.n) * config.k)
        shortest = max(1, ceil_div(iterations, MAX_SHARERS), round(math.sqrt(iterations * partial_in_iterations)))
        run = max(shortest, ceil_div(tiles % wave * iterations, wave))
        shared = tiles % wave if run < iterations else 0
        sharing = ceil_div(shared * iterations, run)
        blocks = sharing * config.cluster
        nbytes = blocks * (4 * config.m * config.n + FLAG_BYTES)
        return cls(tiles - shared, shared * iterations, run, max(sharing, min(tiles - shared, wave)), blocks, nbytes)

    def args(self, program: Program) -> dict[str, Argument]:
        """For gemm/scheduler and gemm/wgmma/reduce."""
        flags = program.scratch(self.workspace_bytes)
        return {
            "whole_tiles": self.whole_tiles,
            "shared_iterations": self.shared_iterations,
            "cluster_iterations": self.cluster_iterations,
            "flags": flags.to("u64"),
            "partials": (flags + self.sharing_blocks * FLAG_BYTES).to("float4"),
        }
