"""Changing a model's layers in place.

A layer keeps its identity and only changes class, so its hooks, its bias and every reference to it survive.
"""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError, MxgenWarning, checked_flag
from mxgen.formats import FormatLike, checked_precision
from mxgen.nn.adapters import adapter_modules, set_transposed
from mxgen.nn.calibration import Batches, calibrate, checked_batches
from mxgen.nn.direct_use import kept_in_fp32, read_directly
from mxgen.nn.experts import Experts
from mxgen.nn.mlp import FusedMLP
from mxgen.nn.offloading import declared_ties, fetched, find_holders
from mxgen.nn.options import activation_format, check_model, scale_options, weight_format
from mxgen.nn.orientation import rows_first
from mxgen.nn.packed import quantize_weight
from mxgen.nn.packing import can_pack, take_over, weight_names
from mxgen.nn.patches import change_class, check_forward
from mxgen.nn.plain import is_conv1d, is_plain_linear
from mxgen.nn.report import left_dense
from mxgen.nn.training import TrainingLinear, checked_recipe
from mxgen.nn.training_experts import TrainingExperts, can_train_experts
from mxgen.nn.unused import accept_unused
from mxgen.ops.storage import WIDE_DTYPES
from mxgen.progress import tracked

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
    scale_search: bool | None = None,
    scale_rounding: str | None = None,
    calibration: Batches | None = None,
) -> Model:
    """Packs the weights of the model's linear layers and Hugging Face experts, in place, and returns the model.

    `skip` names layers to leave alone, as patterns such as "lm_head" or "layers.0.*", or is a function of a layer's
    name and the layer. peft's adapters stay as they are. One warning names whatever else stays dense, embeddings
    aside, such as an output head tied to the embedding or a subclass of `torch.nn.Linear` with its own `forward`.

    In calls that need no gradient, experts with a known gate run as `mxgen.moe`. With `fuse_mlp`, so do those whose
    `activation` has scales that span rows, and gated MLPs run as two matmuls with the gate in the first. Those that do
    anything else stay as they are without it, and so does the state dict.

    `scale_search` and `scale_rounding` are those of `mxgen.quantize`, for the weights. `calibration` holds batches,
    each a tensor or a dict or tuple of the model's arguments. They run through the dense model, and the mean square
    of each input column is its importance in the search. By default there is a search only with `calibration`.
    """
    checked_flag("fuse_mlp", fuse_mlp)
    format, activation, precision = weight_format(weight), activation_format(activation), checked_precision(precision)
    options = scale_options(format, scale_search, scale_rounding, calibration is not None)
    batches = None if calibration is None else checked_batches(calibration)
    layers = layers_to_pack(model, skip)
    pack_layers(model, layers, format, activation, precision, options, batches)
    finish_packing(model, layers, fuse_mlp)
    return model


def layers_to_pack(
    model: torch.nn.Module,
    skip: Skip,
    spared: Iterable[torch.nn.Module] = (),
    unfit: Mapping[torch.nn.Module, str] | None = None,
) -> list[Any]:
    """Checks them, and warns of what stays dense outside `skip` and `spared`. `unfit` must, for a given reason."""
    layers, excused = _chosen(model, skip, can_pack)
    excused.update(spared)
    layers = [layer for layer in layers if layer not in excused]
    reasons = _must_stay_dense(model, layers) | dict(unfit or {})
    layers = [layer for layer in layers if layer not in reasons]
    _check_layers(model, layers)
    _report(model, layers, excused, reasons, stacklevel=4)
    return layers


def pack_layers(
    model: torch.nn.Module,
    layers: list[Any],
    format: str,
    activation: str | None,
    precision: str,
    options: Mapping[str, Any] | None = None,
    batches: list[Any] | None = None,
    global_scales: Mapping[Any, torch.Tensor | None] | None = None,
) -> None:
    """`options` come from `scale_options`, and `batches` from `checked_batches`. `global_scales` are by layer."""
    options, importances = dict(options or {}), calibrate(model, layers, batches) if batches and layers else {}
    holders, names = find_holders(model), {module: name for name, module in model.named_modules()}
    set_transposed(model, [layer for layer in layers if is_conv1d(type(layer))], False)
    for layer in tracked(layers, "Packing layers"):
        with fetched(layer, weights := weight_names(layer), holders.get(layer, [])):
            packed = {}
            for name in weights:
                dense = rows_first(layer, layer._parameters[name])
                importance = importances[layer, name].to(dense.device) if importances else None
                outer = (global_scales or {}).get(layer)
                packed[name] = quantize_weight(dense, format, outer, importance=importance, **options)
            take_over(layer, names[layer], packed, activation, precision)
        layer._scale_options = options


def finish_packing(model: torch.nn.Module, layers: list[Any], fuse_mlp: bool) -> None:
    if layers:
        accept_unused(model)
    if fuse_mlp and layers and not _fuse_mlps(model, layers):
        warnings.warn(
            "fuse_mlp has no effect: the model has no gated MLP that can be fused", MxgenWarning, stacklevel=3
        )


def _must_stay_dense(model: torch.nn.Module, layers: list[Any]) -> dict[torch.nn.Module, str]:
    """Those of `layers` whose weight something else needs as a tensor, each with the reason."""
    reasons = read_directly(model) | kept_in_fp32(model)
    chosen = set(layers) - set(reasons)
    kept = {id(p) for module in model.modules() if module not in chosen for p in module.parameters(recurse=False)}
    # Offloading unties parameters, and transformers ties those of a model on the meta device only after loading.
    unloaded = any(parameter.is_meta for parameter in model.parameters())
    tied = {one for one, other in declared_ties(model) if other not in chosen} if unloaded else set()
    shared = [layer for layer in chosen if id(layer._parameters.get("weight")) in kept or layer in tied]
    return reasons | dict.fromkeys(shared, "its weight is shared")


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
    """Makes the model's linear layers and experts run their matmuls in `recipe`, in place, and returns the model.

    The recipes are "mxfp8", "fp8_block" and "nvfp4". Parameters and the state dict do not change. `skip` is as for
    `convert`, and `precision` as for `mxgen.gemm`. With `main_grad`, each weight's gradient is added into the fp32
    tensor `weight.main_grad`, and not into `weight.grad`.
    """
    checked_flag("main_grad", main_grad)
    recipe, precision = checked_recipe(recipe), checked_precision(precision)
    layers, excused = _chosen(model, skip, lambda module: is_plain_linear(module) or can_train_experts(module))
    reasons = read_directly(model)
    layers = [layer for layer in layers if layer not in reasons]
    _check_layers(model, layers)
    _report(model, layers, excused, reasons, stacklevel=3)
    for layer in layers:
        if type(layer) not in (TrainingLinear, TrainingExperts):
            layer._original_class = type(layer)
        change_class(layer, TrainingLinear if isinstance(layer, torch.nn.Linear) else TrainingExperts)
        layer.recipe, layer.precision, layer.main_grad = recipe, precision, main_grad
    return model


def _chosen(
    model: torch.nn.Module, skip: Skip, eligible: Callable[[torch.nn.Module], bool]
) -> tuple[list[Any], set[torch.nn.Module]]:
    """The layers to change, and the modules that are meant to stay: adapters and what `skip` names."""
    check_model(model)
    modules, skipped = list(model.named_modules(remove_duplicate=False)), set(adapter_modules(model))
    layers = [
        (name, each) for name, each in modules if each not in skipped and (eligible(each) or _is_compressed(each))
    ]
    if callable(skip):
        skipped |= {layer for name, layer in layers if skip(name, layer)}
    else:
        skip = () if skip is None else skip
        for pattern in [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else skip:
            if not isinstance(pattern, str):
                raise ArgumentTypeError(f"skip: got {type(pattern).__name__}, expected layers' names or a function")
            # A pattern matches any run of whole parts of a name, so a block's name covers the layers inside it.
            found = {module for name, module in modules if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")}
            if not found:
                examples = ", ".join(repr(name) for name, _ in layers[-3:])
                raise ArgumentError(f"skip: got {pattern!r}, which names no module, expected names such as {examples}")
            skipped |= found
    return list(dict.fromkeys(layer for _, layer in layers if layer not in skipped)), skipped


def _is_compressed(module: torch.nn.Module) -> bool:
    """Whether compressed-tensors, or transformers on its behalf, has made it a quantised layer."""
    scheme = vars(module).get("quantization_scheme")
    if type(scheme).__module__.startswith("compressed_tensors."):
        return isinstance(module, torch.nn.Linear)
    return type(module).__module__ == "transformers.integrations.compressed_tensors"


def _check_layers(model: torch.nn.Module, layers: list[Any]) -> None:
    """Runs before any layer is changed, so that an error leaves the model as it was."""
    names = {module: name for name, module in model.named_modules()}
    for layer in filter(_is_compressed, layers):
        raise ArgumentError(
            f"{names[layer] or 'model'}: got a layer that compressed-tensors has quantised, expected a dense one; "
            "load the checkpoint with mxgen.from_pretrained, which keeps its weights as they are stored"
        )
    weights = {id(p) for layer in layers for p in layer.parameters(recurse=False)}
    for name, parameter in model.named_parameters():
        if id(parameter) in weights and parameter.dtype not in WIDE_DTYPES:
            raise ArgumentTypeError(f"{name}: got {parameter.dtype}, expected bf16, fp16 or fp32, or its layer in skip")
    for layer in layers:
        check_forward(names[layer], layer)


def _report(
    model: torch.nn.Module,
    layers: list[Any],
    excused: set[torch.nn.Module],
    reasons: dict[torch.nn.Module, str],
    stacklevel: int,
) -> None:
    unchanged = None if layers else "the model is unchanged: it has no torch.nn.Linear left to convert"
    if message := "; ".join(filter(None, (unchanged, left_dense(model, {*layers, *excused}, reasons)))):
        warnings.warn(message, MxgenWarning, stacklevel=stacklevel)
