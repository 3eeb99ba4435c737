"""What changing a model's layers must know of peft's adapters. They are found by name, so peft is not imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch

_WRAPPED = ("base_layer", "model")  # where peft's modules keep what they adapt


def adapter_modules(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """peft's own modules and all that they hold, but for the layers and models that they adapt."""
    is_adapter = any(cls.__module__.startswith(("peft.tuners.", "peft.utils.")) for cls in type(module).__mro__)
    if is_adapter:
        yield module
    for name, child in module.named_children():
        yield from child.modules() if is_adapter and name not in _WRAPPED else adapter_modules(child)


def set_transposed(model: torch.nn.Module, layers: Iterable[torch.nn.Module], transposed: bool) -> None:
    """Tells the adapters of `layers` whether the weight is now (K, N). A square one would merge the wrong way round."""
    changed = set(layers)
    wrappers: list[Any] = [each for each in model.modules() if hasattr(type(each), "get_base_layer")]
    for wrapper in wrappers:
        for part in wrapper.modules() if wrapper.get_base_layer() in changed else ():
            if "fan_in_fan_out" in vars(part):
                part.fan_in_fan_out = transposed
