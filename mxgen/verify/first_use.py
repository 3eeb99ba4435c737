"""Says which machine a call may be planned for, so that no Blackwell-only kernel, and no kernel on an unknown chip,
serves one before it has matched the reference on that device.

A kernel runs a small trial in a child process, and the verdict is kept on disk. After one failure its whole family
is replaced by the portable path for the rest of the process. On an unknown chip there is no other, so it raises.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from mxgen.codegen import render
from mxgen.compiler import Store, nvrtc_version
from mxgen.errors import DeviceError, MxgenWarning
from mxgen.plan.cast.problem import Cast
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import candidates
from mxgen.plan.moe.examples import outside_scratch
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.select import Way
from mxgen.runtime.device import Device
from mxgen.runtime.gpu import Gpu
from mxgen.runtime.isolated import GpuRig, NotStarted, Rig, run_isolated
from mxgen.targets import NARROW_TYPES, Machine
from mxgen.verify.cases import Trial, gemm_trial, moe_trial, quantize_trial

UNPROVEN_FAMILIES = {"tcgen05", "mma_scaled"}
CONVERSIONS = "FP4 and FP6 cast"

_PASSED = b"passed"
_VERDICTS = Store("proofs")

_lock = threading.Lock()
_failed: set[tuple[Rig, str]] = set()


def rig_for(device: Device) -> Rig | None:
    """Where `device`'s kernels are tried. Only a real GPU needs that."""
    return GpuRig(device.index, device.name) if isinstance(device, Gpu) else None


def _verdict(rig: Rig, trial: Trial) -> bytes:
    """`_PASSED`, or what went wrong. Raises NotStarted, which is not kept: the next process tries again."""
    key = repr((rig.describe(), nvrtc_version(), [render(kernel) for kernel in trial.program.kernels]))
    verdict = _VERDICTS.get(key)
    if verdict is None:
        contents, judge = trial.setup()
        try:
            fault = judge(run_isolated(rig, trial.program, contents))
        except NotStarted:
            raise
        except DeviceError as error:
            fault = str(error)
        verdict = _PASSED if fault is None else fault.encode()
        _VERDICTS.put(key, verdict)
    return verdict


def _fault(rig: Rig, trial: Trial) -> str | None:
    """What went wrong, and what to do about it."""
    try:
        verdict = _verdict(rig, trial)
    except NotStarted as error:
        verdict = str(error).encode()
    if verdict == _PASSED:
        return None
    names = " and ".join(kernel.name for kernel in trial.program.kernels)
    return (
        f"In the trial of {names}, {verdict.decode()}. Please report this on mxgen's issue tracker, with this message "
        "and the output of `mxgen doctor`. MXGEN_PORTABLE=1 skips the check, and `mxgen cache clear` repeats it."
    )


def _require_on_unknown_chip(device: Device, trial: Callable[[], Trial]) -> None:
    if not device.machine.target.known and not device.machine.portable and (rig := rig_for(device)):
        with _lock:
            fault = _fault(rig, trial())
        if fault is not None:
            raise DeviceError(f"mxgen's portable kernels did not pass their check on {rig.describe()}. {fault}")


def _passes(rig: Rig, family: str, trial: Trial) -> bool:
    with _lock:
        if (rig, family) in _failed:
            return False
        if (fault := _fault(rig, trial)) is None:
            return True
        _failed.add((rig, family))
    warnings.warn(
        f"mxgen's {family} kernels did not pass their check on {rig.describe()}, so it uses its portable ones, "
        f"which are slower. {fault}",
        MxgenWarning,
        stacklevel=2,
    )
    return False


def gemm_machine(device: Device, problem: Problem, config: Config) -> Machine:
    """`device.machine` itself if `config` may serve `problem`, else a portable stand-in, which needs its own config."""
    machine = device.machine
    _require_on_unknown_chip(device, partial(gemm_trial, problem, machine, config))
    if config.family in UNPROVEN_FAMILIES and (rig := rig_for(device)):
        # Invariance would break if some batch sizes passed and others then fell back.
        configs = [config, *candidates(problem, machine)] if problem.batch_invariant else [config]
        if not all(_passes(rig, config.family, gemm_trial(problem, machine, each)) for each in configs):
            return replace(machine, portable=True)
    return machine


def moe_machine(device: Device, layer: Layer, ways: tuple[Way, Way]) -> Machine:
    """As `gemm_machine`, for both of a layer's matmuls. Its other kernels use no instruction of Blackwell's own."""
    machine = device.machine
    if not machine.target.known:
        _require_on_unknown_chip(device, partial(moe_trial, layer, machine, ways))
        return machine
    found = (gemm_machine(device, outside_scratch(way.problem), way.config) for way in ways)
    return next((each for each in found if each is not machine), machine)


def quantize_machine(device: Device, cast: Cast) -> Machine:
    """`device.machine` itself if its conversions may serve `cast`, else a portable stand-in."""
    machine = device.machine
    _require_on_unknown_chip(device, partial(quantize_trial, cast, machine))
    narrow = cast.result.matrix.format.element in NARROW_TYPES
    converts = narrow and machine.target.narrow_convert and not machine.portable
    if converts and (rig := rig_for(device)) and not _passes(rig, CONVERSIONS, quantize_trial(cast, machine)):
        return replace(machine, portable=True)
    return machine
