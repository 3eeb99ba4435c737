"""The path that every call takes: checks, plan and load the first time, and after that a lookup, outputs, a launch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from mxgen.formats import swizzled_size
from mxgen.ops.bound import bind
from mxgen.ops.dispatch import PREPARED, Prepared, Tensors, remember, signature
from mxgen.ops.operators import PLAIN_TYPES, define, is_traced, refuse_tangents
from mxgen.ops.resizing import AnyRows, Template

Options = tuple[Any, ...]
"""A call's arguments after its `Tensors`. Both are plain tuples, since a warm call has no time to build records."""

Key = tuple[Any, ...]


SCALES = "a_scale"
"""The one tensor of `by_row` that may also be column-major, or swizzled."""

SWIZZLED_SCALES = f"swizzled {SCALES}"
"""Its name then, among a `Template`'s growing tensors."""

_MOST_PADDING = 3  # rows after each column. So few round it up to 16 bytes; more make it a slice, with no rule to it


class _Rows(NamedTuple):
    """In a key, a tensor of any number of rows. It is contiguous, unless it is column-major with `padding`."""

    columns: int
    dtype: torch.dtype
    device: torch.device
    misalignment: int
    padding: int | None = None


class _Tiles(NamedTuple):
    """In a key, the swizzled scales of any number of rows."""

    tiles_across: int
    dtype: torch.dtype
    device: torch.device
    misalignment: int


def _scales_without_rows(scales: Tensor, rows: int, part: tuple[Any, ...]) -> Any:
    """For those of a matrix that are not contiguous rows. `part` is theirs in the call's key."""
    shape, strides, dtype, device, misalignment = part
    if scales.is_contiguous():
        across, left_over = divmod(scales.numel(), swizzled_size(rows, 1))
        return part if left_over else _Tiles(across, dtype, device, misalignment)
    if shape[:-1] == (rows,) and strides[0] == 1 and 0 <= strides[1] - rows <= _MOST_PADDING:
        return _Rows(shape[1], dtype, device, misalignment, strides[1] - rows)
    return None


class Operator:
    """The operator `torch.ops.mxgen.<name>` of `schema`, in which tensors come first, and the eager path around it.

    A subclass says how to check and prepare a call. Calls with the same options, and tensors of the same shapes,
    strides, dtypes, devices and alignments, share what was prepared.

    `by_row` names the tensors besides the first that may have a row for each of its rows, or that limit its axes.
    With it, a call that settles as a `Template` also serves those in which these have other leading axes, and are
    contiguous. Only the first axis may differ, or with `any_axes` all; and so may their number, if the first tensor is
    the only one of them.
    """

    def __init__(self, schema: str, by_row: Iterable[str] | None = None, any_axes: bool = False) -> None:
        self._operator = define(schema, self._real, self._fake)
        arguments = self._operator._schema.arguments
        self.tensor_names = tuple(each.name for each in arguments if "Tensor" in str(each.type))
        self.option_names = tuple(each.name for each in arguments if each.name not in self.tensor_names)
        self._resizes, self._any_axes, names = by_row is not None, any_axes, set(by_row or ())
        self._by_row = tuple(index for index, name in enumerate(self.tensor_names) if name in names)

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
            return self._first_call(tensors, options, addresses, dispatched, key, None)
        if prepared is not None:
            return prepared(tensors, addresses)
        without_rows = self._without_rows(tensors, parts)
        if (any_rows := PREPARED.any_rows.get(without_rows)) is None:
            return self._first_call(tensors, options, addresses, dispatched, key, without_rows)
        remember(key, prepared := any_rows.prepared(tensors))
        return prepared(tensors, addresses)

    def _first_call(
        self,
        tensors: Tensors,
        options: Options,
        addresses: list[int],
        dispatched: bool,
        key: Key,
        without_rows: Key | None,
    ) -> Any:
        if not dispatched and any(tensor is not None and tensor.is_meta for tensor in tensors):
            return self.dispatch(tensors, options)
        prepared = self.prepare(tensors, options)
        result = prepared(tensors, addresses)
        settled = self.settled(prepared, tensors)
        if isinstance(settled, Template):
            leading = tensors[0].shape[:-1]
            # One row says too little: it may as well be a value that all rows share.
            if without_rows is not None and leading.numel() > 1 and settled.growing == self._growing(without_rows):
                remember(without_rows, AnyRows(settled, leading, result), PREPARED.any_rows)
            settled = settled.run
        remember(key, settled)
        return result

    def _without_rows(self, tensors: Tensors, parts: list[Any]) -> Key | None:
        """The `parts` of a call's key, less the leading axes of each tensor that has those of the first."""
        first, parts = tensors[0], parts.copy()
        if not (self._resizes and first is not None and first.dim() > 1 and first.numel() and first.is_contiguous()):
            return None
        leading = first.shape[:-1]
        axes = None if self._any_axes else leading[1:]
        parts[2] = _Rows(first.shape[-1], *parts[2][2:])
        for index in self._by_row:
            if (tensor := tensors[index]) is not None:
                part, contiguous = parts[2 + index], tensor.is_contiguous()
                axes = len(leading) if self._any_axes else axes
                if contiguous and part[0][:-1] == leading:
                    part = _Rows(part[0][-1], *part[2:])
                elif len(leading) == 1 and self.tensor_names[index] == SCALES:
                    part = _scales_without_rows(tensor, leading[0], part)
                elif not contiguous:
                    return None
                if part is None:
                    return None
                parts[2 + index] = part
        return *parts, axes

    def _growing(self, without_rows: Key) -> set[str]:
        parts = zip(self.tensor_names, without_rows[2:], strict=False)
        return {
            SWIZZLED_SCALES if type(part) is _Tiles else name for name, part in parts if type(part) in (_Rows, _Tiles)
        }

    def bound(self, constants: Tensors, options: Options) -> Callable[[Tensor], Any]:
        """`call` as a function of its first tensor, on the terms of `bind`. No other may have a row for each."""

        def first_call(tensors: Tensors) -> tuple[Any, Prepared | None, AnyRows | None]:
            result, parts = self.call(tensors, options), [self, options, *map(signature, tensors)]
            return result, PREPARED.get(tuple(parts)), PREPARED.any_rows.get(self._without_rows(tensors, parts))

        return bind((self, options), constants, first_call)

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
