"""One Hopper matmul kernel: its parts, and how they share out registers and shared memory."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from mxgen.formats import round_up
from mxgen.plan.gemm.decode import pair_table_region
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.families.wgmma.main_loop import Consumers, MainLoop, suits_mma_sync
from mxgen.plan.gemm.families.wgmma.output import (
    OutputChunks,
    OutputCodes,
    OutputDirect,
    OutputValues,
    buffers_whole_tile,
    quantized_output,
)
from mxgen.plan.gemm.families.wgmma.stage import Stage
from mxgen.plan.gemm.lookup import Lookup
from mxgen.plan.gemm.passes.convert import Conversion
from mxgen.plan.gemm.signature import KernelOperand, Signature
from mxgen.plan.shared_memory import Region, SharedMemory

WARPGROUP = 128
REGISTER_FILE = 65536
MAX_STAGES = 12
STAGE_BARRIER_BYTES = 16
TILE_BARRIER_BYTES = 32
NEXT_TILE_WORDS = 8
LARGE_TILE = 128 * 128
DIRECT_ROWS = 64  # up to which outputs may go straight from the registers
CONVERTER_REGISTERS = 120  # for the producer warpgroup, when it also converts operands
GATHERING_PRODUCERS = 3  # warps that take turns at filling stages, when TMA does not bring all that those hold

PRODUCER_REGISTERS = {1: 56, 2: 40, 3: 56, 4: 64}
"""What the producer warpgroup keeps, by the number of consumers."""


@dataclass(frozen=True)
class WgmmaKernel:
    """What gemm/wgmma/kernel is rendered from."""

    signature: Signature
    config: WgmmaConfig
    fast_accum: bool
    stage: Stage
    consumers: Consumers
    loop: MainLoop
    output: OutputChunks | OutputCodes | OutputDirect | OutputValues
    shared_limit: int
    staged_input: str = ""  # the epilogue's input that TMA brings to the output's buffers
    overlapped: Conversion | None = None  # what the producer warpgroup's spare warps do
    marked: tuple[KernelOperand, ...] = ()  # whose rows a shift may have marked
    redoes: Conversion | None = None  # it follows the FP8 kernel: if rows are marked, it does this and then their tiles
    only_marked: bool = False  # of those tiles, it stores only the marked rows' outputs, so that no other row changes

    @property
    def name(self) -> str:
        instruction = "tma" if self.config.mma_sync else "wgmma"
        converts = self.overlapped or self.redoes
        stored = [f"{each.name}_{each.label}" for each in converts.operands] if converts else []
        parts = ["redo" if self.redoes else "gemm", self.signature.label, instruction, self.config.label, *stored]
        parts += [f"marked_{''.join(each.name for each in self.marked)}"] * bool(self.marked)
        parts += ["only_marked"] * self.only_marked + ["summed"] * self.signature.w.decode.scales_sums
        parts += ["fast_accum"] * self.fast_accum + [f"staged_{self.staged_input}"] * bool(self.staged_input)
        parts += ["in_pieces"] * self.stage.w.in_pieces
        return "_".join(parts + ["bulk_scales" for each in self.stage.scales if each.in_bulk])

    @property
    def widths(self) -> list[int]:
        """Of wgmma. A fitted tile takes the least that covers its rows."""
        right = self.stage.right
        return [*range(right.row_step, right.rows, right.row_step), right.rows] if right.fitted else [self.loop.mma_n]

    @property
    def _has_large_tiles(self) -> bool:
        """Whether all consumers end a large tile together, so that the tensor cores idle until they start the next."""
        config = self.config
        plain = not (self.loop.left_in_registers or self.stage.right.fitted or config.ping_pong)
        return plain and config.m * config.n >= LARGE_TILE

    @property
    def _hurries_between_tiles(self) -> bool:
        """That takes registers, which an expression or a cast cannot spare."""
        return self._has_large_tiles and not self.signature.epilogue.work

    @property
    def hands_over_tiles(self) -> bool:
        """Whether the warp that brings a tile's terms also finds the next tile for the consumers."""
        if self.stage.right.fitted:
            return not self.config.ping_pong
        return self._hurries_between_tiles and self.signature.grouping in ("batch", "m") and not self.config.stream_k

    @property
    def hands_over_outputs(self) -> bool:
        """Whether that warp also starts the stores, so that consumers need no barrier of their own."""
        buffered = isinstance(self.output, OutputChunks) and self.output.stored_together
        return self._has_large_tiles and buffered and not self.staged_input

    @property
    def keeps_addresses(self) -> bool:
        """Whether consumers hold their places in a stage, as finding them again would delay each promoted product."""
        return self.loop.kind == "promoted" and not self.loop.left_in_registers

    @property
    def peels_first_stage(self) -> bool:
        """Whether a tile's first products set the accumulator, which then needs no zeros."""
        return self.keeps_addresses and self._hurries_between_tiles

    @property
    def clears_other_groups(self) -> bool:
        """Whether a stage may hold parts of several groups. With scales along K, groups end where stages do."""
        return self.signature.grouping == "k" and not self.stage.scales

    @property
    def uses_stmatrix(self) -> bool:
        chunks = self.output
        return isinstance(chunks, OutputChunks) and chunks.suits_stmatrix and not self.signature.epilogue.order

    @property
    def skips_terms(self) -> bool:
        """Whether a call with no bias and no global scales spares the epilogue's first step, as all factors are 1."""
        epilogue = self.signature.epilogue
        by_row = any(each.format.scale and each.decode.scaling == "epilogue" for each in self.signature.operands)
        worthwhile = bool(epilogue.work) or (self._has_large_tiles and epilogue.finishes)
        return worthwhile and not by_row and not epilogue.deferred_exponent

    @property
    def loads_matrices(self) -> bool:
        """Whether consumers read a matrix input straight from global memory."""
        return any(name != self.staged_input for name in self.signature.epilogue.inputs_of("matrix"))

    # Warps and registers.

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers.count + 1)

    @property
    def producer_warps(self) -> int:
        gathers = self.stage.gathered_scales and not self.stage.merges_scales
        return GATHERING_PRODUCERS if gathers or self.stage.w.in_pieces else 1

    @property
    def filling_arrivals(self) -> int:
        """At a stage's full barrier: one for TMA, and those of the warps that stage more, or of their lanes."""
        for_scales = 2 if self.stage.merges_scales else 32 if self.stage.gathered_scales else 0
        return 1 + for_scales + 32 * self.stage.w.in_pieces

    @property
    def producer_fences(self) -> bool:
        """Whether it runs a stage's proxy fence, once for all consumers. That would wait for any loads of its own."""
        return self.loop.left == "by_blocks" and not self.stage.gathered_scales and self.config.cluster == 1

    @property
    def releasing_lanes(self) -> int:
        """In each warp. Where all of them read a stage's scales, all signal, unless that means 32 remote signals."""
        return 32 if self.stage.gathered_scales and self.config.cluster == 1 else 1

    @property
    def launch_registers(self) -> int:
        return REGISTER_FILE // self.threads // 8 * 8

    @property
    def registers(self) -> tuple[int, int]:
        """For each producer thread and each consumer thread."""
        even, consumers = min(self.launch_registers, 248), self.consumers.count
        epilogue = self.signature.epilogue
        margin = 48 if epilogue.divides or epilogue.work else 24
        if self.loop.registers + margin <= even or consumers == 1:
            return even, even
        producer = PRODUCER_REGISTERS[consumers]
        busy = self.stage.gathered_scales or self.stage.w.in_pieces or self.hands_over_tiles
        if busy and self.loop.registers <= 216 and self.loop.in_flight == 1:
            producer = max(producer, 56)
        if self.config.overlap:
            producer = CONVERTER_REGISTERS
        return producer, (even * (consumers + 1) - producer) // consumers // 8 * 8

    @property
    def unrolls_promotions(self) -> bool:
        """Unrolled, promotions load their scales ahead, which takes registers."""
        promotions = self.loop.slice_k // self.loop.commit_k
        return promotions == 1 or (promotions <= 4 and self.loop.registers + 24 <= self.registers[1])

    # Shared memory.

    def _shared(self, stages: int, output_bytes: int) -> SharedMemory:
        config, epilogue, tiles = self.config, self.signature.epilogue, self.consumers.concurrent_tiles
        terms = len(epilogue.row_terms + epilogue.inputs_of("row")) * config.m + len(epilogue.column_terms) * config.n
        terms += len(epilogue.inputs_of("column")) * config.n // epilogue.columns_per_output
        terms += NEXT_TILE_WORDS * self.hands_over_tiles
        staged = self.output.consumers * self.output.buffers if isinstance(self.output, OutputChunks) else 0
        tables = lookup.tables + 1 if isinstance(lookup := self.signature.w.decode, Lookup) else 0
        order = ", and the order of ping-pong" * config.ping_pong
        return SharedMemory.of(
            [
                Region(
                    "stages", stages * self.stage.box_bytes, f"{stages} stages of both operands, as TMA writes them"
                ),
                Region("outputs", output_bytes, f"outputs on their way to {'the cast' if epilogue.cast else 'TMA'}"),
                Region("partials", 4 * (config.k_slices - 1) * config.m * config.n, "accumulators of the K slices"),
                Region("scales", stages * self.stage.scale_bytes, "each stage's scales"),
                Region("tables", round_up(8 * tables, 16), "FP4's magnitudes as e4m3, under each scale of the window"),
                pair_table_region(self.signature.w.decode),
                Region("terms", 4 * terms * tiles, "what the epilogue needs for each row and column"),
                Region("tile_barriers", TILE_BARRIER_BYTES * tiles, f"full and empty for the terms{order}"),
                Region("input_barriers", 8 * staged * bool(self.staged_input), "full for each buffer of outputs"),
                Region("barriers", STAGE_BARRIER_BYTES * stages, "full and empty for each stage"),
            ]
        )

    def stages_beside(self, output_bytes: int) -> int:
        room = self.shared_limit - self._shared(0, output_bytes).nbytes
        return min(MAX_STAGES, room // (self.stage.box_bytes + self.stage.scale_bytes + STAGE_BARRIER_BYTES))

    @functools.cached_property
    def stages(self) -> int:
        return self.config.stages or self.stages_beside(self.output.nbytes)

    @functools.cached_property
    def shared(self) -> SharedMemory:
        return self._shared(self.stages, self.output.nbytes)

    @property
    def _orders_output(self) -> bool:
        """Outputs change places on their way through shared memory: within a chunk, or within a group that is cast."""
        epilogue, output = self.signature.epilogue, self.output
        if epilogue.order is None:
            return True
        if not self.stage.swap_ab or epilogue.inputs:
            return False
        if isinstance(output, OutputDirect):
            return epilogue.order.span <= 32
        if isinstance(output, OutputChunks):
            return output.n % epilogue.order.span == 0
        in_fours = all(epilogue.order.place_of(k) == k for k in range(4))
        return bool(in_fours and epilogue.cast and epilogue.cast.format.group_k == epilogue.order.span)

    @functools.cached_property
    def misfit(self) -> str | None:
        config, loop, consumers = self.config, self.loop, self.consumers
        left, right = self.stage.operands
        if left.rows not in (64, 128, 192, 256):
            return f"its {left.operand.axis.upper()} must be 64, 128, 192 or 256"
        least = 8 if self.stage.swap_ab else 16
        if right.rows > 256 or loop.mma_n % least:
            multiple = least * (right.rows // loop.mma_n)
            return f"its {right.operand.axis.upper()} must be a multiple of {multiple}, up to 256"
        if loop.slice_k % (4 * loop.mma_k) or config.k & (config.k - 1):
            return f"its K must be a power of two, at least {4 * loop.mma_k * config.k_slices}"
        if self.stage.raw_scales and loop.slice_k < 128:
            return f"its K must be at least {128 * config.k_slices}"
        if self.signature.grouping == "k" and any(each.operand.format.group_k % config.k for each in self.stage.scales):
            return "where offsets cut K, its K must divide the groups of scales"
        in_place = not loop.promotion_k and not loop.left_in_registers
        if config.ping_pong and (not in_place or config.stream_k):
            return "ping-pong needs an accumulator that stays in the tensor cores, and whole tiles"
        if self.stage.w.in_pieces and (self.stage.w.sharers > 1 or self.stage.merges_scales):
            return "cp.async needs all three producer warps, and cannot share W"
        if config.mma_sync and not (suits_mma_sync(self.signature) and consumers.mmas_m <= 2):
            return "mma.sync serves weights that become 16 bits in registers, at most 128 rows of them in a warpgroup"
        if config.overlap and not (in_place and consumers.count == 2):
            return "only an accumulator that stays in the tensor cores leaves the time and the registers to convert"
        if self.stage.w.gated and (config.n % 32 or config.overlap or (left.gated and not loop.left_in_registers)):
            return "a gate needs N in multiples of 32, no overlap, and W on the right or in registers"
        if self.stage.w.gated and self.stage.w.sharers > 2:
            return "with a gate, at most two blocks can share W"
        if reason := self.signature.epilogue.misfit(config.n, self.signature.grouping):
            return reason
        if not self._orders_output:
            return "it cannot write these outputs in another order"
        if consumers.count > 4:
            return "it needs more than four consumer warpgroups"
        if any(each.rows % (8 * each.sharers) for each in (left, right)):
            return "each block of the cluster must fetch a multiple of 8 rows"
        if loop.mma_n // 2 + 32 > self.launch_registers:
            return "one wgmma's accumulator must fit in the registers that a thread starts with"
        addresses = 16 * (consumers.mmas_m - 1) * self.loads_matrices  # of the further rows of a matrix input
        if (needed := loop.registers + addresses) > self.registers[1]:
            return f"it needs {needed} registers a thread, and there are {self.registers[1]}"
        fewest, most = max(2, self.producer_warps), self.stages_beside(self.output.nbytes)
        if most < fewest:
            return f"{fewest} stages of it do not fit in {self.shared_limit} bytes of shared memory"
        if self.stages < fewest:
            return f"each of its {fewest} producer warps needs a stage"
        if self.stages > most:
            return f"it has room for {most} stages"
        return None


@functools.lru_cache(maxsize=4096)
def plan_kernel(
    signature: Signature,
    config: WgmmaConfig,
    fast_accum: bool,
    shared_limit: int,
    staged_input: str,
    scale_tiles: bool,
    in_pieces: bool,
) -> WgmmaKernel:
    """It may not fit: see `misfit`."""
    stage = Stage.of(signature, config, scale_tiles, in_pieces)
    number, cast = signature.epilogue.out, signature.epilogue.cast
    consumers, loop = Consumers.of(stage, config), MainLoop.of(signature, config, stage, fast_accum)
    chunks = OutputChunks.of(number, stage, consumers, loop)
    kernel = WgmmaKernel(signature, config, fast_accum, stage, consumers, loop, chunks, shared_limit, staged_input)
    if cast:
        return replace(kernel, output=quantized_output(cast.format, stage, consumers))
    # A gate's outputs would go to shared memory one by one, so nothing is gained there for any number of rows.
    if (stage.right.fitted or signature.w.decode.k_order) and (config.m <= DIRECT_ROWS or stage.w.gated):
        return replace(kernel, output=OutputDirect(), staged_input="")

    # Half-size chunks may make room for a stage that a short pipeline needs.
    one_each = chunks.consumers * chunks.chunk_bytes
    tight = kernel.stages_beside(2 * one_each) < min(kernel.stages_beside(one_each), 5)
    if tight and not buffers_whole_tile(number, stage, loop):
        return replace(kernel, output=OutputChunks.of(number, stage, consumers, loop, halved=True))
    return kernel
