"""`save_pretrained` for any model of transformers that holds a packed layer, however it came by it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import transformers

from mxgen.checkpoint.quantization_config import find_section
from mxgen.checkpoint.writing import SavedScheme
from mxgen.errors import ArgumentError
from mxgen.formats import E4M3
from mxgen.nn.offloading import offloaded_values
from mxgen.nn.packed import PackedModule
from mxgen.ops.qtensor import FORMATS


def install() -> None:
    """A quantizer's hooks reach only the models that it loaded, and not those that `convert` changed in some part."""
    original = transformers.PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, PackedModule)}
        ours = getattr(getattr(model.config, "quantization_config", None), "quant_method", None) == "mxgen"
        if not (layers or ours) or getattr(model, "_hf_peft_config_loaded", False):  # the last saves only adapters
            return original(model, *args, **kwargs)
        return _save(original, inspect.signature(original).bind(model, *args, **kwargs), layers)

    transformers.PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[assignment]


def _save(original: Callable[..., Any], call: inspect.BoundArguments, layers: Mapping[str, PackedModule]) -> Any:
    model, options = call.args[0], call.arguments
    # Copies, since a config may be shared with other models.
    stand_in = options[next(iter(options))] = copy.copy(model)
    stand_in.hf_quantizer, stand_in.config = None, copy.copy(model.config)
    vars(stand_in.config).pop("quantization_config", None)
    if not layers:
        return original(*call.args, **call.kwargs)
    if options.get("distributed_checkpoint"):
        raise ArgumentError("distributed_checkpoint: got True, expected False for a model with packed layers")
    folder, variant = Path(options["save_directory"]), options.get("variant")
    shares_config = variant is not None and bool(_entry_files(folder, None))
    if shares_config and (find_section(folder) or any(layer.activation for layer in layers.values())):
        raise ArgumentError(
            f"variant: got {variant!r} beside the weights in {folder}, expected a folder of its own: "
            "one config.json cannot describe both"
        )
    wrapped = any(".base_layer." in f"{name}." for name in layers)
    for_others = options.get("save_original_format", True) and not (shares_config or wrapped)
    state, section = _laid_out(stand_in, layers, dict(options.get("state_dict") or _whole_state(model)), for_others)
    if wrapped:  # transformers has no such names, so no placeholder would stop it. A config with no method does
        del section["quant_method"]
    if not shares_config:
        stand_in.config.quantization_config = section
    options |= {"state_dict": state, "save_original_format": False}
    before = _entry_files(folder, variant)
    result = original(*call.args, **call.kwargs)
    after = _entry_files(folder, variant)
    for file in after if after != before else ():  # one of an earlier save would be read under this config
        if after[file] == before.get(file):
            file.unlink()
    return result


def _entry_files(folder: Path, variant: str | None) -> dict[Path, int]:
    """The files that loaders start from, each with the time of its last change."""
    part = "" if variant is None else f".{variant}"
    files = folder / f"model{part}.safetensors", folder / f"model.safetensors.index{part}.json"
    return {file: file.stat().st_mtime_ns for file in files if file.is_file()}


def _whole_state(model: Any) -> dict[str, torch.Tensor]:
    """Offloaded weights come to CPU memory. Their ties no longer show, so the declared ones are left out here."""
    state, tied = model.state_dict(), getattr(model, "all_tied_weights_keys", {})
    offloaded = offloaded_values(model, [key for key, value in state.items() if value.is_meta and key not in tied])
    return {key: value for key, value in state.items() if not (value.is_meta and key in tied)} | offloaded


def _laid_out(
    model: Any, layers: Mapping[str, PackedModule], state: dict[str, torch.Tensor], for_others: bool
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors to save, and their `quantization_config`."""
    schemes = {name: _scheme(layer) for name, layer in layers.items()}
    if for_others and tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17):
        from mxgen.integrations.transformers.exporting import exported

        if found := exported(model, schemes, state):
            return found
    groups: dict[SavedScheme, list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault(schemes[name], []).append(name)
        # Without mxgen, transformers ignores the config and gives absent weights random values. A wrong shape stops it.
        state |= {f"{name}.{weight}": torch.zeros(1, dtype=torch.uint8) for weight in layer._packed}
    described = [asdict(scheme) | {"layers": names} for scheme, names in groups.items()]
    return state, {"quant_method": "mxgen", "groups": described}


def _scheme(layer: PackedModule) -> SavedScheme:
    has_scale = layer._parameters.get("input_global_scale") is not None
    calibrated = has_scale and layer.activation is not None and FORMATS[layer.activation].scale == E4M3
    return SavedScheme(next(iter(layer._packed.values()))[0], layer.activation, calibrated)
