"""Changing a model's layers in place.

A layer keeps its identity and only changes class, so its hooks, its bias and every reference to it survive.
"""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError, MxgenWarning, checked_flag
from mxgen.formats import FormatLike, checked_precision
from mxgen.nn.experts import PROJECTIONS, Experts, is_experts
from mxgen.nn.linear import Linear
from mxgen.nn.mlp import FusedMLP
from mxgen.nn.offloading import declared_ties, fetched, find_holders
from mxgen.nn.options import activation_format, weight_format
from mxgen.nn.packed import quantize_weight
from mxgen.nn.patches import change_class, check_forward
from mxgen.nn.training import TrainingLinear, checked_recipe
from mxgen.ops.storage import WIDE_DTYPES

Model = TypeVar("Model", bound=torch.nn.Module)
Skip = str | Iterable[str] | Callable[[str, torch.nn.Module], bool] | None


def convert(
    model: Model,
    weight: FormatLike = "mxfp4",
    activation: FormatLike | None = None,
    *,
    skip: Skip = None,
    precision: str = "exact",
    fuse_mlp: bool = False,
) -> Model:
    """Packs the weights of the model's linear layers and Hugging Face experts, in place, and returns the model.

    `skip` names layers to leave alone, as patterns such as "lm_head" or "layers.0.*", or is a function of a layer's
    name and the layer. Also left alone are subclasses of `torch.nn.Linear`, which may use their weight in other ways,
    and layers that share their weight with a module that keeps it, such as an output head tied to the embedding.

    In calls that need no gradient, experts with a known gate run as `mxgen.moe`. With `fuse_mlp`, so do those whose
    `activation` has scales that span rows, and gated MLPs run as two matmuls with the gate in the first. Those that do
    anything else stay as they are without it, and so does the state dict.
    """
    checked_flag("fuse_mlp", fuse_mlp)
    format, activation, precision = weight_format(weight), activation_format(activation), checked_precision(precision)
    layers = _chosen(model, skip, lambda module: _is_plain_linear(module) or is_experts(module))
    chosen = set(map(id, layers))
    kept = {id(p) for module in model.modules() if id(module) not in chosen for p in module.parameters(recurse=False)}
    holders = find_holders(model)
    tied = {id(one) for one, other in declared_ties(model) if id(other) not in chosen} if holders else set()
    layers = [layer for layer in layers if id(layer._parameters.get("weight")) not in kept and id(layer) not in tied]
    _check_layers(model, layers)
    for layer in layers:
        if is_experts(layer):
            with fetched(layer, PROJECTIONS, holders.get(layer, [])):
                Experts.take_over(layer, format, activation, precision)
        else:
            with fetched(layer, ["weight"], holders.get(layer, [])):
                packed, dtype = quantize_weight(layer.weight, format), layer.weight.dtype
                change_class(layer, Linear)
                layer._hold(packed, layer.bias, activation, precision, dtype)
    if fuse_mlp and layers and not _fuse_mlps(model, layers):
        warnings.warn(
            "fuse_mlp has no effect: the model has no gated MLP that can be fused", MxgenWarning, stacklevel=2
        )
    return model


def _fuse_mlps(model: torch.nn.Module, layers: list[Any]) -> bool:
    """Fuses those that `layers` are part of, and says whether there was any."""
    converted, fused = set(map(id, layers)), [layer.fuse() for layer in layers if isinstance(layer, Experts)]
    parents = [each for each in model.modules() if converted & set(map(id, each.children()))]
    for mlp in filter(FusedMLP.can_take_over, parents):
        FusedMLP.take_over(mlp)
    return any(fused) or any(isinstance(each, FusedMLP) for each in parents)


def convert_for_training(
    model: Model, recipe: str = "mxfp8", *, skip: Skip = None, precision: str = "exact", main_grad: bool = False
) -> Model:
    """Makes the model's linear layers run their three matmuls in `recipe`, in place, and returns the model.

    The recipes are "mxfp8", "fp8_block" and "nvfp4". Parameters and the state dict do not change. `skip` is as for
    `convert`, and `precision` as for `mxgen.gemm`. With `main_grad`, each weight's gradient is added into the fp32
    tensor `weight.main_grad`, and not into `weight.grad`.
    """
    checked_flag("main_grad", main_grad)
    recipe, precision = checked_recipe(recipe), checked_precision(precision)
    layers = _chosen(model, skip, _is_plain_linear)
    _check_layers(model, layers)
    for layer in layers:
        change_class(layer, TrainingLinear)
        layer.recipe, layer.precision, layer.main_grad = recipe, precision, main_grad
    return model


def _is_plain_linear(module: torch.nn.Module) -> bool:
    return type(module) in (torch.nn.Linear, TrainingLinear) and "weight" in module._parameters


def _chosen(model: torch.nn.Module, skip: Skip, eligible: Callable[[torch.nn.Module], bool]) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model: got {type(model).__name__}, expected a torch.nn.Module")
    modules = list(model.named_modules(remove_duplicate=False))
    layers = [(name, module) for name, module in modules if eligible(module)]
    if callable(skip):
        skipped = {id(layer) for name, layer in layers if skip(name, layer)}
    else:
        skipped = set()
        skip = () if skip is None else skip
        for pattern in [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip:
            if not isinstance(pattern, str):
                raise ArgumentTypeError(f"skip: got {type(pattern).__name__}, expected layers' names or a function")
            # A pattern matches any run of whole parts of a name, so a block's name covers the layers inside it.
            found = {id(module) for name, module in modules if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}
            if not found:
                examples = ", ".join(repr(name) for name, _ in layers[-3:])
                raise ArgumentError(f"skip: got {pattern!r}, which names no module, expected names such as {examples}")
            skipped |= found
    return list({id(layer): layer for _, layer in layers if id(layer) not in skipped}.values())


def _check_layers(model: torch.nn.Module, layers: list[Any]) -> None:
    """Runs before any layer is changed, so that an error leaves the model as it was."""
    weights = {id(p) for layer in layers for p in layer.parameters(recurse=False)}
    for name, parameter in model.named_parameters():
        if id(parameter) in weights and parameter.dtype not in WIDE_DTYPES:
            raise ArgumentTypeError(f"{name}: got {parameter.dtype}, expected bf16, fp16 or fp32, or its layer in skip")
    names = {id(module): name for name, module in model.named_modules()}
    for layer in layers:
        check_forward(names[id(layer)], layer)
    if not layers:
        warnings.warn("the model is unchanged: it has no torch.nn.Linear left to convert", MxgenWarning, stacklevel=3)
