"""Packed weights for vLLM's linear layers and output heads."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase

from mxgen.checkpoint.schemes import Scheme
from mxgen.errors import ArgumentError
from mxgen.formats import E4M3, round_up
from mxgen.integrations.vllm.forward import LinearForward, hold
from mxgen.integrations.vllm.inbox import Inbox
from mxgen.integrations.vllm.shard import Shard
from mxgen.integrations.vllm.source import Served
from mxgen.integrations.vllm.warming import warm_linear
from mxgen.ops.cast import dequantize

# vLLM gets the weights of these as their product with an identity matrix, which e4m3 scales would round.
_MULTIPLIED_BY_IDENTITY = (".kv_b_proj", ".indexer.wk")


class MxgenLinearMethod(LinearMethodBase):
    """`names` are those of the checkpoint's layers that make up vLLM's layer `prefix`."""

    forward: LinearForward

    def __init__(
        self, prefix: str, names: list[str], source: Served, scheme: Scheme, precision: str, dummy: bool
    ) -> None:
        cast = scheme.activation
        has_global_scale = cast is not None and cast.scale == E4M3
        if has_global_scale and prefix.endswith(_MULTIPLIED_BY_IDENTITY):
            cast, has_global_scale = None, False
        # Rows are other people's tokens, so none shares its scales with another.
        self.activation = None if cast is None else replace(cast, group_rows=1).name
        self.prefix, self.names, self.precision, self.dummy = prefix, names, precision, dummy
        self.inbox = Inbox(prefix, source, scheme, calibrated=has_global_scale and scheme.calibrated)
        self.input_scales: list[torch.Tensor] = []

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        weight_loader: Callable[..., None],
        **_: object,
    ) -> None:
        """A rank's columns are widened to whole groups of scales, and its inputs are padded to match."""
        format = self.inbox.scheme.weight
        self.k, self.sizes, self.dtype = input_size, output_partition_sizes, params_dtype
        start = layer.tp_rank * input_size_per_partition if input_size_per_partition != input_size else 0
        stop, unit = start + input_size_per_partition, format.group_k or 8 // math.gcd(format.element.bits, 8)
        self.columns = slice(start - start % unit, min(round_up(stop, unit), input_size))
        self.has_first_columns = start == 0
        self.padding = (start - self.columns.start, self.columns.stop - stop)
        self.shard = Shard(format, (sum(output_partition_sizes), self.columns.stop - self.columns.start))
        self.load_rows, self.shard_ids = weight_loader, getattr(layer, "shard_ids", ())
        self.inbox.open(layer, "", self.shard.codes, self.receive)

    def receive(self, param: Any, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
        name = self._name_of(self.shard_ids.index(loaded_shard_id) if loaded_shard_id in self.shard_ids else None)
        whole = self.inbox.add(name, loaded_shard_id, param.part, loaded_weight)
        if whole is None:
            return
        weight, input_scale = whole
        if weight.ndim != 2 or weight.k != self.k:
            raise ArgumentError(f"{name}.weight: got shape {tuple(weight.shape)}, expected (N, {self.k})")
        origins = self._origins(weight.shape[0], loaded_shard_id)
        place = origins.nonzero()[:, 0]
        self.shard.put(name, place, weight, origins[place] - 1, self.columns)
        if input_scale is not None:
            self.input_scales.append(input_scale.max().cpu())

    def _origins(self, rows: int, shard_id: Any) -> torch.Tensor:
        """For each of this rank's rows, its row of a stored weight counting from 1, or 0: vLLM's loader decides."""
        numbers = torch.arange(1, rows + 1, device="cpu")
        origins = torch.nn.Parameter(numbers.new_zeros(sum(self.sizes)), requires_grad=False)
        vars(origins).update(output_dim=0)
        self.load_rows(origins, numbers, *(() if shard_id is None else (shard_id,)))
        return origins.data

    def _name_of(self, index: int | None) -> str:
        if len(self.names) == 1:
            return self.names[0]
        return self.names[index] if index is not None and len(self.names) == len(self.shard_ids) else self.prefix

    def process_weights_after_loading(self, layer: Any) -> None:
        self.inbox.close(layer)
        if not self.dummy:
            self._check_filled(layer)
        weight = self.shard.finish(self.activation, self.precision)
        del self.shard
        if getattr(layer, "is_bmm", False):  # DeepSeek-V4 does not call such a layer, but multiplies by its weight
            self.inbox.keep(layer, "weight", dequantize(weight.as_stored(), dtype=layer.params_dtype))
            return
        held, tensors = hold(weight, self.inbox.codes)
        if self.input_scales:  # the shards read the same input, so the largest calibrated range covers them all
            tensors["input_global_scale"] = torch.stack(self.input_scales).max().view(1).to(weight.device)
        for name, tensor in tensors.items():
            self.inbox.keep(layer, name, tensor)
        self.forward = LinearForward(held, self.activation, self.precision, bool(self.input_scales), self.padding)
        adds_bias = self.has_first_columns and not getattr(layer, "skip_bias_add", False)
        warm_linear(self.forward, layer, self.dtype, getattr(layer, "bias", None) if adds_bias else None)

    def _check_filled(self, layer: Any) -> None:
        """Padding comes last: the rest of a head's vocabulary, or a partition that has no shard."""
        filled = self.shard.filled.split(self.sizes)[: len(self.shard_ids) or None]
        for index, rows in enumerate(filled):
            if not rows[: getattr(layer, "num_org_embeddings_per_partition", None)].all():
                raise ArgumentError(f"{self._name_of(index)}.weight: got none in the checkpoint, expected one")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.forward.run(layer, x, bias)
