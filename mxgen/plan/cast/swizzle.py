"""Plans the move of one-byte scales into 128x4 tiles, or out of them."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import ceil_div, round_up
from mxgen.plan.cast.problem import Groups
from mxgen.plan.program import Argument, Long, Pointer, Program

WARPS = 8  # each moves one tile


@dataclass(frozen=True)
class PlainScales:
    data: Pointer
    batch: int
    rows: int
    columns: int
    strides: tuple[int, int, int]


@dataclass(frozen=True)
class SwizzleConfig:
    inverse: bool
    axis: int | None  # the axis that offsets cut


def grouped_shape(rows: int, columns: int, groups: int, axis: int) -> tuple[int, int]:
    """Room for scales swizzled group by group, wherever the offsets fall."""
    return round_up(rows, 128) + (0 if axis else 128 * groups), round_up(columns, 4) + (4 * groups if axis else 0)


def add_swizzle(
    program: Program,
    plain: PlainScales,
    swizzled: Pointer,
    *,
    inverse: bool = False,
    groups: Groups | None = None,
    group_k: int = 1,
) -> None:
    """Offsets along K count elements, `group_k` to a scale. What follows the last offset is one more group."""
    rows, columns = grouped_shape(plain.rows, plain.columns, *((groups.count, groups.axis) if groups else (0, 0)))
    tiles = rows * columns // 512
    batch_stride, row_stride, column_stride = plain.strides
    args: dict[str, Argument] = {
        "plain": plain.data.to("u8" if inverse else "const u8"),
        "swizzled": swizzled.to("const u8" if inverse else "u8"),
        "batch_stride": Long(batch_stride),
        "row_stride": Long(row_stride),
        "column_stride": Long(column_stride),
        "rows": plain.rows,
        "columns": plain.columns,
        "matrix_tiles": tiles,
        "tiles": tiles * plain.batch,
        "plain_aligned": int(column_stride == 1 and plain.data.aligned(4, batch_stride, row_stride)),
        "swizzled_aligned": int(swizzled.aligned(16)),
    }
    name = "unswizzle_scales" if inverse else "swizzle_scales"
    if groups:
        unit = group_k if groups.axis else 1
        args |= {"offsets": groups.offsets.to("const int"), "groups": groups.count, "offset_unit": unit}
        name += "_by_k_groups" if groups.axis else "_by_row_groups"
    config = SwizzleConfig(inverse, groups.axis if groups else None)
    grid = ceil_div(tiles * plain.batch, WARPS)
    program.launch(name, "cast/swizzle.cu.j2", config, args, grid=grid, threads=32 * WARPS)
