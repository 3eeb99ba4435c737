"""From a checked matmul to a Problem: folding leading axes, and copying only what kernels cannot read in place."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from mxgen.formats import round_up
from mxgen.operand import Operand
from mxgen.ops.dispatch import pointer_to
from mxgen.ops.gemm.checks import Matmul, fills_bytes
from mxgen.ops.gemm.fusion import InputTensor
from mxgen.ops.planes import (
    as_bytes,
    has_contiguous_rows,
    operand_of,
    placed,
    stack,
    stacked,
    steps,
    with_contiguous_rows,
    without_tops,
)
from mxgen.ops.storage import NUMBERS
from mxgen.ops.swizzle import swizzle_scales, unswizzle_scales
from mxgen.plan.gemm.problem import QUANTIZED, Bias, Input, Output, Problem
from mxgen.plan.placement import View


def arranged(call: Matmul, *, for_kernels: bool) -> Matmul:
    """The same matmul with contiguous rows and exactly one leading axis on every tensor, the result included.

    `for_kernels` adds what they need and the reference does not: rows of whole bytes, and finite scales if K is 0.
    """
    a, groups, scale_matrices = call.a, call.groups, 1
    if call.grouping == "batch" and a.leading and not call.w.leading and _can_fold(a):
        scale_matrices = groups if for_kernels and a.k and _has_padding_inside(a) else 1
        a, groups = _folded(a, joins_scales=scale_matrices == 1), 1
    shape = (groups if call.grouping in ("batch", "k") else 1, a.rows, call.shape[-1])
    bias = None if call.bias is None else with_contiguous_rows(stack(call.bias, 1))
    offs = None if call.offs is None else call.offs.contiguous()
    a, w = stacked(a), stacked(call.w)
    if for_kernels and not fills_bytes(a, w):
        a, w = _padded(a), _padded(w)
    if for_kernels and not a.k:
        a, w = _with_zero_scales(a), _with_zero_scales(w)
    fusion = replace(call.fusion, inputs={slot: _arranged_input(x, shape) for slot, x in call.fusion.inputs.items()})
    return replace(
        call, a=a, w=w, shape=shape, groups=groups, bias=bias, offs=offs, fusion=fusion, scale_matrices=scale_matrices
    )


def _arranged_input(given: InputTensor, shape: tuple[int, int, int]) -> InputTensor:
    """With three axes, each of which has the result's size or 1."""
    sizes = {"scalar": (1, 1, 1), "row": (*shape[:2], 1), "column": (1, 1, shape[2]), "matrix": shape}[given.kind]
    return replace(given, tensor=with_contiguous_rows(given.tensor.reshape(sizes)))


def _padded(operand: Operand[Tensor]) -> Operand[Tensor]:
    """A copy with zeros up to a multiple of four elements, which fills whole bytes and starts no new group."""
    data, element, k = operand.data, operand.format.element, round_up(operand.k, 4)
    stored = data.shape[-1]
    padded = torch.nn.functional.pad(data, (0, element.bytes_for(k) // data.element_size() - stored))
    if used_bits := operand.k * element.bits % 8:
        padded[..., stored - 1] &= (1 << used_bits) - 1
    if zero_code := operand.format.zero_code:  # only 4-bit elements have another than 0
        padded[..., stored - 1] |= zero_code << used_bits if used_bits else 0
        padded[..., stored:] = zero_code * 0x11
    return replace(operand, shape=(*operand.shape[:-1], k), data=padded)


def _with_zero_scales(operand: Operand[Tensor]) -> Operand[Tensor]:
    """An empty sum is 0, and times Inf it would be NaN. A test for that in the kernels would slow short calls."""
    return replace(operand.map(torch.zeros_like), data=operand.data)


def _can_fold(a: Operand[Tensor]) -> bool:
    """Whether a stack of matrices can become one tall matrix of the same format, so that w is read once."""
    if a.scale is None or math.prod(a.leading) == 1:
        return True
    return a.rows % a.format.group_rows == 0 if a.format.group_rows else not any(steps(a.scale))


def _has_padding_inside(a: Operand[Tensor]) -> bool:
    """Whether the scales of each matrix of a stack end in rows of padding, which a tall one must not have."""
    return a.swizzled and a.rows % 128 != 0 and math.prod(a.leading) > 1


def _folded(a: Operand[Tensor], *, joins_scales: bool) -> Operand[Tensor]:
    a = without_tops(a.map(as_bytes))
    scale, global_scale = a.scale, a.global_scale
    if scale is not None and not a.swizzled:
        scale = scale.flatten(0, -2)
        if not a.format.group_rows:  # all matrices share one scale
            scale = scale[:1]
    elif scale is not None and joins_scales and _has_padding_inside(a):
        scale = swizzle_scales(unswizzle_scales(scale, *a.format.scale_shape(a.rows, a.k)).flatten(0, -2))
    elif scale is not None:
        scale = scale.flatten()
    if global_scale is not None and global_scale.dim() > 1:
        global_scale = global_scale.expand(*a.leading, a.rows).flatten()
    zero_point = None if a.zero_point is None else a.zero_point.flatten(0, -2)
    return operand_of(a.format, a.k, a.data.flatten(0, -2), scale, global_scale, a.scale_layout, zero_point)


def writable_view(out: Tensor, call: Matmul) -> Tensor | None:
    """`out` in the shape of the arranged `call`, or None if kernels cannot write to it in place."""
    try:
        view = out.view(call.shape)
    except RuntimeError:
        return None
    return view if has_contiguous_rows(view) else None


def inputs(call: Matmul) -> dict[str, Tensor]:
    """The tensors that `call` reads, by the names of their buffers."""
    others = {"bias": call.bias, "offs": call.offs, "out_scale": call.out_scale}
    others |= {slot: given.tensor for slot, given in call.fusion.inputs.items()}
    others["out_global"] = call.fusion.cast.global_scale if call.fusion.cast else None
    present = {name: tensor for name, tensor in others.items() if tensor is not None}
    return call.a.buffers("a") | call.w.buffers("w") | present


def problem_for(call: Matmul, out: Tensor | None, *, in_place: bool = False) -> Problem:
    """Describes an arranged call that writes to `out`, a `writable_view`, or to a quantised result, once added."""
    batch = call.groups if call.grouping == "batch" else None
    bias = Bias()
    if call.bias is not None:
        bias = Bias(pointer_to("bias", call.bias), NUMBERS[call.bias.dtype], steps(call.bias)[0])
    output = QUANTIZED
    if out is not None:
        row_stride = out.stride(1) if out.shape[1] > 1 else out.shape[2]
        output = Output(NUMBERS[call.dtype], pointer_to("out", out), row_stride, steps(out)[0])
    epilogue_inputs = (
        Input(given.kind, NUMBERS[given.tensor.dtype], View(pointer_to(slot, given.tensor), *steps(given.tensor)))
        for slot, given in call.fusion.inputs.items()
    )
    return Problem(
        a=placed("a", call.a, batch),
        w=placed("w", call.w, batch),
        out=output,
        bias=bias,
        out_divisor=pointer_to("out_scale", call.out_scale),
        grouping=call.grouping,
        groups=call.groups,
        offsets=pointer_to("offs", call.offs),
        precision=call.precision,
        batch_invariant=call.batch_invariant,
        tile=call.tile,
        expression=call.fusion.expression,
        interleaved=call.fusion.interleaved,
        inputs=tuple(epilogue_inputs),
        in_place=in_place,
        constants=call.constants,
        schedule=call.schedule,
    )
