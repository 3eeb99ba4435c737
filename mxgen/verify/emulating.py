"""Puts the emulator in the place of a GPU, for CPU tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from mxgen.emulator.device import Emulator, Render
from mxgen.ops.dispatch import substituted
from mxgen.targets import Machine

SMS = 4  # few, so that the blocks of a small call take several tiles each


@contextlib.contextmanager
def emulating(machine: Machine, render: Render | None = None) -> Iterator[torch.device]:
    """Yields the CPU, on which calls now run `machine`'s kernels."""
    with substituted(torch.device("cpu"), Emulator(machine, render)):
        yield torch.device("cpu")
