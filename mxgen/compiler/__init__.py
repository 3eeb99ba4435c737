"""CUDA source to cubins, through NVRTC and a disk cache. Needs no GPU and knows no formats."""

from mxgen.compiler.binary import Binary
from mxgen.compiler.cache import cached_binaries, compile_source, is_cached
from mxgen.compiler.nvdisasm import disassemble
from mxgen.compiler.nvrtc import nvrtc_version, to_ptx
from mxgen.compiler.store import Store, cache_dir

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
]
