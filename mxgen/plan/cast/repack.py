"""Plans the kernel that writes a weight's scales in the repacked layout."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import Format, repacked_size, round_up, swizzled_size
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Long, Pointer, Program
from mxgen.targets import Machine

WARPS = 8  # each does one row


@dataclass(frozen=True)
class RepackConfig:
    format: Format
    swizzled: bool  # as stored


def plan_repack(q: PlacedOperand, out: Pointer, machine: Machine) -> Program:
    """`q` has rows, and `out` room for the repacked scales of each of its matrices."""
    program, padded_rows = Program(machine), round_up(q.rows, 128)
    program.launch(
        f"repack_{q.format.label}{'_swizzled' * q.swizzled}",
        "cast/repack.cu.j2",
        RepackConfig(q.format, q.swizzled),
        {
            "data": q.data.pointer,
            "scale": q.scale.pointer,
            "out": out.to("u8"),
            "batch_stride": Long(q.data.batch_stride),
            "row_stride": Long(q.data.row_stride),
            "scale_batch_stride": Long(q.scale.batch_stride),
            "scale_row_stride": Long(q.scale.row_stride),
            "scale_column_stride": Long(q.scale.column_stride),
            "out_batch_stride": Long(repacked_size(q.rows, q.scale_columns)),
            "tops_offset": Long(swizzled_size(q.rows, q.scale_columns)),
            "k": Long(q.k),
            "rows": q.rows,
            "columns": q.scale_columns,
            "matrix_blocks": padded_rows // WARPS,
        },
        grid=q.batch * padded_rows // WARPS,
        threads=32 * WARPS,
    )
    return program
