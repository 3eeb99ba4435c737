"""A layer on CPU tensors: the reference's casts and matmuls, on rows that are sorted by expert."""

from __future__ import annotations

import torch
from torch import Tensor

from mxgen.ops.gemm.checks import Matmul
from mxgen.ops.gemm.cpu import run_reference
from mxgen.ops.gemm.lowering import arranged
from mxgen.ops.moe.checks import Moe
from mxgen.ops.moe.matmuls import cast_rows, first_matmul, second_matmul


def run_on_cpu(call: Moe) -> Tensor:
    x, top = call.x.detach(), call.expert_ids.shape[1]
    ids, weights = call.expert_ids.flatten(), call.expert_weights.detach().flatten()
    present = ((ids >= 0) & (ids < call.experts)).nonzero()[:, 0]
    pairs = present[ids[present].argsort(stable=True)]
    offs = ids[pairs].bincount(minlength=call.experts).cumsum(0).int()
    hidden = _result(first_matmul(call, cast_rows(call, x[pairs // top]), offs))
    outputs = _result(second_matmul(call, cast_rows(call, hidden), offs))

    total = x.new_zeros(x.shape, dtype=torch.float32)
    for choice in range(top):
        rows = (pairs % top == choice).nonzero()[:, 0]
        tokens = pairs[rows] // top
        # The product is exact in float64, as in a fused multiply-add.
        total[tokens] = (total[tokens] + weights[pairs[rows], None].double() * outputs[rows]).float()
    return total.to(x.dtype)


def _result(matmul: Matmul) -> Tensor:
    out = matmul.a.data.new_empty(matmul.shape, dtype=matmul.dtype)
    if out.numel():
        run_reference(arranged(matmul, for_kernels=False), out[None])
    return out
