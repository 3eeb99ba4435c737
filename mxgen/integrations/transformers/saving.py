"""`save_pretrained` for any model of transformers that holds a packed layer, however it came by it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import torch
import transformers

from mxgen.checkpoint.writing import SavedScheme
from mxgen.errors import ArgumentError
from mxgen.formats import E4M3
from mxgen.nn.offloading import offloaded_values
from mxgen.nn.packed import PackedModule
from mxgen.ops.qtensor import FORMATS

_ABSENT = object()


def install() -> None:
    """A quantizer's hooks reach only the models that it loaded, and not those that `convert` changed in some part."""
    original = transformers.PreTrainedModel.save_pretrained

    @functools.wraps(original)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, PackedModule)}
        ours = getattr(getattr(model.config, "quantization_config", None), "quant_method", None) == "mxgen"
        if not (layers or ours) or getattr(model, "_hf_peft_config_loaded", False):  # the last saves only adapters
            return original(model, *args, **kwargs)
        call = inspect.signature(original).bind(model, *args, **kwargs)
        options, section = call.arguments, _ABSENT
        if layers:
            if options.get("distributed_checkpoint"):
                raise ArgumentError("distributed_checkpoint: got True, expected False for a model with packed layers")
            state = dict(options.get("state_dict") or _whole_state(model))
            options["state_dict"], section = _laid_out(model, layers, state, options.get("save_original_format", True))
            options["save_original_format"] = False
        with replaced(model, "hf_quantizer", None), replaced(model.config, "quantization_config", section):
            return original(*call.args, **call.kwargs)

    transformers.PreTrainedModel.save_pretrained = save_pretrained  # type: ignore[assignment]


@contextlib.contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """A config may be shared with other models, so it is left as it was."""

    def put(value: object) -> None:
        vars(owner).pop(name, None)
        vars(owner).update({} if value is _ABSENT else {name: value})

    before = vars(owner).get(name, _ABSENT)
    put(value)
    try:
        yield
    finally:
        put(before)


def _whole_state(model: Any) -> dict[str, torch.Tensor]:
    """Offloaded weights come to CPU memory. Their ties no longer show, so the declared ones are left out here."""
    state, tied = model.state_dict(), getattr(model, "all_tied_weights_keys", {})
    offloaded = offloaded_values(model, [key for key, value in state.items() if value.is_meta and key not in tied])
    return {key: value for key, value in state.items() if not (value.is_meta and key in tied)} | offloaded


def _laid_out(
    model: Any, layers: Mapping[str, PackedModule], state: dict[str, torch.Tensor], for_others: bool
) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors to save, and their `quantization_config`."""
    if for_others and tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17):
        from mxgen.integrations.transformers.exporting import exported

        if found := exported(model, layers, state):
            return found
    groups: dict[SavedScheme, list[str]] = {}
    for name, layer in layers.items():
        groups.setdefault(scheme_of(layer, next(iter(layer._packed))), []).append(name)
        # Without mxgen, transformers ignores the config and gives absent weights random values. A wrong shape stops it.
        state |= {f"{name}.{weight}": torch.zeros(1, dtype=torch.uint8) for weight in layer._packed}
    described = [asdict(scheme) | {"layers": names} for scheme, names in groups.items()]
    return state, {"quant_method": "mxgen", "groups": described}


def scheme_of(layer: PackedModule, weight: str) -> SavedScheme:
    has_scale = layer._parameters.get("input_global_scale") is not None
    calibrated = has_scale and layer.activation is not None and FORMATS[layer.activation].scale == E4M3
    return SavedScheme(layer._packed[weight][0], layer.activation, calibrated)
