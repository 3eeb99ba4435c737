"""Checks of the arguments that QTensor and several ops share."""

from __future__ import annotations

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import SCALE_LAYOUTS, Format
from mxgen.ops.storage import FORMATS, WIDE_DTYPES


def check_wide_dtype(dtype: torch.dtype) -> None:
    if dtype not in WIDE_DTYPES:
        raise ArgumentTypeError(f"dtype: got {dtype!r}, expected torch.bfloat16, torch.float16 or torch.float32")


def check_tensor(argument: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentTypeError(f"{argument}: got {type(value).__name__}, expected a torch.Tensor")


def checked_device(device: object) -> torch.device:
    if not isinstance(device, torch.device | str | int):
        raise ArgumentTypeError(f"device: got {device!r}, expected a device; mxgen.dequantize changes the dtype")
    try:
        return torch.device(device)
    except RuntimeError as error:
        raise ArgumentError(f"device: got {device!r}, expected one such as 'cpu' or 'cuda:0' ({error})") from None


def check_device(argument: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ArgumentError(f"{argument}: got a tensor on {tensor.device}, expected it on {device} with the data")


def check_scale_layout(scale_layout: str, format: str, argument: str = "scale_layout") -> None:
    if scale_layout not in SCALE_LAYOUTS:
        raise ArgumentError(f"{argument}: got {scale_layout!r}, expected 'plain' or 'swizzled'")
    if scale_layout == "swizzled" and not FORMATS[format].can_swizzle:
        raise ArgumentError(
            f"{argument}: got 'swizzled', expected 'plain' for {format}: "
            "the swizzle is for e8m0 or e4m3 scales in groups of 16 to 256"
        )


def checked_global_scale(value: torch.Tensor | float | None, data: torch.Tensor) -> torch.Tensor | None:
    """A global scale for `data` as a tensor: one value, one for each matrix, or one for each row."""
    if value is None:
        return None
    if isinstance(value, int | float):
        return torch.full((), value, dtype=torch.float32, device=data.device)
    check_tensor("global_scale", value)
    if value.dtype != torch.float32:
        raise ArgumentTypeError(f"global_scale: got {value.dtype}, expected torch.float32")
    check_device("global_scale", value, data.device)
    per_matrix, per_row = tuple(data.shape[:-2]), (*data.shape[:-1], 1)
    if value.numel() != 1 and tuple(value.shape) != per_matrix and tuple(value.shape) != per_row:
        stack = f", {per_matrix} for one per matrix" if per_matrix else ""
        raise ArgumentError(
            f"global_scale: got shape {tuple(value.shape)}, expected one value{stack}, or {per_row} for one per row"
        )
    return value


def checked_zero_point(
    argument: str, value: torch.Tensor | None, format: Format, scale: torch.Tensor
) -> torch.Tensor | None:
    """A uint8 for each of the plain scales, if the format has zero points. It may leave out axes of size 1."""
    if value is None and not format.zero_point:
        return None
    if value is None or not format.zero_point:
        got, expected = ("None", "a uint8 for each scale") if value is None else ("a value", "None")
        raise ArgumentError(f"{argument}: got {got}, expected {expected} for {format.name}")
    check_tensor(argument, value)
    if value.dtype != torch.uint8:
        raise ArgumentTypeError(f"{argument}: got {value.dtype}, expected torch.uint8")
    check_device(argument, value, scale.device)
    if value.dim() == scale.dim() and value.shape == scale.shape:
        return value
    if [n for n in value.shape if n != 1] != [n for n in scale.shape if n != 1]:
        raise ArgumentError(f"{argument}: got shape {tuple(value.shape)}, expected {tuple(scale.shape)}, as the scales")
    return value.view(scale.shape)


def check_features(x: torch.Tensor, k: int) -> None:
    if x.shape[-1:] != (k,):
        raise ArgumentError(f"input: got shape {tuple(x.shape)}, expected (..., {k})")
