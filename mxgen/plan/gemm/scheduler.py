"""Stream-K: the tiles that would leave the last round of blocks part empty are shared out along K instead.

Their K tiles, or steps, are laid end to end, and each cluster takes one run of them. A run is at most as long as a
tile, so a cluster leaves at most one tile unfinished and finishes at most one that others began.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import Tiling
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.program import Argument, Program
from mxgen.targets import Machine

MAX_SHARERS = 16  # of one tile; the lanes of one warp wait for them all
FLAG_BYTES = 8 * 16  # for each block, which has at most 16 multiplying warps


@dataclass(frozen=True)
class Stream:
    whole_tiles: int
    shared_steps: int
    run: int  # steps for each cluster
    clusters: int
    sharing_blocks: int  # that have a run
    workspace_bytes: int

    @classmethod
    def of(cls, problem: Problem, machine: Machine, tiling: Tiling) -> Stream:
        tiles, steps = tiling.work_items(problem), ceil_div(problem.k, tiling.k)
        room = max(1, machine.sms // tiling.cluster)
        # Past this many steps' worth of sums, the block that finishes a tile reads more than a shorter run saves.
        sums_in_steps = 4 * tiling.m * tiling.n / ((tiling.m + tiling.n) * tiling.k)
        shortest = max(1, ceil_div(steps, MAX_SHARERS), round(math.sqrt(steps * sums_in_steps)))
        run = max(shortest, ceil_div(tiles % room * steps, room))
        shared = tiles % room if run < steps else 0
        sharing = ceil_div(shared * steps, run)
        blocks = sharing * tiling.cluster
        nbytes = blocks * (4 * tiling.m * tiling.n + FLAG_BYTES)
        return cls(tiles - shared, shared * steps, run, max(sharing, min(tiles - shared, room)), blocks, nbytes)

    def args(self, program: Program) -> dict[str, Argument]:
        """For gemm/scheduler and gemm/wgmma/reduce."""
        flags = program.scratch(self.workspace_bytes)
        return {
            "whole_tiles": self.whole_tiles,
            "shared_steps": self.shared_steps,
            "run": self.run,
            "flags": flags.to("u64"),
            "handed": (flags + self.sharing_blocks * FLAG_BYTES).to("float4"),
        }
