"""Puts the emulator in the place of a GPU, for CPU tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import torch

from mxgen.emulator.device import Emulator, Render
from mxgen.ops.dispatch import substituted
from mxgen.spec import Spec
from mxgen.targets import Machine

SMS = 4  # few, so that the blocks of a small call take several tiles each
PERIOD = 512  # of N and K. Sizes that differ by a multiple of it have the same alignment and ragged edges
LEAST_N, LEAST_K = PERIOD, 4 * PERIOD  # several of the widest tiles, and of the deepest


@contextlib.contextmanager
def emulating(machine: Machine, render: Render | None = None) -> Iterator[torch.device]:
    """Yields the CPU, on which calls now run `machine`'s kernels."""
    with substituted(torch.device("cpu"), Emulator(machine, render)):
        yield torch.device("cpu")


def shrunk(spec: Spec) -> Spec:
    """With smaller constants for a large `n` or `k`. A real layer's would take the emulator minutes or hours."""
    n, k = (size and min(size, least + size % PERIOD) for size, least in ((spec.n, LEAST_N), (spec.k, LEAST_K)))
    return replace(spec, n=n, k=k)
