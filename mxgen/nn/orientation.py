"""Which way round a layer's dense weights are. Packed ones are always (..., N, K)."""

from __future__ import annotations

from typing import Any

import torch

from mxgen.nn.gates import full_name

# By name, so that transformers is not imported. A subclass has another name.
CONV1D = "transformers.pytorch_utils.Conv1D"
LLAMA4_EXPERTS = "transformers.models.llama4.modeling_llama4.Llama4TextExperts"


def is_transposed(layer: Any) -> bool:
    """Whether the layer, before or after packing, has dense weights of shape (..., K, N)."""
    original = getattr(layer, "_original_class", type(layer))
    if issubclass(original, torch.nn.Linear):
        return False
    return full_name(original) in (CONV1D, LLAMA4_EXPERTS) or layer.is_transposed


def rows_first(layer: Any, weight: torch.Tensor) -> torch.Tensor:
    """One of the layer's dense weights as (..., N, K), or the other way round."""
    return weight.mT if is_transposed(layer) else weight
