"""The passes after a matmul. They do what its kernel does not: split-K's reduction, and any steps of the epilogue."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from mxgen.formats import FP32, ceil_div, round_up
from mxgen.plan.cast.problem import Cast, Source
from mxgen.plan.cast.quantize import add_portable_quantize
from mxgen.plan.gemm.epilogue import Epilogue, OutputCast
from mxgen.plan.gemm.problem import Bias, Grouping, Output, Problem
from mxgen.plan.gemm.signature import group_args, grouping_label
from mxgen.plan.program import NULL, Long, Pointer, Program

THREADS = 128

Fused = Literal["all", "expression", "bias", "factors"]
"""How much of the epilogue the matmul kernel does. With split-K, it only applies the factors."""


@dataclass(frozen=True)
class FinishKernel:
    """What gemm/passes/finish is rendered from."""

    epilogue: Epilogue
    cut: Grouping  # offsets along M or N may leave outputs uncovered; "batch" if there are none
    zeroes_uncovered: bool  # since a cast will read them

    @property
    def name(self) -> str:
        return f"finish_{self.epilogue.label}{grouping_label(self.cut)}" + "_zeroing" * self.zeroes_uncovered


def ways_to_fuse(problem: Problem, split_k: int) -> Iterator[Fused]:
    """Those that could serve, with the fewest passes first. A family must take the last."""
    if split_k > 1:
        yield "factors"
        return
    result = problem.quantized
    if result is None or OutputCast.can_write(result):
        yield "all"
    if result is not None:
        # What no group covers is left unwritten, so it must not reach the scale of anything else.
        rows_are_apart = result.matrix.format.group_rows == 1 and not result.derive
        if problem.grouping in ("batch", "k") or (problem.grouping == "m" and rows_are_apart):
            yield "expression"
    if result is not None or problem.expression is not None:
        yield "bias"


def _fp32_output(problem: Problem, columns: int, data: Pointer) -> Output:
    stride = round_up(columns, 4)
    return Output(FP32, data, stride, problem.m * stride)


def _fp32_bytes(problem: Problem, columns: int) -> int:
    return 4 * problem.out_matrices * problem.m * round_up(columns, 4)


def matmul_part(program: Program, problem: Problem, fused: Fused, split_k: int) -> Problem:
    """What the matmul kernel computes. Unless it does all, it writes fp32 to the workspace."""
    if fused == "all":
        return problem
    columns = problem.out_columns if fused == "expression" else problem.n
    out = _fp32_output(problem, columns, program.scratch(split_k * _fp32_bytes(problem, columns)))
    part = replace(problem, out=replace(out, partial=fused == "factors"), out_divisor=NULL, quantized=None)
    return (
        part if fused == "expression" else replace(part, expression=None, interleaved=False, inputs=(), in_place=False)
    )


def _needs_cast_pass(problem: Problem, fused: Fused) -> bool:
    return problem.quantized is not None and (fused == "expression" or not OutputCast.can_write(problem.quantized))


def later_passes(problem: Problem, fused: Fused, split_k: int) -> tuple[int, int]:
    """For the cost model: how many launches follow the matmul, and the bytes that pass between them all."""
    launches, nbytes = 0, 0
    if fused in ("bias", "factors"):
        launches, nbytes = 1, 8 * split_k * problem.out_matrices * problem.m * problem.n
    if _needs_cast_pass(problem, fused):
        launches, nbytes = launches + 1, nbytes + 2 * _fp32_bytes(problem, problem.out_columns)
    return launches, nbytes


def add_later_passes(program: Program, problem: Problem, fused: Fused, split_k: int, values: Output) -> None:
    """Finishes `problem` from the `values` that its `matmul_part` wrote."""
    casts_later = _needs_cast_pass(problem, fused)
    if fused in ("bias", "factors"):
        rest = problem if fused == "factors" else replace(problem, bias=Bias())
        if casts_later:
            # A thread may overwrite what it has read, and with interleaving that lies elsewhere.
            columns = problem.out_columns
            out = replace(values, partial=False)
            if problem.interleaved:
                out = _fp32_output(problem, columns, program.scratch(_fp32_bytes(problem, columns)))
            rest = replace(rest, out=out, quantized=None)
        _add_finish(program, rest, values, split_k, zeroes_uncovered=problem.quantized is not None)
        values = rest.out
    if casts_later and problem.quantized is not None:
        q, stride = problem.quantized.matrix, values.row_stride
        source = Source(FP32, values.data, q.rows, q.k, stride, 1, (1, q.batch), (0, q.rows * stride * (q.batch > 1)))
        add_portable_quantize(program, Cast(source, problem.quantized))


def _add_finish(program: Program, problem: Problem, values: Output, split_k: int, *, zeroes_uncovered: bool) -> None:
    epilogue, cut = Epilogue.of(problem, applies_factors=False), problem.grouping
    cut = cut if cut in ("m", "n") else "batch"
    kernel = FinishKernel(epilogue, cut, zeroes_uncovered and cut != "batch")
    row_runs = ceil_div(round_up(problem.n, epilogue.adjacent_columns), epilogue.run * epilogue.columns_per_output)
    args = epilogue.args(problem) | group_args(replace(problem, grouping=cut))
    args |= {"values": values.data.to("const float"), "split_k": split_k, "row_runs": row_runs}
    args["runs"] = Long(runs := problem.out_matrices * problem.m * row_runs)
    program.launch(kernel.name, "gemm/passes/finish.cu.j2", kernel, args, grid=ceil_div(runs, THREADS), threads=THREADS)
