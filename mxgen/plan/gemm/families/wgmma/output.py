"""How outputs leave a Hopper matmul."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from mxgen.formats import Format, Number, round_up
from mxgen.plan.gemm.families.wgmma.main_loop import MMA_M, Consumers, MainLoop
from mxgen.plan.gemm.families.wgmma.stage import Stage, StagedOperand


def _outputs(staged: StagedOperand, rows: int) -> int:
    return rows // 2 if staged.gated else rows


def _rows_at_once(right: StagedOperand, most: int, *sizes: int) -> int:
    """A power of two up to `most` that divides the `sizes`, or where that leaves a fitted tile only 16 rows, 48."""
    rows = math.gcd(most, *sizes)
    return 48 if right.fitted and rows == 16 < most and right.rows % 48 == 0 else rows


@dataclass(frozen=True)
class OutputChunks:
    """Each consumer sends one chunk at a time, for TMA to store."""

    number: Number
    swap_ab: bool
    left_rows: int  # of outputs in a chunk: those of one wgmma
    right_rows: int
    count: int  # for each consumer and tile
    buffers: int  # for each consumer
    consumers: int
    staged: ClassVar[str] = "chunks"  # names its template

    @classmethod
    def of(
        cls, number: Number, stage: Stage, consumers: Consumers, loop: MainLoop, *, halved: bool = False
    ) -> OutputChunks:
        across = _outputs(stage.right, stage.right.rows)
        right_rows = _rows_at_once(
            stage.right, min(64, 1024 // number.bits) // (2 if halved else 1), loop.mma_n, across
        )
        count = consumers.mmas_m * across // right_rows
        buffers = count if buffers_whole_tile(number, stage, loop) else min(count, 2 // consumers.concurrent_tiles)
        return cls(
            number, stage.swap_ab, _outputs(stage.left, MMA_M), right_rows, count, buffers, consumers.per_k_slice
        )

    @property
    def m(self) -> int:
        return self.right_rows if self.swap_ab else self.left_rows

    @property
    def n(self) -> int:
        return self.left_rows if self.swap_ab else self.right_rows

    @property
    def span(self) -> int:
        """Bytes in a row of one stored box."""
        return min(128, self.number.bytes_for(self.n))

    @property
    def chunk_bytes(self) -> int:
        return self.number.bytes_for(self.m * self.n)

    @property
    def nbytes(self) -> int:
        return self.consumers * self.buffers * round_up(self.chunk_bytes, 1024)

    @property
    def suits_stmatrix(self) -> bool:
        return self.number.bits == 16 and self.right_rows % 16 == 0 and self.left_rows == MMA_M

    @property
    def stored_together(self) -> bool:
        """Whether the stores start only once all chunks are in their buffers."""
        return self.buffers == self.count


@dataclass(frozen=True)
class OutputCodes:
    """For a quantised result with A on the left: each warp casts its rows in registers, and stages their codes."""

    columns: int
    group: int
    warps: int
    staged: ClassVar[str] = "codes"

    @property
    def nbytes(self) -> int:
        return self.warps * 16 * ((self.columns | 16) + 4 * (self.columns // self.group))


@dataclass(frozen=True)
class OutputValues:
    """For a quantised result with W on the left: the consumers stage some `rows` in fp32, and cast runs of them."""

    rows: int
    columns: int
    staged: ClassVar[str] = "values"

    @property
    def nbytes(self) -> int:
        return 4 * self.rows * round_up(self.columns, 32)


@dataclass(frozen=True)
class OutputDirect:
    """With W on the left, for a few rows or a gate: each thread stores its own outputs, and waits for no other."""

    nbytes: ClassVar[int] = 0
    staged: ClassVar[str] = "direct"


def quantized_output(format: Format, stage: Stage, consumers: Consumers) -> OutputCodes | OutputValues:
    columns = _outputs(stage.w, stage.w.rows)
    if stage.swap_ab:
        return OutputValues(_rows_at_once(stage.right, 32, stage.right.rows), columns)
    return OutputCodes(columns, format.group_k, 4 * consumers.per_k_slice)


def buffers_whole_tile(number: Number, stage: Stage, loop: MainLoop) -> bool:
    """Large promoted tiles gain more from never waiting for a store than from another stage."""
    large = stage.left.rows * stage.right.rows >= 192 * 128
    return large and loop.promotion_k == stage.left.tile_k == 128 and not loop.left_in_registers and number.bits == 16
