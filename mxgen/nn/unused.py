"""Entries that a quantiser adds for other runtimes. A converted model's `load_state_dict` lets them pass."""

from __future__ import annotations

import re
from typing import Any

import torch

_ENDINGS = (
    r"(?:q|k|v|kv)_(?:scale|global_scale|zero_point)",  # the KV cache and attention
    r"k_proj\.k_bias|v_proj\.v_bias",  # ModelOpt's affine KV cache
    r"(?:q|k|v|qkv)_proj\.output_scale|prob_output_scale",  # Quark's KV cache and attention
    r"(?:q|k|v|kv)_fake_quantizer\.qscale_act",  # Mistral's
    r"input_zero_point",
    r"activation_scale",  # `load_checkpoint` gives it as `input_global_scale` too
    r"(?:gate_up|down)_proj_(?:input|activation)_scale",  # stacks of experts find their inputs' scales at each call
)
UNUSED = re.compile(rf"(?:^|\.)(?:{'|'.join(_ENDINGS)})$")


def accept_unused(model: torch.nn.Module) -> None:
    if pass_unused not in model._load_state_dict_post_hooks.values():
        model.register_load_state_dict_post_hook(pass_unused)


def pass_unused(model: torch.nn.Module, keys: Any) -> None:
    """Pickled models name this hook. A parameter that has such a name is loaded, and never comes here."""
    keys.unexpected_keys[:] = [key for key in keys.unexpected_keys if not UNUSED.search(key)]
