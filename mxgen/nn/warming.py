"""`mxgen.nn.warm`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from mxgen.nn.experts import BatchedExperts, Experts, projections
from mxgen.nn.gates import can_bypass
from mxgen.nn.linear import Linear
from mxgen.nn.mlp import FusedMLP
from mxgen.nn.options import check_model
from mxgen.nn.repacked_scales import RepackedScales
from mxgen.ops.dispatch import device_for
from mxgen.ops.operators import PLAIN_TYPES
from mxgen.ops.resizing import ready, recording
from mxgen.progress import tracked
from mxgen.runtime.gpu import Gpu

ROWS = 2  # the fewest that tell which tensors have a row for each
_TOP_NAMES = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


def warm(model: torch.nn.Module) -> None:
    """Compiles on all cores, or loads, the kernels that the model's packed layers launch for any number of rows.

    It also plans their calls. Layers that are not on a GPU, or are sharded, are left as they are. No hook is called.
    """
    check_model(model)
    with torch.no_grad(), recording() as calls:
        for layer in tracked(list(dict.fromkeys(_layers_to_try(model))), "Trying layers"):
            x = _example_input(layer)
            for routing in _example_routings(layer, x):
                type(layer).forward(layer, x, *routing)  # without its hooks
    ready(calls)


def _layers_to_try(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """A fused MLP is tried whole, unless something has wrapped, replaced or hooked its layers."""
    if isinstance(module, Linear | Experts):
        if _is_on_gpu(module) and all(map(can_bypass, module.children())):
            yield module
    elif (
        isinstance(module, FusedMLP)
        and FusedMLP.holds_layers(module)
        and _is_on_gpu(module)
        and module.would_fuse(_example_input(module))
    ):
        yield module
    else:
        for child in module.children():
            yield from _layers_to_try(child)


def _is_on_gpu(layer: torch.nn.Module) -> bool:
    """And whole. A sharded parameter is gathered only by its owner's hooks."""
    return all(
        type(each) in (*PLAIN_TYPES, RepackedScales)
        and each.device.type in ("cpu", "cuda")
        and isinstance(device_for(each.device), Gpu)
        for each in layer.parameters()
    )


def _example_input(layer: Any) -> torch.Tensor:
    first: Any = layer.gate_proj if isinstance(layer, FusedMLP) else layer
    name = projections(first)[0] if isinstance(first, Experts) else "weight"
    data, (_, k) = first.get_parameter(f"{name}_data"), first._packed[name]
    rows = ROWS * len(data) if isinstance(layer, BatchedExperts) else ROWS
    return torch.zeros(rows, k, dtype=first.compute_dtype, device=data.device)


def _example_routings(layer: torch.nn.Module, x: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """The arguments after `x`. Some routers give their weights in fp32, and some configs a count for each layer."""
    if not isinstance(layer, Experts) or isinstance(layer, BatchedExperts):
        return [()]
    config = getattr(layer, "config", None)
    given = next(filter(None, (getattr(config, each, None) for each in _TOP_NAMES)), 1)
    return [
        (x.new_zeros(len(x), top, dtype=torch.int64), x.new_zeros(len(x), top, dtype=dtype))
        for top in dict.fromkeys(given if isinstance(given, list | tuple) else [given])
        for dtype in dict.fromkeys((x.dtype, torch.float32))
    ]
