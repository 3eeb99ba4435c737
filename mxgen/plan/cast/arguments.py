"""The arguments that both quantising kernels take."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.plan.cast.config import CastConfig, Direction
from mxgen.plan.cast.problem import RUN, Cast, Result, Source
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import NULL, Argument, Long, Pointer


@dataclass(frozen=True)
class Destination:
    """A result, and the scratch words that hold the fp32 bits of the magnitudes measured for it."""

    direction: Direction
    result: Result
    group_amax: Pointer = NULL
    finite_amax: Pointer = NULL  # for a global scale


def source_args(name: str, source: Source, config: CastConfig) -> dict[str, Argument]:
    args: dict[str, Argument] = {
        name: source.data.to(f"const u{source.number.bits}"),
        f"{name}_outer_stride": Long(source.stack_strides[0]),
        f"{name}_inner_stride": Long(source.stack_strides[1]),
        f"{name}_row_stride": Long(source.row_stride),
        f"{name}_k_stride": Long(source.k_stride),
        f"{name}_aligned": int(source.aligned),
    }
    return args | {f"{name}_span": Long(source.span)} if config.ragged else args


def cast_args(cast: Cast, x: Source, destinations: list[Destination], config: CastConfig) -> dict[str, Argument]:
    args = source_args("x", x, config) | {"batch": x.batch, "inner_batch": x.stack[1]}
    if config.stochastic:
        args["seed"] = cast.seed.to("const u64")
    for each in destinations:
        args |= {f"{each.direction}_{key}": value for key, value in _output_args(each, config).items()}
    return args


def _output_args(destination: Destination, config: CastConfig) -> dict[str, Argument]:
    """The fields of a kernel's `Output`, in order."""
    matrix, format = destination.result.matrix, config.format
    assert format.scale is not None
    args: dict[str, Argument] = {"rows": matrix.rows, "whole_runs": matrix.k // RUN, "tail": matrix.k % RUN}
    if config.has_hadamard:
        args["signs"] = destination.result.hadamard or 0
    if config.measured:
        args["group_amax"] = destination.group_amax.to("u32")
    if config.has_global_scale:
        args["finite_amax"] = destination.finite_amax.to("u32")
        args["global_batch_stride"] = matrix.global_scale.batch_stride
    if config.measuring:
        return args
    if config.scale_search:
        args["importance"] = destination.result.importance.pointer.to("const float")
        args["importance_batch_stride"] = Long(destination.result.importance.batch_stride)
    if config.has_global_scale:
        args["global_row_stride"] = matrix.global_scale.row_stride
        args["global_scale"] = matrix.global_scale.pointer.to("float")
    if format.zero_point:
        args["zero"] = matrix.zero_point.pointer.to("u8")
    return args | {
        "data": matrix.data.pointer.to("u8"),
        "scale": matrix.scale.pointer.to(f"u{format.scale.bits}"),
        "row_bytes": Long(matrix.row_bytes),
        "scale_batch_stride": Long(matrix.scale.batch_stride),
        "scale_columns": matrix.scale_columns,
        "interior_runs": interior_runs(matrix) if config.ragged or is_aligned(matrix) else 0,
    }


def is_aligned(matrix: PlacedOperand) -> bool:
    """Whether every row starts where the widest stores of its codes may."""
    alignment = 1 << (matrix.format.element.bytes_for(RUN) - 1).bit_length()
    return matrix.data.pointer.aligned(alignment, matrix.row_bytes * (matrix.batch * matrix.rows > 1))


def interior_runs(matrix: PlacedOperand) -> int:
    """How many runs at the start of each row are whole, and have no padding behind their scale."""
    if matrix.swizzled and matrix.scale_columns % 4:
        return (matrix.scale_columns - 1) * matrix.format.group_k // RUN
    return matrix.k // RUN
