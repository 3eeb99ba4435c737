"""Split-K: the matmul writes one matrix of partials for each range of K, and a pass reduces and finishes them."""

from __future__ import annotations

from dataclasses import replace

from mxgen.formats import FP32, ceil_div, round_up
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.problem import Output, Problem
from mxgen.plan.program import Program

THREADS = 128


def to_partials(program: Program, problem: Problem, splits: int) -> Problem:
    stride = round_up(problem.n, 4)
    partials = program.scratch(4 * splits * problem.m * stride)
    return replace(problem, out=Output(FP32, partials, stride, problem.m * stride, partial=True))


def add_reduction(program: Program, problem: Problem, partials: Output, splits: int) -> None:
    """Finishes `problem` from its partials, which are added in a fixed order."""
    epilogue = Epilogue(problem.out.number, applies_factors=False)
    args = epilogue.args(problem)
    args |= {"partials": partials.data.to("const float4"), "split_k": splits, "m": problem.m, "n": problem.n}
    program.launch(
        f"reduce_split_k_to_{epilogue.label}",
        "gemm/passes/reduce_split_k.cu.j2",
        epilogue,
        args,
        grid=ceil_div(partials.batch_stride // 4, THREADS),
        threads=THREADS,
    )
