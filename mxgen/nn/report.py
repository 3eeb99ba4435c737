"""Saying what a conversion leaves dense."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Container, Mapping

import torch

from mxgen.nn.packed import PARTS, PackedModule

_MOST_NAMED = 8


def name_pattern(name: str) -> str:
    """A pattern for `skip` that covers the same layer in every block."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def left_dense(
    model: torch.nn.Module, settled: Container[torch.nn.Module], reasons: Mapping[torch.nn.Module, str]
) -> str | None:
    """A sentence on the matrices outside `settled` and embeddings, if there are any. It names the largest first."""
    sizes: Counter[str] = Counter()
    seen: set[int] = set()
    for name, module in model.named_modules():
        if module in settled or isinstance(module, PackedModule | torch.nn.Embedding | torch.nn.EmbeddingBag):
            continue
        has_layers = any(child._parameters or child._modules for child in module.children())
        for key, parameter in module.named_parameters(name, recurse=False):
            if id(parameter) not in seen and not key.endswith("bias") and sum(n > 1 for n in _shape(parameter)) > 1:
                seen.add(id(parameter))
                place = name if name and not has_layers else key  # a block's layers may be converted
                sizes[f"{name_pattern(place)} ({reasons.get(module, type(module).__name__)})"] += parameter.numel()
    if not sizes:
        return None
    named = [label for label, _ in sizes.most_common(_MOST_NAMED)]
    rest = f" and {len(sizes) - len(named)} more" if len(sizes) > len(named) else ""
    share = 100 * sizes.total() / _count_parameters(model)
    return f"{share:.3g}% of the parameters stay dense, in {', '.join(named)}{rest}"


def _shape(parameter: torch.Tensor) -> tuple[int, ...]:
    return (0,) if torch.nn.parameter.is_lazy(parameter) else tuple(parameter.shape)


def _count_parameters(model: torch.nn.Module) -> int:
    """A weight that is packed already counts by its values, not its bytes."""
    sizes = {id(parameter): math.prod(_shape(parameter)) for parameter in model.parameters()}
    for module in model.modules():
        for name, (_, k) in module._packed.items() if isinstance(module, PackedModule) else ():
            data, *scales = (module._parameters.get(name + part) for part in PARTS)
            assert data is not None
            sizes |= {id(data): math.prod(data.shape[:-1]) * k} | dict.fromkeys(map(id, scales), 0)
    return sum(sizes.values())
