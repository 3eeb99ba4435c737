"""Humming's weight-only matmul, on weights that it has quantised and repacked itself."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch

from mxgen.bench.operands import Entry, normal
from mxgen.bench.suites import MatmulContender, Shape
from mxgen.bench.timer import copies_needed
from mxgen.formats import E8M0, get_format


def enter(matmul: MatmulContender, shape: Shape, place: torch.device) -> Entry:
    from humming.forward import humming_forward
    from humming.tune import get_heuristics_config

    layer = _layer(matmul.w, shape.n, shape.k, place)
    # Humming's own choice for this M. Left to itself, it would first compile its choices for every other M too.
    tuning = json.dumps(get_heuristics_config(layer.humming_config, shape_m=shape.m, device=place))
    parts = {name: getattr(layer, name, None) for name in ("weight", "weight_scale", "weight_scale_2")}
    tensors = {name: tensor.detach() for name, tensor in parts.items() if tensor is not None}
    tensors["inputs"] = normal((shape.m, shape.k), place, 0)
    forward = functools.partial(humming_forward, layer.humming_config, locks=layer.locks, tuning_config=tuning)
    copies = copies_needed(sum(tensor.nbytes for tensor in tensors.values()), place)
    return Entry([functools.partial(forward, **{k: t.clone() for k, t in tensors.items()}) for _ in range(copies)])


@functools.lru_cache(maxsize=3)
def _layer(weights: str, n: int, k: int, place: torch.device) -> Any:
    from humming.layer import HummingLayer

    format = get_format(weights)
    assert format.scale is not None
    config = {
        "dtype": f"float{format.element.bits}{format.element.name}",
        "scale_dtype": f"float8{format.scale.name}",
        "group_size": format.group_k,
        "scale_2_type": None if format.scale == E8M0 else "tensor",
    }
    with place:
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.bfloat16)
    layer.load_from_unquantized(normal((n, k), place, 1))
    layer.transform()
    return layer
