"""Recognising layers that compute `x @ weight.T + bias` and nothing else. What is not known to is not recognised."""

from __future__ import annotations

import torch

from mxgen.nn.gates import full_name
from mxgen.nn.orientation import CONV1D
from mxgen.nn.training import TrainingLinear

# By name, so that transformers is not imported. A subclass has another name.
_FALCON_LINEAR = "transformers.models.falcon.modeling_falcon.FalconLinear"
_ATTENTION_OUTPUT = "torch.nn.modules.linear.NonDynamicallyQuantizableLinear"  # MultiheadAttention never calls it

# All that a subclass may define: a layer that changes class loses the rest. Python adds most of these.
_HARMLESS = {
    *("__init__", "reset_parameters", "extra_repr", "__repr__", "__constants__"),
    *("__module__", "__doc__", "__annotations__", "__firstlineno__", "__static_attributes__", "__slotnames__"),
    *("__annotate_func__", "__annotations_cache__", "__dict__", "__weakref__"),
}
_OVERWRITTEN = ("activation", "precision", "compute_dtype", "recipe", "main_grad")  # by the converters


def is_conv1d(cls: type) -> bool:
    """Whether it is transformers' linear layer with a weight of shape (K, N)."""
    return full_name(cls) == CONV1D


def is_plain_linear(module: torch.nn.Module) -> bool:
    """Whether it is a `torch.nn.Linear`, or of a subclass that only starts or prints differently."""
    if not isinstance(module, torch.nn.Linear) or "weight" not in module._parameters:
        return False
    if type(module) in (torch.nn.Linear, TrainingLinear):
        return True
    return (
        all(map(_adds_nothing, set(type(module).__mro__) - set(torch.nn.Linear.__mro__)))
        and getattr(module.weight, "ndim", 0) == 2
        and not any(hasattr(module, name) for name in _OVERWRITTEN)
    )


def _adds_nothing(cls: type) -> bool:
    name = full_name(cls)
    return name == _FALCON_LINEAR or (name != _ATTENTION_OUTPUT and set(vars(cls)) <= _HARMLESS)
