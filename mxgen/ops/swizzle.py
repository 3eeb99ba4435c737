"""Moves one-byte scales between rows and cuBLASLt's 128x4 tiles."""

from __future__ import annotations

import math

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import repacked_size, swizzled_size
from mxgen.ops.arguments import check_tensor
from mxgen.ops.dispatch import Prepared, Runner, Tensors, allocator, device_for, launching, pointer_to
from mxgen.ops.planes import stack, stack_axes, steps
from mxgen.ops.prepared import Operator, Options
from mxgen.ops.storage import to_numpy
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.placement import View
from mxgen.plan.program import Buffer, Pointer, Program


def swizzle_scales(plain: torch.Tensor) -> torch.Tensor:
    """Scales (..., rows, columns) as (..., bytes), each matrix padded with zeros to whole 128x4 tiles."""
    check_tensor("plain", plain)
    return _SWIZZLE.call((plain,), ())


def unswizzle_scales(swizzled: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """The inverse of `swizzle_scales`, also for repacked scales. A single swizzled matrix may come in any shape."""
    check_tensor("swizzled", swizzled)
    for name, value in (("rows", rows), ("cols", cols)):
        if not isinstance(value, int | torch.SymInt) or value < 0:
            raise ArgumentError(f"{name}: got {value!r}, expected a count")
    if swizzled.dim() and swizzled.shape[-1] == repacked_size(rows, cols):
        swizzled = swizzled[..., : swizzled_size(rows, cols)]
    return _UNSWIZZLE.call((swizzled,), (rows, cols))


class ScaleMoveOperator(Operator):
    """What the two directions share. Each takes one tensor, and returns its bytes in another order."""

    def result_shape(self, scales: torch.Tensor, options: Options) -> tuple[int, ...]:
        raise NotImplementedError

    def run_reference(self, codes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        raise NotImplementedError

    def readable_in_place(self, scales: torch.Tensor) -> bool:
        raise NotImplementedError

    def plan(self, program: Program, scales: torch.Tensor, out: Pointer, shape: tuple[int, ...]) -> None:
        """Reads the buffer "scales"."""
        raise NotImplementedError

    def _checked_shape(self, scales: torch.Tensor, options: Options) -> tuple[int, ...]:
        if scales.element_size() != 1:
            [name] = self.tensor_names
            raise ArgumentTypeError(f"{name}: got {scales.dtype}, expected one-byte scales: e8m0, e4m3 or raw bytes")
        return self.result_shape(scales, options)

    def fake(self, tensors: Tensors, options: Options) -> torch.Tensor:
        [scales] = tensors
        return scales.new_empty(self._checked_shape(scales, options))

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        [scales] = tensors
        shape, dtype, place = self._checked_shape(scales, options), scales.dtype, scales.device

        def on_cpu(tensors: Tensors, _: list[int]) -> torch.Tensor:
            codes = self.run_reference(to_numpy(*tensors), shape)
            return torch.tensor(codes, device=place).contiguous().view(dtype)

        device = device_for(place)
        if scales.numel() == 0:
            return lambda *_: torch.empty(shape, dtype=dtype, device=place)
        if device is None:
            return on_cpu
        if not self.readable_in_place(scales):
            return self.on_copies(self.tensor_names, options)
        program = Program(device.machine)
        self.plan(program, scales, Pointer(Buffer("out", math.prod(shape))), shape)
        return launching(Runner(device, place, program, ("scales", "out")), allocator(place, shape, dtype))


class SwizzleOperator(ScaleMoveOperator):
    def result_shape(self, scales: torch.Tensor, options: Options) -> tuple[int, ...]:
        if scales.dim() < 2:
            raise ArgumentError(f"plain: got shape {tuple(scales.shape)}, expected (..., rows, columns)")
        return (*scales.shape[:-2], swizzled_size(*scales.shape[-2:]))

    def run_reference(self, codes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        return reference.swizzle_scales(codes)

    def readable_in_place(self, scales: torch.Tensor) -> bool:
        return len(stack_axes(scales)) <= 1

    def plan(self, program: Program, scales: torch.Tensor, out: Pointer, shape: tuple[int, ...]) -> None:
        matrices = stack(scales, 2)
        view = View(pointer_to("scales", scales), steps(matrices)[0], scales.stride(-2), scales.stride(-1))
        add_swizzle(program, PlainScales(view, *matrices.shape), out)


class UnswizzleOperator(ScaleMoveOperator):
    def result_shape(self, scales: torch.Tensor, options: Options) -> tuple[int, ...]:
        rows, columns = options
        count = swizzled_size(rows, columns)
        if scales.dim() and scales.shape[-1] == count:
            return (*scales.shape[:-1], rows, columns)
        if scales.numel() != count:
            raise ArgumentError(
                f"swizzled: got shape {tuple(scales.shape)}, expected (..., {count}) "
                f"for {rows} rows of {columns} scales"
            )
        return rows, columns

    def run_reference(self, codes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        *leading, rows, columns = shape
        return reference.unswizzle_scales(codes.reshape(*leading, -1), rows, columns)

    def readable_in_place(self, scales: torch.Tensor) -> bool:
        return scales.is_contiguous()

    def plan(self, program: Program, scales: torch.Tensor, out: Pointer, shape: tuple[int, ...]) -> None:
        *leading, rows, columns = shape
        plain = PlainScales(View(out, rows * columns, columns, 1), math.prod(leading), rows, columns)
        add_swizzle(program, plain, pointer_to("scales", scales), inverse=True)


_SWIZZLE = SwizzleOperator("swizzle_scales(Tensor plain) -> Tensor")
_UNSWIZZLE = UnswizzleOperator("unswizzle_scales(Tensor swizzled, SymInt rows, SymInt cols) -> Tensor")
