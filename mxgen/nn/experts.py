"""The experts of a Hugging Face mixture-of-experts block, gpt-oss's among them, with packed weights."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from mxgen.nn.gates import full_name, gate_epilogue
from mxgen.nn.packed import PackedModule, quantize_weight
from mxgen.nn.patches import change_class
from mxgen.nn.products import Gate, Projection, gated_product, needs_gradient, output_dtype, packed_product

PROJECTIONS = ("gate_up_proj", "down_proj")

_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"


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
    _fused_gate: str | None = None  # the full name of `_gate`, if the first matmul is to apply it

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

    def fuse_gate(self) -> bool:
        """Lets the first matmul apply the gate, and says whether it can."""
        if isinstance(self._gate, FunctionType) and not hasattr(self._gate, "__wrapped__"):
            self._fused_gate = full_name(self._gate)
        return self._gate_epilogue() is not None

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
        outputs = self._multiply(hidden_states[order // per_token], offs)[order.argsort()]
        return (outputs.unflatten(0, (tokens, per_token)) * weights[..., None]).sum(1).to(hidden_states.dtype)

    def _multiply(self, x: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        if (gate := self._gate_epilogue()) is not None:
            first, second = [Projection(self._qtensor(n), self._parameters.get(f"{n}_bias")) for n in PROJECTIONS]
            if not needs_gradient(x, first.bias, second.bias):
                return gated_product(x, first, gate, second, self.activation, self.precision, output_dtype(x), offs)
        hidden = self._gate(self, self._project("gate_up_proj", x, offs))
        return self._project("down_proj", hidden.contiguous(), offs)

    def _gate_epilogue(self) -> Gate | None:
        if self._fused_gate == _GPT_OSS_GATE and self.alpha == 1.702 and self.limit == 7:
            return Gate("swiglu_oai", interleaved=True)
        epilogue = gate_epilogue(self.act_fn) if self._fused_gate == _DEFAULT_GATE else None
        return None if epilogue is None else Gate(epilogue)

    def _project(self, name: str, x: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        bias = self._parameters.get(f"{name}_bias")
        return packed_product(x, self._qtensor(name), bias, self.activation, self.precision, offs=offs)

    def _rows_first(self, weight: torch.Tensor) -> torch.Tensor:
        return weight.mT if self.is_transposed else weight

    def extra_repr(self) -> str:
        return f"weight={self._packed['down_proj'][0]}, activation={self.activation}, precision={self.precision}"
