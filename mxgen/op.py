"""`mxgen.load`: a spec as a Python op. Only calling the op needs torch."""

from __future__ import annotations

import contextlib
import difflib
import fnmatch
import inspect
from collections.abc import Callable
from typing import Any

from mxgen.codegen import render
from mxgen.errors import ArgumentError, ArgumentTypeError, DeviceError
from mxgen.forking import delaying_forks
from mxgen.plan.calls import ShapeLike, call_sizes, plan_call
from mxgen.plan.launches import Launches, describe_call
from mxgen.plan.program import Kernel, Program
from mxgen.plan.variants import check_steering, spec_kernels
from mxgen.runtime import driver
from mxgen.runtime.machine import target_of
from mxgen.spec import Spec, get_target, load_spec
from mxgen.spec.finding import SpecLike
from mxgen.targets import TARGETS, Machine, Target, machine_for

LISTED_NAMES = 5  # in a message


def _present_gpus() -> dict[Target, tuple[int, str]]:
    """The SMs and the name of the first GPU of each target."""
    gpus: dict[Target, tuple[int, str]] = {}
    with contextlib.suppress(DeviceError):
        for name, capability, sms in driver.describe()[1]:
            with contextlib.suppress(DeviceError):
                gpus.setdefault(target_of(capability, name), (sms, name))
    return gpus


def default_target(spec: Spec) -> Target:
    """The GPU present, else sm_90; but the spec's first target if it lists some and that one is not among them."""
    for target in (*_present_gpus(), TARGETS["sm_90"]):
        if target in spec.targets or not spec.targets:
            return target
    return spec.targets[0]


def planning_machine(spec: Spec, target: object = None) -> Machine:
    """For a target as a user spells it: such a GPU if one is present, else a typical one."""
    found = default_target(spec) if target is None else get_target(target)
    return machine_for(found, *_present_gpus().get(found, (found.typical_sms, "")))


def call_program(spec: Spec, shape: ShapeLike, target: object = None) -> Program:
    """The launches of the spec's call at `shape`, on contiguous and aligned tensors."""
    with delaying_forks():
        return plan_call(spec, planning_machine(spec, target), call_sizes(spec, shape))


class Op:
    """Takes and returns what the function of its spec's `op` does, less what the spec fixes."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def __repr__(self) -> str:
        then = f", then {self.spec.epilogue}" if self.spec.epilogue else ""
        to = f", to {self.spec.quantized}" if self.spec.quantized else ""
        return f"<mxgen op {self.spec.name}: {self.spec.op}, {self.spec.operands}{then}{to}>"

    def __call__(self, *args: Any, **options: Any) -> Any:
        from mxgen.ops.loaded import CALLS

        function = CALLS[self.spec.prologue or self.spec.op]
        try:
            return function(self.spec, *args, **options)
        except TypeError:
            _check_call(self.spec, function, args, options)
            raise

    def kernels(self, target: object = None, *, shape: ShapeLike | None = None) -> list[str]:
        """The names of all the kernels that a call may launch on `target`, such as "sm_90", or of those at `shape`."""
        return [kernel.name for kernel in select_kernels(self.spec, target, shape=shape)]

    def source(self, target: object = None, kernel: str | None = None, *, shape: ShapeLike | None = None) -> str:
        """The CUDA source of those kernels as one file. `kernel` keeps those that match a name or a pattern."""
        return "\n\n".join(map(render, matching(select_kernels(self.spec, target, shape=shape), kernel)))

    def launches(self, shape: ShapeLike, target: object = None) -> Launches:
        """What a call at `shape`, such as "16x4096x4096" or (16, 4096, 4096), launches, and why. It prints well."""
        with delaying_forks():
            return describe_call(self.spec, planning_machine(self.spec, target), call_sizes(self.spec, shape))


def _check_call(spec: Spec, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(spec, *args, **options)
    except TypeError as error:
        parameters = list(signature.parameters.values())[1:]
        usage = ", ".join(p.name + "=..." * (p.kind == p.KEYWORD_ONLY) for p in parameters)
        raise ArgumentTypeError(f"{spec.name}: {error}, expected op({usage}); the spec fixes the rest") from None


def select_kernels(spec: Spec, target: object = None, *, shape: ShapeLike | None = None) -> list[Kernel]:
    """A spec's kernels for a target as a user spells it: all of them, or those of one call."""
    if shape is not None:
        return call_program(spec, shape, target).kernels
    with delaying_forks():
        return spec_kernels(spec, default_target(spec) if target is None else get_target(target))


def matching(kernels: list[Kernel], pattern: str | None) -> list[Kernel]:
    """Those whose names match a pattern as a shell's, such as "*gemv*". There must be some."""
    if pattern is None:
        return kernels
    found = [kernel for kernel in kernels if isinstance(pattern, str) and fnmatch.fnmatchcase(kernel.name, pattern)]
    if not found:
        text, names = str(pattern)[:200], [kernel.name for kernel in kernels]
        close = [f"*{text}*"] if any(text in name for name in names) else difflib.get_close_matches(text, names, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        listed = ", ".join(names[:LISTED_NAMES]) + f" and {len(names) - LISTED_NAMES} more" * (
            len(names) > LISTED_NAMES
        )
        raise ArgumentError(f"kernel: got {pattern!r}{hint}, expected one of {listed}, or a pattern for some")
    return found


def load(spec: SpecLike, *, name: str | None = None) -> Op:
    """The op for a spec's path, a shipped spec's name or a dict. Its kernels compile when they are first called.

    `name` picks one spec from a file that holds several.
    """
    loaded = load_spec(spec, name=name)
    with delaying_forks():
        check_steering(loaded)
    return Op(loaded)
