"""One operand's part of a stage in an mma.sync matmul, and how lanes read it."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import ceil_div, round_up
from mxgen.plan.gemm.families.mma.route import Route
from mxgen.plan.gemm.signature import KernelOperand

BANKS_BYTES = 128


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Panel:
    """Rows of packed elements, then a few words of scales for each row."""

    operand: KernelOperand
    route: Route
    rows: int
    k: int
    warps: int  # that share out the rows
    in_halves: bool = False  # its rows come in turn from the two halves of the operand, as gate and up

    @property
    def bits(self) -> int:
        return self.operand.format.element.bits

    @property
    def warp_rows(self) -> int:
        return self.rows // self.warps

    # The elements.

    @property
    def row_bytes(self) -> int:
        return self.k * self.bits // 8

    @property
    def copy_lanes(self) -> int:
        """Threads set to each row, to copy 16 bytes each."""
        return power_of_two_above(self.row_bytes // 16)

    @property
    def swizzles(self) -> bool:
        """Whether bank conflicts are avoided by permuting each row. Other rows are padded."""
        return self.row_bytes == 16 * self.copy_lanes

    @property
    def swizzle_unit(self) -> int:
        """The bytes that stay together."""
        return 16 if self.route.direct else max(self.fragment_bytes, 16)

    @property
    def rows_per_line(self) -> int:
        """That lie side by side across the banks, and so may have the same order."""
        return max(1, BANKS_BYTES // self.row_bytes)

    @property
    def swizzle_orders(self) -> int:
        return min(self.row_bytes, BANKS_BYTES) // self.swizzle_unit

    @property
    def pitch(self) -> int:
        return self.row_bytes if self.swizzles else self.row_bytes | 16

    @property
    def fragment_bytes(self) -> int:
        """Of a row, that four lanes read at a time."""
        return self.route.fragment_k * self.bits // 8

    @property
    def lane_bytes(self) -> int:
        return self.fragment_bytes // 4

    @property
    def register_bits(self) -> int:
        """Of the stored codes that become one register of a fragment."""
        return 32 // self.route.bits * self.bits

    # The scales.

    @property
    def scales_per_word(self) -> int:
        return max(1, 32 // self.operand.code_bits) if self.operand.format.scale else 0

    @property
    def scale_words(self) -> int:
        if self.operand.decode.scaling == "epilogue":
            return 0
        return ceil_div(self.k, self.operand.format.group_k * self.scales_per_word) * ceil_div(
            self.operand.code_bits, 32
        )

    @property
    def shares_scales(self) -> bool:
        """Whether all rows of any tile have the same scales."""
        return self.operand.format.group_rows % self.rows == 0 and self.operand.cut != "rows" and not self.in_halves

    @property
    def lanes_share_scale(self) -> bool:
        """Whether the four lanes that read a row's fragment are in one group."""
        return self.operand.format.group_k >= self.route.fragment_k

    @property
    def nbytes(self) -> int:
        return round_up(self.rows * (self.pitch + 4 * self.scale_words), BANKS_BYTES)
