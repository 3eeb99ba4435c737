"""Rearranging the rows of quantised weights. Nothing is quantised again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from mxgen.formats import WHOLE
from mxgen.ops.qtensor import FORMATS, QTensor


class Rows:
    """The rows of matrices or stacks of one format and one K, with plain scales, numbered from end to end."""

    def __init__(self, weights: Sequence[QTensor]) -> None:
        self._format, self._k = FORMATS[weights[0].format], weights[0].k
        scales = [q.scale if self._format.has_wide_scales else q.scale.view(torch.uint8) for q in weights]
        self._data, self._scales = _end_to_end([q.data.view(torch.uint8) for q in weights]), _end_to_end(scales)
        has_global = any(q.global_scale is not None for q in weights)
        self._outer = _end_to_end([global_scale_by_row(q) for q in weights]) if has_global else None
        zero_points = [q.zero_point for q in weights if q.zero_point is not None]
        self._zero_points = _end_to_end(zero_points) if zero_points else None
        self._is_a_copy = len(weights) > 1
        owners, first = [], 0
        for q, scale in zip(weights, scales, strict=True):
            numbers = torch.arange(first, first := first + scale.shape[:-1].numel()).view(scale.shape[:-1])
            owners.append(self._for_each_row(numbers, q.shape[-2]).flatten())
        self._scale_rows = torch.cat(owners)

    def take(self, rows: torch.Tensor) -> QTensor:
        """`rows` is (..., N). Where that breaks up the rows that share a scale, each row gets its own copy of it."""
        format, scale_rows = self._format, self._scale_rows[rows]
        shared = scale_rows[..., :: format.group_rows or rows.shape[-1]]
        # Gate and up each have a scale for the tensor, so down follows them, and both stacks have one format.
        joins_experts = format.group_rows == WHOLE and rows.dim() > 1
        if joins_experts or not torch.equal(self._for_each_row(shared, rows.shape[-1]), scale_rows):
            format, shared = replace(format, group_rows=1), scale_rows
        outer = None if self._outer is None else self._outer[rows]
        zeros = None if self._zero_points is None else self._zero_points[shared]
        in_order = self._is_a_copy and torch.equal(rows.flatten().long(), torch.arange(len(self._data)))
        data = self._data.unflatten(0, rows.shape) if in_order else self._data[rows]
        return QTensor(data, self._scales[shared], format, global_scale=outer, k=self._k, zero_point=zeros)

    def _for_each_row(self, groups: torch.Tensor, rows: int) -> torch.Tensor:
        return groups[..., torch.arange(rows) // (self._format.group_rows or rows)]


def with_one_scale(weight: QTensor) -> QTensor:
    """Scaled by the matrix, if it is scaled by the row and all the rows of each matrix have the same scale."""
    format = FORMATS[weight.format]
    if (
        format.group != "row"
        or format.zero_point
        or not format.has_wide_scales
        or weight.ndim < 2
        or weight.scale.is_meta
    ):
        return weight
    if not (weight.scale == (first := weight.scale[..., :1, :])).all():
        return weight
    return QTensor(weight.data, first, replace(format, group_rows=WHOLE), global_scale=weight.global_scale, k=weight.k)


def global_scale_by_row(q: QTensor) -> torch.Tensor:
    """(..., N, 1), and ones where there is no global scale."""
    shape, outer = (*q.data.shape[:-1], 1), q.global_scale
    if outer is None:
        return torch.ones(shape, dtype=torch.float32, device=q.device)
    if outer.numel() == 1:
        return outer.reshape(()).expand(shape)
    return outer if outer.dim() == q.ndim else outer[..., None, None].expand(shape)


def _end_to_end(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    matrices = [tensor.flatten(0, -2) for tensor in tensors]
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)
