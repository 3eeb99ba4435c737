"""Runs kernels that were planned for a machine other than this one."""

import contextlib

import torch

from mxgen.ops.dispatch import substituted
from tests.emulator import emulated


@contextlib.contextmanager
def posing_as(machine, *, on_gpu):
    """Yields the torch.device whose calls are planned for `machine`: the current GPU, or the CPU with the emulator."""
    if on_gpu:
        from mxgen.runtime.gpu import Gpu

        place = torch.device("cuda", torch.cuda.current_device())
        with substituted(place, Gpu(place.index, machine)):
            yield place
    else:
        with emulated(machine.target, machine.sms, machine.portable) as place:
            yield place
