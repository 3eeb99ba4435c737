"""From a QTensor back to bf16, fp16 or fp32."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import swizzled_size
from mxgen.ops.arguments import check_device, check_wide_dtype
from mxgen.ops.chunks import chunks, part_of
from mxgen.ops.dispatch import PREPARED, Runner, device_for, pointer_to, remember
from mxgen.ops.operators import can_skip_dispatcher, define
from mxgen.ops.qtensor import QTensor, to_reference
from mxgen.ops.storage import FORMATS, NUMBERS
from mxgen.ops.strides import address_of, global_strides, layout_of, stack_axes
from mxgen.plan.cast.dequantize import plan_dequantize
from mxgen.plan.cast.problem import Groups
from mxgen.plan.cast.swizzle import grouped_shape
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer


class _Arguments(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None
    offs: torch.Tensor | None
    format: str
    scale_layout: str
    k: int
    offs_axis: int | None
    dtype: torch.dtype


def dequantize(q: QTensor, *, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    """code x scale x global scale for every element, rounded to fp32 and then to `dtype`."""
    if not isinstance(q, QTensor):
        raise ArgumentTypeError(f"q: got {type(q).__name__}, expected a QTensor")
    check_wide_dtype(dtype)
    tensors = q.data, q.scale, q.global_scale, q.offs
    call = _run if can_skip_dispatcher(*tensors) else _DEQUANTIZE
    return call(*tensors, q.format, q.scale_layout, q.k, q.offs_axis, dtype)


def _run(*arguments: Any) -> torch.Tensor:
    signature = "dequantize", *map(layout_of, arguments[:4]), arguments[4:]
    call = PREPARED.get(signature)
    if call is None:
        call = _prepare(_Arguments(*arguments))
        remember(signature, call)
    return call(*arguments)


def _checked(given: _Arguments) -> QTensor:
    """The operand again, with its parts checked: its fields can be assigned to, and the operator is public."""
    if given.offs is None or given.offs_axis is None:
        layout, outer = given.scale_layout, given.global_scale
        return QTensor(given.data, given.scale, given.format, global_scale=outer, scale_layout=layout, k=given.k)
    plain = FORMATS[given.format].scale_shape(given.data.shape[0], given.k)
    expected = grouped_shape(*plain, given.offs.shape[0], given.offs_axis)
    if tuple(given.scale.shape) != expected or given.offs.dtype != torch.int32:
        raise ArgumentError(f"q: got scales of shape {tuple(given.scale.shape)}, expected {expected} and int32 offs")
    check_device("offs", given.offs, given.data.device)
    q = QTensor._wrap(given.data, given.scale, given.format, given.global_scale, "grouped", given.k)
    q.offs, q.offs_axis = given.offs, given.offs_axis
    return q


def _run_reference(*arguments: Any) -> torch.Tensor:
    given = _Arguments(*arguments)
    q = _checked(given)
    stored = to_reference(q)
    result = torch.empty(q.shape, dtype=given.dtype, device=q.device)
    for chunk in chunks(stored.shape, 1, max(stored.format.group_k, 4)):  # four codes of any type fill whole bytes
        with np.errstate(over="ignore"):
            values = reference.dequantize(part_of(stored, chunk)).astype(np.float32, order="C")
        result[chunk[-q.ndim :]] = torch.from_numpy(values)
    return result


def _run_on_copies(*arguments: Any) -> torch.Tensor:
    return _run(*(None if part is None else part.contiguous() for part in arguments[:4]), *arguments[4:])


def _prepare(given: _Arguments) -> Callable[..., torch.Tensor]:
    q, dtype = _checked(given), given.dtype
    shape, place, format = tuple(q.shape), q.device, FORMATS[q.format]
    device = device_for(place)
    if math.prod(shape) == 0:
        return lambda *_: torch.empty(shape, dtype=dtype, device=place)
    if device is None:
        return _run_reference

    data, plain = torch.atleast_2d(q.data), q.scale_layout == "plain"
    scale, rows = torch.atleast_2d(q.scale), data.shape[-2]
    axes = stack_axes(data, scale) if plain else stack_axes(data)
    flat = (q.global_scale, q.offs, None if plain else q.scale)
    strided_rows = data.shape[-1] > 1 and data.stride(-1) != 1
    if len(axes) > 1 or strided_rows or any(part is not None and not part.is_contiguous() for part in flat):
        return _run_on_copies
    batch, strides = axes[0] if axes else (1, (0, 0))
    entries = swizzled_size(*format.scale_shape(rows, q.k))
    scale_strides = (strides[1], scale.stride(-2), scale.stride(-1)) if plain else (entries, 0, 0)
    matrix = PlacedOperand(
        format,
        (batch, rows, q.k),
        View(pointer_to("data", data), strides[0], data.stride(-2)),
        View(pointer_to("scale", scale), *scale_strides),
        View(pointer_to("global_scale", q.global_scale), *global_strides(q.global_scale, data)),
        "plain" if plain else "swizzled",
    )
    groups = None if q.offs is None else Groups(pointer_to("offs", q.offs), len(q.offs), q.offs_axis or 0)
    out = Pointer(Buffer("out", math.prod(shape) * dtype.itemsize))
    program = plan_dequantize(matrix, out, NUMBERS[dtype], device.machine, groups)
    runner = Runner(device, place, program, (*_Arguments._fields[:4], "out"))

    def call(*arguments: Any) -> torch.Tensor:
        result = torch.empty(*shape, dtype=dtype, device=place)
        runner(*map(address_of, arguments[:4]), result.data_ptr())
        return result

    return call


def _fake(*arguments: Any) -> torch.Tensor:
    given = _Arguments(*arguments)
    return given.data.new_empty((*given.data.shape[:-1], given.k), dtype=given.dtype)


_DEQUANTIZE = define(
    "dequantize(Tensor data, Tensor scale, Tensor? global_scale, Tensor? offs, str format, str scale_layout, "
    "SymInt k, int? offs_axis, ScalarType dtype) -> Tensor",
    _run,
    _fake,
)
