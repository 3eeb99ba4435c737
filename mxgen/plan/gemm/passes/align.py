"""The pass that copies an operand whose rows do not start on 16 bytes."""

from __future__ import annotations

from dataclasses import replace

from mxgen.formats import ceil_div, round_up
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Argument, Long, Program

THREADS = 128


def needs_aligning(operand: PlacedOperand) -> bool:
    return operand.k > 0 and not operand.aligned


def align(program: Program, operand: PlacedOperand) -> PlacedOperand:
    """`operand`, or an aligned copy of it."""
    return copy_rows(program, operand, round_up(operand.row_bytes, 16)) if needs_aligning(operand) else operand


def align_operands(program: Program, problem: Problem) -> Problem:
    return replace(problem, a=align(program, problem.a), w=align(program, problem.w))


def copy_rows(program: Program, operand: PlacedOperand, stride: int) -> PlacedOperand:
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
    blocks = ceil_div(nbytes // 16, THREADS)
    program.launch("align_rows", "gemm/passes/align.cu.j2", None, args, grid=blocks, threads=THREADS)
    return replace(operand, data=copy)
