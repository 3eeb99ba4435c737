"""Bytes by key on disk, shared by any number of processes. No state of the disk makes a read or a write raise.

An entry is one file: a checksum of its key and contents, then the contents. It is written under a name of its own
and renamed into place, so nobody takes a lock, and whatever fails its checksum is a miss that the next write replaces.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import stat
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from mxgen.compiler.files import write_atomically
from mxgen.compiler.forking import delaying_forks
from mxgen.errors import MxgenWarning

DEFAULT_LIMIT_MB = 1024
MAX_IN_MEMORY = 1024

NAMES = ("kernels", "templates", "proofs")
"""The stores. Whatever else is in the cache's folder is not mxgen's to count or clear."""

_CHECKSUM_BYTES = 32
_ENTRY = re.compile(r"[0-9a-f]{64}")
_UNFINISHED = re.compile(r"\.[0-9a-f]{64}\.\w+\.tmp")
_ABANDONED_SECONDS = 3600

_unwritten: dict[Path, bytes] = {}
_warned: set[Path] = set()
_lock = threading.Lock()


def cache_dir() -> Path:
    """MXGEN_CACHE_DIR, else mxgen's folder in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("MXGEN_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "mxgen"


def size_limit() -> int:
    """The bytes that one store may hold."""
    text = os.environ.get("MXGEN_CACHE_LIMIT_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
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


def _is_trusted(status: os.stat_result) -> bool:
    """A cubin is code that we run, so it must be this user's or root's, and not open to all."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & stat.S_IWOTH


class Store:
    """The folder `name` inside the cache. The entries used longest ago go when it outgrows the size limit."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._allowance: tuple[object, int] = None, 0

    @property
    def folder(self) -> Path:
        return cache_dir() / self.name

    def path(self, key: str) -> Path:
        return self.folder / hashlib.sha256(key.encode()).hexdigest()

    def get(self, key: str) -> bytes | None:
        path = self.path(key)
        contents = self.read(path)
        if contents is None:
            return _unwritten.get(path)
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
            write_atomically(path, _checksum(path.name, contents) + contents, mode=0o600)
        except OSError as error:
            with delaying_forks(), _lock:
                if len(_unwritten) >= MAX_IN_MEMORY:
                    del _unwritten[next(iter(_unwritten))]
                _unwritten[path] = contents
            _warn_once(
                f"mxgen cannot write to its cache in {cache_dir()} ({error.strerror or error}), so new kernels last "
                "only for this process. Set MXGEN_CACHE_DIR to a folder that you can write to."
            )
        else:
            self._trim(len(contents))

    def why_unwritable(self) -> str | None:
        try:
            self._prepare()
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            return str(error.strerror or error)
        return None

    def _prepare(self) -> None:
        """Makes the folder, open to this user alone. Raises OSError where that cannot be done."""
        cache_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
        self.folder.mkdir(mode=0o700, exist_ok=True)
        status = self.folder.stat()
        if status.st_uid != os.geteuid():
            raise PermissionError(f"{self.folder} belongs to another user")
        if status.st_mode & 0o077:
            self.folder.chmod(stat.S_IMODE(status.st_mode) & 0o700)

    @staticmethod
    def read(path: Path) -> bytes | None:
        """An entry's contents, or None if it is missing, damaged or not to be trusted."""
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode) or not _is_trusted(status):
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
        entries = self.entries()
        for path, _ in (*entries, *self._files(_UNFINISHED)):
            path.unlink(missing_ok=True)
        return len(entries)

    def _trim(self, written: int) -> None:
        """Lists the folder only when this process has used up a sixteenth of the room that it last saw."""
        limit = size_limit()
        seen, allowance = self._allowance
        if seen == (self.folder, limit) and written < allowance:
            self._allowance = seen, allowance - written
            return
        abandoned = time.time() - _ABANDONED_SECONDS
        doomed = [path for path, status in self._files(_UNFINISHED) if status.st_mtime < abandoned]
        entries = self.entries()
        used = sum(status.st_size for _, status in entries)
        goal = limit if used <= limit else limit * 7 // 8
        while used > goal:
            path, status = entries.pop()
            doomed.append(path)
            used -= status.st_size
        for path in doomed:
            with contextlib.suppress(OSError):
                path.unlink()
        self._allowance = (self.folder, limit), (limit - used) // 16
