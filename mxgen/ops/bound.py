"""A call as a function of its first tensor alone, with the part of the key that the others give worked out once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from mxgen.ops.dispatch import PREPARED, Prepared, Tensors, remember, signature
from mxgen.ops.resizing import AnyRows

FirstCall = Callable[[Tensors], tuple[Any, Prepared | None, AnyRows | None]]
"""Does all the checks. It gives the result, what serves later calls like it, and what serves any number of rows."""

_KINDS: dict[Hashable, object] = {}
"""For bound calls that are alike, such as one layer's in each block of a model: a token that is quick to hash."""


def bind(what: Hashable, constants: Tensors, first_call: FirstCall) -> Callable[[Tensor], Any]:
    """The caller knows that `constants` keep their memory, and that no tensor needs torch's dispatcher."""
    addresses = [each.data_ptr() for each in constants if each is not None]
    kind = _KINDS.setdefault((what, *map(signature, constants)), object())

    def call(first: Tensor) -> Any:
        tensors, address, shape = (first, *constants), first.data_ptr(), first.shape
        key = kind, shape, first.stride(), first.dtype, first.device, address & 31
        if (prepared := PREPARED.get(key)) is not None:
            return prepared(tensors, [address, *addresses])
        without_rows = (kind, shape[-1:], *key[3:]) if first.is_contiguous() and first.numel() else None
        if (any_rows := PREPARED.any_rows.get(without_rows)) is not None:
            remember(key, prepared := any_rows.prepared(tensors))
            return prepared(tensors, [address, *addresses])
        result, prepared, any_rows = first_call(tensors)
        if prepared is not None:
            remember(key, prepared)
        if any_rows is not None and without_rows is not None:
            remember(without_rows, any_rows, PREPARED.any_rows)
        return result

    return call
