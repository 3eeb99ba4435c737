"""Humming's matmul and its mixture-of-experts layer, on weights that it has repacked itself."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Callable
from typing import Any

import torch

import mxgen
from mxgen.bench import moe_layers
from mxgen.bench.checks import rows_differ
from mxgen.bench.matmuls import CHECKED_ROWS
from mxgen.bench.operands import Entry, Matrix, normal, operand, spread
from mxgen.bench.suites import ExpertsShape, MatmulContender, MoeContender, MoeShape, Shape
from mxgen.bench.timer import copies_needed
from mxgen.formats import E8M0, INT4, get_format
from mxgen.ops.qtensor import QTensor

_INPUTS = {"bf16": None, "fp8_row": {"dtype": "float8e4m3"}}
_GATES = {  # as Humming's cast kernel takes them
    "swiglu": "__fdividef(a, 1.f + __expf(-a)) * b",
    "swiglu_oai": (
        "__fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f))) * (fmaxf(fminf(b, 7.f), -7.f) + 1.f)"
    ),
}

_building = threading.Lock()  # threads compile side by side, but each layer is made once


class HummingMatmul:
    """A matrix or a stack of them. Humming takes an MX `w` as it is, and casts bf16 values to `format` itself."""

    def __init__(self, w: Matrix, format: str, activation: str, bias: torch.Tensor | None = None) -> None:
        from humming.layer import HummingLayer

        *experts, n, k = w.shape
        inputs = _INPUTS[activation]
        with w.device:
            layer = HummingLayer(
                shape_n=n,
                shape_k=k,
                weight_config=_weight_config(format),
                input_config=inputs and dict(inputs),
                num_experts=experts[0] if experts else None,
                has_bias=bias is not None,
                pad_n_to_multiple=256,  # what vLLM asks for
                pad_k_to_multiple=128,
                torch_dtype=torch.bfloat16,
            )
        if isinstance(w, QTensor):
            layer.weight.data = w.data.view(torch.uint8).contiguous().view(torch.int32).view(layer.weight.shape).clone()
            scale = w.scale.view(torch.uint8).contiguous().view(layer.weight_scale.shape)
            layer.weight_scale.data = scale.clone().view(torch.float8_e8m0fnu)
        else:
            layer.load_from_unquantized(w)
        if bias is not None:
            layer.bias.data = bias.clone()
        layer.transform()
        self.config, self.locks, self.place = layer.humming_config, layer.locks, w.device
        self.kind = "indexed" if experts else "dense"
        parts = {name: getattr(layer, name, None) for name in ("weight", "weight_scale", "weight_scale_2", "bias")}
        self.tensors = {name: tensor.detach() for name, tensor in parts.items() if tensor is not None}

    def tuning(self, rows: int) -> dict[str, Any]:
        """Humming's own choice of kernel. Left to itself, it would first compile its choices for every other M too."""
        from humming.tune import get_heuristics_config

        return get_heuristics_config(self.config, shape_m=rows, gemm_type=self.kind, device=self.place)

    def matmul(self, rows: int, **options: int) -> Callable[..., torch.Tensor]:
        """It takes `tensors` and `inputs`, and casts those if they are not yet in the activations' format."""
        from humming.forward import humming_forward

        compute = None if self.kind == "dense" else json.dumps({"gemm_type": self.kind})
        configs = {"compute_config": compute, "tuning_config": json.dumps(self.tuning(rows))}
        return functools.partial(humming_forward, self.config, locks=self.locks, **configs, **options)

    def cast(self, x: torch.Tensor, **gate: str) -> dict[str, torch.Tensor | None]:
        from humming.forward import may_process_input

        y, _, scale = may_process_input(self.config, inputs=x, **gate)
        return {"inputs": y, "input_scale": scale}


def enter(matmul: MatmulContender, shape: Shape, place: torch.device) -> Entry:
    with _building:
        layer = _dense_layer(matmul, shape.n, shape.k, place)
    forward, x = layer.matmul(shape.m), normal((shape.m, shape.k), place, 0)
    tensors = layer.tensors | {"inputs": x}
    copies = copies_needed(sum(tensor.nbytes for tensor in tensors.values()), place)
    calls = [functools.partial(forward, **{k: t.clone() for k, t in tensors.items()}) for _ in range(copies)]
    return Entry(calls, (lambda: _check(matmul, x, calls[0]())) if matmul.casts_a else None)


def enter_moe(moe: MoeContender, shape: MoeShape, place: torch.device) -> Entry:
    """The steps of a layer are in vLLM's order."""
    experts, rows = shape.experts, shape.m * shape.experts.top
    with _building:
        from mxgen.bench.humming_routing import combine, route

        up, down = _expert_layers(moe, experts, place)
    first, second = up.matmul(rows, top_k=experts.top, valid_shape_m=rows), down.matmul(rows, valid_shape_m=rows)
    tiles = [layer.tuning(rows)["block_shape"][0] for layer in (up, down)]
    layout, formula = "binary_interleaved" if experts.interleaved else "binary_split", _GATES[experts.epilogue]

    def layer(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        routes = {tile: route(ids, experts.count, tile) for tile in set(tiles)}
        y = first(**up.cast(x), **up.tensors, **routes[tiles[0]])
        hidden = down.cast(y, activation_type=layout, activation_impl=formula)
        return combine(second(**hidden, **down.tensors, **routes[tiles[1]]), weights)

    return moe_layers.entry_for(layer, moe, shape, place)


@functools.lru_cache(maxsize=4)
def _dense_layer(matmul: MatmulContender, n: int, k: int, place: torch.device) -> HummingMatmul:
    return HummingMatmul(operand(matmul.w if matmul.casts_a else "bf16", (n, k), place, 1), matmul.w, matmul.a)


@functools.cache
def _expert_layers(
    moe: MoeContender, experts: ExpertsShape, place: torch.device
) -> tuple[HummingMatmul, HummingMatmul]:
    w_in, w_out, bias_in, bias_out = moe_layers.weights_of(experts, moe.w, place)
    return HummingMatmul(w_in, moe.w, moe.a, bias_in), HummingMatmul(w_out, moe.w, moe.a, bias_out)


def _weight_config(name: str) -> dict[str, Any]:
    format = get_format(name)
    assert format.scale is not None
    if format.element == INT4:  # its scales have the activations' type
        return {"dtype": "int4", "group_size": format.group_k}
    return {
        "dtype": f"float{format.element.bits}{format.element.name}",
        "scale_dtype": f"float8{format.scale.name}",
        "group_size": format.group_k,
        "scale_2_type": None if format.scale == E8M0 else "tensor",
    }


def _check(matmul: MatmulContender, x: torch.Tensor, out: torch.Tensor) -> str | None:
    """That Humming was given the weights that mxgen multiplies."""
    w, rows = operand(matmul.w, (out.shape[1], x.shape[1]), x.device, 1), spread(len(x), CHECKED_ROWS)
    assert isinstance(w, QTensor)
    expected = x[rows].float() @ mxgen.dequantize(w, dtype=torch.float32).T
    return rows_differ("the sample", out[rows], expected, matmul.a)
