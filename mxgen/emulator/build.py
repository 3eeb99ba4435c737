"""Builds the emulator and its kernels with g++, into a cache that processes and runs share."""

from __future__ import annotations

import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mxgen.compiler import access
from mxgen.emulator.translate import translate
from mxgen.errors import EmulationError
from mxgen.places import emulator_dir

HERE = Path(__file__).parent

_COMMON = ("-std=c++17", "-pipe", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-exceptions", "-fno-rtti")
_MODEL_FLAGS = (*_COMMON, "-O2", "-ftree-vectorize", "-mavx2", "-mfma", "-Wall", "-fcf-protection=none")
# AddressSanitizer's freestanding mode calls a function before each access. native/memory.cpp supplies them.
_KERNEL_FLAGS = (
    *_COMMON,
    *("-O0", "-w", "-fwrapv", "-fmax-errors=5", "-fno-asynchronous-unwind-tables", "-fno-stack-protector"),
    *("-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0"),
    *("--param=asan-stack=0", "--param=asan-globals=0"),
    *("-shared", "-fPIC", "-nostdinc", "-nostdlib", "-Wl,-Bsymbolic"),
)


@functools.cache
def _compiler() -> tuple[str, str]:
    """The compiler's path and version."""
    if platform.machine() != "x86_64":
        raise EmulationError(f"the emulator needs an x86-64 processor, and this one is {platform.machine()}")
    if not (path := shutil.which("g++")):
        raise EmulationError("the emulator needs a host C++ compiler, and no g++ is on the PATH. Install g++.")
    return path, subprocess.check_output([path, "--version"], text=True)


def _folder() -> Path:
    """What it holds is run, so nobody else may be able to put things there."""
    folder = emulator_dir()
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not access.is_trusted(folder.stat()):
        raise EmulationError(
            f"MXGEN_EMULATOR_CACHE: got {folder}, expected a folder of this user's or root's that is not open to all"
        )
    return folder


def _built(
    suffix: str, flags: Sequence[str], *, source: str | None = None, inputs: Sequence[Path] = (), headers: str = ""
) -> Path:
    """The cached output of one compiler run. `headers` is the text of whatever `source` includes from here."""
    compiler, version = _compiler()
    key = hashlib.sha256(repr((version, flags, source, inputs, headers)).encode()).hexdigest()[:32]
    folder = _folder()
    output = folder / f"{key}{suffix}"
    if output.exists():
        return output
    lock_path, partial = folder / f"{key}.lock", folder / f"{key}.{os.getpid()}.partial"
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            files = map(str, inputs or ("-I", HERE / "native", "-x", "c++", "-"))
            command = [compiler, *files, *flags, "-o", str(partial)]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            if result.returncode:
                raise EmulationError(f"g++ failed:\n{result.stderr[:6000]}")
            partial.replace(output)
        lock_path.unlink(missing_ok=True)
    return output


@functools.cache
def executable() -> Path:
    """The child program: native/ and every file in models/."""
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*/*.h")) if path.name != "cuda.h")

    def compile_file(path: Path) -> Path:
        return _built(".o", ("-c", *_MODEL_FLAGS), source=f'#line 1 "{path.name}"\n{path.read_text()}', headers=headers)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = tuple(pool.map(compile_file, sorted(HERE.glob("*/*.cpp"))))
    return _built(".exe", ("-rdynamic", "-ldl"), inputs=objects)


@functools.lru_cache(maxsize=1024)
def library(source: str) -> Path:
    """CUDA source as a shared library for the child program to load."""
    prelude = (HERE / "native" / "cuda.h").read_text()
    return _built(".so", _KERNEL_FLAGS, source=f'#line 1 "cuda.h"\n{prelude}#line 1 "kernel.cu"\n{translate(source)}')
