"""Tensor maps for matmul operands and outputs. All have three axes: along a row, rows, and matrices."""

from __future__ import annotations

from mxgen.formats import round_up
from mxgen.plan.gemm.problem import Output, Problem
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import NULL, TensorMap


def swizzle_for(row_bytes: int) -> int:
    """The swizzle that spreads box rows of this width over the shared-memory banks, or 0 if there is none."""
    return row_bytes if row_bytes in (32, 64, 128) else 0


def operand_map(operand: PlacedOperand, box_bytes: int, box_rows: int) -> TensorMap:
    """An aligned operand. Coordinates along a row count elements of 16 bits, or else bytes. No rows, no map."""
    unit = 2 if operand.format.element.bits == 16 else 1
    row_stride = operand.data.row_stride if operand.rows > 1 else round_up(operand.row_bytes, 16)
    batch_stride = operand.data.batch_stride if operand.batch > 1 else row_stride
    return TensorMap(
        operand.data.pointer if operand.k and box_rows else NULL,
        f"u{8 * unit}",
        (operand.row_bytes // unit, operand.rows, operand.batch),
        (row_stride, batch_stride),
        (box_bytes // unit, box_rows, 1),
        swizzle_for(box_bytes),
    )


def output_map(problem: Problem, out: Output, splits: int, box_columns: int, box_rows: int) -> TensorMap:
    """A tensor of the output's shape, in elements. The base is null unless its rows start and end on 16 bytes."""
    size, matrices, columns = out.number.bits // 8, problem.out_matrices * splits, problem.out_columns
    row_stride = size * (out.row_stride if problem.m > 1 else columns)
    batch_stride = size * out.batch_stride if matrices > 1 else row_stride
    return TensorMap(
        out.data if out.data.aligned(16, row_stride, batch_stride, size * columns) else NULL,
        f"u{8 * size}",
        (columns, problem.m, matrices),
        (row_stride, batch_stride),
        (box_columns, box_rows, 1),
        swizzle_for(box_columns * size),
    )
