"""How the casts describe a tensor's place in memory, to a planner and to the table of prepared calls."""

from __future__ import annotations

from collections.abc import Hashable

import torch


def layout_of(tensor: torch.Tensor | None) -> Hashable:
    """All that checks and plans may know of a tensor."""
    if tensor is None:
        return None
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.data_ptr() & 31


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def stack_axes(*tensors: torch.Tensor) -> list[tuple[int, tuple[int, ...]]]:
    """The axes before the last two, merged where every tensor allows: each one's size, and each tensor's stride."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(tensors[0].shape[:-2]):
        strides = tuple(tensor.stride(axis) for tensor in tensors)
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            axes[-1] = axes[-1][0] * size, strides
        elif size != 1:
            axes.append((size, strides))
    return axes


def global_strides(global_scale: torch.Tensor | None, data: torch.Tensor) -> tuple[int, int]:
    """How a contiguous global scale steps from matrix to matrix, and from row to row."""
    if global_scale is None or global_scale.numel() == 1:
        return 0, 0
    return (data.shape[-2], 1) if global_scale.dim() == data.dim() else (1, 0)
