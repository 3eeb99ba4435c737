"""Builds the emulator and its kernels with g++, into a cache that processes and runs share."""

import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.emulator.errors import EmulationError
from tests.emulator.translate import translate

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("MXGEN_EMULATOR_CACHE") or Path.home() / ".cache" / "mxgen-emulator")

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
def _compiler():
    """The compiler's path and version."""
    path = shutil.which("g++")
    if not path or platform.machine() != "x86_64":
        raise EmulationError(f"the emulator needs g++ on x86-64: got {path or 'no g++'} on {platform.machine()}")
    return path, subprocess.check_output([path, "--version"], text=True)


def _built(suffix, flags, *, source=None, inputs=(), headers=""):
    """The cached output of one compiler run. `headers` is the text of whatever `source` includes from here."""
    compiler, version = _compiler()
    key = hashlib.sha256(repr((version, flags, source, inputs, headers)).encode()).hexdigest()[:32]
    output = CACHE / f"{key}{suffix}"
    if output.exists():
        return output
    CACHE.mkdir(parents=True, exist_ok=True, mode=0o700)
    lock_path, partial = CACHE / f"{key}.lock", CACHE / f"{key}.{os.getpid()}.partial"
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            files = inputs or ("-I", HERE / "native", "-x", "c++", "-")
            command = [compiler, *files, *flags, "-o", partial]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            if result.returncode:
                raise EmulationError(f"g++ failed:\n{result.stderr[:6000]}")
            partial.replace(output)
        lock_path.unlink(missing_ok=True)
    return output


@functools.cache
def executable():
    """The child program: native/ and every file in models/."""
    headers = "".join(path.read_text() for path in sorted(HERE.glob("*/*.h")) if path.name != "cuda.h")

    def compile_file(path):
        return _built(".o", ("-c", *_MODEL_FLAGS), source=f'#line 1 "{path.name}"\n{path.read_text()}', headers=headers)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = tuple(pool.map(compile_file, sorted(HERE.glob("*/*.cpp"))))
    return _built(".exe", ("-rdynamic", "-ldl"), inputs=objects)


@functools.lru_cache(maxsize=1024)
def library(source):
    """CUDA source as a shared library for the child program to load."""
    prelude = (HERE / "native" / "cuda.h").read_text()
    return _built(".so", _KERNEL_FLAGS, source=f'#line 1 "cuda.h"\n{prelude}#line 1 "kernel.cu"\n{translate(source)}')
