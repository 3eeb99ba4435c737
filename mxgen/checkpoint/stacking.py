"""From a layer for each expert to the stacks that transformers 5 gives its experts."""

from __future__ import annotations

import re
from collections.abc import Collection, MutableMapping, Sequence

import torch

from mxgen.checkpoint.fusing import join
from mxgen.checkpoint.rows import Rows
from mxgen.errors import ArgumentError
from mxgen.ops.qtensor import QTensor

Entry = QTensor | torch.Tensor

# For each way of naming an expert's layers: the stacks, and the layers whose rows make up each, the gate's first.
_NAMINGS: tuple[dict[str, tuple[str, ...]], ...] = (
    {"up_proj": ("up_proj",), "down_proj": ("down_proj",)},  # ungated
    {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("gate_up_proj",), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)},
)
_SUFFIXES = {"weight": "", "bias": "_bias"}
_EXPERT_ENTRY = re.compile(r"(\d+)\.([^.]+)\.(weight|bias|input_global_scale)")
_BLOCK = re.compile(rf"((?:.*\.)?experts\.){_EXPERT_ENTRY.pattern}")


def expert_prefixes(names: Collection[str]) -> list[str]:
    """The modules, such as "model.layers.0.mlp.experts.", that hold numbered experts."""
    return list(dict.fromkeys(match[1] for name in names if (match := _BLOCK.fullmatch(name))))


def stack_in_place(state: MutableMapping[str, Entry], prefix: str) -> None:
    """Replaces the entries of the numbered experts under `prefix`, if any, by stacks of (E, N, K) and biases of (E, N).

    Their calibrated input scales are dropped, since stacked experts find such scales at each call.
    """
    keys = (key for key in state if key.startswith(prefix))
    found = [match for key in keys if (match := _EXPERT_ENTRY.fullmatch(key, len(prefix)))]
    if not found:
        return
    count, present = 1 + max(int(match[1]) for match in found), {(match[2], match[3]) for match in found}
    for stack, layers in _naming(prefix, {layer for layer, _ in present}).items():
        for last, suffix in _SUFFIXES.items():
            if any((layer, last) in present for layer in layers):
                name = prefix + stack + suffix
                if name in state:
                    raise ArgumentError(f"{name}: got both this stack and its experts one by one, expected either")
                state[name] = _stack(name, [_take(state, name, f"{prefix}{n}", layers, last) for n in range(count)])
    for match in found:
        state.pop(match.string, None)


def _naming(prefix: str, layers: set[str]) -> dict[str, tuple[str, ...]]:
    known = [[layer for parts in naming.values() for layer in parts] for naming in _NAMINGS]
    for naming, names in zip(_NAMINGS, known, strict=True):
        if layers.issubset(names):
            return naming
    expected = " or ".join(f"({', '.join(names)})" for names in known)
    raise ArgumentError(f"{prefix}*: got experts with the layers ({', '.join(sorted(layers))}), expected {expected}")


def _take(state: MutableMapping[str, Entry], name: str, expert: str, layers: Sequence[str], last: str) -> Entry:
    """One expert's share of the stack `name`."""
    keys = [f"{expert}.{layer}.{last}" for layer in layers]
    for key in keys:
        if key not in state:
            raise ArgumentError(f"{name}: got no {key}, expected every expert's part of the stack")
        if (layout := getattr(state[key], "scale_layout", "plain")) != "plain":
            raise ArgumentError(f"{key}: got {layout} scales, expected plain ones, as checkpoints have")
    return join(name, [state.pop(key) for key in keys])


def _stack(name: str, experts: Sequence[Entry]) -> Entry:
    """Nothing is quantised again: each row keeps its own global scale."""
    kinds = dict.fromkeys(f"{e.format if isinstance(e, QTensor) else e.dtype} {tuple(e.shape)}" for e in experts)
    if len(kinds) > 1:
        raise ArgumentError(f"{name}: got experts of {', '.join(kinds)}, expected one format and one shape")
    packed = [expert for expert in experts if isinstance(expert, QTensor)]
    if not packed:
        return torch.stack([expert for expert in experts if isinstance(expert, torch.Tensor)])
    return Rows(packed).take(torch.arange(len(packed) * packed[0].shape[0]).view(len(packed), -1))
