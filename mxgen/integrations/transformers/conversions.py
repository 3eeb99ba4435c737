"""Following rows through the table in which transformers renames, stacks, joins and splits a checkpoint's tensors.

The table works on dense tensors. So it is run on narrow probes that number each row, and the packed rows follow those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, Interleave, MergeModulelist, Transpose, WeightConverter

from mxgen.nn.experts import Experts, is_batched, is_experts
from mxgen.nn.orientation import is_transposed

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


def extra_converters(model: torch.nn.Module, table: Sequence[Any], *, saving: bool = False) -> list[WeightConverter]:
    """Quantisers store experts one by one, also in the families whose own checkpoints, and so table, have stacks."""
    experts = next((each for each in model.modules() if isinstance(each, Experts) or is_experts(each)), None)
    if saving and not is_batched(experts):  # transformers itself reads only Llama 4's so
        return []
    if experts is None or any("experts.*" in pattern for each in table for pattern in each.source_patterns):
        return []
    joined = [Concatenate(dim=1), *[Interleave(1, inverse=True)] * (not getattr(experts, "is_concatenated", True))]
    ways = [("gate_up_proj", ("gate_proj", "up_proj"), joined), ("down_proj", ("down_proj",), [])]
    ways += [] if saving else [("gate_up_proj", ("gate_up_proj",), [])]
    return [
        WeightConverter(
            [rf"\.experts.*.{layer}.{last}" for layer in layers],
            rf"\.experts.{stack}{suffix}",
            [MergeModulelist(dim=0), *steps, *[Transpose(1, 2)] * (last == "weight" and is_transposed(experts))],
        )
        for stack, layers, steps in ways
        for last, suffix in (("weight", ""), ("bias", "_bias"))
    ]


def only_transposes(converter: WeightConverter | None) -> bool:
    steps = [] if converter is None else converter.operations
    return len(steps) == 1 and isinstance(steps[0], Transpose) and {steps[0].dim0, steps[0].dim1} == {1, 2}
