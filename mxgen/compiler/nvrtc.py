"""Calls NVRTC."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Iterator

from mxgen.compiler import libnvrtc
from mxgen.compiler.binary import Binary
from mxgen.errors import CompileError

OPTIONS = (
    "-std=c++17",
    # Casts equal the reference byte for byte, so subnormals are kept and division is correctly rounded.
    "--ftz=false",
    "--prec-div=true",
    "--prec-sqrt=true",
    "--ptxas-options=-v",
)

_FILE = "kernel.cu"
_FIRST_WITH_CACHE = (12, 9)
_FIRST_WITH_ARCH = {"sm_103a": (12, 9), "sm_110a": (13, 0), "sm_121a": (12, 9)}


def nvrtc_version() -> tuple[int, int]:
    """The major and minor version of the NVRTC that compiles in this process."""
    return libnvrtc.load().version


def flags_for(arch: str) -> tuple[str, ...]:
    """What any version of NVRTC is told."""
    return f"--gpu-architecture={arch}", *OPTIONS


def options() -> tuple[str, ...]:
    """All that this NVRTC is told, but for the target."""
    # NVRTC's own cache starts CUDA, which breaks a later fork, and a hit in it has no ptxas log.
    return (*OPTIONS, "--no-cache") if nvrtc_version() >= _FIRST_WITH_CACHE else OPTIONS


def supported_archs() -> frozenset[int]:
    """The chips that this NVRTC compiles for, each as 10 major + minor of its compute capability."""
    calls, count = libnvrtc.load().calls, ctypes.c_int()
    _check(calls.nvrtcGetNumSupportedArchs(count), "count its targets")
    archs = (ctypes.c_int * count.value)()
    _check(calls.nvrtcGetSupportedArchs(archs), "list its targets")
    return frozenset(archs)


def require_arch(arch: str) -> None:
    """Raises if a target's `arch` came after this NVRTC."""
    loaded, needed = nvrtc_version(), _FIRST_WITH_ARCH.get(arch, libnvrtc.OLDEST)
    if loaded < needed:
        raise CompileError(
            f"{arch} needs NVRTC {_dotted(needed)} or later, and this is NVRTC {_dotted(loaded)}. mxgen takes the "
            f"NVRTC of torch's CUDA: install a torch built for CUDA {_dotted(needed)} or later."
        )


def _dotted(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)


def _status_name(status: int) -> str:
    return libnvrtc.load().calls.nvrtcGetErrorString(status).decode()


def _check(status: int, doing: str) -> None:
    if status:
        raise CompileError(f"NVRTC could not {doing}: {_status_name(status)}")


def _output(program: ctypes.c_void_p, kind: str) -> bytes:
    """A program's ProgramLog, PTX or CUBIN."""
    calls, size, doing = libnvrtc.load().calls, ctypes.c_size_t(), f"return a kernel's {kind}"
    _check(getattr(calls, f"nvrtcGet{kind}Size")(program, size), doing)
    data = ctypes.create_string_buffer(size.value)
    _check(getattr(calls, f"nvrtcGet{kind}")(program, data), doing)
    return data.raw


def _text(program: ctypes.c_void_p, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode(errors="replace")


def _quote_ptx(program: ctypes.c_void_p, log: str) -> str:
    """The lines that ptxas blames. It gives only their numbers, where the C++ front end quotes its own."""
    numbers = [int(n) for n in dict.fromkeys(re.findall(r"ptxas.*, line (\d+);", log))]
    with contextlib.suppress(CompileError):
        lines = _text(program, "PTX").splitlines() if numbers else []
        return "".join(f"\nPTX line {n}: {lines[n - 1].strip()}" for n in numbers[:10] if n <= len(lines))
    return ""


@contextlib.contextmanager
def _compiled(source: str, arch: str, virtual: bool = False) -> Iterator[ctypes.c_void_p]:
    """A `virtual` program stops at PTX."""
    require_arch(arch)
    arch = arch.replace("sm_", "compute_") if virtual else arch
    calls, program = libnvrtc.load().calls, ctypes.c_void_p()
    _check(calls.nvrtcCreateProgram(program, source.encode(), _FILE.encode(), 0, None, None), "take a kernel's source")
    try:
        words = [option.encode() for option in (f"--gpu-architecture={arch}", *options())]
        if status := calls.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words)):
            log = _text(program, "ProgramLog").strip()
            raise CompileError(
                f"NVRTC {_dotted(nvrtc_version())} refused {entry_name(source)} for {arch} ({_status_name(status)}):\n"
                f"{log}{_quote_ptx(program, log)}"
            )
        yield program
    finally:
        calls.nvrtcDestroyProgram(program)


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
    with _compiled(source, arch, virtual=True) as program:
        return _text(program, "PTX")
