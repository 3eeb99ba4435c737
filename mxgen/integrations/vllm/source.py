"""The checkpoint that is served: which layers it packs and how, and what its tensors mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from mxgen.checkpoint.layouts import find_entries
from mxgen.checkpoint.quantization_config import QuantizationConfig, config_from
from mxgen.checkpoint.schemes import Scheme, has_known_method
from mxgen.checkpoint.shards import Loaded
from mxgen.errors import ArgumentError
from mxgen.formats import get_format
from mxgen.integrations.vllm.options import AUTO, Options
from mxgen.nn.packed import quantize_weight
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import WIDE_DTYPES

# vLLM writes these over the checkpoint's own `quant_method`.
_RENAMED_METHODS = {"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"}


@dataclass(frozen=True)
class Served:
    """With no `config`, the checkpoint is dense."""

    method: str | None = None
    config: QuantizationConfig | None = None

    def choose(self, names: Sequence[str], options: Options) -> tuple[str, Scheme | None]:
        """Of the names that one layer may have, that which the earliest rule includes, and the layer's scheme."""
        if self.config is None:
            name, scheme = names[0], None if options.skips(names) else Scheme(get_format(options.weight), None, False)
        else:
            schemes = self.config.schemes
            included = (name for rule in schemes.rules for name in names if rule.layers.include(name, ("Linear",)))
            name = next(included, names[0])
            scheme = schemes.of(name)
        if scheme is not None and options.activation != AUTO:
            activation = None if options.activation is None else get_format(options.activation)
            scheme = Scheme(scheme.weight, activation, scheme.calibrated and activation == scheme.activation)
        return name, scheme

    def codes_name(self, scheme: Scheme) -> str:
        return "weight_packed" if self.method == "compressed-tensors" and scheme.weight.element.bits < 8 else "weight"

    def read(
        self, layer: str, parts: Mapping[str, torch.Tensor], scheme: Scheme, device: torch.device
    ) -> tuple[QTensor, torch.Tensor | None]:
        """One whole weight, and any calibrated scale for its input. A dense weight is packed on `device`."""
        name = f"{layer}.weight"
        if self.config is None:
            if parts["weight"].dtype not in WIDE_DTYPES:
                raise ArgumentError(
                    f"{name}: got {parts['weight'].dtype}, expected a quantization_config to explain it"
                )
            return quantize_weight(parts["weight"].to(device), scheme.weight.name), None
        # vLLM's models give the scales of DeepSeek, Mistral and MiniMax either name.
        renamed = {"weight_scale": "weight_scale_inv"} if self.method in ("fp8", "mxfp8") else {}
        stored = Loaded({f"{layer}.{renamed.get(part, part)}": tensor for part, tensor in parts.items()})
        entries = {key: reader() for key, reader in find_entries(stored, self.config).items()}
        weight, input_scale = entries.get(name), entries.get(f"{layer}.input_global_scale")
        if not isinstance(weight, QTensor) or isinstance(input_scale, QTensor):
            raise ArgumentError(f"{name}: got {', '.join(parts)}, expected {scheme.weight.name} as the config says")
        return weight, input_scale


def read_source(section: Mapping[str, Any]) -> Served:
    """From a `quantization_config` as vLLM has it."""
    method = section.get("quant_method") or ""
    if method == "mxgen":
        raise ArgumentError(
            "quant_method: got 'mxgen', mxgen's own layout, which vLLM's models cannot load; expected a checkpoint in "
            "the compressed-tensors layout, or the dense model, to be packed as it loads"
        )
    if isinstance(section.get("quantization"), Mapping):  # hf_quant_config.json
        section, method = section["quantization"], "modelopt"
    method = "modelopt" if method.startswith("modelopt") else _RENAMED_METHODS.get(method, method)
    settings = {**section, "quant_method": method}
    if not has_known_method(settings) or method in ("gptq", "awq"):
        raise ArgumentError(
            f"quant_method: got {method!r}, expected compressed-tensors, fp8, mxfp8, mxfp4, modelopt or quark, "
            "or a dense checkpoint"
        )
    # Each layer's inbox asks for the input scales that the layer uses, and drops the rest.
    return Served(method, replace(config_from(Path("config.json"), [settings]), calibrated=False))
