"""From a checked call to a Layer, copying only the weights and biases that kernels cannot read in place."""

from __future__ import annotations

import torch
from torch import Tensor

from mxgen.ops.dispatch import pointer_to
from mxgen.ops.gemm.checks import Matmul
from mxgen.ops.gemm.lowering import arranged
from mxgen.ops.moe.checks import Moe
from mxgen.ops.moe.matmuls import cast_rows, first_matmul, second_matmul
from mxgen.ops.planes import placed, steps
from mxgen.ops.storage import NUMBERS
from mxgen.plan.cast.problem import Source
from mxgen.plan.gemm.problem import Bias
from mxgen.plan.moe.layer import NO_BIAS, Layer, Routing
from mxgen.plan.placement import View
from mxgen.plan.program import Buffer, Pointer


def lowered(call: Moe) -> tuple[Layer, dict[str, Tensor]]:
    """The layer, and the tensors that it reads by the names of their buffers."""
    x, ids, weights = call.x.detach(), call.expert_ids, call.expert_weights
    offs = x.new_empty(call.experts, dtype=torch.int32)
    first, second = (
        arranged(matmul(call, cast_rows(call, x.new_empty((0, w.k))), offs), for_kernels=True)
        for matmul, w in ((first_matmul, call.w_in), (second_matmul, call.w_out))
    )
    layer = Layer(
        Source(NUMBERS[x.dtype], pointer_to("x", x), x.shape[0], x.shape[1], x.stride(0), x.stride(1)),
        Routing(
            ids.shape[1],
            View(pointer_to("expert_ids", ids), 0, *steps(ids)),
            8 * ids.element_size(),
            View(pointer_to("expert_weights", weights), 0, *steps(weights)),
            NUMBERS[weights.dtype],
        ),
        placed("w_in", first.w),
        placed("w_out", second.w),
        Pointer(Buffer("out", 2 * x.numel())),
        _bias("bias_in", first),
        _bias("bias_out", second),
        call.expression,
        call.interleaved,
        call.activation,
        call.precision,
    )
    biases = {name: bias for name, bias in (("bias_in", first.bias), ("bias_out", second.bias)) if bias is not None}
    routing = {"x": x, "expert_ids": ids, "expert_weights": weights}
    return layer, routing | first.w.buffers("w_in") | second.w.buffers("w_out") | biases


def _bias(name: str, matmul: Matmul) -> Bias:
    bias = matmul.bias
    return NO_BIAS if bias is None else Bias(pointer_to(name, bias), NUMBERS[bias.dtype], steps(bias)[0])
