"""Checks of the options that layers share, made before a model is changed."""

from __future__ import annotations

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import FormatLike, get_format


def checked_flag(name: str, value: bool) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name}: got {value!r}, expected True or False")
    return value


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
