"""Makes a fork wait until no other thread is where the child would inherit a held lock.

A child has only the thread that forked, so a lock that another thread held stays held for ever. Most of those on the
way to a cubin cannot be reset in the child: NVRTC's own, Python's for each module being imported, jinja's, and in
Python 3.11 that of each `cached_property`.
"""

from __future__ import annotations

# The fork hooks of concurrent.futures and logging take a lock, and hooks run newest first. So theirs must be older
# than ours, or they would hold it while we wait for a thread that needs it.
import concurrent.futures.thread  # noqa: F401
import contextlib
import importlib
import logging  # noqa: F401
import os
import sys
import threading
from collections.abc import Iterator

_changed = threading.Condition()
_busy: set[int] = set()
_forking: set[int] = set()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """Any number of threads may be inside, at any depth. None may wait there for another thread to enter."""
    me = threading.get_ident()
    if me in _busy:
        yield
        return
    try:
        with _changed:
            _changed.wait_for(lambda: _forking <= {me})
            _busy.add(me)
        yield
    finally:
        with _changed:
            _busy.discard(me)
            _changed.notify_all()


def _finish_imports() -> None:
    """Importing a module waits for the thread that is importing it, as the first call of an op does for seconds."""
    for name in list(sys.modules):
        if name.startswith("mxgen.") and name != "mxgen.__main__":  # whose import lasts as long as the command
            importlib.import_module(name)


def _close() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.notify_all()
        _changed.wait_for(lambda: _busy <= _forking)


def _open_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _open_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _busy.intersection_update({threading.get_ident()})
    _forking.clear()


os.register_at_fork(before=_close, after_in_parent=_open_in_parent, after_in_child=_open_in_child)
os.register_at_fork(before=_finish_imports)
