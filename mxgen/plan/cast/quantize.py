"""Plans a quantising cast.

Two kernels serve every cast. The row kernel reads runs of 16 elements straight into registers. The tile kernel puts
128x128 elements in shared memory, for casts that need more than one row at a time. Either can instead only measure:
that pass comes first when a scale depends on more elements than one block sees.
"""

from __future__ import annotations

from dataclasses import replace

from mxgen.errors import ArgumentError
from mxgen.formats import E8M0, PRESETS, WHOLE, Format, Number, ceil_div, round_up
from mxgen.plan.cast.arguments import Destination, cast_args, interior_runs, is_aligned, source_args
from mxgen.plan.cast.config import (
    MOST_THREADS,
    RAGGED_FROM,
    RAGGED_LANES,
    THREADS,
    TILE,
    CastConfig,
    CastOutput,
    CastRowsConfig,
    CastTilesConfig,
    Direction,
    Rounding,
)
from mxgen.plan.cast.problem import RUN, Cast, Result, Source
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.k_order import KOrder
from mxgen.plan.program import INT_MAX, MAX_GRID, NULL, Argument, Long, Program
from mxgen.targets import NARROW_TYPES, Machine

PROLOGUES = ("rmsnorm", "swiglu")
COMPUTE_BOUND_THREADS = 64  # for casts with much arithmetic, whose warps end at different times
RUNS = 4  # of bf16 for each thread of the row kernel: eight 16-byte loads in flight

RASTER_GROUPS = {("rowwise",): 1, ("colwise",): 128, ("rowwise", "colwise"): 4}
"""The tiles that consecutive blocks go down before they move right. Long contiguous writes matter more than reads."""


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


def add_quantize(program: Program, cast: Cast, machine: Machine) -> None:
    """Appends a cast, planned for `machine`, to another op's launches."""
    own = replace(program, machine=machine)  # the list of launches is shared
    _add_cast(own, _as_one_matrix(cast))
    program.workspace_bytes = own.workspace_bytes


def add_portable_quantize(program: Program, cast: Cast) -> None:
    """It uses no instruction that must pass a check on first use, and the same kernels for any width."""
    add_quantize(program, replace(cast, any_alignment=True), replace(program.machine, portable=True))


def can_write_in(order: KOrder, cast: Cast) -> bool:
    """Whether the result's codes may lie in `order`: the usual row kernel moves them a word at a time."""
    tiled = cast.transposed or _scales_need_tiles(cast)
    usual = cast.x.aligned and cast.x.number.bits == 16 and not (tiled or cast.prologue or cast.scale_search)
    return usual and cast.result.matrix.format.element.bits == 8 and order.piece >= 4


def _scales_need_tiles(cast: Cast) -> bool:
    return cast.result.matrix.format.group_rows == TILE or cast.square_blocks


def _as_one_matrix(cast: Cast) -> Cast:
    """Joins a stack into one tall matrix where nothing tells the two apart, so that short matrices fill blocks."""
    x, matrix = cast.x, cast.result.matrix
    rows, sources = x.batch * x.rows, [x, cast.other] if cast.other else [x]
    per_matrix = matrix.global_scale.batch_stride != matrix.global_scale.row_stride * x.rows
    per_matrix |= matrix.swizzled or matrix.format.group_rows != 1 or cast.square_blocks
    per_matrix |= cast.result.importance.batch_stride != 0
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
    rows_only = format.zero_point or format.group_k > TILE  # a tile has neither
    if rows_only and cast.transposed:
        _add_cast(program, replace(cast, transposed=None))
        _add_cast(program, replace(cast, x=x.transposed(), result=cast.transposed, transposed=None))
        return
    results: dict[Direction, Result | None] = {"rowwise": cast.result, "colwise": cast.transposed}
    # Prologues, and a global scale for each row, are the row kernel's alone. It takes any strides.
    if x.column_major and not (cast.prologue or rows_only or cast.result.matrix.global_scale.row_stride):
        x, results = x.transposed(), {"rowwise": cast.transposed, "colwise": cast.result}
    tiled = results["colwise"] is not None or _scales_need_tiles(cast)
    measured = format.group_k == WHOLE and (tiled or format.group_rows == WHOLE)

    destinations = [Destination(direction, result) for direction, result in results.items() if result]
    destinations = _reserve_amax(program, destinations, measured)
    outputs = tuple(CastOutput(each.direction, each.result.hadamard is not None) for each in destinations)
    benchmarked = program.machine.target.measured and x.number.bits == 16 and format in PRESETS.values()
    tuned = benchmarked and isinstance(format.element, Number) and (format.scaled_along_k or not cast.prologue)
    reads_ragged = any(each.ragged for each in (x, cast.other) if each) and _may_shift(cast)
    writes_ragged = not all(is_aligned(each.result.matrix) for each in destinations) and _may_shift(cast)
    common = CastConfig(x.number, format, outputs, cast.prologue, measured, tuned, reads_ragged, reads_ragged)

    add_kernel = _add_tiles if tiled else _add_rows
    if measured or cast.result.derive:
        add_kernel(program, cast, x, destinations, replace(common, measuring=True))
    config = replace(
        common,
        scale_layout=cast.result.matrix.scale_layout,
        scale_rounding=(cast.scale_rounding or "floor") if format.scale == E8M0 else None,
        rounding=_rounding(cast, program.machine),
        square_blocks=cast.square_blocks,
        scale_search=cast.scale_search,
        tuned=tuned and not cast.scale_search,
        ragged=reads_ragged or writes_ragged,
        k_order=cast.result.matrix.k_order,
    )
    add_kernel(program, cast, x, destinations, config)


def _may_shift(cast: Cast) -> bool:
    """A search's arithmetic hides slow loads and stores. A ragged kernel counts a row's bytes in an int."""
    x = cast.x
    if cast.scale_search or cast.any_alignment or x.k > INT_MAX // 8:
        return False
    return x.batch * x.rows * x.k >= RAGGED_FROM


def _rounding(cast: Cast, machine: Machine) -> Rounding:
    element = cast.result.matrix.format.element
    if cast.seed:
        return "stochastic"
    allowed = not (machine.portable and element in NARROW_TYPES)
    return "cvt" if allowed and machine.target.converts(element) else "software"


def _reserve_amax(program: Program, destinations: list[Destination], measured: bool) -> list[Destination]:
    """Gives each destination the scratch words that it needs, and clears them all."""
    counts = []
    for each in destinations:
        matrix = each.result.matrix
        counts.append(measured * matrix.batch * (matrix.rows if matrix.format.group_rows else 1))
        counts.append(each.result.derive * (matrix.batch if matrix.global_scale.batch_stride else 1))
    total = sum(counts)
    if not total:
        return destinations
    words = program.scratch(4 * total).to("u32")
    args: dict[str, Argument] = {"words": words, "count": total}
    program.launch("clear_amax", "cast/clear.cu.j2", None, args, grid=ceil_div(total, THREADS), threads=THREADS)
    slots = (words + 4 * sum(counts[:index]) if count else NULL for index, count in enumerate(counts))
    return [replace(each, group_amax=next(slots), finite_amax=next(slots)) for each in destinations]


def _add_rows(program: Program, cast: Cast, x: Source, destinations: list[Destination], config: CastConfig) -> None:
    runs = RUNS * 16 // x.number.bits
    if cast.prologue == "swiglu":  # two inputs
        runs //= 2
    if config.scale_search:  # its arithmetic hides the loads, and needs the registers
        runs = 1
    kernel = CastRowsConfig(config, runs)
    compute_bound = (config.has_global_scale or cast.prologue) and not (kernel.whole_rows or config.measuring)
    threads = COMPUTE_BOUND_THREADS if compute_bound and config.tuned else THREADS

    # With 8 threads to a row, a warp has four rows whose swizzled scales lie together. Few rows need more threads each.
    most_threads = 8 if config.swizzled else 32
    if kernel.whole_rows or x.rows < threads // most_threads:
        most_threads = threads
    row_runs = ceil_div(x.k, RUN)
    enough_threads = 1 << (ceil_div(row_runs, runs) - 1).bit_length()
    # A prologue that must hold its row while it waits for a sum or an amax is faster for every check that it saves.
    holds_row = cast.prologue and kernel.whole_rows and not config.measuring and _has_whole_runs(cast)
    if holds_row and 32 <= enough_threads <= (MOST_THREADS if cast.prologue == "swiglu" else threads):
        kernel = replace(kernel, interior=True, wide_block=enough_threads if enough_threads > threads else None)
        most_threads = threads = kernel.wide_block or threads
    row_threads = max(
        min(enough_threads, most_threads), config.format.group_k // RUN, RAGGED_LANES if config.ragged else 2
    )
    chunks = ceil_div(row_runs, row_threads * runs)
    row_tiles = ceil_div(round_up(x.rows, 128) if config.swizzled else x.rows, threads // row_threads)

    # The usual kernel casts zeros past the end of a row, where the ragged one stops. That shows with much arithmetic.
    third_idle = row_threads >= RAGGED_LANES and 3 * row_runs <= 2 * chunks * row_threads * runs
    costly = (cast.prologue or config.format.element.bits < 8) and not config.measuring
    if third_idle and costly and not kernel.interior and _may_shift(cast):
        kernel = replace(kernel, cast=(config := replace(config, ragged=True)))
    args = cast_args(cast, x, destinations, config)
    args |= {"log2_row_threads": row_threads.bit_length() - 1, "chunks": chunks, "row_tiles": row_tiles}
    if cast.other:
        args |= source_args("other", cast.other, config)
    if cast.prologue == "rmsnorm":
        args["eps"] = cast.eps
    program.launch(
        kernel.name,
        "cast/quantize_rows.cu.j2",
        kernel,
        args,
        grid=_grid(1 if kernel.whole_rows else chunks, x.batch * row_tiles),
        threads=threads,
        shared=kernel.shared,
    )


def _has_whole_runs(cast: Cast) -> bool:
    """Whether all are aligned and whole, with no padding behind their scales."""
    x, matrix = cast.x, cast.result.matrix
    aligned = x.aligned and (cast.other is None or cast.other.aligned) and is_aligned(matrix)
    together = 4 if matrix.format.element.bits == 6 else 1  # runs that share their stores
    return aligned and interior_runs(matrix) * RUN == x.k and x.k % (together * RUN) == 0


def _add_tiles(program: Program, cast: Cast, x: Source, destinations: list[Destination], config: CastConfig) -> None:
    kernel = CastTilesConfig(config)
    row_tiles, k_tiles = ceil_div(x.rows, TILE), ceil_div(x.k, TILE)
    raster_tiles = RASTER_GROUPS[tuple(output.direction for output in config.outputs)]
    log2_raster_tiles = min(raster_tiles, row_tiles).bit_length() - 1
    raster_groups = ceil_div(row_tiles, 1 << log2_raster_tiles)
    args = cast_args(cast, x, destinations, config) | {"rows": Long(x.rows), "k": Long(x.k)}
    args |= {"raster_groups": raster_groups, "log2_raster_tiles": log2_raster_tiles}
    program.launch(
        kernel.name,
        "cast/quantize_tiles.cu.j2",
        kernel,
        args,
        grid=_grid(k_tiles << log2_raster_tiles, x.batch * raster_groups),
        threads=THREADS,
        shared=kernel.shared,
    )


def _grid(width: int, height: int) -> tuple[int, int, int]:
    """A tall grid continues along z, and may then have a few blocks to spare."""
    layers = ceil_div(height, MAX_GRID)
    return width, ceil_div(height, layers), layers
