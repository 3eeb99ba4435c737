"""Compiles each kernel once."""

from __future__ import annotations

import json
from collections.abc import Iterator

from mxgen.compiler import nvrtc
from mxgen.compiler.binary import Binary
from mxgen.compiler.store import Store
from mxgen.errors import CompileError
from mxgen.forking import delaying_forks
from mxgen.switches import switch

LAYOUT_VERSION = 1
KERNELS = Store("kernels")


@delaying_forks()
def cache_key(source: str, arch: str) -> str:
    """All that decides a cubin: the source includes no header, so no path or date matters."""
    return json.dumps([LAYOUT_VERSION, nvrtc.nvrtc_version(), nvrtc.options(), arch, source])


def compiling_is_off() -> bool:
    return switch("MXGEN_NO_COMPILE")


def compile_source(source: str, arch: str) -> Binary:
    """The cubin for `source`, from the cache if it is there. Safe in any number of threads and processes."""
    key = cache_key(source, arch)
    stored = KERNELS.get(key)
    if stored is not None:
        return Binary.from_bytes(stored)
    if compiling_is_off():
        major, minor = nvrtc.nvrtc_version()
        advice = KERNELS.why_refused(KERNELS.path(key)) or (
            "Run `mxgen build` on this call's spec with the same mxgen and NVRTC, as this user or root, or unset "
            "MXGEN_NO_COMPILE."
        )
        raise CompileError(
            f"MXGEN_NO_COMPILE is set, and {KERNELS.folder} has no usable {nvrtc.entry_name(source)} for {arch} from "
            f"NVRTC {major}.{minor}. {advice}"
        )
    with delaying_forks():
        binary = nvrtc.to_binary(source, arch)
    KERNELS.put(key, binary.to_bytes())
    return binary


def is_cached(source: str, arch: str) -> bool:
    """Whether another process would find this kernel on disk."""
    return KERNELS.read(KERNELS.path(cache_key(source, arch))) is not None


def why_not_cached(source: str, arch: str) -> str:
    """For a kernel that this process has compiled and another would not find: the reason, and what to do."""
    return KERNELS.why_lost(cache_key(source, arch))


def cached_binaries() -> Iterator[Binary]:
    """The sound entries on disk, the last used first."""
    for path, _ in KERNELS.entries():
        if (stored := KERNELS.read(path)) is not None:
            yield Binary.from_bytes(stored)
