"""Plans the move of one-byte scales into 128x4 tiles, or out of them."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import ceil_div, round_up, swizzled_size
from mxgen.plan.cast.problem import Groups
from mxgen.plan.placement import View
from mxgen.plan.program import Argument, Long, Pointer, Program

WARPS = 8  # each moves one tile


@dataclass(frozen=True)
class PlainScales:
    view: View
    batch: int
    rows: int
    columns: int

    @classmethod
    def scratch(cls, program: Program, rows: int, columns: int) -> PlainScales:
        return cls(View(program.scratch(rows * columns), 0, columns, 1), 1, rows, columns)


@dataclass(frozen=True)
class SwizzleConfig:
    inverse: bool
    axis: int | None  # the axis that offsets cut

    @property
    def grouped(self) -> bool:
        return self.axis is not None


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
    view = plain.view
    args: dict[str, Argument] = {
        "plain": view.pointer.to("u8" if inverse else "const u8"),
        "swizzled": swizzled.to("const u8" if inverse else "u8"),
        "batch_stride": Long(view.batch_stride),
        "row_stride": Long(view.row_stride),
        "column_stride": Long(view.column_stride),
        "rows": plain.rows,
        "columns": plain.columns,
        "matrix_tiles": tiles,
        "tiles": tiles * plain.batch,
        "plain_aligned": int(view.column_stride == 1 and view.pointer.aligned(4, view.batch_stride, view.row_stride)),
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


def add_join(program: Program, stack: Pointer, matrices: int, rows: int, columns: int) -> Pointer:
    """The swizzled scales of each matrix of a stack end in rows of padding. It gives those of one tall matrix."""
    nbytes = swizzled_size(matrices * rows, columns)
    tall = program.scratch(nbytes)
    args: dict[str, Argument] = {
        "stack": stack.to("const u8"),
        "tall": tall.to("u32"),
        "matrix_bytes": Long(swizzled_size(rows, columns)),
        "words": Long(nbytes // 4),
        "matrices": matrices,
        "rows": rows,
        "tiles_across": ceil_div(columns, 4),
    }
    grid = ceil_div(nbytes // 4, 32 * WARPS)
    program.launch("join_scales", "cast/join_scales.cu.j2", None, args, grid=grid, threads=32 * WARPS)
    return tall
