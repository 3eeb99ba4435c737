"""Checks of the options that layers share, made before a model is changed."""

from __future__ import annotations

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import FormatLike, get_format


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model: got {type(model).__name__}, expected a torch.nn.Module")


def weight_format(value: FormatLike) -> str:
    found = get_format(value, "weight")
    if found.scale is None:
        raise ArgumentError(f"weight: got {found.name!r}, expected a format with scales, such as 'mxfp4'")
    return found.name


def activation_format(value: FormatLike | None) -> str | None:
    if value is None:
        return None
    found = get_format(value, "activation")
    if found.scale is None:
        raise ArgumentError(f"activation: got {found.name!r}, expected a format with scales, or None for no cast")
    return found.name
