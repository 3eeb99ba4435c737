"""Running batches through a dense model, for the mean square of each column that its weights multiply."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mxgen.errors import ArgumentError, ArgumentTypeError, MxgenWarning
from mxgen.nn.experts import gate_function, is_batched
from mxgen.nn.offloading import Holder, find_holders, offloaded_value
from mxgen.nn.orientation import rows_first
from mxgen.nn.packing import weight_names
from mxgen.progress import tracked

Batches = Iterable[Tensor | Mapping[str, Any] | tuple[Any, ...] | list[Any]]
"""Each is the argument of one call of the model, or its keyword arguments, or its positional ones."""


def checked_batches(calibration: Batches) -> list[Any]:
    expected = "expected batches: an iterable of tensors, or of dicts or tuples of the model's arguments"
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise ArgumentTypeError(f"calibration: got {type(calibration).__name__}, {expected}")
    batches = list(calibration)
    if not batches:
        raise ArgumentError(f"calibration: got no batch, {expected}")
    for batch in batches:
        if not isinstance(batch, Tensor | Mapping | tuple | list):
            raise ArgumentTypeError(f"calibration: got a batch of type {type(batch).__name__}, {expected}")
    return batches


def calibrate(model: torch.nn.Module, layers: list[Any], batches: list[Any]) -> dict[tuple[Any, str], Tensor]:
    """The importance, (K,) or (experts, K), for each layer and name of a weight. The model stays as it was."""
    holders, names = find_holders(model), {module: name for name, module in model.named_modules()}
    for layer in layers:
        if layer not in holders and any(weight.is_meta for weight in layer.parameters(recurse=False)):
            raise ArgumentError(f"calibration: got batches, expected None: {names[layer]!r} is on the meta device")
    meters = {(layer, name): _Meter(layer, name) for layer in layers for name in weight_names(layer)}
    with contextlib.ExitStack() as stack:
        for layer in layers:
            own = [meters[layer, name] for name in weight_names(layer)]
            hook = partial(_observe, own, holders.get(layer, []))
            stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        _run(model, batches)

    found, missed = {}, []
    for (layer, name), meter in meters.items():
        means, label = meter.means(), f"{names[layer]}.{name}".lstrip(".")
        if not means.isfinite().all():
            raise ArgumentError(f"calibration: got NaN or Inf in the squared inputs of {label}, expected finite ones")
        reached = means.any(-1, keepdim=True)
        missed += [label] * int((~reached).sum())
        found[layer, name] = torch.where(reached, means, 1)
    if missed:
        warnings.warn(
            f"calibration gave no input to {len(missed)} of the matrices, first in {missed[0]}: "
            "their scale search weights all columns alike",
            MxgenWarning,
            stacklevel=4,
        )
    return found


class _Meter:
    """Adds up the squares of each column of the input of a matrix, or of each matrix of a stack."""

    def __init__(self, layer: Any, name: str) -> None:
        *stack, _, k = rows_first(layer, layer._parameters[name]).shape
        self._sums, self._rows = torch.zeros(*stack, k, device="cpu"), torch.zeros(*stack, 1, device="cpu")

    def add(self, x: Tensor, *matrix: int) -> None:
        rows = x.reshape(-1, x.shape[-1]).float()
        self._sums = self._sums.to(x.device)
        self._sums[matrix] += rows.square().sum(0)
        self._rows[matrix] += len(rows)

    def means(self) -> Tensor:
        return self._sums.cpu() / self._rows.clamp(min=1)


def _run(model: torch.nn.Module, batches: list[Any]) -> None:
    """In eval mode, so that there is no dropout and running statistics stay. Compiled code would skip new hooks."""
    modes, place = {module: module.training for module in model.modules()}, next(model.parameters()).device
    try:
        model.eval()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            for batch in tracked(batches, "Calibrating"):
                args = () if isinstance(batch, Mapping) else (batch,) if isinstance(batch, Tensor) else batch
                kwargs = dict(batch) if isinstance(batch, Mapping) else {}
                if place.type != "meta":  # else accelerate's hooks move them
                    args, kwargs = tree_map_only(Tensor, lambda each: each.to(place), (args, kwargs))
                model(*args, **kwargs)
    finally:
        for module, training in modes.items():
            module.training = training


def _observe(meters: list[_Meter], holders: list[Holder], layer: Any, args: tuple, kwargs: dict, _: object) -> None:
    x, *routing = *args, *kwargs.values()
    if len(meters) == 1:
        return meters[0].add(x)
    # No module gets the input of the experts' second matmul, so the first is computed once more.
    name, gate = weight_names(layer)[0], gate_function(layer)
    weights, biases = (_parameter(layer, each, holders) for each in (name, f"{name}_bias"))
    for expert, rows in enumerate(_rows_by_expert(layer, x, routing, len(weights))):
        rows = rows.to(weights.device, weights.dtype)
        bias = None if biases is None else biases[expert]
        meters[0].add(rows, expert)
        meters[1].add(gate(layer, torch.nn.functional.linear(rows, rows_first(layer, weights[expert]), bias)), expert)


def _rows_by_expert(layer: Any, x: Tensor, routing: list[Tensor], count: int) -> Iterator[Tensor]:
    if is_batched(layer):
        return iter(x.reshape(count, -1, x.shape[-1]))
    return (x[(routing[0] == expert).any(-1)] for expert in range(count))


def _parameter(layer: Any, name: str, holders: list[Holder]) -> Any:
    parameter = getattr(layer, name, None)  # during a call, peft may have it parametrised
    return offloaded_value(layer, name, holders) if parameter is not None and parameter.is_meta else parameter
