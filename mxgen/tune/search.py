"""Compiles, checks and times the tilings of each task, and soaks the winner."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from mxgen.bench import contenders, timer
from mxgen.bench.operands import Entry
from mxgen.bench.runner import OUR_LIMIT
from mxgen.bench.supervisor import Failure, Watch
from mxgen.errors import MxgenError
from mxgen.ops.gemm.call import forced
from mxgen.plan.gemm.config import Tiling
from mxgen.soak.replay import soak
from mxgen.soak.rounds import Weights
from mxgen.soak.selection import Case
from mxgen.tune.tasks import Outcome, Task, by_key, shortlist

REPLAY_SECONDS = 1e-3
FINALISTS = 3
MARGIN = 0.99  # a gain under 1% is noise, and the cost model's choice stays
SOAK_SECONDS = 0.25
MAX_SOAK_CALLS = 10_000


def run(tasks: Sequence[Task], wide: bool, limit: int | None, seconds: float, watch: Watch) -> Iterator[Outcome]:
    """The job for `supervise`."""
    place = contenders.current_gpu()
    machine = contenders.machine_of(place)
    pending = list(by_key(tasks, machine).items())[watch.delivered :]
    tilings = {task: shortlist(task.problem, machine, wide=wide, limit=limit) for _, task in pending}
    contenders.compile_ahead(place, [(machine, partial(_rehearse, task, tilings[task], place)) for task in tilings])
    for key, task in pending:
        yield search(task, key, tilings[task], place, seconds, watch)
        contenders.release_memory(place)


def search(
    task: Task, key: str, tilings: Sequence[Tiling], place: torch.device, seconds: float, watch: Watch
) -> Outcome:
    """A short race of every tiling that is right, then a long one of the fastest few and the first.

    The fastest of those that passes its soak wins.
    """
    settle, default = partial(contenders.settle, place), tilings[0]
    entry = watch.attempt(task, partial(contenders.enter, task.matmul, task.shape, place), settle, OUR_LIMIT)
    if isinstance(entry, Failure):
        return Outcome(task, key, default, None, {}, {default: f"the operands cannot be made: {entry.reason}"})

    replays, failures = {}, {}
    for tiling in tilings:
        kernel = (task.matmul, tiling.family, tiling.label)
        outcome = watch.attempt(kernel, partial(_ready, entry, tiling), settle, OUR_LIMIT)
        if isinstance(outcome, Failure):
            failures[tiling] = outcome.reason
        else:
            replays[tiling] = outcome

    def race() -> tuple[dict[Tiling, float], dict[Tiling, float]]:
        rough = timer.race(replays, seconds / 2)  # in fewer rounds, the clock's swings would pick the finalists
        finalists = sorted(rough, key=rough.__getitem__)[:FINALISTS] + [default] * (default in rough)
        return rough, timer.race({tiling: replays[tiling] for tiling in finalists}, seconds)

    raced = watch.attempt(key, race, settle, OUR_LIMIT + 10 * seconds + len(replays))
    if isinstance(raced, Failure):
        return Outcome(task, key, default, None, {}, failures | dict.fromkeys(replays, raced.reason))
    rough, final = raced
    times, weights = rough | final, Weights(place)
    finalists = sorted(final, key=lambda tiling: final[tiling] * (MARGIN if tiling == default else 1))
    replays.clear()
    del entry  # the soak needs the memory
    for tiling in finalists:
        calls = min(round(SOAK_SECONDS * 1e6 / final[tiling]), MAX_SOAK_CALLS)
        _, fault = soak(Case(task.problem, tiling), calls, weights, watch)
        if fault is None:
            return Outcome(task, key, default, tiling, times, failures)
        failures[tiling] = f"failed its soak: {fault}"
        del times[tiling]
    return Outcome(task, key, default, None, times, failures)


def _rehearse(task: Task, tilings: Sequence[Tiling], place: torch.device) -> None:
    call = contenders.enter(task.matmul, task.shape, place).calls[0]
    for tiling in tilings:
        with forced(tiling), contextlib.suppress(MxgenError):
            call()


def _ready(entry: Entry, tiling: Tiling) -> timer.Replay | Failure:
    assert entry.check is not None
    with forced(tiling):
        mismatch = entry.check()
        return Failure(f"wrong result: {mismatch}") if mismatch else timer.capture(entry.calls, REPLAY_SECONDS)
