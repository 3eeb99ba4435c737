"""QTensor to and from torchao's MXTensor and NVFP4Tensor. Only FP6 is copied, since torchao gives each code a byte."""

from __future__ import annotations

from typing import Any, Protocol

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, Element, ceil_div
from mxgen.ops.arguments import check_wide_dtype
from mxgen.ops.storage import FORMATS

_ELEMENT_TYPES: dict[Element, object] = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E2M3: "fp6_e2m3",
    E3M2: "fp6_e3m2",
    E2M1: torch.float4_e2m1fn_x2,
}


class QTensorLike(Protocol):
    """What is read of a QTensor."""

    data: torch.Tensor
    scale: torch.Tensor
    format: str
    global_scale: torch.Tensor | None
    scale_layout: str

    @property
    def shape(self) -> torch.Size: ...


def to_torchao(q: QTensorLike, dtype: torch.dtype) -> torch.Tensor:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor
    from torchao.quantization.quantize_.common import KernelPreference

    check_wide_dtype(dtype)
    format, swizzled = FORMATS[q.format], q.scale_layout == "swizzled"
    has_mx_type = format.scale == E8M0 and format.element in _ELEMENT_TYPES
    is_mx = has_mx_type and format.can_swizzle and q.global_scale is None
    if not (is_mx or format == FORMATS["nvfp4"]) or q.scale_layout == "grouped":
        raise ArgumentError(f"q: got {q}, expected NVFP4, or an MX format with no global scale, plain or swizzled")
    _check_shape("q", q.shape, format.group_k, swizzled)
    scale = q.scale
    if swizzled:
        rows, columns = format.scale_shape(*q.shape[-2:])
        scale = scale.view(*q.shape[:-2], 32 * ceil_div(rows, 128), 16 * ceil_div(columns, 4))
    if is_mx:
        data = _unpack_fp6(q.data) if format.element.bits == 6 else q.data
        element = _ELEMENT_TYPES[format.element]
        return MXTensor(data, scale, element, format.group_k, dtype, KernelPreference.EMULATED, None, swizzled)

    outer = q.global_scale
    if outer is not None:
        if outer.numel() > 1 and (outer.dim(), len(q.shape)) != (1, 3):
            raise ArgumentError(
                f"q: got a global scale of shape {tuple(outer.shape)}, expected one value, or (G,) for a 3-D stack"
            )
        outer = outer.view(()) if outer.numel() == 1 else outer[:, None, None]
    return NVFP4Tensor(q.data, scale, format.group_k, dtype, outer, is_swizzled_scales=swizzled)


def from_torchao(tensor: Any) -> dict[str, Any]:
    """The arguments of QTensor's constructor."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

    if not isinstance(tensor, MXTensor | NVFP4Tensor):
        raise ArgumentTypeError(f"tensor: got {type(tensor).__name__}, expected torchao's MXTensor or NVFP4Tensor")
    data, outer = tensor.qdata, None
    _check_shape("tensor", tensor.shape, tensor.block_size, tensor.is_swizzled_scales)
    if data.stride(-2) < data.stride(-1):
        raise ArgumentError("tensor: got a transposed one, expected groups along its last axis: convert tensor.t()")
    if isinstance(tensor, MXTensor):
        element = next(number for number, name in _ELEMENT_TYPES.items() if name == tensor.elem_dtype)
        scale, data = E8M0, _pack_fp6(data) if element.bits == 6 else data
    else:
        element, scale, outer = E2M1, E4M3, tensor.per_tensor_scale
    return {
        "data": data,
        "scale": tensor.scale,
        "format": f"{element.name}_{scale.name}_{tensor.block_size}",
        "global_scale": outer[:, 0, 0] if outer is not None and outer.dim() else outer,
        "scale_layout": "swizzled" if tensor.is_swizzled_scales else "plain",
    }


def _check_shape(argument: str, shape: torch.Size, group: int, swizzled: bool) -> None:
    """torchao swizzles a stack as one tall matrix, which is mxgen's layout only if each matrix fills its tiles."""
    if len(shape) < 2 or shape[-1] % group or (swizzled and shape[:-2].numel() > 1 and shape[-2] % 128):
        raise ArgumentError(
            f"{argument}: got shape {tuple(shape)}, expected (..., rows, K) with K a multiple of {group}, "
            "and rows a multiple of 128 in a swizzled stack"
        )


def _pack_fp6(codes: torch.Tensor) -> torch.Tensor:
    a, b, c, d = (codes & 63).unflatten(-1, (-1, 4)).unbind(-1)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], -1).flatten(-2)


def _unpack_fp6(data: torch.Tensor) -> torch.Tensor:
    a, b, c = data.unflatten(-1, (-1, 3)).unbind(-1)
    return torch.stack([a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2], -1).flatten(-2) & 63
