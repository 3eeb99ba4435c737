"""Models that compute with a layer's weight and do not call the layer, which a packed weight cannot serve."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves

from mxgen.errors import ArgumentTypeError
from mxgen.nn.gates import full_name
from mxgen.nn.packed import PackedModule, PackedWeight
from mxgen.ops.operators import is_traced

# Modules that do so in every call, and the layer that each reads.
_READERS = {
    "transformers.models.falcon_mamba.modeling_falcon_mamba.FalconMambaMixer": "dt_proj",
    "transformers.models.jamba.modeling_jamba.JambaMambaMixer": "dt_proj",
    "transformers.models.longcat_flash.modeling_longcat_flash.LongcatFlashTopkRouter": "classifier",
    "transformers.models.mamba.modeling_mamba.MambaMixer": "dt_proj",
}


def read_directly(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The layers that are known to be used so, inside an adapter or not, each with that reason to stay dense."""
    found: dict[torch.nn.Module, str] = {}
    for module in model.modules():
        if (layer := module._modules.get(_READERS.get(full_name(type(module)), ""))) is not None:
            found |= dict.fromkeys(layer.modules(), "its weight is used directly")
    return found


def kept_in_fp32(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """Layers whose results transformers knows to overflow the model's dtype. Models ask a weight for that dtype."""
    found: dict[torch.nn.Module, str] = {}
    for module in (each for each in model.modules() if hasattr(each, "_get_dtype_plan")):
        dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), None)
        if plan := module._get_dtype_plan(dtype):  # type: ignore[operator]
            layers = [each for name, each in module.named_modules() if any(f".{part}." in f".{name}." for part in plan)]
            found |= dict.fromkeys(layers, "the model keeps it in fp32")
    return found


def public_weight(layer: PackedModule, name: str) -> PackedWeight:
    """The weight as a layer shows it. If `convert` gave the layer a pattern, its errors say what to skip."""
    weight = layer._public(name)
    if not is_traced() and (pattern := vars(layer).get("_skip_pattern")):
        weight.__class__ = NamedWeight
        vars(weight)["_skip_pattern"] = pattern
    return weight


class NamedWeight(PackedWeight):
    _skip_pattern: str

    def _advice(self, use: str) -> str:
        return (
            f"{use}: got a packed weight, expected a tensor; if the model uses this weight directly, "
            f"convert it with skip={self._skip_pattern!r}, and else call the layer or use mxgen.dequantize"
        )

    def _refuse_arithmetic(self, *_: object) -> NoReturn:
        raise ArgumentTypeError(self._advice("arithmetic"))

    __matmul__ = __rmatmul__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __pow__ = _refuse_arithmetic
    __add__ = __radd__ = __sub__ = __rsub__ = __neg__ = _refuse_arithmetic

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or not hasattr(torch.Tensor, name):
                raise
            raise AttributeError(self._advice(f"weight.{name}")) from None  # of this type, for hasattr

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        if any(isinstance(each, torch.dtype | torch.Tensor) for each in (*arguments, *keywords.values())):
            raise ArgumentTypeError(self._advice("weight.to"))
        return super().to(*arguments, **keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> NoReturn:
        weight = next(each for each in tree_leaves((arguments, keywords)) if isinstance(each, cls))
        raise ArgumentTypeError(weight._advice(getattr(function, "__name__", str(function))))
