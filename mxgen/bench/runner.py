"""Runs suites: compiles, checks, then times the contenders of each shape together."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from mxgen.bench import contenders, timer
from mxgen.bench.compile_time import compile_rows
from mxgen.bench.contenders import call_once
from mxgen.bench.operands import Entry
from mxgen.bench.results import Results, Row, Timing
from mxgen.bench.suites import AnyShape, CastContender, Contender, Read, Suite, humming_entries
from mxgen.bench.supervisor import Failure, Watch
from mxgen.compiler import nvrtc_version

OUR_LIMIT = 15.0  # seconds after which a step counts as hung
PEER_LIMIT = 240.0  # a peer may compile first


@dataclass(frozen=True)
class Ready:
    """A contender that has passed its check, in the form that its clock takes."""

    timed: Any
    extra_bytes: int | None


def run(suites: Sequence[Suite], seconds: float, watch: Watch) -> Iterator[Results]:
    """The job for `supervise`: the rows of one shape at a time."""
    place = contenders.current_gpu()
    card, versions = torch.cuda.get_device_name(place), _versions()
    compile_suites(suites, place)
    if humming := humming_entries(suites):
        # Its errors are dropped here: each heat meets them again, and reports them.
        compile_humming = partial(contenders.compile_peer, humming, place)
        watch.attempt("compiling Humming", compile_humming, partial(contenders.settle, place), 4 * PEER_LIMIT)
    heats = [(suite, shape) for suite in suites for shape in suite.heats() or [None]]
    for suite, shape in heats[watch.delivered :]:
        if shape is None:
            yield Results(card, versions, compile_rows(suite, contenders.machine_of(place)))
            continue
        with contenders.portable_path(place) if suite.portable else contextlib.nullcontext():
            rows = run_heat(suite, shape, place, seconds, watch)
        yield Results(card, versions, rows)
        contenders.release_memory(place)


def compile_suites(suites: Sequence[Suite], place: torch.device) -> int:
    """Compiles mxgen's kernels for `suites` in parallel, and counts them."""
    machine = contenders.machine_of(place)
    rehearsals = [
        (replace(machine, portable=machine.portable or suite.portable), partial(call_once, contender, shape, place))
        for suite in suites
        for shape, heat in suite.heats().items()
        for contender in heat
        if contender.ours or isinstance(contender, Read)
    ]
    return contenders.compile_ahead(place, rehearsals)


def run_heat(suite: Suite, shape: AnyShape, place: torch.device, seconds: float, watch: Watch) -> list[Row]:
    settle = partial(contenders.settle, place)
    record: Callable[[Sequence[timer.Call]], Any] = timer.capture if suite.clock == "gpu" else _warmed
    clock: Callable[..., dict[Contender, float]] = timer.race if suite.clock == "gpu" else timer.time_host

    ready: dict[Contender, Ready] = {}
    timings: dict[Contender, Timing] = {}
    contender: Any  # each kind counts the work of its own kind of shape
    for contender in suite.heats()[shape]:
        # The key has no shape, so a contender that brings the process down is left out of the rest of its suite.
        step = partial(_ready, contender, shape, place, record)
        outcome = watch.attempt((suite.name, contender), step, settle, OUR_LIMIT if contender.ours else PEER_LIMIT)
        if isinstance(outcome, Failure):
            timings[contender] = Timing(error=outcome.reason)
        else:
            ready[contender] = outcome

    race = partial(clock, {contender: entry.timed for contender, entry in ready.items()}, seconds)
    times = watch.attempt((suite.name, shape), race, settle, OUR_LIMIT + 10 * seconds * len(ready))
    for contender, entry in ready.items():
        if isinstance(times, Failure):
            timings[contender] = Timing(error=times.reason)
        else:
            timings[contender] = Timing(round(times[contender], 3), contender.amount(shape), entry.extra_bytes)

    rows = []
    for pair in suite.comparisons:
        if shape in pair.shapes:
            unit = "" if suite.clock == "host" else "TB/s" if isinstance(pair.ours, CastContender) else "TFLOP/s"
            names = (suite.name, pair.ours.name, pair.peer.name, str(shape))
            rows.append(Row(*names, shape.m, unit, timings[pair.ours], timings[pair.peer]))
    return rows


def _ready(contender: Contender, shape: AnyShape, place: torch.device, record: Callable[..., Any]) -> Ready | Failure:
    entry = contenders.enter(contender, shape, place)
    if entry.check and (mismatch := entry.check()):
        return Failure(f"wrong result: {mismatch}")
    extra_bytes = _extra_bytes(entry) if contender.ours and place.type == "cuda" else None
    return Ready(record(entry.calls), extra_bytes)


def _warmed(calls: Sequence[timer.Call]) -> timer.Call:
    calls[0]()
    return calls[0]


def _extra_bytes(entry: Entry) -> int:
    torch.cuda.reset_peak_memory_stats()
    _result = entry.calls[0]()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "NVRTC": "{}.{}".format(*nvrtc_version())}
    for package in ("mxgen", "triton", "torchao", "humming-kernels"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
