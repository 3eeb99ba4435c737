"""Plans a quantising cast.

Two kernels serve every cast. The row kernel reads runs of 16 elements straight into registers. The tile kernel puts
128x128 elements in shared memory, for casts that need more than one row at a time. Either can instead only measure:
that pass comes first when a scale depends on more elements than one block sees.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.errors import ArgumentError
from mxgen.formats import BF16, E4M3, E8M0, PRESETS, WHOLE, Format, Number, ceil_div, round_up
from mxgen.plan.cast.problem import RUN, Cast, Result, Source
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import INT_MAX, MAX_GRID, NULL, Argument, Long, Pointer, Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Machine

PROLOGUES = ("rmsnorm", "swiglu")
THREADS = 256
COMPUTING_THREADS = 64  # for casts with much arithmetic, whose warps end at different times
TILE = 128
TEAM_BYTES = 128  # shared memory in which warps combine their values; it keeps a tile behind it aligned
RUNS = 4  # of bf16 for each thread of the row kernel: eight 16-byte loads in flight
BANDS = {("along",): 1, ("across",): 128, ("along", "across"): 4}


@dataclass(frozen=True)
class Side:
    """One output of a kernel. Its groups run "along" the rows that the kernel reads, or "across" them."""

    name: str
    hadamard: bool


@dataclass(frozen=True)
class CastConfig:
    source: Number
    format: Format
    sides: tuple[Side, ...]
    swizzled: bool
    scale_rounding: str | None
    stochastic: bool
    square_blocks: bool
    prologue: str | None
    converts: bool  # an instruction of the target rounds to the element type
    rounds_pairs: bool  # else, bf16 arithmetic may round two elements at a time
    measured: bool  # the groups' largest magnitudes come from a pass of their own
    thrifty: bool  # lets ptxas save registers to fit more blocks. Outside the cases tuned on Hopper, that can spill
    measuring: bool = False  # this is that pass, or the one for a global scale
    runs: int = 0  # for each thread of the row kernel
    whole_rows: bool = False  # a block of the row kernel goes through its rows from end to end
    inner: bool = False  # and it meets no edge
    team_bytes: int = TEAM_BYTES

    def name(self, kernel: str) -> str:
        words: list[str | bool | None] = ["measure" if self.measuring else "quantize", self.prologue]
        words += [self.source.name, "to", self.format.name]
        words += [self.scale_rounding, self.swizzled and "swizzled", self.stochastic and "stochastic"]
        words += [self.square_blocks and "square", self.converts and self.format.element.bits < 8 and "cvt", kernel]
        words += [self.inner and "inner"]
        words += [side.name * (kernel == "tiles") + "_hadamard" * side.hadamard for side in self.sides]
        return "_".join(str(word).strip("_") for word in words if word)


@dataclass(frozen=True)
class _Output:
    """A result, and the scratch words that hold the fp32 bits of the magnitudes measured for it."""

    side: str
    result: Result
    group_largest: Pointer = NULL
    finite_largest: Pointer = NULL


def check_prologue(prologue: str | None, format: Format) -> None:
    if prologue is not None and prologue not in PROLOGUES:
        raise ArgumentError(f"prologue: got {prologue!r}, expected one of {', '.join(PROLOGUES)}")
    if prologue and format.group_rows == TILE:
        raise ArgumentError(
            f"format: got {format.name}, expected groups within a row, or one per tensor, for {prologue}"
        )


def plan_quantize(cast: Cast, machine: Machine) -> Program:
    program, matrix = Program(machine), cast.result.matrix
    check_prologue(cast.prologue, matrix.format)
    if cast.groups is None:
        _add_cast(program, _as_one_matrix(cast))
        return program
    plain = PlainScales.scratch(program, matrix.rows, matrix.scale_columns)
    staged = replace(matrix, scale=plain.view, scale_layout="plain")
    _add_cast(program, replace(cast, result=replace(cast.result, matrix=staged)))
    add_swizzle(program, plain, matrix.scale.pointer, groups=cast.groups, group_k=matrix.format.group_k)
    return program


def _as_one_matrix(cast: Cast) -> Cast:
    """Joins a stack into one tall matrix where nothing tells the two apart, so that short matrices fill blocks."""
    x, matrix = cast.x, cast.result.matrix
    rows, sources = x.batch * x.rows, [x, cast.other] if cast.other else [x]
    per_matrix = matrix.global_scale.batch_stride != matrix.global_scale.row_stride * x.rows
    per_matrix |= matrix.swizzled or matrix.format.group_rows != 1 or cast.square_blocks
    if x.batch == 1 or x.stack[0] > 1 or per_matrix or cast.transposed or rows > INT_MAX // 2:
        return cast
    if x.rows > 1 and any(each.stack_strides[1] != x.rows * each.row_stride for each in sources):
        return cast
    x, *other = (
        replace(each, rows=rows, row_stride=each.stack_strides[1] // each.rows, stack=(1, 1), stack_strides=(0, 0))
        for each in sources
    )
    result = replace(cast.result, matrix=replace(matrix, shape=(1, rows, matrix.k)))
    return replace(cast, x=x, other=other[0] if other else None, result=result)


def _add_cast(program: Program, cast: Cast) -> None:
    x, format = cast.x, cast.result.matrix.format
    results = {"along": cast.result, "across": cast.transposed}
    # Prologues, and a global scale for each row, are the row kernel's alone. It takes any strides.
    if x.column_major and not cast.prologue and not cast.result.matrix.global_scale.row_stride:
        x, results = x.transposed(), {"along": cast.transposed, "across": cast.result}
    tiled = results["across"] is not None or format.group_rows == TILE or cast.square_blocks
    measured = format.group_k == WHOLE and (tiled or format.group_rows == WHOLE)

    outputs = _reserve_maxima(program, [_Output(side, each) for side, each in results.items() if each], measured)
    converts = _converts(program.machine, format.element) and not cast.seed
    exact_in_bf16 = x.number == BF16 and format.scale == E8M0 and format.element.bits < 8 and not cast.seed
    tuned = program.machine.target.wgmma and x.number.bits == 16 and format in PRESETS.values()
    config = CastConfig(
        x.number,
        format,
        tuple(Side(output.side, output.result.hadamard is not None) for output in outputs),
        swizzled=cast.result.matrix.swizzled,
        scale_rounding=(cast.scale_rounding or "floor") if format.scale == E8M0 else None,
        stochastic=bool(cast.seed),
        square_blocks=cast.square_blocks,
        prologue=cast.prologue,
        converts=converts,
        rounds_pairs=exact_in_bf16 and not converts,
        measured=measured,
        thrifty=tuned and (format.scaled_along_k or not cast.prologue),
    )
    add_pass = _add_tiles if tiled else _add_rows
    if measured or cast.result.derive:
        bare = replace(config, swizzled=False, scale_rounding=None, stochastic=False, square_blocks=False)
        add_pass(program, cast, x, outputs, replace(bare, converts=False, measuring=True))
    add_pass(program, cast, x, outputs, config)


def _converts(machine: Machine, element: Number) -> bool:
    if element.bits == 8:
        return machine.target.fp8_convert
    return machine.target.narrow_convert and not machine.portable


def _reserve_maxima(program: Program, outputs: list[_Output], measured: bool) -> list[_Output]:
    """Gives each output the scratch words that it needs, and clears them all."""
    counts = []
    for output in outputs:
        matrix = output.result.matrix
        counts.append(measured * matrix.batch * (matrix.rows if matrix.format.group_rows else 1))
        counts.append(output.result.derive * (matrix.batch if matrix.global_scale.batch_stride else 1))
    total = sum(counts)
    if not total:
        return outputs
    words = program.scratch(4 * total).to("u32")
    args: dict[str, Argument] = {"words": words, "count": total}
    program.launch("clear_maxima", "cast/clear.cu.j2", None, args, grid=ceil_div(total, THREADS), threads=THREADS)
    slots = [words + 4 * sum(counts[:index]) if count else NULL for index, count in enumerate(counts)]
    return [_Output(each.side, each.result, *slots[2 * index : 2 * index + 2]) for index, each in enumerate(outputs)]


def _add_rows(program: Program, cast: Cast, x: Source, outputs: list[_Output], config: CastConfig) -> None:
    format = config.format
    whole_rows = cast.prologue == "rmsnorm" or (
        format.group_k == WHOLE and not config.measured and not config.measuring
    )
    runs = RUNS * 16 // x.number.bits
    if cast.prologue == "swiglu":  # two inputs
        runs //= 2
    computes = (format.scale == E4M3 or cast.prologue) and not (whole_rows or config.measuring)
    threads = COMPUTING_THREADS if computes and config.thrifty else THREADS
    row_runs = ceil_div(x.k, RUN)
    # With 8 threads to a row, a warp has four rows whose swizzled scales lie together. Few rows need wider teams.
    widest = 8 if config.swizzled else 32
    if whole_rows or x.rows < threads // widest:
        widest = threads
    lanes = max(min(1 << (ceil_div(row_runs, runs) - 1).bit_length(), widest), format.group_k // RUN, 2)
    chunks = ceil_div(row_runs, lanes * runs)
    row_tiles = ceil_div(round_up(x.rows, 128) if config.swizzled else x.rows, threads // lanes)

    # RMSNorm must hold a row while it waits for the sum, and is faster for every register and check that it saves.
    inner = cast.prologue == "rmsnorm" and chunks == 1 and lanes >= 32 and not config.measuring and _has_no_edge(cast)
    config = replace(config, runs=runs, whole_rows=whole_rows, inner=inner)
    args = _common_args(cast, x, outputs, config)
    args |= {"lane_bits": lanes.bit_length() - 1, "chunks": chunks, "row_tiles": row_tiles}
    if cast.other:
        args |= _source_args("other", cast.other)
    if cast.prologue == "rmsnorm":
        args["eps"] = cast.eps
    program.launch(
        config.name("rows"),
        "cast/quantize_rows.cu.j2",
        config,
        args,
        grid=_grid(1 if whole_rows else chunks, x.batch * row_tiles),
        threads=threads,
        shared=SharedMemory.of([Region("all", TEAM_BYTES if whole_rows or config.measuring else 0, "")]),
    )


def _has_no_edge(cast: Cast) -> bool:
    """Whether each warp's runs are all aligned and whole, or all past the end, with no padding to write."""
    x, matrix = cast.x, cast.result.matrix
    aligned = x.aligned and (cast.other is None or cast.other.aligned) and _inner_runs(matrix) == x.k // RUN
    return aligned and x.k % (32 * RUN) == 0 and not (matrix.swizzled and x.rows % 128)


def _add_tiles(program: Program, cast: Cast, x: Source, outputs: list[_Output], config: CastConfig) -> None:
    row_tiles, k_tiles = ceil_div(x.rows, TILE), ceil_div(x.k, TILE)
    # Blocks that start one after another go down a band of tiles. Long contiguous writes matter more than reads.
    band = BANDS[tuple(side.name for side in config.sides)]
    band_bits = min(band, row_tiles).bit_length() - 1
    bands = ceil_div(row_tiles, 1 << band_bits)
    args = _common_args(cast, x, outputs, config)
    args |= {"rows": Long(x.rows), "k": Long(x.k), "bands": bands, "band_bits": band_bits}
    program.launch(
        config.name("tiles"),
        "cast/quantize_tiles.cu.j2",
        config,
        args,
        grid=_grid(k_tiles << band_bits, x.batch * bands),
        threads=THREADS,
        shared=SharedMemory.of([Region("all", x.number.bytes_for(TILE * TILE) + TEAM_BYTES, "")]),
    )


def _grid(width: int, height: int) -> tuple[int, int, int]:
    """A tall grid continues along z, and may then have a few blocks to spare."""
    layers = ceil_div(height, MAX_GRID)
    return width, ceil_div(height, layers), layers


def _source_args(name: str, source: Source) -> dict[str, Argument]:
    return {
        name: source.data.to(f"const u{source.number.bits}"),
        f"{name}_outer_stride": Long(source.stack_strides[0]),
        f"{name}_inner_stride": Long(source.stack_strides[1]),
        f"{name}_row_stride": Long(source.row_stride),
        f"{name}_k_stride": Long(source.k_stride),
        f"{name}_aligned": int(source.aligned),
    }


def _common_args(cast: Cast, x: Source, outputs: list[_Output], config: CastConfig) -> dict[str, Argument]:
    args = _source_args("x", x) | {"batch": x.batch, "inner_batch": x.stack[1]}
    if config.stochastic:
        args["seed"] = cast.seed.to("const u64")
    for output in outputs:
        args |= {f"{output.side}_{key}": value for key, value in _output_args(output, config).items()}
    return args


def _output_args(output: _Output, config: CastConfig) -> dict[str, Argument]:
    """The fields of a kernel's `Output`, in order."""
    matrix, format = output.result.matrix, config.format
    assert format.scale is not None
    args: dict[str, Argument] = {"rows": matrix.rows, "whole_runs": matrix.k // RUN, "tail": matrix.k % RUN}
    if any(side.hadamard for side in config.sides):
        args["signs"] = output.result.hadamard or 0
    if config.measured:
        args["group_largest"] = output.group_largest.to("u32")
    if format.scale == E4M3:
        args["finite_largest"] = output.finite_largest.to("u32")
        args["global_batch_stride"] = matrix.global_scale.batch_stride
    if config.measuring:
        return args
    if format.scale == E4M3:
        args["global_row_stride"] = matrix.global_scale.row_stride
        args["global_scale"] = matrix.global_scale.pointer.to("float")
    return args | {
        "data": matrix.data.pointer.to("u8"),
        "scale": matrix.scale.pointer.to(f"u{format.scale.bits}"),
        "row_bytes": Long(matrix.row_bytes),
        "scale_batch_stride": Long(matrix.scale.batch_stride),
        "scale_columns": matrix.scale_columns,
        "inner_runs": _inner_runs(matrix),
    }


def _inner_runs(matrix: PlacedOperand) -> int:
    """How many runs at the start of each row are whole and aligned, and have no padding behind their scale."""
    run_bytes = matrix.format.element.bytes_for(RUN)
    if not matrix.data.pointer.aligned(
        1 << (run_bytes - 1).bit_length(), matrix.row_bytes * (matrix.batch * matrix.rows > 1)
    ):
        return 0
    if matrix.swizzled and matrix.scale_columns % 4:
        return (matrix.scale_columns - 1) * matrix.format.group_k // RUN
    return matrix.k // RUN
