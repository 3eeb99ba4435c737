"""What vLLM's layers run at each step. It reads their parameters at each call, since offloading moves them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from mxgen.formats import E4M3, FP32
from mxgen.nn.packed import layer_weight
from mxgen.nn.products import packed_product
from mxgen.ops.cast import quantize
from mxgen.ops.gemm import gemm
from mxgen.ops.moe import moe
from mxgen.ops.qtensor import DTYPES, FORMATS, QTensor


@dataclass(frozen=True)
class Held:
    """A packed weight, as the names of a layer's parameters."""

    format: str
    k: int
    dtypes: tuple[torch.dtype, torch.dtype]
    codes: str
    scale: str
    global_scale: str | None

    def of(self, layer: Any) -> QTensor:
        codes, scale = getattr(layer, self.codes).view(self.dtypes[0]), getattr(layer, self.scale).view(self.dtypes[1])
        outer = None if self.global_scale is None else getattr(layer, self.global_scale)
        return layer_weight(codes, scale, self.format, outer, self.k)


def hold(weight: QTensor, codes: str) -> tuple[Held, dict[str, torch.Tensor]]:
    """The parameters for `weight`, by name. Its codes are plain bytes, which no code of vLLM's takes for values."""
    format, stem = FORMATS[weight.format], codes.removesuffix("_packed")
    assert format.scale is not None
    outer = None if weight.global_scale is None else f"{stem}_global_scale"
    dtypes = DTYPES[format.element.name], DTYPES[format.scale.name]
    held = Held(weight.format, weight.k, dtypes, codes, f"{stem}_scale", outer)
    scale = weight.scale if format.scale == FP32 else weight.scale.view(torch.uint8)
    tensors = {codes: weight.data.view(torch.uint8), held.scale: scale}
    if outer is not None and weight.global_scale is not None:
        tensors[outer] = weight.global_scale
    return held, tensors


@dataclass(frozen=True)
class LinearForward:
    weight: Held
    activation: str | None = None
    precision: str = "exact"
    calibrated: bool = False  # the layer has an `input_global_scale`
    padding: tuple[int, int] = (0, 0)  # the weight's columns before and after those of this rank

    def run(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if x.dtype == torch.float8_e4m3fn:  # rows of the KV cache, which vLLM widens only for a dense `kv_b_proj`
            x = x.to(layer.params_dtype)
        if self.padding != (0, 0):
            x = torch.nn.functional.pad(x, self.padding)
        weight = self.weight.of(layer)
        if self.activation is not None and FORMATS[self.activation].scale == E4M3 and not self.calibrated:
            y = gemm(_cast_by_token(x, self.activation), weight, bias=bias, out_dtype=x.dtype, precision=self.precision)
            return y.view(*x.shape[:-1], y.shape[-1])
        input_scale = layer.input_global_scale if self.calibrated else None
        return packed_product(x, weight, bias, self.activation, self.precision, input_scale)


def _cast_by_token(x: torch.Tensor, format: str) -> QTensor:
    """With a global scale for each row. Rows that pad a batch may hold anything, and would decide a shared one."""
    q = quantize(x.reshape(-1, 1, x.shape[-1]), format, global_scale="per_matrix")
    assert q.global_scale is not None
    return QTensor._wrap(q.data[:, 0], q.scale[:, 0], format, q.global_scale.view(-1, 1), "plain", q.k)


@dataclass(frozen=True)
class ExpertsForward:
    w_in: Held
    w_out: Held
    epilogue: str = "swiglu"
    interleaved: bool = False
    activation: str | None = None
    precision: str = "exact"
    has_bias: bool = False  # the layer has `w13_bias` and `w2_bias`
    is_split: bool = False  # the layer has `local_ids`: each expert's place on this rank or -1, and one more -1
    weights_inputs: bool = False  # the router's one weight for a token multiplies the input, as in Llama 4

    def run(self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        if self.is_split:
            ids = layer.local_ids[ids.clamp(-1, layer.local_ids.shape[0] - 1)]
        if self.weights_inputs:
            x, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        return moe(
            x,
            self.w_in.of(layer),
            self.w_out.of(layer),
            ids,
            weights,
            bias_in=layer.w13_bias if self.has_bias else None,
            bias_out=layer.w2_bias if self.has_bias else None,
            epilogue=self.epilogue,
            interleaved=self.interleaved,
            activation=self.activation,
            precision=self.precision,
        )
