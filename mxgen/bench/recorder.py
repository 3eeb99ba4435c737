"""Finds out which kernels a call needs, without running them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from mxgen.ops import dispatch
from mxgen.plan.program import Kernel, Program
from mxgen.runtime.device import Launcher
from mxgen.targets import Machine


@dataclass(eq=False)
class Recorder:
    """A device that launches nothing, and reports each kernel the first time that a call needs it."""

    machine: Machine
    report: Callable[[Kernel], object]
    seen: set[Kernel] = field(default_factory=set)

    def prepare(self, program: Program, buffers: Sequence[str]) -> Launcher:
        for kernel in program.kernels:
            if kernel not in self.seen:
                self.seen.add(kernel)
                self.report(kernel)
        return lambda stream, addresses: None


def needs_new_kernels(calls: Iterable[Callable[[], object]], place: torch.device) -> list[bool]:
    """For each call, whether it needs a kernel that none before it did. The reference needs none."""
    device = dispatch.device_for(place)
    if device is None:
        return [False for _ in calls]
    reported: list[Kernel] = []
    found = []
    with dispatch.substituted(place, Recorder(device.machine, reported.append)):
        for call in calls:
            reported.clear()
            call()
            found.append(bool(reported))
    return found
