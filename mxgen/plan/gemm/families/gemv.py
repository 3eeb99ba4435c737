"""The family for a few rows of A, where the time goes into reading and decoding the weights."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mxgen.formats import BF16, E8M0, FP16, Format, Number, Table, ceil_div, round_up
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.decode import pair_table_region, scaling_sums, wide_type, widened
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.passes.align import PIECE_BYTES, align, needs_aligning
from mxgen.plan.gemm.passes.convert import Rewrite, convert, rewrites
from mxgen.plan.gemm.passes.finish import ways_to_fuse
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes, Signature, group_args
from mxgen.plan.program import MAX_GRID, Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import FP8_TYPES, Machine, Target

MAX_ROWS = 8  # each tile's rows decode the weights again, so beyond this the other families win
MAX_UNALIGNED_ROWS = 64  # the same, where the others would have to copy the weights
TALL = 16  # rows of the tile that serves those
MAX_WARPS = 16
MAX_BLOCKS_PER_SM = 16  # that every target allows
GROUPED_THREADS = 512  # on an SM, which leaves each the registers to find its group too

# Fitted to races on an H200.
WEIGHTS_PER_CYCLE = 32
LOAD_CYCLES = 1500  # for which an iteration waits, unless other blocks fill the time
BLOCK_CYCLES = 2100
FINDING_CYCLES = 600  # for a block to find its group
START_CYCLES = 1200
GROUPED_INTEGERS = 2  # how much longer experts of integers or tables take

TWO_PRODUCTS = 1.25  # estimated: how much longer a weight takes if it meets two terms of A, or two loads of its rows


@dataclass(frozen=True, kw_only=True)
class GemvConfig(Config):
    k_slices: int = 1
    n_slices: int = 1  # each warp takes one slice of K and one of N

    @property
    def tall(self) -> bool:
        """Whether its rows of A fill all of mma's columns, and more."""
        return self.m == TALL

    @property
    def load_rows(self) -> int:
        """That one load of a warp reads."""
        return min(self.m, 8)


def _lane_k(format: Format) -> int:
    """Elements that a lane takes from a row at once: 16 bytes, or 24 of 6-bit codes."""
    return 16 if format.element.bits == 8 else 32


@dataclass(frozen=True)
class GemvKernel:
    """What gemm/gemv/kernel is rendered from."""

    signature: Signature
    config: GemvConfig
    target: Target
    in_pieces: bool  # a lane's codes may not start on 16 bytes

    @property
    def lane_k(self) -> int:
        return _lane_k(self.signature.w.format)

    @property
    def splits_a(self) -> bool:
        """Whether A is fp16, and meets weights in bf16 as two terms."""
        return self.signature.a.decode.to != self.signature.w.decode.to

    @property
    def raises_scales(self) -> bool:
        """Whether small scales can correct the codes' exponent bias, which saves a multiply."""
        decode = self.signature.w.decode
        return decode.e2m1_to_bf16 and decode.format.scale == E8M0 and decode.scaling == "values"

    @property
    def long_decode(self) -> bool:
        """Whether it needs more registers than floats: all tables, and rounded integers but the plainest int4."""
        decode = self.signature.w.decode
        format = decode.format
        plainest = format.element.bits == 4 and format.scale == decode.to and not format.zero_point
        return isinstance(format.element, Table) or (decode.rounds and not plainest)

    @property
    def paces_decode(self) -> bool:
        """Whether ptxas must be kept from decoding far ahead."""
        format = self.signature.w.format
        crowded = self.in_pieces or (self.splits_a and format.group_k < self.lane_k)
        return self.long_decode or format.element.bits == 6 or (crowded and self.signature.a.decode.to == FP16)

    @property
    def threads(self) -> int:
        return 32 * self.config.k_slices * self.config.n_slices

    @property
    def shared(self) -> SharedMemory:
        config, epilogue = self.config, self.signature.epilogue
        partials = 4 * max(8, config.m) * config.k_slices * (config.n + 1)
        outputs = 4 * config.m * config.n // epilogue.columns_per_output if epilogue.cast else 0
        return SharedMemory.of(
            [
                pair_table_region(self.signature.w.decode),
                Region("partials", partials, "each warp's accumulators, on their way to the epilogue"),
                Region("outputs", outputs, "finished values, on their way to the cast"),
            ]
        )

    @property
    def min_blocks(self) -> int:
        """A cap on registers gains a block on each SM. Only Hopper with a short decode and no expression has room."""
        element = self.signature.w.format.element
        if isinstance(element, Number):
            short = element.specials == "none" or self.target.converts(element)
        else:  # a table that does not round with its scale is read from memory
            short = self.signature.w.format.rounds_with_scale or not isinstance(element, Table)
        if not (self.target.measured and short) or self.signature.epilogue.work:
            return 1
        if self.signature.grouping == "batch":
            return self.blocks_per_sm
        roomy = self.blocks_per_sm * self.threads > GROUPED_THREADS and self.signature.w.swizzled and not self.in_pieces
        return GROUPED_THREADS // self.threads if roomy else 1

    @property
    def blocks_per_sm(self) -> int:
        config, format = self.config, self.signature.w.format
        scales = ceil_div(self.lane_k, format.group_k or self.lane_k) * (1 + format.zero_point)
        w_loads, a_loads = config.n // config.n_slices // config.load_rows, config.m // config.load_rows
        for_w = w_loads * (format.element.bytes_for(self.lane_k) // 4 + scales + 2 * a_loads)
        extra = 16 * (self.long_decode + self.splits_a + self.signature.w.decode.scales_sums) + 8 * self.in_pieces
        registers = round_up(for_w + a_loads * self.lane_k // 2 + 24 + extra, 8)
        warps = 4 * (16384 // (32 * registers))  # each of an SM's four schedulers has its own registers
        return min(
            max(1, 32 * warps // self.threads), MAX_BLOCKS_PER_SM, self.target.shared_bytes // self.shared.nbytes
        )


def _route(problem: Problem) -> Decodes | None:
    """One mma holds many groups, so only long groups of 4-bit weights may leave their scale for the accumulator."""
    a, w = problem.a.format, problem.w.format
    wide = wide_type(a, w)
    if wide is None or w.element.bits > 8:
        return None
    # fp16 cannot hold the range of e8m0, so A is split. An infinite weight would make NaN of a term that is zero.
    has_inf = isinstance(w.element, Number) and w.element.specials == "ieee"
    splits = wide == FP16 and w.scale == E8M0 and w.scaled_along_k and not (w.may_round or has_inf)
    w_decode = scaling_sums(w, wide) or widened(w, BF16 if splits else wide, "registers", defers=True)
    decodes = {"a": widened(a, wide, "pass"), "w": w_decode}
    if all(each.scaling == "epilogue" and each.format.element.bits == 8 for each in decodes.values()):
        if needs_aligning(problem.w):  # A's rows are as long, so the same loads suit it, and it needs no pass
            return {name: widened(each.format, FP16, "registers") for name, each in decodes.items()}
        if a.element in FP8_TYPES and w.element in FP8_TYPES:  # the other families take both as stored
            return None
    return None if any(each.scaling == "accumulator" and not each.scales_sums for each in decodes.values()) else decodes


def _decodes(problem: Problem) -> Decodes:
    decodes = problem.once(GEMV.name, lambda: _route(problem))
    assert decodes is not None
    return decodes


def _read_in_place(problem: Problem) -> set[str]:
    """The operands whose codes the kernel decodes, if their rows are aligned well enough for that."""
    decoded = (name for name, each in _decodes(problem).items() if each.site == "registers")
    return {name for name in decoded if problem.operands[name].rows_start_on(PIECE_BYTES)}


def _passes(problem: Problem) -> dict[str, Rewrite]:
    in_place = _read_in_place(problem)
    return {
        name: each for name, each in rewrites(problem, _decodes(problem), aligns=True).items() if name not in in_place
    }


def _kernel(problem: Problem, machine: Machine, config: GemvConfig) -> GemvKernel:
    in_pieces = needs_aligning(problem.w) or problem.w.format.element.bits == 6
    return GemvKernel(Signature.of(problem, _decodes(problem)), config, machine.target, in_pieces)


def _grid(problem: Problem, config: GemvConfig) -> tuple[int, int, int]:
    across, matrices = ceil_div(problem.n, config.n), problem.out_matrices
    return across, config.work_items(problem) // (across * matrices), matrices


class GemvFamily:
    """Each warp loads weights straight into registers, decodes them and multiplies with mma.sync."""

    name = "gemv"
    config_type = GemvConfig
    orders_output = False

    def serves(self, problem: Problem, machine: Machine) -> bool:
        return problem.grouping in ("batch", "m") and problem.once(self.name, lambda: _route(problem)) is not None

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[GemvConfig]:
        lane_k = _lane_k(problem.w.format)
        shapes = [(1, 8, 4), (2, 8, 4), (4, 8, 8), (4, 4, 4)]
        if _decodes(problem)["w"].pair_table:  # small blocks would each spend as long on the table as on their weights
            shapes = [(2, 8, 4), (4, 8, 8)]
        elif problem.grouping == "m":  # experts have short rows, and there are many
            shapes = [(2, 8, 1), (2, 8, 2), (4, 8, 4)]
        elif needs_aligning(problem.w):  # such weights are rare, and each shape is another kernel to build
            shapes = [(2, 8, 4), (4, 8, 8)]
        most_warps = MAX_WARPS if machine.target.measured else MAX_WARPS // 2  # elsewhere threads need more registers
        together = Epilogue.of(problem).adjacent_columns if "all" in ways_to_fuse(problem, 1) else 1
        for rows, loads, warps in itertools.product((1, 2, 4), (4, 8), (2, 4, 8)) if wide else shapes:
            yield GemvConfig(self.name, rows, rows * loads, 32 // rows * lane_k * warps, k_slices=warps)
            # A block that casts its outputs needs whole groups of them.
            if 1 < (across := together // (rows * loads)) <= most_warps:
                deep = min(warps, most_warps // across)
                yield GemvConfig(self.name, rows, together, 32 // rows * lane_k * deep, k_slices=deep, n_slices=across)
        if needs_aligning(problem.w):
            element = problem.w.format.element
            simple = element in FP8_TYPES or (element.bits == 8 and not isinstance(element, Number))
            n, warps = (64, most_warps) if simple and _decodes(problem)["w"].scaling == "epilogue" else (32, 8)
            yield GemvConfig(self.name, TALL, n, 4 * lane_k * warps, k_slices=warps)

    def decodes(self, problem: Problem, machine: Machine, config: GemvConfig) -> Decodes:
        return _decodes(problem)

    def misfit(self, problem: Problem, machine: Machine, config: GemvConfig) -> str | None:
        kernel, (m, n, k) = _kernel(problem, machine, config), config.tile
        epilogue, row_elements = kernel.signature.epilogue, 32 * config.k_slices * kernel.lane_k
        if config.stages:
            return "it loads straight into registers, and has no stages"
        w = kernel.signature.w
        if config.tall and needs_aligning(problem.w):
            widest = 64 if w.decode.scaling == "epilogue" else 32  # swizzled scales lie evenly only within 32 rows
            if n not in (32, widest) or config.n_slices > 1 or 8 * k != row_elements or epilogue.cast:
                return f"with {m} rows, its N must be 32 or {widest} and its K {row_elements // 8}, and it cannot cast"
        elif m not in (1, 2, 4) or m * k != row_elements:
            return f"its M must be 1, 2 or 4, and its M times K must be {row_elements}"
        elif n // config.n_slices not in (4 * m, 8 * m) or m * n > kernel.threads * epilogue.columns_per_output:
            return f"its N must be 4 or 8 times its M, and its M times N at most {kernel.threads}"
        if epilogue.gate == "halves" and m == 1:
            return "gate and up take turns among the rows of one load, so its M must be 2 or 4"
        if reason := epilogue.misfit(n, problem.grouping):
            return reason
        if w.decode.scaling != "epilogue" and k % (w.format.group_k * (1 if w.format.rounds_with_scale else 4)):
            return f"its K must hold {'whole' if w.format.rounds_with_scale else 'a multiple of four'} groups"
        if max(_grid(problem, config)[1:]) > MAX_GRID:
            return "the call has too many rows or matrices"
        return None

    def cost(self, problem: Problem, machine: Machine, config: GemvConfig) -> Cost | None:
        most_rows = MAX_UNALIGNED_ROWS if needs_aligning(problem.w) else MAX_ROWS
        if problem.typical_rows > most_rows and problem.tile is None and not problem.pinned("family"):
            return None
        kernel, passes = _kernel(problem, machine, config), _passes(problem)
        depth = min(config.k, round_up(problem.k, config.k // config.k_slices))  # warps with no work leave early
        resident = min(kernel.blocks_per_sm, ceil_div(config.work_items(problem, typical=True), machine.sms))
        decoding = config.n * depth / WEIGHTS_PER_CYCLE * TWO_PRODUCTS ** (config.tall + kernel.splits_a)
        if problem.grouping == "m" and not isinstance(problem.w.format.element, Number):
            decoding *= GROUPED_INTEGERS
        return Cost(
            iteration_cycles=math.hypot(decoding, LOAD_CYCLES / resident),
            tile_cycles=BLOCK_CYCLES + FINDING_CYCLES * (problem.grouping == "m"),
            start_cycles=START_CYCLES,
            a_bits=kernel.signature.a.format.element.bits * config.tall,  # fewer rows stay in L1
            w_bits=problem.w.format.element.bits,
            blocks_per_sm=kernel.blocks_per_sm,
            passes=len(passes),
            pass_bytes=sum(each.traffic for each in passes.values()),
            copies_weights="w" in passes,
        )

    def emit(self, program: Program, problem: Problem, config: GemvConfig) -> None:
        kernel = _kernel(problem, program.machine, config)
        in_place, problem = _read_in_place(problem), convert(program, problem, _decodes(problem)).problem
        a, w = (each if name in in_place else align(program, each) for name, each in problem.operands.items())
        problem = replace(problem, a=a, w=w)
        args = group_args(problem) | kernel.signature.epilogue.args(problem)
        if kernel.in_pieces:
            args["rows_start_on_8"] = int(a.rows_start_on(8) and w.rows_start_on(8))
        for operand in kernel.signature.operands:
            placed = problem.operands[operand.name]
            args |= operand.data_args(placed) | operand.scale_args(placed)
        program.launch(
            f"gemv_{kernel.signature.label}_{config.label}" + "_in_pieces" * kernel.in_pieces,
            "gemm/gemv/kernel.cu.j2",
            kernel,
            args,
            grid=_grid(problem, config),
            threads=kernel.threads,
            shared=kernel.shared,
        )


GEMV = GemvFamily()
