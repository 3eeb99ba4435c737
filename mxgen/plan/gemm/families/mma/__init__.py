"""The mma.sync families: the portable one, which serves every call on every GPU, and the block-scaled one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from mxgen.formats import round_up
from mxgen.plan.gemm.config import MAY_SPLIT, Cost, Tiling
from mxgen.plan.gemm.families.mma.block import CHEAP_WORK, Block, fragment_work, least_k, plan_block, shape_misfit
from mxgen.plan.gemm.families.mma.route import Route, has_scaled_route, portable_route, scaled_route
from mxgen.plan.gemm.passes import convert as conversion
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Recipe, data_args, matmul_args
from mxgen.plan.program import Argument, Long, Pointer, Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Machine

DECODES = {"decoded": "aw", "a_decoded": "a"}
"""The variants that first decode operands to 16 bits, in a pass of their own."""

ROW_BYTES = 128  # of a tile's rows, where they fit: a whole cache line


def _launch(program: Program, problem: Problem, tiling: Tiling, block: Block, grid: int, **more: Argument) -> None:
    recipe = block.recipe
    args = matmul_args(problem, tiling) | data_args(recipe.a, problem.a) | data_args(recipe.w, problem.w) | more
    action = f"redo_{block.marked}" if block.marked else "gemm"
    program.launch(
        f"{action}_{recipe.label}_{block.route.label}_{block.tiling.label}",
        "gemm/mma/kernel.cu.j2",
        block,
        args,
        grid=grid,
        threads=block.threads,
        shared=SharedMemory.of([Region("all", block.shared_bytes, "")]),
    )


def _decoded(problem: Problem, variant: str) -> str:
    """The operands that a variant decodes beforehand."""
    return "".join(name for name in DECODES.get(variant, "") if getattr(problem, name).format.element.bits < 16)


class Portable:
    """cp.async, ldmatrix and unscaled mma.sync."""

    name = "mma"

    def serves(self, problem: Problem, machine: Machine) -> bool:
        return True

    def route(self, problem: Problem, machine: Machine) -> Route:
        return portable_route(problem, machine.target)

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        def tile(m: int, n: int, k: int, variant: str = "") -> Tiling:
            splits = 1 if variant == "decoded" else MAY_SPLIT
            return self._deepest(problem, machine, Tiling(self.name, m, n, k, splits=splits, variant=variant))

        def fits(tiling: Tiling) -> bool:
            return not self.misfit(problem, machine, tiling)

        route, may_decode = self.route(problem, machine), self._may_decode(problem, machine)
        variants = ["", "decoded"] if may_decode else [""]
        # Every warp of the narrowest tile reads all of A, and would decode it again.
        narrow = "a_decoded" if may_decode and fragment_work(route, route.a) > CHEAP_WORK else ""
        yield tile(16, 128, 8 * ROW_BYTES // (route.w.format.element.bits & ~3), narrow)
        yield tile(64, 128, 128)
        if not route.direct:
            oblong = tile(128, 256, 64 if route.w.format.group_k == 16 else 128)  # more scales would spill
            yield oblong if self._block(problem, machine, oblong).lean and fits(oblong) else tile(128, 128, 128)
        # With scales on the sums, warps take smaller tiles, and decoding beforehand is slower than not.
        if route.direct or (may_decode and not route.span):
            square, oblong = (tile(128, n, 64 * 16 // route.bits, variants[-1]) for n in (128, 256))
            paired = self._block(problem, machine, square).blocks_per_sm == 2
            yield square if paired or not fits(oblong) else oblong
        if wide:
            for m, n, k, variant in itertools.product((16, 32, 64, 128, 256), (64, 128, 256), (64, 128, 256), variants):
                if m >= 128 or not variant:
                    yield Tiling(self.name, m, n, k, splits=1 if variant else MAY_SPLIT, variant=variant)

    def misfit(self, problem: Problem, machine: Machine, tiling: Tiling) -> str | None:
        route = self.route(self._as_read(problem, machine, tiling), machine)
        return shape_misfit(route, tiling) or self._block(problem, machine, tiling).misfit

    def cost(self, problem: Problem, machine: Machine, tiling: Tiling) -> Cost:
        block = self._block(problem, machine, tiling)
        route, warps = block.route, block.threads // 32
        multiplies = tiling.m * tiling.n * tiling.k / (128 * route.depth) * (2 if route.part == "two_terms" else 1)
        registers = [warps * panel.warp_rows * tiling.k * route.bits / 1024 for panel in block.panels]
        others = sum(count * fragment_work(route, feed) for count, feed in zip(registers, route.feeds, strict=True))
        others += tiling.m * tiling.n * tiling.k / (16 * route.span) if route.span else 0
        copied = _decoded(problem, tiling.variant)
        matrices = [getattr(problem, name) for name in copied]
        return Cost(
            step_cycles=1.9 * multiplies + 0.24 * others + 350 / block.blocks_per_sm**2,  # fitted on an H200
            tile_cycles=2500 + tiling.m * tiling.n / 8,
            a_bits=route.a.format.element.bits,
            w_bits=route.w.format.element.bits,
            blocks_per_sm=block.blocks_per_sm,
            passes=bool(copied),
            pass_bytes=sum(x.batch * x.rows * (x.row_bytes + 2 * x.k) for x in matrices),
            workspace_bytes=sum(x.batch * x.rows * round_up(2 * x.k, 16) for x in matrices),
            copies_weights="w" in copied,
        )

    def emit(self, program: Program, problem: Problem, tiling: Tiling) -> None:
        block = self._block(problem, program.machine, tiling)
        problem = conversion.decode(program, problem, _decoded(problem, tiling.variant), block.route.w.number).problem
        _launch(program, problem, tiling, block, tiling.work_items(problem))

    def _may_decode(self, problem: Problem, machine: Machine) -> bool:
        """Decoded operands are summed in another order, and a matrix that repeats would be decoded many times."""
        repeats = any(matrix.batch > 1 and not matrix.data.batch_stride for matrix in (problem.a, problem.w))
        refused = problem.batch_invariant or problem.grouping == "k" or (repeats and problem.k > 0)
        return bool(_decoded(problem, "decoded")) and self.route(problem, machine).bits == 16 and not refused

    def _as_read(self, problem: Problem, machine: Machine, tiling: Tiling) -> Problem:
        """`problem` with the formats that the matmul kernel reads."""
        names = _decoded(problem, tiling.variant)
        return conversion.decode(Program(machine), problem, names, self.route(problem, machine).w.number).problem

    def _block(self, problem: Problem, machine: Machine, tiling: Tiling) -> Block:
        problem = self._as_read(problem, machine, tiling)
        return plan_block(Recipe.of(problem), self.route(problem, machine), tiling, machine.target)

    def _deepest(self, problem: Problem, machine: Machine, tiling: Tiling) -> Tiling:
        """`tiling`, with its K halved until three stages fit, or as far as the route allows."""
        least = least_k(self.route(self._as_read(problem, machine, tiling), machine))
        while tiling.k > least and self._block(problem, machine, tiling).stages < 3:
            tiling = replace(tiling, k=tiling.k // 2)
        return replace(tiling, k=max(tiling.k, least))


class BlockScaled(Portable):
    """The same kernel around the block-scaled mma.sync of sm_120 and sm_121."""

    name = "mma_scaled"

    def serves(self, problem: Problem, machine: Machine) -> bool:
        return machine.target.scaled_mma and has_scaled_route(problem)

    def route(self, problem: Problem, machine: Machine) -> Route:
        return scaled_route(problem)


MMA = Portable()
MMA_SCALED = BlockScaled()


def redo_marked(program: Program, problem: Problem, marks: Mapping[str, Pointer]) -> None:
    """Appends a launch that computes just the outputs whose row of A or row of W is marked.

    `marks` maps "a", "w" or both to one byte for each row of that operand's stack, aligned and padded to 16 bytes.
    """
    machine = program.machine
    route = portable_route(problem, machine.target)
    tiling = Tiling(MMA.name, 64, 128, max(128, least_k(route)))
    block = plan_block(Recipe.of(problem), route, tiling, machine.target, "".join(sorted(marks)))
    args: dict[str, Argument] = {}
    for name in block.marked:
        matrix = getattr(problem, name)
        args[f"{name}_marks"] = marks[name].to("const u8")
        args[f"{name}_marks_batch_stride"] = Long(matrix.rows * (matrix.batch > 1))
        args[f"{name}_marks_count"] = matrix.batch * matrix.rows
    _launch(program, problem, tiling, block, min(machine.sms, tiling.work_items(problem)), **args)
