"""Handing packed weights to transformers' loader, which assigns them to their module or writes them to disk."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from mxgen.nn.packing import take_over
from mxgen.ops.qtensor import FORMATS, QTensor


def hand_over(
    layer: Any,
    name: str,
    weights: Mapping[str, QTensor],
    activation: str | None,
    precision: str,
    missing_keys: set[str],
    input_scale: torch.Tensor | None = None,
) -> dict[str, torch.Tensor]:
    """Makes `layer` a packed one on the meta device, and returns the values of its new parameters by full name."""
    before = set(layer._parameters)
    take_over(layer, name, weights, activation, precision)
    if input_scale is not None:
        layer.load_state_dict({"input_global_scale": input_scale}, strict=False)
    parts = {key: part.detach() for key, part in layer._parameters.items() if key not in before and part is not None}
    layer._parameters.update({key: torch.nn.Parameter(part.to("meta"), False) for key, part in parts.items()})
    missing_keys.difference_update(f"{name}.{weight}" for weight in weights)
    return {f"{name}.{key}": part for key, part in parts.items()}


def bytes_per_value(format: str, rows: int, k: int) -> float:
    """What a packed weight takes, for planning a `device_map`. It allows for a global scale in each row."""
    found = FORMATS[format]
    assert found.scale is not None
    down, across = found.scale_shape(rows, k)
    return (rows * (found.element.bytes_for(k) + 4) + down * across * (found.scale.bits // 8 + found.zero_point)) / max(
        rows * k, 1
    )
