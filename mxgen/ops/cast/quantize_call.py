"""Prepares a quantising cast: as generated kernels for a device that runs them, else as the numpy reference."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mxgen import reference
from mxgen.ops.cast.quantize_arguments import Allocation, Inputs, Recipe, allocations, check, derives_global_scale
from mxgen.ops.cast.quantize_cpu import run_reference
from mxgen.ops.dispatch import PREPARED, Runner, device_for, pointer_to, remember
from mxgen.ops.storage import FORMATS, NUMBERS
from mxgen.ops.strides import global_strides, layout_of, stack_axes
from mxgen.plan.cast.problem import Cast, Groups, Result, Source
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import NULL, Buffer, Pointer
from mxgen.runtime.device import Device
from mxgen.verify.first_use import proven_quantize

Extras = tuple[torch.Tensor | None, ...]
"""The fields of `Inputs` after `x`, or nothing when all are None."""

Call = Callable[[torch.Tensor, Extras], list[torch.Tensor]]


def run(options: tuple, x: torch.Tensor, extras: Extras) -> list[torch.Tensor]:
    """The tensors of `allocations`, filled in. `options` holds the fields of a `Recipe`."""
    try:
        signature: tuple = options, layout_of(x)
        for tensor in extras:
            signature += (None if tensor is None else layout_of(tensor),)
        call = PREPARED.get(signature)
    except (TypeError, RuntimeError):  # an option that cannot be hashed, or a tensor with no address
        check(Recipe(*options), _inputs(x, extras))
        raise
    if call is None:
        call = _prepare(Recipe(*options), _inputs(x, extras))
        remember(signature, call)
    return call(x, extras)


def _inputs(x: torch.Tensor, extras: Extras) -> Inputs:
    return Inputs(x, *(extras or (None,) * 4))


def _prepare(recipe: Recipe, inputs: Inputs) -> Call:
    check(recipe, inputs)
    parts, device = allocations(recipe, inputs), device_for(inputs.x.device)
    if inputs.x.numel() == 0:
        return functools.partial(_fill_empty, recipe, parts)
    if device is None:
        return lambda x, extras: run_reference(recipe, parts, _inputs(x, extras))
    small = (inputs.global_scale, inputs.offs)
    if any(tensor is not None and not tensor.is_contiguous() for tensor in small):
        return lambda x, extras: run(recipe, x, (extras[0], *map(_contiguous, extras[1:])))
    if len(stack_axes(*_sources(inputs))) > 2:
        return lambda x, extras: run(recipe, x.contiguous(), tuple(map(_contiguous, extras)))
    return _prepare_kernels(device, recipe, inputs, parts)


def _contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _sources(inputs: Inputs) -> list[torch.Tensor]:
    """x and the prologue's other operand, as stacks of the same shape."""
    x = torch.atleast_2d(inputs.x)
    return [x] if inputs.other is None else [x, inputs.other.expand(x.shape)]


def _prepare_kernels(device: Device, recipe: Recipe, inputs: Inputs, parts: list[Allocation]) -> Call:
    place, derive = inputs.x.device, derives_global_scale(recipe, inputs)
    suffixes = ("", "_scale", "_global") if derive else ("", "_scale")
    outputs = [name + suffix for name in ("q", "qt")[: 1 + recipe.both] for suffix in suffixes]
    program = proven_quantize(device, _describe(recipe, inputs, parts))
    present = [index for index, tensor in enumerate(inputs[1:]) if tensor is not None]
    runner = Runner(device, place, program, ("x", *(Inputs._fields[1 + index] for index in present), *outputs))
    # torch.empty is quicker with its sizes spread out than in a tuple.
    sizes: list[tuple[Any, torch.dtype]] = [(shape or ((),), dtype) for shape, dtype in parts]

    def call(x: torch.Tensor, extras: Any) -> list[torch.Tensor]:
        made, addresses = [], [x.data_ptr()]
        for index in present:
            addresses.append(extras[index].data_ptr())
        for size, dtype in sizes:
            made.append(tensor := torch.empty(*size, dtype=dtype, device=place))
            addresses.append(tensor.data_ptr())
        runner.run(addresses)
        return made

    return call


def _describe(recipe: Recipe, inputs: Inputs, parts: list[Allocation]) -> Cast:
    tensors = _sources(inputs)
    outer, inner = [(1, (0, 0)), (1, (0, 0)), *stack_axes(*tensors)][-2:]
    sources = [
        Source(
            NUMBERS[tensor.dtype],
            pointer_to(name, tensor),
            tensor.shape[-2],
            tensor.shape[-1],
            tensor.stride(-2),
            tensor.stride(-1),
            (outer[0], inner[0]),
            (outer[1][index], inner[1][index]),
        )
        for index, (name, tensor) in enumerate(zip(Inputs._fields, tensors, strict=False))
    ]

    def result(name: str, x: Source, hadamard: int | None) -> Result:
        derive = derives_global_scale(recipe, inputs)
        matrix = PlacedOperand.dense(
            name, FORMATS[recipe.format], x.rows, x.k, batch=x.batch, scale_layout=recipe.scale_layout
        )
        if inputs.offs is not None:
            grouped = Pointer(Buffer(f"{name}_scale", int(np.prod(parts[1][0]))))
            matrix = replace(matrix, scale=replace(matrix.scale, pointer=grouped))
        if derive:
            count = x.batch if recipe.per_matrix else 1
            pointer, strides = Pointer(Buffer(f"{name}_global", 4 * count)), (int(count > 1), 0)
        else:
            pointer = pointer_to("global_scale", inputs.global_scale)
            strides = global_strides(inputs.global_scale, tensors[0])
        return Result(replace(matrix, global_scale=View(pointer, *strides)), derive, hadamard)

    x, offs = sources[0], inputs.offs
    return Cast(
        x,
        result("q", x, None if recipe.both else recipe.hadamard),
        result("qt", x.transposed(), recipe.hadamard) if recipe.both else None,
        scale_rounding=recipe.scale_rounding,
        square_blocks=bool(recipe.square_blocks),
        seed=NULL if inputs.seed is None else pointer_to("seed", inputs.seed),
        prologue=recipe.prologue,
        other=sources[1] if recipe.prologue else None,
        eps=float(recipe.eps),
        groups=None if offs is None else Groups(pointer_to("offs", offs), len(offs), recipe.offs_axis),
    )


def _fill_empty(recipe: Recipe, parts: list[Allocation], x: torch.Tensor, extras: Extras) -> list[torch.Tensor]:
    """With no elements there may still be scales, for rows or whole tensors. They are those of zeros."""
    zero = reference.quantize(np.zeros((1, 1)), recipe.format)
    assert zero.scale is not None
    values = [0, 0 if recipe.scale_layout == "swizzled" else zero.scale.item()]
    if derives_global_scale(recipe, _inputs(x, extras)):
        values.append(np.asarray(zero.global_scale).item())
    return [
        torch.full(shape, value, dtype=dtype if dtype.itemsize > 1 else torch.uint8, device=x.device).view(dtype)
        for (shape, dtype), value in zip(parts, values * (1 + recipe.both), strict=True)
    ]
