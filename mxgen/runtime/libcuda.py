"""The driver through ctypes, for the few calls on the warm path.

Ready-made structures spare cuda.bindings' conversion of every argument on every call.
"""

from __future__ import annotations

import ctypes
import functools
import sys

_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(_NAME)


@functools.cache
def library_holding_gil() -> ctypes.PyDLL:
    """For calls that never wait, and take less time than giving up the GIL. A launch waits when the queue is full."""
    return ctypes.PyDLL(_NAME)


def pointer(address: int) -> object:
    """A pointer in the form that ctypes passes on as it is. It would convert a c_void_p on every call."""
    return ctypes.c_void_p.from_param(address)
