"""A quantised tensor: codes, scales and format, kept together."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import (
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    ELEMENTS,
    FP16,
    FP32,
    SCALE_LAYOUTS,
    Format,
    FormatLike,
    Number,
    all_formats,
    get_format,
    swizzled_size,
)
from mxgen.reference import Quantized
from mxgen.reference.grouped import unswizzle_groups

NUMBERS: dict[torch.dtype, Number] = {
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: FP32,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e8m0fnu: E8M0,
    torch.float4_e2m1fn_x2: E2M1,
}
TORCH_DTYPES: dict[Number, torch.dtype] = dict.fromkeys(ELEMENTS.values(), torch.uint8) | {
    number: dtype for dtype, number in NUMBERS.items() if number.bits >= 8
}
"""The dtype in which each number type is stored."""

# Tables keyed by strings, which torch.compile reads without tracing anything.
FORMATS: dict[str, Format] = {name: format for name, format in all_formats().items() if format.scale}
DTYPES: dict[str, torch.dtype] = {number.name: dtype for number, dtype in TORCH_DTYPES.items()}
_NAMES = {name: format.name for name, format in FORMATS.items()}
_NUMBER_NAMES = {dtype: number.name for dtype, number in NUMBERS.items()}


def format_name(format: FormatLike) -> str:
    """The one name of a format that has scales. It is a key of `FORMATS`."""
    if isinstance(format, str) and format in _NAMES:
        return _NAMES[format]
    found = get_format(format)
    if found.scale is None:
        raise ArgumentError(f"format: got {found.name!r}, expected a format with scales, such as 'mxfp8'")
    return found.name


class QTensor:
    """Quantised values of shape (..., K), in groups along the last axis. A value is code x scale x global scale.

    The constructor wraps bytes as they are stored and copies nothing. Raw uint8 or int8 will do for any one-byte
    type. `k` is needed only when the last byte of each FP4 or FP6 row has room for one more code.
    """

    data: torch.Tensor
    scale: torch.Tensor
    format: str
    global_scale: torch.Tensor | None
    scale_layout: str
    k: int
    # Only with scale_layout "grouped": where each group ends, and along which axis (0 or 1).
    offs: torch.Tensor | None = None
    offs_axis: int | None = None

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        format: FormatLike,
        *,
        global_scale: torch.Tensor | float | None = None,
        scale_layout: str = "plain",
        k: int | None = None,
    ) -> None:
        self.format = format_name(format)
        found = FORMATS[self.format]
        assert found.scale is not None
        self.data = _stored_as("data", data, found.element)
        if data.dim() == 0:
            raise ArgumentError("data: got a scalar, expected at least one axis")
        self.k = _logical_k(data.shape[-1], found.element, k)
        check_scale_layout(scale_layout, self.format)
        self.scale_layout = scale_layout
        self.scale = _shaped_scale(_stored_as("scale", scale, found.scale), self)
        check_device("scale", scale, data.device)
        self.global_scale = checked_global_scale(global_scale, data)

    @staticmethod
    def _wrap(
        data: torch.Tensor,
        scale: torch.Tensor,
        format: str,
        global_scale: torch.Tensor | None,
        scale_layout: str,
        k: int,
    ) -> QTensor:
        """Builds one with no checks, from parts that already have the right dtypes and shapes."""
        q = object.__new__(QTensor)
        q.data = data
        q.scale = scale
        q.format = format
        q.global_scale = global_scale
        q.scale_layout = scale_layout
        q.k = k
        return q

    @property
    def shape(self) -> torch.Size:
        """The shape in elements, not bytes."""
        return torch.Size((*self.data.shape[:-1], self.k))

    @property
    def ndim(self) -> int:
        return self.data.dim()

    @property
    def device(self) -> torch.device:
        return self.data.device

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QTensor:
        """The same values on `device`."""
        place = checked_device(device)

        def move(part: Any) -> Any:
            return None if part is None else part.to(place, non_blocking=non_blocking)

        moved = QTensor._wrap(
            move(self.data), move(self.scale), self.format, move(self.global_scale), self.scale_layout, self.k
        )
        moved.offs, moved.offs_axis = move(self.offs), self.offs_axis
        return moved

    def __getitem__(self, index: Any) -> QTensor:
        """Matrices of a stack, and slices of rows or of K at group boundaries. Only swizzled scales may be copied."""
        from mxgen.ops.qtensor.slicing import select

        return select(self, index)

    def to_torchao(self, *, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """torchao's MXTensor or NVFP4Tensor, standing in for `dtype`. It shares this memory, except for FP6 codes."""
        from mxgen.ops.qtensor.torchao_tensors import to_torchao

        return to_torchao(self, dtype)

    @staticmethod
    def from_torchao(tensor: torch.Tensor) -> QTensor:
        """The inverse of `to_torchao`. torchao's settings for casting activations are not kept."""
        from mxgen.ops.qtensor.torchao_tensors import from_torchao

        return from_torchao(tensor)

    def __repr__(self) -> str:
        extra = "" if self.global_scale is None else f", global_scale of shape {tuple(self.global_scale.shape)}"
        return f"QTensor({self.format}, shape {tuple(self.shape)}, {self.scale_layout} scales{extra}, {self.device})"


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


def check_scale_layout(scale_layout: str, format: str) -> None:
    if scale_layout not in SCALE_LAYOUTS:
        raise ArgumentError(f"scale_layout: got {scale_layout!r}, expected 'plain' or 'swizzled'")
    if scale_layout == "swizzled" and not FORMATS[format].can_swizzle:
        raise ArgumentError(
            f"scale_layout: got 'swizzled', expected 'plain' for {format}: "
            "the swizzle is for e8m0 or e4m3 scales in groups of 16 to 128"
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


def scale_shape(format: Format, shape: tuple[int, ...], swizzled: bool) -> tuple[int, ...]:
    """The shape of the scales that a cast makes for values of `shape`. A vector counts as one row."""
    rows, columns = format.scale_shape(shape[-2] if len(shape) > 1 else 1, shape[-1])
    if swizzled:
        return (*shape[:-2], swizzled_size(rows, columns))
    return (*shape[:-2], rows, columns) if len(shape) > 1 else (columns,)


def _stored_as(argument: str, tensor: torch.Tensor, number: Number) -> torch.Tensor:
    check_tensor(argument, tensor)
    dtype = DTYPES[number.name]
    if tensor.dtype == dtype:
        return tensor
    raw = number.bits <= 8 and tensor.dtype in (torch.uint8, torch.int8)
    if raw or _NUMBER_NAMES.get(tensor.dtype) == number.name:
        return tensor.view(dtype)
    or_bytes = " or raw bytes" if number.bits == 8 else ""
    raise ArgumentTypeError(f"{argument}: got {tensor.dtype}, expected {dtype}{or_bytes} for {number.name}")


def _logical_k(row_bytes: int, element: Number, k: int | None) -> int:
    if k is None:
        return row_bytes * 8 // element.bits
    if not isinstance(k, int | torch.SymInt) or k < 0 or element.bytes_for(k) != row_bytes:
        raise ArgumentError(f"k: got {k!r}, expected a count of {element.name} codes that takes {row_bytes} bytes")
    return k


def _shaped_scale(scale: torch.Tensor, q: QTensor) -> torch.Tensor:
    """Swizzled scales keep any shape. Plain ones may leave out axes of size 1, or share one tensor-wise value."""
    format, swizzled = FORMATS[q.format], q.scale_layout == "swizzled"
    expected = scale_shape(format, tuple(q.shape), swizzled)
    if swizzled:
        if scale.numel() == math.prod(expected) and scale.is_contiguous():
            return scale
        wanted = f"{math.prod(expected)} contiguous swizzled scales"
    else:
        if tuple(scale.shape) == expected:
            return scale
        if [n for n in scale.shape if n != 1] == [n for n in expected if n != 1]:
            return scale.view(expected)
        if not format.group_rows and scale.numel() == 1:
            return scale.view(()).expand(expected)
        wanted = f"shape {expected}"
    raise ArgumentError(
        f"scale: got shape {tuple(scale.shape)} with strides {scale.stride()}, "
        f"expected {wanted} for {q.format} values of shape {tuple(q.shape)}"
    )


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """fp32 as it is, and any other type as its bytes."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.float32:
        return np.from_dlpack(tensor)  # .numpy() would forbid resizing the storage, which FSDP does
    if tensor.element_size() == 1:
        return np.from_dlpack(tensor.view(torch.uint8))
    words = np.from_dlpack(tensor.view(torch.int16))
    return (words if words.strides[-1:] == (2,) else np.ascontiguousarray(words)).view(np.uint8)


def from_numpy(array: np.ndarray, number: Number) -> torch.Tensor:
    """Codes of a type of up to 8 bits, or fp32 values, as a new contiguous tensor."""
    return torch.tensor(np.array(array, order="C"), device="cpu").view(TORCH_DTYPES[number])


def to_reference(q: QTensor | torch.Tensor) -> Quantized:
    """The operand as `mxgen.reference` takes it, with plain scales. A vector becomes one row."""
    if isinstance(q, torch.Tensor):
        return reference.Quantized(np.atleast_2d(to_numpy(q)), None, Format(NUMBERS[q.dtype]), q.shape[-1])
    format, data, scale = FORMATS[q.format], np.atleast_2d(to_numpy(q.data)), to_numpy(q.scale)
    shape = (*data.shape[:-1], q.k)
    plain = scale_shape(format, shape, swizzled=False)
    if q.scale_layout == "swizzled":
        scale = reference.unswizzle_scales(scale.reshape(scale_shape(format, shape, swizzled=True)), *plain[-2:])
    elif q.offs is not None and q.offs_axis is not None:
        scale = unswizzle_groups(scale.ravel(), q.offs.tolist(), q.offs_axis, format.group_k, plain)
    global_scale = None if q.global_scale is None else to_numpy(q.global_scale)
    return reference.Quantized(data, scale.reshape(plain), format, q.k, global_scale)


def from_reference(q: Quantized, device: torch.device | str = "cpu", scale_layout: str = "plain") -> QTensor:
    """What `mxgen.reference.quantize` made, as a QTensor."""
    name = format_name(q.format)
    check_scale_layout(scale_layout, name)
    assert q.scale is not None and q.format.scale is not None
    scale = reference.swizzle_scales(q.scale) if scale_layout == "swizzled" else q.scale
    global_scale = None if q.global_scale is None else from_numpy(np.asarray(q.global_scale), FP32)
    data = from_numpy(q.data, q.format.element)
    return QTensor._wrap(data, from_numpy(scale, q.format.scale), name, global_scale, scale_layout, q.k).to(device)
