"""What each supported GPU can do."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import E2M1, E2M3, E3M2, E4M3, E5M2, Element
from mxgen.switches import switch

FP8_TYPES = (E4M3, E5M2)
NARROW_TYPES = (E2M3, E3M2, E2M1)
"""With `FP8_TYPES`, the elements that some GPU converts and multiplies. Any other goes by its bit fields."""


@dataclass(frozen=True)
class Target:
    """One flag for each capability."""

    name: str
    arch: str  # as NVRTC spells it
    shared_bytes: int  # the most that one block may use
    typical_sms: int  # for planning when no GPU is present
    xorsign_max: bool = False  # max.xorsign.abs
    bf16_multiply: bool = False  # mul.bf16x2
    fp8_convert: bool = False  # cvt to and from FP8_TYPES
    narrow_convert: bool = False  # cvt to and from NARROW_TYPES and e8m0
    dependent_launch: bool = False  # griddepcontrol
    clusters: bool = False
    tma: bool = False  # with the mbarrier transactions that count its bytes
    fp8_mma: bool = False  # mma.sync on FP8 runs on FP8 tensor cores
    scaled_mma: bool = False  # block-scaled mma.sync
    wgmma: bool = False
    tcgen05: bool = False
    measured: bool = False  # register caps and launch sizes were fitted on it
    known: bool = True  # False for a chip that is not listed below

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.name.removeprefix("sm_")), 10)

    def converts(self, element: Element) -> bool:
        """Whether it has instructions that convert to and from `element`."""
        return (self.fp8_convert and element in FP8_TYPES) or (self.narrow_convert and element in NARROW_TYPES)


_SINCE_86 = {"xorsign_max": True}
_SINCE_89 = _SINCE_86 | {"fp8_convert": True}
_SINCE_90 = _SINCE_89 | {"bf16_multiply": True, "dependent_launch": True, "clusters": True, "tma": True}
_SINCE_100 = _SINCE_90 | {"narrow_convert": True}

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "sm_80", 166_912, 108),
        Target("sm_86", "sm_86", 101_376, 82, **_SINCE_86),
        Target("sm_87", "sm_87", 166_912, 16, **_SINCE_86),
        Target("sm_89", "sm_89", 101_376, 128, fp8_mma=True, **_SINCE_89),
        Target("sm_90", "sm_90a", 232_448, 132, wgmma=True, measured=True, **_SINCE_90),
        Target("sm_100", "sm_100a", 232_448, 148, tcgen05=True, **_SINCE_100),
        Target("sm_103", "sm_103a", 232_448, 148, tcgen05=True, **_SINCE_100),
        Target("sm_110", "sm_110a", 232_448, 20, tcgen05=True, **_SINCE_100),
        Target("sm_120", "sm_120a", 101_376, 170, fp8_mma=True, scaled_mma=True, **_SINCE_100),
        Target("sm_121", "sm_121a", 101_376, 48, fp8_mma=True, scaled_mma=True, **_SINCE_100),
    )
}


OTHER_CARDS = ("H100",)
"""They have the H200's target and SMs, but some measured choices of their own."""


@dataclass(frozen=True)
class Machine:
    """The GPU that a plan is made for. `portable` keeps matmuls to cp.async, ldmatrix and unscaled mma.sync."""

    target: Target
    sms: int
    portable: bool = False
    dependent_launch: bool = True  # where the target has it
    card: str = ""  # one of `OTHER_CARDS`, or none

    @classmethod
    def typical(cls, target: Target) -> Machine:
        return cls(target, target.typical_sms)


def machine_for(target: Target, sms: int, gpu_name: str = "") -> Machine:
    """With the switches that the environment sets."""
    card = next((each for each in OTHER_CARDS if each in gpu_name), "")
    return Machine(target, sms, switch("MXGEN_PORTABLE"), switch("MXGEN_DEPENDENT_LAUNCH", default=True), card)
