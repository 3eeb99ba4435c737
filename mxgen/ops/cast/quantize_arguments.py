"""The options of a quantising cast, the checks of its arguments, and the tensors that it makes."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.operand import Operand
from mxgen.ops.arguments import check_device, check_scale_layout, checked_global_scale
from mxgen.ops.storage import DTYPES, FORMATS, WIDE_DTYPES, format_name, scale_shape
from mxgen.plan.cast.quantize import check_prologue
from mxgen.plan.cast.swizzle import grouped_shape
from mxgen.reference.quantizing import check_options, check_seed
from mxgen.reference.scale_search import check_importance_shape, check_search


class QuantizeOptions(NamedTuple):
    """Everything about a cast but its tensors, in the order of `quantize`'s schema, which lacks the last."""

    format: str
    scale_rounding: str | None
    scale_layout: str
    both: bool
    hadamard: int | None
    square_blocks: bool
    prologue: str | None
    eps: float
    offs_axis: int
    per_matrix: bool
    scale_search: bool = False


class QuantizeInputs(NamedTuple):
    x: torch.Tensor
    other: torch.Tensor | None
    global_scale: torch.Tensor | None
    seed: torch.Tensor | None
    offs: torch.Tensor | None
    importance: torch.Tensor | None = None


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Results = dict[str, Operand[Allocation]]
"""What a cast makes: "q", and with `both` its transpose "qt". A global scale is a plane only if it is derived."""


def check(options: QuantizeOptions, inputs: QuantizeInputs) -> None:
    x, format = inputs.x, FORMATS[format_name(options.format)]
    name = "gate" if options.prologue == "swiglu" else "x"
    if x.dtype not in WIDE_DTYPES:
        raise ArgumentTypeError(f"{name}: got {x.dtype}, expected torch.bfloat16, torch.float16 or torch.float32")
    if not torch.compiler.is_dynamo_compiling() and x.layout != torch.strided:  # a traced backward may not ask
        raise ArgumentTypeError(f"{name}: got the layout {x.layout}, expected a dense tensor")
    if x.dim() < 1 + options.both:
        raise ArgumentError(f"{name}: got shape {tuple(x.shape)}, expected (..., {'rows, ' * options.both}K)")
    global_scale = "per_matrix" if options.per_matrix else inputs.global_scale
    check_options(format, options.scale_rounding, global_scale, options.hadamard, options.square_blocks)
    check_scale_layout(options.scale_layout, options.format)
    check_prologue(options.prologue, format)
    if options.prologue:
        _check_prologue_inputs(options, x, inputs.other)
    if inputs.global_scale is not None:
        checked_global_scale(inputs.global_scale, x)
        per_row = inputs.global_scale.numel() > 1 and inputs.global_scale.dim() == x.dim()
        if per_row and (options.both or options.square_blocks or format.group_rows != 1):
            raise ArgumentError("global_scale: got one per row, expected one value or one per matrix: groups span rows")
    if inputs.seed is not None:
        check_seed(format, inputs.seed)
        if inputs.seed.dtype != torch.int64 or inputs.seed.numel() != 1:
            raise ArgumentError(f"seed: got {_describe(inputs.seed)}, expected an int or one torch.int64")
        check_device("seed", inputs.seed, x.device)
    _check_offs(options, x, inputs.offs)
    if options.scale_search:
        check_search(format, True, inputs.importance)
    if inputs.importance is not None:
        _check_importance(x, inputs.importance)


def _check_importance(x: torch.Tensor, importance: torch.Tensor) -> None:
    """Its values are not read here, which would wait for the device."""
    if importance.dtype != torch.float32:
        raise ArgumentTypeError(f"importance: got {importance.dtype}, expected torch.float32")
    if not torch.compiler.is_dynamo_compiling() and importance.layout != torch.strided:
        raise ArgumentTypeError(f"importance: got the layout {importance.layout}, expected a dense tensor")
    check_device("importance", importance, x.device)
    check_importance_shape(tuple(importance.shape), tuple(x.shape))


def _check_prologue_inputs(options: QuantizeOptions, x: torch.Tensor, other: torch.Tensor | None) -> None:
    name, shape = ("up", x.shape) if options.prologue == "swiglu" else ("weight", x.shape[-1:])
    if other is None or other.dtype != x.dtype or other.shape != shape:
        got = None if other is None else _describe(other)
        raise ArgumentError(f"{name}: got {got}, expected {x.dtype} of shape {tuple(shape)}")
    check_device(name, other, x.device)
    if options.prologue == "rmsnorm" and not (isinstance(options.eps, int | float) and 1e-37 <= options.eps <= 1e37):
        raise ArgumentError(f"eps: got {options.eps!r}, expected a positive number in fp32's range")


def _check_offs(options: QuantizeOptions, x: torch.Tensor, offs: torch.Tensor | None) -> None:
    if options.offs_axis not in (0, 1) or (offs is None and options.offs_axis):
        raise ArgumentError(f"offs_axis: got {options.offs_axis!r}, expected 0 for rows or 1 for K, together with offs")
    if offs is None:
        return
    if offs.dtype != torch.int32 or offs.dim() != 1:
        raise ArgumentError(f"offs: got {_describe(offs)}, expected torch.int32 of shape (groups,)")
    check_device("offs", offs, x.device)
    if x.dim() != 2:
        raise ArgumentError(f"x: got shape {tuple(x.shape)}, expected (rows, K) with offs")
    if options.scale_layout != "swizzled":
        raise ArgumentError("scale_layout: got 'plain', expected 'swizzled' with offs: plain scales need no offsets")


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def derives_global_scale(format: str, given: torch.Tensor | None) -> bool:
    scale = FORMATS[format].scale
    return given is None and scale is not None and scale.name == "e4m3"


def transposed(axes: tuple) -> tuple:
    return (*axes[:-2], axes[-1], axes[-2])


def results_of(options: QuantizeOptions, inputs: QuantizeInputs) -> Results:
    shape = tuple(inputs.x.shape)
    shapes = {"q": shape, "qt": transposed(shape)} if options.both else {"q": shape}
    return {name: _result(options, inputs, each) for name, each in shapes.items()}


def _result(options: QuantizeOptions, inputs: QuantizeInputs, shape: tuple[int, ...]) -> Operand[Allocation]:
    made = allocation_for(options.format, shape, options.scale_layout, inputs.global_scale)
    if inputs.offs is not None and made.scale is not None:
        scales = grouped_shape(*made.format.scale_shape(*shape), inputs.offs.shape[0], options.offs_axis)
        made = replace(made, scale=made.scale._replace(shape=scales))
    if options.per_matrix and made.global_scale is not None:
        made = replace(made, global_scale=made.global_scale._replace(shape=shape[:-2]))
    return made


def allocation_for(
    name: str, shape: tuple[int, ...], scale_layout: str, given_global_scale: torch.Tensor | None
) -> Operand[Allocation]:
    """The planes that a cast of values of `shape` to the format `name` makes."""
    format = FORMATS[name]
    assert format.scale is not None
    data = Allocation((*shape[:-1], format.element.bytes_for(shape[-1])), DTYPES[format.element.name])
    scale = Allocation(scale_shape(format, shape, scale_layout), DTYPES[format.scale.name])
    global_scale = Allocation((), torch.float32) if derives_global_scale(name, given_global_scale) else None
    zero_point = Allocation(scale.shape, torch.uint8) if format.zero_point else None
    return Operand(
        format, shape if len(shape) > 1 else (1, *shape), data, scale, global_scale, scale_layout, zero_point
    )
