"""What one stage of the pipeline holds of each operand: TMA's boxes, and any scales that change along K."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from mxgen.formats import E8M0, FP32, ceil_div, round_up
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.signature import KernelOperand, Signature
from mxgen.plan.gemm.tensor_maps import swizzle_for
from mxgen.plan.gemm.window import Window

SCALE_TILE_ROWS = 128  # of swizzled scales


@dataclass(frozen=True)
class StagedScales:
    """A producer warp loads and decodes them once, for all consumers."""

    operand: KernelOperand
    rows: int
    columns: int
    rows_per_scale: int  # of the operand
    advances: bool  # each K tile starts a new column
    gate: str  # where gate and up lie among the operand's rows, if it has them
    in_bulk: bool = False  # whole tiles of swizzled scales are copied as they lie, and no warp touches them
    cramped: bool = False  # the warp also walks through groups, and the consumers leave it few registers

    @property
    def raw(self) -> bool:
        """Whether they stay codes. Consumers make tables of them, or factors, which is cheap for powers of two."""
        decode = self.operand.decode
        return decode.scaling == "table" or (
            decode.k_order is not None and decode.scaling == "values" and decode.format.scale == E8M0
        )

    @property
    def as_loaded(self) -> bool:
        """Whether they keep their own 16 or 32 bits, and any zero point, as those of integers and tables do."""
        return self.operand.decode.rounds or self.operand.decode.scales_sums

    @property
    def with_tops(self) -> bool:
        return self.in_bulk and self.operand.decode.scaling == "table"

    @property
    def masks_end(self) -> bool:
        """Whether those past the end of K must be cleared. Only a table gives zeros under any scale."""
        return self.in_bulk and self.operand.decode.scaling == "values"

    @property
    def row_tiles(self) -> int:
        """Of swizzled scales, in which the rows lie."""
        return 2 if self.gate == "halves" else ceil_div(self.rows, SCALE_TILE_ROWS)

    @property
    def folded(self) -> bool:
        """Whether they go into the decoded values. Others become fp32, and follow the product."""
        return self.operand.decode.scaling == "values" and not self.raw

    @property
    def bits(self) -> int:
        """Of one in a stage."""
        return 8 if self.raw else self.operand.code_bits if self.as_loaded else 16 if self.folded else 32

    @property
    def per_load(self) -> int:
        """Columns that one load fetches."""
        bits = self.operand.code_bits
        return math.gcd(self.columns, 4 if bits == 8 else 2 if bits == 16 and (self.folded or self.as_loaded) else 1)

    @property
    def load_bits(self) -> int:
        assert self.operand.format.scale is not None
        return self.operand.format.scale.bits * self.per_load

    def slices_start_loads(self, slice_k: int) -> bool:
        """Whether each K slice's scales start with a load of their own."""
        return slice_k % (self.operand.format.group_k * self.per_load) == 0

    @property
    def row_loads(self) -> int:
        return self.columns // self.per_load

    @property
    def lane_loads(self) -> int:
        return ceil_div(self.rows * self.row_loads, 32)

    @property
    def prefetched(self) -> bool:
        """Whether the warp has the registers to hold them while it waits for the stage."""
        if self.as_loaded:
            two_parts = self.operand.format.zero_point or (self.per_load > 1 and self.cramped)
            return self.bits < 64 and self.lane_loads <= (8 if two_parts else 16)
        return self.folded or self.raw or self.lane_loads <= 8

    @property
    def copies_in_flight(self) -> int:
        """Of a lane, if they are not prefetched."""
        return 8 if self.as_loaded and not self.cramped else 4

    @property
    def strided(self) -> bool:
        """Whether a lane's loads lie a constant distance apart, within a stage and from one stage to the next."""
        if isinstance(self.operand.decode, Window):  # rows past the end would get zeros, which lie outside it
            return False
        halves_are_loads = not self.gate or self.rows * self.row_loads % 64 == 0
        by_rows = self.lane_loads == 1 or (self.operand.format.group_rows == 1 and halves_are_loads)
        one_plain_plane = not (self.operand.swizzled or self.operand.format.zero_point)
        return one_plain_plane and 32 % self.row_loads == 0 and by_rows and self.advances

    @property
    def nbytes(self) -> int:
        if self.in_bulk:
            return self.row_tiles * SCALE_TILE_ROWS * (self.columns + self.with_tops)
        return round_up(self.rows * self.columns * self.bits // 8, 16)


@dataclass(frozen=True)
class StagedOperand:
    """Boxes of `rows` by `span` bytes, side by side along K."""

    operand: KernelOperand
    side: Literal["left", "right"]
    rows: int
    tile_k: int
    sharers: int  # blocks of the cluster that need the same rows, and each multicast a share of them
    scales: StagedScales | None
    gated: bool  # its first half of rows are gate, and the second up. Each comes in boxes of its own
    fitted: bool = False  # each tile loads and multiplies only as many rows as its group has for it
    in_pieces: bool = False  # its rows start on only 4 or 8 bytes, so cp.async fills the boxes

    @property
    def bits(self) -> int:
        return self.operand.format.element.bits

    @property
    def row_bytes(self) -> int:
        return self.operand.format.element.bytes_for(self.tile_k)

    @property
    def span(self) -> int:
        return math.gcd(self.row_bytes, 48 if self.bits == 6 else 128)

    @property
    def swizzle(self) -> int:
        return swizzle_for(self.span)

    @property
    def row_step(self) -> int:
        """A fitted tile's rows are a multiple of this, or all that it has room for."""
        return 16 if self.rows > 16 else 8

    @property
    def box_rows(self) -> int:
        if self.fitted:
            taller = (rows for rows in (32, 48) if self.rows % rows == 0 and rows <= self.rows // 3)
            return max(taller, default=min(self.rows, 16))
        return self.rows // max(self.sharers, 2 if self.gated else 1)

    @property
    def last_box_rows(self) -> int:
        """Of a fitted tile, if whole boxes leave any."""
        return self.rows % self.box_rows if self.fitted else 0

    @property
    def may_stream(self) -> bool:
        """Whether these are weights of which each load can take whole lines of L2, which may then leave it first."""
        return self.operand.name == "w" and bool(self.operand.decode.k_order) and self.span == 128 and self.sharers == 1

    @property
    def has_edge(self) -> bool:
        """Whether the matrix's last rows come in a shorter box. Tiles of groups start anywhere, so theirs cannot."""
        return self.operand.cut != "rows" and not self.gated

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


@dataclass(frozen=True)
class Stage:
    """wgmma multiplies 64 rows of a left operand, from shared memory or registers, by 8 to 256 rows of a right one."""

    left: StagedOperand
    right: StagedOperand

    @classmethod
    def of(cls, signature: Signature, config: WgmmaConfig, scale_tiles: bool, in_pieces: bool) -> Stage:
        """A is on the left, unless it has few rows or W decodes in registers. `scale_tiles` allows `in_bulk`."""
        swap_ab = config.swap_ab or signature.w.decode.site == "registers"
        a = _staged(signature.a, not swap_ab, config.m, config.k, config.cluster_n, "")
        w = _staged(signature.w, swap_ab, config.n, config.k, config.cluster_m, signature.epilogue.gate)
        w = replace(w, in_pieces=in_pieces)
        a = replace(
            a, fitted=swap_ab and signature.grouping == "m" and config.cluster == 1 and config.m in range(8, 193, 8)
        )
        if scale_tiles and w.scales and w.scales.raw and (config.n != 192 or w.scales.gate != "halves"):
            w = replace(w, scales=replace(w.scales, in_bulk=True))
        if w.scales and a.fitted and config.m > 64 and config.n == 256:
            w = replace(w, scales=replace(w.scales, cramped=True))
        return cls(w, a) if swap_ab else cls(a, w)

    @property
    def operands(self) -> tuple[StagedOperand, StagedOperand]:
        return self.left, self.right

    @property
    def swap_ab(self) -> bool:
        return self.left.operand.name == "w"

    @property
    def w(self) -> StagedOperand:
        return self.left if self.swap_ab else self.right

    @property
    def scales(self) -> list[StagedScales]:
        return [each.scales for each in self.operands if each.scales]

    @property
    def gathered_scales(self) -> list[StagedScales]:
        return [each for each in self.scales if not each.in_bulk]

    @property
    def raw_scales(self) -> bool:
        return any(each.raw for each in self.scales)

    @property
    def merges_scales(self) -> bool:
        """Whether producers multiply the two operands' fp32 scales: a stage has one column, and one for the right."""
        left, right = self.left.scales, self.right.scales
        if not (left and right and right.rows == 1 and self.scales_by_row) or left.as_loaded:
            return False
        formats = (each.operand.format for each in self.operands)
        return all(format.scale == FP32 and format.group_k == self.left.tile_k for format in formats)

    # The scales that consumers apply to a product.

    @property
    def scales_by_row(self) -> bool:
        return self.left.operand.decode.scaling == "accumulator"

    @property
    def scales_by_column(self) -> bool:
        """Whether each right row has scales of its own, so that a thread needs many for one product."""
        return bool(self.right.scales and self.right.scales.rows_per_scale == 1)

    @property
    def scales_by_block(self) -> bool:
        return bool(self.right.scales) and not self.scales_by_column and not self.merges_scales

    @property
    def scales_products(self) -> bool:
        return self.scales_by_row or self.scales_by_column or self.scales_by_block

    @property
    def box_bytes(self) -> int:
        return sum(round_up(each.nbytes, 1024) for each in self.operands)

    @property
    def scale_bytes(self) -> int:
        return sum(each.nbytes for each in self.scales)


def _staged(operand: KernelOperand, is_left: bool, rows: int, k: int, sharers: int, gate: str) -> StagedOperand:
    format, scales = operand.format, None
    if format.scaled_along_k:
        # Tiles start at multiples of their size, unless offsets cut them.
        neighbours = format.group_rows // 2 if gate == "interleaved" else format.group_rows
        alike = math.gcd(neighbours or 1, rows // 2 if gate else rows)
        alike = alike if not is_left and alike >= 8 and not operand.cut else 1
        scales = StagedScales(operand, rows // alike, max(1, k // format.group_k), alike, format.group_k <= k, gate)
    return StagedOperand(operand, "left" if is_left else "right", rows, k, sharers, scales, bool(gate))
