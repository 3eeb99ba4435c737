"""A quantised tensor: codes, scales and format, kept together."""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import FP32, SCALE_LAYOUTS, Element, Format, FormatLike, IntegerType, swizzled_size, with_zero_point
from mxgen.ops.arguments import (
    check_device,
    check_scale_layout,
    check_tensor,
    checked_device,
    checked_global_scale,
    checked_zero_point,
)
from mxgen.ops.operators import PLAIN_TYPES, is_traced
from mxgen.ops.qtensor import slicing, torchao_tensors
from mxgen.ops.qtensor.repacking import repack_scales
from mxgen.ops.storage import (
    DTYPES,
    FORMATS,
    NUMBER_NAMES,
    NUMBERS,
    TORCH_DTYPES,
    format_name,
    from_numpy,
    scale_shape,
    scales_to_numpy,
    to_numpy,
)
from mxgen.ops.swizzle import unswizzle_scales
from mxgen.reference import Quantized
from mxgen.reference.grouped import unswizzle_groups
from mxgen.reference.quantized import check_zero_points

__all__ = [
    "DTYPES",
    "FORMATS",
    "NUMBERS",
    "TORCH_DTYPES",
    "QTensor",
    "check_tensor",
    "checked_device",
    "from_numpy",
    "from_reference",
    "scale_shape",
    "to_numpy",
    "to_reference",
]


class QTensor:
    """Quantised values of shape (..., K), in groups along the last axis. A value is code x scale x global scale.

    The constructor wraps bytes as they are stored and copies nothing. Raw uint8 or int8 will do for any one-byte
    type. `k` is needed only when the last byte of each 4-bit or 6-bit row has room for one more code.

    `zero_point` gives an integer format a uint8 for each scale, and the suffix "_zp". An int4 code c then stands for
    c - zero point, and an int8 code for c + 128 - zero point. One above 15 for int4 raises on the CPU. On a GPU, its
    group becomes NaN.
    """

    data: torch.Tensor
    scale: torch.Tensor
    format: str
    global_scale: torch.Tensor | None
    scale_layout: str
    k: int
    zero_point: torch.Tensor | None = None
    # Only with scale_layout "grouped": where each group ends, and along which axis (0 or 1).
    offs: torch.Tensor | None = None
    offs_axis: int | None = None
    # Only with scale_layout "repacked": the shape in which the scales were stored, if they were swizzled.
    _swizzled_shape: tuple[int, ...] | None = None

    def __init__(
        self,
        data: torch.Tensor,
        scale: torch.Tensor,
        format: FormatLike,
        *,
        global_scale: torch.Tensor | float | None = None,
        scale_layout: str = "plain",
        k: int | None = None,
        zero_point: torch.Tensor | None = None,
    ) -> None:
        self.format = format_name(format)
        if zero_point is not None:
            self.format = with_zero_point(FORMATS[self.format]).name
        found = FORMATS[self.format]
        assert found.scale is not None
        self.data = _stored_as("data", data, found.element)
        if data.dim() == 0:
            raise ArgumentError("data: got a scalar, expected at least one axis")
        self.k = _logical_k(data.shape[-1], found.element, k)
        if not (scale_layout == "repacked" and found.can_swizzle and data.dim() > 1):
            check_scale_layout(scale_layout, self.format)
        self.scale_layout = scale_layout
        self.scale = _shaped_scale(_stored_as("scale", scale, found.scale), self)
        check_device("scale", scale, data.device)
        self.global_scale = checked_global_scale(global_scale, data)
        if (zeros := checked_zero_point("zero_point", zero_point, found, self.scale)) is not None:
            assert isinstance(found.element, IntegerType)
            if not is_traced() and type(zeros) in PLAIN_TYPES and zeros.is_cpu:
                check_zero_points(to_numpy(zeros), found.element)
            self.zero_point = zeros

    @staticmethod
    def _wrap(
        data: torch.Tensor,
        scale: torch.Tensor,
        format: str,
        global_scale: torch.Tensor | None,
        scale_layout: str,
        k: int,
        zero_point: torch.Tensor | None = None,
    ) -> QTensor:
        """Builds one with no checks, from parts that already have the right dtypes and shapes."""
        q = object.__new__(QTensor)
        q.data = data
        q.scale = scale
        q.format = format
        q.global_scale = global_scale
        q.scale_layout = scale_layout
        q.k = k
        if zero_point is not None:
            q.zero_point = zero_point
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

        data, scale, outer, zero_point = map(move, (self.data, self.scale, self.global_scale, self.zero_point))
        moved = QTensor._wrap(data, scale, self.format, outer, self.scale_layout, self.k, zero_point)
        moved.offs, moved.offs_axis = move(self.offs), self.offs_axis
        if self._swizzled_shape is not None:
            moved._swizzled_shape = self._swizzled_shape
        return moved

    def repack(self) -> QTensor:
        """The same weight, with its scales in the layout that kernels read fastest. It shares the codes.

        A weight that has no such layout, or has it already, is returned as it is.
        """
        if self.scale_layout not in SCALE_LAYOUTS or self.ndim < 2 or not FORMATS[self.format].can_swizzle:
            return self
        scale = repack_scales(self.data, self.scale, self.format, self.scale_layout, self.k)
        repacked = QTensor._wrap(self.data, scale, self.format, self.global_scale, "repacked", self.k)
        if self.scale_layout == "swizzled":
            repacked._swizzled_shape = tuple(self.scale.shape)
        return repacked

    def as_stored(self) -> QTensor:
        """Undoes `repack`: the scales get their bytes and their layout back. Any other QTensor is returned as it is."""
        if self.scale_layout != "repacked":
            return self
        rows, columns = FORMATS[self.format].scale_shape(self.data.shape[-2], self.k)
        if self._swizzled_shape is None:
            scale, layout = unswizzle_scales(self.scale, rows, columns), "plain"
        else:
            tiles = self.scale[..., : swizzled_size(rows, columns)]
            scale, layout = tiles.clone(memory_format=torch.contiguous_format).view(self._swizzled_shape), "swizzled"
        return QTensor._wrap(self.data, scale, self.format, self.global_scale, layout, self.k)

    def __getstate__(self) -> dict[str, Any]:
        """Files hold the stored layout, so that the repacked one is free to change."""
        state = vars(self) | vars(self.as_stored())
        state.pop("_swizzled_shape", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, format=format_name(state["format"]))

    def __copy__(self) -> QTensor:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> QTensor:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __getitem__(self, index: Any) -> QTensor:
        """Matrices of a stack, and slices of rows or of K at group boundaries. Plain scales are never copied."""
        if self.scale_layout == "grouped" or self.ndim < 2:
            raise ArgumentError(f"q: got {self}, expected a matrix or a stack with plain or swizzled scales")
        part = slicing.select(FORMATS[self.format], self.shape, index)
        data = slicing.data_in(part, self.data)
        if self.scale_layout == "repacked":
            scale = slicing.repacked_scale_in(part, self.scale, data)
        else:
            scale = slicing.scale_in(part, self.scale, self.scale_layout)
        global_scale = slicing.global_scale_in(part, self.global_scale)
        k = part.columns.stop - part.columns.start
        zero_point = None if self.zero_point is None else slicing.scale_in(part, self.zero_point, "plain")
        q = QTensor._wrap(data, scale, self.format, global_scale, self.scale_layout, k, zero_point)
        if self._swizzled_shape is not None:
            q._swizzled_shape = scale_shape(part.format, tuple(q.shape), "swizzled")
        return q

    def to_torchao(self, *, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """torchao's MXTensor or NVFP4Tensor, standing in for `dtype`.

        It shares this memory, except for FP6 codes and repacked scales.
        """
        return torchao_tensors.to_torchao(self.as_stored(), dtype)

    @staticmethod
    def from_torchao(tensor: torch.Tensor) -> QTensor:
        """The inverse of `to_torchao`. torchao's settings for casting activations are not kept."""
        return QTensor(**torchao_tensors.from_torchao(tensor))

    def __repr__(self) -> str:
        extra = "" if self.global_scale is None else f", global_scale of shape {tuple(self.global_scale.shape)}"
        return f"QTensor({self.format}, shape {tuple(self.shape)}, {self.scale_layout} scales{extra}, {self.device})"


def _stored_as(argument: str, tensor: torch.Tensor, number: Element) -> torch.Tensor:
    check_tensor(argument, tensor)
    dtype = DTYPES[number.name]
    if tensor.dtype == dtype:
        return tensor
    raw = number.bits <= 8 and tensor.dtype in (torch.uint8, torch.int8)
    if raw or NUMBER_NAMES.get(tensor.dtype) == number.name:
        return tensor.view(dtype)
    or_bytes = " or raw bytes" if number.bits == 8 else ""
    raise ArgumentTypeError(f"{argument}: got {tensor.dtype}, expected {dtype}{or_bytes} for {number.name}")


def _logical_k(row_bytes: int, element: Element, k: int | None) -> int:
    if k is None:
        return row_bytes * 8 // element.bits
    if not isinstance(k, int | torch.SymInt) or k < 0 or element.bytes_for(k) != row_bytes:
        raise ArgumentError(f"k: got {k!r}, expected a count of {element.name} codes that takes {row_bytes} bytes")
    return k


def _shaped_scale(scale: torch.Tensor, q: QTensor) -> torch.Tensor:
    """Swizzled scales keep any shape. Plain ones may leave out axes of size 1, or share one tensor-wise value."""
    format = FORMATS[q.format]
    expected = scale_shape(format, tuple(q.shape), q.scale_layout)
    if q.scale_layout == "swizzled":
        if scale.numel() == math.prod(expected) and scale.is_contiguous():
            return scale
        wanted = f"{math.prod(expected)} contiguous swizzled scales"
    elif q.scale_layout == "repacked":
        if tuple(scale.shape) == expected and scale.is_contiguous():
            return scale
        wanted = f"contiguous repacked scales of shape {expected}"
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


def to_reference(q: QTensor | torch.Tensor) -> Quantized:
    """The operand as `mxgen.reference` takes it, with plain scales. A vector becomes one row."""
    if isinstance(q, torch.Tensor):
        return reference.Quantized(np.atleast_2d(to_numpy(q)), None, Format(NUMBERS[q.dtype]), q.shape[-1])
    format, data, scale = FORMATS[q.format], np.atleast_2d(to_numpy(q.data)), scales_to_numpy(q.scale)
    shape = (*data.shape[:-1], q.k)
    plain = scale_shape(format, shape)
    if q.scale_layout in ("swizzled", "repacked"):
        tiles = scale.reshape(scale_shape(format, shape, q.scale_layout))[..., : swizzled_size(*plain[-2:])]
        scale = reference.unswizzle_scales(tiles, *plain[-2:])
    elif q.offs is not None and q.offs_axis is not None:
        scale = unswizzle_groups(scale.ravel(), q.offs.tolist(), q.offs_axis, format.group_k, plain)
    global_scale = None if q.global_scale is None else to_numpy(q.global_scale)
    zero_point = None if q.zero_point is None else to_numpy(q.zero_point).reshape(plain)
    return reference.Quantized(data, scale.reshape(plain), format, q.k, global_scale, zero_point)


def from_reference(q: Quantized, device: torch.device | str = "cpu", scale_layout: str = "plain") -> QTensor:
    """What `mxgen.reference.quantize` made, as a QTensor."""
    name = format_name(q.format)
    check_scale_layout(scale_layout, name)
    assert q.scale is not None and q.format.scale is not None
    scale = reference.swizzle_scales(q.scale) if scale_layout == "swizzled" else q.scale
    global_scale = None if q.global_scale is None else from_numpy(np.asarray(q.global_scale), FP32)
    zero_point = None if q.zero_point is None else torch.tensor(q.zero_point, device="cpu")
    data, scales = from_numpy(q.data, q.format.element), from_numpy(scale, q.format.scale)
    return QTensor._wrap(data, scales, name, global_scale, scale_layout, q.k, zero_point).to(device)
