"""Layers whose `forward` was replaced on the instance, as accelerate's hooks do. Such a patch outlives the class."""

from __future__ import annotations

import functools
from types import MethodType
from typing import Any

import torch

from mxgen.errors import ArgumentError


def _innermost(layer: torch.nn.Module) -> str:
    """The name of the attribute that holds the layer's own computation."""
    forward = layer.forward
    hooked = isinstance(forward, functools.partial) and forward.func.__module__ == "accelerate.hooks"
    return "_old_forward" if hooked else "forward"


def has_own_forward(layer: torch.nn.Module) -> bool:
    """Whether its class's `forward` does the work, under accelerate's hook or not."""
    forward = getattr(layer, _innermost(layer))
    return isinstance(forward, MethodType) and forward.__func__ is type(layer).forward and forward.__self__ is layer


def runs_own_forward(layer: Any) -> bool:
    """The same, where a hook may do no more than bring inputs to the layer's device."""
    if "forward" not in layer.__dict__:
        return True
    hook = layer.__dict__.get("_hf_hook")
    only_moves = hook is None or (type(hook).__name__ == "AlignDevicesHook" and not hook.offload)
    return only_moves and has_own_forward(layer)


def check_forward(name: str, layer: torch.nn.Module) -> None:
    """Any other wrapper may hold the old class's method where it cannot be replaced."""
    if not has_own_forward(layer):
        raise ArgumentError(
            f"{name or 'model'}: got a layer whose forward was replaced on the instance, expected its class's own or "
            "accelerate's hook; convert before patching, or put the layer in skip"
        )


def change_class(layer: Any, cls: type[torch.nn.Module]) -> None:
    """Makes `layer` a `cls` whose calls reach `cls.forward`. It must have passed `check_forward`."""
    attribute = _innermost(layer)
    layer.__class__ = cls
    if attribute in vars(layer):  # removing accelerate's hook also leaves the old method behind
        setattr(layer, attribute, MethodType(cls.forward, layer))
