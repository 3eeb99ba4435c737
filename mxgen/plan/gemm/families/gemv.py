"""The family for a few rows of A, where the time goes into reading and decoding the weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mxgen.formats import Format, Number, ceil_div, round_up
from mxgen.plan.gemm.config import Cost, Tiling
from mxgen.plan.gemm.passes import align as passes
from mxgen.plan.gemm.passes import convert as conversion
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Recipe, data_args, folds_into, group_args, lag, output_args, scale_args, wide_type
from mxgen.plan.program import MAX_GRID, Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Machine

MAX_ROWS = 8  # each tile's rows decode the weights again, so beyond this the other families win

# Fitted to races on an H200.
WEIGHTS_PER_CYCLE = 32
LOAD_CYCLES = 1500  # for which a step waits, unless other blocks fill the time
BLOCK_CYCLES = 2100
START_CYCLES = 1200


def _lane_k(format: Format) -> int:
    """Elements in the 16 bytes that a lane loads."""
    return 128 // format.element.bits


@dataclass(frozen=True)
class Thin:
    """The sizes of one kernel."""

    recipe: Recipe
    tiling: Tiling

    @property
    def wide(self) -> Number:
        return self.recipe.a.format.element

    @property
    def lag(self) -> int:
        return lag(self.recipe.w.format)

    @property
    def lane_k(self) -> int:
        return _lane_k(self.recipe.w.format)

    @property
    def threads(self) -> int:
        return 32 * self.tiling.k_ways

    @property
    def shared_bytes(self) -> int:
        return 4 * 8 * self.tiling.k_ways * (self.tiling.n + 1)

    @property
    def blocks_per_sm(self) -> int:
        scales = ceil_div(self.lane_k, self.recipe.w.format.group_k)
        loads = self.tiling.n // self.tiling.m
        registers = round_up(loads * (6 + scales) + self.lane_k // 2 + 24, 8)
        return 4 * (16384 // (32 * registers)) // self.tiling.k_ways


class ThinFamily:
    """Each warp loads weights straight into registers, decodes them and multiplies with mma.sync."""

    name = "mma_thin"

    def serves(self, problem: Problem, machine: Machine) -> bool:
        wide, a, w = wide_type(problem), problem.a.format, problem.w.format
        if not (machine.target.wgmma and wide and problem.grouping == "batch"):
            return False
        return w.element.bits in (4, 8) and folds_into(w, wide) and (a.scale is None or folds_into(a, wide))

    def _decoded(self, program: Program, problem: Problem) -> Problem:
        wide = wide_type(problem)
        assert wide is not None
        return conversion.decode(program, problem, "a" if problem.a.format.scale else "", wide).problem

    def _sizes(self, problem: Problem, machine: Machine, tiling: Tiling) -> Thin:
        return Thin(Recipe.of(self._decoded(Program(machine), problem)), replace(tiling, family=""))

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        lane_k = _lane_k(problem.w.format)
        shapes = [(1, 8, 4), (2, 8, 4), (4, 8, 8), (4, 4, 4)]
        for rows, loads, warps in itertools.product((1, 2, 4), (4, 8), (2, 4, 8)) if wide else shapes:
            yield Tiling(self.name, rows, rows * loads, 32 // rows * lane_k * warps, k_ways=warps)

    def misfit(self, problem: Problem, machine: Machine, tiling: Tiling) -> str | None:
        sizes, t = self._sizes(problem, machine, tiling), tiling
        if t.m not in (1, 2, 4) or t.m * t.k != 32 * sizes.lane_k * t.k_ways:
            return f"its M must be 1, 2 or 4, and its M times K must be {32 * sizes.lane_k * t.k_ways}"
        if t.n not in (4 * t.m, 8 * t.m) or t.m * t.n > sizes.threads:
            return f"its N must be 4 or 8 times its M, and its M times N at most {sizes.threads}"
        if t.k % (4 * problem.w.format.group_k):
            return "its K must hold a multiple of four groups"
        if max(ceil_div(problem.m, t.m), problem.groups) > MAX_GRID:
            return "the call has too many rows or matrices"
        return None

    def cost(self, problem: Problem, machine: Machine, tiling: Tiling) -> Cost | None:
        if problem.m > MAX_ROWS and problem.tile is None:
            return None
        sizes, a = self._sizes(problem, machine, tiling), problem.a
        copied = [x for x in (a, problem.w) if not passes.tma_can_read(x) or (x is a and a.format.scale)]
        depth = min(tiling.k, round_up(problem.k, tiling.k // tiling.k_ways))  # warps with no step leave early
        resident = min(sizes.blocks_per_sm, ceil_div(tiling.work_items(problem), machine.sms))
        return Cost(
            step_cycles=math.hypot(tiling.n * depth / WEIGHTS_PER_CYCLE, LOAD_CYCLES / resident),
            tile_cycles=BLOCK_CYCLES,
            start_cycles=START_CYCLES,
            a_bits=0,  # it stays in L1
            w_bits=problem.w.format.element.bits,
            blocks_per_sm=sizes.blocks_per_sm,
            passes=len(copied),
            pass_bytes=sum(2 * x.nbytes for x in copied),
            copies_weights=not passes.tma_can_read(problem.w),
        )

    def emit(self, program: Program, problem: Problem, tiling: Tiling) -> None:
        sizes = self._sizes(problem, program.machine, tiling)
        problem = passes.align_operands(program, self._decoded(program, problem))
        args = group_args(problem) | output_args(problem)
        for side, matrix in zip(sizes.recipe.sides, (problem.a, problem.w), strict=True):
            args |= data_args(side, matrix) | scale_args(side, matrix)
        program.launch(
            f"thin_{sizes.recipe.label}_{tiling.label}",
            "gemm/gemv/kernel.cu.j2",
            sizes,
            args,
            grid=(ceil_div(problem.n, tiling.n), ceil_div(problem.m, tiling.m), problem.groups),
            threads=sizes.threads,
            shared=SharedMemory.of([Region("all", sizes.shared_bytes, "")]),
        )
