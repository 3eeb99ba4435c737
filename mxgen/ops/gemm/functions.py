"""`gemm` and `grouped_gemm`: matmuls on QTensors and 16-bit tensors."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import Format, get_format
from mxgen.operand import PLANES, Operand
from mxgen.ops.gemm.call import Arguments, MatmulOperator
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
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import FORMATS, NUMBERS
from mxgen.ops.swizzle import unswizzle_scales

TileLike = tuple[int, int, int] | list[int] | None

# Operators name the layout of scales that were swizzled group by group after the axis that the groups cut.
_CUT_LAYOUTS = ("grouped_rows", "grouped_k")


def gemm(
    a: QTensor | Tensor,
    w: QTensor | Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    precision: str = "exact",
    batch_invariant: bool = False,
    tile: TileLike = None,
) -> Tensor:
    """Computes `(a @ w.T + bias) / out_scale` for `a` of shape (..., K) and `w` of shape (N, K).

    Each operand is a QTensor, or a bf16 or fp16 tensor. `w` may also have the leading axes of `a`. The result has
    `out_dtype`, else the dtype of `out`, else that of an unscaled operand, else bf16. With `batch_invariant`, a
    row's bits do not depend on the other rows. `tile` is an explicit M, N and K for the kernel.
    """
    a_data, a_scale, a_global, a_format, a_layout, a_k = _unpacked(a)
    w_data, w_scale, w_global, w_format, w_layout, w_k = _unpacked(w)
    sizes = tuple(tile) if type(tile) is list else tile
    options = a_format, a_layout, a_k, w_format, w_layout, w_k, out_dtype, precision, batch_invariant, sizes
    return _GEMM.call((a_data, a_scale, a_global, w_data, w_scale, w_global, bias, out_scale, out), options)


def grouped_gemm(
    a: QTensor | Tensor,
    w: QTensor | Tensor,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    precision: str = "exact",
    batch_invariant: bool = False,
    tile: TileLike = None,
) -> Tensor:
    """Multiplies each group of the rows of `a` (M, K) by its own matrix of `w` (G, N, K), in one launch.

    `offs` is int32 (G,) and holds the row at which each group ends. Rows after the last group are not written.
    `bias` is (N,) or (G, N). If `w` is (N, K), the offsets cut N when `a` is (G, M, K), and K when it is (M, K).
    The other options are those of `gemm`.
    """
    a_data, a_scale, a_global, a_format, a_layout, a_k = _unpacked(_cuttable(a))
    w_data, w_scale, w_global, w_format, w_layout, w_k = _unpacked(_cuttable(w))
    sizes = tuple(tile) if type(tile) is list else tile
    options = a_format, a_layout, a_k, w_format, w_layout, w_k, out_dtype, precision, batch_invariant, sizes
    return _GROUPED.call((a_data, a_scale, a_global, w_data, w_scale, w_global, offs, bias, out_scale, out), options)


def _unpacked(x: Any) -> tuple[Tensor, Tensor | None, Tensor | None, str | None, str, int]:
    """An operand as operators take it: its planes, its format, the layout of its scales, and K."""
    if isinstance(x, QTensor):
        layout = x.scale_layout if x.offs_axis is None else _CUT_LAYOUTS[x.offs_axis]
        return x.data, x.scale, x.global_scale, x.format, layout, x.k
    return x, None, None, None, "plain", 0


def _cuttable(x: QTensor | Tensor) -> QTensor | Tensor:
    """Groups cut across the tiles of scales that were swizzled as one matrix, so those are made plain first."""
    if not (isinstance(x, QTensor) and x.scale_layout == "swizzled" and x.ndim == 2):
        return x
    scale = unswizzle_scales(x.scale.view(-1), *FORMATS[x.format].scale_shape(x.data.shape[0], x.k))
    return QTensor._wrap(x.data, scale, x.format, x.global_scale, "plain", x.k)


def _operand(name: str, given: Arguments, cut_layout: str | None = None) -> Operand[Tensor]:
    """Checks the parts of a QTensor, which an operator may also be given loose. A vector becomes one row."""
    data, scale, global_scale = (given[name + suffix] for suffix in PLANES.values())
    format_name, scale_layout, k = given[f"{name}_format"], given[f"{name}_layout"], given[f"{name}_k"]
    if data.dim() == 0:
        raise ArgumentError(f"{name}: got a scalar, expected at least one axis")
    vector, data = data.dim() == 1, torch.atleast_2d(data)
    if format_name is None:
        if data.dtype not in (torch.bfloat16, torch.float16):
            raise ArgumentTypeError(f"{name}: got {data.dtype}, expected a QTensor, or a bf16 or fp16 tensor")
        if scale is not None or global_scale is not None:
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
    else:
        raise ArgumentError(f"{name}: got {scale_layout} scales, expected plain or {cut_layout or 'swizzled'} ones")
    if global_scale is not None:
        check_dtype(f"{name}.global_scale", global_scale.dtype, (torch.float32,))
        if global_scale.numel() != 1 and not has_shape(global_scale, tuple(leading)):
            global_scale = shaped(f"{name}.global_scale", global_scale, (*leading, rows, 1))
        global_scale = global_scale_plane(global_scale, data)
    return operand_of(format, k, data, scale, global_scale, "plain" if scale_layout == "plain" else "swizzled")


def _describe(a: Operand[Tensor], w: Operand[Tensor], given: Arguments) -> Matmul:
    dtype, out = given["out_dtype"], given["out"]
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


def _describe_gemm(given: Arguments) -> Matmul:
    if given["w"].dim() < 2:
        raise ArgumentError(f"w: got {given['w'].dim()} axes, expected a matrix of shape (N, K)")
    call = _describe(_operand("a", given), _operand("w", given), given)
    return replace(call, shape=(call.w.rows,)) if given["a"].dim() == 1 else call


def _describe_grouped(given: Arguments) -> Matmul:
    check_groups("offs", given["offs"], a=given["a"], w=given["w"])
    cuts_a, cuts_w = given["a"].dim() == 2, given["w"].dim() == 2
    layout = "grouped_k" if cuts_a and cuts_w else "grouped_rows"
    a, w = _operand("a", given, layout if cuts_a else None), _operand("w", given, layout if cuts_w else None)
    return _describe(a, w, given)


_OPERANDS = {name: name.rstrip("?") for name in ("a", "a_scale?", "a_global?", "w", "w_scale?", "w_global?")}
_EPILOGUE = {"bias?": "bias", "out_scale?": "out_scale"}
_OPTIONS = (
    "str? a_format, str a_layout, SymInt a_k, str? w_format, str w_layout, SymInt w_k, "
    "ScalarType? out_dtype, str precision, bool batch_invariant, int[]? tile"
)
_GEMM = MatmulOperator("gemm", _OPERANDS | _EPILOGUE, _OPTIONS, _describe_gemm)
_GROUPED = MatmulOperator("grouped_gemm", _OPERANDS | {"offs": "offs"} | _EPILOGUE, _OPTIONS, _describe_grouped)
