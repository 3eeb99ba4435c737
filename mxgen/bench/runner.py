"""Runs suites: compiles, checks, then times the contenders of each shape together."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from mxgen.bench import contenders, floors, timer
from mxgen.bench.compile_time import compile_rows
from mxgen.bench.contenders import call_and_check
from mxgen.bench.operands import Entry
from mxgen.bench.results import Results, Row, Timing
from mxgen.bench.suites import AnyShape, CastContender, Contender, Floor, NewM, Read, Suite, peer_entries
from mxgen.bench.supervisor import Failure, Watch
from mxgen.compiler import nvrtc_version

OUR_LIMIT = 15.0  # seconds after which a step counts as hung
LONG_LIMIT = 240.0  # a peer may compile first, and so may one of many new M


@dataclass(frozen=True)
class Ready:
    """A contender that has passed its check, in the form that its clock takes."""

    timed: Any
    extra_bytes: int | None
    microseconds: float | None = None  # if it has a clock of its own


def run(suites: Sequence[Suite], seconds: float, watch: Watch) -> Iterator[Results]:
    """The job for `supervise`: the rows of one shape at a time."""
    place = contenders.current_gpu()
    card, versions = torch.cuda.get_device_name(place), _versions()
    compile_suites(suites, place)
    if humming := peer_entries(suites, "Humming"):
        # Its errors are dropped here: each heat meets them again, and reports them.
        compile_humming = partial(contenders.compile_peer, humming, place)
        watch.attempt("compiling Humming", compile_humming, partial(contenders.settle, place), 4 * LONG_LIMIT)
    heats = [(suite, shape) for suite in suites for shape in suite.heats() or [None]]
    rates: dict[str, Timing] = {}
    for suite, shape in heats[watch.delivered :]:
        if shape is None:
            yield Results(card, versions, compile_rows(suite, contenders.machine_of(place)))
            continue
        if suite.has_floors and not rates:
            rates = measure_rates(place, seconds, watch)
        with contenders.portable_path(place) if suite.portable else contextlib.nullcontext():
            rows = run_heat(suite, shape, place, seconds, watch, rates)
        yield Results(card, versions, rows)
        contenders.release_memory(place)


def compile_suites(suites: Sequence[Suite], place: torch.device) -> int:
    """Compiles mxgen's kernels for `suites` in parallel, and counts them."""
    machine = contenders.machine_of(place)
    heats = [(suite.portable, shape, heat) for suite in suites for shape, heat in suite.heats().items()]
    if any(suite.has_floors for suite in suites):
        heats += [(False, shape, list(probes)) for shape, probes in floors.PROBES.values()]
    rehearsals = [
        (replace(machine, portable=machine.portable or portable), partial(call_and_check, contender, shape, place))
        for portable, shape, heat in heats
        for contender in heat
        if contender.ours or isinstance(contender, Read)
    ]
    return contenders.compile_ahead(place, rehearsals)


def measure_rates(place: torch.device, seconds: float, watch: Watch) -> dict[str, Timing]:
    """For each resource that a floor may rest on, the timing of its fastest probe."""
    rates = {}
    for resource, (shape, probes) in floors.PROBES.items():
        timings = _time_together(Suite(resource, "", ()), probes, shape, place, seconds, watch)
        rates[resource] = max(timings.values(), key=lambda timing: timing.rate or 0)
    return rates


def run_heat(
    suite: Suite,
    shape: AnyShape,
    place: torch.device,
    seconds: float,
    watch: Watch,
    rates: Mapping[str, Timing] | None = None,
) -> list[Row]:
    """A suite that has floors needs the `rates` of `measure_rates`."""
    timings, rows = _time_together(suite, suite.heats()[shape], shape, place, seconds, watch), []
    for pair in suite.comparisons:
        if shape not in pair.shapes:
            continue
        ours = timings[pair.ours]
        if isinstance(pair.peer, Floor):
            assert rates is not None
            unit, theirs = floors.floor(pair.ours, shape, rates)
            ours = replace(ours, amount=theirs.amount)
        else:
            unit = "" if suite.clock == "host" else "TB/s" if isinstance(pair.ours, CastContender) else "TFLOP/s"
            theirs = timings[pair.peer]
        rows.append(Row(suite.name, pair.work, pair.peer.name, str(shape), shape.m, unit, ours, theirs))
    return rows


def _time_together(
    suite: Suite, heat: Sequence[Contender], shape: AnyShape, place: torch.device, seconds: float, watch: Watch
) -> dict[Contender, Timing]:
    settle = partial(contenders.settle, place)
    record: Callable[[Sequence[timer.Call]], Any] = timer.capture if suite.clock == "gpu" else _warmed
    clock: Callable[..., dict[Contender, float]] = timer.race if suite.clock == "gpu" else timer.time_host

    ready: dict[Contender, Ready] = {}
    timings: dict[Contender, Timing] = {}
    contender: Any  # each kind counts the work of its own kind of shape
    for contender in heat:
        # The key has no shape, so a contender that brings the process down is left out of the rest of its suite.
        step = partial(_ready, contender, shape, place, record)
        limit = OUR_LIMIT if contender.ours and not isinstance(contender, NewM) else LONG_LIMIT
        outcome = watch.attempt((suite.name, contender), step, settle, limit)
        if isinstance(outcome, Failure):
            timings[contender] = Timing(error=outcome.reason)
        elif outcome.microseconds is not None:
            timings[contender] = Timing(round(outcome.microseconds, 3), contender.amount(shape))
        else:
            ready[contender] = outcome

    race = partial(clock, {contender: entry.timed for contender, entry in ready.items()}, seconds)
    times = watch.attempt((suite.name, shape), race, settle, OUR_LIMIT + 10 * seconds * len(ready))
    for contender, entry in ready.items():
        if isinstance(times, Failure):
            timings[contender] = Timing(error=times.reason)
        else:
            timings[contender] = Timing(round(times[contender], 3), contender.amount(shape), entry.extra_bytes)
    return timings


def _ready(contender: Contender, shape: AnyShape, place: torch.device, record: Callable[..., Any]) -> Ready | Failure:
    entry = contenders.enter(contender, shape, place)
    if entry.check and (mismatch := entry.check()):
        return Failure(f"wrong result: {mismatch}")
    if entry.own_clock:
        return Ready(None, None, entry.own_clock())
    extra_bytes = _extra_bytes(entry) if contender.ours and place.type == "cuda" else None
    return Ready(record(entry.calls), extra_bytes)


def _warmed(calls: Sequence[timer.Call]) -> timer.Call:
    calls[0]()
    return calls[0]


def _extra_bytes(entry: Entry) -> int:
    """Off the default stream, where short calls would share a workspace that is already there."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(timer.side_stream(torch.cuda.current_device())):
        _result = entry.calls[0]()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def _versions() -> dict[str, str]:
    versions = {"torch": str(torch.__version__), "NVRTC": "{}.{}".format(*nvrtc_version())}
    for package in ("mxgen", "triton", "torchao", "humming-kernels", "sgl-deep-gemm", "deep-gemm"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions
