"""`mxgen check`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated

import typer

from mxgen import resources
from mxgen.bench.supervisor import Watch, supervise
from mxgen.cli.common import SPEC_HELP, count, finish, read_specs
from mxgen.errors import ArgumentError, MxgenError
from mxgen.op import Op
from mxgen.soak.selection import Soaked
from mxgen.spec import Spec

SOAK_CALLS = 1_000_000


def check(
    specs: Annotated[
        list[str] | None, typer.Argument(metavar="SPEC", help=f"{SPEC_HELP} Default: all shipped specs.")
    ] = None,
    soak: Annotated[
        bool,
        typer.Option("--soak", help="Look for races: replay every matmul kernel at real sizes, and compare all bits."),
    ] = False,
    calls: Annotated[
        int | None, typer.Option(min=1, help=f"The fewest calls that --soak makes in all. Default: {SOAK_CALLS}.")
    ] = None,
) -> None:
    """Run the specs' kernels on the GPU and compare them with the numpy reference."""
    if calls and not soak:
        raise ArgumentError("--calls: got it without --soak, expected both or neither")
    good, errors = read_specs(specs or [str(resources.SPECS)])
    finish(not good)
    passed = _soak(good, calls or SOAK_CALLS, all_tuned=not specs) if soak else _compare(good)
    finish(errors or not passed)


def _compare(good: Sequence[Spec]) -> bool:
    from mxgen.verify import spec_check

    place, target = spec_check.find_device()
    failures = 0
    for spec in good:
        try:
            outcomes = list(spec_check.run(Op(spec), place))
        except MxgenError as error:
            outcomes = [str(error)]
        wrong = [outcome for outcome in outcomes if outcome is not None]
        failures += bool(wrong)
        print(f"FAILED  {spec.name}: {wrong[0]}" if wrong else f"ok      {spec.name}: {count(len(outcomes), 'call')}")
    print(f"{len(good) - failures} of {count(len(good), 'spec')} matched the reference on {target.name}")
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
