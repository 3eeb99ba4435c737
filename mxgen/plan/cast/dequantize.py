"""Plans the cast from a block-scaled format back to bf16, fp16 or fp32."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import Format, Number, ceil_div
from mxgen.plan.cast.problem import Groups
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.operand import Matrix
from mxgen.plan.program import Long, Pointer, Program
from mxgen.targets import Machine

THREADS = 256
OCTET = 8  # elements that a thread decodes together: one 16-byte store of bf16
OCTETS = 4  # for each thread


@dataclass(frozen=True)
class DequantizeConfig:
    format: Format
    out: Number
    swizzled: bool
    octets: int = OCTETS


def plan_dequantize(q: Matrix, out: Pointer, number: Number, machine: Machine, groups: Groups | None = None) -> Program:
    """Writes the values of `q`, which is not empty, densely to `out`."""
    program, format = Program(machine), q.format
    assert format.scale is not None
    if groups:
        columns = q.scale_columns
        plain = PlainScales(program.scratch(q.rows * columns), 1, q.rows, columns, (0, columns, 1))
        add_swizzle(program, plain, q.scale, inverse=True, groups=groups, group_k=format.group_k)
        q = replace(q, scale=plain.data, swizzled=False, scale_strides=plain.strides)

    octets = ceil_div(q.k, OCTET)
    lanes = min(1 << (ceil_div(octets, OCTETS) - 1).bit_length(), 32)
    k_tiles, row_tiles = ceil_div(octets, lanes * OCTETS), ceil_div(q.rows, THREADS // lanes)
    load_bytes = format.element.bits & -format.element.bits
    program.launch(
        f"dequantize_{format.name}{'_swizzled' * q.swizzled}_to_{number.name}",
        "cast/dequantize.cu.j2",
        DequantizeConfig(format, number, q.swizzled),
        {
            "data": q.data,
            "scale": q.scale.to(f"const u{format.scale.bits}"),
            "global_scale": q.global_scale.to("const float"),
            "out": out.to(f"u{number.bits}"),
            "batch_stride": Long(q.batch_stride),
            "row_stride": Long(q.row_stride),
            "scale_batch_stride": Long(q.scale_strides[0]),
            "scale_row_stride": Long(q.scale_strides[1]),
            "scale_column_stride": Long(q.scale_strides[2]),
            "k": Long(q.k),
            "global_batch_stride": q.global_strides[0],
            "global_row_stride": q.global_strides[1],
            "rows": q.rows,
            "scale_columns": q.scale_columns,
            "lane_bits": lanes.bit_length() - 1,
            "k_tiles": k_tiles,
            "row_tiles": row_tiles,
            "data_aligned": int(q.data.aligned(load_bytes, q.row_stride, q.batch_stride)),
            "out_aligned": int(out.aligned(16, number.bytes_for(q.k) * (q.batch * q.rows > 1))),
        },
        grid=k_tiles * row_tiles * q.batch,
        threads=THREADS,
    )
    return program
