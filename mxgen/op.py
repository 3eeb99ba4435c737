"""`mxgen.load`: a spec as a Python op. Only calling the op needs torch."""

from __future__ import annotations

import contextlib
import difflib
import inspect
from collections.abc import Callable
from typing import Any

from mxgen.codegen import render
from mxgen.errors import ArgumentError, ArgumentTypeError, DeviceError
from mxgen.forking import delaying_forks
from mxgen.plan.calls import ShapeLike, call_sizes, plan_call
from mxgen.plan.program import Kernel, Program
from mxgen.plan.variants import check_tile, spec_kernels
from mxgen.runtime import driver
from mxgen.runtime.machine import target_of
from mxgen.spec import Spec, get_target, load_spec
from mxgen.spec.finding import SpecLike
from mxgen.targets import TARGETS, Machine, Target, machine_for


def _present_gpus() -> dict[Target, int]:
    """The SMs of the first GPU of each target."""
    gpus: dict[Target, int] = {}
    with contextlib.suppress(DeviceError):
        for name, capability, sms in driver.describe()[1]:
            with contextlib.suppress(DeviceError):
                gpus.setdefault(target_of(capability, name), sms)
    return gpus


def default_target(spec: Spec) -> Target:
    """The GPU present, else sm_90; but the spec's first target if it lists some and that one is not among them."""
    for target in (*_present_gpus(), TARGETS["sm_90"]):
        if target in spec.targets or not spec.targets:
            return target
    return spec.targets[0]


def planning_machine(spec: Spec, target: object = None) -> Machine:
    """For a target as a user spells it: with the SMs of such a GPU if one is present, else with a typical number."""
    found = default_target(spec) if target is None else get_target(target)
    return machine_for(found, _present_gpus().get(found, found.typical_sms))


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

    def kernels(self, target: object = None) -> list[str]:
        """The names of all the kernels that a call may launch on `target`, such as "sm_90"."""
        return [kernel.name for kernel in select_kernels(self.spec, target)]

    def source(self, target: object = None, kernel: str | None = None) -> str:
        """The CUDA source of all those kernels as one file, or of the one named."""
        return "\n\n".join(map(render, select_kernels(self.spec, target, kernel)))


def _check_call(spec: Spec, function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(spec, *args, **options)
    except TypeError as error:
        parameters = list(signature.parameters.values())[1:]
        usage = ", ".join(p.name + "=..." * (p.kind == p.KEYWORD_ONLY) for p in parameters)
        raise ArgumentTypeError(f"{spec.name}: {error}, expected op({usage}); the spec fixes the rest") from None


def select_kernels(spec: Spec, target: object = None, name: str | None = None) -> list[Kernel]:
    """A spec's kernels for a target as a user spells it: all of them, or the one named."""
    with delaying_forks():
        kernels = spec_kernels(spec, default_target(spec) if target is None else get_target(target))
    if name is None:
        return kernels
    by_name = {kernel.name: kernel for kernel in kernels}
    if not isinstance(name, str) or name not in by_name:
        close = difflib.get_close_matches(str(name)[:200], by_name, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ArgumentError(f"kernel: got {name!r}{hint}, expected one of {', '.join(by_name)}")
    return [by_name[name]]


def load(spec: SpecLike, *, name: str | None = None) -> Op:
    """The op for a spec's path, a shipped spec's name or a dict. Its kernels compile when they are first called.

    `name` picks one spec from a file that holds several.
    """
    loaded = load_spec(spec, name=name)
    with delaying_forks():
        check_tile(loaded)
    return Op(loaded)
