"""The process in which kernels run. It serves many calls, and is replaced after a fault."""

from __future__ import annotations

import atexit
import contextlib
import os
import subprocess
import threading
from collections.abc import Iterator
from typing import IO, cast

from mxgen.emulator.build import executable
from mxgen.errors import EmulationError

_lock = threading.Lock()
_children: dict[int, Child] = {}  # by process id, so that a fork starts its own


class Child:
    """Speaks the protocol of native/main.cpp."""

    def __init__(self) -> None:
        self._process = subprocess.Popen([executable()], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._requests, self._replies = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)
        atexit.register(self.close)

    def ask(self, *words: object, payload: bytes = b"", reply_bytes: int = 0) -> bytes:
        with contextlib.suppress(BrokenPipeError):  # the reply says why
            self._requests.write(" ".join(map(str, words)).encode() + b"\n")
            self._requests.write(payload)
            self._requests.flush()
        status = self._replies.readline()
        if status != b"ok\n":
            report = (status + self._replies.read()).decode().strip()
            raise EmulationError(report or f"the emulator ended with status {self._process.wait()}")
        return self._replies.read(reply_bytes)

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()
        self._replies.close()
        self._process.wait()


@contextlib.contextmanager
def child() -> Iterator[Child]:
    """Sole use of this process's child."""
    with _lock:
        if os.getpid() not in _children:
            _children[os.getpid()] = Child()
        try:
            yield _children[os.getpid()]
        except BaseException:
            _children.pop(os.getpid()).close()
            raise
