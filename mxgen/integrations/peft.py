"""peft on packed layers: an adapter is applied whole, or refused with the cause.

peft's only way to add a kind of layer must be repeated on every config, saved ones included, and never sees a weight
that is not a parameter. So `install` wraps the functions of peft that use a base weight. Each wrapper takes peft's
function first, and changes nothing for layers that are not packed.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer

from mxgen.errors import ArgumentError, MxgenWarning
from mxgen.nn import to_dense
from mxgen.nn.experts import BatchedExperts, Experts
from mxgen.nn.low_rank import LowRank, adding_low_rank
from mxgen.nn.orientation import rows_first
from mxgen.nn.packed import PackedModule
from mxgen.ops.cast import dequantize

Original = Callable[..., Any]

# Methods that call the base layer. Several others compute with `weight.data`, which holds codes.
_METHODS = {
    *("LORA", "ADALORA", "BEFT", "BOFT", "C3A", "FOURIERFT", "GRALORA", "IA3", "LILY", "LOHA", "LOKR", "MISS", "OFT"),
    *("POLY", "PVERA", "RANDLORA", "ROAD", "SHADOW", "UNILORA", "VBLORA", "VERA", "WAVEFT", "XLORA"),
}
_STARTS_FROM_WEIGHT = ("pissa", "olora", "loftq", "corda", "astra", "lora_ga", "mica")


def install() -> None:
    """Runs once in a process. A version of peft that lacks a function gets a warning, and does not stop `convert`."""
    stack_layer, base_tuner = "tuners.lora.layer:ParamWrapper", "tuners.tuners_utils:BaseTuner"
    merger = base_tuner if hasattr(BaseTuner, "_unload_and_optionally_merge") else "tuners.lora:LoraModel"  # in 0.17
    wrappers: list[tuple[str, str, Original]] = [
        (base_tuner, "inject_adapter", _inject),
        (stack_layer, "get_param", _get_stack),
        (stack_layer, "update_layer", _shape_factors),
        (stack_layer, "_activate_lora", _adapt_stack),
        ("tuners.lora.dora:", "dequantize_module_weight", _decode),
        ("utils:ModulesToSaveWrapper", "update", _copy_to_train),
        ("tuners.trainable_tokens:TrainableTokensLayer", "update_layer", _train_tokens),
        (merger, "_unload_and_optionally_merge", _unload),
        (base_tuner, "merge_adapter", _merge),
        ("tuners.lora:Linear", "merge", _merge),
        (stack_layer, "merge", _merge),
        ("tuners.lora:Linear", "unmerge", _unmerge),
        (stack_layer, "unmerge", _unmerge),
    ]
    missing = [f"{place}.{name}" for place, name, wrapper in wrappers if not _wrap(place, name, wrapper)]
    for method in _STARTS_FROM_WEIGHT:  # each version has only some
        _wrap("tuners.lora:LoraLayer", f"{method}_init", functools.partial(_start_from_weight, method))
    if missing:
        warnings.warn(
            f"peft {peft.__version__} lacks {missing[0]}, so on packed layers only plain LoRA of linear layers is sure "
            "to work; use peft 0.22, or call mxgen.nn.to_dense(model) first",
            MxgenWarning,
            stacklevel=2,
        )


def _wrap(place: str, name: str, wrapper: Original) -> bool:
    """Says whether peft has that function."""
    try:
        owner = pkgutil.resolve_name(f"peft.{place}")
        original = getattr(owner, name)
    except (ImportError, AttributeError):
        return False
    setattr(owner, name, _wrapped(original, wrapper))
    return True


def _wrapped(original: Original, wrapper: Original) -> Original:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def _packed_in(module: torch.nn.Module) -> list[PackedModule]:
    return [each for each in module.modules() if isinstance(each, PackedModule)]


def _adapted_in(module: torch.nn.Module) -> list[Any]:
    """peft's layers that have a packed one inside."""
    layers = (each for each in module.modules() if isinstance(each, BaseTunerLayer))
    return [layer for layer in layers if isinstance(layer.get_base_layer(), PackedModule)]


def _stand_in(layer: PackedModule, name: str) -> torch.Tensor:
    """Has the shape, dtype and device of the dense weight, and one element of memory."""
    data = layer.get_parameter(f"{name}_data")
    shape = (*data.shape[:-1], layer._packed[name][1])
    return rows_first(layer, torch.empty((), dtype=layer.compute_dtype, device=data.device).expand(shape))


def _inject(original: Original, tuner: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """peft looks for its targets among the parameters, so packed weights are listed there for that long."""
    layers = _packed_in(model)
    if not layers:
        return original(tuner, model, *args, **kwargs)
    tuner._create_and_replace = _wrapped(tuner._create_and_replace, _check_method)  # each method has its own
    try:
        for layer in layers:
            for name in layer._packed:
                layer._parameters[name] = torch.nn.Parameter(_stand_in(layer, name), requires_grad=False)
        return original(tuner, model, *args, **kwargs)
    finally:
        del tuner._create_and_replace
        _remove_stand_ins(layers)


def _check_method(original: Original, config: Any, adapter_name: str, target: Any, *args: Any, **kwargs: Any) -> Any:
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    method = peft.PeftType(config.peft_type).value
    if isinstance(base, PackedModule) and (method not in _METHODS or getattr(config, "init_weights", None) == "bat"):
        raise ArgumentError(
            f"{kwargs.get('current_key', 'target_modules')}: got a packed layer, expected a dense one for peft's "
            f"{method}; use LoRA, leave the layer out with convert's skip=, or call mxgen.nn.to_dense on it"
        )
    return original(config, adapter_name, target, *args, **kwargs)


def _remove_stand_ins(layers: list[PackedModule]) -> None:
    for layer in layers:
        for name in layer._packed:
            layer._parameters.pop(name, None)


def _is_packed(wrapper: Any) -> bool:
    """Of an adapter made by `target_parameters`, which may also name a bias."""
    base = wrapper.get_base_layer()
    return isinstance(base, PackedModule) and wrapper.parameter_name in base._packed


def _get_stack(original: Original, wrapper: Any) -> torch.Tensor:
    base = wrapper.get_base_layer()
    if not isinstance(base, PackedModule):
        return original(wrapper)
    if not (isinstance(base, Experts) and _is_packed(wrapper)):
        raise ArgumentError(
            f"target_parameters: got {wrapper.parameter_name!r} of a packed {type(base).__name__}, expected a stack "
            "of experts' weights; name a linear layer in target_modules, or leave the layer out with convert's skip="
        )
    return _stand_in(base, wrapper.parameter_name)


def _shape_factors(original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    """Llama 4's dense experts do not say that they are transposed, and its saved adapters are shaped accordingly."""
    if isinstance(wrapper.get_base_layer(), BatchedExperts) and not getattr(wrapper, "_did_swap_in_out_features", True):
        wrapper.in_features, wrapper.out_features = wrapper.out_features, wrapper.in_features
        wrapper._did_swap_in_out_features = True
    return original(wrapper, *args, **kwargs)


@contextlib.contextmanager
def _adapt_stack(original: Original, wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """peft would add each adapter to the stack for the call. Its product is added to the stack's instead."""
    if _is_packed(wrapper):
        _get_stack(original, wrapper)  # refuses what was adapted before it was packed
        terms = [_low_rank(wrapper, name) for name in adapters if name in wrapper.lora_A]
        context = adding_low_rank(wrapper.get_base_layer(), wrapper.parameter_name, terms)
    else:
        context = original(wrapper, adapters)
    with context:
        yield


def _low_rank(wrapper: Any, adapter: str) -> LowRank:
    """peft orders the rows of A by expert, and the columns of B by rank."""
    a, b = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight
    a, b = a.unflatten(0, (wrapper.num_experts, -1)), b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 1, 0)
    a_takes_input = getattr(wrapper, "_did_swap_in_out_features", False) != wrapper.get_base_layer().is_transposed
    return LowRank(a, b, wrapper.scaling[adapter]) if a_takes_input else LowRank(b, a, wrapper.scaling[adapter])


def _decode(original: Original, layer: Any) -> torch.Tensor:
    """DoRA needs the norms of the weight's rows."""
    if not isinstance(layer, PackedModule):
        return original(layer)
    return dequantize(layer._qtensor("weight"), dtype=layer.compute_dtype)


def _copy_to_train(original: Original, wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    """The copy that `modules_to_save` trains is dense. The original stays packed, for when the adapter is off."""
    tied = args[0] if args else kwargs.get("tied_module")
    if tied is None and adapter_name not in wrapper.modules_to_save and _packed_in(wrapper.original_module):
        twin = copy.deepcopy(wrapper.original_module)
        _remove_stand_ins(_packed_in(twin))
        wrapper.modules_to_save[adapter_name] = to_dense(twin)
    return original(wrapper, adapter_name, *args, **kwargs)


def _train_tokens(original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if _adapted_in(layer):
        raise ArgumentError(
            "trainable_token_indices: got a packed layer, expected a dense one; "
            "leave the layer out with convert's skip=, or call mxgen.nn.to_dense on it"
        )
    return original(layer, *args, **kwargs)


def _unload(original: Original, tuner: Any, merge: bool = True, *args: Any, **kwargs: Any) -> Any:
    """Rounding the sum to the layer's format would lose most of a small adapter, so merged layers are dense."""
    if merge and (layers := _adapted_in(tuner)):
        tuner._check_merge_allowed()
        warnings.warn(
            "merging makes the adapted packed layers dense, so that the adapter is kept whole; "
            "mxgen.nn.convert packs them again, and rounds the merged weights",
            MxgenWarning,
            stacklevel=4,
        )
        for layer in layers:
            to_dense(layer)
    return original(tuner, merge, *args, **kwargs)


def _merge(original: Original, module: Any, *args: Any, **kwargs: Any) -> Any:
    if _adapted_in(module):
        raise ArgumentError(
            "merge: got packed weights, expected dense ones, since rounding the sum would lose part of the adapter; "
            "use merge_and_unload(), or call mxgen.nn.to_dense(model) first"
        )
    return original(module, *args, **kwargs)


def _unmerge(original: Original, layer: Any) -> Any:
    if layer.merged and _adapted_in(layer):
        raise ArgumentError(
            "unmerge: got a weight that was packed with the adapter merged in, expected a dense one; "
            "call unmerge_adapter() before mxgen.nn.convert"
        )
    return original(layer)


def _start_from_weight(method: str, original: Original, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if _adapted_in(layer):
        raise ArgumentError(
            f"init_lora_weights: got {method!r}, which needs a dense weight, on a packed layer; "
            "add the adapter to the dense model, then call mxgen.nn.convert"
        )
    return original(layer, *args, **kwargs)
