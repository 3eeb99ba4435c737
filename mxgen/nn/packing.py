"""Packing one layer, whether a linear layer or experts. It keeps its identity and only changes class."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from mxgen.nn.experts import Experts, is_experts, projections
from mxgen.nn.linear import Linear
from mxgen.nn.patches import change_class
from mxgen.nn.plain import is_conv1d, is_plain_linear
from mxgen.nn.report import name_pattern
from mxgen.nn.training_experts import TrainingExperts, can_train_experts
from mxgen.ops.qtensor import QTensor


def can_pack(module: torch.nn.Module) -> bool:
    return is_plain_linear(module) or is_conv1d(type(module)) or is_experts(module) or can_train_experts(module)


def weight_names(layer: Any) -> tuple[str, ...]:
    """Of a layer that can be packed."""
    return ("weight",) if isinstance(layer, torch.nn.Linear) or is_conv1d(type(layer)) else projections(layer)


def take_over(layer: Any, name: str, weights: Mapping[str, QTensor], activation: str | None, precision: str) -> None:
    """Puts `weights` in the place of the dense ones of the layer that its model calls `name`."""
    if isinstance(layer, TrainingExperts):
        change_class(layer, layer._original_class)
    if "weight" in weights:
        Linear.take_over(layer, weights["weight"], activation, precision)
    else:
        Experts.take_over(layer, weights, activation, precision)
    layer._skip_pattern = name_pattern(name)
