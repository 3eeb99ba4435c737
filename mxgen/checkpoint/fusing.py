"""Joining layers that share an input, such as q, k and v, into one weight."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

import torch

from mxgen.checkpoint.rows import Rows
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.ops.qtensor import FORMATS, QTensor

_SERVED_TOGETHER = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def served_together(layers: Collection[str]) -> list[list[str]]:
    """The sets of siblings among these layers that servers join into one weight."""
    parents = dict.fromkeys("".join(layer.rpartition(".")[:2]) for layer in layers)
    sets = ([parent + n for n in names if parent + n in layers] for parent in parents for names in _SERVED_TOGETHER)
    return [siblings for siblings in sets if len(siblings) > 1]


def fused_names(names: Sequence[str], fuse: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Each name of the result, and the stored names that it joins."""
    if not isinstance(fuse, Mapping):
        raise ArgumentTypeError(f"fuse: got {type(fuse).__name__}, expected a dict from new names to lists of layers")
    sources = {name: [name] for name in names}
    for target, shards in fuse.items():
        listed = isinstance(shards, list | tuple) and all(isinstance(name, str) for name in (target, *shards))
        firsts = [name for name in names if listed and shards and name.split(".")[-2:-1] == [shards[0]]]
        if not firsts:
            raise ArgumentError(f"fuse: got {shards!r} for {target!r}, expected a list of the checkpoint's layers")
        for first in firsts:
            *block, _, last = first.split(".")
            parts = [".".join((*block, shard, last)) for shard in shards]
            for part in parts:
                if sources.pop(part, None) is None:
                    raise ArgumentError(f"fuse: got no {part} in the checkpoint, expected it beside {first}")
            sources[".".join((*block, target, last))] = parts
        for parent in dict.fromkeys(tuple(first.split(".")[:-2]) for first in firsts):
            for shard, last in itertools.product(shards, ("bias", "input_global_scale")):
                if shard != target and (left := ".".join((*parent, shard, last))) in sources:
                    raise ArgumentError(f"fuse: got {left} in the checkpoint, expected one in all of {shards} or none")
    return sources


def join(name: str, parts: Sequence[QTensor | torch.Tensor]) -> QTensor | torch.Tensor:
    """The parts' rows end to end. Nothing is quantised again: each row keeps its own shard's global scale."""
    if len(parts) == 1:
        return parts[0]
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(tensors) == len(parts):
        if any((t.dtype, t.shape[1:]) != (tensors[0].dtype, tensors[0].shape[1:]) for t in tensors):
            got = ", ".join(f"{t.dtype} {tuple(t.shape)}" for t in tensors)
            raise ArgumentError(f"{name}: got shards of {got}, expected one dtype, and shapes that differ only in rows")
        # The shards read the same input, so the largest calibrated range covers them all.
        if name.endswith("input_global_scale"):
            return torch.stack(tensors).amax(0)
        if not all(t.dim() for t in tensors):
            raise ArgumentError(f"{name}: got a scalar in each shard, expected rows to join; leave it out with names")
        return torch.cat(tensors)
    shards = [part for part in parts if isinstance(part, QTensor)]
    first = shards[0]
    if tensors or any((q.format, q.ndim, q.k) != (first.format, 2, first.k) for q in shards):
        got = ", ".join(f"{getattr(part, 'format', 'unquantised')} {tuple(part.shape)}" for part in parts)
        raise ArgumentError(f"{name}: got shards of {got}, expected matrices of one format and one K")
    group_rows, rows = FORMATS[first.format].group_rows or 1, [q.shape[0] for q in shards]
    if any(count % group_rows for count in rows[:-1]):
        raise ArgumentError(f"{name}: got shards of {rows} rows, expected multiples of {group_rows}")
    return Rows(shards).take(torch.arange(sum(rows)))
