"""Plans the cast from a block-scaled format back to bf16, fp16 or fp32."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import Format, Number, ceil_div
from mxgen.plan.cast.config import RAGGED_FROM, RAGGED_LANES
from mxgen.plan.cast.problem import Groups
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Long, Pointer, Program
from mxgen.targets import Machine

THREADS = 256
OCTET = 8  # elements that a thread decodes together: one 16-byte store of bf16
OCTETS = 4  # for each thread


@dataclass(frozen=True)
class DequantizeConfig:
    format: Format
    out: Number
    scale_layout: str
    ragged: bool = False  # as a quantising kernel's
    octets: int = OCTETS

    @property
    def swizzled(self) -> bool:
        return self.scale_layout != "plain"

    @property
    def load_bytes(self) -> int:
        """The widest load that an octet of codes is a whole number of."""
        nbytes = self.format.element.bytes_for(OCTET)
        return nbytes & -nbytes


def plan_dequantize(
    q: PlacedOperand, out: Pointer, number: Number, machine: Machine, groups: Groups | None = None
) -> Program:
    """Writes the values of `q`, which is not empty, densely to `out`."""
    program, format = Program(machine), q.format
    assert format.scale is not None
    if groups:
        plain = PlainScales.scratch(program, q.rows, q.scale_columns)
        add_swizzle(program, plain, q.scale.pointer, inverse=True, groups=groups, group_k=format.group_k)
        q = replace(q, scale=plain.view, scale_layout="plain")

    config = DequantizeConfig(format, number, q.scale_layout)
    data_aligned = q.data.pointer.aligned(config.load_bytes, q.data.row_stride, q.data.batch_stride)
    out_aligned = out.aligned(16, number.bytes_for(q.k) * (q.batch * q.rows > 1))
    ragged = not (data_aligned and out_aligned) and q.batch * q.rows * q.k >= RAGGED_FROM
    octets = ceil_div(q.k, OCTET)
    row_threads = max(min(1 << (ceil_div(octets, OCTETS) - 1).bit_length(), 32), RAGGED_LANES if ragged else 1)
    k_tiles, row_tiles = ceil_div(octets, row_threads * OCTETS), ceil_div(q.rows, THREADS // row_threads)
    program.launch(
        f"dequantize_{format.label}{'_swizzled' * q.swizzled}_to_{number.name}{'_ragged' * ragged}",
        "cast/dequantize.cu.j2",
        replace(config, ragged=ragged),
        {
            "data": q.data.pointer,
            "scale": q.scale.pointer.to(f"const u{format.scale.bits}"),
            "global_scale": q.global_scale.pointer.to("const float"),
            "out": out.to(f"u{number.bits}"),
            "batch_stride": Long(q.data.batch_stride),
            "row_stride": Long(q.data.row_stride),
            "scale_batch_stride": Long(q.scale.batch_stride),
            "scale_row_stride": Long(q.scale.row_stride),
            "scale_column_stride": Long(q.scale.column_stride),
            **q.zero_point_args(),
            "k": Long(q.k),
            "global_batch_stride": q.global_scale.batch_stride,
            "global_row_stride": q.global_scale.row_stride,
            "rows": q.rows,
            "scale_columns": q.scale_columns,
            "log2_row_threads": row_threads.bit_length() - 1,
            "k_tiles": k_tiles,
            "row_tiles": row_tiles,
            "data_aligned": int(data_aligned),
            "out_aligned": int(out_aligned),
        },
        grid=k_tiles * row_tiles * q.batch,
        threads=THREADS,
    )
    return program
