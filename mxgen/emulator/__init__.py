"""Runs generated CUDA source on the CPU. docs/emulator.md says how, and what that can show."""

from mxgen.emulator.device import Emulator

__all__ = ["Emulator"]
