"""The safetensors files of one checkpoint, read a tensor at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from mxgen.errors import ArgumentError

_SHARD = re.compile(r"(.*?)(\d+)(-of-(\d+)\D.*)")


class Files(Mapping[str, torch.Tensor]):
    """Tensors by name. Opening reads only headers, and a tensor is mapped into memory, not copied."""

    def __init__(self, path: Path | list[Path], stack: ExitStack) -> None:
        self._holders: dict[str, tuple[Path, Any]] = {}
        files, listed = (path, {}) if isinstance(path, list) else _shards(path)
        for file in files:
            try:
                opened = stack.enter_context(safe_open(file, framework="pt"))
            except (SafetensorError, OSError) as error:
                raise ArgumentError(
                    f"{file}: got a missing, cut or damaged file ({error}), expected a whole safetensors file"
                ) from error
            for name in opened.keys():  # noqa: SIM118
                if name in self._holders:
                    raise ArgumentError(
                        f"{name}: got it in both {self._holders[name][0]} and {file}, expected one checkpoint"
                    )
                self._holders[name] = (file, opened)
        for name, shard in listed.items():
            if name not in self._holders:
                raise ArgumentError(f"{shard}: got no tensor {name}, expected it there as the index says")

    def __getitem__(self, name: str) -> torch.Tensor:
        file, opened = self._holders[name]
        try:
            return opened.get_tensor(name)
        except SafetensorError as error:
            raise ArgumentError(f"{file}: cannot read {name} ({error})") from error

    def holds_codes(self, name: str) -> bool:
        """Whether a tensor's elements take at most a byte. Only the header is read."""
        return self._holders[name][1].get_slice(name).get_dtype().startswith(("F8", "F6", "F4", "U8", "I8"))

    def __contains__(self, name: object) -> bool:
        return name in self._holders

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


class Loaded(dict[str, torch.Tensor]):
    """Stands in for `Files` where another library has read the tensors."""

    def holds_codes(self, name: str) -> bool:
        return self[name].element_size() == 1


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ArgumentError(f"{file}: got an unreadable file ({error}), expected JSON") from error
    if not isinstance(content, dict):
        raise ArgumentError(f"{file}: got a {type(content).__name__}, expected a JSON object")
    return content


def _shards(path: Path) -> tuple[list[Path], dict[str, Path]]:
    """The files to open, and where an index says that each tensor is."""
    if not path.exists():
        raise ArgumentError(f"path: got {path}, which does not exist, expected a safetensors file or a folder of them")
    if path.is_dir():
        indexes = _visible(path, "*.safetensors.index.json")
        if len(indexes) > 1:
            raise ArgumentError(f"path: got a folder with {', '.join(i.name for i in indexes)}, expected one of them")
        if indexes:
            return _shards(indexes[0])
        files = _visible(path, "*.safetensors")
        if not files:
            raise ArgumentError(f"path: got {path}, which holds no .safetensors file, expected at least one")
        _check_numbering(files)
        return files, {}
    if path.suffix != ".json":
        return [path], {}
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(s, str) and Path(s).name == s for s in shards.values()):
        raise ArgumentError(f"{path}: expected a weight_map from tensors' names to files in the same folder")
    listed = {name: path.parent / shard for name, shard in shards.items()}
    return sorted(set(listed.values())), listed


def _visible(folder: Path, pattern: str) -> list[Path]:
    """Hidden files belong to other programs, such as the `._` twin that macOS gives each file."""
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _check_numbering(files: list[Path]) -> None:
    """With no index, only names such as model-00001-of-00003.safetensors show that a shard is missing."""
    series: dict[tuple[str, str], list[re.Match[str]]] = {}
    for file in files:
        if match := _SHARD.fullmatch(file.name):
            series.setdefault((match[1], match[3]), []).append(match)
    for (head, tail), matches in series.items():
        numbers, total = {int(match[2]) for match in matches}, int(matches[0][4])
        for number in range(total) if 0 in numbers else range(1, total + 1):
            if number not in numbers:
                absent = files[0].parent / f"{head}{number:0{len(matches[0][2])}}{tail}"
                raise ArgumentError(f"{absent}: got a missing shard, expected all {total}, or the path of one file")
