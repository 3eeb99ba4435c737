"""Loads the NVRTC library that goes with the installed CUDA.

A CUDA torch holds cuda-bindings to its own major version, so that version is one that the driver can run, and every
process can read it without importing torch. The bindings' own `nvrtc` module is not used: it takes the newest library
that it can find, and a CUDA 12 driver cannot load what NVRTC 13 compiles.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

from mxgen.errors import CompileError

OLDEST = (12, 8)


class Wheel(NamedTuple):
    requirement: str
    folder: str


WHEELS = {
    12: Wheel("nvidia-cuda-nvrtc-cu12>=12.8.93", "nvidia/cuda_nvrtc/lib"),
    13: Wheel("nvidia-cuda-nvrtc>=13.0.48,<14", "nvidia/cu13/lib"),
}

_OUTPUTS = ("ProgramLog", "PTX", "CUBIN")
_ARGUMENTS: dict[str, list[type]] = {
    "nvrtcGetNumSupportedArchs": [POINTER(c_int)],
    "nvrtcGetSupportedArchs": [POINTER(c_int)],
    "nvrtcCreateProgram": [POINTER(c_void_p), c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "nvrtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "nvrtcDestroyProgram": [POINTER(c_void_p)],
    **{f"nvrtcGet{kind}Size": [c_void_p, POINTER(c_size_t)] for kind in _OUTPUTS},
    **{f"nvrtcGet{kind}": [c_void_p, c_char_p] for kind in _OUTPUTS},
}


class Library(NamedTuple):
    """`calls` holds the C functions. Each returns a status, which is 0 for success."""

    calls: ctypes.CDLL
    version: tuple[int, int]


def _cuda_major() -> int:
    remedy = "Run: pip install 'cuda-bindings>=12.9.4,<14'"
    try:
        from cuda.bindings import __version__ as version
    except ImportError as error:
        raise CompileError(f"NVRTC could not be loaded ({error}). {remedy}") from error
    major = int(version.partition(".")[0])
    if major not in WHEELS:
        raise CompileError(f"cuda-bindings: got version {version}, expected 12 or 13. {remedy}")
    return major


def _open(major: int) -> ctypes.CDLL:
    """The library from pip, else the system's."""
    name = f"libnvrtc.so.{major}"
    for folder in (Path(entry, WHEELS[major].folder).absolute() for entry in sys.path):
        if (folder / name).is_file():
            # NVRTC opens this by its bare name, and some wheels do not say to look beside it.
            for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(folder / name))
    return ctypes.CDLL(name)


@functools.cache
def load() -> Library:
    cuda = _cuda_major()
    remedy = f"Run: pip install '{WHEELS[cuda].requirement}'"
    try:
        calls = _open(cuda)
    except OSError as error:
        raise CompileError(f"NVRTC could not be loaded for cuda-bindings {cuda} ({error}). {remedy}") from error
    major, minor = c_int(), c_int()
    calls.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    if (major.value, minor.value) < OLDEST:
        raise CompileError(
            f"NVRTC: got version {major.value}.{minor.value}, expected {OLDEST[0]}.{OLDEST[1]} or later. {remedy}"
        )
    for name, arguments in _ARGUMENTS.items():
        getattr(calls, name).argtypes = arguments
    calls.nvrtcGetErrorString.restype = c_char_p
    return Library(calls, (major.value, minor.value))
