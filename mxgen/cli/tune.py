"""`mxgen tune`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mxgen.bench.suites import choose
from mxgen.bench.supervisor import Watch, supervise
from mxgen.cli.common import SPEC_HELP, as_options, count, finish, read_specs, report
from mxgen.errors import ArgumentError
from mxgen.plan.gemm import tuned
from mxgen.tune.saving import add_choices
from mxgen.tune.tasks import Outcome, Task, parse_shape, spec_tasks, suite_tasks


def tune(
    specs: Annotated[list[str] | None, typer.Argument(help=SPEC_HELP)] = None,
    shape: Annotated[
        list[str] | None, typer.Option(help="MxNxK, or GxMxNxK for G groups of M rows. May be repeated.")
    ] = None,
    suite: Annotated[
        list[str] | None, typer.Option(help="Tune the matmuls of a `mxgen bench` suite, or of all. May be repeated.")
    ] = None,
    wide: Annotated[
        bool, typer.Option("--wide/--narrow", help="Search all configs, or only those that `mxgen build` compiles.")
    ] = True,
    limit: Annotated[int | None, typer.Option(min=1, help="Try only this many configs, the likeliest first.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each of the fastest few configs.")] = 0.03,
    file: Annotated[Path | None, typer.Option(help="The tuning file to add to, in place of your own.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print the time of every config.")] = False,
    spec_lines: Annotated[
        bool, typer.Option("--spec-lines", help="Also print each winner as the tile and schedule of a spec.")
    ] = False,
) -> None:
    """Find the fastest tiles for a spec at given shapes, soak them, and keep them for later calls."""
    tasks = _tasks(specs or [], shape or [], suite or [])
    path = file or tuned.user_file()
    try:
        tuned.read(path)
    except tuned.TuningFileError as error:
        raise ArgumentError(f"{error}. It is left as it is: move it away, or name another with --file") from None

    stored, failed = 0, False
    for outcome in supervise(partial(_job, tasks, wide, limit, seconds)):
        for config, reason in outcome.failures.items():
            report(f"{outcome.task}: {config}: {reason}")
            failed = True
        if outcome.winner is not None:
            add_choices(path, {outcome.key: outcome.winner})
            stored += 1
            typer.echo(_summary(outcome) + f"\n{outcome.spec_lines}" * spec_lines)
        for config, microseconds in sorted(outcome.times.items(), key=lambda item: item[1]) if verbose else ():
            typer.echo(f"  {microseconds:9.1f} us  {config}")
    typer.echo(f"Stored {count(stored, 'choice')} in {path}")
    finish(failed)


def _tasks(specs: Sequence[str], shapes: Sequence[str], suites: Sequence[str]) -> list[Task]:
    if bool(specs) != bool(shapes) or not (specs or suites):
        raise ArgumentError(
            "--shape: expected a spec and at least one --shape, or a --suite: mxgen tune SPEC --shape 16x512x512"
        )
    sizes = [parse_shape(text) for text in shapes]
    found, errors = read_specs(specs) if specs else ([], [])
    finish(errors)
    with as_options("suite"):
        tasks = [task for spec in found for task in spec_tasks(spec, sizes)] + suite_tasks(choose(suites))
    if not tasks:
        raise ArgumentError(f"--suite: got {', '.join(suites)}, expected a suite with matmuls that are tuned")
    for spec in (spec for spec in found if spec.has_epilogue):
        note = "; N counts the rows of W, gate and up together" if spec.gated else ""
        typer.echo(f"{spec.name}: tuning the bare matmul, whose choices serve calls with any epilogue{note}")
    return tasks


def _summary(outcome: Outcome) -> str:
    assert outcome.winner is not None
    best, untuned = outcome.times[outcome.winner], outcome.times.get(outcome.default)
    gain = f", {untuned / best:.2f}x the cost model's choice" if untuned else ""
    return f"{outcome.task}: {outcome.winner}, {best:.1f} us, best of {len(outcome.times)}{gain}"


def _job(tasks: Sequence[Task], wide: bool, limit: int | None, seconds: float, watch: Watch) -> Iterator[Outcome]:
    from mxgen.tune.search import run

    return run(tasks, wide, limit, seconds, watch)
