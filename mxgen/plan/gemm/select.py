"""Chooses a kernel family and a tiling for a matmul, and plans its launches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from mxgen.errors import ArgumentError
from mxgen.formats import FP32, ceil_div
from mxgen.plan.gemm import cost, tuned
from mxgen.plan.gemm.config import Cost, Family, Tiling
from mxgen.plan.gemm.families import FAMILIES, NATIVE, PORTABLE
from mxgen.plan.gemm.passes import align as passes
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.scheduler import Stream
from mxgen.plan.program import Program
from mxgen.targets import Machine

SMALL_M = 256
"""Up to this many rows a group, the weights are read once as stored and never copied."""

SPLITS = (2, 3, 4, 6, 8, 12, 16)


def _tiers(problem: Problem, machine: Machine) -> list[list[Family]]:
    """The families that serve `problem`: the chip's own first, then the portable ones."""
    tiers = [PORTABLE] if machine.portable else [NATIVE, PORTABLE]
    return [found for tier in tiers if (found := [family for family in tier if family.serves(problem, machine)])]


def _fitting(problem: Problem, machine: Machine, families: list[Family], wide: bool) -> list[Tiling]:
    offered = [tiling for family in families for tiling in family.tilings(problem, machine, wide)]
    may_stream = problem.grouping == "batch" and not problem.batch_invariant
    streaming = [replace(tiling, splits=1) for tiling in offered if tiling.streams and may_stream]
    offered = [replace(tiling, streams=False) for tiling in offered] + streaming

    def fit(tilings: Iterable[Tiling]) -> list[Tiling]:
        return [tiling for tiling in tilings if not FAMILIES[tiling.family].misfit(problem, machine, tiling)]

    if problem.tile is None:
        return fit(offered)
    matching = fit(tiling for tiling in offered if (tiling.m, tiling.n, tiling.k) == problem.tile)
    return matching or fit(Tiling(family.name, *problem.tile) for family in families)


def _refusal(problem: Problem, machine: Machine, families: list[Family], tile: tuple[int, int, int]) -> ArgumentError:
    fitting = {(t.m, t.n, t.k): t for t in _fitting(replace(problem, tile=None), machine, families, wide=True)[::-1]}
    nearest = sorted(fitting, key=lambda t: (sum(abs(math.log(a / b)) for a, b in zip(t, tile, strict=True)), t))
    name = fitting[nearest[0]].family if nearest else families[0].name
    reason = FAMILIES[name].misfit(problem, machine, Tiling(name, *tile))
    return ArgumentError(
        f"tile: got {list(tile)}, which cannot be built for {machine.target.name}: {reason}. "
        f"The nearest tiles that fit are {', '.join(str(list(t)) for t in nearest[:3])}"
    )


def _may_split(problem: Problem, machine: Machine, tiling: Tiling) -> bool:
    """Split kernels write fp32, which may need more shared memory than the caller's output type."""
    if tiling.splits == 1 or problem.groups > 1 or problem.grouping != "batch":
        return False
    return not FAMILIES[tiling.family].misfit(replace(problem, out=replace(problem.out, number=FP32)), machine, tiling)


def possible_tilings(problem: Problem, machine: Machine, *, wide: bool = False) -> Iterator[list[Tiling]]:
    """Tier by tier, the tilings that some size of this recipe may use. Split ones stand for any number of splits."""
    for rank, families in enumerate(_tiers(problem, machine)):
        tilings = _fitting(problem, machine, families, wide)
        if problem.tile is not None and not tilings and rank == 0:
            raise _refusal(problem, machine, families, problem.tile)
        if problem.batch_invariant and tilings:
            # One family, and one order of summing along K, whatever the number of rows.
            whole = [tiling for tiling in tilings if tiling.k_ways == 1] or tilings
            first = whole[0]
            same = [t for t in whole if (t.family, t.k_ways) == (first.family, first.k_ways)]
            tilings = [replace(tiling, splits=1) for tiling in same]
        yield list(dict.fromkeys(t if _may_split(problem, machine, t) else replace(t, splits=1) for t in tilings))


def _with_splits(problem: Problem, machine: Machine, tiling: Tiling, figures: Cost) -> Iterator[Tiling]:
    whole = replace(tiling, splits=1)
    room = 2 * (problem.m + problem.n) * problem.k - figures.workspace_bytes  # no more than the operands in bf16
    if not tiling.streams or 0 < Stream.of(problem, machine, tiling).workspace_bytes <= room:
        yield whole
    if tiling.splits > 1 and whole.work_items(problem) * whole.cluster < 4 * machine.sms:
        steps = ceil_div(problem.k, tiling.k)
        for splits in SPLITS:
            all_busy = steps >= 2 * splits and (splits - 1) * ceil_div(steps, splits) < steps
            if all_busy and 4 * splits * problem.m * problem.n <= room:
                yield replace(tiling, splits=splits)


def candidates(problem: Problem, machine: Machine, *, wide: bool = False) -> list[Tiling]:
    """The tilings for this call, the likely fastest first. `wide` adds those worth a search."""
    small = problem.m <= SMALL_M * (problem.groups if problem.grouping == "m" else 1)
    keep_packed = small and problem.tile is None and not problem.batch_invariant
    for tilings in possible_tilings(problem, machine, wide=wide):
        timed = {}
        for tiling in tilings:
            figures = FAMILIES[tiling.family].cost(problem, machine, tiling)
            if figures and not (keep_packed and figures.copies_weights):
                for split in _with_splits(problem, machine, tiling, figures):
                    timed[split] = cost.cycles(problem, machine, split, figures)
        if timed:
            return sorted(timed, key=timed.__getitem__)
    formats = f"{problem.a.format.name} by {problem.w.format.name}"
    raise ArgumentError(f"operands: no kernel multiplies {formats} on {machine.target.name}")


def choose(problem: Problem, machine: Machine) -> Tiling:
    """A measured choice if there is one that still applies, else the cost model's."""
    ranked = candidates(problem, machine)
    measured = tuned.lookup(problem, machine)
    if measured is not None and (measured in ranked or measured in candidates(problem, machine, wide=True)):
        return measured
    return ranked[0]


def plan_gemm(problem: Problem, machine: Machine, tiling: Tiling | None = None) -> Program:
    if problem.out_divisor and problem.out.number.bits != 8:
        raise ArgumentError(f"output scale: got one with {problem.out.number.name} output, expected FP8 output")
    tiling = tiling or choose(problem, machine)
    program = Program(machine)
    if tiling.splits == 1:
        FAMILIES[tiling.family].emit(program, problem, tiling)
    else:
        partial = passes.partial_sums(program, problem, tiling.splits)
        FAMILIES[tiling.family].emit(program, partial, tiling)
        passes.add_up(program, problem, partial.out, tiling.splits)
    return program
