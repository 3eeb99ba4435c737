"""`gemm` and `grouped_gemm`: matmuls on QTensors and 16-bit tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mxgen.formats import FormatLike
from mxgen.ops.gemm.arguments import BIAS_AND_SCALE, OPERANDS, OPTIONS, describe_gemm, describe_grouped
from mxgen.ops.gemm.call import MatmulOperator
from mxgen.ops.gemm.fused import bound_with_zero_points, call_fused
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import FORMATS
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
    epilogue: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    interleaved: bool = False,
    out_format: FormatLike | None = None,
    out_scale_layout: str = "plain",
    out_global_scale: Tensor | float | None = None,
) -> Any:
    """Computes `(a @ w.T + bias) / out_scale` for `a` of shape (..., K) and `w` of shape (N, K).

    Each operand is a QTensor, or a bf16 or fp16 tensor. `w` may also have the leading axes of `a`. The result has
    `out_dtype`, else the dtype of `out`, else that of an unscaled operand, else bf16. With `batch_invariant`, a
    row's bits do not depend on the other rows. `tile` is an explicit M, N and K for the kernel.

    Args:
        epilogue: A preset such as "swiglu", or an expression such as "gelu(y) + skip", that follows the bias.
        inputs: The tensors that it names: one value, (..., M, 1), (N,) or the result's shape. One may be `out`.
        interleaved: `gate` and `up` are the even and odd columns of the product, and not its halves.
        out_format: Casts the fp32 values as `quantize` would, and returns a QTensor.
        out_scale_layout: For those scales: "plain" or "swizzled".
        out_global_scale: For e4m3 scales: one value. None derives it, which takes further passes.
    """
    # The usual operands are unpacked here, since each call of a function shows in a warm matmul's host time.
    a_data, a_scale, a_global, a_zero, a_format, a_layout, a_k = (
        (a.data, a.scale, a.global_scale, a.zero_point, a.format, a.scale_layout, a.k)
        if type(a) is QTensor and a.offs_axis is None
        else (a, None, None, None, None, "plain", 0)
        if type(a) is Tensor
        else unpacked(a)
    )
    w_data, w_scale, w_global, w_zero, w_format, w_layout, w_k = (
        (w.data, w.scale, w.global_scale, w.zero_point, w.format, w.scale_layout, w.k)
        if type(w) is QTensor and w.offs_axis is None
        else unpacked(w)
    )
    sizes = tuple(tile) if type(tile) is list else tile
    options = a_format, a_layout, a_k, w_format, w_layout, w_k, out_dtype, precision, batch_invariant, sizes
    plain = epilogue is None and inputs is None and out_format is None and out_global_scale is None
    if plain and interleaved is False and out_scale_layout == "plain" and a_zero is None and w_zero is None:
        return _GEMM.call((a_data, a_scale, a_global, w_data, w_scale, w_global, bias, out_scale, out), options)
    tensors = a_data, a_scale, a_global, w_data, w_scale, w_global, None, bias, out_scale
    zeros = () if a_zero is None and w_zero is None else (a_zero, w_zero)
    return call_fused(
        tensors,
        zeros,
        options,
        False,
        out,
        epilogue,
        inputs,
        interleaved,
        out_format,
        out_scale_layout,
        out_global_scale,
    )


def bound_gemm(w: QTensor, bias: Tensor | None, dtype: torch.dtype, precision: str) -> Callable[[Tensor], Tensor]:
    """`gemm` of a 16-bit tensor by `w`, as `Operator.bound` gives it."""
    data, scale, global_scale, zero_point, format, layout, k = unpacked(w)
    options = None, "plain", 0, format, layout, k, dtype, precision, False, None
    if zero_point is not None:
        return bound_with_zero_points((None, None, data, scale, global_scale, None, bias, None), zero_point, options)
    return _GEMM.bound((None, None, data, scale, global_scale, bias, None, None), options)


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
    epilogue: str | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    interleaved: bool = False,
    out_format: FormatLike | None = None,
    out_scale_layout: str = "plain",
    out_global_scale: Tensor | float | None = None,
) -> Any:
    """Multiplies each group of the rows of `a` (M, K) by its own matrix of `w` (G, N, K), in one launch.

    `offs` is int32 (G,) and holds the row at which each group ends. Rows after the last group are not written.
    `bias` is (N,) or (G, N). If `w` is (N, K), the offsets cut N when `a` is (G, M, K), and K when it is (M, K).
    The other options are those of `gemm`.
    """
    a_data, a_scale, a_global, a_zero, a_format, a_layout, a_k = unpacked(a, True)
    w_data, w_scale, w_global, w_zero, w_format, w_layout, w_k = unpacked(w, True)
    sizes = tuple(tile) if type(tile) is list else tile
    options = a_format, a_layout, a_k, w_format, w_layout, w_k, out_dtype, precision, batch_invariant, sizes
    plain = epilogue is None and inputs is None and out_format is None and out_global_scale is None
    if plain and interleaved is False and out_scale_layout == "plain" and a_zero is None and w_zero is None:
        return _GROUPED.call(
            (a_data, a_scale, a_global, w_data, w_scale, w_global, offs, bias, out_scale, out), options
        )
    tensors = a_data, a_scale, a_global, w_data, w_scale, w_global, offs, bias, out_scale
    zeros = () if a_zero is None and w_zero is None else (a_zero, w_zero)
    return call_fused(
        tensors,
        zeros,
        options,
        True,
        out,
        epilogue,
        inputs,
        interleaved,
        out_format,
        out_scale_layout,
        out_global_scale,
    )


def unpacked(
    x: Any, cut: bool = False
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, str | None, str, int]:
    """An operand as operators take it: its planes, its format, the layout of its scales, and K.

    `cut` says that offsets may cut it.
    """
    if isinstance(x, QTensor):
        if cut and x.scale_layout in ("swizzled", "repacked") and x.ndim == 2:
            x = _cuttable(x)
        layout = x.scale_layout if x.offs_axis is None else _CUT_LAYOUTS[x.offs_axis]
        return x.data, x.scale, x.global_scale, x.zero_point, x.format, layout, x.k
    return x, None, None, None, None, "plain", 0


def _cuttable(x: QTensor) -> QTensor:
    """Groups cut across the tiles of scales that were swizzled as one matrix, so those are made plain first."""
    scale = unswizzle_scales(x.scale.view(-1), *FORMATS[x.format].scale_shape(x.data.shape[0], x.k))
    return QTensor._wrap(x.data, scale, x.format, x.global_scale, "plain", x.k)


_GEMM = MatmulOperator("gemm", OPERANDS | BIAS_AND_SCALE, OPTIONS, describe_gemm, any_rows=True)
_GROUPED = MatmulOperator(
    "grouped_gemm", OPERANDS | {"offs": "offs"} | BIAS_AND_SCALE, OPTIONS, describe_grouped, any_rows=True
)
