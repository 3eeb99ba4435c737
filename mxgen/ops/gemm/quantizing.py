"""The operator of a matmul whose result is quantised, and what it prepares."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxgen.operand import PLANES, Operand
from mxgen.ops.cast.quantize_arguments import Allocation, QuantizeInputs, QuantizeOptions, allocation_for
from mxgen.ops.cast.quantize_call import QUANTIZE
from mxgen.ops.cast.quantize_cpu import cast_from
from mxgen.ops.dispatch import Prepared, Runner, Tensors, allocator, device_for, launching_several, pointer_to
from mxgen.ops.gemm.call import Arguments, CheckedOperator, for_any_rows, load
from mxgen.ops.gemm.checks import Matmul
from mxgen.ops.gemm.cpu import ResultReader
from mxgen.ops.gemm.fusion import CastRequest
from mxgen.ops.gemm.lowering import arranged, inputs, problem_for
from mxgen.ops.prepared import Options
from mxgen.plan.cast.problem import Result
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer


class QuantizingMatmulOperator(CheckedOperator):
    """It returns the planes of a QTensor. The global scale is among them only if it is derived."""

    def __init__(
        self, name: str, inputs: Mapping[str, str], options: str, describe: Callable[[Arguments], Matmul]
    ) -> None:
        super().__init__(name, inputs, options, describe, "Tensor[]", any_rows=True)

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        return PreparedQuantizingMatmul(self, options).run

    def settled(self, prepared: Any, tensors: Tensors) -> Prepared:
        return prepared.__self__.in_place or prepared

    def fake(self, tensors: Tensors, options: Options) -> list[Tensor]:
        call = self.described(tensors, options)
        return [call.a.data.new_empty(shape, dtype=dtype) for shape, dtype in _allocation(call).planes().values()]


class PreparedQuantizingMatmul:
    """As `PreparedMatmul`, with results that are always new."""

    __slots__ = ("_operator", "_options", "_runners", "in_place")

    def __init__(self, operator: QuantizingMatmulOperator, options: Options) -> None:
        self._operator, self._options = operator, options
        self.in_place: Prepared | None = None
        self._runners: dict[Problem, Runner] = {}

    def run(self, tensors: Tensors, addresses: list[int]) -> list[Tensor]:
        described = self._operator.described(tensors, self._options)
        place, made = described.a.data.device, _allocation(described)
        device = device_for(place)
        if device is None or not (math.prod(described.shape) and described.groups):
            return _without_kernels(described)

        call = arranged(described, for_kernels=True)
        given, outputs = self._operator.given_buffers(tensors), made.buffers("out")
        problem = replace(problem_for(call, None), quantized=_result(made, call))
        if (runner := self._runners.get(problem)) is None:
            runner = self._runners[problem] = load(device, place, problem, (*given, *outputs), call.scale_matrices)
        run = launching_several(runner, [allocator(place, shape, dtype) for shape, dtype in outputs.values()])
        read = inputs(call)
        read_addresses = [read[name].data_ptr() for name in given]
        if read_addresses == addresses:
            self.in_place = for_any_rows(run, runner, problem, described) if _rows_stand_alone(made) else run
        return run(tensors, read_addresses)


def _request(call: Matmul) -> CastRequest:
    assert call.fusion.cast is not None
    return call.fusion.cast


def _allocation(call: Matmul) -> Operand[Allocation]:
    cast = _request(call)
    return allocation_for(cast.format.name, call.shape, cast.scale_layout, cast.global_scale)


def _rows_stand_alone(made: Operand[Allocation]) -> bool:
    """Whether each row has plain scales of its own."""
    return made.format.group_rows == 1 and not made.swizzled


def _result(made: Operand[Allocation], call: Matmul) -> Result:
    """`call` is arranged. Where it has folded a stack, so does the result, if nothing tells the two apart."""
    cast, batch, rows = _request(call), math.prod(made.leading), made.rows
    if _rows_stand_alone(made):
        batch, rows, _ = call.shape
    placed = PlacedOperand.dense("out", made.format, rows, made.k, batch=batch, scale_layout=made.scale_layout)
    derive, buffer = made.global_scale is not None, "out" + PLANES["global_scale"]
    global_scale = Pointer(Buffer(buffer, 4)) if derive else pointer_to(buffer, cast.global_scale)
    return Result(replace(placed, global_scale=View(global_scale)), derive)


def _without_kernels(call: Matmul) -> list[Tensor]:
    """For CPU tensors, and for calls with nothing to multiply, whose result is the cast of zeros."""
    cast, made = _request(call), _allocation(call)
    options = QuantizeOptions(cast.format.name, None, cast.scale_layout, False, None, False, None, 0.0, 0, False)
    zeros = call.a.data.new_zeros((), dtype=torch.float32).expand(call.shape)
    given = QuantizeInputs(zeros, None, cast.global_scale, None, None)
    if not (zeros.numel() and call.groups):
        return QUANTIZE.real(given[: len(QUANTIZE.tensor_names)], options[: len(QUANTIZE.option_names)])
    return cast_from(ResultReader(arranged(call, for_kernels=False), made.shape), options, made, given)
