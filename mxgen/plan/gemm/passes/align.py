"""The passes that copy an operand whose rows do not start on 16 bytes, or must lie in another order of K."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import ceil_div, round_up
from mxgen.plan.k_order import KOrder
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Argument, Long, Program

THREADS = 128
LINE_BYTES = 128
PIECE_BYTES = 4  # on which rows must start, for a kernel to read them where they lie

ALIGNMENT_CASES = (0, 2, PIECE_BYTES)
"""Offsets that lead to different kernels: for aligned rows, for those that must be copied, and for pieces."""


@dataclass(frozen=True)
class Align:
    """What gemm/passes/align is rendered from."""

    words: int = 4  # of 16 bytes, that a thread writes


@dataclass(frozen=True)
class Reorder:
    """What gemm/passes/reorder is rendered from."""

    order: KOrder
    element_bytes: int

    @property
    def piece_bytes(self) -> int:
        """That stay together."""
        return self.element_bytes * self.order.piece


def needs_aligning(operand: PlacedOperand) -> bool:
    return operand.k > 0 and not operand.aligned


def align(program: Program, operand: PlacedOperand, order: KOrder | None = None) -> PlacedOperand:
    """`operand`, or a copy of it that is aligned and lies in `order`."""
    if operand.k and operand.k_order != order:
        return copy_rows(program, operand, replace(operand, k_order=order).row_bytes, order)
    if not needs_aligning(operand):
        return operand
    # A row that starts on a line of L2 is read faster. Quantised operands leave room in the workspace for that.
    on_lines = operand.format.element.bits <= 8 and operand.row_bytes >= 16 * LINE_BYTES
    return copy_rows(program, operand, round_up(operand.row_bytes, LINE_BYTES if on_lines else 16))


def copy_rows(program: Program, operand: PlacedOperand, stride: int, order: KOrder | None = None) -> PlacedOperand:
    """A copy whose rows are filled up with zeros to `stride` bytes, a multiple of 16."""
    nbytes = operand.batch * operand.rows * stride
    copy = View(program.scratch(nbytes), operand.rows * stride, stride)
    args: dict[str, Argument] = {
        "from": operand.data.pointer,
        "to": copy.pointer.to("uint4"),
        "words": Long(nbytes // 16),
        "row_stride": Long(operand.data.row_stride),
        "batch_stride": Long(operand.data.batch_stride),
        "rows": operand.rows,
        "row_bytes": operand.row_bytes,
        "words_per_row": stride // 16,
    }
    if order:
        plan = Reorder(order, operand.format.element.bytes_for(1))
        args["in_pieces"] = int(operand.rows_start_on(plan.piece_bytes) and operand.row_bytes % plan.piece_bytes == 0)
        blocks = ceil_div(nbytes // 16, THREADS)
        program.launch(
            f"reorder_rows_{order.name}", "gemm/passes/reorder.cu.j2", plan, args, grid=blocks, threads=THREADS
        )
    else:
        blocks = ceil_div(nbytes // 16, THREADS * Align.words)
        program.launch("align_rows", "gemm/passes/align.cu.j2", Align(), args, grid=blocks, threads=THREADS)
    return replace(operand, data=copy, k_order=order or operand.k_order)
