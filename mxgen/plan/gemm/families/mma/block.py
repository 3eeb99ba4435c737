"""The inside of one block of an mma.sync matmul: its warps and its shared memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import Tiling
from mxgen.plan.gemm.families.mma.route import Feed, Route
from mxgen.plan.gemm.signature import Recipe, Side
from mxgen.targets import Target

FRAGMENT = 16  # rows
MAX_SUMS = 128  # registers that a thread may give to sums
MAX_STAGES = 4
BANKS_BYTES = 128
CHEAP_WORK = 2.0  # the `fragment_work` of one hardware conversion
RESERVED_BYTES = 1024  # that the driver keeps for each block


def _power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Panel:
    """One operand's part of a pipeline stage: rows of packed elements, then a few words of scales for each row."""

    side: Side
    feed: Feed
    rows: int
    k: int
    slice: int
    warps: int  # that share out the rows
    offset: int

    @property
    def row_bytes(self) -> int:
        return self.feed.format.element.bytes_for(self.k)

    @property
    def copy_lanes(self) -> int:
        """Threads set to each row, to copy 16 bytes each."""
        return _power_of_two_above(self.row_bytes // 16)

    @property
    def permutes(self) -> bool:
        """Whether bank conflicts are avoided by permuting each row. Other rows are padded."""
        return self.row_bytes == 16 * self.copy_lanes

    @property
    def pitch(self) -> int:
        return self.row_bytes if self.permutes else self.row_bytes | 16

    @property
    def slice_bytes(self) -> int:
        return self.feed.format.element.bytes_for(self.slice)

    @property
    def scales_per_word(self) -> int:
        scale = self.feed.format.scale
        return 32 // scale.bits if scale else 0

    @property
    def scale_words(self) -> int:
        if self.feed.scaling == "epilogue":
            return 0
        return ceil_div(self.k, self.feed.format.group_k * self.scales_per_word)

    @property
    def shares_scales(self) -> bool:
        """Whether all rows of any tile have the same scales."""
        group_rows = self.feed.format.group_rows
        return group_rows % self.rows == 0 and self.side.cut != "rows"

    @property
    def scale_offset(self) -> int:
        return self.offset + self.rows * self.pitch

    @property
    def end(self) -> int:
        return ceil_div(self.scale_offset + 4 * self.rows * self.scale_words, BANKS_BYTES) * BANKS_BYTES

    @property
    def warp_rows(self) -> int:
        return self.rows // self.warps


@dataclass(frozen=True)
class Block:
    """What gemm/mma/kernel.cu.j2 is rendered from. W takes the instruction's 16-row side."""

    recipe: Recipe
    route: Route
    tiling: Tiling
    a: Panel
    w: Panel
    shared_limit: int
    marked: str = ""  # the operands whose marks pick the outputs to compute; none means all outputs

    @property
    def panels(self) -> tuple[Panel, Panel]:
        return self.a, self.w

    @property
    def threads(self) -> int:
        return 32 * self.a.warps * self.w.warps

    @property
    def sum_registers(self) -> int:
        return self.tiling.m * self.tiling.n // self.threads * (2 if self.route.span else 1)

    @property
    def store_lanes(self) -> int:
        """Threads set to each row of the output, to write four values each."""
        return _power_of_two_above(self.tiling.n // 4)

    @property
    def stage_bytes(self) -> int:
        return self.w.end

    @property
    def staging_bytes(self) -> int:
        """The finished sums pass through the pipeline's memory, in rows padded by four values."""
        return 4 * self.tiling.m * (self.tiling.n + 4)

    @property
    def lean(self) -> bool:
        """Whether few registers go to anything but sums. Walking over groups and decoding both operands take many."""
        return self.recipe.grouping == "batch" and fragment_work(self.route, self.route.a) <= CHEAP_WORK

    @property
    def blocks_per_sm(self) -> int:
        """Two blocks of eight warps leave a thread 128 registers."""
        spare = self.threads <= 128 or self.sum_registers <= (32 if self.lean else 16)
        fits = max(3 * self.stage_bytes, self.staging_bytes) <= self._share(2)
        return 2 if spare and fits and not self.marked else 1

    @property
    def turns(self) -> int:
        """Copies issued all at once hold up the multiplies behind them. A second block on the SM hides that."""
        alone = self.route.direct and not self.route.span and self.blocks_per_sm == 1
        return min(self.tiling.k // self.route.slice, 4) if alone else 1

    @property
    def stages(self) -> int:
        most = 2 if self.marked else MAX_STAGES
        return max(2, min(most, self._share(self.blocks_per_sm) // self.stage_bytes))

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * self.stage_bytes, self.staging_bytes)

    def _share(self, blocks: int) -> int:
        return (self.shared_limit + RESERVED_BYTES) // blocks - RESERVED_BYTES

    @property
    def misfit(self) -> str | None:
        if self.sum_registers > MAX_SUMS:
            return f"its sums take {self.sum_registers} registers a thread, and the limit is {MAX_SUMS}"
        if self.shared_bytes > self.shared_limit:
            return f"it takes {self.shared_bytes} bytes of shared memory, and the limit is {self.shared_limit}"
        if max(self.store_lanes, self.a.copy_lanes, self.w.copy_lanes) > self.threads:
            return f"its rows are too long for the {self.threads} threads that it divides among"
        return None


def least_k(route: Route) -> int:
    """The shallowest tile: whole slices and spans, and rows of whole 16-byte copies."""
    copies = [128 // (feed.format.element.bits & -feed.format.element.bits) for feed in route.feeds]
    return max(route.slice, route.span, *copies)


def shape_misfit(route: Route, tiling: Tiling) -> str | None:
    if min(tiling.m, tiling.n) < FRAGMENT or tiling.m % FRAGMENT or tiling.n % FRAGMENT:
        return f"M and N must be multiples of {FRAGMENT}"
    if tiling.k < least_k(route) or tiling.k & (tiling.k - 1):
        return f"K must be a power of two, at least {least_k(route)}"
    if tiling.cluster > 1 or tiling.k_ways > 1:
        return "mma.sync kernels have no clusters and do not divide K among warps"
    return None


def fragment_work(route: Route, feed: Feed) -> float:
    """Roughly the instructions that bring one register of a fragment from shared memory."""
    element = feed.format.element
    if element.bits == route.bits:
        return 1.0
    converts = 2.0 if element.bits == 8 and feed.number.mantissa_bits > 7 else 6.0
    return converts + 2.5 * (feed.scaling == "values")


def plan_block(recipe: Recipe, route: Route, tiling: Tiling, target: Target, marked: str = "") -> Block:
    """As many warps as the tile divides among, up to eight, arranged to load the fewest fragments."""

    def merit(warps: tuple[int, int]) -> tuple[int, float]:
        work = tiling.m / warps[0] * fragment_work(route, route.a) + tiling.n / warps[1] * fragment_work(route, route.w)
        return warps[0] * warps[1], -work

    def arranged(most: int) -> Block:
        grids = [(down, across) for down in (1, 2, 4, 8) for across in (1, 2, 4, 8) if down * across <= most]
        down, across = max(
            (g for g in grids if tiling.m % (FRAGMENT * g[0]) == 0 and tiling.n % (FRAGMENT * g[1]) == 0), key=merit
        )
        a = Panel(recipe.a, route.a, tiling.m, tiling.k, route.slice, down, 0)
        w = Panel(recipe.w, route.w, tiling.n, tiling.k, route.slice, across, a.end)
        return Block(recipe, route, replace(tiling, splits=1, variant=""), a, w, target.shared_bytes, marked)

    # Two blocks of four full warps are better still: one multiplies while the other waits at its barrier.
    half = arranged(4)
    paired = route.direct and not route.span and half.sum_registers == MAX_SUMS and half.blocks_per_sm == 2
    return half if paired else arranged(8)
