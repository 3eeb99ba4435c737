"""The sizes and shared-memory layout of one Hopper matmul kernel.

wgmma multiplies 64 rows of a left operand, from shared memory or registers, by 8 to 256 rows of a right operand in
shared memory. A is on the left unless the kernel is transposed, as it is for few rows of A and for packed weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from mxgen.formats import BF16, E2M1, Number, round_up
from mxgen.plan.gemm.config import Tiling
from mxgen.plan.gemm.passes.convert import Conversion
from mxgen.plan.gemm.signature import Recipe, Side, folds_into, lag
from mxgen.plan.gemm.tensor_maps import swizzle_for

WARPGROUP = 128
MAX_STAGES = 12
CONVERTER_REGISTERS = 120  # for the loading warpgroup, when it also converts operands
SCALE_LOADERS = 3  # warps that take turns at filling stages, when stages hold scales

LOADER_REGISTERS = {1: 56, 2: 40, 3: 56, 4: 64}
"""What the loading warpgroup keeps, by the number of multiplying warpgroups."""


def decodes_by_warp(recipe: Recipe) -> bool:
    """Whether the weights decode in fewer steps in mma.sync's free order of K."""
    weights = recipe.w.format
    plain = recipe.a.format.element == BF16 and not recipe.a.format.scaled_along_k
    return plain and weights.element == E2M1 and folds_into(weights, BF16)


@dataclass(frozen=True)
class Staged:
    """One operand's part of a stage: boxes of `rows` by `span` bytes side by side along K, and its decoded scales."""

    side: Side
    rows: int
    tile_k: int
    sharers: int  # blocks of the cluster that need the same rows, and each fetch a share of them
    folded: bool  # the scales are 16-bit and go into the decoded values; otherwise they are fp32 and follow the product
    rows_per_scale: int = 1

    @property
    def row_bytes(self) -> int:
        return self.side.format.element.bytes_for(self.tile_k)

    @property
    def span(self) -> int:
        return math.gcd(self.row_bytes, 48 if self.side.format.element.bits == 6 else 128)

    @property
    def swizzle(self) -> int:
        return swizzle_for(self.span)

    @property
    def share(self) -> int:
        """Rows in one box."""
        return self.rows // self.sharers

    @property
    def has_edge(self) -> bool:
        """Whether the matrix's last rows come in a shorter box. Tiles of groups start anywhere, so theirs cannot."""
        return self.side.cut != "rows"

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    @property
    def scale_columns(self) -> int:
        format = self.side.format
        return max(1, self.tile_k // format.group_k) if format.scaled_along_k else 0

    @property
    def scale_run(self) -> int:
        """Columns that one load fetches."""
        scale = self.side.format.scale
        return math.gcd(self.scale_columns, 4) if scale and scale.bits == 8 else 1

    @property
    def fetched_early(self) -> bool:
        """Whether a loading warp has the registers to hold a stage's scales while it waits for the stage."""
        return self.folded or self.rows // self.rows_per_scale * self.scale_columns <= 8 * 32 * self.scale_run

    @property
    def scale_bytes(self) -> int:
        return round_up(self.rows // self.rows_per_scale * self.scale_columns * (2 if self.folded else 4), 16)


@dataclass(frozen=True)
class Layout:
    recipe: Recipe
    tiling: Tiling
    packed: bool  # W is decoded in registers
    fast_sums: bool
    shared_limit: int
    overlapped: Conversion | None = None  # what the loading warpgroup's spare warps do
    team_barrier_bytes: ClassVar[int] = 32

    # Which operand goes where.

    @property
    def transposed(self) -> bool:
        return self.packed or self.tiling.variant == "transposed"

    @property
    def fragments(self) -> str:
        """The part that hands the left operand to wgmma."""
        return "decoded" if self.packed else "described"

    def _staged(self, name: str, *, left: bool) -> Staged:
        side: Side = getattr(self.recipe, name)
        t = self.tiling
        rows, sharers = (t.m, t.cluster_n) if name == "a" else (t.n, t.cluster_m)
        folded = left and self.packed and folds_into(side.format, self.recipe.a.format.element)
        return Staged(side, rows, t.k, sharers, folded, 1 if left else self._alike_rows)

    @property
    def _right_side(self) -> Side:
        return self.recipe.a if self.transposed else self.recipe.w

    @property
    def _alike_rows(self) -> int:
        """Right rows that must share a scale. Tiles start at multiples of their size, unless offsets cut them."""
        rows = math.gcd(self._right_side.format.group_rows or 1, self._sizes[1])
        return rows if rows >= 8 and not self._right_side.cut else 1

    @cached_property
    def left(self) -> Staged:
        return self._staged("w" if self.transposed else "a", left=True)

    @cached_property
    def right(self) -> Staged:
        return self._staged("a" if self.transposed else "w", left=False)

    @property
    def operands(self) -> tuple[Staged, Staged]:
        return self.left, self.right

    @property
    def left_type(self) -> Number:
        return (self.right if self.packed else self.left).side.format.element

    @property
    def lag(self) -> int:
        return lag(self.left.side.format) if self.left.folded else 0

    @property
    def merges_scales(self) -> bool:
        """Whether the loader multiplies the two operands' scales, which it can when a stage has one for the right."""
        single = self.right.rows == self.right.rows_per_scale and self.right.scale_columns == 1
        return single and self.left.scale_columns == 1 and not self.left.folded

    # The main loop.

    @property
    def step(self) -> int:
        """K of one wgmma."""
        return 256 // self.recipe.a.format.element.bits

    @cached_property
    def promoted(self) -> int:
        """K after which the tensor core's sums are scaled and added in fp32, or 0 if they stay to the end."""
        wide = self.recipe.a.format.element
        groups = [
            side.format.group_k
            for side in self.recipe.sides
            if side.format.scaled_along_k and not (self.packed and side.name == "w" and folds_into(side.format, wide))
        ]
        return min([4 * self.step, *groups]) if groups or (wide.bits == 8 and not self.fast_sums) else 0

    @property
    def main_loop(self) -> str:
        """The part that sums a tile."""
        return "by_warp" if self.tiling.variant == "mma" else "promoted" if self.promoted else "kept"

    @property
    def only_wgmma_reads_boxes(self) -> bool:
        """Whether a stage may be released with no proxy fence. A main loop gets the fence unless it is named here.

        Staged scales do not count: they lie apart from TMA's boxes, and only ordinary stores write them.
        """
        return self.main_loop in ("kept", "promoted") and self.fragments == "described"

    @property
    def way_k(self) -> int:
        return self.tiling.k // self.tiling.k_ways

    @property
    def slice(self) -> int:
        """K between waits. Decoded fragments need two slices, as one is read while the next is written."""
        if self.promoted or not self.packed:
            return self.promoted or self.way_k
        roomy = self.slabs == 1 and (self.warpgroups <= 2 or self._sizes[1] <= 32)
        return 64 if self.way_k % 128 == 0 and roomy else 32

    @property
    def fetches_ahead(self) -> bool:
        """Whether a slice's codes are loaded before the last slice's wgmmas start. K ways hide that wait anyway."""
        return self.packed and self.tiling.k_ways == 1

    @property
    def unrolls_slices(self) -> bool:
        """Unrolled, promoted slices load their scales ahead, which takes registers."""
        slices = self.way_k // self.slice
        return slices == 1 or (slices <= 4 and self.registers_needed + 24 <= self.registers[1])

    @property
    def _sizes(self) -> tuple[int, int]:
        return (self.tiling.n, self.tiling.m) if self.transposed else (self.tiling.m, self.tiling.n)

    @property
    def teams(self) -> int:
        """With two, each warpgroup takes every other tile whole, and multiplies while the other stores."""
        return 2 if self.tiling.variant == "alternating" else 1

    @property
    def row_groups(self) -> int:
        """Warpgroups side by side along the left operand, in all teams."""
        left, right = self._sizes
        if self.teams > 1:
            return self.teams
        if self.main_loop == "by_warp":  # all of a warp's slabs share what it loads of A
            return max(1, left // 128)
        return 2 if left == 256 and (right > 64 or self.tiling.k_ways > 1) else left // 64

    @property
    def warpgroups(self) -> int:
        return self.row_groups * self.tiling.k_ways

    @property
    def slabs(self) -> int:
        """Runs of 64 left rows that each warpgroup multiplies."""
        return self._sizes[0] // 64 * self.teams // self.row_groups

    @property
    def part(self) -> int:
        """Right rows in one wgmma. Promotion needs a second set of sums, so it takes a wide tile in halves."""
        right = self._sizes[1]
        return right // (2 if self.promoted and right > 192 else 1) // self.products_at_once

    @property
    def products_at_once(self) -> int:
        """With two, a warpgroup adds one while the tensor cores make the other. Scales by column would starve."""
        return 2 if self.promoted and self._sizes[1] == 256 and not (self.packed or self.scales_by_column) else 1

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.warpgroups + 1)

    @property
    def loaders(self) -> int:
        return SCALE_LOADERS if any(operand.scale_columns for operand in self.operands) else 1

    @property
    def releasing_lanes(self) -> int:
        """In each warp. Where all of them read a stage's scales, all signal, unless that means 32 remote signals."""
        return 32 if self.loaders > 1 and self.tiling.cluster == 1 else 1

    @property
    def scales_by_column(self) -> bool:
        """Whether each right row has scales of its own, so that a thread needs many for one product."""
        return bool(self.right.scale_columns) and self.right.rows_per_scale == 1

    @property
    def registers_needed(self) -> int:
        sums = self.slabs * self._sizes[1] // 2 + self.part // 2 * bool(self.promoted) * self.products_at_once
        fragments = self.slabs * self.slice // self.step * 4 * (1 if self.promoted else 3)
        return sums + fragments * (self.fragments != "described") + (32 if self.packed else 22)

    @property
    def registers(self) -> tuple[int, int]:
        """For each loading and each multiplying thread."""
        even = min(65536 // self.threads // 8 * 8, 248)
        margin = 48 if self.recipe.out.bits == 8 else 24  # FP8 outputs are divided, and stored one by one
        if self.registers_needed + margin <= even or self.warpgroups == 1:
            return even, even
        loader = LOADER_REGISTERS[self.warpgroups]
        if self.loaders > 1 and self.registers_needed <= 216 and self.products_at_once == 1:
            loader = max(loader, 56)
        if self.tiling.overlaps:
            loader = CONVERTER_REGISTERS
        return loader, (even * (self.warpgroups + 1) - loader) // self.warpgroups // 8 * 8

    # The epilogue: each warpgroup sends 64 left rows by `chunk` right rows at a time through shared memory.

    @property
    def chunk(self) -> int:
        return math.gcd(self.part, min(64, 1024 // self.recipe.out.bits) // (2 if self._tight else 1))

    @property
    def _buffers_whole_tile(self) -> bool:
        """Large promoted tiles gain more from never waiting for a store than from another stage."""
        large = self.tiling.m * self.tiling.n >= 192 * 128
        return large and self.promoted == self.tiling.k == 128 and not self.packed and self.recipe.out.bits == 16

    @property
    def chunks(self) -> int:
        return self.slabs * self._sizes[1] // self.chunk

    @property
    def buffers(self) -> int:
        """For chunks, in each warpgroup."""
        return self.chunks if self._buffers_whole_tile else min(self.chunks, 2 // self.teams)

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """Rows and columns of the output."""
        return (self.chunk, 64) if self.transposed else (64, self.chunk)

    @property
    def chunk_span(self) -> int:
        """Bytes in a row of one stored box."""
        return min(128, self.recipe.out.bytes_for(self.chunk_shape[1]))

    @property
    def chunk_bytes(self) -> int:
        return round_up(self.recipe.out.bytes_for(64 * self.chunk), 1024)

    # Shared memory: stages, chunks, the sums of other K ways, scales, factors, barriers.

    @property
    def stage_bytes(self) -> int:
        return sum(round_up(operand.nbytes, 1024) for operand in self.operands)

    @property
    def stage_scale_bytes(self) -> int:
        return sum(operand.scale_bytes for operand in self.operands)

    @property
    def _way_bytes(self) -> int:
        return 4 * (self.tiling.k_ways - 1) * self.tiling.m * self.tiling.n

    @property
    def _factor_bytes(self) -> int:
        return 4 * (self.tiling.m + 2 * self.tiling.n) * self.teams

    def _stages_beside(self, chunk_bytes: int) -> int:
        others = self._way_bytes + self._factor_bytes + self.team_barrier_bytes * self.teams
        room = self.shared_limit - self.row_groups * chunk_bytes - others
        return min(MAX_STAGES, room // (self.stage_bytes + self.stage_scale_bytes + 16))

    @property
    def _tight(self) -> bool:
        """Whether half-size chunks make room for a stage that the ring needs."""
        full = self.recipe.out.bytes_for(64 * math.gcd(self.part, min(64, 1024 // self.recipe.out.bits)))
        return self._stages_beside(2 * full) < min(self._stages_beside(full), 5) and not self._buffers_whole_tile

    @cached_property
    def stages(self) -> int:
        return self._stages_beside(self.buffers * self.chunk_bytes)

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = {
            "stages": self.stages * self.stage_bytes,
            "chunks": self.buffers * self.row_groups * self.chunk_bytes,
            "ways": self._way_bytes,
            "scales": self.stages * self.stage_scale_bytes,
            "factors": self._factor_bytes,
            "team_barriers": self.team_barrier_bytes * self.teams,
            "ring": 16 * self.stages,
            "end": 0,
        }
        return {name: sum(list(sizes.values())[:index]) for index, name in enumerate(sizes)}

    def misfit(self) -> str | None:
        t = self.tiling
        left, right = self._sizes
        left_axis, right_axis = "NM" if self.transposed else "MN"
        if left not in (64, 128, 192, 256):
            return f"its {left_axis} must be 64, 128, 192 or 256"
        least = 8 if self.transposed else 16
        if right > 256 or self.part % least:
            return f"its {right_axis} must be a multiple of {least * (right // self.part)}, up to 256"
        if self.way_k % (4 * self.step) or t.k & (t.k - 1):
            return f"its K must be a power of two, at least {4 * self.step * t.k_ways}"
        if self.teams > 1 and (self.promoted or self.packed or t.streams):
            return "only sums that stay in the tensor cores let one warpgroup keep them busy"
        if self.main_loop == "by_warp" and not (self.packed and decodes_by_warp(self.recipe) and self.slabs <= 2):
            return "mma.sync serves plain bf16 by e2m1, with at most 128 rows of weights in a warpgroup"
        if t.overlaps and (self.promoted or self.packed or self.warpgroups != 2):
            return "only sums that stay in the tensor cores leave the time and the registers to convert operands"
        if self.warpgroups > 4:
            return "it needs more than four warpgroups"
        if any(operand.rows % (8 * operand.sharers) for operand in self.operands):
            return "each block of the cluster must fetch a multiple of 8 rows"
        if self.part // 2 + 32 > 65536 // self.threads // 8 * 8:
            return "one wgmma's sums must fit in the registers that a thread starts with"
        if self.registers_needed > self.registers[1]:
            return f"it needs {self.registers_needed} registers a thread, and there are {self.registers[1]}"
        if self.stages < max(2, self.loaders):
            return f"{max(2, self.loaders)} stages of it do not fit in {self.shared_limit} bytes of shared memory"
        return None
