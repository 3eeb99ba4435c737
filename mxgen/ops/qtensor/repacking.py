"""The operator that makes a weight's repacked scales: for each matrix the swizzled ones, and then each row's top."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from mxgen import reference
from mxgen.errors import ArgumentError
from mxgen.formats import repacked_size, swizzled_size
from mxgen.operand import Operand
from mxgen.ops.arguments import check_device, check_scale_layout
from mxgen.ops.chunks import chunks, part_of
from mxgen.ops.dispatch import Prepared, Runner, Tensors, allocator, device_for, launching
from mxgen.ops.planes import has_contiguous_rows, operand_of, placed, stack_axes, stacked
from mxgen.ops.prepared import Operator, Options
from mxgen.ops.storage import FORMATS, format_name, scale_shape, to_numpy
from mxgen.plan.cast.repack import plan_repack
from mxgen.plan.program import Buffer, Pointer
from mxgen.reference.tops import row_tops


def repack_scales(data: Tensor, scale: Tensor, format: str, scale_layout: str, k: int) -> Tensor:
    """From the parts of a stored weight, whose format can swizzle."""
    return _REPACK.call((data, scale), (format, scale_layout, k))


class RepackOperator(Operator):
    def fake(self, tensors: Tensors, options: Options) -> Tensor:
        _, scale = tensors
        return scale.new_empty(_result_shape(_checked(*tensors, *options)))

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        (data, scale), weight = tensors, _checked(*tensors, *options)
        shape, dtype, place = _result_shape(weight), scale.dtype, data.device
        device = device_for(place)
        if not math.prod(weight.shape):
            return lambda *_: torch.zeros(shape, dtype=torch.uint8, device=place).view(dtype)
        if device is None:
            return lambda tensors, _: _run_reference(stacked(_checked(*tensors, *options))).view(shape).view(dtype)
        if len(stack_axes(data)) > 1 or not has_contiguous_rows(data):
            return self.on_copies(("data",), options)
        if not scale.is_contiguous() and (weight.swizzled or len(stack_axes(scale)) > 1):
            return self.on_copies(("scale",), options)
        program = plan_repack(placed("q", stacked(weight)), Pointer(Buffer("out", math.prod(shape))), device.machine)
        return launching(Runner(device, place, program, ("q", "q_scale", "out")), allocator(place, shape, dtype))


_REPACK = RepackOperator("repack_scales(Tensor data, Tensor scale, str format, str scale_layout, SymInt k) -> Tensor")


def _checked(data: Tensor, scale: Tensor, name: str, scale_layout: str, k: int) -> Operand[Tensor]:
    """A QTensor's fields can be assigned to, and the operator is public."""
    format = FORMATS[format_name(name)]
    check_scale_layout(scale_layout, format.name)
    check_device("scale", scale, data.device)
    if not format.can_swizzle:
        raise ArgumentError(f"format: got {name!r}, expected one with e8m0 or e4m3 scales in groups of 16 to 256")
    if data.dim() < 2 or data.element_size() != 1 or data.shape[-1] != format.element.bytes_for(k):
        raise ArgumentError(f"data: got {data.dtype} of shape {tuple(data.shape)}, expected rows of {k} {name} codes")
    expected = scale_shape(format, (*data.shape[:-1], k), scale_layout)
    fits = tuple(scale.shape) == expected if scale_layout == "plain" else scale.numel() == math.prod(expected)
    if not fits or scale.element_size() != 1:
        raise ArgumentError(f"scale: got {scale.dtype} of shape {tuple(scale.shape)}, expected {expected} bytes")
    return operand_of(format, k, data, scale.reshape(expected), scale_layout=scale_layout)


def _result_shape(weight: Operand[Tensor]) -> tuple[int, ...]:
    return (*weight.leading, repacked_size(weight.rows, weight.scale_columns))


def _run_reference(weight: Operand[Tensor]) -> Tensor:
    assert weight.scale is not None
    scale, size = to_numpy(weight.scale), (weight.rows, weight.scale_columns)
    plain = reference.unswizzle_scales(scale, *size) if weight.swizzled else scale
    stored = reference.Quantized(to_numpy(weight.data), plain, weight.format, weight.k)
    result = np.zeros(_result_shape(weight), np.uint8)
    tiles, tops = np.split(result, [swizzled_size(*size)], -1)
    tiles[...] = scale if weight.swizzled else reference.swizzle_scales(scale)
    for chunk in chunks(stored.shape, 1, weight.format.group_k):
        tops[chunk[:-1]] = np.maximum(tops[chunk[:-1]], row_tops(part_of(stored, chunk)))
    return torch.tensor(result, device=weight.data.device)
