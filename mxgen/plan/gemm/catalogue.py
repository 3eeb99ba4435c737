"""Lists the kernels that a matmul recipe may launch, so that they can be read and built ahead of time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from mxgen.formats import BF16, Format, Number
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.problem import Grouping, Output, Problem
from mxgen.plan.gemm.select import plan_gemm, possible_tilings
from mxgen.plan.gemm.tiling import Tiling
from mxgen.plan.matrix import Matrix
from mxgen.plan.program import NULL, Buffer, Kernel, Pointer
from mxgen.targets import Machine


def example_problem(
    a: Format,
    w: Format,
    m: int,
    n: int,
    k: int,
    *,
    a_swizzled: bool = False,
    w_swizzled: bool = False,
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
        a=Matrix.dense("a", a, m, k, batch=groups if grouping in ("batch", "n") else 1, swizzled=a_swizzled),
        w=Matrix.dense("w", w, n, k, batch=groups if grouping in ("batch", "m") else 1, swizzled=w_swizzled),
        out=Output(out, Pointer(Buffer("out", out.bytes_for(outputs * m * n))), n, m * n),
        grouping=grouping,
        groups=groups,
        offsets=NULL if grouping == "batch" else Pointer(Buffer("offsets", 4 * groups)),
        precision=precision,
        batch_invariant=batch_invariant,
        tile=tile,
    )


def resized(problem: Problem, m: int, n: int, k: int) -> Problem:
    """An `example_problem` with the same recipe and options, and the same offsets into its operands' buffers."""
    sized = example_problem(
        problem.a.format,
        problem.w.format,
        m,
        n,
        k,
        a_swizzled=problem.a.swizzled,
        w_swizzled=problem.w.swizzled,
        out=problem.out.number,
        precision=problem.precision,
        grouping=problem.grouping,
        groups=problem.groups,
        batch_invariant=problem.batch_invariant,
        tile=problem.tile,
    )
    a, w = (replace(new, data=new.data + old.data.offset) for new, old in ((sized.a, problem.a), (sized.w, problem.w)))
    return replace(sized, a=a, w=w)


def with_column_major_scales(problem: Problem) -> Problem:
    """With A's scales as torch's scaled_mm wants them."""
    return replace(problem, a=replace(problem.a, scale_strides=(0, 1, problem.m)))


def selectable(problem: Problem, machine: Machine) -> Iterator[tuple[Problem, Tiling]]:
    """Every tiling that this recipe may use at some size, each with the aligned or unaligned call that may take it."""
    unaligned = replace(
        problem, a=replace(problem.a, data=problem.a.data + 2), w=replace(problem.w, data=problem.w.data + 2)
    )
    for call in (problem, unaligned):
        for tilings in possible_tilings(call, machine):
            for tiling in tilings:
                yield from ((call, replace(tiling, splits=splits)) for splits in sorted({1, tiling.splits}))
            if call is problem:
                break  # later tiers serve only weights that the first would have to copy
    if measured := tuned.for_recipe(problem, machine):
        legal = {replace(t, splits=1) for tier in possible_tilings(problem, machine, wide=True) for t in tier}
        for tiling in measured:
            if replace(tiling, splits=1) in legal and (tiling.splits == 1 or problem.groups == 1):
                yield problem, tiling


def gemm_kernels(problem: Problem, machine: Machine) -> list[Kernel]:
    """Every kernel that this recipe may launch, at any size and alignment."""
    programs = (plan_gemm(call, machine, tiling) for call, tiling in selectable(problem, machine))
    return list(dict.fromkeys(kernel for program in programs for kernel in program.kernels))
