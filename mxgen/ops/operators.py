"""The `torch.ops.mxgen` namespace, and the test for whether a call needs it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from mxgen.errors import MxgenError

LIBRARY = torch.library.Library("mxgen", "DEF")

PLAIN_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))


class NoDerivativeError(MxgenError, RuntimeError):
    """A gradient was asked of an operator that has none."""


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers the operator `schema`, such as "double(Tensor x) -> Tensor", and returns it.

    `real` serves CPU and CUDA tensors, and `fake` only allocates the results. As with torch's own scaled matmul,
    inputs may require gradients and the backward pass raises. An operator that writes to an argument has no such
    guard, so its caller must refuse those inputs.
    """
    # Exact strides: results may depend on layout, so a compiler must not choose another one for the inputs.
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    operator = getattr(torch.ops.mxgen, name).default
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, fake, lib=LIBRARY)

    def backward(*_: Any) -> None:
        raise NoDerivativeError(f"mxgen::{name} has no derivative: detach its inputs, or use the layers of mxgen.nn")

    if not operator._schema.is_mutable:
        torch.library.register_autograd(operator, backward, lib=LIBRARY)
    return operator


def is_traced() -> bool:
    """Whether a compiler, a dispatch mode, a function transform or forward-mode autograd is watching the calls."""
    return (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def refuse_tangents(tensors: Iterable[torch.Tensor | None]) -> None:
    """An operator with no forward derivative would drop them, which reads as a derivative of zero."""
    if is_dynamo_compiling() or forward_ad._current_level < 0:
        return
    if any(isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise NoDerivativeError("mxgen has no forward-mode derivatives: pass it primal tensors")
