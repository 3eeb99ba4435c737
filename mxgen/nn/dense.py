"""Turning converted layers back into the ones that they replaced."""

from __future__ import annotations

from typing import Any

import torch

from mxgen.errors import ArgumentError
from mxgen.nn.adapters import set_transposed
from mxgen.nn.conversion import Model
from mxgen.nn.mlp import FusedMLP, _join_weights
from mxgen.nn.offloading import Holder, fetched, find_holders
from mxgen.nn.options import check_model
from mxgen.nn.orientation import rows_first
from mxgen.nn.packed import PARTS, PackedModule
from mxgen.nn.patches import change_class, has_own_forward
from mxgen.nn.plain import is_conv1d
from mxgen.nn.training import TrainingLinear
from mxgen.nn.training_experts import TrainingExperts
from mxgen.nn.unused import pass_unused
from mxgen.ops.cast import dequantize

# What the converters and later calls put on a layer.
_SETTINGS = (
    *("activation", "precision", "compute_dtype", "recipe", "main_grad", "_original_class", "_skip_pattern"),
    *("_packed", "_views", "_awaited", "_settled", "_input_scale_bits", "_gate", "_gate_name", "_casts_rows_alone"),
    "_scale_options",
)


def to_dense(model: Model) -> Model:
    """Gives every converted layer its own class back, in place, and returns the model.

    A packed weight becomes its decoded values, in the layer's dtype and still frozen. Inputs are no longer cast.
    """
    check_model(model)
    converted = PackedModule, TrainingLinear, TrainingExperts, FusedMLP
    classes = {each: _dense_class(name, each) for name, each in model.named_modules() if isinstance(each, converted)}
    holders = find_holders(model)
    for module, cls in classes.items():
        if not isinstance(module, FusedMLP):
            if isinstance(module, PackedModule):
                _decode_weights(module, holders.get(module, []))
            for name in _SETTINGS:
                vars(module).pop(name, None)
        change_class(module, cls)
    for each in model.modules():
        _remove_load_hooks(each)
        if getattr(each, "quantization_method", None) == "mxgen":  # transformers loaded it
            each.hf_quantizer.remove_quantization_config(each)  # type: ignore[operator, union-attr]
    set_transposed(model, [module for module, cls in classes.items() if is_conv1d(cls)], True)
    return model


def _dense_class(name: str, module: Any) -> type[torch.nn.Module]:
    """Also makes the checks, so that an error leaves the model as it was."""
    if not has_own_forward(module):
        raise ArgumentError(
            f"{name or 'model'}: got a layer whose forward was replaced on the instance, expected its class's own or "
            "accelerate's hook; remove the patch first"
        )
    if isinstance(module, PackedModule) and module._awaited:
        module._refuse_partial_weight()
    cls = getattr(module, "_original_class", torch.nn.Linear if isinstance(module, torch.nn.Linear) else None)
    if cls is None:
        raise ArgumentError(
            f"{name or 'model'}: got experts pickled by mxgen 0.1.0, expected ones that know their own class; "
            "load their state dict into a newly converted model"
        )
    return cls


def _remove_load_hooks(module: torch.nn.Module) -> None:
    hooks = module._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if hook in (_join_weights, pass_unused)]:
        del hooks[key]


def _decode_weights(layer: PackedModule, holders: list[Holder]) -> None:
    parameters = layer._parameters
    parts = {name + suffix for name in layer._packed for suffix in PARTS}
    parts.add("input_global_scale")
    with fetched(layer, [name for name in parts if parameters.get(name) is not None], holders):
        dense = {name: dequantize(layer._public(name), dtype=layer.compute_dtype) for name in layer._packed}
        others = {name: parameter for name, parameter in parameters.items() if name not in parts}
        parameters.clear()
        for name, weight in dense.items():  # turning a weight round is its own inverse
            parameters[name] = torch.nn.Parameter(rows_first(layer, weight).contiguous(), requires_grad=False)
        parameters.update(others)
