"""The parameters by which vLLM's models hand a layer its tensors, one at a time and in any order."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NoReturn

import torch

from mxgen.checkpoint.schemes import Scheme
from mxgen.errors import ArgumentError
from mxgen.formats import E4M3
from mxgen.integrations.vllm.source import Served
from mxgen.ops.qtensor import QTensor

_SCALES = ("weight_scale", "weight_scale_inv")
_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")
_INPUT_SCALES = ("input_global_scale", "input_scale", "activation_scale")


class Inbox:
    """Keeps the parts of each of a layer's stored weights until that weight is whole."""

    def __init__(self, name: str, source: Served, scheme: Scheme, *, calibrated: bool) -> None:
        self.name, self.source, self.scheme = name, source, scheme
        self.codes = source.codes_name(scheme)
        self.device = torch.get_default_device()
        self._needed: list[tuple[str, ...]] = [(self.codes,)]  # one of each
        if source.config is not None:
            self._needed += [_SCALES] + [_GLOBAL_SCALES] * (scheme.weight.scale == E4M3) + [_INPUT_SCALES] * calibrated
        self._waiting: dict[tuple[str, Hashable], dict[str, torch.Tensor]] = {}
        self._slots: list[str] = []
        self._closed = False

    def open(self, layer: torch.nn.Module, prefix: str, codes: torch.nn.Parameter, loader: Callable[..., Any]) -> None:
        """Gives `layer` a parameter for each part. That of the codes is their final place, and the rest are empty."""
        parts = [part for names in self._needed for part in names] + [*_INPUT_SCALES] * (self.source.config is not None)
        format = self.scheme.weight
        for part in dict.fromkeys(parts):
            slot = codes if part == self.codes else torch.nn.Parameter(torch.empty(0), requires_grad=False)
            vars(slot).update(weight_loader=loader, part=part)
            # Models reorder or transpose what they load by these.
            if part == self.codes or (part in _SCALES and format.group_rows):
                vars(slot).update(output_dim=0, input_dim=1)
            if part in _SCALES and format.scaled_along_k:
                vars(slot).update(quant_method="block")
            layer.register_parameter(prefix + part, slot)
            self._slots.append(prefix + part)

    def add(
        self, name: str, shard: Hashable, part: str, tensor: torch.Tensor
    ) -> tuple[QTensor, torch.Tensor | None] | None:
        """With the last part of the checkpoint's layer `name`, returns its weight and any scale for its input."""
        if self._closed:
            self.refuse_reload()
        if not any(part in names for names in self._needed):
            return None
        parts = self._waiting.setdefault((name, shard), {})
        parts[part] = tensor
        if self._lacking(parts):
            return None
        del self._waiting[name, shard]
        return self.source.read(name, parts, self.scheme, self.device)

    def close(self, layer: torch.nn.Module) -> None:
        """Takes the parameters away again."""
        for (name, _), parts in self._waiting.items():
            got = ", ".join(f"{part} ({tensor.dtype})" for part, tensor in parts.items())
            raise ArgumentError(
                f"{name}: got only {got} in the checkpoint, expected {' or '.join(self._lacking(parts))} too, "
                f"since the config gives it {self.scheme.weight.name}"
            )
        for slot in self._slots:
            delattr(layer, slot)
        self._closed = True

    def keep(self, layer: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
        """Gives `layer` a parameter that nothing may load into."""
        parameter = torch.nn.Parameter(tensor, requires_grad=False)
        vars(parameter).update(weight_loader=self.refuse_reload)
        layer.register_parameter(name, parameter)

    def refuse_reload(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentError(f"{self.name}: got new weights for a layer that mxgen has packed, expected a restart")

    def _lacking(self, parts: dict[str, torch.Tensor]) -> tuple[str, ...]:
        return next((names for names in self._needed if parts.keys().isdisjoint(names)), ())
