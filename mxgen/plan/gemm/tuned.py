"""Measured tile choices: the user's own from `mxgen tune`, then those that ship with mxgen."""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
import warnings
from collections.abc import Mapping
from pathlib import Path

from mxgen import places
from mxgen.errors import MxgenError, MxgenWarning
from mxgen.plan.gemm.config import Tiling
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import Machine

VERSION = 1
COLUMN_MAJOR = " column-major-scales"  # in a key: A's scales lie as torch's scaled_mm wants them
SHIPPED_FILE = Path(__file__).with_name("tuned.json")
user_file = places.tuning_file


class TuningFileError(MxgenError, ValueError):
    """A tuning file is damaged, has another version, or cannot be read or written."""


def _recipe_key(problem: Problem, machine: Machine) -> str:
    chip = f"{machine.target.name} sms={machine.sms}{' portable' * machine.portable}"
    operands = f"{problem.a.format.name} by {problem.w.format.name}"
    return f"{chip} {operands} {problem.precision} out={problem.out.number.bits}"


def key_for(problem: Problem, machine: Machine) -> str:
    """Names the calls that share one choice."""
    groups = f" {problem.grouping}-groups={problem.groups}" * (problem.groups > 1 or problem.grouping != "batch")
    layout = COLUMN_MAJOR * (problem.a.scale.column_stride > 1 and not problem.a.swizzled)
    return f"{_recipe_key(problem, machine)}{layout}{groups} n={problem.n} k={problem.k} m<={_bucket(problem.m)}"


def for_recipe(problem: Problem, machine: Machine) -> list[Tiling]:
    """The measured choices for this recipe at any size."""
    if problem.batch_invariant or problem.tile is not None:
        return []
    prefix = _recipe_key(problem, machine) + " "
    return [tiling for key, tiling in _choices().items() if key.startswith(prefix)]


def _bucket(m: int) -> int:
    """The next power of two. Past 64 rows there are also steps half-way between, as there are tiles."""
    power = 1 << (m - 1).bit_length()
    return power * 3 // 4 if 64 < m <= power * 3 // 4 else power


def lookup(problem: Problem, machine: Machine) -> Tiling | None:
    """The measured choice for this call, if there is one. The caller checks that it is legal.

    A choice depends on M, so a batch-invariant call never gets one. Nor does a call with an explicit tile.
    """
    if problem.batch_invariant or problem.tile is not None:
        return None
    key = key_for(problem, machine)
    return _choices().get(key) or _choices().get(key.replace(COLUMN_MAJOR, ""))


def reload() -> None:
    """Makes the next `lookup` read the files again."""
    _choices.cache_clear()


def read(path: Path) -> dict[str, Tiling]:
    """The choices in one file. A missing file holds none."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise TuningFileError(f"{path}: cannot be read as a tuning file: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if version != VERSION:
        raise TuningFileError(f"{path}: got tuning file version {version!r}, expected {VERSION}")
    choices = document.get("choices")
    if not isinstance(choices, dict):
        raise TuningFileError(f"{path}: got {type(choices).__name__} for choices, expected a mapping")
    types = typing.get_type_hints(Tiling)
    return {key: _tiling(fields, types, f"{path}: {key}") for key, fields in choices.items()}


def dumps(choices: Mapping[str, Tiling]) -> str:
    """The text of a tuning file, one choice to a line."""
    lines = [f"  {json.dumps(key)}: {json.dumps(dataclasses.asdict(choices[key]))}" for key in sorted(choices)]
    return f'{{"version": {VERSION}, "choices": {{\n' + ",\n".join(lines) + "\n}}\n"


def _tiling(fields: object, types: Mapping[str, object], where: str) -> Tiling:
    try:
        if isinstance(fields, dict):
            tiling = Tiling(**fields)
            # A field typed as a Literal holds a string.
            if all(type(v) is (types[k] if types[k] in (int, bool) else str) for k, v in fields.items()):
                return tiling
    except (TypeError, ValueError):
        pass
    raise TuningFileError(f"{where}: got {fields!r}, expected a tiling with the fields {', '.join(types)}")


@functools.cache
def _choices() -> dict[str, Tiling]:
    choices: dict[str, Tiling] = {}
    for path in (SHIPPED_FILE, user_file()):
        try:
            choices |= read(path)
        except TuningFileError as error:
            warnings.warn(f"{error}. Its tile choices are not used.", MxgenWarning, stacklevel=2)
    return choices
