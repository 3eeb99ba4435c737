"""How outputs leave: each consumer sends one chunk at a time through shared memory, for TMA to store."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mxgen.formats import Number, round_up
from mxgen.plan.gemm.families.wgmma.main_loop import MMA_M, Consumers, MainLoop
from mxgen.plan.gemm.families.wgmma.stage import Stage


@dataclass(frozen=True)
class OutputChunks:
    number: Number
    swap_ab: bool
    right_rows: int  # in a chunk, which has 64 left rows
    count: int  # for each consumer and tile
    buffers: int  # for each consumer

    @classmethod
    def of(
        cls, number: Number, stage: Stage, consumers: Consumers, loop: MainLoop, *, halved: bool = False
    ) -> OutputChunks:
        right_rows = math.gcd(loop.mma_n, min(64, 1024 // number.bits) // (2 if halved else 1))
        count = consumers.mmas_m * stage.right.rows // right_rows
        buffers = count if buffers_whole_tile(number, stage, loop) else min(count, 2 // consumers.concurrent_tiles)
        return cls(number, stage.swap_ab, right_rows, count, buffers)

    @property
    def m(self) -> int:
        return self.right_rows if self.swap_ab else MMA_M

    @property
    def n(self) -> int:
        return MMA_M if self.swap_ab else self.right_rows

    @property
    def span(self) -> int:
        """Bytes in a row of one stored box."""
        return min(128, self.number.bytes_for(self.n))

    @property
    def values_bytes(self) -> int:
        return self.number.bytes_for(self.m * self.n)

    @property
    def buffer_bytes(self) -> int:
        return round_up(self.values_bytes, 1024)

    @property
    def uses_stmatrix(self) -> bool:
        return self.number.bits == 16 and self.right_rows % 16 == 0

    @property
    def stored_together(self) -> bool:
        """Whether the stores start only once all chunks are in their buffers."""
        return self.buffers == self.count


def buffers_whole_tile(number: Number, stage: Stage, loop: MainLoop) -> bool:
    """Large promoted tiles gain more from never waiting for a store than from another stage."""
    large = stage.left.rows * stage.right.rows >= 192 * 128
    return large and loop.promotion_k == stage.left.tile_k == 128 and not loop.left_in_registers and number.bits == 16
