"""Operands whose planes are tensors, and where those lie in memory.

A plane may have any strides. Scales that all matrices share may leave out the leading axes, and a matrix that offsets
cut may give its scales one leading axis, which counts groups.

| Plane | Shape |
| data | (..., rows, K as stored) |
| scale | plain: (..., scale rows, columns); swizzled or repacked: (..., bytes) |
| global_scale | (..., rows or 1) |
| zero_point | as plain scales |
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from mxgen.formats import Format, swizzled_size
from mxgen.operand import PLANES, Operand
from mxgen.ops.dispatch import pointer_to
from mxgen.plan.placement import PlacedOperand, View


def operand_of(
    format: Format,
    k: int,
    data: Tensor,
    scale: Tensor | None = None,
    global_scale: Tensor | None = None,
    scale_layout: str = "plain",
    zero_point: Tensor | None = None,
) -> Operand[Tensor]:
    return Operand(format, (*data.shape[:-1], k), data, scale, global_scale, scale_layout, zero_point)


def global_scale_plane(global_scale: Tensor, data: Tensor) -> Tensor:
    """A QTensor's global scale as a plane. It holds one value, one for each matrix, or (..., rows, 1)."""
    if global_scale.numel() == 1:
        return global_scale.view(1)
    return global_scale.squeeze(-1) if global_scale.dim() == data.dim() else global_scale.unsqueeze(-1)


def stacked(operand: Operand[Tensor]) -> Operand[Tensor]:
    """With exactly one leading axis on every plane. It copies only what kernels cannot read in place."""
    own_axes = {"data": 2, "scale": 1 if operand.swizzled else 2, "global_scale": 1, "zero_point": 2}
    planes = {name: stack(plane, own_axes[name]) for name, plane in operand.planes().items()}
    for name in ("data", "scale") if operand.swizzled else ("data",):
        planes[name] = with_contiguous_rows(planes[name])
    shape = (planes["data"].shape[0], operand.rows, operand.k)
    return Operand(operand.format, shape, scale_layout=operand.scale_layout, **planes)


def placed(name: str, operand: Operand[Tensor], batch: int | None = None) -> PlacedOperand:
    """A `stacked` operand in the buffers of `name`. With `batch`, a single matrix stands for that many."""
    views = {
        plane: View(pointer_to(name + PLANES[plane], tensor), *steps(tensor))
        for plane, tensor in operand.planes().items()
    }
    data, size = views["data"], operand.data.element_size()
    row_stride = data.row_stride if operand.rows > 1 else operand.data.shape[-1]
    views["data"] = View(data.pointer, data.batch_stride * size, row_stride * size)
    if operand.swizzled:
        views["scale"] = replace(views["scale"], row_stride=0)
    shape = (batch or operand.data.shape[0], operand.rows, operand.k)
    found = PlacedOperand(operand.format, shape, scale_layout=operand.scale_layout, k_order=None, **views)
    return found.with_tops_apart()


def without_tops(operand: Operand[Tensor]) -> Operand[Tensor]:
    """With a view of repacked scales as swizzled ones."""
    if operand.scale is None or operand.scale_layout != "repacked":
        return operand
    tiles = operand.scale[..., : swizzled_size(operand.rows, operand.scale_columns)]
    return replace(operand, scale=tiles, scale_layout="swizzled")


def as_bytes(tensor: Tensor) -> Tensor:
    """torch cannot copy every one-byte dtype."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def stack(tensor: Tensor, axes: int) -> Tensor:
    """With one axis before the last `axes`."""
    return as_bytes(tensor).reshape(math.prod(tensor.shape[:-axes]), *tensor.shape[-axes:])


def has_contiguous_rows(tensor: Tensor) -> bool:
    return tensor.stride(-1) == 1 or tensor.shape[-1] <= 1


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if has_contiguous_rows(tensor) else tensor.contiguous()


def steps(tensor: Tensor) -> list[int]:
    """Its strides, with 0 for an axis of one entry, so that any index along it reads that entry."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


class StackAxis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def stack_axes(*tensors: Tensor) -> list[StackAxis]:
    """The axes before the last two, merged where every tensor allows."""
    axes: list[StackAxis] = []
    for axis, size in enumerate(tensors[0].shape[:-2]):
        strides = tuple(tensor.stride(axis) for tensor in tensors)
        if axes and axes[-1].strides == tuple(size * stride for stride in strides):
            axes[-1] = StackAxis(axes[-1].size * size, strides)
        elif size != 1:
            axes.append(StackAxis(size, strides))
    return axes
