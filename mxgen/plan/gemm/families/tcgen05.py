"""The tcgen05 family of sm_100 and sm_103: TMA loads, one thread multiplies, and the sums live in tensor memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mxgen.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, FP32, Format, round_up
from mxgen.plan.gemm.config import Cost, Tiling
from mxgen.plan.gemm.families.mma.route import PACKED_KINDS, PROMOTION
from mxgen.plan.gemm.passes import align as passes
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Recipe, Side, matmul_args
from mxgen.plan.gemm.tensor_maps import operand_map
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Program, TensorMap
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Machine, Target

LANES = 128  # of tensor memory, one for each row of a tile
COLUMNS = 512  # of tensor memory, 32 bits each
ROW_BYTES = 128  # of an operand's tile in shared memory: one span of the swizzle
STEP_BYTES = 32  # of each row, that one instruction multiplies
SCALE_TILE_BYTES = 512  # 128 rows of 4 scales
STAGING_BYTES = LANES * 33 * 4
BARRIER_BYTES = 256
MAX_STAGES = 8
MAX_SLOTS = 4
MAX_SCALE_WARPS = 4
PADDED_ALIGN = 32  # bytes, for the address and strides of the TMA types that put 16 elements in 16 bytes

_ELEMENT_CODES = {E4M3: 0, E5M2: 1, E2M3: 3, E3M2: 4, E2M1: 5}
_PACKED_CODE = 1


@dataclass(frozen=True)
class Kind:
    """One form of tcgen05.mma."""

    name: str
    bits: int  # that an element takes in shared memory
    block: int = 0  # elements for each scale that the instruction applies; 0 if it applies none

    @property
    def qualifiers(self) -> str:
        """`.scale_vec` gives the same machine code as `.block16` and `.block32`, which NVRTC 12.8 lacks."""
        if not self.block:
            return f"kind::{self.name}"
        return f"kind::{self.name}.block_scale.scale_vec::{8 * STEP_BYTES // self.bits // self.block}X"

    @property
    def tile_k(self) -> int:
        return 8 * ROW_BYTES // self.bits


def kind_for(a: Format, w: Format) -> Kind | None:
    """The instruction that multiplies these formats, if there is one."""
    if a == w and a in PACKED_KINDS:
        return Kind(PACKED_KINDS[a], 4, a.group_k)
    if all((x.scale, x.group_rows, x.group_k) == (E8M0, 1, 32) for x in (a, w)):
        return Kind("mxf8f6f4", 8, 32)
    if all(x.element.bits == 8 and x.scale == FP32 and x.group_k in (0, PROMOTION) for x in (a, w)):
        return Kind("f8f6f4", 8)
    return None


@dataclass(frozen=True)
class Pipeline:
    """What one kernel keeps where, in shared memory and in tensor memory."""

    recipe: Recipe
    tiling: Tiling
    kind: Kind
    target: Target

    @property
    def promotes(self) -> bool:
        """Whether each K tile's sums leave tensor memory, to be scaled and added in registers."""
        return not self.kind.block and any(side.format.scaled_along_k for side in self.recipe.sides)

    @property
    def columns_share_scale(self) -> bool:
        """Whether a tile always lies within one group of W's rows."""
        w = self.recipe.w
        return w.format.group_rows % self.tiling.n == 0 and not w.cut

    def is_padded(self, side: Side) -> bool:
        """Whether TMA spreads this operand's elements out on their way to shared memory."""
        return side.format.element.bits < self.kind.bits

    @property
    def loaded_bytes(self) -> int:
        """Of one stage's elements, as barriers count them: without padding."""
        a, w = self.recipe.a.format.element, self.recipe.w.format.element
        return self.tiling.m * a.bytes_for(self.tiling.k) + self.tiling.n * w.bytes_for(self.tiling.k)

    @property
    def scale_tiles(self) -> int:
        """In one stage. Each takes four columns of tensor memory."""
        if not self.kind.block:
            return 0
        return (self.tiling.m + self.tiling.n) // LANES * (self.tiling.k // (4 * self.kind.block))

    @property
    def stage_bytes(self) -> int:
        return round_up((self.tiling.m + self.tiling.n) * ROW_BYTES + self.scale_tiles * SCALE_TILE_BYTES, 1024)

    @property
    def stages(self) -> int:
        return min(MAX_STAGES, (self.target.shared_bytes - STAGING_BYTES - BARRIER_BYTES) // self.stage_bytes)

    @property
    def slots(self) -> int:
        """Tiles of sums that tensor memory holds beside every stage's scales."""
        return min(MAX_SLOTS, (COLUMNS - 4 * self.scale_tiles * self.stages) // self.tiling.n)

    @property
    def barriers_offset(self) -> int:
        return self.stages * self.stage_bytes + STAGING_BYTES

    @property
    def scale_warps(self) -> int:
        """They take turns. With more of them than stages, one could mistake an earlier phase for its own."""
        return min(MAX_SCALE_WARPS, self.stages) if self.kind.block else 0

    @property
    def instruction(self) -> int:
        """The instruction descriptor for K-major operands, with scales from byte 0. docs/gpus.md lists the fields."""
        a, w = (_PACKED_CODE if self.kind.bits == 4 else _ELEMENT_CODES[s.format.element] for s in self.recipe.sides)
        common = a << 7 | w << 10 | self.tiling.n >> 3 << 17 | self.tiling.m >> 4 << 24
        if self.kind.block:
            return common | (self.recipe.a.format.scale == E8M0) << 23
        return common | 1 << 4  # the sums are fp32


def _needs_copy(pipeline: Pipeline, side: Side, matrix: PlacedOperand) -> bool:
    if not pipeline.is_padded(side) or not matrix.k:
        return not passes.tma_can_read(matrix)
    strides = matrix.data.row_stride * (matrix.rows > 1), matrix.data.batch_stride * (matrix.batch > 1)
    return matrix.k % pipeline.tiling.k != 0 or not matrix.data.pointer.aligned(PADDED_ALIGN, *strides)


def _tensor_map(program: Program, pipeline: Pipeline, side: Side, matrix: PlacedOperand) -> TensorMap:
    """The operand as TMA reads it, after a copy if it cannot be read in place."""
    rows = getattr(pipeline.tiling, side.axis)
    if not pipeline.is_padded(side) or not matrix.k:
        return operand_map(passes.align(program, matrix), ROW_BYTES, rows)
    element, k = matrix.format.element, round_up(matrix.k, pipeline.tiling.k)
    if _needs_copy(pipeline, side, matrix):
        matrix = passes.copy_rows(program, matrix, element.bytes_for(k))
    row_stride = matrix.data.row_stride if matrix.rows > 1 else element.bytes_for(k)
    strides = row_stride, matrix.data.batch_stride if matrix.batch > 1 else row_stride
    shape, box = (k, matrix.rows, matrix.batch), (pipeline.tiling.k, rows, 1)
    return TensorMap(matrix.data.pointer, f"u{element.bits}_padded", shape, strides, box, ROW_BYTES)


class Tcgen05:
    name = "tcgen05"

    def serves(self, problem: Problem, machine: Machine) -> bool:
        has_kind = kind_for(problem.a.format, problem.w.format) is not None
        return machine.target.tcgen05 and has_kind and problem.grouping != "k"

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        k = self._kind(problem).tile_k
        yield Tiling(self.name, LANES, 128, k, splits=2)
        yield Tiling(self.name, LANES, 256, k)
        if wide:
            yield from (Tiling(self.name, LANES, n, k, splits=2) for n in (32, 64, 192))

    def misfit(self, problem: Problem, machine: Machine, tiling: Tiling) -> str | None:
        pipeline = self._pipeline(problem, machine, tiling)
        step, most = LANES if pipeline.kind.block else 32, 128 if pipeline.promotes else 256
        if tiling.cluster > 1 or tiling.k_ways > 1 or tiling.variant:
            return "tcgen05 kernels have no clusters, K ways or variants"
        if tiling.m != LANES:
            return f"M must be {LANES}, the height of tensor memory"
        if tiling.n % step or tiling.n > most:
            return f"N must be a multiple of {step}, at most {most}"
        if tiling.k != pipeline.kind.tile_k:
            return f"K must be {pipeline.kind.tile_k}, which fills {ROW_BYTES} bytes of shared memory"
        return None

    def cost(self, problem: Problem, machine: Machine, tiling: Tiling) -> Cost:
        """From the rated speed of the tensor cores: nothing here was measured."""
        pipeline = self._pipeline(problem, machine, tiling)
        matrices = {side.name: getattr(problem, side.name) for side in pipeline.recipe.sides}
        copied = [s.name for s in pipeline.recipe.sides if _needs_copy(pipeline, s, matrices[s.name])]
        return Cost(
            step_cycles=2 * tiling.n,
            tile_cycles=500 if pipeline.slots > 1 else 12 * tiling.n,
            a_bits=problem.a.format.element.bits,
            w_bits=problem.w.format.element.bits,
            passes=len(copied),
            pass_bytes=sum(2 * x.batch * x.rows * x.row_bytes for x in map(matrices.__getitem__, copied)),
            copies_weights="w" in copied,
        )

    def emit(self, program: Program, problem: Problem, tiling: Tiling) -> None:
        pipeline = self._pipeline(problem, program.machine, tiling)
        args = matmul_args(problem, tiling)
        for side in pipeline.recipe.sides:
            matrix: PlacedOperand = getattr(problem, side.name)
            args[f"{side.name}_map"] = _tensor_map(program, pipeline, side, matrix)
            if pipeline.kind.block and side.swizzled:
                args[f"{side.name}_scale_in_tiles"] = int(matrix.scale.pointer.aligned(16, matrix.scale.batch_stride))
        program.launch(
            f"gemm_{pipeline.recipe.label}_{self.name}_{tiling.label}",
            "gemm/tcgen05/kernel.cu.j2",
            pipeline,
            args,
            grid=min(program.machine.sms, tiling.work_items(problem)),
            threads=32 * (6 + pipeline.scale_warps),
            shared=SharedMemory.of([Region("all", pipeline.barriers_offset + BARRIER_BYTES, "")]),
        )

    def _kind(self, problem: Problem) -> Kind:
        kind = kind_for(problem.a.format, problem.w.format)
        assert kind is not None
        return kind

    def _pipeline(self, problem: Problem, machine: Machine, tiling: Tiling) -> Pipeline:
        shape = Tiling(self.name, tiling.m, tiling.n, tiling.k)
        return Pipeline(Recipe.of(problem), shape, self._kind(problem), machine.target)


TCGEN05 = Tcgen05()
