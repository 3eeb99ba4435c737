"""`mxgen bench`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from mxgen.bench import plots, results, tables
from mxgen.bench.suites import SUITES, Suite, choose
from mxgen.bench.suites.cliffs import COUNT, SEED, cliffs
from mxgen.bench.supervisor import Watch, supervise
from mxgen.bench.warm import warm as warm_caches
from mxgen.errors import ArgumentError


def bench(
    suites: Annotated[list[str] | None, typer.Argument(help=f"all (the default), or of {', '.join(SUITES)}.")] = None,
    json: Annotated[Path | None, typer.Option(help="Write the results to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write headline.png and sweep.png to this folder.")] = None,
    seconds: Annotated[float, typer.Option(min=0, help="Time spent on each contender at each shape.")] = 0.1,
    warm: Annotated[bool, typer.Option("--warm", help="Only compile, in parallel, what a run will need.")] = False,
    load: Annotated[
        list[Path] | None,
        typer.Option("--from", help="Report saved results, with no GPU. Repeat to merge: later files win."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help=f"Of the random calls in cliffs. The default is {SEED}.")] = None,
    count: Annotated[int | None, typer.Option(min=1, help=f"How many of them to draw. The default is {COUNT}.")] = None,
    call: Annotated[list[int] | None, typer.Option(min=0, help="Draw only this one. May be repeated.")] = None,
) -> None:
    """Time mxgen beside its peers, and print Markdown tables."""
    chosen = choose(suites or ["all"])
    if seed is not None or count or call:
        if load or SUITES["cliffs"] not in chosen:
            raise ArgumentError("--seed, --count or --call: got one, expected them only when cliffs is run")
        if count and call:
            raise ArgumentError("--call: got it with --count, expected one of the two")
        drawn = cliffs(SEED if seed is None else seed, call or range(count or COUNT))
        chosen = [drawn if suite.name == drawn.name else suite for suite in chosen]
    if warm:
        if json or plot or load:
            raise ArgumentError("--warm: got it with --json, --plot or --from, expected none: it measures nothing")
        for line in warm_caches(chosen):
            typer.echo(line)
        return

    if load:
        found = results.merge([results.load(path) for path in load])
        found.rows = [row for row in found.rows if row.suite in {suite.name for suite in chosen}]
        typer.echo(tables.report(found))
        if json:
            results.save(found, json)
    else:
        found = _measure(chosen, seconds, json)
    if plot:
        written = plots.write_plots(found, plot)
        typer.echo(f"Wrote {', '.join(map(str, written))}" if written else "These suites have no plot.", err=True)


def _measure(suites: Sequence[Suite], seconds: float, path: Path | None) -> results.Results:
    start, found = time.monotonic(), None
    heats = supervise(partial(_job, suites, seconds))
    for suite in suites:
        for heat in itertools.islice(heats, len(suite.heats()) or 1):
            if found is None:
                found = results.Results(heat.card, heat.versions)
                typer.echo(tables.report(found))
            found.rows += heat.rows
            if path:
                results.save(found, path)
        assert found is not None
        typer.echo(f"\n{tables.suite_report(found, suite.name)}")
        typer.echo(f"\n{suite.name} done at {time.monotonic() - start:.0f} s", err=True)
    next(heats, None)  # lets the child end by itself
    assert found is not None
    return found


def _job(suites: Sequence[Suite], seconds: float, watch: Watch) -> Iterator[results.Results]:
    from mxgen.bench.runner import run

    return run(suites, seconds, watch)
