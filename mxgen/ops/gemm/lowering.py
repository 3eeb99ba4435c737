"""From a checked matmul to a Problem: folding leading axes, and copying only what kernels cannot read in place."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from mxgen.formats import round_up
from mxgen.ops.dispatch import pointer_to
from mxgen.ops.gemm.checks import Matmul, Operand, fills_bytes
from mxgen.ops.storage import NUMBERS
from mxgen.ops.swizzle import swizzle_scales, unswizzle_scales
from mxgen.plan.gemm.problem import Bias, Output, Problem
from mxgen.plan.placement import PlacedOperand, View


def arranged(call: Matmul, *, for_kernels: bool) -> Matmul:
    """The same matmul with contiguous rows and exactly one leading axis on every tensor, the result included.

    `for_kernels` adds what they need and the reference does not: rows of whole bytes, and finite scales if K is 0.
    """
    a, groups = call.a, call.groups
    if call.grouping == "batch" and a.leading and not call.w.leading and _can_fold(a):
        a, groups = _folded(a), 1
    shape = (groups if call.grouping in ("batch", "k") else 1, a.rows, call.w.rows)
    bias = None if call.bias is None else _with_contiguous_rows(_stack(call.bias, 1))
    offs = None if call.offs is None else call.offs.contiguous()
    a, w = _stacked(a), _stacked(call.w)
    if for_kernels and not fills_bytes(a, w):
        a, w = _padded(a), _padded(w)
    if for_kernels and not a.k:
        a, w = _with_zero_scales(a), _with_zero_scales(w)
    return replace(call, a=a, w=w, shape=shape, groups=groups, bias=bias, offs=offs)


def _padded(operand: Operand) -> Operand:
    """A copy with zeros up to a multiple of four elements, which fills whole bytes and starts no new group."""
    data, element, k = operand.data, operand.format.element, round_up(operand.k, 4)
    stored = data.shape[-1]
    padded = torch.nn.functional.pad(data, (0, element.bytes_for(k) // data.element_size() - stored))
    if used_bits := operand.k * element.bits % 8:
        padded[..., stored - 1] &= (1 << used_bits) - 1
    return replace(operand, data=padded, k=k)


def _with_zero_scales(operand: Operand) -> Operand:
    """An empty sum is 0, and times Inf it would be NaN. A test for that in the kernels would slow short calls."""
    scale, outer = (None if part is None else torch.zeros_like(part) for part in (operand.scale, operand.global_scale))
    return replace(operand, scale=scale, global_scale=outer)


def _can_fold(a: Operand) -> bool:
    """Whether a stack of matrices can become one tall matrix of the same format, so that w is read once."""
    if a.scale is None or math.prod(a.leading) == 1:
        return True
    return a.rows % a.format.group_rows == 0 if a.format.group_rows else not any(_strides(a.scale))


def _folded(a: Operand) -> Operand:
    scale, global_scale = None if a.scale is None else _bytes(a.scale), a.global_scale
    if scale is not None and not a.swizzled:
        scale = scale.flatten(0, -2)[: None if a.format.group_rows else 1]
    elif scale is not None and a.rows % 128 and math.prod(a.leading) > 1:
        # Each matrix ends in rows of padding, which the tall one must not have.
        scale = swizzle_scales(unswizzle_scales(scale, *a.format.scale_shape(a.rows, a.k)).flatten(0, -2))
    elif scale is not None:
        scale = scale.flatten()
    if global_scale is not None and global_scale.dim() > 1:
        global_scale = global_scale.expand(*a.leading, a.rows).flatten()
    return replace(a, data=_bytes(a.data).flatten(0, -2), scale=scale, global_scale=global_scale)


def _stacked(operand: Operand) -> Operand:
    scale, global_scale = operand.scale, operand.global_scale
    if scale is not None:
        scale = _with_contiguous_rows(_stack(scale, 1)) if operand.swizzled else _stack(scale, 2)
    if global_scale is not None:
        global_scale = _stack(global_scale, 1)
    return replace(operand, data=_with_contiguous_rows(_stack(operand.data, 2)), scale=scale, global_scale=global_scale)


def _bytes(tensor: Tensor) -> Tensor:
    """torch cannot copy every one-byte dtype."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def _stack(tensor: Tensor, axes: int) -> Tensor:
    return _bytes(tensor).reshape(math.prod(tensor.shape[:-axes]), *tensor.shape[-axes:])


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] <= 1 else tensor.contiguous()


def _strides(tensor: Tensor) -> list[int]:
    """With 0 for an axis of one entry, so that any index along it reads that entry."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def writable_view(out: Tensor, call: Matmul) -> Tensor | None:
    """`out` in the shape of the arranged `call`, or None if kernels cannot write to it in place."""
    try:
        view = out.view(call.shape)
    except RuntimeError:
        return None
    return view if view.stride(-1) == 1 or view.shape[-1] == 1 else None


def inputs(call: Matmul) -> dict[str, Tensor]:
    """The tensors that `call` reads, by the names of their buffers."""
    named = {"bias": call.bias, "offs": call.offs, "out_scale": call.out_scale}
    for side, operand in (("a", call.a), ("w", call.w)):
        named |= {side: operand.data, f"{side}_scale": operand.scale, f"{side}_global": operand.global_scale}
    return {name: tensor for name, tensor in named.items() if tensor is not None}


def problem_for(call: Matmul, out: Tensor) -> Problem:
    """Describes an arranged call that writes to `out`, a `writable_view`."""
    batch = call.groups if call.grouping == "batch" else None
    bias = Bias()
    if call.bias is not None:
        bias = Bias(pointer_to("bias", call.bias), NUMBERS[call.bias.dtype], _strides(call.bias)[0])
    row_stride = out.stride(1) if out.shape[1] > 1 else out.shape[2]
    return Problem(
        a=_matrix("a", call.a, batch),
        w=_matrix("w", call.w, batch),
        out=Output(NUMBERS[call.dtype], pointer_to("out", out), row_stride, _strides(out)[0]),
        bias=bias,
        out_divisor=pointer_to("out_scale", call.out_scale),
        grouping=call.grouping,
        groups=call.groups,
        offsets=pointer_to("offs", call.offs),
        precision=call.precision,
        batch_invariant=call.batch_invariant,
        tile=call.tile,
    )


def _matrix(name: str, operand: Operand, batch: int | None) -> PlacedOperand:
    data, size = operand.data, operand.data.element_size()
    scale_strides = [0, 0, 0] if operand.scale is None else _strides(operand.scale)
    if operand.swizzled:
        scale_strides[1:] = 0, 0
    global_strides = [0, 0] if operand.global_scale is None else _strides(operand.global_scale)
    row_stride = data.stride(1) if operand.rows > 1 else data.shape[2]
    return PlacedOperand(
        operand.format,
        (batch or data.shape[0], operand.rows, operand.k),
        View(pointer_to(name, data), _strides(data)[0] * size, row_stride * size),
        View(pointer_to(f"{name}_scale", operand.scale), *scale_strides),
        View(pointer_to(f"{name}_global", operand.global_scale), *global_strides),
        "swizzled" if operand.swizzled else "plain",
    )
