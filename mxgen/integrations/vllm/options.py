"""What the user asks for with `--additional-config '{"mxgen": {...}}'`."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import checked_precision
from mxgen.nn.options import activation_format, weight_format

AUTO = "auto"  # the activations of a quantised checkpoint's config, and no cast for a dense one


@dataclass(frozen=True)
class Options:
    """As for `mxgen.nn.convert`."""

    weight: str = "mxfp4"
    activation: str | None = AUTO
    precision: str = "exact"
    skip: tuple[str, ...] = ()

    def skips(self, names: Iterable[str]) -> bool:
        return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names for pattern in self.skip)


def read_options(given: object, *, quantised: bool) -> Options:
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f'additional_config.mxgen: got {given!r}, expected such as {{"weight": "nvfp4"}}')
    known = ["activation", "precision"] if quantised else [field.name for field in fields(Options)]
    if unknown := [key for key in given if key not in known]:
        raise ArgumentError(
            f"additional_config.mxgen: got {unknown[0]!r}, expected only {', '.join(known)} "
            f"for a {'quantised' if quantised else 'dense'} checkpoint"
        )
    skip = given.get("skip", ())
    skip = [skip] if isinstance(skip, str) else skip
    if not isinstance(skip, list | tuple) or not all(isinstance(pattern, str) for pattern in skip):
        raise ArgumentTypeError(f"skip: got {skip!r}, expected a pattern or a list of them")
    return Options(
        weight_format(given.get("weight", Options.weight)),
        AUTO if given.get("activation", AUTO) == AUTO else activation_format(given["activation"]),
        checked_precision(given.get("precision", Options.precision)),
        tuple(skip),
    )
