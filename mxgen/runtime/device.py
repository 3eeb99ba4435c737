"""What the tensor layer needs from something that runs programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from mxgen.errors import DeviceError
from mxgen.plan.program import Program
from mxgen.targets import Machine

Launcher = Callable[[int, Sequence[int]], None]
"""Takes a stream handle and the buffers' addresses, and queues a program's launches."""


class OtherSms(DeviceError):
    """A launcher launched nothing, because the stream does not have the SMs that its program was planned for."""


class Device(Protocol):
    machine: Machine

    def prepare(self, program: Program, buffers: Sequence[str]) -> Launcher:
        """Compiles and loads `program`. `buffers` names the addresses that the launcher will get, in order."""
        ...
