"""Cubins to readable machine code."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mxgen.errors import CompileError


def find_nvdisasm() -> str | None:
    """The one from pip, else the one on PATH."""
    from_pip = (str(path) for entry in sys.path for path in Path(entry).absolute().glob("nvidia/*/bin/nvdisasm"))
    return next(from_pip, None) or shutil.which("nvdisasm")


def disassemble(cubin: bytes) -> str:
    program = find_nvdisasm()
    if program is None:
        raise CompileError("Reading machine code needs nvdisasm. Run: pip install nvidia-cuda-nvdisasm")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        result = subprocess.run([program, "--print-code", file.name], capture_output=True, text=True)
    if result.returncode:
        raise CompileError(f"{program} failed: {result.stderr.strip()}")
    return result.stdout
