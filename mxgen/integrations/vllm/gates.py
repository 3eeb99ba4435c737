"""The activations of vLLM's experts, as epilogues."""

from __future__ import annotations

from typing import Any

from mxgen.errors import ArgumentError
from mxgen.nn.experts import Gate

_PLAIN = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "gelu_tanh(gate) * up",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


def gate_of(layer: str, config: Any) -> Gate:
    """From a `FusedMoEConfig`."""
    name, limit = config.activation.value, config.swiglu_limit
    if name == "swigluoai":
        return Gate("swiglu_oai", interleaved=True)
    if name == "swiglustep":
        limit = 7.0 if limit is None else float(limit)
        return Gate(f"min(silu(gate), {limit}) * clamp(up, -{limit}, {limit})")
    if name == "silu" and limit is not None:
        return _clamped(float(limit), 1.0, 0.0)
    if name == "swigluoai_uninterleave" and limit is not None:
        alpha = 1.0 if config.swiglu_alpha is None else config.swiglu_alpha
        return _clamped(float(limit), float(alpha), float(config.swiglu_beta or 0))
    if name not in _PLAIN:
        known = ", ".join((*_PLAIN, "swigluoai", "swigluoai_uninterleave with a limit", "swiglustep"))
        raise ArgumentError(f"{layer}: got experts with the activation {name}, expected one of {known}")
    return Gate(_PLAIN[name])


def _clamped(limit: float, alpha: float, beta: float) -> Gate:
    return Gate(f"min(gate, {limit}) * sigmoid({alpha} * min(gate, {limit})) * (clamp(up, -{limit}, {limit}) + {beta})")
