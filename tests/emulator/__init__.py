"""The emulator's own tests, and its names for all the others."""

from mxgen.emulator import Emulator
from mxgen.errors import EmulationError
from mxgen.targets import TARGETS, Machine
from mxgen.verify.emulating import SMS, emulating

__all__ = ["EmulationError", "Emulator", "emulated"]


def emulated(target, sms=SMS, portable=False, *, render=None):
    """Runs the kernels of calls on CPU tensors in the emulator. `target` is a Target or its name. Yields the CPU."""
    return emulating(Machine(TARGETS[target] if isinstance(target, str) else target, sms, portable), render)
