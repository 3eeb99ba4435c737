"""CUDA source to cubins, through NVRTC and a disk cache. Needs no GPU and knows no formats."""

from mxgen.compiler import nvrtc
from mxgen.compiler.binary import Binary
from mxgen.compiler.cache import cached_binaries, compile_source, is_cached, why_not_cached
from mxgen.compiler.nvdisasm import disassemble
from mxgen.compiler.store import Store
from mxgen.forking import delaying_forks
from mxgen.places import cache_dir

nvrtc_version = delaying_forks()(nvrtc.nvrtc_version)
to_ptx = delaying_forks()(nvrtc.to_ptx)

__all__ = [
    "Binary",
    "Store",
    "cache_dir",
    "cached_binaries",
    "compile_source",
    "disassemble",
    "is_cached",
    "nvrtc_version",
    "to_ptx",
    "why_not_cached",
]
