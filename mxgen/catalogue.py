"""The kernels that a spec may launch."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from mxgen.errors import ArgumentError, DeviceError, SpecError
from mxgen.plan.cast.catalogue import dequantize_kernels, quantize_kernels
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.gemm.catalogue import example_problem, gemm_kernels
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.program import Buffer, Kernel, Pointer, Program
from mxgen.runtime import driver
from mxgen.runtime.machine import machine_for, target_of
from mxgen.spec import Operand, Spec
from mxgen.targets import TARGETS, Machine, Target

LARGE = 4096
GROUPS = 8


def _present_targets() -> list[Target]:
    targets = []
    with contextlib.suppress(DeviceError):
        for name, capability, _ in driver.describe()[1]:
            with contextlib.suppress(DeviceError):
                targets.append(target_of(capability, name))
    return targets


def default_target(spec: Spec) -> Target:
    """The GPU present, else sm_90; but the spec's first target if it lists some and that one is not among them."""
    for target in (*_present_targets(), TARGETS["sm_90"]):
        if target in spec.targets or not spec.targets:
            return target
    return spec.targets[0]


def large_problem(spec: Spec, target: Target) -> Problem:
    return example_problem(
        spec.a.format,
        spec.b.format,
        LARGE,
        LARGE,
        LARGE,
        a_swizzled=spec.a.swizzled,
        w_swizzled=spec.b.swizzled,
        out=spec.out,
        precision=spec.precision,
        grouping=spec.grouping,
        groups=GROUPS if spec.op == "grouped_gemm" else 1,
        batch_invariant=spec.batch_invariant,
        tile=spec.tile_for(target),
    )


def _matmul_kernels(spec: Spec, machine: Machine, main_only: bool) -> list[Kernel]:
    problem = large_problem(spec, machine.target)
    try:
        main = plan_gemm(problem, machine).kernels
        return main if main_only else main + gemm_kernels(problem, machine) + _unswizzling_kernels(spec, machine)
    except ArgumentError as error:
        reason = str(error)
        if reason.startswith("tile: "):
            raise SpecError(spec.tile_origin + reason.removeprefix("tile")) from None
        raise SpecError(f"{spec.origin}: {reason}") from None


def _unswizzling_kernels(spec: Spec, machine: Machine) -> list[Kernel]:
    """Where offsets cut an operand whose scales were swizzled as one matrix, the call makes them plain first.

    A stack of `a` with swizzled scales is made plain and swizzled again, as one tall matrix.
    """
    program, anywhere = Program(machine), Pointer(Buffer("scales", LARGE))
    scales = PlainScales(anywhere, 1, 1, 1, (0, 0, 1))
    add_swizzle(program, scales, anywhere, inverse=True)
    if spec.grouping == "batch":
        add_swizzle(program, scales, anywhere)
        return program.kernels if spec.a.swizzled else []
    a_choices = (spec.a, Operand(spec.a.format)) if spec.grouping in ("m", "k") else (spec.a,)
    b_choices = (spec.b, Operand(spec.b.format)) if spec.grouping in ("n", "k") else (spec.b,)
    others = [replace(spec, a=a, b=b) for a in a_choices for b in b_choices if (a, b) != (spec.a, spec.b)]
    if not others:
        return []
    return program.kernels + [
        k for other in others for k in gemm_kernels(large_problem(other, machine.target), machine)
    ]


def _cast_kernels(spec: Spec, machine: Machine, main_only: bool) -> list[Kernel]:
    format, swizzled = spec.a.format, spec.a.swizzled
    try:
        if spec.op == "dequantize":
            return dequantize_kernels(format, out=spec.out, swizzled=swizzled, machine=machine)
        return [
            kernel
            for source in spec.inputs[: 1 if main_only else None]
            for kernel in quantize_kernels(
                format,
                source=source,
                swizzled=swizzled,
                scale_rounding=spec.scale_rounding,
                prologue=spec.prologue,
                machine=machine,
                main_only=main_only,
            )
        ]
    except ArgumentError as error:
        raise SpecError(f"{spec.origin}: {error}") from None


def spec_kernels(spec: Spec, target: Target, *, main_only: bool = False) -> list[Kernel]:
    """All that any call may launch on `target`, or with `main_only` those of one large, aligned call."""
    machine = machine_for(target, target.typical_sms)
    list_kernels = _matmul_kernels if spec.is_matmul else _cast_kernels
    kernels = list_kernels(spec, machine, main_only)
    if (target.narrow_convert or not target.known) and not machine.portable and not main_only:
        # Blackwell's own kernels, and all on an unknown chip, prove themselves before they serve, a fused cast through
        # the plain one. On Blackwell, the portable kernels stand in for any that fail.
        if spec.prologue:
            kernels += _cast_kernels(replace(spec, prologue=None), machine, main_only=False)
        with contextlib.suppress(SpecError):  # an explicit tile that only the chip's own kernels fit
            kernels += list_kernels(spec, replace(machine, portable=True), main_only)
    return list(dict.fromkeys(kernels))


def check_tile(spec: Spec) -> None:
    """Refuses an explicit tile that fits none of the spec's targets. It starts no GPU, so it is safe before a fork."""
    refusals = []
    for target in (spec.targets or (TARGETS["sm_90"], *TARGETS.values())) if spec.tiles else ():
        try:
            spec_kernels(spec, target, main_only=True)
            return
        except SpecError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
