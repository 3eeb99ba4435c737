"""Moves one-byte scales between rows and cuBLASLt's 128x4 tiles."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import swizzled_size
from mxgen.ops.arguments import check_tensor
from mxgen.ops.dispatch import PREPARED, Runner, device_for, pointer_to, remember
from mxgen.ops.operators import can_skip_dispatcher, define
from mxgen.ops.storage import to_numpy
from mxgen.ops.strides import layout_of, stack_axes
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.placement import View
from mxgen.plan.program import Buffer, Pointer, Program


def swizzle_scales(plain: torch.Tensor) -> torch.Tensor:
    """Scales (..., rows, columns) as (..., bytes), each matrix padded with zeros to whole 128x4 tiles."""
    check_tensor("plain", plain)
    return _run(plain) if can_skip_dispatcher(plain) else _SWIZZLE(plain)


def unswizzle_scales(swizzled: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """The inverse of `swizzle_scales`. The bytes of a single matrix may come in any shape."""
    check_tensor("swizzled", swizzled)
    for name, value in (("rows", rows), ("cols", cols)):
        if not isinstance(value, int | torch.SymInt) or value < 0:
            raise ArgumentError(f"{name}: got {value!r}, expected a count")
    return _run(swizzled, rows, cols) if can_skip_dispatcher(swizzled) else _UNSWIZZLE(swizzled, rows, cols)


def _result_shape(scales: torch.Tensor, size: tuple[int, ...]) -> tuple[int, ...]:
    """Here and below, `size` holds the rows and columns to unswizzle into, or nothing to swizzle."""
    name = "swizzled" if size else "plain"
    if scales.element_size() != 1:
        raise ArgumentTypeError(f"{name}: got {scales.dtype}, expected one-byte scales: e8m0, e4m3 or raw bytes")
    if not size:
        if scales.dim() < 2:
            raise ArgumentError(f"plain: got shape {tuple(scales.shape)}, expected (..., rows, columns)")
        return (*scales.shape[:-2], swizzled_size(*scales.shape[-2:]))
    count = swizzled_size(*size)
    if scales.dim() and scales.shape[-1] == count:
        return (*scales.shape[:-1], *size)
    if scales.numel() != count:
        raise ArgumentError(
            f"swizzled: got shape {tuple(scales.shape)}, expected (..., {count}) for {size[0]} rows of {size[1]} scales"
        )
    return size


def _run(scales: torch.Tensor, *size: int) -> torch.Tensor:
    signature = "swizzle", layout_of(scales), size
    call = PREPARED.get(signature)
    if call is None:
        call = _prepare(scales, size)
        remember(signature, call)
    return call(scales)


def _prepare(scales: torch.Tensor, size: tuple[int, ...]) -> Callable[[torch.Tensor], torch.Tensor]:
    shape, dtype, place = _result_shape(scales, size), scales.dtype, scales.device
    device = device_for(place)
    if scales.numel() == 0:
        return lambda _: torch.empty(shape, dtype=dtype, device=place)
    if device is None:

        def run_reference(scales: torch.Tensor) -> torch.Tensor:
            codes = to_numpy(scales)
            if size:
                codes = reference.unswizzle_scales(codes.reshape(*shape[:-2], -1), *size)
            else:
                codes = reference.swizzle_scales(codes)
            return torch.tensor(codes, device=place).contiguous().view(dtype)

        return run_reference

    axes = stack_axes(scales)
    if not scales.is_contiguous() if size else len(axes) > 1:
        return lambda scales: _run(scales.contiguous(), *size)
    given, made = pointer_to("given", scales), Pointer(Buffer("made", math.prod(shape)))
    program = Program(device.machine)
    if size:
        rows, columns = size
        plain = PlainScales(View(made, rows * columns, columns, 1), math.prod(shape[:-2]), rows, columns)
        add_swizzle(program, plain, given, inverse=True)
    else:
        batch, (stride,) = axes[0] if axes else (1, (0,))
        strides = stride, scales.stride(-2), scales.stride(-1)
        add_swizzle(program, PlainScales(View(given, *strides), batch, scales.shape[-2], scales.shape[-1]), made)
    runner = Runner(device, place, program, ("given", "made"))

    def call(scales: torch.Tensor) -> torch.Tensor:
        result = torch.empty(*shape, dtype=dtype, device=place)
        runner(scales.data_ptr(), result.data_ptr())
        return result

    return call


def _fake(scales: torch.Tensor, *size: int) -> torch.Tensor:
    return scales.new_empty(_result_shape(scales, size))


_SWIZZLE = define("swizzle_scales(Tensor plain) -> Tensor", _run, _fake)
_UNSWIZZLE = define("unswizzle_scales(Tensor swizzled, SymInt rows, SymInt cols) -> Tensor", _run, _fake)
