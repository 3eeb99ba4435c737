"""The experts of a Hugging Face mixture-of-experts block, with wide weights and matmuls in a narrow format."""

from __future__ import annotations

import math
from typing import Any

import torch

from mxgen.nn.experts import is_experts, projections
from mxgen.nn.training import RECIPES, training_product
from mxgen.ops.storage import FORMATS


def can_train_experts(module: torch.nn.Module) -> bool:
    """Llama 4's have another interface."""
    return isinstance(module, TrainingExperts) or (is_experts(module) and hasattr(module, "_apply_gate"))


class TrainingExperts(torch.nn.Module):
    """Two stacks, each with three grouped matmuls, around the original module's gate. Routing stays on the device.

    A weight's gradient sums over its expert's tokens. So each expert's rows are padded with zeros to whole groups of
    the recipe's format, and no scale is shared between experts.
    """

    recipe: str
    precision: str
    main_grad: bool
    is_transposed: bool
    _original_class: Any

    def forward(self, hidden_states: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`hidden_states` is (tokens, K); `experts` and `weights` are (tokens, experts per token).

        An id that names no expert adds nothing.
        """
        first, second = projections(self)
        count, multiple = getattr(self, second).shape[0], math.lcm(16, FORMATS[RECIPES[self.recipe].rows].group_k or 1)
        absent = (experts < 0) | (experts >= count)
        places, offs, rows = _padded_places(experts.long().masked_fill(absent, count).flatten(), count, multiple)
        unused = torch.ones(rows, 1, dtype=torch.bool, device=places.device).index_put((places,), absent.reshape(-1, 1))

        def project(name: str, x: torch.Tensor) -> torch.Tensor:
            weight, bias = getattr(self, name), getattr(self, f"{name}_bias", None)
            y = training_product(self, x.masked_fill(unused, 0), weight, bias, offs, self.is_transposed)
            return y.masked_fill(unused, 0)

        pairs = hidden_states.repeat_interleave(experts.shape[1], 0)
        hidden = project(first, pairs.new_zeros(rows, pairs.shape[1]).index_put((places,), pairs))
        gated: Any = self.act_fn if first == "up_proj" else lambda both: self._original_class._apply_gate(self, both)
        outputs = project(second, gated(hidden))[places].unflatten(0, experts.shape)
        return (outputs * torch.where(absent, 0, weights)[..., None]).sum(1).to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"recipe={self.recipe}, precision={self.precision}" + ", main_grad=True" * self.main_grad


def _padded_places(experts: torch.Tensor, count: int, multiple: int) -> tuple[torch.Tensor, torch.Tensor, int]:
    """The row for each id, where each expert's rows end, and a number of rows that holds any routing.

    Experts start at multiples of `multiple`. Ids equal to `count` get rows after the last expert's.
    """
    chosen, order = experts.sort(stable=True)
    starts = torch.searchsorted(chosen, torch.arange(count + 1, device=experts.device))
    ends = ((starts.diff() + multiple - 1) // multiple * multiple).cumsum(0)
    shifts = torch.nn.functional.pad(ends, (1, 0)) - starts
    places = (torch.arange(experts.shape[0], device=experts.device) + shifts[chosen])[order.argsort()]
    return places, ends.int(), (experts.shape[0] + (count + 1) * (multiple - 1)) // multiple * multiple
