"""`mxgen check`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from mxgen import resources
from mxgen.bench.supervisor import Watch, supervise
from mxgen.cli.common import SpecsOrShipped, count, finish, read_specs, read_targets, report
from mxgen.codegen.render import edited_kernels, own_folder
from mxgen.errors import ArgumentError, MxgenError
from mxgen.op import Op, default_target
from mxgen.soak.selection import Soaked
from mxgen.spec import Spec
from mxgen.targets import Target, machine_for

if TYPE_CHECKING:
    import torch

SOAK_CALLS = 1_000_000


def check(
    specs: SpecsOrShipped = None,
    soak: Annotated[
        bool,
        typer.Option("--soak", help="Look for races: replay every matmul kernel at real sizes, and compare all bits."),
    ] = False,
    calls: Annotated[
        int | None, typer.Option(min=1, help=f"The fewest calls that --soak makes in all. Default: {SOAK_CALLS}.")
    ] = None,
    emulate: Annotated[
        bool, typer.Option("--emulate", help="Run the generated source on the CPU. Needs g++, and no GPU.")
    ] = False,
    target: Annotated[
        list[str] | None, typer.Option(metavar="SM", help="GPUs to emulate, or all, in place of the specs' own.")
    ] = None,
) -> None:
    """Compare the specs' kernels with the reference.

    They run on the GPU, or with --emulate on the CPU.
    """
    if calls and not soak:
        raise ArgumentError("--calls: got it without --soak, expected both or neither")
    if target and not emulate:
        raise ArgumentError("--target: got it without --emulate, expected both: a GPU runs only its own kernels")
    if soak and emulate:
        raise ArgumentError("--soak, --emulate: got both, expected at most one: the emulator always looks for races")
    targets = read_targets(target)
    own_folder()  # a wrong one is one error, and not a failure of each spec
    good, errors = read_specs(specs or [str(resources.SPECS)])
    finish(not good)
    if soak:
        passed = _soak(good, calls or SOAK_CALLS, all_tuned=not specs)
    else:
        passed = _emulate(good, targets) if emulate else _on_the_gpu(good)
        _say_what_was_edited()
    finish(errors or not passed)


def _on_the_gpu(good: Sequence[Spec]) -> bool:
    from mxgen.verify import spec_check

    place, target = spec_check.find_device()
    return _compare(good, place, target.name)


def _emulate(good: Sequence[Spec], targets: Sequence[Target]) -> bool:
    from mxgen.emulator.build import executable

    executable()  # with no compiler, one error and not one for each spec

    from mxgen.verify.emulating import SMS, emulating, shrunk

    by_target: dict[Target, list[Spec]] = {}
    for given in good:
        if (spec := shrunk(given)) != given:
            sizes = " and ".join(f"{axis} = {size}" for axis, size in (("n", spec.n), ("k", spec.k)) if size)
            print(f"note    {spec.name}: emulated with {sizes}, since its own sizes would take too long")
        for each in targets or spec.targets or [default_target(spec)]:
            by_target.setdefault(each, []).append(spec)
    passed = True
    for each, its_specs in by_target.items():
        with emulating(machine_for(each, SMS)) as place:
            passed &= _compare(its_specs, place, f"{each.name}, emulated")
    return passed


def _say_what_was_edited() -> None:
    if (folder := own_folder()) and edited_kernels:
        print(f"The templates in {folder} changed {count(len(edited_kernels), 'kernel')} of those that ran")
    elif folder:
        report(f"the templates in {folder} changed none of the kernels that ran", kind="warning")


def _compare(good: Sequence[Spec], place: torch.device, where: str) -> bool:
    from mxgen.verify import spec_check

    failures = 0
    for spec in good:
        try:
            outcomes = list(spec_check.run(Op(spec), place))
        except MxgenError as error:
            outcomes = [str(error)]
        wrong = [outcome for outcome in outcomes if outcome is not None]
        failures += bool(wrong)
        print(f"FAILED  {spec.name}: {wrong[0]}" if wrong else f"ok      {spec.name}: {count(len(outcomes), 'call')}")
    print(f"{len(good) - failures} of {count(len(good), 'spec')} matched the reference on {where}", flush=True)
    return not failures


def _soak(specs: Sequence[Spec], calls: int, *, all_tuned: bool) -> bool:
    if not any(spec.is_matmul or spec.op == "moe" for spec in specs):
        raise ArgumentError("--soak: got no spec of a matmul, expected at least one of gemm, grouped_gemm or moe")
    start, soaked = time.monotonic(), []
    outcomes = supervise(partial(_soak_job, specs, all_tuned, calls))
    for recipe, same in itertools.groupby(outcomes, lambda outcome: outcome.case.recipe):
        soaked += (group := list(same))
        faults = [f"FAILED  {outcome.case}: {outcome.fault}" for outcome in group if outcome.fault]
        print("\n".join(faults) or f"ok      {recipe}: {_totals(group)}", flush=True)
    failures = sum(outcome.fault is not None for outcome in soaked)
    verdict = f"{count(failures, 'case')} failed" if failures else "every bit was right"
    print(f"{_totals(soaked)} in {time.monotonic() - start:.0f} s: {verdict}")
    return not failures


def _totals(soaked: Sequence[Soaked]) -> str:
    kernels = {name for outcome in soaked for name in outcome.kernels}
    return f"{count(sum(outcome.calls for outcome in soaked), 'call')} of {count(len(kernels), 'kernel')}"


def _soak_job(specs: Sequence[Spec], all_tuned: bool, calls: int, watch: Watch) -> Iterator[Soaked]:
    from mxgen.soak.replay import run

    return run(specs, all_tuned, calls, watch)
