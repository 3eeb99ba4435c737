"""`mxgen.nn.warm`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from mxgen.nn.experts import BatchedExperts, Experts, projections
from mxgen.nn.linear import Linear
from mxgen.nn.mlp import FusedMLP
from mxgen.nn.options import check_model
from mxgen.ops.dispatch import device_for
from mxgen.ops.resizing import ready, recording
from mxgen.progress import tracked
from mxgen.runtime.gpu import Gpu

ROWS = 2  # the fewest that tell which tensors have a row for each
_TOP_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def warm(model: torch.nn.Module) -> None:
    """Compiles on all cores, or loads, the kernels that the model's packed layers launch for any number of rows.

    It also plans their calls. Layers that are not on a GPU are left as they are.
    """
    check_model(model)
    layers = list(dict.fromkeys(_on_gpus(model)))
    with torch.no_grad(), recording() as calls:
        for layer in tracked(layers, "Trying layers"):
            type(layer).forward(layer, *_example_inputs(layer))  # without its hooks
    ready(calls)


def _on_gpus(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A fused MLP is tried whole, unless something has wrapped or replaced its layers."""
    if not (isinstance(module, Linear | Experts) or (isinstance(module, FusedMLP) and FusedMLP.holds_layers(module))):
        for child in module.children():
            yield from _on_gpus(child)
    elif all(_is_on_gpu(parameter) for parameter in module.parameters()):
        yield module


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda") and isinstance(device_for(tensor.device), Gpu)


def _example_inputs(layer: Any) -> tuple[torch.Tensor, ...]:
    first: Any = layer.gate_proj if isinstance(layer, FusedMLP) else layer
    name = projections(first)[0] if isinstance(first, Experts) else "weight"
    data, (_, k) = first.get_parameter(f"{name}_data"), first._packed[name]
    rows = ROWS * len(data) if isinstance(layer, BatchedExperts) else ROWS
    x = torch.zeros(rows, k, dtype=first.compute_dtype, device=data.device)
    if not isinstance(layer, Experts) or isinstance(layer, BatchedExperts):
        return (x,)
    config = getattr(layer, "config", None)
    top = next(filter(None, (getattr(config, each, None) for each in _TOP_NAMES)), 1)
    return x, x.new_zeros(rows, top, dtype=torch.int64), x.new_zeros(rows, top)
