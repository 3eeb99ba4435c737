"""From a QTensor back to bf16, fp16 or fp32."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.operand import PLANES, Operand
from mxgen.ops.arguments import check_device, check_wide_dtype
from mxgen.ops.chunks import chunks, part_of
from mxgen.ops.dispatch import Prepared, Runner, Tensors, allocator, device_for, launching, pointer_to
from mxgen.ops.planes import global_scale_plane, has_contiguous_rows, operand_of, placed, stack_axes, stacked
from mxgen.ops.prepared import Operator, Options
from mxgen.ops.qtensor import QTensor, to_reference
from mxgen.ops.storage import FORMATS, NUMBERS, format_name
from mxgen.plan.cast.dequantize import plan_dequantize
from mxgen.plan.cast.problem import Groups
from mxgen.plan.cast.swizzle import grouped_shape
from mxgen.plan.program import Buffer, Pointer


def dequantize(q: QTensor, *, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """(code - zero point) x scale x global scale for every element, rounded to fp32 and then to `dtype`."""
    if not isinstance(q, QTensor):
        raise ArgumentTypeError(f"q: got {type(q).__name__}, expected a QTensor")
    check_wide_dtype(dtype)
    options = q.format, q.scale_layout, q.k, q.offs_axis, dtype
    if q.zero_point is not None:
        return _WITH_ZERO_POINTS.call((q.data, q.scale, q.global_scale, q.offs, q.zero_point), options)
    return _DEQUANTIZE.call((q.data, q.scale, q.global_scale, q.offs), options)


class DequantizeArguments(NamedTuple):
    """In the order of `dequantize`'s schema, which lacks the last."""

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None
    offs: torch.Tensor | None
    format: str
    scale_layout: str
    k: int
    offs_axis: int | None
    dtype: torch.dtype
    zero_point: torch.Tensor | None = None


def _named(tensors: Tensors, options: Options) -> DequantizeArguments:
    return DequantizeArguments(*tensors[:4], *options, *tensors[4:])


class DequantizeOperator(Operator):
    def fake(self, tensors: Tensors, options: Options) -> torch.Tensor:
        given = _named(tensors, options)
        return given.data.new_empty((*given.data.shape[:-1], given.k), dtype=given.dtype)

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        given = _named(tensors, options)
        q, dtype = _checked(given), given.dtype
        shape, place = tuple(q.shape), q.device
        device = device_for(place)
        if math.prod(shape) == 0:
            return lambda *_: torch.empty(shape, dtype=dtype, device=place)
        if device is None:
            return lambda tensors, _: _run_reference(_named(tensors, options))
        if not _readable_in_place(q):
            return self.on_copies(self.tensor_names, options)

        groups = None if q.offs is None else Groups(pointer_to("offs", q.offs), len(q.offs), q.offs_axis or 0)
        out = Pointer(Buffer("out", math.prod(shape) * dtype.itemsize))
        program = plan_dequantize(placed("q", stacked(_operand(q))), out, NUMBERS[dtype], device.machine, groups)
        inputs = ["q" + PLANES[name] if name in PLANES else name for name in self.given(tensors)]
        return launching(Runner(device, place, program, (*inputs, "out")), allocator(place, shape, dtype))


_TENSORS = "Tensor data, Tensor scale, Tensor? global_scale, Tensor? offs"
_OPTIONS = "str format, str scale_layout, SymInt k, int? offs_axis, ScalarType dtype"
_DEQUANTIZE = DequantizeOperator(f"dequantize({_TENSORS}, {_OPTIONS}) -> Tensor")
_WITH_ZERO_POINTS = DequantizeOperator(f"dequantize_zero_points({_TENSORS}, Tensor zero_point, {_OPTIONS}) -> Tensor")


def _checked(given: DequantizeArguments) -> QTensor:
    """The operand again, with its parts checked: its fields can be assigned to, and the operator is public."""
    format = FORMATS[format_name(given.format)]
    if given.offs is None or given.offs_axis is None or given.zero_point is not None or format.zero_point:
        layout, outer, zeros = given.scale_layout, given.global_scale, given.zero_point
        return QTensor(
            given.data, given.scale, given.format, global_scale=outer, scale_layout=layout, k=given.k, zero_point=zeros
        )
    plain = format.scale_shape(given.data.shape[0], given.k)
    expected = grouped_shape(*plain, given.offs.shape[0], given.offs_axis)
    if tuple(given.scale.shape) != expected or given.offs.dtype != torch.int32:
        raise ArgumentError(f"q: got scales of shape {tuple(given.scale.shape)}, expected {expected} and int32 offs")
    check_device("offs", given.offs, given.data.device)
    q = QTensor._wrap(given.data, given.scale, given.format, given.global_scale, "grouped", given.k)
    q.offs, q.offs_axis = given.offs, given.offs_axis
    return q


def _run_reference(given: DequantizeArguments) -> torch.Tensor:
    q = _checked(given)
    stored = to_reference(q)
    result = torch.empty(q.shape, dtype=given.dtype, device=q.device)
    for chunk in chunks(stored.shape, 1, max(stored.format.group_k, 4)):  # four codes of any type fill whole bytes
        with np.errstate(over="ignore"):
            values = reference.dequantize(part_of(stored, chunk)).astype(np.float32, order="C")
        result[chunk[-q.ndim :]] = torch.from_numpy(values)
    return result


def _readable_in_place(q: QTensor) -> bool:
    """The kernel takes one stride from matrix to matrix, and any strides within a matrix only for plain scales."""
    plain = q.scale_layout == "plain"
    axes = stack_axes(q.data, *(part for part in (q.scale, q.zero_point) if plain and part is not None))
    flat = (q.global_scale, q.offs, None if plain else q.scale)
    return len(axes) <= 1 and has_contiguous_rows(q.data) and all(part is None or part.is_contiguous() for part in flat)


def _operand(q: QTensor) -> Operand[torch.Tensor]:
    """Views of a QTensor that has elements. Scales that were swizzled group by group count as swizzled."""
    format, data = FORMATS[q.format], torch.atleast_2d(q.data)
    global_scale = None if q.global_scale is None else global_scale_plane(q.global_scale, data)
    if q.scale_layout == "plain":
        zero_point = None if q.zero_point is None else torch.atleast_2d(q.zero_point)
        return operand_of(format, q.k, data, torch.atleast_2d(q.scale), global_scale, zero_point=zero_point)
    layout = "swizzled" if q.scale_layout == "grouped" else q.scale_layout
    return operand_of(format, q.k, data, q.scale.view(*data.shape[:-2], -1), global_scale, layout)
