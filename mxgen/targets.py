"""What each supported GPU can do."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.switches import switch


@dataclass(frozen=True)
class Target:
    name: str
    arch: str  # as NVRTC spells it
    shared_bytes: int  # the most that one block may use
    typical_sms: int  # for planning when no GPU is present
    fp8_convert: bool = False  # cvt to and from e4m3x2 and e5m2x2
    fp8_mma: bool = False  # mma.sync on FP8 runs on FP8 tensor cores
    tma: bool = False  # also mbarrier transactions, stmatrix, mul.bf16x2 and dependent launch
    wgmma: bool = False
    narrow_convert: bool = False  # cvt to and from FP6, FP4 and e8m0
    scaled_mma: bool = False  # block-scaled mma.sync
    tcgen05: bool = False
    known: bool = True  # False for a chip that is not listed below

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.name.removeprefix("sm_")), 10)


_BLACKWELL = {"fp8_convert": True, "tma": True, "narrow_convert": True}

TARGETS = {
    target.name: target
    for target in (
        Target("sm_80", "sm_80", 166_912, 108),
        Target("sm_86", "sm_86", 101_376, 82),
        Target("sm_87", "sm_87", 166_912, 16),
        Target("sm_89", "sm_89", 101_376, 128, fp8_convert=True, fp8_mma=True),
        Target("sm_90", "sm_90a", 232_448, 132, fp8_convert=True, tma=True, wgmma=True),
        Target("sm_100", "sm_100a", 232_448, 148, tcgen05=True, **_BLACKWELL),
        Target("sm_103", "sm_103a", 232_448, 148, tcgen05=True, **_BLACKWELL),
        Target("sm_110", "sm_110a", 232_448, 20, tcgen05=True, **_BLACKWELL),
        Target("sm_120", "sm_120a", 101_376, 170, fp8_mma=True, scaled_mma=True, **_BLACKWELL),
        Target("sm_121", "sm_121a", 101_376, 48, fp8_mma=True, scaled_mma=True, **_BLACKWELL),
    )
}


@dataclass(frozen=True)
class Machine:
    """The GPU that a plan is made for. `portable` keeps matmuls to cp.async, ldmatrix and unscaled mma.sync."""

    target: Target
    sms: int
    portable: bool = False
    dependent_launch: bool = True  # where the target has it

    @classmethod
    def typical(cls, target: Target) -> Machine:
        return cls(target, target.typical_sms)


def machine_for(target: Target, sms: int) -> Machine:
    """With the switches that the environment sets."""
    return Machine(target, sms, switch("MXGEN_PORTABLE"), switch("MXGEN_DEPENDENT_LAUNCH", default=True))
