"""From vLLM's name for a layer to the names that a checkpoint's config may know it by."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_USUALLY_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def shard_names(layer: str, fused: Mapping[str, Sequence[str]]) -> list[list[str]]:
    """For each of the checkpoint's layers that `layer` joins, what it may be called. `fused` is the model's word."""
    block, dot, last = layer.rpartition(".")
    if last in fused:
        return [[block + dot + shard] for shard in fused[last]]
    return [[block + dot + shard, layer] for shard in _USUALLY_FUSED.get(last, ())] or [[layer]]


def before_renaming(names: Iterable[str], mappers: Sequence[Any]) -> list[str]:
    """`names`, after all that the model's `WeightsMapper`s turn into one of them by replacing plain text."""
    keys = [f"{name}.weight" for name in names]
    for mapper in reversed(mappers):
        tried = keys
        for table in (mapper.orig_to_new_suffix, mapper.orig_to_new_prefix, mapper.orig_to_new_substr):
            tried = tried + [key.replace(new, old, 1) for key in tried for old, new in table.items() if new in key]
        keys = list(dict.fromkeys([*(key for key in tried if mapper.map_name(key) in keys), *keys]))
    return [key.removesuffix(".weight") for key in keys]
