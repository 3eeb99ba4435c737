"""`moe`: from the router's choices to the weighted sum of the experts' outputs."""

from __future__ import annotations

from torch import Tensor

from mxgen.formats import FormatLike
from mxgen.ops.gemm.functions import unpacked
from mxgen.ops.moe.call import MOE, MOE_WITH_ZEROS
from mxgen.ops.moe.checks import activation_name
from mxgen.ops.qtensor import QTensor


def moe(
    x: Tensor,
    w_in: QTensor | Tensor,
    w_out: QTensor | Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
    epilogue: str | None = "swiglu",
    interleaved: bool = False,
    activation: FormatLike | None = None,
    precision: str = "exact",
) -> Tensor:
    """Sends each row of `x` (T, H) through the experts that it chose, and adds up their weighted outputs.

    Expert e computes `epilogue(x @ w_in[e].T + bias_in[e]) @ w_out[e].T + bias_out[e]`. The result has the shape and
    dtype of `x`, which is bf16 or fp16.

    Args:
        w_in: (E, 2I, H), or (E, I, H) for an epilogue with no gate. A QTensor, or a bf16 or fp16 tensor.
        w_out: (E, H, I), likewise.
        expert_ids: (T, top), int32 or int64. An id outside 0 to E - 1 adds nothing.
        expert_weights: (T, top), bf16, fp16 or fp32.
        bias_in: One row for each expert, with a value for each row of its matrix. So is `bias_out`.
        epilogue: A preset, or an expression with no inputs.
        interleaved: `gate` and `up` are the even and odd rows of `w_in`, and not its halves.
        activation: A format to cast both matmuls' inputs to. Each row is cast as a matrix of its own.
    """
    in_data, in_scale, in_global, in_zero, in_format, in_layout, in_k = unpacked(w_in)
    out_data, out_scale, out_global, out_zero, out_format, out_layout, out_k = unpacked(w_out)
    name = None if activation is None else activation_name(activation)
    tensors = (
        x, in_data, in_scale, in_global, out_data, out_scale, out_global, expert_ids, expert_weights, bias_in, bias_out
    )  # fmt: skip
    options = in_format, in_layout, in_k, out_format, out_layout, out_k, epilogue, interleaved, name, precision
    if in_zero is None and out_zero is None:
        return MOE.call(tensors, options)
    return MOE_WITH_ZEROS.call((*tensors, in_zero, out_zero), options)
