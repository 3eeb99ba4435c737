"""The path that every call takes: checks, plan and load the first time, and after that a lookup, outputs, a launch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from torch import Tensor, is_grad_enabled

from mxgen.ops.dispatch import PREPARED, Runner, remember
from mxgen.ops.operators import PLAIN_TYPES, define, is_traced, refuse_tangents

Tensors = tuple[Any, ...]
"""A call's tensor arguments in the order of its operator's schema, with None for those left out."""

Options = tuple[Any, ...]
"""Its other arguments, in the same order. Both are plain tuples, since a warm call has no time to build records."""

Prepared = Callable[[Tensors, list[int]], Any]
"""Makes a call's result from its tensors and the addresses of those that are not None. It keeps no tensor."""

_KINDS: dict[Hashable, object] = {}
"""For bound calls that are alike, such as one layer's in each block of a model: a token that is quick to hash."""


class Operator:
    """The operator `torch.ops.mxgen.<name>` of `schema`, in which tensors come first, and the eager path around it.

    A subclass says how to check and prepare a call. Calls with the same options, and tensors of the same shapes,
    strides, dtypes, devices and alignments, share what was prepared.
    """

    def __init__(self, schema: str) -> None:
        self._operator = define(schema, self._real, self._fake)
        arguments = self._operator._schema.arguments
        self.tensor_names = tuple(each.name for each in arguments if "Tensor" in str(each.type))
        self.option_names = tuple(each.name for each in arguments if each.name not in self.tensor_names)

    def check(self, tensors: Tensors, options: Options) -> None:
        """Raises for what the dispatcher would refuse without saying what was expected. Dynamo traces this."""

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        """What serves this call and all like it. Between them, the two do all the checks."""
        raise NotImplementedError

    def settled(self, prepared: Prepared, tensors: Tensors) -> Prepared:
        """What serves later calls, once `prepared` has served the first."""
        return prepared

    def fake(self, tensors: Tensors, options: Options) -> Any:
        """Only allocates the result."""
        raise NotImplementedError

    def call(self, tensors: Tensors, options: Options, dispatched: bool = False) -> Any:
        """Launches directly where it can, which is several times cheaper than through torch's dispatcher.

        `dispatched` says that the tensors need nothing from the dispatcher, as when they have come through it.
        """
        if not dispatched and is_traced():
            refuse_tangents(tensors)
            return self.dispatch(tensors, options)
        parts: list[Any] = [self, options]
        addresses = []
        for tensor in tensors:
            if tensor is None:
                parts.append(None)
            # Only the dispatcher applies a lazy negation, such as that of a conjugate's imaginary part.
            elif dispatched or (
                type(tensor) in PLAIN_TYPES and not (tensor.is_neg() or (tensor.requires_grad and is_grad_enabled()))
            ):
                try:
                    address = tensor.data_ptr()
                    parts.append((tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 31))
                except RuntimeError:  # it has no dense storage
                    if not dispatched:
                        return self.dispatch(tensors, options)
                    self.check(tensors, options)
                    raise
                addresses.append(address)
            else:
                return self.dispatch(tensors, options)
        key = tuple(parts)
        try:
            prepared = PREPARED.get(key)
        except TypeError:  # an option that cannot be hashed, which the checks will name
            prepared = None
        if prepared is not None:
            return prepared(tensors, addresses)

        if not dispatched and any(tensor is not None and tensor.is_meta for tensor in tensors):
            return self.dispatch(tensors, options)
        prepared = self.prepare(tensors, options)
        result = prepared(tensors, addresses)
        remember(key, self.settled(prepared, tensors))
        return result

    def bound(self, constants: Tensors, options: Options) -> Callable[[Tensor], Any]:
        """`call` as a function of its first tensor, with the part of the key that the others give worked out once.

        The caller knows that they keep their memory, and that neither they nor the first need the dispatcher.
        """
        addresses = [each.data_ptr() for each in constants if each is not None]
        signatures = tuple(None if each is None else _signature(each) for each in constants)
        kind = _KINDS.setdefault((self, options, *signatures), object())

        def call(first: Tensor) -> Any:
            tensors, address = (first, *constants), first.data_ptr()
            key = kind, first.shape, first.stride(), first.dtype, first.device, address & 31
            if (prepared := PREPARED.get(key)) is not None:
                return prepared(tensors, [address, *addresses])
            result = self.call(tensors, options)
            if (prepared := PREPARED.get((self, options, _signature(first), *signatures))) is not None:
                remember(key, prepared)
            return result

        return call

    def dispatch(self, tensors: Tensors, options: Options) -> Any:
        """Calls the torch operator, which compilers, modes and autograd see."""
        self.check(tensors, options)
        return self._operator(*tensors, *options)

    def real(self, tensors: Tensors, options: Options) -> Any:
        """What the torch operator does with CPU and CUDA tensors."""
        return self.call(tensors, options, dispatched=True)

    def given(self, tensors: Tensors) -> list[str]:
        """The names of the tensors whose addresses a prepared call gets."""
        return [name for name, tensor in zip(self.tensor_names, tensors, strict=True) if tensor is not None]

    def on_copies(self, names: Iterable[str], options: Options) -> Prepared:
        """Calls again with the named tensors made contiguous, for layouts that kernels cannot read."""
        copied = set(names)

        def run(tensors: Tensors, _: list[int]) -> Any:
            copies = tuple(
                tensor.contiguous() if tensor is not None and name in copied else tensor
                for name, tensor in zip(self.tensor_names, tensors, strict=True)
            )
            return self.call(copies, options, dispatched=True)

        return run

    def _real(self, *arguments: Any) -> Any:
        return self.real(*self._split(arguments))

    def _fake(self, *arguments: Any) -> Any:
        return self.fake(*self._split(arguments))

    def _split(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Options]:
        """The dispatcher passes lists, which cannot be part of a key."""
        count = len(self.tensor_names)
        return arguments[:count], tuple([tuple(each) if type(each) is list else each for each in arguments[count:]])


def _signature(tensor: Tensor) -> tuple[object, ...]:
    """A tensor's part of a key. `Operator.call` spells it out, to save the time of a call."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 31


def launching(runner: Runner, allocate: Callable[[], Tensor]) -> Prepared:
    """Allocates the result and launches. `runner` takes the addresses of the call's tensors, and then the result's."""

    def run(_: Tensors, addresses: list[int]) -> Tensor:
        result = allocate()
        addresses.append(result.data_ptr())
        runner.run(addresses)
        return result

    return run


def launching_several(runner: Runner, allocators: list[Callable[[], Tensor]]) -> Prepared:
    """`launching` for a list of results."""

    def run(_: Tensors, addresses: list[int]) -> list[Tensor]:
        results = []
        for allocate in allocators:
            results.append(result := allocate())
            addresses.append(result.data_ptr())
        runner.run(addresses)
        return results

    return run
