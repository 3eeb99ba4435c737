"""The entry that says what a packed weight in a state dict is. It is a tensor, so that safetensors carries it."""

from __future__ import annotations

import json

import torch

from mxgen.errors import ArgumentError

VERSION = 1


def write_stamp(format: str, k: int) -> torch.Tensor:
    text = json.dumps({"version": VERSION, "format": format, "k": k})
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def read_stamp(name: str, stamp: torch.Tensor) -> tuple[str, int]:
    """The format's name and K."""
    try:
        fields = json.loads(bytes(stamp.tolist()))
        if fields["version"] == VERSION:
            return str(fields["format"]), int(fields["k"])
    except (ValueError, TypeError, KeyError) as error:
        raise ArgumentError(f"{name}: got unreadable bytes, expected the description that mxgen.nn saves") from error
    raise ArgumentError(f"{name}: got format version {fields['version']}, expected {VERSION}; upgrade mxgen to read it")
