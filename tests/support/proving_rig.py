"""The emulator as a place for trials. A child process imports this file, so it stays clear of torch."""

import resource
from dataclasses import dataclass

import numpy as np

from mxgen import codegen
from mxgen.emulator import Emulator
from mxgen.emulator.build import executable
from mxgen.emulator.child import child
from mxgen.plan.program import WORKSPACE


def aligned(array):
    """A copy that starts where a GPU's allocation would."""
    room = np.empty(array.nbytes + 256, np.uint8)
    copy = room[-room.ctypes.data % 256 :][: array.nbytes]
    copy[:] = array
    return copy


@dataclass(frozen=True)
class EmulatorRig:
    damage: tuple[str, str] = ("", "")  # text in a kernel, and what replaces it
    name: str = "an emulator"
    cpu_seconds: int = 0  # a limit for the emulator's own process, which would outlive a child that hangs

    def describe(self):
        return self.name

    def render(self, kernel):
        return codegen.render(kernel).replace(*self.damage)

    def load(self, program, memory):
        launch = Emulator(program.machine, self.render).prepare(program, (*memory, WORKSPACE))
        memory.update({name: aligned(array) for name, array in memory.items()})
        executable()  # built here, outside the time limit
        if self.cpu_seconds:
            with child() as emulator:
                resource.prlimit(emulator._process.pid, resource.RLIMIT_CPU, (self.cpu_seconds, self.cpu_seconds))
        return lambda: launch(0, [*(array.ctypes.data for array in memory.values()), 0])
