"""The operator behind `moe`, and what it prepares."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxgen.errors import ArgumentError, ArgumentTypeError, checked_flag
from mxgen.formats import checked_precision
from mxgen.ops.arguments import check_tensor
from mxgen.ops.dispatch import PREPARED, Prepared, Runner, Tensors, allocator, device_for, launching
from mxgen.ops.moe.checks import Moe, checked_moe
from mxgen.ops.moe.cpu import run_on_cpu
from mxgen.ops.moe.lowering import lowered
from mxgen.ops.operators import is_traced
from mxgen.ops.prepared import Operator, Options
from mxgen.ops.resizing import Template, planned
from mxgen.plan.gemm.config import Config
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.select import Configs, choose_ways, plan_ways
from mxgen.plan.program import Program
from mxgen.runtime.device import Device
from mxgen.verify import first_use

_ROUTING = ("expert_ids", "expert_weights")
_REQUIRED = ("x", "w_in", "w_out", *_ROUTING)

_forced: Configs = (None, None)


@contextlib.contextmanager
def forced(first: Config | None, second: Config | None) -> Iterator[None]:
    """Makes every layer in this process use these configs for its matmuls for a while. It is for tuning and tests."""
    global _forced
    before, _forced = _forced, (first, second)
    PREPARED.clear()
    try:
        yield
    finally:
        _forced = before
        PREPARED.clear()


def _planner(device: Device, layer: Layer) -> Callable[[Layer], Program]:
    ways = choose_ways(layer, device.machine, _forced)
    machine = first_use.moe_machine(device, layer, ways)
    first, second = ways if machine is device.machine else choose_ways(layer, machine)
    return functools.partial(plan_ways, machine=machine, first=first, second=second)


class MoeOperator(Operator):
    def __init__(self, schema: str) -> None:
        super().__init__(schema, _ROUTING)

    def described(self, tensors: Tensors, options: Options) -> Moe:
        """The call, after all its checks."""
        self._check_types(tensors, options)
        place = tensors[0].device
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is not None and tensor.device != place:
                raise ArgumentError(f"{name}: got a tensor on {tensor.device}, expected {place}, as x")
        return checked_moe(dict(zip((*self.tensor_names, *self.option_names), (*tensors, *options), strict=True)))

    def _check_types(self, tensors: Tensors, options: Options) -> None:
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is not None or name in _REQUIRED:
                check_tensor(name, tensor)
                if not is_dynamo_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
                    raise ArgumentError(f"{name}: got a sparse or nested tensor, expected a dense one")
        *_, epilogue, interleaved, _, precision = options
        if epilogue is not None and not isinstance(epilogue, str):
            raise ArgumentTypeError(f"epilogue: got {type(epilogue).__name__}, expected a string such as 'swiglu'")
        checked_flag("interleaved", interleaved)
        checked_precision(precision)

    def check(self, tensors: Tensors, options: Options) -> None:
        if is_traced():
            self._check_types(tensors, options)
        else:
            self.described(tensors, options)

    def fake(self, tensors: Tensors, options: Options) -> Tensor:
        x = self.described(tensors, options).x
        return x.new_empty(x.shape)

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        call = self.described(tensors, options)
        device = device_for(call.x.device)
        if call.is_empty:
            return lambda tensors, _: tensors[0].new_zeros(tensors[0].shape)
        if device is None:
            return lambda tensors, _: run_on_cpu(self.described(tensors, options))
        return PreparedMoe(self, options)

    def settled(self, prepared: Prepared, tensors: Tensors) -> Prepared:
        return prepared.in_place or prepared if isinstance(prepared, PreparedMoe) else prepared


class PreparedMoe:
    """Serves calls that are alike. If kernels can read the caller's tensors in place, later calls only launch."""

    __slots__ = ("_operator", "_options", "_runners", "in_place")

    def __init__(self, operator: MoeOperator, options: Options) -> None:
        self._operator, self._options = operator, options
        self.in_place: Prepared | None = None
        self._runners: dict[Layer, Runner] = {}

    def __call__(self, tensors: Tensors, addresses: list[int]) -> Tensor:
        call, names = self._operator.described(tensors, self._options), self._operator.given(tensors)
        place, (layer, read) = call.x.device, lowered(call)
        if (runner := self._runners.get(layer)) is None:
            device = device_for(place)
            assert device is not None
            runner = self._runners[layer] = planned(_planner, device, place, layer, (*names, "out"))
        run = launching(runner, allocator(place, call.x.shape, call.x.dtype))
        read_addresses = [read[name].data_ptr() for name in names]
        if read_addresses == addresses:
            self.in_place = Template(run, runner, layer, _planner, frozenset(("x", *_ROUTING)))
        return run(tensors, read_addresses)


_TENSORS = (
    "Tensor x, Tensor w_in, Tensor? w_in_scale, Tensor? w_in_global, Tensor w_out, Tensor? w_out_scale, "
    "Tensor? w_out_global, Tensor expert_ids, Tensor expert_weights, Tensor? bias_in, Tensor? bias_out"
)
_OPTIONS = (
    "str? w_in_format, str w_in_layout, SymInt w_in_k, str? w_out_format, str w_out_layout, SymInt w_out_k, "
    "str? epilogue, bool interleaved, str? activation, str precision"
)
MOE = MoeOperator(f"moe({_TENSORS}, {_OPTIONS}) -> Tensor")
MOE_WITH_ZEROS = MoeOperator(
    f"moe_zero_points({_TENSORS}, Tensor? w_in_zero, Tensor? w_out_zero, {_OPTIONS}) -> Tensor"
)
