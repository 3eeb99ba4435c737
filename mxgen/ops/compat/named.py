"""Matmuls for one format each, with the signatures that torchao and FBGEMM gave them."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from mxgen.errors import ArgumentError
from mxgen.formats import PRESETS, SCALE_LAYOUTS, Format
from mxgen.ops.gemm.call import MatmulOperator
from mxgen.ops.gemm.checks import (
    Matmul,
    Operand,
    check_axes,
    check_dtype,
    check_groups,
    check_holds,
    checked_matmul,
    one_or_per_group,
    shaped,
    swizzled_scales,
)


def mx_fp8_bf16(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *, scale_layout: str = "swizzled") -> Tensor:
    """MXFP8 `a` (M, K) times `b` (K, N), as bf16. Plain scales have the shapes (M, K / 32) and (N, K / 32)."""
    return _MX_FP8.call((scale_layout,), a, b, a_scale, b_scale, None)


def f4f4bf16(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """FP4 `XQ` (M, K / 2) times the transpose of `WQ` (N, K / 2), with swizzled scales, as bf16.

    The operands are MXFP4 without `global_scale`. With it they are NVFP4, and it multiplies the product.
    """
    return _F4.call((), XQ, WQ, x_scale, w_scale, global_scale, output)


def f4f4bf16_grouped_mm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """`f4f4bf16` for groups, in the layouts of `scaled_grouped_mm`: `WQ` is (G, K / 2, N) or (K / 2, N).

    `global_scale` holds one multiplier for each group.
    """
    return _F4_GROUPED.call((), XQ, WQ, x_scale, w_scale, offsets, global_scale, output)


def _operand(
    names: tuple[str, str], data: Tensor, scale: Tensor, format: Format, *, swizzled: bool = True, cut: bool = False
) -> Operand:
    assert format.scale is not None
    check_holds(names[0], data, format.element)
    check_holds(f"{names[1]} ({format.name})", scale, format.scale)
    k = data.shape[-1] * (8 // format.element.bits)
    if swizzled:
        scale = swizzled_scales(names[1], scale, format, data, k, cut=cut)
    else:
        scale = shaped(names[1], scale, format.scale_shape(data.shape[0], k))
    return Operand(names[0], format, k, data, scale, swizzled)


def _describe_mx_fp8(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, _: Tensor | None, layout: str) -> Matmul:
    check_axes("a", a, 2)
    check_axes("b", b, 2)
    if layout not in SCALE_LAYOUTS:
        raise ArgumentError(f"scale_layout: got {layout!r}, expected 'swizzled' or 'plain'")
    left = _operand(("a", "a_scale"), a, a_scale, PRESETS["mxfp8"], swizzled=layout == "swizzled")
    right = _operand(("b", "b_scale"), b.mT, b_scale, PRESETS["mxfp8"], swizzled=layout == "swizzled")
    return checked_matmul(left, right, torch.bfloat16)


def _describe_fp4(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, offs: Tensor | None, global_scale: Tensor | None
) -> Matmul:
    format, grouped = PRESETS["mxfp4" if global_scale is None else "nvfp4"], offs is not None
    left = _operand(("XQ", "x_scale"), x, x_scale, format, cut=grouped and x.dim() == 2)
    right = _operand(("WQ", "w_scale"), w, w_scale, format, cut=grouped and w.dim() == 2)
    if global_scale is not None:
        check_dtype("global_scale", global_scale.dtype, (torch.float32,))
        groups = None if offs is None else offs.shape[0]
        right = replace(right, global_scale=one_or_per_group("global_scale", global_scale, groups))
    return checked_matmul(left, right, torch.bfloat16, offs=offs)


def _describe_f4(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, global_scale: Tensor | None, _: Tensor | None
) -> Matmul:
    check_axes("XQ", x, 2)
    check_axes("WQ", w, 2)
    return _describe_fp4(x, w, x_scale, w_scale, None, global_scale)


def _describe_f4_grouped(
    x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor, offs: Tensor, global_scale: Tensor | None, _: Tensor | None
) -> Matmul:
    check_groups("offsets", offs, ("XQ", x), ("WQ", w))
    return _describe_fp4(x, w.mT, x_scale, w_scale, offs, global_scale)


_FP4 = {"XQ": "a", "WQ": "w", "x_scale": "a_scale", "w_scale": "w_scale"}
_GLOBAL = {"global_scale?": "w_global"}
_MX_FP8 = MatmulOperator(
    "mx_fp8_bf16",
    {"a": "a", "b": "w", "a_scale": "a_scale", "b_scale": "w_scale"},
    "str scale_layout",
    _describe_mx_fp8,
)
_F4 = MatmulOperator("f4f4bf16", _FP4 | _GLOBAL, "", _describe_f4, out="output")
_F4_GROUPED = MatmulOperator(
    "f4f4bf16_grouped_mm", _FP4 | {"offsets": "offs"} | _GLOBAL, "", _describe_f4_grouped, out="output"
)
