"""From a chip to the target that its kernels are made for."""

from __future__ import annotations

from dataclasses import replace

from mxgen.compiler.nvrtc import nvrtc_version, supported_archs
from mxgen.errors import DeviceError
from mxgen.targets import TARGETS, Target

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
