"""Which method each of vLLM's layers gets."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxgen.checkpoint.schemes import Scheme
from mxgen.errors import ArgumentError
from mxgen.integrations.vllm.names import before_renaming, shard_names
from mxgen.integrations.vllm.options import Options, read_options
from mxgen.integrations.vllm.source import Served, read_source

_ROUTERS = ("gate", "router", "shared_expert_gate")
_UNUSED = (
    *(".k_proj.k_bias", ".v_proj.v_bias", ".self_attn.prob_output_scale", ".input_zero_point"),
    *(f".{each}_global_scale" for each in "qkv"),
)


class MxgenQuantizationConfig(QuantizationConfig):
    """vLLM builds it with no arguments for a dense checkpoint.

    Every process of vLLM imports this module, so those with layers are imported only when a model is built.
    """

    def __init__(self, section: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.section, self.source = section, Served() if section is None else read_source(section)
        self.mappers: list[Any] = []

    def get_name(self) -> str:
        return "mxgen"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MxgenQuantizationConfig:
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return "mxgen" if user_quant == "mxgen" else None

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        if self.section is not None and hasattr(hf_config, "expert_dtype"):  # DeepSeek-V4 keeps this setting outside
            self.source = read_source({"expert_dtype": hf_config.expert_dtype} | self.section)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if hf_to_vllm_mapper not in self.mappers:
            self.mappers.append(hf_to_vllm_mapper)

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        """Quark's mapper adds its own names to everyone else's."""
        from vllm.model_executor.layers.quantization.quark.quark import QuarkConfig
        from vllm.model_executor.models.utils import WeightsMapper

        return QuarkConfig.get_cache_scale_mapper() | WeightsMapper(orig_to_new_suffix=dict.fromkeys(_UNUSED))

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.attention import Attention, MLAAttention
        from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from mxgen.integrations.vllm.experts import MxgenExpertsMethod
        from mxgen.integrations.vllm.linear import MxgenLinearMethod
        from mxgen.integrations.vllm.unpacked import CheckedDenseLinearMethod, cache_method

        if isinstance(layer, Attention | MLAAttention):
            return None if self.section is None else cache_method(self, layer)
        engine = get_current_vllm_config()
        options = self._options(engine)
        settings = options.precision, engine.load_config.load_format == "dummy"
        if isinstance(layer, RoutedExperts):
            ours = {"w1": layer.ckpt_gate_proj_name, "w2": layer.ckpt_down_proj_name, "w3": layer.ckpt_up_proj_name}
            projections = {shard: name for shard, name in ours.items() if name is not None}
            _, scheme = self._choose(prefix, [[f"{prefix}.0.{name}"] for name in projections.values()], options)
            return scheme and MxgenExpertsMethod(layer, projections, self.source, scheme, *settings)
        if isinstance(layer, ParallelLMHead):
            if self.section is None or getattr(engine.model_config.hf_text_config, "tie_word_embeddings", False):
                return None
            names, scheme = self._choose(prefix, [[prefix, "lm_head"]], options)
            return scheme and MxgenLinearMethod(prefix, names, self.source, scheme, *settings)
        if not isinstance(layer, LinearBase):
            return None
        if isinstance(layer, GateLinear) or prefix.rpartition(".")[2] in _ROUTERS:
            return CheckedDenseLinearMethod()
        names, scheme = self._choose(prefix, shard_names(prefix, self.packed_modules_mapping), options)
        return (
            MxgenLinearMethod(prefix, names, self.source, scheme, *settings) if scheme else CheckedDenseLinearMethod()
        )

    def _options(self, engine: Any) -> Options:
        if self.online_quantization_config is not None:
            raise ArgumentError(
                "--quantization-config: got settings for vLLM's own kernels, expected mxgen's in --additional-config"
            )
        if envs.VLLM_BATCH_INVARIANT:
            raise ArgumentError(
                "VLLM_BATCH_INVARIANT: got 1, expected 0, since mxgen picks kernels by the batch's size"
            )
        return read_options(engine.additional_config.get("mxgen", {}), quantised=self.section is not None)

    def _choose(self, prefix: str, shards: list[list[str]], options: Options) -> tuple[list[str], Scheme | None]:
        """The checkpoint's name for each shard, and the scheme that they must share."""
        chosen = [self.source.choose(before_renaming(names, self.mappers), options) for names in shards]
        # Each row gets its own scales as it loads, so shards may differ in how many rows share one.
        if len({scheme and replace(scheme, weight=replace(scheme.weight, group_rows=1)) for _, scheme in chosen}) > 1:
            got = ", ".join(f"{name} {_described(scheme)}" for name, scheme in chosen)
            raise ArgumentError(f"{prefix}: got {got}, expected one scheme for the layers that vLLM joins")
        return [name for name, _ in chosen], chosen[0][1]


def _described(scheme: Scheme | None) -> str:
    if scheme is None:
        return "dense"
    return f"in {scheme.weight.name}" + (f" by {scheme.activation.name}" if scheme.activation else "")
