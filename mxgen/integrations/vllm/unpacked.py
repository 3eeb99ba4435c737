"""vLLM's own methods for what mxgen does not pack: dense linear layers, and the KV cache."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod, register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from mxgen.errors import ArgumentError


@register_weight_loader_v2_supported_method
class CheckedDenseLinearMethod(UnquantizedLinearMethod):
    """Adds checks that vLLM leaves out for a quantised model."""

    def create_weights(self, layer: Any, *sizes: Any, weight_loader: Callable[..., None], **rest: Any) -> None:
        name = layer.prefix

        def load(param: Any, loaded_weight: torch.Tensor, *shard: Any, **options: Any) -> None:
            # Some models pass over scales that they do not expect, and the codes would be taken for values.
            if loaded_weight.element_size() == 1:
                raise ArgumentError(f"{name}.weight: got {loaded_weight.dtype}, expected this layer to be dense")
            weight_loader(param, loaded_weight, *shard, **options)

        super().create_weights(layer, *sizes, weight_loader=load, **rest)
        layer.weight.data[:, :1] = math.nan

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight[:, :1].isnan().any():
            raise ArgumentError(f"{layer.prefix}.weight: got rows that are missing or NaN, expected a whole weight")
        super().process_weights_after_loading(layer)


class CacheMethod(BaseKVCacheMethod):
    """A cache that is not quantised passes over the checkpoint's scales, whatever their shape."""

    def create_weights(self, layer: Any) -> None:
        super().create_weights(layer)
        if not is_quantized_kv_cache(layer.kv_cache_dtype):
            for scale in (layer.q_scale, layer.k_scale, layer.v_scale, layer.prob_scale):
                scale.weight_loader = lambda *_: None


def cache_method(config: Any, layer: Any) -> CacheMethod | None:
    """An e5m2 cache has no scales."""
    return None if layer.kv_cache_dtype == "fp8_e5m2" else CacheMethod(config)
