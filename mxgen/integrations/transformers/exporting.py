"""A model's state in a layout, and under the names, that transformers and vLLM read without mxgen."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion

from mxgen.checkpoint import writing
from mxgen.checkpoint.fusing import served_together
from mxgen.checkpoint.layouts import read_own
from mxgen.checkpoint.rows import Rows
from mxgen.errors import MxgenWarning
from mxgen.integrations.transformers.conversions import extra_converters, probes, row_numbers
from mxgen.nn.experts import Experts
from mxgen.nn.orientation import rows_first
from mxgen.nn.packed import PARTS, PackedModule
from mxgen.ops.qtensor import FORMATS, QTensor

State = dict[str, torch.Tensor]
Exported = tuple[State, dict[str, Any]]  # the tensors, and their quantization_config


class Weight(NamedTuple):
    layer: str  # the name of its module in the model
    value: QTensor
    scheme: writing.SavedScheme
    input_scale: torch.Tensor | None


def exported(model: Any, schemes: Mapping[str, writing.SavedScheme], state: State) -> Exported | None:
    """None if neither layout can hold every weight exactly. `model` is a copy, which this may change."""
    dense, weights = dict(state), {}
    for name, scheme in schemes.items():
        bits = dense.pop(f"{name}.input_global_scale", None)
        for weight, (format, _) in model.get_submodule(name)._packed.items():
            key, scale = f"{name}.{weight}", None if bits is None else bits.view(torch.float32)
            weights[key] = Weight(name, read_own(state, key), replace(scheme, weight=format), scale)
            for suffix in (*PARTS, "_format"):
                dense.pop(key + suffix, None)
    if model.config.model_type == "gpt_oss":
        return _as_gpt_oss(model, weights, dense)
    # Whatever the model was loaded from, this gives the names of its family's published checkpoints.
    table = [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]
    model._weight_conversions = [*table, *extra_converters(model, table, saving=True)]
    return _as_compressed_tensors(model, weights, dense)


def _as_gpt_oss(model: Any, weights: Mapping[str, Weight], dense: State) -> Exported | None:
    """compressed-tensors has no names for its experts, whose gate and up are interleaved."""
    if not all(writing.fits_gpt_oss(each.value) and each.scheme.activation is None for each in weights.values()):
        return None
    if any(key.endswith(("gate_up_proj", "down_proj")) for key in dense):
        return None
    for key, weight in weights.items():
        dense |= writing.gpt_oss_entries(key, weight.value)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return dense, {"quant_method": "mxfp4", "modules_to_not_convert": kept}


def _as_compressed_tensors(model: Any, weights: Mapping[str, Weight], dense: State) -> Exported | None:
    stored, saved = _stored_weights(model, weights), revert_weight_conversion(model, dense)
    if stored is None or not all(
        key.endswith(".weight") and key not in saved and writing.fits_compressed_tensors(weight.value)
        for key, weight in stored.items()
    ):
        return None
    layers, ignored = {key.removesuffix(".weight"): each for key, each in stored.items()}, _dense_layers(model, saved)
    groups: dict[writing.SavedScheme, set[str]] = {}
    exact: dict[str, float] = {}
    for layer, weight in layers.items():
        saved |= writing.compressed_tensors_entries(layer, weight.value, weight.scheme, weight.input_scale)
        exact |= writing.rounded_multipliers(layer, weight.value, weight.input_scale)
        groups.setdefault(weight.scheme, set()).update((layer, weight.layer))
    _warn_of_readers(model, layers)
    return saved, writing.compressed_tensors_config(groups, ignored, exact)


def _dense_layers(model: Any, saved: State) -> set[str]:
    """By the model's names and by the stored ones. What is a router of its own here may be a linear layer elsewhere."""
    modules = {name: each for name, each in model.named_modules() if not isinstance(each, PackedModule)}
    matrices = {
        key.removesuffix(".weight") for key, value in saved.items() if key.endswith(".weight") and value.ndim == 2
    }
    linear = {name for name, each in modules.items() if isinstance(each, torch.nn.Linear)}
    return linear | {name for name in matrices if not isinstance(modules.get(name), torch.nn.Embedding)}


def _stored_weights(model: Any, weights: Mapping[str, Weight]) -> dict[str, Weight] | None:
    """By their stored names, or None if one is not made of whole rows and blocks. The table joins only siblings."""
    families: dict[object, dict[str, Weight]] = {}
    for key, weight in weights.items():
        kind = weight.layer.rpartition(".")[0], weight.scheme, weight.value.k, weight.value.ndim
        families.setdefault(kind, {})[key] = weight
    stored = {}
    for family in families.values():
        members = list(family.values())
        numbered = probes([each.value.shape for each in members])
        turned = (rows_first(model.get_submodule(each.layer), p) for each, p in zip(members, numbered, strict=True))
        try:
            results = revert_weight_conversion(model, dict(zip(family, turned, strict=True)))
        except Exception:  # an operation that needs the real K
            return None
        rows = Rows([each.value for each in members])
        firsts = [0, *itertools.accumulate(each.value.shape[:-1].numel() for each in members[:-1])]
        for key, result in results.items():
            if key in stored or (numbers := row_numbers(result)) is None:
                return None
            starts = [start for start in firsts if start <= numbers.flatten()[0]]
            owner, value = members[len(starts) - 1], rows.take(numbers)
            row = (numbers.flatten()[0] - starts[-1]) % owner.value.shape[-2]
            if value.format != owner.value.format or row % (FORMATS[value.format].group_rows or 1):
                return None  # it cuts a block
            stored[key] = owner._replace(value=value)
    return stored


def _warn_of_readers(model: Any, layers: Mapping[str, Weight]) -> None:
    """Two of them misread NVFP4 that the layout allows."""
    scales = {name: each.value.global_scale for name, each in layers.items()}
    outer = {name: float(scale.flatten()[0]) for name, scale in scales.items() if scale is not None}
    faults = []
    if any(len({outer[name] for name in siblings}) > 1 for siblings in served_together(outer)):
        faults.append(
            "vLLM gives wrong results, unless it runs with --quantization mxgen, since layers such as q_proj and "
            "k_proj have different global scales; mxgen.from_pretrained(..., weight='nvfp4') packs them under one"
        )
    if any(type(model.get_submodule(layers[name].layer)) is Experts for name in outer):
        faults.append("transformers without mxgen gives wrong results, since it ignores the global scales of experts")
    if faults:
        warnings.warn(f"with this NVFP4 checkpoint, {'. Also, '.join(faults)}", MxgenWarning, stacklevel=6)
