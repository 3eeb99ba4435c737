"""Packing a dense checkpoint's layers as their weights arrive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps

from mxgen.checkpoint.fusing import served_together
from mxgen.errors import ArgumentError
from mxgen.formats import E4M3
from mxgen.integrations.transformers.arrivals import bytes_per_value, hand_over
from mxgen.integrations.transformers.config import AUTO, MxgenConfig
from mxgen.nn.conversion import layers_to_pack, pack_layers
from mxgen.nn.offloading import offloaded_values
from mxgen.nn.orientation import rows_first
from mxgen.nn.packed import PackedModule, quantize_weight
from mxgen.nn.packing import weight_names
from mxgen.ops.cast import quantize
from mxgen.ops.qtensor import FORMATS


class DenseLoad(ConversionOps):
    """Holds a weight only until those that are packed with it have come."""

    def __init__(self, model: Any, config: MxgenConfig) -> None:
        assert config.weight is not None
        self._format, self._precision = config.weight, config.precision
        self._activation = None if config.activation == AUTO else config.activation
        self._options = {"scale_search": config.scale_search, "scale_rounding": config.scale_rounding}
        self._batches = config.calibration
        decides_alone = callable(config.skip) or config.skip == []
        self.layers = layers_to_pack(model, config.skip, () if decides_alone else _spared(model))
        chosen = set(self.layers)
        self._named: dict[str, Any] = {name: layer for name, layer in model.named_modules() if layer in chosen}
        self._sets = {name: [name] for name in self._named}
        if FORMATS[self._format].scale == E4M3 and config.scale_search:
            self._sets |= {name: siblings for siblings in served_together(self._named) for name in siblings}
        self._held: dict[str, torch.Tensor] = {}
        self.missing_keys: set[str] = set()
        self.keys = {key for name in self._named for key in self._keys(name)}
        self.sizes = {
            key: bytes_per_value(self._format, *rows_first(layer, model.get_parameter(key)).shape[-2:])
            for name, layer in self._named.items()
            for key in self._keys(name)
            if self._batches is None
        }

    def convert(self, input_dict: dict[str, Any], *_: Any, **kwargs: Any) -> dict[str, Any]:
        loaded, self.missing_keys = {}, kwargs["missing_keys"]
        for key, value in input_dict.items():
            if key not in self.sizes:
                loaded[key] = value
                continue
            weight, expected = value[0] if isinstance(value, list) else value, kwargs["model"].get_parameter(key).shape
            if weight.shape != expected:
                raise ArgumentError(f"{key}: got shape {tuple(weight.shape)}, expected {tuple(expected)}")
            self._held[key], names = weight, self._sets[key.rpartition(".")[0]]
            if all(part in self._held for name in names for part in self._keys(name)):
                loaded |= self._pack(names)
        return loaded

    def finish(self, model: Any) -> None:
        """Packs the layers that are still dense: for calibration, or as a part of a tensor that transformers splits."""
        dense = {name: layer for name, layer in self._named.items() if not isinstance(layer, PackedModule)}
        outer: dict[Any, torch.Tensor | None] = {}
        for first in dense:
            if len(names := self._sets[first]) > 1 and first == names[0] and dense.keys() >= set(names):
                weights = {f"{name}.weight": dense[name].weight for name in names}
                weights |= offloaded_values(model, [key for key, weight in weights.items() if weight.is_meta])
                outer |= dict.fromkeys((dense[name] for name in names), self._global_scale(weights.values()))
        settings = self._format, self._activation, self._precision, self._options
        pack_layers(model, list(dense.values()), *settings, self._batches, outer)

    def _global_scale(self, weights: Iterable[torch.Tensor]) -> torch.Tensor | None:
        """One for all of them, since other runtimes join such layers."""
        largest = [torch.linalg.vector_norm(weight.detach(), torch.inf).cpu() for weight in weights]
        return quantize(torch.stack(largest), self._format).global_scale

    def _keys(self, name: str) -> list[str]:
        return [f"{name}.{weight}" for weight in weight_names(self._named[name])]

    def _pack(self, names: list[str]) -> dict[str, torch.Tensor]:
        outer = self._global_scale(self._held[f"{name}.weight"] for name in names) if len(names) > 1 else None
        parts: dict[str, torch.Tensor] = {}
        for name in names:
            layer = self._named[name]
            dense = {weight: rows_first(layer, self._held.pop(f"{name}.{weight}")) for weight in weight_names(layer)}
            weights = {key: quantize_weight(each, self._format, outer, **self._options) for key, each in dense.items()}
            layer._scale_options = self._options
            parts |= hand_over(layer, name, weights, self._activation, self._precision, self.missing_keys)
        return parts


def _spared(model: Any) -> Iterator[torch.nn.Module]:
    """Output heads and routers."""
    body = set(model.base_model.modules())
    head = model.get_output_embeddings()
    for module in model.modules():
        if module is head or module not in body:
            yield module
        for key, child in module.named_children():
            if "router" in key or (key in ("gate", "shared_expert_gate") and "experts" in module._modules):
                yield from child.modules()
