"""The tcgen05 family of sm_100 and sm_103: TMA loads, and one thread accumulates in tensor memory."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mxgen.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, FP32, Element, Format, round_up
from mxgen.plan.gemm.config import MAY_SPLIT, Config
from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.decode import Scaling, as_stored
from mxgen.plan.gemm.families.mma.route import PACKED_KINDS, PROMOTION_K
from mxgen.plan.gemm.passes.align import align, copy_rows, needs_aligning
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes, KernelOperand, Signature
from mxgen.plan.gemm.tensor_maps import operand_map
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Program, TensorMap
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import FP8_TYPES, Machine, Target

LANES = 128  # of tensor memory, one for each row of a tile
COLUMNS = 512  # of tensor memory, 32 bits each
ROW_BYTES = 128  # of an operand's tile in shared memory: one span of the swizzle
MMA_BYTES = 32  # of each row, that one instruction multiplies
SCALE_TILE_BYTES = 512  # 128 rows of 4 scales
STAGING_BYTES = LANES * 33 * 4
BARRIER_BYTES = 256  # at most
MAX_STAGES = 8
MAX_ACCUMULATORS = 4
MAX_SCALE_WARPS = 4
PADDED_ALIGN = 32  # bytes, for the address and strides of the TMA types that put 16 elements in 16 bytes

_ELEMENT_CODES: dict[Element, int] = {E4M3: 0, E5M2: 1, E2M3: 3, E3M2: 4, E2M1: 5}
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
        return f"kind::{self.name}.block_scale.scale_vec::{8 * MMA_BYTES // self.bits // self.block}X"

    @property
    def tile_k(self) -> int:
        return 8 * ROW_BYTES // self.bits


def kind_for(a: Format, w: Format) -> Kind | None:
    """The instruction that multiplies these formats, if there is one."""
    if a == w and a in PACKED_KINDS:
        return Kind(PACKED_KINDS[a], 4, a.group_k)
    if all(x.element in _ELEMENT_CODES and (x.scale, x.group_rows, x.group_k) == (E8M0, 1, 32) for x in (a, w)):
        return Kind("mxf8f6f4", 8, 32)
    if all(x.element in FP8_TYPES and x.scale == FP32 and x.group_k in (0, PROMOTION_K) for x in (a, w)):
        return Kind("f8f6f4", 8)
    return None


@dataclass(frozen=True)
class Tcgen05Kernel:
    """What one kernel keeps where, in shared memory and in tensor memory."""

    signature: Signature
    config: Config
    kind: Kind
    target: Target

    @property
    def promotes(self) -> bool:
        """Whether each K tile's product leaves tensor memory, to be scaled and added in registers."""
        return any(operand.decode.scaling == "accumulator" for operand in self.signature.operands)

    @property
    def scales_by_column(self) -> bool:
        """Whether a promotion needs a scale for each column: a tile may meet several groups of W's rows."""
        w = self.signature.w
        return w.format.scaled_along_k and bool(w.format.group_rows % self.config.n or w.cut)

    @property
    def swizzled_operands(self) -> list[KernelOperand]:
        return [operand for operand in self.signature.operands if operand.swizzled]

    def is_padded(self, operand: KernelOperand) -> bool:
        """Whether TMA spreads this operand's elements out on their way to shared memory."""
        return operand.format.element.bits < self.kind.bits

    @property
    def loaded_bytes(self) -> int:
        """Of one stage's elements, as barriers count them: without padding."""
        a, w = self.signature.a.format.element, self.signature.w.format.element
        return self.config.m * a.bytes_for(self.config.k) + self.config.n * w.bytes_for(self.config.k)

    @property
    def scale_tiles(self) -> int:
        """In one stage. Each takes four columns of tensor memory."""
        if not self.kind.block:
            return 0
        return (self.config.m + self.config.n) // LANES * (self.config.k // (4 * self.kind.block))

    @property
    def stage_bytes(self) -> int:
        return round_up((self.config.m + self.config.n) * ROW_BYTES + self.scale_tiles * SCALE_TILE_BYTES, 1024)

    @property
    def stages(self) -> int:
        return self.config.stages or self.most_stages

    @property
    def most_stages(self) -> int:
        return min(MAX_STAGES, (self.target.shared_bytes - STAGING_BYTES - BARRIER_BYTES) // self.stage_bytes)

    @property
    def accumulators(self) -> int:
        """Accumulators that tensor memory holds beside every stage's scales."""
        return min(MAX_ACCUMULATORS, (COLUMNS - 4 * self.scale_tiles * self.stages) // self.config.n)

    @property
    def shared(self) -> SharedMemory:
        scales = " and their scales" * bool(self.kind.block)
        return SharedMemory.of(
            [
                Region("stages", self.stages * self.stage_bytes, f"{self.stages} stages of both operands{scales}"),
                Region("staging", STAGING_BYTES, "32 columns of the accumulator, on their way to the epilogue"),
                Region(
                    "barriers", 16 * (self.stages + self.accumulators), "full and empty for stages, then accumulators"
                ),
                Region("tmem_address", 4, "where the tensor memory was allocated"),
            ]
        )

    @property
    def scale_warps(self) -> int:
        """They take turns. With more of them than stages, one could mistake an earlier phase for its own."""
        return min(MAX_SCALE_WARPS, self.stages) if self.kind.block else 0

    @property
    def instruction(self) -> int:
        """The instruction descriptor for K-major operands, with scales from byte 0. docs/gpus.md lists the fields."""
        a, w = (
            _PACKED_CODE if self.kind.bits == 4 else _ELEMENT_CODES[s.format.element] for s in self.signature.operands
        )
        common = a << 7 | w << 10 | self.config.n >> 3 << 17 | self.config.m >> 4 << 24
        if self.kind.block:
            return common | (self.signature.a.format.scale == E8M0) << 23
        return common | 1 << 4  # the accumulator is fp32


def _needs_copy(kernel: Tcgen05Kernel, operand: KernelOperand, placed: PlacedOperand) -> bool:
    if not kernel.is_padded(operand) or not placed.k:
        return needs_aligning(placed)
    return placed.k % kernel.config.k != 0 or not placed.rows_start_on(PADDED_ALIGN)


def _tensor_map(program: Program, kernel: Tcgen05Kernel, operand: KernelOperand, placed: PlacedOperand) -> TensorMap:
    """The operand as TMA reads it, after a copy if it cannot be read in place."""
    rows = getattr(kernel.config, operand.axis)
    if not kernel.is_padded(operand) or not placed.k:
        return operand_map(align(program, placed), ROW_BYTES, rows)
    element, k = placed.format.element, round_up(placed.k, kernel.config.k)
    if _needs_copy(kernel, operand, placed):
        placed = copy_rows(program, placed, element.bytes_for(k))
    row_stride = placed.data.row_stride if placed.rows > 1 else element.bytes_for(k)
    strides = row_stride, placed.data.batch_stride if placed.batch > 1 else row_stride
    shape, box = (k, placed.rows, placed.batch), (kernel.config.k, rows, 1)
    return TensorMap(placed.data.pointer, f"u{element.bits}_padded", shape, strides, box, ROW_BYTES)


class Tcgen05Family:
    name = "tcgen05"
    config_type = Config  # it has no choices beside the tile
    orders_output = False

    def serves(self, problem: Problem, machine: Machine) -> bool:
        has_kind = kind_for(problem.a.format, problem.w.format) is not None
        return machine.target.tcgen05 and has_kind and problem.grouping != "k"

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Config]:
        k = self._kind(problem).tile_k
        yield Config(self.name, LANES, 128, k, split_k=MAY_SPLIT)
        yield Config(self.name, LANES, 256, k)
        if wide:
            yield from (Config(self.name, LANES, n, k, split_k=MAY_SPLIT) for n in (32, 64, 192))

    def decodes(self, problem: Problem, machine: Machine, config: Config) -> Decodes:
        scaling: Scaling = "instruction" if self._kind(problem).block else "accumulator"
        return {name: as_stored(operand.format, scaling) for name, operand in problem.operands.items()}

    def misfit(self, problem: Problem, machine: Machine, config: Config) -> str | None:
        kernel = self._kernel(problem, machine, config)
        step, most = LANES if kernel.kind.block else 32, 128 if kernel.promotes else 256
        if kernel.signature.epilogue.adjacent_columns > 1:
            return "its epilogue takes one column at a time"
        if config.m != LANES:
            return f"M must be {LANES}, the height of tensor memory"
        if config.n % step or config.n > most:
            return f"N must be a multiple of {step}, at most {most}"
        if config.k != kernel.kind.tile_k:
            return f"K must be {kernel.kind.tile_k}, which fills {ROW_BYTES} bytes of shared memory"
        if kernel.stages > kernel.most_stages:
            return f"it has room for {kernel.most_stages} stages"
        return None

    def cost(self, problem: Problem, machine: Machine, config: Config) -> Cost:
        """From the rated speed of the tensor cores: nothing here was measured."""
        kernel = self._kernel(problem, machine, config)
        stored = problem.operands
        copied = [each.name for each in kernel.signature.operands if _needs_copy(kernel, each, stored[each.name])]
        return Cost(
            iteration_cycles=2 * config.n,
            tile_cycles=500 if kernel.accumulators > 1 else 12 * config.n,
            a_bits=problem.a.format.element.bits,
            w_bits=problem.w.format.element.bits,
            passes=len(copied),
            pass_bytes=sum(2 * stored[name].nbytes for name in copied),
            copies_weights="w" in copied,
        )

    def emit(self, program: Program, problem: Problem, config: Config) -> None:
        kernel = self._kernel(problem, program.machine, config)
        args = kernel.signature.args(problem, config)
        for operand in kernel.signature.operands:
            placed = problem.operands[operand.name]
            args[f"{operand.name}_map"] = _tensor_map(program, kernel, operand, placed)
            if kernel.kind.block and operand.swizzled:
                args[f"{operand.name}_scale_in_tiles"] = int(
                    placed.scale.pointer.aligned(16, placed.scale.batch_stride)
                )
        program.launch(
            f"gemm_{kernel.signature.label}_{self.name}_{config.label}",
            "gemm/tcgen05/kernel.cu.j2",
            kernel,
            args,
            grid=min(program.machine.sms, config.work_items(problem)),
            threads=32 * (6 + kernel.scale_warps),
            shared=kernel.shared,
        )

    def _kind(self, problem: Problem) -> Kind:
        kind = kind_for(problem.a.format, problem.w.format)
        assert kind is not None
        return kind

    def _kernel(self, problem: Problem, machine: Machine, config: Config) -> Tcgen05Kernel:
        signature = Signature.of(problem, self.decodes(problem, machine, config))
        return Tcgen05Kernel(signature, config.unsplit, self._kind(problem), machine.target)


TCGEN05 = Tcgen05Family()
