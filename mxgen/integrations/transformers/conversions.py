"""Following rows through the table in which transformers renames, stacks, joins and splits a checkpoint's tensors.

The table works on dense tensors. So it is run on narrow probes that number each row, and the packed rows follow those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter

from mxgen.nn.experts import is_batched

_COLUMNS = 4  # enough to show any change along K


def probes(shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """For weights of these shapes, (..., N, K). Their rows are numbered from end to end."""
    counts = [math.prod(shape[:-1]) for shape in shapes]
    numbers = torch.arange(sum(counts) * _COLUMNS, dtype=torch.int32, device="cpu").view(-1, _COLUMNS)
    return [part.view(*shape[:-1], _COLUMNS) for part, shape in zip(numbers.split(counts), shapes, strict=True)]


def row_numbers(result: torch.Tensor) -> torch.Tensor | None:
    """The rows that make up what came of some probes, or None unless it consists of whole rows."""
    if result.dim() < 2 or result.shape[-1] != _COLUMNS:
        return None
    rows = result[..., 0] // _COLUMNS
    return rows if torch.equal(result, rows[..., None] * _COLUMNS + torch.arange(_COLUMNS, dtype=rows.dtype)) else None


def extra_converters(model: torch.nn.Module) -> list[WeightConverter]:
    """Quantised checkpoints have Llama 4's experts one by one, which its table does not know."""
    if not any(map(is_batched, model.modules())):
        return []
    stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    return [
        WeightConverter(
            [f"feed_forward.experts.*.{layer}.weight" for layer in layers],
            f"feed_forward.experts.{stack}",
            [MergeModulelist(dim=0), *[Concatenate(dim=1)] * (len(layers) > 1), Transpose(1, 2)],
        )
        for stack, layers in stacks.items()
    ]
