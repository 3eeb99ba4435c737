"""The small kernels around a matmul: one aligns an operand's rows, and one adds up split sums."""

from __future__ import annotations

from dataclasses import replace

from mxgen.formats import FP32, ceil_div, round_up
from mxgen.plan.gemm.problem import Bias, Output, Problem
from mxgen.plan.gemm.signature import output_args
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import NULL, Argument, Long, Program

THREADS = 128


def tma_can_read(matrix: PlacedOperand) -> bool:
    return matrix.k == 0 or matrix.aligned


def align(program: Program, matrix: PlacedOperand) -> PlacedOperand:
    """`matrix`, or a copy of it if its rows do not start on 16 bytes."""
    return matrix if tma_can_read(matrix) else copy_rows(program, matrix, round_up(matrix.row_bytes, 16))


def align_operands(program: Program, problem: Problem) -> Problem:
    return replace(problem, a=align(program, problem.a), w=align(program, problem.w))


def copy_rows(program: Program, matrix: PlacedOperand, stride: int) -> PlacedOperand:
    """A copy whose rows are filled up with zeros to `stride` bytes, a multiple of 16."""
    data = program.scratch(matrix.batch * matrix.rows * stride)
    copy = replace(matrix, data=View(data, matrix.rows * stride, stride))
    words = matrix.batch * copy.data.batch_stride // 16
    args: dict[str, Argument] = {
        "from": matrix.data.pointer,
        "to": copy.data.pointer.to("uint4"),
        "words": Long(words),
        "row_stride": Long(matrix.data.row_stride),
        "batch_stride": Long(matrix.data.batch_stride),
        "rows": matrix.rows,
        "row_bytes": matrix.row_bytes,
        "words_per_row": stride // 16,
    }
    program.launch("align_rows", "gemm/passes/align.cu.j2", None, args, grid=ceil_div(words, THREADS), threads=THREADS)
    return copy


def partial_sums(program: Program, problem: Problem, splits: int) -> Problem:
    """The same product, with no bias, into one fp32 matrix for each split of K."""
    stride = round_up(problem.n, 4)
    sums = Output(FP32, program.scratch(4 * splits * problem.m * stride), stride, problem.m * stride)
    return replace(problem, out=sums, bias=Bias(), out_divisor=NULL)


def add_up(program: Program, problem: Problem, sums: Output, splits: int) -> None:
    """Finishes `problem` from its partial sums, in a fixed order."""
    args = output_args(problem)
    args |= {"sums": sums.data.to("const float4"), "splits": splits, "m": problem.m, "n": problem.n}
    out, blocks = problem.out.number, ceil_div(sums.batch_stride // 4, THREADS)
    program.launch(
        f"add_splits_to_{out.name}", "gemm/passes/reduce_split_k.cu.j2", out, args, grid=blocks, threads=THREADS
    )
