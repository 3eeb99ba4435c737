"""Bytes by key on disk, shared by any number of processes. No state of the disk makes a read or a write raise.

An entry is one file: a checksum of its key and contents, then the contents. It is written under a name of its own
and renamed into place, so nobody takes a lock, and whatever fails its checksum is a miss that the next write replaces.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import random
import re
import stat
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mxgen.compiler import access
from mxgen.compiler.atomic import write_atomically
from mxgen.errors import MxgenWarning
from mxgen.forking import delaying_forks
from mxgen.places import cache_dir

DEFAULT_LIMIT_MB = 1024
MAX_IN_MEMORY = 1024
WRITABLE_ADVICE = "Set MXGEN_CACHE_DIR to a folder that you can write to."

NAMES = ("kernels", "templates", "proofs", "choices")
"""The stores. Whatever else is in the cache's folder is not mxgen's to count or clear."""

_CHECKSUM_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"\.[0-9a-f]{64}\.\w+\.tmp")
_ABANDONED_SECONDS = 3600
_LISTINGS = 64  # how often the cache is listed, on average, while its free room fills


class _Unwritten(NamedTuple):
    contents: bytes
    reason: str


_unwritten: dict[Path, _Unwritten] = {}
_room: dict[tuple[Path, int], int] = {}  # by cache and limit: the bytes last seen free, less those written here since
_warned: set[Path] = set()
_lock = threading.Lock()


def size_limit() -> int:
    """The bytes that the stores may hold together."""
    text = os.environ.get("MXGEN_CACHE_LIMIT_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) * 2**20 < math.inf:
            return int(float(text) * 2**20)
    _warn_once(f"MXGEN_CACHE_LIMIT_MB: got {text!r}, expected a number; using {DEFAULT_LIMIT_MB}")
    return DEFAULT_LIMIT_MB * 2**20


def _warn_once(message: str) -> None:
    with delaying_forks(), _lock:
        first = cache_dir() not in _warned
        _warned.add(cache_dir())
    if first:
        warnings.warn(message, MxgenWarning, stacklevel=2)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


class Store:
    """The folder `name` inside the cache. The entries used longest ago go when the cache outgrows the size limit."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def folder(self) -> Path:
        return cache_dir() / self.name

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()

    def get(self, key: str) -> bytes | None:
        path = self.path(key)
        contents = self.read(path)
        if contents is None:
            kept = _unwritten.get(path)
            return kept.contents if kept else None
        with contextlib.suppress(OSError):
            os.utime(path)
        return contents

    def put(self, key: str, contents: bytes) -> None:
        """Where the disk refuses, warns once and keeps the entry for this process."""
        path = self.path(key)
        try:
            self._prepare()
            with contextlib.suppress(OSError):
                path.rmdir()  # a rename replaces anything but a folder
            write_atomically(path, _checksum(path.name, contents) + contents, mode=access.entry_mode())
        except OSError as error:
            reason = str(error.strerror or error)
            with delaying_forks(), _lock:
                if len(_unwritten) >= MAX_IN_MEMORY:
                    del _unwritten[next(iter(_unwritten))]
                _unwritten[path] = _Unwritten(contents, reason)
            refusal = self.why_refused(path)
            advice = f"Nor can it use what is there: {refusal}" if refusal else WRITABLE_ADVICE
            _warn_once(
                f"mxgen cannot write to its cache in {cache_dir()} ({reason}), so new kernels last only for this "
                f"process. {advice}"
            )
        else:
            _unwritten.pop(path, None)
            _trim(_CHECKSUM_BYTES + len(contents))

    def why_lost(self, key: str) -> str:
        """Why an entry that this process has put cannot be read back, and what to do about it."""
        path = self.path(key)
        if kept := _unwritten.get(path):
            return f"it cannot be written ({kept.reason}). {WRITABLE_ADVICE}"
        return self.why_refused(path) or (
            f"its limit of {size_limit() / 2**20:g} MiB left no room, or another process cleared it. "
            "Raise MXGEN_CACHE_LIMIT_MB."
        )

    def why_refused(self, path: Path | None = None) -> str | None:
        """Why permissions keep this user from the entry at `path`, or else from some entry, and what would cure it."""
        folders = [Store(name).folder for name in NAMES]
        # Where the cache cannot be looked into, it has at least the two that a build fills.
        folders = [folder for folder in folders if os.path.isdir(folder)] or folders[:2]
        paths = [path] if path else [self.folder, *(entry for entry, _ in self.entries()), self.path("")]
        return next(filter(None, (access.why_refused(each, cache_dir(), folders) for each in paths)), None)

    def why_unwritable(self) -> str | None:
        """Leaves the disk as it is: a folder that root made here would shut out the cache's user."""
        try:
            self._check_owner()
            nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
            with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
                file.write(b"\0")
        except OSError as error:
            return str(error.strerror or error)
        return None

    def _check_owner(self) -> None:
        if self.folder.is_dir() and self.folder.stat().st_uid != os.geteuid():
            raise PermissionError(f"{self.folder} belongs to another user")

    def _prepare(self) -> None:
        """Makes the folder, which only this user may write to. Raises OSError where that cannot be done."""
        for folder in (cache_dir(), self.folder):
            access.make_folder(folder, access.folder_mode())
        self._check_owner()
        if (mode := self.folder.stat().st_mode & 0o777) & ~access.folder_mode():
            self.folder.chmod(mode & access.folder_mode())

    @staticmethod
    def read(path: Path) -> bytes | None:
        """An entry's contents, or None if it is missing, damaged or not to be trusted."""
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not access.is_trusted(status):
                    return None
                checksum, contents = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        return contents if checksum == _checksum(path.name, contents) else None

    def _files(self, pattern: re.Pattern[str]) -> Iterator[tuple[Path, os.stat_result]]:
        with contextlib.suppress(OSError), os.scandir(self.folder) as listing:
            for file in listing:
                if pattern.fullmatch(file.name):
                    with contextlib.suppress(OSError):  # another process removed it
                        yield Path(file.path), file.stat(follow_symlinks=False)

    def entries(self) -> list[tuple[Path, os.stat_result]]:
        """The entries on disk, the last used first."""
        return sorted(self._files(_ENTRY), key=lambda entry: -entry[1].st_mtime_ns)

    def clear(self) -> int:
        """Removes the entries, and nothing else, and returns how many there were. Raises OSError."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.listdir(self.folder)  # `entries` takes a closed folder for an empty one
        entries = self.entries()
        for path, _ in (*entries, *self._files(_UNFINISHED)):
            path.unlink(missing_ok=True)
        return len(entries)


def _trim(written: int) -> None:
    """Keeps the cache near its limit, without listing it on every write.

    No writer knows what the others have added, so each write lists by chance, in proportion to its share of the free
    room. Listings then follow the bytes written by all of them, however many they are.
    """
    limit = size_limit()
    seen = cache_dir(), limit
    room = _room[seen] = _room.get(seen, 0) - written
    if random.SystemRandom().random() * room > _LISTINGS * written:  # the shared generator is the caller's to seed
        return
    abandoned = time.time() - _ABANDONED_SECONDS
    stores = [Store(name) for name in NAMES]
    doomed = [path for store in stores for path, status in store._files(_UNFINISHED) if status.st_mtime < abandoned]
    entries = []
    for store in stores:
        with contextlib.suppress(OSError):  # another user's entries cannot be removed, and must not push ours out
            store._check_owner()
            entries += store.entries()
    entries.sort(key=lambda entry: -entry[1].st_mtime_ns)
    used = sum(status.st_size for _, status in entries)
    goal = limit if used <= limit else limit * 7 // 8
    while used > goal:
        path, status = entries.pop()
        doomed.append(path)
        used -= status.st_size
    for path in doomed:
        with contextlib.suppress(OSError):
            path.unlink()
    _room[seen] = limit - used
