"""Checks of the options that layers share, made before a model is changed."""

from __future__ import annotations

from mxgen.errors import ArgumentError
from mxgen.formats import FormatLike, get_format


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
