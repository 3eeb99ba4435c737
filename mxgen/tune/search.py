"""Compiles, checks and times the configs of each task, and soaks the winner."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from mxgen.bench import contenders, timer
from mxgen.bench.operands import Entry
from mxgen.bench.runner import OUR_LIMIT
from mxgen.bench.supervisor import Failure, Watch
from mxgen.errors import MxgenError
from mxgen.ops.gemm.call import forced
from mxgen.plan.gemm.config import Config
from mxgen.soak.replay import soak
from mxgen.soak.rounds import Weights
from mxgen.soak.selection import Case
from mxgen.tune.pinning import spec_lines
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
    configs = {task: shortlist(task.problem, machine, wide=wide, limit=limit) for _, task in pending}
    contenders.compile_ahead(place, [(machine, partial(_rehearse, task, configs[task], place)) for task in configs])
    for key, task in pending:
        outcome = search(task, key, configs[task], place, seconds, watch)
        yield replace(outcome, spec_lines=spec_lines(task.problem, machine, outcome.winner) if outcome.winner else "")
        contenders.release_memory(place)


def search(
    task: Task, key: str, configs: Sequence[Config], place: torch.device, seconds: float, watch: Watch
) -> Outcome:
    """A short race of every config that is right, then a long one of the fastest few and the first.

    The fastest of those that passes its soak wins.
    """
    settle, default = partial(contenders.settle, place), configs[0]
    entry = watch.attempt(task, partial(contenders.enter, task.matmul, task.shape, place), settle, OUR_LIMIT)
    if isinstance(entry, Failure):
        return Outcome(task, key, default, None, {}, {default: f"the operands cannot be made: {entry.reason}"})

    replays, failures = {}, {}
    for config in configs:
        kernel = (task.matmul, config.family, config.label)
        outcome = watch.attempt(kernel, partial(_ready, entry, config), settle, OUR_LIMIT)
        if isinstance(outcome, Failure):
            failures[config] = outcome.reason
        else:
            replays[config] = outcome

    def race() -> tuple[dict[Config, float], dict[Config, float]]:
        rough = timer.race(replays, seconds / 2)  # in fewer rounds, the clock's swings would pick the finalists
        finalists = sorted(rough, key=rough.__getitem__)[:FINALISTS] + [default] * (default in rough)
        return rough, timer.race({config: replays[config] for config in finalists}, seconds)

    raced = watch.attempt(key, race, settle, OUR_LIMIT + 10 * seconds + len(replays))
    if isinstance(raced, Failure):
        return Outcome(task, key, default, None, {}, failures | dict.fromkeys(replays, raced.reason))
    rough, final = raced
    times, weights = rough | final, Weights(place)
    finalists = sorted(final, key=lambda config: final[config] * (MARGIN if config == default else 1))
    replays.clear()
    del entry  # the soak needs the memory
    for config in finalists:
        calls = min(round(SOAK_SECONDS * 1e6 / final[config]), MAX_SOAK_CALLS)
        _, fault = soak(Case(task.problem, config), calls, weights, watch)
        if fault is None:
            return Outcome(task, key, default, config, times, failures)
        failures[config] = f"failed its soak: {fault}"
        del times[config]
    return Outcome(task, key, default, None, times, failures)


def _rehearse(task: Task, configs: Sequence[Config], place: torch.device) -> None:
    call = contenders.enter(task.matmul, task.shape, place).calls[0]
    for config in configs:
        with forced(config), contextlib.suppress(MxgenError):
            call()


def _ready(entry: Entry, config: Config) -> timer.Replay | Failure:
    assert entry.check is not None
    with forced(config):
        mismatch = entry.check()
        return Failure(f"wrong result: {mismatch}") if mismatch else timer.capture(entry.calls, REPLAY_SECONDS)
