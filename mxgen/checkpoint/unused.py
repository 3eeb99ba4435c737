"""Entries that a publisher's quantiser adds for other runtimes. No model has a place for them."""

from __future__ import annotations

import re

_ENDINGS = (
    r"(?:q|k|v|kv)_(?:scale|global_scale|zero_point)",  # the KV cache and attention
    r"k_proj\.k_bias|v_proj\.v_bias",  # ModelOpt's affine KV cache
    r"(?:q|k|v|qkv)_proj\.output_scale|prob_output_scale",  # Quark's KV cache and attention
    r"(?:q|k|v|kv)_fake_quantizer\.qscale_act",  # Mistral's
    r"input_zero_point",
    r"(?:gate_up|down)_proj_(?:input|activation)_scale",  # stacks of experts find their inputs' scales at each call
)
_UNUSED = re.compile(rf"(?:^|\.)(?:{'|'.join(_ENDINGS)})$")


def is_unused(name: str) -> bool:
    """Of an entry of a quantised checkpoint, or of a pattern that spells out the end of such a name."""
    return _UNUSED.search(name.replace("*", ".")) is not None
