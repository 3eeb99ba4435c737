"""The one path that every matmul takes: checks, plan and load on the first call, and one lookup after that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.graph import increment_version
from torch.compiler import is_dynamo_compiling

from mxgen.errors import ArgumentError
from mxgen.ops.arguments import check_tensor
from mxgen.ops.dispatch import PREPARED, Runner, allocator, device_for, remember, span_of
from mxgen.ops.gemm.checks import Matmul, check_out
from mxgen.ops.gemm.cpu import run_reference
from mxgen.ops.gemm.lowering import arranged, inputs, problem_for, writable_view
from mxgen.ops.operators import PLAIN_TYPES, define, is_traced, refuse_tangents
from mxgen.plan.gemm.problem import Problem
from mxgen.runtime.device import Device
from mxgen.verify.first_use import proven_gemm

if TYPE_CHECKING:
    from mxgen.plan.gemm.config import Config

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


def _load(device: Device, place: torch.device, problem: Problem, buffers: Sequence[str]) -> Runner:
    plan = functools.partial(proven_gemm, problem=problem, config=_forced)
    return Runner(device, place, plan(device), buffers, plan)


@dataclass(frozen=True, slots=True)
class Prepared:
    """A call whose kernels take the caller's own addresses."""

    runner: Runner
    allocate: Callable[[], Tensor]
    spans: tuple[int, ...]  # the bytes that each tensor reaches over, the result last


def _result_allocator(call: Matmul, result: Tensor) -> Callable[[], Tensor]:
    shape, strides = call.shape, result.stride()
    if call.offs is None:
        return allocator(result.device, shape, strides, call.dtype)
    # Groups may leave outputs unwritten, which torch fills in deterministic mode.
    return functools.partial(torch.empty_strided, shape, strides, dtype=call.dtype, device=result.device)


def _overlaps(addresses: Sequence[int], spans: Sequence[int]) -> bool:
    """Whether the last range of bytes meets any other."""
    start = addresses[-1]
    end = start + spans[-1]
    for index in range(len(addresses) - 1):
        if addresses[index] < end and start < addresses[index] + spans[index]:
            return True
    return False


class MatmulOperator:
    """One public matmul function, and its operator `torch.ops.mxgen.<name>`.

    `tensors` maps each tensor argument to its buffer (see `matmul_problem.inputs`); a name that ends in "?" is
    optional. `options` is the schema of the other arguments. `describe` takes the tensors, the caller's `out` and
    the options, in that order, and does all the checks.

    The operator writes to no argument. In place of `out` it takes `initial`, and returns what `out` would become.
    """

    def __init__(
        self, name: str, tensors: Mapping[str, str], options: str, describe: Callable[..., Matmul], out: str = "out"
    ) -> None:
        self._names = (*(argument.rstrip("?") for argument in tensors), out)
        self._optional = (*(argument.endswith("?") for argument in tensors), True)
        self._buffers = tuple(tensors.values())
        self._describe = describe
        arguments = [f"Tensor? {key[:-1]}" if key.endswith("?") else f"Tensor {key}" for key in (*tensors, "initial?")]
        self._operator = define(
            f"{name}({', '.join(filter(None, (*arguments, options)))}) -> Tensor", self._real, self._fake
        )

    def call(self, options: tuple[Any, ...], *tensors: Any) -> Tensor:
        """Multiplies. The last of `tensors` is `out`, or None."""
        if is_traced():
            refuse_tangents(tensors)
            return self._dispatch(options, tensors)
        return self._launch(options, tensors, False)

    def _launch(self, options: tuple[Any, ...], tensors: tuple[Any, ...], dispatched: bool) -> Tensor:
        parts: list[Any] = [self, options]
        addresses = []
        for tensor in tensors:
            if tensor is None:
                parts.append(None)
            elif dispatched or (
                type(tensor) in PLAIN_TYPES and not (tensor.is_neg() or (tensor.requires_grad and is_grad_enabled()))
            ):
                try:
                    address = tensor.data_ptr()
                except RuntimeError:  # it has no dense storage, which the checks will say
                    return self._dispatch(options, tensors)
                addresses.append(address)
                parts.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 31))
            else:
                return self._dispatch(options, tensors)
        signature = tuple(parts)
        try:
            prepared = PREPARED[signature]
        except (KeyError, TypeError):  # an option that cannot be hashed fails the checks
            prepared = None
        if prepared is None:
            return self._first_call(signature, options, tensors)
        out = tensors[-1]
        if out is None:
            out = prepared.allocate()
            addresses.append(out.data_ptr())
            prepared.runner.run(addresses)
        elif _overlaps(addresses, prepared.spans):
            return self._first_call(signature, options, tensors)
        else:
            prepared.runner.run(addresses)
            increment_version(out)
        return out

    def _first_call(self, signature: tuple[Any, ...], options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensor:
        """Does everything, and remembers the call if kernels read and wrote the caller's tensors in place."""
        described, place, out = self._checked(options, tensors), tensors[0].device, tensors[-1]
        result = tensors[0].new_empty(described.shape, dtype=described.dtype) if out is None else out
        if result.is_meta or not result.numel():
            return result
        device = device_for(place)
        if device is None and out is None and described.offs is not None:
            result.view(torch.uint8).zero_()
        if not described.groups:
            return result
        given = {name: tensor for name, tensor in zip(self._buffers, tensors, strict=False) if tensor is not None}
        given["out"] = result
        spans = tuple(map(span_of, given.values()))

        call = arranged(described, for_kernels=device is not None)
        target = writable_view(result, call)
        staged = target is None or _overlaps([tensor.data_ptr() for tensor in given.values()], spans)
        if staged or target is None:
            target = result.clone(memory_format=torch.contiguous_format).view(call.shape)
        if device is None:
            run_reference(call, target)
        else:
            used = inputs(call) | {"out": target}
            addresses = [used[name].data_ptr() for name in given]
            problem = problem_for(call, target)
            if addresses == [tensor.data_ptr() for tensor in given.values()]:
                run = _load(device, place, problem, tuple(given))
                remember(signature, Prepared(run, _result_allocator(described, result), spans))
            else:
                # Copies are made on every call, but the plan for them is kept.
                key = (place, problem, tuple(given))
                if (kept := PREPARED.get(key)) is None:
                    remember(key, kept := _load(device, place, problem, tuple(given)))
                run = kept
            run(*addresses)
        if staged:
            result.copy_(target.view(result.shape))
        elif out is not None:
            increment_version(out)
        return result

    def _check_types(self, tensors: tuple[Any, ...]) -> None:
        for name, optional, tensor in zip(self._names, self._optional, tensors, strict=True):
            if tensor is not None or not optional:
                check_tensor(name, tensor)
                if not is_dynamo_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
                    raise ArgumentError(f"{name}: got a sparse or nested tensor, expected a dense one")

    def _checked(self, options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Matmul:
        self._check_types(tensors)
        place = tensors[0].device
        for name, tensor in zip(self._names, tensors, strict=True):
            if tensor is not None and tensor.device != place:
                raise ArgumentError(f"{name}: got a tensor on {tensor.device}, expected {place}, as {self._names[0]}")
        call = self._describe(*tensors, *options)
        if tensors[-1] is not None:
            check_out(self._names[-1], tensors[-1], call)
        return call

    def _dispatch(self, options: tuple[Any, ...], tensors: tuple[Any, ...]) -> Tensor:
        self._check_types(tensors)
        if not is_traced():
            self._checked(options, tensors)  # the dispatcher's own messages do not say what was expected
        result = self._operator(*tensors, *options)
        return result if tensors[-1] is None else tensors[-1].copy_(result)

    def _split(self, arguments: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        count = len(self._names)
        options = tuple(tuple(option) if type(option) is list else option for option in arguments[count:])
        return options, arguments[:count]

    def _real(self, *arguments: Any) -> Tensor:
        options, tensors = self._split(arguments)
        if tensors[-1] is not None:
            tensors = (*tensors[:-1], tensors[-1].clone(memory_format=torch.contiguous_format))
        return self._launch(options, tensors, True)

    def _fake(self, *arguments: Any) -> Tensor:
        call = self._checked(*self._split(arguments))
        return arguments[0].new_empty(call.shape, dtype=call.dtype)
