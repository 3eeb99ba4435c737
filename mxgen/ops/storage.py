"""How number types and formats are stored in torch tensors."""

from __future__ import annotations

import numpy as np
import torch

from mxgen.errors import ArgumentError
from mxgen.formats import (
    ALL_ELEMENTS,
    BF16,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    INT8,
    MXINT8,
    Element,
    Format,
    FormatLike,
    Number,
    all_formats,
    get_format,
    repacked_size,
    swizzled_size,
)

NUMBERS: dict[torch.dtype, Number] = {
    torch.bfloat16: BF16,
    torch.float16: FP16,
    torch.float32: FP32,
    torch.float8_e4m3fn: E4M3,
    torch.float8_e5m2: E5M2,
    torch.float8_e8m0fnu: E8M0,
    torch.float4_e2m1fn_x2: E2M1,
}
TORCH_DTYPES: dict[Element, torch.dtype] = {
    **dict.fromkeys(ALL_ELEMENTS.values(), torch.uint8),
    **dict.fromkeys((INT8, MXINT8), torch.int8),
    **{number: dtype for dtype, number in NUMBERS.items() if number.bits >= 8},
}
"""The dtype in which each number type is stored."""

WIDE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Tables keyed by strings, which torch.compile reads without tracing anything. `format_name` adds the formats of
# a user's tables, so whatever takes a name from outside passes it through there.
FORMATS: dict[str, Format] = {name: format for name, format in all_formats().items() if format.scale}
DTYPES: dict[str, torch.dtype] = {number.name: dtype for number, dtype in TORCH_DTYPES.items()}
_NAMES = {name: format.name for name, format in FORMATS.items()}
NUMBER_NAMES = {dtype: number.name for dtype, number in NUMBERS.items()}


def format_name(format: FormatLike) -> str:
    """The one name of a format that has scales. It is a key of `FORMATS`."""
    if isinstance(format, str) and format in _NAMES:
        return _NAMES[format]
    found = get_format(format)
    if found.scale is None:
        raise ArgumentError(f"format: got {found.name!r}, expected a format with scales, such as 'mxfp8'")
    if (name := found.name) not in _NAMES:
        DTYPES.setdefault(found.element.name, torch.uint8)
        FORMATS[name], _NAMES[name] = found, name
    return name


def scale_shape(format: Format, shape: tuple[int, ...], scale_layout: str = "plain") -> tuple[int, ...]:
    """The shape of the scales that a cast makes for values of `shape`. A vector counts as one row."""
    rows, columns = format.scale_shape(shape[-2] if len(shape) > 1 else 1, shape[-1])
    if scale_layout == "repacked":
        return (*shape[:-2], repacked_size(rows, columns))
    if scale_layout == "swizzled":
        return (*shape[:-2], swizzled_size(rows, columns))
    return (*shape[:-2], rows, columns) if len(shape) > 1 else (columns,)


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """fp32 as it is, and any other type as its bytes."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.float32:
        return np.from_dlpack(tensor)  # .numpy() would forbid resizing the storage, which FSDP does
    if tensor.element_size() == 1:
        return np.from_dlpack(tensor.view(torch.uint8))
    words = np.from_dlpack(tensor.view(torch.int16))
    return (words if words.strides[-1:] == (2,) else np.ascontiguousarray(words)).view(np.uint8)


def scales_to_numpy(scale: torch.Tensor) -> np.ndarray:
    """A view, as `mxgen.reference` takes scales."""
    return np.from_dlpack(scale.detach().cpu().view(torch.uint16)) if scale.element_size() == 2 else to_numpy(scale)


def from_numpy(array: np.ndarray, number: Element) -> torch.Tensor:
    """Codes, or fp32 values, as a new contiguous tensor."""
    return torch.tensor(np.array(array, order="C"), device="cpu").view(DTYPES[number.name])
