"""Activations times a packed weight, with gradients for everything but the weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxgen.nn.low_rank import AdaptedStack
from mxgen.nn.packed import layer_weight
from mxgen.ops.arguments import check_features
from mxgen.ops.cast import dequantize, quantize
from mxgen.ops.gemm import gemm, grouped_gemm
from mxgen.ops.gemm.after_cast import bound_after_cast
from mxgen.ops.gemm.functions import bound_gemm
from mxgen.ops.operators import PLAIN_TYPES, is_traced
from mxgen.ops.qtensor import FORMATS, QTensor

_NARROW = (torch.bfloat16, torch.float16)


class Projection(NamedTuple):
    weight: QTensor
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None = None  # a calibrated global scale for the cast of its input


def output_dtype(x: torch.Tensor) -> torch.dtype:
    """What torch's own linear layer would return for `x`."""
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def needs_only_launching(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    """Whether the forward pass of a product of these has no conversion, and no use for torch's dispatcher."""
    return (
        not is_traced()
        and type(x) is torch.Tensor
        and x.dtype in _NARROW
        and x.layout is torch.strided
        and not (x.is_nested or x.is_neg() or torch._C._is_any_autocast_enabled())
        and (bias is None or (type(bias) in PLAIN_TYPES and not bias.is_neg()))
    )


def sum_by_group(rows: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    group = torch.searchsorted(offs, torch.arange(rows.shape[0], device=rows.device), right=True)
    return (torch.arange(offs.shape[0], device=rows.device)[:, None] == group).to(rows.dtype) @ rows


def packed_product(
    x: torch.Tensor,
    w: QTensor | AdaptedStack,
    bias: torch.Tensor | None,
    activation: str | None,
    precision: str,
    input_scale: torch.Tensor | None = None,
    offs: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ w.T + bias. With `offs`, w is a stack and each matrix takes its own rows of x."""
    if isinstance(w, AdaptedStack):
        assert offs is not None
        y = packed_product(x, w.stack, bias, activation, precision, input_scale, offs)
        return sum((term.product(x, offs) for term in w.terms), y)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        parts = (w.data, w.scale, w.global_scale, w.zero_point, w.format, w.k)
        return _PackedProduct.apply(x, bias, activation, precision, input_scale, offs, *parts)
    return _multiply(x, w, bias, activation, precision, input_scale, offs)


def bound_product(
    by: Projection, activation: str | None, dtype: torch.dtype, precision: str
) -> Callable[[torch.Tensor], torch.Tensor]:
    """`packed_product` as a function of an `x` that `needs_only_launching`, while the others keep their memory."""
    if activation is None:
        return bound_gemm(by.weight, by.bias, dtype, precision)
    return bound_after_cast(activation, by.input_scale, by.weight, by.bias, dtype, precision)


def _multiply(
    x: torch.Tensor,
    w: QTensor,
    bias: torch.Tensor | None,
    activation: str | None,
    precision: str,
    input_scale: torch.Tensor | None,
    offs: torch.Tensor | None,
) -> torch.Tensor:
    dtype = output_dtype(x)
    a = x if activation is None and x.dtype is not torch.float32 else _operand(x, w.k, activation, input_scale, dtype)
    if offs is not None:
        return grouped_gemm(a, w, offs, bias=bias, out_dtype=dtype, precision=precision)
    y = gemm(a, w, bias=bias, out_dtype=dtype, precision=precision)
    return y if activation is None or x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def gated_product(
    x: torch.Tensor,
    first: Projection,
    epilogue: str,
    second: Projection,
    activation: str | None,
    precision: str,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Two matmuls with the gate in the first, which also casts the second's input where it can. It has no gradient."""

    def project(a: QTensor | torch.Tensor, by: Projection, **options: Any) -> Any:
        return gemm(a, by.weight, bias=by.bias, precision=precision, **options)

    a = _operand(x, first.weight.k, activation, first.input_scale, dtype)
    if activation is not None and FORMATS[activation].grouped_along_rows and not FORMATS[activation].zero_point:
        hidden = project(a, first, out_format=activation, out_global_scale=second.input_scale, epilogue=epilogue)
    else:
        hidden = project(a, first, out_dtype=_narrow(dtype) if activation is None else dtype, epilogue=epilogue)
        hidden = _operand(hidden, second.weight.k, activation, second.input_scale, dtype)
    y = project(hidden, second, out_dtype=dtype)
    return y if activation is None or x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _operand(
    x: torch.Tensor, k: int, activation: str | None, input_scale: torch.Tensor | None, dtype: torch.dtype
) -> QTensor | torch.Tensor:
    """`x` as a matmul with an output of `dtype` takes it. A cast makes it one matrix."""
    if activation is None:
        return x.to(_narrow(dtype)) if x.dtype is torch.float32 else x
    check_features(x, k)
    return quantize(x if x.dim() == 2 else x.reshape(-1, k), activation, global_scale=input_scale)


def _narrow(dtype: torch.dtype) -> torch.dtype:
    return torch.float16 if dtype is torch.float16 else torch.bfloat16


class _PackedProduct(torch.autograd.Function):
    """Saves only the packed weight. Gradients pass straight through the activations' cast."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: torch.Tensor | None,
        activation: str | None,
        precision: str,
        input_scale: torch.Tensor | None,
        offs: torch.Tensor | None,
        data: torch.Tensor,
        scale: torch.Tensor,
        global_scale: torch.Tensor | None,
        zero_point: torch.Tensor | None,
        format: str,
        k: int,
    ) -> torch.Tensor:
        ctx.save_for_backward(data, scale, global_scale, zero_point, offs)
        ctx.format, ctx.k = format, k
        w = layer_weight(data, scale, format, global_scale, k, zero_point)
        # Autograd forbids in-place changes to a view that a Function returns.
        return _multiply(x, w, bias, activation, precision, input_scale, offs).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:  # type: ignore[override]
        data, scale, global_scale, zero_point, offs = ctx.saved_tensors
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            # This product sums along N, across the scales' groups, so the weight is decoded for the moment.
            w = layer_weight(data, scale, ctx.format, global_scale, ctx.k, zero_point)
            if offs is None:
                grad_x = grad @ dequantize(w, dtype=grad.dtype)
            else:
                narrow = _narrow(grad.dtype)
                columns = dequantize(w, dtype=narrow).mT.contiguous()
                grad_x = grouped_gemm(grad.to(narrow).contiguous(), columns, offs, out_dtype=grad.dtype)
        if ctx.needs_input_grad[1] and offs is None:
            grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0)
        elif ctx.needs_input_grad[1]:
            grad_bias = sum_by_group(grad, offs)
        return grad_x, grad_bias, *[None] * 10


class BoundProduct(_PackedProduct):
    """The same from a `bound_product`. Autograd spends host time on each argument, so it takes few."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any, x: torch.Tensor, _bias: torch.Tensor | None, bound: Callable[[torch.Tensor], torch.Tensor], w: QTensor
    ) -> torch.Tensor:
        ctx.save_for_backward(w.data, w.scale, w.global_scale, w.zero_point, None)
        ctx.format, ctx.k = w.format, w.k
        y = bound(x)
        return y if y._base is None else y.detach()
