"""Calls NVRTC."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any

from mxgen.compiler.binary import Binary
from mxgen.errors import CompileError

OPTIONS = (
    "-std=c++17",
    # Casts equal the reference byte for byte, so subnormals are kept and division is correctly rounded.
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--ptxas-options=-v",
    # NVRTC's own cache starts CUDA, which breaks a later fork, and a hit in it has no ptxas log.
    "--no-cache",
)

_FILE = "kernel.cu"
_REMEDY = "Run: pip install 'cuda-bindings>=13.0.3,<14' 'nvidia-cuda-nvrtc>=13.0,<14'"


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise CompileError(f"NVRTC could not be loaded ({reason}). {_REMEDY}") from error
    if major < 13:
        raise CompileError(f"NVRTC: got version {major}.{minor}, expected 13.0 or later. {_REMEDY}")
    return nvrtc


def nvrtc_version() -> tuple[int, int]:
    """The major and minor version of the NVRTC that this process has loaded."""
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def _output(program: Any, kind: str) -> bytes:
    """A program's ProgramLog, PTX or CUBIN."""
    nvrtc = _library()
    status, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
    if not int(status):
        data = bytearray(size)
        (status,) = getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
    if int(status):
        raise CompileError(f"NVRTC could not return a kernel's {kind}: {status.name}")
    return bytes(data)


def _text(program: Any, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")


def _quote_ptx(program: Any, log: str) -> str:
    """The lines that ptxas blames. It gives only their numbers, where the C++ front end quotes its own."""
    numbers = [int(n) for n in dict.fromkeys(re.findall(r"ptxas.*, line (\d+);", log))]
    with contextlib.suppress(CompileError):
        lines = _text(program, "PTX").splitlines() if numbers else []
        return "".join(f"\nPTX line {n}: {lines[n - 1].strip()}" for n in numbers[:10] if n <= len(lines))
    return ""


@contextlib.contextmanager
def _compiled(source: str, arch: str) -> Iterator[Any]:
    nvrtc = _library()
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), _FILE.encode(), 0, [], [])
    if int(status):
        raise CompileError(f"NVRTC could not take a kernel's source: {status.name}")
    try:
        options = [option.encode() for option in (f"--gpu-architecture={arch}", *OPTIONS)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if int(status):
            log = _text(program, "ProgramLog").strip()
            major, minor = nvrtc_version()
            raise CompileError(
                f"NVRTC {major}.{minor} refused {entry_name(source)} for {arch} ({status.name}):\n"
                f"{log}{_quote_ptx(program, log)}"
            )
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def entry_name(source: str) -> str:
    """The first kernel in `source`, for messages."""
    found = re.search(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)", source)
    return found[1] if found else "a kernel"


def to_binary(source: str, arch: str) -> Binary:
    """Compiles, with no cache."""
    with _compiled(source, arch) as program:
        return Binary(arch, _output(program, "CUBIN"), _text(program, "ProgramLog"))


def to_ptx(source: str, arch: str) -> str:
    """The PTX for `source`, to read. It is neither cached nor ever loaded."""
    with _compiled(source, arch.replace("sm_", "compute_")) as program:
        return _text(program, "PTX")
