"""The arguments that the operators of `gemm` and `grouped_gemm` share, and their checks."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import Format, get_format
from mxgen.operand import PLANES, Operand
from mxgen.ops.arguments import checked_zero_point
from mxgen.ops.gemm.call import Arguments
from mxgen.ops.gemm.checks import (
    OUTPUT_DTYPES,
    Matmul,
    check_dtype,
    check_groups,
    check_holds,
    checked_matmul,
    has_shape,
    shaped,
    swizzled_scales,
)
from mxgen.ops.planes import global_scale_plane, operand_of
from mxgen.ops.storage import NUMBERS, scale_shape


def checked_operand(name: str, given: Arguments, cut_layout: str | None = None) -> Operand[Tensor]:
    """Checks the parts of a QTensor, which an operator may also be given loose. A vector becomes one row."""
    data, scale, global_scale, zero_point = (given.get(name + suffix) for suffix in PLANES.values())
    assert data is not None
    format_name, scale_layout, k = given[f"{name}_format"], given[f"{name}_layout"], given[f"{name}_k"]
    if data.dim() == 0:
        raise ArgumentError(f"{name}: got a scalar, expected at least one axis")
    vector, data = data.dim() == 1, torch.atleast_2d(data)
    if format_name is None:
        if data.dtype not in (torch.bfloat16, torch.float16):
            raise ArgumentTypeError(f"{name}: got {data.dtype}, expected a QTensor, or a bf16 or fp16 tensor")
        if scale is not None or global_scale is not None or zero_point is not None:
            raise ArgumentError(f"{name}_format: got None, expected the format that goes with the scales")
        return operand_of(Format(NUMBERS[data.dtype]), data.shape[-1], data)

    format = get_format(format_name, f"{name}_format")
    if format.scale is None or scale is None:
        raise ArgumentError(f"{name}_format: got {format_name!r}, expected a format with scales, and those scales")
    check_holds(name, data, format.element)
    check_holds(f"{name}.scale", scale, format.scale)
    *leading, rows, stored = data.shape
    if format.element.bytes_for(k) != stored:
        raise ArgumentError(f"{name}: got rows of {stored} bytes, expected {k} codes of {format.element.name}")
    if scale_layout == "plain":
        shape = format.scale_shape(rows, k)
        scale = shaped(f"{name}.scale", scale, (*leading, *shape), *([shape[1:]] if vector else []))
    elif scale_layout == (cut_layout or "swizzled"):
        scale = swizzled_scales(f"{name}.scale", scale, format, data, k, cut=cut_layout is not None)
        scale_layout = "swizzled"
    elif scale_layout == "repacked" and format.can_swizzle and cut_layout is None:
        scale = shaped(f"{name}.scale", scale, scale_shape(format, (*leading, rows, k), scale_layout))
    else:
        raise ArgumentError(f"{name}: got {scale_layout} scales, expected plain or {cut_layout or 'swizzled'} ones")
    if global_scale is not None:
        check_dtype(f"{name}.global_scale", global_scale.dtype, (torch.float32,))
        if global_scale.numel() != 1 and not has_shape(global_scale, tuple(leading)):
            global_scale = shaped(f"{name}.global_scale", global_scale, (*leading, rows, 1))
        global_scale = global_scale_plane(global_scale, data)
    zero_point = checked_zero_point(f"{name}.zero_point", zero_point, format, scale)
    return operand_of(format, k, data, scale, global_scale, scale_layout, zero_point)


def _describe(a: Operand[Tensor], w: Operand[Tensor], given: Arguments) -> Matmul:
    dtype, out = given["out_dtype"], given.get("out")
    if dtype is None and out is not None:
        check_dtype("out", dtype := out.dtype, OUTPUT_DTYPES)
    elif dtype is None:
        dtype = next((side.data.dtype for side in (a, w) if side.scale is None), torch.bfloat16)
    check_dtype("out_dtype", dtype, OUTPUT_DTYPES)
    return checked_matmul(
        a,
        w,
        dtype,
        offs=given.get("offs"),
        bias=given["bias"],
        out_scale=given["out_scale"],
        precision=given["precision"],
        batch_invariant=given["batch_invariant"],
        tile=given["tile"],
    )


def describe_gemm(given: Arguments) -> Matmul:
    if given["w"].dim() < 2:
        raise ArgumentError(f"w: got {given['w'].dim()} axes, expected a matrix of shape (N, K)")
    call = _describe(checked_operand("a", given), checked_operand("w", given), given)
    return replace(call, shape=(call.w.rows,)) if given["a"].dim() == 1 else call


def describe_grouped(given: Arguments) -> Matmul:
    check_groups("offs", given["offs"], a=given["a"], w=given["w"])
    cuts_a, cuts_w = given["a"].dim() == 2, given["w"].dim() == 2
    layout = "grouped_k" if cuts_a and cuts_w else "grouped_rows"
    a, w = (
        checked_operand("a", given, layout if cuts_a else None),
        checked_operand("w", given, layout if cuts_w else None),
    )
    return _describe(a, w, given)


OPERANDS = {name: name.rstrip("?") for name in ("a", "a_scale?", "a_global?", "w", "w_scale?", "w_global?")}
ZERO_POINTS = {"a_zero?": "a_zero", "w_zero?": "w_zero"}
BIAS_AND_SCALE = {"bias?": "bias", "out_scale?": "out_scale"}
OPTIONS = (
    "str? a_format, str a_layout, SymInt a_k, str? w_format, str w_layout, SymInt w_k, "
    "ScalarType? out_dtype, str precision, bool batch_invariant, int[]? tile"
)
