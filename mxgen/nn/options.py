"""Checks of the options that layers share, made before a model is changed."""

from __future__ import annotations

from typing import Any

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import FormatLike, get_format
from mxgen.ops.storage import format_name
from mxgen.reference.quantizing import check_options
from mxgen.reference.scale_search import check_search


def check_model(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"model: got {type(model).__name__}, expected a torch.nn.Module")


def weight_format(value: FormatLike) -> str:
    found = get_format(value, "weight")
    if found.scale is None:
        raise ArgumentError(f"weight: got {found.name!r}, expected a format with scales, such as 'mxfp4'")
    return format_name(found)


def scale_options(
    format: str, scale_search: bool | None, scale_rounding: str | None, calibrated: bool
) -> dict[str, Any]:
    """The options of `quantize` that choose the scales of weights. A `scale_search` of None follows `calibrated`."""
    scale_search = calibrated if scale_search is None else scale_search
    if calibrated and not (scale_search and get_format(format).search_factors):
        reason = f"{format} has no scale search" if scale_search else "it serves the search, and scale_search is False"
        raise ArgumentError(f"calibration: got batches, expected None: {reason}")
    check_search(get_format(format), scale_search, None)
    check_options(get_format(format), scale_rounding, None, None, False)
    return {"scale_search": scale_search, "scale_rounding": scale_rounding}


def activation_format(value: FormatLike | None) -> str | None:
    if value is None:
        return None
    found = get_format(value, "activation")
    if found.scale is None:
        raise ArgumentError(f"activation: got {found.name!r}, expected a format with scales, or None for no cast")
    return format_name(found)
