"""What decides the source of a quantising kernel. amax is the largest magnitude of a group."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal

from mxgen.formats import BF16, E4M3, E8M0, WHOLE, Format, Number
from mxgen.plan.k_order import KOrder
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import NARROW_TYPES

TILE = 128
THREADS, MOST_THREADS = 256, 1024
PARTIALS_BYTES = 128  # a double for each warp, or a word in a wide block. It keeps a tile behind them aligned

RAGGED_FROM = 2**17
"""The elements from which a cast of unaligned rows is worth a kernel of its own. The usual one serves any, slowly."""

RAGGED_LANES = 8  # the fewest that share a row there

Direction = Literal["rowwise", "colwise"]
"""Whether an output's groups run along the rows that the kernel reads, or down their columns."""

Rounding = Literal["cvt", "software", "stochastic"]
"""As templates/elements/encode.cu.j2 takes it."""

AmaxSource = Literal["measured", "row", "tile", "square", "lanes", "search"]
"""Where a group's amax comes from: an earlier kernel, or a reduction over the threads of a row, over the whole tile,
over a 16x16 square, or over neighbouring lanes. A search starts from the last, and picks a multiple of it."""

Sweep = Literal["sum_of_squares", "row_amax", "measure", "cast"]
"""One pass of the row kernel over the elements that a thread has."""


@dataclass(frozen=True)
class CastOutput:
    direction: Direction
    hadamard: bool

    @property
    def colwise(self) -> bool:
        return self.direction == "colwise"


@dataclass(frozen=True)
class CastConfig:
    """What the row kernel and the tile kernel have in common."""

    source: Number
    format: Format
    outputs: tuple[CastOutput, ...]
    prologue: str | None
    measured: bool  # the groups' amax come from a kernel of their own
    tuned: bool  # tuned on Hopper, where ptxas may save registers to fit more blocks. Elsewhere that can spill
    ragged: bool = False  # output rows that are not aligned are shifted in registers, and not stored byte by byte
    shifts_loads: bool = False  # so are those of the inputs, which takes more registers
    measuring: bool = False  # this is that kernel, or the one for a global scale. It takes none of the fields below
    scale_layout: str = "plain"
    scale_rounding: str | None = None
    rounding: Rounding = "software"
    square_blocks: bool = False
    scale_search: bool = False
    k_order: KOrder | None = None  # of the codes, for the matmul that reads them next
    partials_bytes: ClassVar[int] = PARTIALS_BYTES

    @property
    def swizzled(self) -> bool:
        return self.scale_layout != "plain"

    @property
    def codes_apart(self) -> bool:
        """Whether codes are stored in a step of their own, which is the same at the edges of a matrix."""
        return self.ragged or self.k_order is not None

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def rounds_in_bf16(self) -> bool:
        """Whether loaded elements are rounded two at a time, which is exact under a scale that is a power of two."""
        exact = self.source == BF16 and self.format.scale == E8M0 and self.format.element.bits < 8
        return exact and self.rounding == "software" and isinstance(self.format.element, Number)

    @property
    def has_global_scale(self) -> bool:
        return self.format.scale == E4M3

    @property
    def has_hadamard(self) -> bool:
        return any(output.hadamard for output in self.outputs)

    @property
    def casts_computed(self) -> bool:
        """Whether some output takes fp32 values that the kernel computes."""
        return self.prologue is not None or self.has_hadamard

    @property
    def casts_loaded(self) -> bool:
        """Whether some output takes the elements as they were loaded."""
        return self.prologue is None and not all(output.hadamard for output in self.outputs)

    @property
    def amax_from(self) -> AmaxSource:
        if self.measured:
            return "measured"
        if self.format.group_k == WHOLE:
            return "row"
        if self.format.group_rows == TILE:
            return "tile"
        if self.scale_search:
            return "search"
        return "square" if self.square_blocks else "lanes"

    @property
    def measured_by_row(self) -> bool:
        return self.measured and self.format.group_rows != WHOLE

    @property
    def measured_by_matrix(self) -> bool:
        return self.measured and self.format.group_rows == WHOLE

    @property
    def min_blocks(self) -> int | None:
        """For each SM, in the launch bounds."""
        return None if self.tuned else 2

    def name(self, *kernel: str | bool) -> str:
        optional_cvt = self.rounding == "cvt" and self.format.element in NARROW_TYPES  # portable kernels go without
        words = ["measure_amax" if self.measuring else "quantize", self.prologue, self.source.name]
        words += ["for" if self.measuring else "to", self.format.label, self.scale_rounding]
        words.append(self.k_order.name if self.k_order else None)
        flags = {
            "swizzled": self.swizzled,
            "stochastic": self.stochastic,
            "square_blocks": self.square_blocks,
            "search": self.scale_search,
            "cvt": optional_cvt,
            "ragged": self.ragged,
            "unaligned": self.shifts_loads,
        }
        words += [word for word, present in flags.items() if present]
        return "_".join(str(word) for word in (*words, *kernel) if word)


@dataclass(frozen=True)
class CastRowsConfig:
    cast: CastConfig
    runs: int  # for each thread
    interior: bool = False  # rows are aligned, one chunk of whole runs, and have no padding behind their scales
    wide_block: int | None = None  # its threads, where a row that it holds needs more than usual

    @property
    def name(self) -> str:
        threads = self.wide_block and f"{self.wide_block}_threads"
        return self.cast.name(
            "rows", self.interior and "interior", threads or False, self.cast.has_hadamard and "hadamard"
        )

    @property
    def holds_values(self) -> bool:
        """Whether it computes the prologue once for all its sweeps."""
        return self.interior and self.cast.prologue == "swiglu"

    @property
    def min_blocks(self) -> int | None:
        return MOST_THREADS // (self.wide_block or THREADS) if self.holds_values else self.cast.min_blocks

    @property
    def sweeps(self) -> tuple[Sweep, ...]:
        first: tuple[Sweep, ...] = ("sum_of_squares",) if self.cast.prologue == "rmsnorm" else ()
        if self.cast.measuring:
            return (*first, "measure")
        return (*first, "row_amax", "cast") if self.cast.amax_from == "row" else (*first, "cast")

    @property
    def whole_rows(self) -> bool:
        """Whether a block goes through its rows from end to end, since a sweep needs all of the one before."""
        return len(self.sweeps) > 1

    @property
    def shared(self) -> SharedMemory:
        return SharedMemory.of([_partials(True)] if self.whole_rows or self.cast.measuring else [])


@dataclass(frozen=True)
class CastTilesConfig:
    cast: CastConfig
    tile: ClassVar[int] = TILE

    @property
    def name(self) -> str:
        return self.cast.name("tiles", *(each.direction + "_hadamard" * each.hadamard for each in self.cast.outputs))

    @property
    def min_blocks(self) -> int | None:
        """Left to itself, ptxas spills some of the shifted loads to fit a fourth block."""
        return self.cast.min_blocks or (3 if self.cast.shifts_loads else None)

    @property
    def shared(self) -> SharedMemory:
        cast = self.cast
        reduces = (cast.measured_by_matrix or cast.has_global_scale) if cast.measuring else cast.amax_from == "tile"
        holds = f"{TILE}x{TILE} {cast.source.name} elements, in swizzled chunks of 16 bytes"
        return SharedMemory.of([_partials(reduces), Region("tile", cast.source.bytes_for(TILE * TILE), holds)])


def _partials(used: bool) -> Region:
    holds = "each warp's share of a reduction" if used else "nothing: this kernel has no reduction across warps"
    return Region("partials", PARTIALS_BYTES, holds)
