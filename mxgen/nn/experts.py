"""The experts of a Hugging Face mixture-of-experts block, gpt-oss's among them, with packed weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import torch

from mxgen.checkpoint.layouts import read_in_place
from mxgen.checkpoint.stacking import stack_in_place
from mxgen.formats import E4M3
from mxgen.nn.direct_use import public_weight
from mxgen.nn.gates import full_name, gate_epilogue
from mxgen.nn.orientation import LLAMA4_EXPERTS, rows_first
from mxgen.nn.packed import PackedModule
from mxgen.nn.patches import change_class
from mxgen.nn.products import needs_gradient, output_dtype, packed_product
from mxgen.ops.moe import moe
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import FORMATS, WIDE_DTYPES

PROJECTIONS = ("gate_up_proj", "down_proj")
_UNGATED_PROJECTIONS = ("up_proj", "down_proj")

_DEFAULT_GATE = "transformers.integrations.moe._default_apply_gate"
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts._apply_gate"


class Gate(NamedTuple):
    epilogue: str
    interleaved: bool = False


def projections(module: Any) -> tuple[str, str]:
    """The names of the two stacks of weights, in experts that are dense or packed."""
    return PROJECTIONS if getattr(module, "has_gate", True) else _UNGATED_PROJECTIONS


def is_batched(module: Any) -> bool:
    """Whether it is Llama 4's experts, dense or packed."""
    return full_name(type(module)) == LLAMA4_EXPERTS or isinstance(module, BatchedExperts)


def is_experts(module: Any) -> bool:
    """Whether `module` follows the interface that transformers 5 gives its experts, or is Llama 4's."""
    has_interface = all(hasattr(module, name) for name in ("_apply_gate", "is_transposed", "has_bias"))
    return (
        (has_interface or is_batched(module))
        and all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in projections(module))
        and not getattr(module, "has_post_expert_norm", False)
        and not getattr(module, "_is_expert_parallel", False)
    )


def _activate(module: Any, up: torch.Tensor) -> torch.Tensor:
    return module.act_fn(up)


def _gate_by_halves(module: Any, both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return module.act_fn(gate) * up


def gate_function(module: Any) -> Callable[[Any, torch.Tensor], torch.Tensor]:
    """What stands between the two matmuls of dense experts. It takes the module too."""
    if "up_proj" in projections(module):
        return _activate
    return _gate_by_halves if is_batched(module) else getattr(module, "_original_class", type(module))._apply_gate


class Experts(PackedModule):
    """One call of `moe` where that is the same arithmetic, and else its steps. Routing stays on the device."""

    is_transposed: bool
    _original_class: type[torch.nn.Module]
    _gate: Callable[[torch.nn.Module, torch.Tensor], torch.Tensor]
    _gate_name: str | None  # its full name, if it is a plain function
    _casts_rows_alone = False  # whether `moe` may give each row the scales that `activation` shares between rows

    @classmethod
    def take_over(cls, module: Any, weights: Mapping[str, QTensor], activation: str | None, precision: str) -> None:
        """Turns `module` into one of these, in place."""
        batched, dtype = is_batched(module), module._parameters["down_proj"].dtype
        module._gate = gate_function(module)
        module._original_class = type(module)
        change_class(module, BatchedExperts if batched else cls)
        module._name_gate()
        module._start_packing(activation, precision, dtype)
        for name in projections(module):
            module._pack(name, weights[name])

    def fuse(self) -> bool:
        """Lets `moe` serve every format of activations, and says whether it can apply the gate."""
        self._casts_rows_alone = True
        return self._gate_epilogue() is not None

    def _name_gate(self) -> None:
        plain = isinstance(self._gate, FunctionType) and not hasattr(self._gate, "__wrapped__")
        self._gate_name = full_name(self._gate) if plain else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles from 0.1.0 lack the gate's name."""
        super().__setstate__(state)
        self._name_gate()

    def __getattr__(self, name: str) -> Any:
        packed = self.__dict__.get("_packed", ())
        if name in packed:
            return public_weight(self, name)
        if name.removesuffix("_format") in packed:  # as Linear.weight_format
            return self._stamp(name.removesuffix("_format"))
        return super().__getattr__(name)

    def forward(self, hidden_states: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`hidden_states` is (tokens, K); `experts` and `weights` are (tokens, experts per token).

        An id that names no expert adds nothing.
        """
        gate, dtype = self._gate_epilogue(), output_dtype(hidden_states)
        bias_in, bias_out = [self._parameters.get(f"{name}_bias") for name in PROJECTIONS]
        if (
            gate is None
            or needs_gradient(hidden_states, weights, bias_in, bias_out)
            or not self._suits_moe(hidden_states, experts, weights, dtype)
        ):
            return self._by_steps(hidden_states, experts, weights)
        return moe(
            hidden_states.to(dtype),
            self._qtensor("gate_up_proj"),
            self._qtensor("down_proj"),
            experts,
            weights,
            bias_in=bias_in,
            bias_out=bias_out,
            epilogue=gate.epilogue,
            interleaved=gate.interleaved,
            activation=self.activation,
            precision=self.precision,
        ).to(hidden_states.dtype)

    def _gate_epilogue(self) -> Gate | None:
        """Asked at each call, since hooks and other settings may come at any time."""
        if self._gate_name == _GPT_OSS_GATE and self.alpha == 1.702 and self.limit == 7:
            return Gate("swiglu_oai", interleaved=True)
        epilogue = gate_epilogue(getattr(self, "act_fn", None)) if self._gate_name == _DEFAULT_GATE else None
        return None if epilogue is None else Gate(epilogue)

    def _suits_moe(self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype) -> bool:
        """Whether `moe` takes these, and gives what the steps do but for rounding."""
        cast = None if self.activation is None else FORMATS[self.activation]
        scales_span_rows = cast is not None and (cast.group_rows != 1 or cast.scale == E4M3)
        return (
            (self._casts_rows_alone or not scales_span_rows)
            and (cast is None or cast.suits_moe_rows)
            and dtype in (torch.bfloat16, torch.float16)
            and x.dtype in (dtype, torch.float32)
            and experts.dtype in (torch.int32, torch.int64)
            and weights.dtype in WIDE_DTYPES
            and weights.shape == experts.shape
        )

    def _by_steps(self, x: torch.Tensor, experts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Two grouped matmuls around the original module's gate. Pairs with no expert sort after the last group."""
        (tokens, per_token), count = experts.shape, self._qtensor("down_proj").data.shape[0]
        experts = experts.long()
        absent = (experts < 0) | (experts >= count)
        chosen, order = experts.masked_fill(absent, count).flatten().sort(stable=True)
        offs = torch.searchsorted(chosen, torch.arange(count, device=chosen.device), right=True, out_int32=True)
        unwritten = (chosen == count)[:, None]
        hidden = self._gate(self, self._project(projections(self)[0], x[order // per_token], offs, unwritten))
        outputs = self._project("down_proj", hidden.contiguous(), offs, unwritten)[order.argsort()]
        weights = torch.where(absent, 0, weights)
        return (outputs.unflatten(0, (tokens, per_token)) * weights[..., None]).sum(1).to(x.dtype)

    def _project(self, name: str, x: torch.Tensor, offs: torch.Tensor, unwritten: torch.Tensor) -> torch.Tensor:
        """Rows after the last group become zeros, in the product and in the gradient of `x`."""
        x, bias = x.masked_fill(unwritten, 0) if x.requires_grad else x, self._parameters.get(f"{name}_bias")
        y = packed_product(x, self._qtensor(name), bias, self.activation, self.precision, offs=offs)
        return y.masked_fill(unwritten, 0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes experts that come one by one, unless gate and up are interleaved."""
        read_in_place(state_dict, prefix, [format for format, _ in self._packed.values()])
        if getattr(self, "is_concatenated", True):
            before = set(state_dict)
            stack_in_place(state_dict, prefix)
            for key in {prefix + name for name in self._packed} & (state_dict.keys() - before):
                if isinstance(state_dict[key], torch.Tensor):  # turning a weight round is its own inverse
                    state_dict[key] = rows_first(self, state_dict[key])
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return f"weight={self._packed['down_proj'][0]}, activation={self.activation}, precision={self.precision}"


class BatchedExperts(Experts):
    """Llama 4's. Its block gives every expert every token, already weighted, and adds up the outputs itself."""

    is_transposed = True

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        """`hidden_states` is (experts * tokens, K), one expert's rows after another's."""
        first, second = map(self._qtensor, PROJECTIONS)
        count = first.data.shape[0]
        x = hidden_states.unflatten(0, (count, -1)).flatten(0, -2)
        offs = torch.arange(1, count + 1, dtype=torch.int32, device=x.device) * (x.shape[0] // count)
        hidden = self._gate(self, packed_product(x, first, None, self.activation, self.precision, offs=offs))
        return packed_product(hidden, second, None, self.activation, self.precision, offs=offs)
