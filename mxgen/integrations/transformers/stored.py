"""Loading a quantised checkpoint's weights as they are stored, under the names that the model has for them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from mxgen.checkpoint.layouts import Reader
from mxgen.checkpoint.rows import Rows
from mxgen.checkpoint.schemes import Schemes
from mxgen.errors import ArgumentError
from mxgen.integrations.transformers.arrivals import bytes_per_value, hand_over
from mxgen.integrations.transformers.config import AUTO, MxgenConfig
from mxgen.integrations.transformers.conversions import only_transposes, probes, row_numbers
from mxgen.nn.conversion import layers_to_pack
from mxgen.nn.direct_use import kept_in_fp32
from mxgen.nn.orientation import rows_first
from mxgen.nn.packing import can_pack, weight_names
from mxgen.ops.cast import dequantize
from mxgen.ops.qtensor import FORMATS, QTensor

_PATTERN = "mxgen_stored_weights"


class StoredEntry(NamedTuple):
    name: str  # in the checkpoint
    renamed: str  # after the table's renamings
    pattern: str  # that of the table's converter which takes it, if any
    value: Any  # a QTensor or a tensor


@dataclass
class Origin:
    """The entries that the table makes into the parameter `target`, and into others if it splits them."""

    target: str
    converter: WeightConverter | None
    rows_first: bool
    entries: list[StoredEntry] = field(default_factory=list)
    input_scales: list[Any] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of all their tensors, after the table's renamings

    def convert(self, model: Any, tensors: Iterable[Callable[[], torch.Tensor]]) -> dict[str, torch.Tensor]:
        """What the table makes of dense stand-ins for the entries."""
        if self.converter is None:
            return {self.target: next(iter(tensors))()}
        converter: Any = copy.deepcopy(self.converter)
        for entry, tensor in zip(self.entries, tensors, strict=True):
            converter.add_tensor(self.target, entry.name, entry.pattern, tensor)
        results = converter.convert(self.target, model=model, config=model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

    def rows(self, model: Any, layers: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """The stored rows that each parameter consists of, or nothing unless all are whole rows of one format."""
        values = [entry.value for entry in self.entries]
        if len({(getattr(value, "format", None), value.shape[-1]) for value in values}) > 1:
            return {}
        try:
            results = self.convert(model, (each.clone for each in probes([value.shape for value in values])))
        except Exception:  # an operation that needs the real K
            return {}
        found = {}
        for key, result in results.items():
            if (layer := layers.get(key)) is not None:
                rows = row_numbers(result if self.rows_first else rows_first(layer, result))
                if rows is not None:
                    found[key] = rows
        return found if len(found) == len(results) else {}


class StoredLoad(WeightConverter):
    """Goes first in the model's table, and takes every tensor of a quantised weight away from the rest of it.

    A weight that its module cannot hold packed is decoded, and goes through the table as a dense one.
    """

    def __init__(self, model: Any, config: MxgenConfig, schemes: Schemes, origins: Mapping[str, Origin]) -> None:
        super().__init__(_PATTERN, _PATTERN, [None])  # type: ignore[list-item]
        self.force_cpu = True  # the loader then moves what `convert` returns to its device
        self._targets = {key: target for target, origin in origins.items() for key in origin.keys}
        self.missing_keys: set[str] = set()
        self._config, self._schemes, self._origins = config, schemes, dict(origins)
        self._names = {module: name for name, module in model.named_modules()}
        self._held: dict[str, QTensor] = {}
        self._owners = {
            f"{name}.{weight}": layer
            for layer, name in self._names.items()
            if can_pack(layer)
            for weight in weight_names(layer)
        }
        self._wide = kept_in_fp32(model)
        self._plan(model)

    def _plan(self, model: Any) -> None:
        whole: dict[str, Origin] = {}
        for origin in self._origins.values():
            for key, rows in origin.rows(model, self._owners).items():
                shape = rows_first(self._owners[key], model.get_parameter(key)).shape
                _check_shape(key, (*rows.shape, origin.entries[0].value.shape[-1]), shape)
                whole[key] = origin
        stored = {model.get_submodule(key.rpartition(".")[0]) for key in (*self._origins, *whole)}
        self._activations = {}
        for layer in stored:
            keys = [f"{self._names[layer]}.{weight}" for weight in weight_names(layer)] if can_pack(layer) else []
            if keys and all(key in whole for key in keys):
                activations = {self._activation(layer, entry) for key in keys for entry in whole[key].entries}
                if len(activations) == 1:
                    self._activations[layer] = activations.pop()
        unfit = {layer: "decoded, since it cannot be held as it is stored" for layer in stored - set(self._activations)}
        self.layers = layers_to_pack(model, self._config.skip, set(self._names) - stored, unfit)
        chosen = set(self.layers)
        self.sizes = {
            key: bytes_per_value(origin.entries[0].value.format, *origin.entries[0].value.shape[-2:])
            for key, origin in whole.items()
            if self._owners[key] in chosen
        }

    def _activation(self, layer: Any, entry: StoredEntry) -> str | None:
        """Configs name layers as the checkpoint does, or as the model does."""
        classes = {"Linear", *(cls.__name__ for cls in type(layer).__mro__)}
        names = [name.removesuffix(".weight") for name in (entry.name, entry.renamed)] + [self._names[layer]]
        if self._config.activation != AUTO:
            return self._config.activation
        for name in names:
            if scheme := self._schemes.of(name, classes):
                return None if scheme.activation is None else scheme.activation.name
        if self._schemes.rules:
            raise ArgumentError(f"{entry.name}: got a quantised weight, expected a dense one as the config says")
        return None

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self._targets.get(source_key)
        return (source_key, None) if target is None else (target, _PATTERN)

    def __deepcopy__(self, memo: object) -> StoredLoad:
        """The loader copies a converter for each tensor."""
        return self

    def add_tensor(self, *_: object) -> None:
        """The origins have the tensors already, mapped from the files."""

    def convert(self, layer_name: str, model: Any = None, *_: Any, **kwargs: Any) -> dict[str, torch.Tensor]:  # type: ignore[override]
        origin, self.missing_keys = self._origins.pop(layer_name), kwargs["loading_info"].missing_keys
        values = [entry.value for entry in origin.entries]
        rows = origin.rows(model, self._owners)
        loaded = {} if rows and rows.keys() <= self.sizes.keys() else self._decoded(model, origin)
        stored_rows = Rows(values) if rows and origin.converter is not None else None
        for key in rows.keys() & self.sizes.keys():
            self._held[key] = values[0] if stored_rows is None else stored_rows.take(rows[key])
            loaded.pop(key, None)
            loaded |= self._pack_if_whole(self._owners[key], origin.input_scales)
        return loaded

    def _pack_if_whole(self, layer: Any, input_scales: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        name = self._names[layer]
        if not all(f"{name}.{weight}" in self._held for weight in weight_names(layer)):
            return {}
        weights = {weight: self._held.pop(f"{name}.{weight}") for weight in weight_names(layer)}
        # Joined layers read the same input, so the largest calibrated range covers them all.
        scale = (
            torch.stack([each.max() for each in input_scales]).max() if input_scales and "weight" in weights else None
        )
        activation = self._activations[layer]
        return hand_over(layer, name, weights, activation, self._config.precision, self.missing_keys, scale)

    def _decoded(self, model: Any, origin: Origin) -> dict[str, torch.Tensor]:
        wide = model.get_submodule(origin.target.rpartition(".")[0]) in self._wide
        dtype = torch.float32 if wide else model.get_parameter_or_buffer(origin.target).dtype
        loaded = origin.convert(model, (functools.partial(_values, entry.value, dtype) for entry in origin.entries))
        for key, value in loaded.items():
            turned = origin.rows_first and key in self._owners
            loaded[key] = (rows_first(self._owners[key], value) if turned else value).contiguous()
            _check_shape(key, loaded[key].shape, model.get_parameter_or_buffer(key).shape)
        return loaded


def _values(value: QTensor | torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return dequantize(value, dtype=dtype) if isinstance(value, QTensor) else value.to(dtype)


def _check_shape(key: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(shape) != tuple(expected):
        raise ArgumentError(f"{key}: got shape {tuple(shape)} in the checkpoint, expected {tuple(expected)}")


def _turned(stack: Any, converter: Any, shape: torch.Size) -> QTensor | None:
    """What a converter that only transposes makes of a quantised stack, if its groups allow that."""
    if not isinstance(stack, QTensor):
        return None
    if converter.operations[0].check_dims and stack.shape == shape:
        return stack
    format = FORMATS[stack.format]
    square = (
        format.element.bits == 8
        and not format.zero_point
        and format.group_rows == format.group_k
        and stack.global_scale is None
    )
    return QTensor(stack.data.mT, stack.scale.mT, stack.format) if square else None


def find_origins(model: Any, entries: Mapping[str, Reader], table: Sequence[Any]) -> dict[str, Origin]:
    """Those that have a quantised entry, by target. Entries that the model has no place for are not read."""
    renamings = [each for each in table if isinstance(each, WeightRenaming)]
    converters = [each for each in table if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix

    def renamed(key: str) -> str:
        return rename_source_key(key, renamings, [])[0]

    origins: dict[str, Origin] = {}
    for name in sorted(entries, key=dot_natural_key):
        reader = entries[name]
        target, pattern = rename_source_key(name, renamings, [] if reader.rows_first else converters, prefix, state)
        if target not in state:  # as the loader does, for a checkpoint with the model's own names
            target, pattern = rename_source_key(name, [], [], prefix, state)
        if target in state:
            value, converter = reader(), by_pattern.get(pattern or "")
            if only_transposes(converter) and (turned := _turned(value, converter, state[target].shape)):
                value, converter = turned, None
            rows_come_first = reader.rows_first or (reader.linear and converter is None)
            origin = origins.setdefault(target, Origin(target, converter, rows_come_first))
            origin.entries.append(StoredEntry(name, renamed(name), pattern or "", value))
            origin.keys += map(renamed, reader.keys)
            if scale := entries.get(name.removesuffix("weight") + "input_global_scale"):
                origin.input_scales.append(scale())
                origin.keys += map(renamed, scale.keys)
    return {key: each for key, each in origins.items() if any(isinstance(e.value, QTensor) for e in each.entries)}
