"""Packed weights for vLLM's routed experts."""

from __future__ import annotations

import functools
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from mxgen.checkpoint.schemes import Scheme
from mxgen.errors import ArgumentError
from mxgen.formats import ceil_div, round_up
from mxgen.integrations.vllm.forward import ExpertsForward, hold
from mxgen.integrations.vllm.gates import gate_of
from mxgen.integrations.vllm.inbox import Inbox
from mxgen.integrations.vllm.shard import Shard
from mxgen.integrations.vllm.source import Served
from mxgen.integrations.vllm.warming import warm_experts

_KNOWN_LOADERS = ("RoutedExperts.weight_loader", "GptOssRoutedExperts.weight_loader")
_ALIGNMENT = 32  # elements; the fast kernels need rows of whole 16 bytes
_ALL = slice(None)


class MxgenExpertsMethod(FusedMoEMethodBase):
    """`projections` has the checkpoint's names for vLLM's "w1" (the gate), "w2" and, with a gate, "w3".

    Tensor parallelism splits the inner size into whole groups of scales, so the last ranks may get fewer, or none.
    gpt-oss's model hands over stacks that it has already cut, with gate and up interleaved.
    """

    forward: ExpertsForward

    def __init__(
        self, layer: Any, projections: dict[str, str], source: Served, scheme: Scheme, precision: str, dummy: bool
    ) -> None:
        super().__init__(layer.moe_config)
        self.prefix, self.projections, self.precision, self.dummy = layer.layer_name, projections, precision, dummy
        self.gate = gate_of(self.prefix, self.moe)
        self.inbox = Inbox(self.prefix, source, scheme, calibrated=False)
        self._check_supported(layer)

    def _check_supported(self, layer: Any) -> None:
        method = self.inbox.source.method
        if type(layer).weight_loader.__qualname__ not in _KNOWN_LOADERS:
            got, expected = f"{type(layer).__name__}, which loads in its own way", "vLLM's usual experts"
        elif self.gate.interleaved and method not in (None, "mxfp4"):
            got, expected = f"gpt-oss's experts in the layout of {method}", "OpenAI's MXFP4 or dense ones"
        elif self.moe.is_lora_enabled:
            got, expected = "--enable-lora", "no LoRA on a model with packed experts"
        elif layer.apply_router_weight_on_input and layer.top_k != 1:
            got, expected = f"{layer.top_k} router weights for each input", "one"
        else:
            return
        raise ArgumentError(f"{self.prefix}: got {got}, expected {expected}")

    def maybe_roundup_sizes(self, hidden_size: int, inner: int, *_: object) -> tuple[int, int]:
        return hidden_size, inner

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self, layer: Any, num_experts: int, hidden_size: int, params_dtype: torch.dtype, **_: object
    ) -> None:
        format, moe = self.inbox.scheme.weight, self.moe
        self.hidden, self.inner = hidden_size, moe.intermediate_size_per_partition_unpadded * moe.tp_size
        self.dtype, unit = params_dtype, max(_ALIGNMENT, format.group_k)
        cut_unit = 1 if self.gate.interleaved and self.inbox.source.config is None else unit
        each = ceil_div(self.inner, cut_unit * moe.tp_size) * cut_unit
        self.share = slice(min(moe.tp_rank * each, self.inner), min((moe.tp_rank + 1) * each, self.inner))
        self.count = self.share.stop - self.share.start
        self.width = round_up(max(self.count, 1), unit)
        shapes = {"w13_": (self.width * (len(self.projections) - 1), hidden_size), "w2_": (hidden_size, self.width)}
        self.shards = {stack: Shard(format, (num_experts, *shape)) for stack, shape in shapes.items()}
        self.biases: dict[str, torch.nn.Parameter] = {}
        for stack, shard in self.shards.items():
            self.inbox.open(layer, stack, shard.codes, self.receive)
            if moe.has_bias:
                zeros = torch.zeros(shard.filled.shape, dtype=params_dtype)
                self.biases[stack] = bias = torch.nn.Parameter(zeros, requires_grad=False)
                vars(bias).update(weight_loader=self.receive, part="bias")
                layer.register_parameter(f"{stack}bias", bias)
            if self.gate.interleaved:  # a dense gpt-oss copies straight into its parameters
                for param in filter(lambda each: each is not None, (shard.codes, self.biases.get(stack))):
                    vars(param).update(copy_=functools.partial(self.receive, param, weight_name=stack))
        self.local_id = layer._map_global_expert_id_to_local_expert_id
        self.global_ids = [expert for expert in range(moe.num_experts) if self.local_id(expert) >= 0]
        kinds = ("weight", "bias") if moe.has_bias else ("weight",)
        self.awaited = {
            (n, shard_id, kind) for n in range(num_experts) for shard_id in self.projections for kind in kinds
        }

    def receive(
        self,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str | None = None,
        expert_id: int | None = None,
        return_success: bool = False,
    ) -> bool:
        """Takes a part of one expert's layer, or of that layer of all of this rank's experts."""
        if shard_id not in ((None,) if self.gate.interleaved else self.projections):
            raise ArgumentError(f"{weight_name}: got the shard {shard_id!r}, expected a layout that mxgen knows")
        is_stack = expert_id is None or loaded_weight.dim() == 3
        local = None if is_stack else self.local_id(expert_id)
        if local == -1:
            return False
        shard_id = shard_id or ("w13" if "w13_" in weight_name else "w2")
        name = self._name_of(None if is_stack else expert_id, shard_id)
        kind = "bias" if param.part == "bias" else "weight"
        if kind == "bias":
            self._put(name, local, shard_id, loaded_weight)
        elif whole := self.inbox.add(name, shard_id, param.part, loaded_weight):
            self._put(name, local, shard_id, whole[0])
        else:
            return True
        experts = range(self.moe.num_local_experts) if local is None else [local]
        shard_ids = ("w1", "w3") if shard_id == "w13" else (shard_id,)
        self.awaited -= {(n, each, kind) for n in experts for each in shard_ids}
        return True

    receive.supports_moe_loading = True  # type: ignore[attr-defined]

    def _put(self, name: str, local: int | None, shard_id: str, value: Any) -> None:
        """`value` is a bias, or a packed weight."""
        is_bias, experts = isinstance(value, torch.Tensor), _ALL if local is None else local
        size, share = (self.count, _ALL) if self.gate.interleaved else (self.inner, self.share)
        if shard_id == "w2":
            stack, shape, place, rows, columns = "w2_", (self.hidden, size), _ALL, _ALL, share
        else:
            start, times = self.width * (shard_id == "w3"), 1 + (shard_id == "w13")
            place = slice(start, start + times * self.count)
            stack, shape, rows, columns = "w13_", (times * size, self.hidden), share, _ALL
        expected = (*(self.moe.num_local_experts,) * (local is None), *shape[: 1 if is_bias else 2])
        if tuple(value.shape) != expected:
            raise ArgumentError(f"{name}: got shape {tuple(value.shape)}, expected {expected}")
        if not is_bias:
            if self.count:
                self.shards[stack].put(name, (experts, place), value, rows, columns)
        elif shard_id != "w2" or self.moe.tp_rank == 0:  # the ranks' outputs are added up
            self.biases[stack].data[experts, place].copy_(value[..., rows])

    def _name_of(self, expert: int | None, shard_id: str) -> str:
        projection = self.projections.get(shard_id, "gate_up_proj")
        return f"{self.prefix}.{projection}" if expert is None else f"{self.prefix}.{expert}.{projection}"

    def process_weights_after_loading(self, layer: Any) -> None:
        self.inbox.close(layer)
        if self.awaited and not self.dummy:
            local, shard_id, kind = min(self.awaited)
            name = self._name_of(self.global_ids[local], shard_id)
            raise ArgumentError(f"{name}.{kind}: got none in the checkpoint, expected one")
        cast = self.inbox.scheme.activation
        activation, held = None if cast is None else cast.name, []
        tensors = {f"{stack}bias": bias.data for stack, bias in self.biases.items()}
        for stack in list(self.shards):
            weight, parts = hold(self.shards.pop(stack).finish(activation, self.precision), stack + self.inbox.codes)
            held.append(weight)
            tensors |= parts
        for name, tensor in tensors.items():
            self.inbox.keep(layer, name, tensor)
        self.biases.clear()
        if layer.expert_map is not None:
            local_ids = torch.nn.functional.pad(layer.expert_map, (0, 1), value=-1)
            layer.register_buffer("local_ids", local_ids, persistent=False)
        self.forward = ExpertsForward(
            held[0],
            held[1],
            self.gate.epilogue,
            self.gate.interleaved,
            activation,
            self.precision,
            has_bias=self.moe.has_bias,
            is_split=layer.expert_map is not None,
            weights_inputs=layer.apply_router_weight_on_input,
        )
        warm_experts(self.forward, layer, self.dtype, layer.top_k)

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        """vLLM runs the shared experts itself."""
        return self.forward.run(layer, x, topk_weights, topk_ids)
