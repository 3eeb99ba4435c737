"""The process in which kernels run. It serves many calls, and is replaced after a fault."""

import atexit
import contextlib
import os
import subprocess
import threading

from tests.emulator.build import executable
from tests.emulator.errors import EmulationError

_lock = threading.Lock()
_children = {}  # by process id, so that a fork starts its own


class Child:
    """Speaks the protocol of native/main.cpp."""

    def __init__(self):
        self._process = subprocess.Popen([executable()], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.close)

    def ask(self, *words, payload=b"", reply_bytes=0):
        with contextlib.suppress(BrokenPipeError):  # the reply says why
            self._process.stdin.write(" ".join(map(str, words)).encode() + b"\n")
            self._process.stdin.write(payload)
            self._process.stdin.flush()
        status = self._process.stdout.readline()
        if status != b"ok\n":
            report = (status + self._process.stdout.read()).decode().strip()
            raise EmulationError(report or f"the emulator ended with status {self._process.wait()}")
        return self._process.stdout.read(reply_bytes)

    def close(self):
        atexit.unregister(self.close)
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.stdout.close()
        self._process.wait()


@contextlib.contextmanager
def child():
    """Sole use of this process's child."""
    with _lock:
        if os.getpid() not in _children:
            _children[os.getpid()] = Child()
        try:
            yield _children[os.getpid()]
        except BaseException:
            _children.pop(os.getpid()).close()
            raise
