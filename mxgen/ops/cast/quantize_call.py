"""Prepares a quantising cast: as generated kernels for a device that runs them, else as the numpy reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mxgen import reference
from mxgen.formats import swizzled_size
from mxgen.operand import PLANES, Operand
from mxgen.ops.cast.quantize_arguments import Allocation, QuantizeInputs, QuantizeOptions, Results, check, results_of
from mxgen.ops.cast.quantize_cpu import run_reference
from mxgen.ops.dispatch import Prepared, Runner, Tensors, allocator, device_for, launching_several, pointer_to
from mxgen.ops.planes import StackAxis, stack_axes
from mxgen.ops.prepared import Operator, Options
from mxgen.ops.resizing import Template
from mxgen.ops.storage import NUMBERS
from mxgen.plan.cast.problem import Cast, Groups, Result, Source
from mxgen.plan.cast.quantize import plan_quantize
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.runtime.device import Device
from mxgen.verify import first_use


class QuantizeOperator(Operator):
    """It returns the planes of `results_of`, in order."""

    def named(self, tensors: Tensors, options: Options) -> tuple[QuantizeOptions, QuantizeInputs]:
        return QuantizeOptions(*options), QuantizeInputs(*tensors)

    def check(self, tensors: Tensors, options: Options) -> None:
        check(*self.named(tensors, options))

    def fake(self, tensors: Tensors, options: Options) -> list[Tensor]:
        options, inputs = self.named(tensors, options)
        check(options, inputs)
        outputs = _buffers(results_of(options, inputs))
        return [inputs.x.new_empty(output.shape, dtype=output.dtype) for output in outputs.values()]

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        settings, inputs = self.named(tensors, options)
        check(settings, inputs)
        results, place = results_of(settings, inputs), inputs.x.device
        device = device_for(place)
        if inputs.x.numel() == 0:
            return lambda *_: [plane for result in results.values() for plane in _of_no_elements(result, place)]
        if device is None:
            return lambda tensors, _: run_reference(settings, results, self.named(tensors, options)[1])
        vectors = {"global_scale": inputs.global_scale, "offs": inputs.offs, "importance": inputs.importance}
        if any(tensor is not None and not tensor.is_contiguous() for tensor in vectors.values()):
            return self.on_copies(vectors, options)
        if len(stack_axes(*_matrices(inputs).values())) > 2:
            return self.on_copies(("x", "other"), options)

        cast, outputs = describe(settings, inputs, results), _buffers(results)
        runner = Runner(device, place, _planner(device, cast)(cast), (*self.given(tensors), *outputs))
        run = launching_several(runner, [allocator(place, output.shape, output.dtype) for output in outputs.values()])
        matrix = cast.result.matrix
        if cast.is_by_token and inputs.x.dim() == 3:
            return Template(run, runner, cast, _planner, frozenset(["x"]), allocator, {2: lambda rows: (rows,)})
        if not cast.resizable or inputs.x.dim() != 2:
            return run
        shapes = {1: lambda rows: (swizzled_size(rows, matrix.scale_columns),)} if matrix.swizzled else {}
        strides = {
            "x": 1,
            "other": cast.other and cast.other.row_stride,
            "global_scale": matrix.global_scale.row_stride,
        }
        return Template(run, runner, cast, _planner, frozenset(filter(strides.get, strides)), allocator, shapes)


class SearchOperator(QuantizeOperator):
    """The cast with a scale search, and only the arguments that go with one."""

    def named(self, tensors: Tensors, options: Options) -> tuple[QuantizeOptions, QuantizeInputs]:
        (x, global_scale, offs, importance), (format, rounding, layout, offs_axis, per_matrix) = tensors, options
        settings = QuantizeOptions(format, rounding, layout, False, None, False, None, 0.0, offs_axis, per_matrix, True)
        return settings, QuantizeInputs(x, None, global_scale, None, offs, importance)


QUANTIZE = QuantizeOperator(
    "quantize(Tensor x, Tensor? other, Tensor? global_scale, Tensor? seed, Tensor? offs, str format, "
    "str? scale_rounding, str scale_layout, bool both, int? hadamard, bool square_blocks, str? prologue, float eps, "
    "int offs_axis, bool per_matrix) -> Tensor[]",
    by_row=("other", "global_scale"),
)
QUANTIZE_WITH_SEARCH = SearchOperator(
    "quantize_with_search(Tensor x, Tensor? global_scale, Tensor? offs, Tensor? importance, str format, "
    "str? scale_rounding, str scale_layout, int offs_axis, bool per_matrix) -> Tensor[]"
)


def _buffers(results: Results) -> dict[str, Allocation]:
    return {buffer: plane for name, result in results.items() for buffer, plane in result.buffers(name).items()}


def _planner(device: Device, cast: Cast) -> Callable[[Cast], Program]:
    plan_quantize(cast, device.machine)  # first, so that a cast which cannot be planned starts no trial
    return functools.partial(plan_quantize, machine=first_use.quantize_machine(device, cast))


def _matrices(inputs: QuantizeInputs) -> dict[str, Tensor]:
    """x and the prologue's other operand, as stacks of the same shape."""
    x = torch.atleast_2d(inputs.x)
    return {"x": x} if inputs.other is None else {"x": x, "other": inputs.other.expand(x.shape)}


def _sources(inputs: QuantizeInputs) -> dict[str, Source]:
    matrices = _matrices(inputs)
    single = StackAxis(1, (0,) * len(matrices))
    *_, outer, inner = single, single, *stack_axes(*matrices.values())
    return {
        name: Source(
            NUMBERS[tensor.dtype],
            pointer_to(name, tensor),
            rows=tensor.shape[-2],
            k=tensor.shape[-1],
            row_stride=tensor.stride(-2),
            k_stride=tensor.stride(-1),
            stack=(outer.size, inner.size),
            stack_strides=(outer.strides[index], inner.strides[index]),
        )
        for index, (name, tensor) in enumerate(matrices.items())
    }


def _given_global_scale(inputs: QuantizeInputs) -> View:
    """It is contiguous, and holds one value, one for each row or one for each matrix."""
    global_scale, pointer = inputs.global_scale, pointer_to("global_scale", inputs.global_scale)
    if global_scale is None or global_scale.numel() == 1:
        return View(pointer)
    return View(pointer, inputs.x.shape[-2], 1) if global_scale.dim() == inputs.x.dim() else View(pointer, 1)


def _importance(importance: Tensor | None) -> View:
    """It is contiguous, and holds one row, or one for each matrix."""
    pointer = pointer_to("importance", importance)
    return View(pointer) if importance is None or importance.dim() == 1 else View(pointer, importance.shape[-1])


def describe(options: QuantizeOptions, inputs: QuantizeInputs, results: Results) -> Cast:
    sources, offs = _sources(inputs), inputs.offs

    def result(name: str, x: Source, hadamard: int | None) -> Result:
        made = results[name]
        matrix = PlacedOperand.dense(name, made.format, x.rows, x.k, batch=x.batch, scale_layout=made.scale_layout)
        if offs is not None:
            assert made.scale is not None
            grouped = Pointer(Buffer(name + PLANES["scale"], made.scale.nbytes))
            matrix = replace(matrix, scale=replace(matrix.scale, pointer=grouped))
        if made.global_scale is None:
            global_scale = _given_global_scale(inputs)
        else:
            derived = Pointer(Buffer(name + PLANES["global_scale"], made.global_scale.nbytes))
            global_scale = View(derived, batch_stride=int(math.prod(made.global_scale.shape) > 1))
        matrix = replace(matrix, global_scale=global_scale)
        return Result(matrix, made.global_scale is not None, hadamard, _importance(inputs.importance))

    x = sources["x"]
    return Cast(
        x,
        result("q", x, None if options.both else options.hadamard),
        result("qt", x.transposed(), options.hadamard) if options.both else None,
        scale_rounding=options.scale_rounding,
        square_blocks=bool(options.square_blocks),
        seed=pointer_to("seed", inputs.seed),
        prologue=options.prologue,
        other=sources["other"] if options.prologue else None,
        eps=float(options.eps),
        groups=None if offs is None else Groups(pointer_to("offs", offs), len(offs), options.offs_axis),
        scale_search=options.scale_search,
    )


def _of_no_elements(result: Operand[Allocation], place: torch.device) -> list[Tensor]:
    """With no elements there may still be scales, for rows or whole tensors. They are those of zeros."""
    zero, planes = reference.quantize(np.zeros((1, 1)), result.format), []
    for name, (shape, dtype) in result.planes().items():
        is_padding = name == "scale" and result.swizzled
        value = 0 if is_padding else np.ravel(getattr(zero, name))[0].item()
        stored_as = {1: torch.uint8, 2: torch.int16}.get(dtype.itemsize, dtype)
        planes.append(torch.full(shape, value, dtype=stored_as, device=place).view(dtype))
    return planes
