"""From a chip and the environment to the machine that plans are made for."""

from __future__ import annotations

import os
from dataclasses import replace

from mxgen.compiler.nvrtc import nvrtc_version, supported_archs
from mxgen.errors import DeviceError
from mxgen.targets import TARGETS, Machine, Target

OLDEST = TARGETS["sm_80"]
COMMON = TARGETS["sm_86"]  # every later chip has its instructions, and at least its shared memory


def target_of(capability: tuple[int, int], gpu: str) -> Target:
    """A chip that only NVRTC knows gets the portable source. `gpu` names it in messages."""
    name = "sm_{}{}".format(*capability)
    if name in TARGETS:
        return TARGETS[name]
    if capability < OLDEST.capability:
        raise DeviceError(f"{gpu} is {name}, and mxgen needs {OLDEST.name} or later. Use another GPU, or CPU tensors.")
    if int(name.removeprefix("sm_")) not in supported_archs():
        major, minor = nvrtc_version()
        raise DeviceError(f"{gpu} is {name}, which NVRTC {major}.{minor} does not know. Install a later NVRTC.")
    return replace(COMMON, name=name, arch=name, known=False)


def machine_for(target: Target, sms: int) -> Machine:
    return Machine(
        target,
        sms,
        portable=os.environ.get("MXGEN_PORTABLE", "0") not in ("", "0"),
        dependent_launch=os.environ.get("MXGEN_DEPENDENT_LAUNCH", "").lower() not in ("0", "false", "no", "off"),
    )
