"""Runs generated CUDA source on the CPU. See README.md in this folder."""

from tests.emulator.device import Emulator, emulated
from tests.emulator.errors import EmulationError

__all__ = ["EmulationError", "Emulator", "emulated"]
