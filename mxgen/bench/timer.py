"""GPU time from CUDA-graph replays, and host time of eager calls. Contenders always take turns."""

from __future__ import annotations

import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

Call = Callable[[], object]
Key = TypeVar("Key")

REPLAY_SECONDS = 2e-3  # hides the few microseconds between two replays
MAX_CAPTURED = 256
MIN_ROUNDS = 3
HOST_BATCH = 200  # too few to fill the GPU's queue, so the host never waits
L2_MULTIPLE = 3
MAX_COPIES = 128


@dataclass(frozen=True)
class Replay:
    """A graph of `count` calls that takes roughly `seconds`. It holds `calls` to keep their tensors alive."""

    graph: torch.cuda.CUDAGraph
    count: int
    seconds: float
    calls: Sequence[Call]


def copies_needed(nbytes: int, place: torch.device) -> int:
    """How many sets of inputs, of `nbytes` each, to use in turn so that none is still in L2 at its next use."""
    cache = torch.cuda.get_device_properties(place).L2_cache_size if place.type == "cuda" else 0
    return min(max(2, math.ceil(L2_MULTIPLE * cache / max(nbytes, 1))), MAX_COPIES)


def time_calls(contenders: Mapping[Key, Sequence[Call]], seconds: float = 0.1) -> dict[Key, float]:
    """Median GPU microseconds per call. Each contender gives one call for each of its sets of inputs."""
    return race({key: capture(calls) for key, calls in contenders.items()}, seconds)


def capture(calls: Sequence[Call], seconds: float = REPLAY_SECONDS) -> Replay:
    """Warms `calls`, then records them over and over until one replay lasts about `seconds`."""
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream(torch.cuda.current_device())):
        calls[0]()
        graph = _record(calls)
        graph.replay()
        start, end = _timed(graph)
        end.synchronize()
        once = max(start.elapsed_time(end) / 1e3, 1e-6)
        repeats = max(1, min(round(seconds / once), MAX_CAPTURED // len(calls)))
        if repeats > 1:
            graph = _record([*calls] * repeats)
            graph.replay()
        torch.cuda.synchronize()
    return Replay(graph, repeats * len(calls), repeats * once, calls)


def race(replays: Mapping[Key, Replay], seconds: float = 0.1) -> dict[Key, float]:
    """Median GPU microseconds per call, from about `seconds` of replays for each contender."""
    if not replays:
        return {}
    rounds = max(MIN_ROUNDS, round(seconds / statistics.fmean(replay.seconds for replay in replays.values())))
    events: dict[Key, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {key: [] for key in replays}
    # The GPU is kept busy from here on, so no interval holds a wait for the host.
    next(iter(replays.values())).graph.replay()
    for key in turns(list(replays), rounds):
        events[key].append(_timed(replays[key].graph))
    torch.cuda.synchronize()
    return {
        key: statistics.median(start.elapsed_time(end) for start, end in pairs) * 1e3 / replays[key].count
        for key, pairs in events.items()
    }


def time_host(contenders: Mapping[Key, Call], seconds: float = 0.1) -> dict[Key, float]:
    """Median host microseconds per eager call, from about `seconds` of calls for each contender."""
    if not contenders:
        return {}
    slowest = max(_host_batch(call) for call in contenders.values())
    batches: dict[Key, list[float]] = {key: [] for key in contenders}
    for key in turns(list(contenders), max(MIN_ROUNDS, round(seconds / slowest))):
        batches[key].append(_host_batch(contenders[key]))
    return {key: statistics.median(times) * 1e6 / HOST_BATCH for key, times in batches.items()}


def time_each(calls: Sequence[Call]) -> list[float]:
    """Host microseconds of each call, made once."""
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return times


def turns(keys: Sequence[Key], rounds: int) -> Iterator[Key]:
    """Every key once in each round. Each round starts one key later, so that none always runs first."""
    for index in range(rounds):
        first = index % len(keys)
        yield from (*keys[first:], *keys[:first])


@functools.cache
def side_stream(index: int) -> torch.cuda.Stream:
    """One stream for all captures, because cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream(index)


def _record(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would also empty the allocator's cache, which takes longer than the measurement.
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    graph.capture_begin()
    gc.disable()  # collecting an old graph would spoil this capture
    try:
        for call in calls:
            call()
    finally:
        if collecting:
            gc.enable()
        graph.capture_end()
    return graph


def _timed(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    graph.replay()
    end.record()
    return start, end


def _host_batch(call: Call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(HOST_BATCH):
        call()
    return time.perf_counter() - start
