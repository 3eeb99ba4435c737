"""Matmuls for one format each, with the signatures that torchao and FBGEMM gave them, and `gemm`'s precision."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxgen.errors import ArgumentError
from mxgen.formats import PRESETS, SCALE_LAYOUTS, Format
from mxgen.operand import Operand
from mxgen.ops.gemm.call import Arguments, MatmulOperator
from mxgen.ops.gemm.checks import (
    Matmul,
    check_axes,
    check_dtype,
    check_groups,
    check_holds,
    checked_matmul,
    one_or_per_group,
    shaped,
    swizzled_scales,
)
from mxgen.ops.planes import operand_of
from mxgen.ops.prepared import Options, Tensors

_PRECISION = 'str precision="exact"'  # the default serves graphs that were exported without it


def mx_fp8_bf16(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, *, scale_layout: str = "swizzled", precision: str = "exact"
) -> Tensor:
    """MXFP8 `a` (M, K) times `b` (K, N), as bf16. Plain scales have the shapes (M, K / 32) and (N, K / 32)."""
    return _MX_FP8.call((a, b, a_scale, b_scale, None), (scale_layout, precision))


def f4f4bf16(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """FP4 `XQ` (M, K / 2) times the transpose of `WQ` (N, K / 2), with swizzled scales, as bf16.

    The operands are MXFP4 without `global_scale`. With it they are NVFP4, and it multiplies the product.
    """
    return _F4.call((XQ, WQ, x_scale, w_scale, global_scale, output), (precision,))


def f4f4bf16_grouped_mm(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    offsets: Tensor,
    output: Tensor | None = None,
    global_scale: Tensor | None = None,
    *,
    precision: str = "exact",
) -> Tensor:
    """`f4f4bf16` for groups, in the layouts of `scaled_grouped_mm`: `WQ` is (G, K / 2, N) or (K / 2, N).

    `global_scale` holds one multiplier for each group.
    """
    return _F4_GROUPED.call((XQ, WQ, x_scale, w_scale, offsets, global_scale, output), (precision,))


def _operand(
    given: Arguments,
    name: str,
    scale_name: str,
    format: Format,
    scale_layout: str = "swizzled",
    *,
    transposed: bool = False,
) -> Operand[Tensor]:
    data, scale = given[name].mT if transposed else given[name], given[scale_name]
    assert format.scale is not None
    check_holds(name, data, format.element)
    check_holds(f"{scale_name} ({format.name})", scale, format.scale)
    k = data.shape[-1] * (8 // format.element.bits)
    if scale_layout == "swizzled":
        scale = swizzled_scales(scale_name, scale, format, data, k, cut="offsets" in given and data.dim() == 2)
    else:
        scale = shaped(scale_name, scale, format.scale_shape(data.shape[0], k))
    return operand_of(format, k, data, scale, scale_layout=scale_layout)


def _describe_mx_fp8(given: Arguments) -> Matmul:
    check_axes("a", given["a"], 2)
    check_axes("b", given["b"], 2)
    if (layout := given["scale_layout"]) not in SCALE_LAYOUTS:
        raise ArgumentError(f"scale_layout: got {layout!r}, expected 'swizzled' or 'plain'")
    a = _operand(given, "a", "a_scale", PRESETS["mxfp8"], layout)
    w = _operand(given, "b", "b_scale", PRESETS["mxfp8"], layout, transposed=True)
    return checked_matmul(a, w, torch.bfloat16, precision=given["precision"], w_name="b")


def _describe_fp4(given: Arguments) -> Matmul:
    offs, global_scale = given.get("offsets"), given["global_scale"]
    if offs is None:
        check_axes("XQ", given["XQ"], 2)
        check_axes("WQ", given["WQ"], 2)
        groups = None
    else:
        groups = check_groups("offsets", offs, XQ=given["XQ"], WQ=given["WQ"])
    format = PRESETS["mxfp4" if global_scale is None else "nvfp4"]
    a = _operand(given, "XQ", "x_scale", format)
    w = _operand(given, "WQ", "w_scale", format, transposed=offs is not None)
    if global_scale is not None:
        check_dtype("global_scale", global_scale.dtype, (torch.float32,))
        w = replace(w, global_scale=one_or_per_group("global_scale", global_scale, groups))
    return checked_matmul(a, w, torch.bfloat16, offs=offs, precision=given["precision"], a_name="XQ", w_name="WQ")


class _NamedOperator(MatmulOperator):
    def _split(self, arguments: tuple[Any, ...]) -> tuple[Tensors, Options]:
        """The dispatcher leaves out trailing arguments that have their default values."""
        left_out = self._operator._schema.arguments[len(arguments) :]
        return super()._split((*arguments, *(each.default_value for each in left_out)))


_FP4 = {"XQ": "a", "WQ": "w", "x_scale": "a_scale", "w_scale": "w_scale"}
_GLOBAL = {"global_scale?": "w_global"}
_MX_FP8 = _NamedOperator(
    "mx_fp8_bf16",
    {"a": "a", "b": "w", "a_scale": "a_scale", "b_scale": "w_scale"},
    f"str scale_layout, {_PRECISION}",
    _describe_mx_fp8,
)
_F4 = _NamedOperator("f4f4bf16", _FP4 | _GLOBAL, _PRECISION, _describe_fp4, out="output")
_F4_GROUPED = _NamedOperator(
    "f4f4bf16_grouped_mm", _FP4 | {"offsets": "offs"} | _GLOBAL, _PRECISION, _describe_fp4, out="output"
)
