"""Matmul calls on tensors that do not exist, for listing, trying and timing kernels."""

from __future__ import annotations

from dataclasses import replace

from mxgen.formats import BF16, Format, Number
from mxgen.plan.gemm.problem import Grouping, Output, Problem
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import NULL, Buffer, Pointer


def example_problem(
    a: Format,
    w: Format,
    m: int,
    n: int,
    k: int,
    *,
    a_layout: str = "plain",
    w_layout: str = "plain",
    out: Number = BF16,
    precision: str = "exact",
    grouping: Grouping = "batch",
    groups: int = 1,
    batch_invariant: bool = False,
    tile: tuple[int, int, int] | None = None,
) -> Problem:
    """A call on contiguous, aligned tensors, with no bias."""
    outputs = groups if grouping in ("batch", "k") else 1
    return Problem(
        a=PlacedOperand.dense("a", a, m, k, batch=groups if grouping in ("batch", "n") else 1, scale_layout=a_layout),
        w=PlacedOperand.dense("w", w, n, k, batch=groups if grouping in ("batch", "m") else 1, scale_layout=w_layout),
        out=Output(out, Pointer(Buffer("out", out.bytes_for(outputs * m * n))), n, m * n),
        grouping=grouping,
        groups=groups,
        offsets=NULL if grouping == "batch" else Pointer(Buffer("offsets", 4 * groups)),
        precision=precision,
        batch_invariant=batch_invariant,
        tile=tile,
    )


def resized(problem: Problem, m: int, n: int, k: int) -> Problem:
    """An `example_problem` with the same formats and options, and the same offsets into its operands' buffers."""
    sized = example_problem(
        problem.a.format,
        problem.w.format,
        m,
        n,
        k,
        a_layout=problem.a.scale_layout,
        w_layout=problem.w.scale_layout,
        out=problem.out.number,
        precision=problem.precision,
        grouping=problem.grouping,
        groups=problem.groups,
        batch_invariant=problem.batch_invariant,
        tile=problem.tile,
    )
    a, w = (
        replace(new, data=new.data + old.data.pointer.offset)
        for new, old in ((sized.a, problem.a), (sized.w, problem.w))
    )
    return replace(sized, a=a, w=w)


def with_column_major_scales(problem: Problem) -> Problem:
    """With A's scales as torch's scaled_mm wants them."""
    return replace(problem, a=replace(problem.a, scale=View(problem.a.scale.pointer, 0, 1, problem.m)))
