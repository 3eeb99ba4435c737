"""The entry that says what a packed weight in a state dict is. It is a tensor, so that safetensors carries it."""

from __future__ import annotations

import json
from typing import NamedTuple

import torch

from mxgen.errors import ArgumentError
from mxgen.formats import E4M3, get_format

VERSION = 1


class Stamp(NamedTuple):
    format: str
    k: int
    global_scale: bool  # saved beside the weight; always, with e4m3 scales
    input_scale: bool  # the layer's calibrated input_global_scale


def _needs_global_scale(format: str) -> bool:
    return get_format(format).scale == E4M3


def write_stamp(stamp: Stamp) -> torch.Tensor:
    fields = {"version": VERSION, "format": stamp.format, "k": stamp.k}
    optional = (stamp.global_scale and not _needs_global_scale(stamp.format)) + 2 * stamp.input_scale
    # torch.distributed.checkpoint reads a saved stamp into this tensor, so its length may depend only on the format
    # and K. The digit for optional parts, under an empty key, takes exactly the room of the spaces.
    text = json.dumps(fields | {"": optional}, separators=(",", ":")) if optional else json.dumps(fields)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def read_stamp(name: str, stamp: torch.Tensor) -> Stamp:
    try:
        fields = json.loads(bytes(stamp.tolist()))
        if fields["version"] == VERSION:
            format, optional = str(fields["format"]), fields.get("", 0)
            return Stamp(format, int(fields["k"]), _needs_global_scale(format) or bool(optional & 1), optional > 1)
    except (ValueError, TypeError, KeyError) as error:
        raise ArgumentError(f"{name}: got unreadable bytes, expected the description that mxgen.nn saves") from error
    raise ArgumentError(f"{name}: got format version {fields['version']}, expected {VERSION}; upgrade mxgen to read it")
