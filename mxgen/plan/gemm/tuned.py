"""Measured tile choices: the user's own from `mxgen tune`, then those that ship with mxgen."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import typing
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from mxgen import places
from mxgen.errors import MxgenError, MxgenWarning
from mxgen.formats import BF16, E4M3, FP32, PRESETS, get_format
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import example_problem, with_column_major_scales
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.gemm.families.wgmma.routes import shifted_decodes
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import OTHER_CARDS, Machine

VERSION = 2
COLUMN_MAJOR = " column-major-scales"  # in a key: A's scales lie as torch's scaled_mm wants them
SHIPPED_FILE = Path(__file__).with_name("tuned.json")
user_file = places.tuning_file

_KEY = re.compile(
    rf".* (?P<a>\S+) by (?P<w>\S+) (?P<precision>\w+) out=(?P<out>8|16|32)(?P<column_major>{COLUMN_MAJOR})?"
    r"(?: (?P<grouping>batch|m|n|k)-groups=(?P<groups>\d+))? n=(?P<n>\d+) k=(?P<k>\d+) m<=(?P<m>\d+)"
)

# What version 1 called things. It gave every family every field, and had one string for what else could vary.
_V1_FAMILIES = {"mma_thin": "gemv"}
_V1_FIELDS = {"k_ways": "k_slices", "splits": "split_k", "streams": "stream_k", "overlaps": "overlap"}
_V1_VARIANTS = {
    "": [],
    "transposed": ["swap_ab"],
    "alternating": ["ping_pong"],
    "mma": ["mma_sync"],
    "a_decoded": ["decode_a"],
    "decoded": ["decode_a", "decode_w"],
}
_V1_DEFAULTS = {"cluster_m": 1, "cluster_n": 1, "k_ways": 1, "splits": 1, "streams": False, "overlaps": False}


class TuningFileError(MxgenError, ValueError):
    """A tuning file is damaged, has another version, or cannot be read or written."""


def _sizeless_key(problem: Problem, machine: Machine) -> str:
    chip = f"{machine.target.name} sms={machine.sms}{' portable' * machine.portable}"
    operands = f"{problem.a.format.name} by {problem.w.format.name}"
    return f"{chip} {operands} {problem.precision} out={16 if problem.quantized else problem.out.number.bits}"


def key_for(problem: Problem, machine: Machine) -> str:
    """Names the calls that share one choice."""
    groups = f" {problem.grouping}-groups={problem.groups}" * (problem.groups > 1 or problem.grouping != "batch")
    layout = COLUMN_MAJOR * (problem.a.scale.column_stride > 1 and not problem.a.swizzled)
    return f"{_sizeless_key(problem, machine)}{layout}{groups} n={problem.n} k={problem.k} m<={_bucket(problem.m)}"


def problem_for(key: str, machine: Machine) -> Problem | None:
    """The call with the most rows that `key` names, if the key is this machine's."""
    if not (found := _KEY.fullmatch(key)):
        return None
    problem = example_problem(
        get_format(found["a"]),
        get_format(found["w"]),
        *map(int, found.group("m", "n", "k")),
        out={"8": E4M3, "16": BF16, "32": FP32}[found["out"]],
        precision=found["precision"],
        grouping=found["grouping"] or "batch",  # type: ignore[arg-type]
        groups=int(found["groups"] or 1),
    )
    problem = with_column_major_scales(problem) if found["column_major"] else problem
    return problem if key_for(problem, machine) == key else None


def at_any_size(problem: Problem, machine: Machine) -> list[Config]:
    """The measured choices for these formats and options at any size and on any card: one build serves all."""
    if problem.batch_invariant or problem.steered:
        return []
    prefixes = tuple(_sizeless_key(each, machine) + " " for each in _alike(problem))
    every = (choice for card in ("", *OTHER_CARDS) for choice in choices_for(card).items())
    return list(dict.fromkeys(config for key, config in every if key.startswith(prefixes)))


def _alike(problem: Problem) -> list[Problem]:
    """The calls whose choices serve this one, best first. "fp8" borrows from "fast" if it opens no further route.

    4-bit integers and tables borrow from NVFP4, whose kernels they share.
    """
    if problem.w.format.rounds_with_scale and problem.w.format.element.bits == 4 and problem.a.format.scale is None:
        return [problem, replace(problem, w=replace(problem.w, format=PRESETS["nvfp4"]))]
    if problem.precision != "fp8":
        return [problem]
    fast = replace(problem, precision="fast")
    return [problem] if shifted_decodes(problem) and not shifted_decodes(fast) else [problem, fast]


def _bucket(m: int) -> int:
    """The next power of two. Past 64 rows there are also steps half-way between, as there are tiles."""
    power = 1 << (m - 1).bit_length()
    return power * 3 // 4 if 64 < m <= power * 3 // 4 else power


def entry_for(problem: Problem, machine: Machine) -> str | None:
    """The key of the measured choice for this call, if there is one.

    A choice depends on M, so a batch-invariant call never gets one. Nor does a call with an explicit tile or schedule.
    """
    if problem.batch_invariant or problem.steered:
        return None
    keys, choices = (key_for(each, machine) for each in _alike(problem)), choices_for(machine.card)
    return next((each for key in keys for each in (key, key.replace(COLUMN_MAJOR, "")) if each in choices), None)


def lookup(problem: Problem, machine: Machine) -> Config | None:
    """That choice. The caller checks that it is legal."""
    key = entry_for(problem, machine)
    return None if key is None else choices_for(machine.card)[key]


def file_with(key: str) -> str:
    """Where the entry `key` comes from, for people."""
    with contextlib.suppress(TuningFileError):
        if key in read(user_file()):
            return str(user_file())
    return "the shipped choices"


def reload() -> None:
    """Makes the next `lookup` read the files again."""
    _usable.cache_clear()
    choices_for.cache_clear()


def read(path: Path) -> dict[str, Config]:
    """The choices in one file. A missing file holds none."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise TuningFileError(f"{path}: cannot be read as a tuning file: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if version not in (1, VERSION):
        raise TuningFileError(f"{path}: got tuning file version {version!r}, expected 1 or {VERSION}")
    choices = document.get("choices")
    if not isinstance(choices, dict):
        raise TuningFileError(f"{path}: got {type(choices).__name__} for choices, expected a mapping")
    return {key: _config(fields, version, f"{path}: {key}") for key, fields in choices.items()}


def dumps(choices: Mapping[str, Config]) -> str:
    """The text of a tuning file, one choice to a line."""

    def line(key: str, config: Config) -> str:
        fields = {"family": config.family, "m": config.m, "n": config.n, "k": config.k, **config.options}
        return f"  {json.dumps(key)}: {json.dumps(fields)}"

    lines = [line(key, choices[key]) for key in sorted(choices)]
    return f'{{"version": {VERSION}, "choices": {{\n' + ",\n".join(lines) + "\n}}\n"


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    chosen = {name: value for name, value in fields.items() if (name, value) not in _V1_DEFAULTS.items()}
    flags = dict.fromkeys(_V1_VARIANTS[chosen.pop("variant", "")], True)
    chosen["family"] = _V1_FAMILIES.get(chosen["family"], chosen["family"])
    return {_V1_FIELDS.get(name, name): value for name, value in chosen.items()} | flags


def _config(stored: Any, version: int, where: str) -> Config:
    try:
        fields = _from_version_1(stored) if version == 1 else stored
        types = _field_types(fields["family"])
        if all(type(value) is types[name] for name, value in fields.items()):
            return FAMILIES[fields["family"]].config_type(**fields)
    except (AttributeError, KeyError, TypeError):
        pass
    raise TuningFileError(
        f"{where}: got {stored!r}, expected a family of {', '.join(FAMILIES)}, with m, n, k and its own options"
    )


@functools.cache
def _field_types(family: str) -> dict[str, type]:
    return typing.get_type_hints(FAMILIES[family].config_type)


def shipped_file(card: str) -> Path:
    """The H200's choices, or those in which another card differs."""
    return SHIPPED_FILE.with_stem(f"tuned_{card.lower()}") if card else SHIPPED_FILE


@functools.cache
def choices_for(card: str) -> Mapping[str, Config]:
    return _usable(SHIPPED_FILE) | _usable(shipped_file(card)) | _usable(user_file())


@functools.cache
def _usable(path: Path) -> dict[str, Config]:
    try:
        return read(path)
    except TuningFileError as error:
        warnings.warn(f"{error}. Its tile choices are not used.", MxgenWarning, stacklevel=2)
        return {}
