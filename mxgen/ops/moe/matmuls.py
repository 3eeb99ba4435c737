"""A layer's two matmuls, as calls of `grouped_gemm`."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from mxgen.formats import E4M3
from mxgen.operand import Operand
from mxgen.ops.cast import quantize
from mxgen.ops.gemm.checks import Matmul, checked_matmul
from mxgen.ops.gemm.fusion import Fusion
from mxgen.ops.moe.checks import Moe
from mxgen.ops.planes import operand_of


def first_matmul(call: Moe, a: Operand[Tensor], offs: Tensor) -> Matmul:
    """Its result is fp32 if a cast follows."""
    dtype = torch.float32 if call.activation else call.x.dtype
    matmul = checked_matmul(a, call.w_in, dtype, offs=offs, bias=call.bias_in, precision=call.precision)
    return replace(matmul, shape=(a.rows, call.w_out.k), fusion=Fusion(call.expression, call.interleaved))


def second_matmul(call: Moe, a: Operand[Tensor], offs: Tensor) -> Matmul:
    return checked_matmul(a, call.w_out, call.x.dtype, offs=offs, bias=call.bias_out, precision=call.precision)


def cast_rows(call: Moe, rows: Tensor) -> Operand[Tensor]:
    """`rows` as a matmul takes them."""
    format, k = call.row_format, rows.shape[1]
    if format.scale is None:
        return operand_of(format, k, rows)
    q = quantize(rows[:, None], format, global_scale="per_matrix" if format.scale == E4M3 else None)
    return operand_of(format, k, q.data[:, 0], q.scale[:, 0], q.global_scale)
