"""The experts of a Hugging Face mixture-of-experts block, gpt-oss's among them, with packed weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from mxgen.nn.packed import PackedModule, quantize_weight
from mxgen.nn.patches import change_class
from mxgen.nn.products import packed_product

PROJECTIONS = ("gate_up_proj", "down_proj")


def is_experts(module: Any) -> bool:
    """Whether `module` follows the interface that transformers 5 gives its gated experts."""
    return (
        all(hasattr(module, name) for name in ("_apply_gate", "is_transposed", "has_bias"))
        and all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in PROJECTIONS)
        and not getattr(module, "has_post_expert_norm", False)
        and not getattr(module, "_is_expert_parallel", False)
    )


class Experts(PackedModule):
    """Two grouped matmuls around the original module's gate. Routing stays on the device."""

    is_transposed: bool
    _gate: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]

    @classmethod
    def take_over(cls, module: Any, format: str, activation: str | None, precision: str) -> None:
        """Turns `module` into one of these, in place."""
        stacks = {name: module._parameters[name] for name in PROJECTIONS}
        packed = {name: quantize_weight(w.mT if module.is_transposed else w, format) for name, w in stacks.items()}
        module._gate = type(module)._apply_gate
        change_class(module, cls)
        module._start_packing(activation, precision, stacks["down_proj"].dtype)
        for name, weight in packed.items():
            module._pack(name, weight)

    def __getattr__(self, name: str) -> Any:
        if name in PROJECTIONS:
            return self._public(name)
        if name.removesuffix("_format") in PROJECTIONS:  # as Linear.weight_format
            return self._stamp(name.removesuffix("_format"))
        return super().__getattr__(name)

    def forward(self, hidden_states: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`hidden_states` is (tokens, K); `experts` and `weights` are (tokens, experts per token)."""
        tokens, per_token = experts.shape
        chosen, order = experts.flatten().sort(stable=True)
        every = torch.arange(self._qtensor("down_proj").data.shape[0], device=chosen.device)
        offs = torch.searchsorted(chosen, every, right=True, out_int32=True)
        hidden = self._gate(self, self._project("gate_up_proj", hidden_states[order // per_token], offs))
        outputs = self._project("down_proj", hidden.contiguous(), offs)[order.argsort()]
        return (outputs.unflatten(0, (tokens, per_token)) * weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, x: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        bias = self._parameters.get(f"{name}_bias")
        return packed_product(x, self._qtensor(name), bias, self.activation, self.precision, offs=offs)

    def _rows_first(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.mT if self.is_transposed else weight

    def extra_repr(self) -> str:
        return f"weight={self._packed['down_proj'][0]}, activation={self.activation}, precision={self.precision}"
