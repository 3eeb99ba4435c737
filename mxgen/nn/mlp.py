"""A gated MLP that runs its three packed layers as two matmuls."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from mxgen.nn.gates import can_bypass, gate_epilogue, is_gated_mlp
from mxgen.nn.joining import joined, lay_end_to_end
from mxgen.nn.linear import Linear
from mxgen.nn.packed import layer_weight
from mxgen.nn.patches import change_class, has_own_forward
from mxgen.nn.products import Projection, gated_product, needs_gradient, output_dtype
from mxgen.ops.arguments import check_features
from mxgen.ops.operators import define, is_traced, refuse_tangents

_LAYERS = ("gate_proj", "up_proj", "down_proj")


class FusedMLP(torch.nn.Module):
    """Goes before an MLP's own class, whose `forward` serves every call that cannot be fused.

    The layers keep their parameters. That gate's and up's lie end to end only spares a copy, and no result rests on it.
    """

    _original_class: type[torch.nn.Module]

    @staticmethod
    def holds_layers(module: Any) -> bool:
        return all(type(module._modules.get(name)) is Linear for name in _LAYERS)

    @staticmethod
    def can_take_over(module: Any) -> bool:
        return (
            FusedMLP.holds_layers(module)
            and is_gated_mlp(module)
            and has_own_forward(module)
            and gate_epilogue(getattr(module, "act_fn", None)) is not None
        )

    @staticmethod
    def take_over(module: Any) -> None:
        change_class(module, _fused_class(module.__class__))
        module.register_load_state_dict_post_hook(_join_weights)
        _join_weights(module)

    def would_fuse(self, x: Tensor) -> bool:
        """Whether `forward` would call none of its layers."""
        return gate_epilogue(self.act_fn) is not None and _can_fuse(x, *map(self._modules.get, _LAYERS))

    def forward(self, *arguments: Any, **keywords: Any) -> Tensor:
        given = (*arguments, *keywords.values())
        layers: list[Any] = [self._modules.get(name) for name in _LAYERS]
        epilogue = gate_epilogue(self.act_fn)
        if len(given) != 1 or epilogue is None or not _can_fuse(given[0], *layers):
            return super().forward(*arguments, **keywords)
        (x,), (gate, up, down) = given, [layer._projection() for layer in layers]
        check_features(x, gate.weight.k)
        options = epilogue, layers[0].activation, layers[0].precision, output_dtype(x)
        if not is_traced():
            return _multiply(x, gate, up, down, *options)
        refuse_tangents((x, gate.bias, up.bias, down.bias))
        tensors = *_tensors(gate), *_tensors(up), *_tensors(down)
        return _GATED_MLP(x, *tensors, gate.weight.format, down.weight.format, *options)

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), "fused=True")))

    def _apply(self, *arguments: Any, **keywords: Any) -> Any:
        super()._apply(*arguments, **keywords)
        _join_weights(self)
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new, (self._original_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _join_weights(self)


@functools.cache
def _fused_class(original: Any) -> Any:
    """It keeps the name, by which accelerate and transformers pick modules."""
    return type(original.__name__, (FusedMLP, original), {"_original_class": original})


def _new(original: Any) -> FusedMLP:
    """Pickles name this function, and the hook below."""
    return object.__new__(_fused_class(original))


def _join_weights(mlp: Any, *_: object) -> None:
    gate, up = mlp._modules.get("gate_proj"), mlp._modules.get("up_proj")
    if type(gate) is Linear and type(up) is Linear:
        lay_end_to_end(gate, up)


def _can_fuse(x: Any, gate: Any, up: Any, down: Any) -> bool:
    """Asked at each call, since adapters, hooks and other weights may come at any time."""
    if not isinstance(x, Tensor):
        return False
    for layer in (gate, up, down):
        if type(layer) is not Linear or not can_bypass(layer) or _place(layer) != x.device:
            return False
        if layer.activation != gate.activation or layer.precision != gate.precision:
            return False
    return (
        gate._packed["weight"] == up._packed["weight"]
        and gate.out_features == up.out_features == down.in_features
        and gate._casts_input_as(up)
        and not needs_gradient(x, gate._parameters["bias"], up._parameters["bias"], down._parameters["bias"])
    )


def _place(layer: Any) -> torch.device:
    return layer._parameters["weight_data"].device


def _multiply(
    x: Tensor,
    gate: Projection,
    up: Projection,
    down: Projection,
    epilogue: str,
    activation: str | None,
    precision: str,
    dtype: torch.dtype,
) -> Tensor:
    bias = None
    if gate.bias is not None or up.bias is not None:
        rows = gate.weight.data.shape[0]
        with torch._C._DisableAutocast():  # its cat refuses the other 16-bit type
            bias = torch.cat([x.new_zeros(rows) if each.bias is None else each.bias for each in (gate, up)])
    input_scale = gate.input_scale
    if input_scale is not None and up.input_scale is not None:
        # They were loaded equal. A later write in place shows only on the device, and must not go unnoticed.
        input_scale = input_scale.masked_fill(input_scale != up.input_scale, torch.nan)
    both = Projection(joined(gate.weight.as_stored(), up.weight.as_stored()), bias, input_scale)
    return gated_product(x, both, epilogue, down, activation, precision, dtype)


_TENSORS = (
    "Tensor {}_data",
    "Tensor {}_scale",
    "Tensor? {}_global",
    "Tensor? {}_zero",
    "Tensor? {}_bias",
    "Tensor? {}_input_scale",
)


def _tensors(layer: Projection) -> tuple[Tensor | None, ...]:
    weight = layer.weight
    return weight.data, weight.scale, weight.global_scale, weight.zero_point, layer.bias, layer.input_scale


def _real(x: Tensor, *arguments: Any) -> Tensor:
    *tensors, gate_format, down_format, epilogue, activation, precision, dtype = arguments
    layers = []
    for index, (format, k) in enumerate([(gate_format, x.shape[-1])] * 2 + [(down_format, len(tensors[0]))]):
        data, scale, outer, zero_point, bias, input_scale = tensors[index * len(_TENSORS) :][: len(_TENSORS)]
        layers.append(Projection(layer_weight(data, scale, format, outer, k, zero_point), bias, input_scale))
    gate, up, down = layers
    return _multiply(x, gate, up, down, epilogue, activation, precision, dtype)


def _fake(x: Tensor, *arguments: Any) -> Tensor:
    down_data, dtype = arguments[2 * len(_TENSORS)], arguments[-1]
    return x.new_empty((*x.shape[:-1], down_data.shape[0]), dtype=dtype)


# An operator, since only real tensors show whether two weights lie end to end.
_GATED_MLP = define(
    f"gated_mlp(Tensor x, {', '.join(each.format(layer) for layer in ('gate', 'up', 'down') for each in _TENSORS)}, "
    "str gate_format, str down_format, str epilogue, str? activation, str precision, ScalarType dtype) -> Tensor",
    _real,
    _fake,
)
