"""The family for a few rows of A, where the time goes into reading and decoding the weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from mxgen.formats import E8M0, Format, Number, Table, ceil_div, round_up
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.decode import folds_into, wide_type, widened
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.passes.align import align_operands
from mxgen.plan.gemm.passes.convert import convert, rewrites
from mxgen.plan.gemm.passes.finish import ways_to_fuse
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes, Signature, group_args
from mxgen.plan.program import MAX_GRID, Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Machine, Target

MAX_ROWS = 8  # each tile's rows decode the weights again, so beyond this the other families win
MAX_WARPS = 16
MAX_BLOCKS_PER_SM = 16  # that every target allows

# Fitted to races on an H200.
WEIGHTS_PER_CYCLE = 32
LOAD_CYCLES = 1500  # for which an iteration waits, unless other blocks fill the time
BLOCK_CYCLES = 2100
FINDING_CYCLES = 600  # for a block to find its group
START_CYCLES = 1200


@dataclass(frozen=True, kw_only=True)
class GemvConfig(Config):
    k_slices: int = 1
    n_slices: int = 1  # each warp takes one slice of K and one of N


def _lane_k(format: Format) -> int:
    """Elements in the 16 bytes that a lane loads."""
    return 128 // format.element.bits


@dataclass(frozen=True)
class GemvKernel:
    """What gemm/gemv/kernel is rendered from."""

    signature: Signature
    config: GemvConfig
    target: Target

    @property
    def lane_k(self) -> int:
        return _lane_k(self.signature.w.format)

    @property
    def raises_scales(self) -> bool:
        """Whether small scales can correct the codes' exponent bias, which saves a multiply."""
        w = self.signature.w
        return w.decode.e2m1_to_bf16 and w.format.scale == E8M0

    @property
    def long_decode(self) -> bool:
        """Whether it needs more registers than floats: all tables, and rounded integers but the plainest int4."""
        decode = self.signature.w.decode
        format = decode.format
        plainest = format.element.bits == 4 and format.scale == decode.to and not format.zero_point
        return isinstance(format.element, Table) or (decode.rounds and not plainest)

    @property
    def threads(self) -> int:
        return 32 * self.config.k_slices * self.config.n_slices

    @property
    def shared(self) -> SharedMemory:
        config, epilogue = self.config, self.signature.epilogue
        partials = 4 * 8 * config.k_slices * (config.n + 1)
        outputs = 4 * config.m * config.n // epilogue.columns_per_output if epilogue.cast else 0
        return SharedMemory.of(
            [
                Region("partials", partials, "each warp's accumulators, on their way to the epilogue"),
                Region("outputs", outputs, "finished values, on their way to the cast"),
            ]
        )

    @property
    def caps_registers(self) -> bool:
        """A cap gains a block on each SM. It fits Hopper, a short decode and no expression; all else would spill."""
        element = self.signature.w.format.element
        if isinstance(element, Number):
            short = element.specials == "none" or self.target.converts(element)
        else:  # a table that does not round with its scale is read from memory
            short = self.signature.w.decode.rounds or not isinstance(element, Table)
        plain = not self.signature.epilogue.work and self.signature.grouping == "batch"
        return self.target.measured and short and plain

    @property
    def blocks_per_sm(self) -> int:
        w = self.signature.w
        scales = ceil_div(self.lane_k, w.format.group_k) * (1 + w.format.zero_point)
        loads = self.config.n // self.config.n_slices // self.config.m
        registers = round_up(loads * (6 + scales) + self.lane_k // 2 + 24 + 16 * self.long_decode, 8)
        warps = 4 * (16384 // (32 * registers))  # each of an SM's four schedulers has its own registers
        return min(max(1, 32 * warps // self.threads), MAX_BLOCKS_PER_SM)


def _decodes(problem: Problem) -> Decodes:
    wide = wide_type(problem.a.format, problem.w.format)
    assert wide is not None
    return {
        "a": widened(problem.a.format, wide, "pass"),
        "w": widened(problem.w.format, wide, "registers", defers=True),
    }


def _kernel(problem: Problem, machine: Machine, config: GemvConfig) -> GemvKernel:
    return GemvKernel(Signature.of(problem, _decodes(problem)), config, machine.target)


def _grid(problem: Problem, config: GemvConfig) -> tuple[int, int, int]:
    across, matrices = ceil_div(problem.n, config.n), problem.out_matrices
    return across, config.work_items(problem) // (across * matrices), matrices


class GemvFamily:
    """Each warp loads weights straight into registers, decodes them and multiplies with mma.sync."""

    name = "gemv"
    config_type = GemvConfig
    orders_output = False

    def serves(self, problem: Problem, machine: Machine) -> bool:
        a, w = problem.a.format, problem.w.format
        wide = wide_type(a, w)
        if wide is None or problem.grouping not in ("batch", "m"):
            return False
        return w.element.bits in (4, 8) and folds_into(w, wide) and (not a.scaled_along_k or folds_into(a, wide))

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[GemvConfig]:
        lane_k = _lane_k(problem.w.format)
        shapes = [(1, 8, 4), (2, 8, 4), (4, 8, 8), (4, 4, 4)]
        if problem.grouping == "m":  # experts have short rows, and there are many
            shapes = [(2, 8, 1), (2, 8, 2), (4, 8, 4)]
        most_warps = MAX_WARPS if machine.target.measured else MAX_WARPS // 2  # elsewhere threads need more registers
        together = Epilogue.of(problem).adjacent_columns if "all" in ways_to_fuse(problem, 1) else 1
        for rows, loads, warps in itertools.product((1, 2, 4), (4, 8), (2, 4, 8)) if wide else shapes:
            yield GemvConfig(self.name, rows, rows * loads, 32 // rows * lane_k * warps, k_slices=warps)
            # A block that casts its outputs needs whole groups of them.
            if 1 < (across := together // (rows * loads)) <= most_warps:
                deep = min(warps, most_warps // across)
                yield GemvConfig(self.name, rows, together, 32 // rows * lane_k * deep, k_slices=deep, n_slices=across)

    def decodes(self, problem: Problem, machine: Machine, config: GemvConfig) -> Decodes:
        return _decodes(problem)

    def misfit(self, problem: Problem, machine: Machine, config: GemvConfig) -> str | None:
        kernel, (m, n, k) = _kernel(problem, machine, config), config.tile
        epilogue, row_elements = kernel.signature.epilogue, 32 * config.k_slices * kernel.lane_k
        if config.stages:
            return "it loads straight into registers, and has no stages"
        if m not in (1, 2, 4) or m * k != row_elements:
            return f"its M must be 1, 2 or 4, and its M times K must be {row_elements}"
        if n // config.n_slices not in (4 * m, 8 * m) or m * n > kernel.threads * epilogue.columns_per_output:
            return f"its N must be 4 or 8 times its M, and its M times N at most {kernel.threads}"
        if epilogue.gate == "halves" and m == 1:
            return "gate and up take turns among the rows of one load, so its M must be 2 or 4"
        if reason := epilogue.misfit(n, problem.grouping):
            return reason
        w = kernel.signature.w
        if k % (w.format.group_k * (1 if w.decode.rounds else 4)):
            return f"its K must hold {'whole' if w.decode.rounds else 'a multiple of four'} groups"
        if max(_grid(problem, config)[1:]) > MAX_GRID:
            return "the call has too many rows or matrices"
        return None

    def cost(self, problem: Problem, machine: Machine, config: GemvConfig) -> Cost | None:
        if problem.typical_rows > MAX_ROWS and problem.tile is None and not problem.pinned("family"):
            return None
        kernel, passes = _kernel(problem, machine, config), rewrites(problem, _decodes(problem), aligns=True)
        depth = min(config.k, round_up(problem.k, config.k // config.k_slices))  # warps with no work leave early
        resident = min(kernel.blocks_per_sm, ceil_div(config.work_items(problem, typical=True), machine.sms))
        return Cost(
            iteration_cycles=math.hypot(config.n * depth / WEIGHTS_PER_CYCLE, LOAD_CYCLES / resident),
            tile_cycles=BLOCK_CYCLES + FINDING_CYCLES * (problem.grouping == "m"),
            start_cycles=START_CYCLES,
            a_bits=0,  # it stays in L1
            w_bits=problem.w.format.element.bits,
            blocks_per_sm=kernel.blocks_per_sm,
            passes=len(passes),
            pass_bytes=sum(each.traffic for each in passes.values()),
            copies_weights="w" in passes,
        )

    def emit(self, program: Program, problem: Problem, config: GemvConfig) -> None:
        kernel = _kernel(problem, program.machine, config)
        problem = align_operands(program, convert(program, problem, _decodes(problem)).problem)
        args = group_args(problem) | kernel.signature.epilogue.args(problem)
        for operand in kernel.signature.operands:
            placed = problem.operands[operand.name]
            args |= operand.data_args(placed) | operand.scale_args(placed)
        program.launch(
            f"gemv_{kernel.signature.label}_{config.label}",
            "gemm/gemv/kernel.cu.j2",
            kernel,
            args,
            grid=_grid(problem, config),
            threads=kernel.threads,
            shared=kernel.shared,
        )


GEMV = GemvFamily()
