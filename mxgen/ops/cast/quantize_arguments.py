"""The options of a quantising cast, the checks of its arguments, and the tensors that it makes."""

from __future__ import annotations

from typing import NamedTuple

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.ops.arguments import check_device, check_scale_layout, checked_global_scale
from mxgen.ops.storage import DTYPES, FORMATS, WIDE_DTYPES, scale_shape
from mxgen.plan.cast.quantize import check_prologue
from mxgen.plan.cast.swizzle import grouped_shape
from mxgen.reference.quantizing import check_options

Allocation = tuple[tuple[int, ...], torch.dtype]


class Recipe(NamedTuple):
    """Everything about a cast but its tensors, in the order of the operator's schema."""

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


class Inputs(NamedTuple):
    x: torch.Tensor
    other: torch.Tensor | None
    global_scale: torch.Tensor | None
    seed: torch.Tensor | None
    offs: torch.Tensor | None


def check(recipe: Recipe, inputs: Inputs) -> None:
    x, format = inputs.x, FORMATS[recipe.format]
    name = "gate" if recipe.prologue == "swiglu" else "x"
    if x.dtype not in WIDE_DTYPES:
        raise ArgumentTypeError(f"{name}: got {x.dtype}, expected torch.bfloat16, torch.float16 or torch.float32")
    if not torch.compiler.is_dynamo_compiling() and x.layout != torch.strided:  # a traced backward may not ask
        raise ArgumentTypeError(f"{name}: got the layout {x.layout}, expected a dense tensor")
    if x.dim() < 1 + recipe.both:
        raise ArgumentError(f"{name}: got shape {tuple(x.shape)}, expected (..., {'rows, ' * recipe.both}K)")
    global_scale = "per_matrix" if recipe.per_matrix else inputs.global_scale
    check_options(format, recipe.scale_rounding, global_scale, recipe.hadamard, recipe.square_blocks)
    check_scale_layout(recipe.scale_layout, recipe.format)
    check_prologue(recipe.prologue, format)
    if recipe.prologue:
        _check_prologue_inputs(recipe, x, inputs.other)
    if inputs.global_scale is not None:
        checked_global_scale(inputs.global_scale, x)
        per_row = inputs.global_scale.numel() > 1 and inputs.global_scale.dim() == x.dim()
        if per_row and (recipe.both or recipe.square_blocks or format.group_rows != 1):
            raise ArgumentError("global_scale: got one per row, expected one value or one per matrix: groups span rows")
    if inputs.seed is not None:
        if inputs.seed.dtype != torch.int64 or inputs.seed.numel() != 1:
            raise ArgumentError(f"seed: got {_describe(inputs.seed)}, expected an int or one torch.int64")
        check_device("seed", inputs.seed, x.device)
    _check_offs(recipe, x, inputs.offs)


def _check_prologue_inputs(recipe: Recipe, x: torch.Tensor, other: torch.Tensor | None) -> None:
    name, shape = ("up", x.shape) if recipe.prologue == "swiglu" else ("weight", x.shape[-1:])
    if other is None or other.dtype != x.dtype or other.shape != shape:
        got = None if other is None else _describe(other)
        raise ArgumentError(f"{name}: got {got}, expected {x.dtype} of shape {tuple(shape)}")
    check_device(name, other, x.device)
    if recipe.prologue == "rmsnorm" and not (isinstance(recipe.eps, int | float) and 1e-37 <= recipe.eps <= 1e37):
        raise ArgumentError(f"eps: got {recipe.eps!r}, expected a positive number in fp32's range")


def _check_offs(recipe: Recipe, x: torch.Tensor, offs: torch.Tensor | None) -> None:
    if recipe.offs_axis not in (0, 1) or (offs is None and recipe.offs_axis):
        raise ArgumentError(f"offs_axis: got {recipe.offs_axis!r}, expected 0 for rows or 1 for K, together with offs")
    if offs is None:
        return
    if offs.dtype != torch.int32 or offs.dim() != 1:
        raise ArgumentError(f"offs: got {_describe(offs)}, expected torch.int32 of shape (groups,)")
    check_device("offs", offs, x.device)
    if x.dim() != 2:
        raise ArgumentError(f"x: got shape {tuple(x.shape)}, expected (rows, K) with offs")
    if recipe.scale_layout != "swizzled":
        raise ArgumentError("scale_layout: got 'plain', expected 'swizzled' with offs: plain scales need no offsets")


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def derives_global_scale(recipe: Recipe, inputs: Inputs) -> bool:
    scale = FORMATS[recipe.format].scale
    return inputs.global_scale is None and scale is not None and scale.name == "e4m3"


def allocations(recipe: Recipe, inputs: Inputs) -> list[Allocation]:
    """The data, the scales and a derived global scale if there is one; then the same for the transpose."""
    format, shape = FORMATS[recipe.format], tuple(inputs.x.shape)
    assert format.scale is not None
    parts: list[Allocation] = []
    for each in [shape, (*shape[:-2], shape[-1], shape[-2])] if recipe.both else [shape]:
        parts.append(((*each[:-1], format.element.bytes_for(each[-1])), DTYPES[format.element.name]))
        if inputs.offs is None:
            scales = scale_shape(format, each, recipe.scale_layout)
        else:
            scales = grouped_shape(*format.scale_shape(*each), inputs.offs.shape[0], recipe.offs_axis)
        parts.append((scales, DTYPES[format.scale.name]))
        if derives_global_scale(recipe, inputs):
            parts.append((each[:-2] if recipe.per_matrix else (), torch.float32))
    return parts
