"""The operator behind every matmul function, and what it prepares."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.compiler import is_dynamo_compiling

from mxgen.errors import ArgumentError
from mxgen.ops.arguments import check_tensor
from mxgen.ops.choices import chosen
from mxgen.ops.dispatch import (
    PREPARED,
    Prepared,
    Runner,
    Tensors,
    allocator,
    contiguous_strides,
    device_for,
    launching,
    span_of,
)
from mxgen.ops.gemm.checks import Matmul, check_out
from mxgen.ops.gemm.cpu import run_reference
from mxgen.ops.gemm.fusion import INPUT_SLOTS, InputTensor
from mxgen.ops.gemm.lowering import arranged, inputs, problem_for, writable_view
from mxgen.ops.operators import is_traced
from mxgen.ops.planes import steps
from mxgen.ops.prepared import SCALES, SWIZZLED_SCALES, Operator, Options
from mxgen.ops.resizing import Allocate, Template, planned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.program import Program
from mxgen.plan.restacking import plan_restacked
from mxgen.runtime.device import Device
from mxgen.targets import Machine
from mxgen.verify import first_use

Arguments = Mapping[str, Any]
"""A call's arguments by their names in the operator's schema, and the caller's output or None as "out"."""

_BY_ROW = (SCALES, "a_global", "a_zero", "offs", *INPUT_SLOTS, "initial")

_forced: Config | None = None


@contextlib.contextmanager
def forced(config: Config | None) -> Iterator[None]:
    """Makes every matmul in this process use `config` for a while. It is for tuning and tests."""
    global _forced
    before, _forced = _forced, config
    PREPARED.clear()
    try:
        yield
    finally:
        _forced = before
        PREPARED.clear()


def decided(device: Device, problem: Problem) -> tuple[Machine, Config]:
    """What to plan the call for, and with."""
    config = _forced or chosen(problem, device.machine)
    machine = first_use.gemm_machine(device, problem, config)
    return machine, config if machine is device.machine else chosen(problem, machine)


def _planner(device: Device, problem: Problem) -> Callable[[Problem], Program]:
    machine, config = decided(device, problem)
    return functools.partial(plan_gemm, machine=machine, config=config)


def _restacking_planner(matrices: int, device: Device, problem: Problem) -> Callable[[Problem], Program]:
    machine, config = decided(device, problem)
    return functools.partial(plan_restacked, machine=machine, config=config, matrices=matrices)


def load(device: Device, place: torch.device, problem: Problem, buffers: Sequence[str], scale_matrices: int) -> Runner:
    planner = _planner if scale_matrices == 1 else functools.partial(_restacking_planner, scale_matrices)
    return planned(planner, device, place, problem, buffers)


def for_any_rows(run: Prepared, runner: Runner, problem: Problem, call: Matmul) -> Prepared:
    """`run`, as a `Template` if the checks of `call` and its problem hold for any other number of rows."""
    a = call.a
    one_scale_each = a.scale is not None and not a.format.group_rows and a.leading
    if not problem.chosen_by_range or one_scale_each or (a.swizzled and a.leading):
        return run
    if call.w.leading and call.offs is None:
        return run
    views = problem.a.buffers("a") | {slot: x.view for slot, x in zip(call.fusion.inputs, problem.inputs, strict=True)}
    growing = [name for name, view in views.items() if view.row_stride] + [SWIZZLED_SCALES] * a.swizzled
    return Template(run, runner, problem, _planner, frozenset(growing), _result_allocator(call))


class CheckedOperator(Operator):
    """An operator whose arguments describe a matmul.

    `inputs` maps each tensor to its buffer (see `lowering.inputs`); a name that ends in "?" is optional. `options` is
    the schema of the other arguments. `describe` does all the checks. With `out`, there is one more tensor: the
    caller's output or None, which messages call by that name. `any_rows` says that the checks are those of `gemm`
    and `grouped_gemm`, which `for_any_rows` knows.
    """

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, str],
        options: str,
        describe: Callable[[Arguments], Matmul],
        returns: str,
        out: str | None = None,
        *,
        any_rows: bool = False,
    ) -> None:
        keys = (*inputs, "initial?") if out else tuple(inputs)
        arguments = [f"Tensor? {key[:-1]}" if key.endswith("?") else f"Tensor {key}" for key in keys]
        schema = f"{name}({', '.join(filter(None, (*arguments, options)))}) -> {returns}"
        super().__init__(schema, _BY_ROW if any_rows else None, any_axes=True)
        self.buffers = {key.rstrip("?"): buffer for key, buffer in inputs.items()}
        self._keys = (*self.buffers, "out") if out else tuple(self.buffers)
        self._names, self._out_name = (*self.buffers, out) if out else tuple(self.buffers), out
        self._optional = tuple(key.endswith("?") for key in keys)
        self._describe = describe

    def given_buffers(self, tensors: Tensors) -> dict[str, Tensor]:
        """The inputs that are there, in order."""
        buffers = zip(self.buffers.values(), tensors, strict=False)
        return {name: tensor for name, tensor in buffers if tensor is not None}

    def described(self, tensors: Tensors, options: Options) -> Matmul:
        """The call, after all its checks."""
        names = self.spelled(options)
        self._check_types(names, tensors)
        given = dict(zip((*self._keys, *self.option_names), (*tensors, *options), strict=True))
        first = next(iter(self.buffers))
        place = given[first].device
        for name, tensor in zip(names, tensors, strict=True):
            if tensor is not None and tensor.device != place:
                raise ArgumentError(f"{name}: got a tensor on {tensor.device}, expected {place}, as {first}")
        call = self._describe(given)
        if self._out_name and given["out"] is not None:
            check_out(self._out_name, given["out"], call)
        return call

    def spelled(self, options: Options) -> Sequence[str]:
        """What messages call each tensor. An epilogue's inputs go by the caller's names for them."""
        if "input_names" not in self.option_names:
            return self._names
        given = options[self.option_names.index("input_names")].split(",")
        own = {slot: f"inputs['{name}']" for slot, name in zip(INPUT_SLOTS, given, strict=False) if name}
        return [own.get(name, name) for name in self._names]

    def _check_types(self, names: Sequence[str], tensors: Tensors) -> None:
        for name, optional, tensor in zip(names, self._optional, tensors, strict=True):
            if tensor is not None or not optional:
                check_tensor(name, tensor)
                if not is_dynamo_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
                    raise ArgumentError(f"{name}: got a sparse or nested tensor, expected a dense one")

    def check(self, tensors: Tensors, options: Options) -> None:
        if is_traced():
            self._check_types(self.spelled(options), tensors)
        else:
            self.described(tensors, options)


class MatmulOperator(CheckedOperator):
    """One public matmul function. Its tensors are its inputs, and then the caller's output or None.

    The torch operator writes to no argument. For the output it takes `initial`, and returns what that would become.
    """

    def __init__(
        self,
        name: str,
        inputs: Mapping[str, str],
        options: str,
        describe: Callable[[Arguments], Matmul],
        out: str = "out",
        *,
        any_rows: bool = False,
    ) -> None:
        super().__init__(name, inputs, options, describe, "Tensor", out, any_rows=any_rows)

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        return PreparedMatmul(self, options).run

    def settled(self, prepared: Any, tensors: Tensors) -> Prepared:
        return prepared.__self__.settled or prepared

    def fake(self, tensors: Tensors, options: Options) -> Tensor:
        call = self.described(tensors, options)
        return call.a.data.new_empty(call.shape, dtype=call.dtype)

    def dispatch(self, tensors: Tensors, options: Options) -> Tensor:
        *_, out = tensors
        result = super().dispatch(tensors, options)
        return result if out is None else out.copy_(result)

    def real(self, tensors: Tensors, options: Options) -> Tensor:
        *operands, initial = tensors
        if initial is not None:
            tensors = (*operands, initial.clone(memory_format=torch.contiguous_format))
        return self.call(tensors, options, dispatched=True)


@dataclass(frozen=True, slots=True)
class InPlace:
    """Kernels that take the caller's own addresses."""

    runner: Runner
    input_spans: tuple[int, ...]  # the bytes that each reaches over, if the caller gives the output
    out_span: int


class PreparedMatmul:
    """Serves calls that are alike. Only arranging one shows whether kernels can use the caller's tensors in place.

    If they can, later calls only launch. Otherwise each makes its copies anew, and the plan for those is kept.
    """

    __slots__ = ("_accumulating", "_operator", "_options", "_out_index", "_runners", "in_place", "settled")

    def __init__(self, operator: MatmulOperator, options: Options) -> None:
        self._operator, self._options, self._out_index = operator, options, len(operator.buffers)
        self.in_place: InPlace | None = None
        self.settled: Prepared | None = None
        self._accumulating: dict[tuple[bool, ...], InPlace] = {}  # by which tensors are the output itself
        self._runners: dict[Problem, Runner] = {}

    def run(self, tensors: Tensors, addresses: list[int]) -> Tensor:
        in_place, out = self.in_place, tensors[self._out_index]
        if out is None:
            return self._arrange_and_run(tensors, None) if self.settled is None else self.settled(tensors, addresses)
        start = out.data_ptr()
        if self._accumulating:
            in_place = self._accumulating.get(tuple([address == start for address in addresses]), in_place)
        if in_place is None or _overlaps(start, in_place.out_span, addresses, in_place.input_spans):
            return self._arrange_and_run(tensors, out)
        in_place.runner.run(addresses)
        _increment_version((out,))
        return out

    def _keep(self, in_place: InPlace, same: tuple[bool, ...] | None) -> None:
        if same:
            self._accumulating[same] = in_place
        else:
            self.in_place = in_place

    def _with_other_rows(
        self, spans: tuple[int, ...], same: tuple[bool, ...] | None, runner: Runner, tensors: Tensors
    ) -> Prepared:
        """Of a call with an output. An input that is the output has no span."""
        *own_spans, out_span = [span_of(tensor) for tensor in tensors if tensor is not None]
        prepared = PreparedMatmul(self._operator, self._options)
        input_spans = tuple([span and own for span, own in zip(spans, own_spans, strict=True)])
        prepared._keep(InPlace(runner, input_spans, out_span), same)
        return prepared.run

    def _arrange_and_run(self, tensors: Tensors, out: Tensor | None) -> Tensor:
        described = self._operator.described(tensors, self._options)
        result = described.a.data.new_empty(described.shape, dtype=described.dtype) if out is None else out
        if not result.numel():
            return result
        place = result.device
        device = device_for(place)
        if device is None and out is None and described.offs is not None:
            result.view(torch.uint8).zero_()
        if not described.groups:
            return result
        given = self._operator.given_buffers(tensors)
        addresses = [tensor.data_ptr() for tensor in given.values()]
        # A thread reads each element of a matrix input before it writes that output, so the two may be one.
        accumulated = [name for name, each in described.fusion.inputs.items() if _is_the_output(each, out)]
        spans = tuple(0 if out is None or name in accumulated else span_of(tensor) for name, tensor in given.items())

        call = arranged(described, for_kernels=device is not None)
        target = writable_view(result, call)
        staged = target is None or _overlaps(result.data_ptr(), span_of(result), addresses, spans)
        if staged or target is None:
            target = result.clone(memory_format=torch.contiguous_format).view(call.shape)
        if device is None:
            run_reference(call, target)
        else:
            problem, read = problem_for(call, target, in_place=bool(accumulated) and not staged), inputs(call)
            if (runner := self._runners.get(problem)) is None:
                runner = self._runners[problem] = load(device, place, problem, (*given, "out"), call.scale_matrices)
            read_addresses = [read[name].data_ptr() for name in given]
            runner(*read_addresses, target.data_ptr())
            if read_addresses == addresses and not staged:
                into_new = launching(runner, _result_allocator(described)(place, described.shape, described.dtype))
                same = (*[address == result.data_ptr() for address in addresses], True) if accumulated else None
                self._keep(InPlace(runner, spans, span_of(result)), same)
                self.settled = for_any_rows(into_new if out is None else self.run, runner, problem, described)
                if out is not None and isinstance(self.settled, Template):
                    into = functools.partial(self._with_other_rows, spans, same)
                    self.settled = replace(self.settled, growing=self.settled.growing | {"initial"}, into=into)
        if staged:
            result.copy_(target.view(result.shape))
        elif out is not None:
            _increment_version((out,))
        return result


def _is_the_output(given: InputTensor, out: Tensor | None) -> bool:
    tensor = given.tensor
    if out is None or given.kind != "matrix":
        return False
    return (tensor.data_ptr(), tensor.dtype, steps(tensor)) == (out.data_ptr(), out.dtype, steps(out))


def _result_allocator(call: Matmul) -> Allocate:
    """Groups may leave outputs unwritten, which torch fills in deterministic mode."""
    return allocator if call.offs is None else _through_torch


def _through_torch(place: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], Tensor]:
    return functools.partial(torch.empty_strided, shape, contiguous_strides(shape), dtype=dtype, device=place)


def _overlaps(start: int, nbytes: int, addresses: Sequence[int], spans: Sequence[int]) -> bool:
    """Whether the bytes from `start` meet any of `spans`, each of which begins at its address."""
    end = start + nbytes
    for index, span in enumerate(spans):
        address = addresses[index]
        if address < end and start < address + span:
            return True
    return False
