"""Finds and reads spec files."""

from __future__ import annotations

import difflib
import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from mxgen import resources
from mxgen.errors import ArgumentTypeError, SpecError
from mxgen.spec.document import MAX_BYTES, from_python, from_yaml
from mxgen.spec.model import Spec
from mxgen.spec.parse import parse

SpecLike = str | os.PathLike[str] | Mapping[str, object] | Spec

MAX_BROKEN = 500  # specs in one file. A message with a suggestion takes much longer to make than a spec to read


def _in_folder(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith(".")
    )


def _expand(argument: str) -> list[Path]:
    """The files that a path, a shipped spec's name, a folder or a pattern stands for, tried in that order."""
    path = os.path.expanduser(argument)
    if os.path.exists(path) and not os.path.isdir(path):
        return [Path(path)]
    shipped = {path.stem: path for path in _in_folder(resources.SPECS)}
    if (name := argument.strip().lower()) in shipped:
        return [shipped[name]]
    if os.path.isdir(path):
        found = _in_folder(Path(path))
        if not found:
            raise SpecError(f"{argument}: this folder has no .yaml or .yml file")
        return found
    if any(wildcard in path for wildcard in "*?["):
        found = sorted(Path(match) for match in glob.glob(path, recursive=True) if os.path.isfile(match))
        if not found:
            raise SpecError(f"{argument}: no file matches")
        return found
    close = difflib.get_close_matches(Path(name).stem[:100], shipped, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the shipped ones are {', '.join(shipped)}"
    raise SpecError(f"{argument or repr('')}: no such file or shipped spec; {hint}")


def _read(path: Path) -> Iterator[Spec | SpecError]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        document, broken = None, 0
        for document in from_yaml(data, str(path)):
            if broken == MAX_BROKEN:
                raise SpecError(f"{document.where}: not read from here on; fix the {MAX_BROKEN} broken specs above")
            try:
                yield parse(document, path.stem)
            except SpecError as error:
                broken += 1
                yield error
        if document is None:
            yield SpecError(f"{path}: the file is empty, expected keys such as 'format: mxfp8'")
    except OSError as error:
        yield SpecError(f"{path}: {error.strerror}")
    except SpecError as error:
        yield error


def find_specs(arguments: Iterable[str]) -> tuple[list[Spec], list[SpecError]]:
    """The good specs, and an error for each of the others. Specs that share a name are all refused."""
    errors: list[SpecError] = []
    paths: dict[str, Path] = {}
    for argument in arguments:
        try:
            paths |= {os.path.realpath(path): path for path in _expand(argument)}
        except OSError as error:
            errors.append(SpecError(f"{argument}: {error.strerror}"))
        except SpecError as error:
            errors.append(error)

    by_name: dict[str, list[Spec]] = defaultdict(list)
    for path in paths.values():
        for result in _read(path):
            if isinstance(result, SpecError):
                errors.append(result)
            else:
                by_name[result.name.lower()].append(result)
    for first, *others in by_name.values():
        errors += [
            SpecError(
                f"{other.origin}: name: {other.name!r} is also the spec at {first.origin}; give each its own name"
            )
            for other in others
        ]
    return [specs[0] for specs in by_name.values() if len(specs) == 1], errors


def load_spec(source: SpecLike, *, name: str | None = None) -> Spec:
    """The spec in a file, a shipped spec or a dict. `name` picks one from a file or folder that has several."""
    errors: list[SpecError] = []
    if isinstance(source, Spec):
        specs = [source]
    elif isinstance(source, Mapping):
        specs = [parse(from_python(source))]
    elif isinstance(source, str | os.PathLike):
        specs, errors = find_specs([os.fspath(source)])
    else:
        raise ArgumentTypeError(f"spec: got {type(source).__name__}, expected a path, a shipped spec's name or a dict")
    chosen = [spec for spec in specs if name is None or spec.name.lower() == str(name).lower()]
    if errors and (name is None or not chosen):
        raise errors[0]
    if len(chosen) != 1:
        raise SpecError(f"name: got {name!r}, expected one of the specs there: {', '.join(s.name for s in specs)}")
    return chosen[0]
