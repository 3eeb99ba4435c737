"""Recognising a gated MLP and its activation. Whatever is not known to be the same arithmetic is not recognised."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch.nn.modules import module as torch_module

from mxgen.nn.patches import runs_own_forward

_PARTS = ("gate_proj", "up_proj", "down_proj", "act_fn")
_GELU_TANH = "gelu_tanh(gate) * up"

# By name, so that transformers is not imported. A subclass has another name.
_EPILOGUES = {
    "torch.nn.modules.activation.SiLU": "swiglu",
    "torch.nn.modules.activation.ReLU": "relu(gate) * up",
    "transformers.activations.SiLUActivation": "swiglu",
    "transformers.activations.GELUActivation": "geglu",
    "transformers.activations.GELUTanh": _GELU_TANH,
    "transformers.activations.PytorchGELUTanh": _GELU_TANH,
    "transformers.activations.NewGELUActivation": _GELU_TANH,
}
_GELU_EPILOGUES = {"none": "geglu", "tanh": _GELU_TANH}


def full_name(definition: Any) -> str:
    return f"{definition.__module__}.{definition.__qualname__}"


def gate_epilogue(act_fn: Any) -> str | None:
    """The epilogue that gives `act_fn(gate) * up`, if there is one."""
    if act_fn is torch.nn.functional.silu:
        return "swiglu"
    if not isinstance(act_fn, torch.nn.Module) or not can_bypass(act_fn):
        return None
    if type(act_fn) is torch.nn.GELU:
        return _GELU_EPILOGUES.get(act_fn.approximate)
    return _EPILOGUES.get(full_name(type(act_fn)))


def can_bypass(module: torch.nn.Module) -> bool:
    """Whether a call would run its class's `forward` and nothing else."""
    if module._forward_hooks or module._forward_pre_hooks:
        return False
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    return runs_own_forward(module)


def is_gated_mlp(module: torch.nn.Module) -> bool:
    """Whether its class's `forward` is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, in any state of the module.

    Code that uses no other name can reach no setting and no function, so one run on symbols shows all that it does.
    """
    forward = type(module).forward
    if not isinstance(forward, FunctionType) or type(module).__call__ is not torch.nn.Module.__call__:
        return False
    code = forward.__code__
    if set(code.co_names) != set(_PARTS) or code.co_freevars or code.co_argcount != 2 or code.co_kwonlyargcount:
        return False
    parts: Any = SimpleNamespace(**{name: _applying(name) for name in _PARTS})
    x = _Symbol("x")
    try:
        result = forward(parts, x)
    except (TypeError, AttributeError, NameError):
        return False
    expected = parts.down_proj(parts.act_fn(parts.gate_proj(x)) * parts.up_proj(x))
    return isinstance(result, _Symbol) and result.text == expected.text


class _Symbol:
    """A value that can only be passed on, or multiplied by another."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: _Symbol) -> _Symbol:
        return _Symbol("({} * {})".format(*sorted((self.text, other.text))))

    def _refuse(self, *_: object) -> bool:
        raise TypeError("a symbol has no value to branch on")

    __bool__ = __eq__ = _refuse


def _applying(name: str) -> Callable[[_Symbol], _Symbol]:
    return lambda x: _Symbol(f"{name}({x.text})")
