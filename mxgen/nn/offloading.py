"""Packing layers that accelerate has offloaded. Their parameters are on meta, and a hook holds the values by name."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

Holder = tuple[Any, str]  # an offloading hook, and what it puts before the names of a module's parameters


def find_holders(model: torch.nn.Module) -> dict[torch.nn.Module, list[Holder]]:
    holders: dict[torch.nn.Module, list[Holder]] = {}
    for module in model.modules():
        for hook in _offloading(getattr(module, "_hf_hook", None)):
            for name, held in module.named_modules() if hook.place_submodules else [("", module)]:
                holders.setdefault(held, []).append((hook, f"{name}." if name else ""))
    return holders


def _offloading(hook: Any) -> Iterator[Any]:
    if getattr(hook, "offload", False):
        yield hook
    for inner in getattr(hook, "hooks", ()):
        yield from _offloading(inner)


def offloaded_values(model: torch.nn.Module, keys: Iterable[str]) -> dict[str, torch.Tensor]:
    """Of those entries of the state dict that a hook holds."""
    holders, values = find_holders(model), {}
    for key in keys:
        module, _, name = key.rpartition(".")
        for hook, prefix in holders.get(model.get_submodule(module), [])[:1]:
            values[key] = hook.weights_map[prefix + name]
    return values


def declared_ties(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module | None, ...]]:
    """Pairs of modules that share a parameter, as transformers lists them. Offloading unties the parameters."""
    for module in model.modules():
        if ties := getattr(module, "all_tied_weights_keys", None):
            inner = dict(module.named_modules())
            for names in ties.items():
                yield from itertools.permutations(inner.get(name.rpartition(".")[0]) for name in names)


def offloaded_value(layer: Any, name: str, holders: list[Holder]) -> torch.Tensor:
    """The layer's parameter `name`, on the device where the layer runs."""
    hook, prefix = holders[0]
    return hook.weights_map[prefix + name].to(hook.execution_device, layer._parameters[name].dtype)


@contextmanager
def fetched(layer: Any, names: Sequence[str], holders: list[Holder]) -> Iterator[None]:
    """Gives the parameters `names` their values, and afterwards offloads those that took their place, to CPU memory."""
    if not holders:
        yield
        return
    parameters = layer._parameters
    before = dict(parameters)
    for name in names:
        parameters[name] = torch.nn.Parameter(offloaded_value(layer, name, holders), requires_grad=False)
    yield
    parts = {name: part.detach().cpu() for name, part in parameters.items() if name not in before and part is not None}
    parameters.update({name: torch.nn.Parameter(part.to("meta"), requires_grad=False) for name, part in parts.items()})
    for hook, prefix in holders:
        if not isinstance(hook.weights_map, ChainMap):  # the map underneath is shared, and may be a folder
            hook.weights_map = ChainMap({}, hook.weights_map)
        hook.weights_map.update({prefix + name: part for name, part in parts.items()})
        homes = [hook.original_devices.pop(prefix + name) for name in names]  # where removing the hook puts them
        hook.original_devices.update({prefix + name: homes[0] for name in parts})
