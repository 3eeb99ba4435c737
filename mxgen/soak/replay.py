"""Replays rounds from CUDA graphs: alone, and then beside a second stream that takes SMs and memory's time."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from itertools import chain

import torch

from mxgen.bench import contenders, timer
from mxgen.bench.supervisor import Failure, Watch
from mxgen.formats import ceil_div
from mxgen.ops.dispatch import device_for
from mxgen.ops.gemm.call import forced
from mxgen.ops.moe import call as moe_call
from mxgen.plan.moe.select import choose_ways
from mxgen.runtime.device import Device
from mxgen.soak.layers import LayerRound
from mxgen.soak.rounds import Round, Weights
from mxgen.soak.selection import Case, LayerCase, Soaked, cases_for, gradient_cases, layer_cases_for, share_calls
from mxgen.spec import Spec
from mxgen.verify.first_use import gemm_machine, moe_machine

NOISE_PIECES, NOISE_BYTES = 16, 2**23
NOISE_SHARE = 0.5  # of a round's time


def run(specs: Sequence[Spec], all_tuned: bool, calls: int, watch: Watch) -> Iterator[Soaked]:
    """The job for `supervise`."""
    place = contenders.current_gpu()
    machine, weights = contenders.machine_of(place), Weights(place)
    cases: list[Case | LayerCase] = [*cases_for(specs, machine, all_tuned=all_tuned), *layer_cases_for(specs, machine)]
    cases += gradient_cases(machine) if all_tuned else []
    pending = list(zip(cases, share_calls(cases, machine, calls), strict=True))[watch.delivered :]
    kernels = {case: case.kernels(machine) for case, _ in pending}
    pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))  # it compiles while the GPU soaks
    try:
        in_order = dict.fromkeys(chain(*kernels.values()))
        compiled = {kernel: pool.submit(contenders.compile_kernel, kernel) for kernel in in_order}
        for case, share in pending:
            wait([compiled[kernel] for kernel in kernels[case]])  # the call meets any error again, and reports it
            made, fault = soak(case, share, weights, watch)
            yield Soaked(case, tuple(kernel.name for kernel in kernels[case]), made, fault)
            contenders.release_memory(place)
    finally:
        pool.shutdown(cancel_futures=True)


def soak(case: Case | LayerCase, calls: int, weights: Weights, watch: Watch) -> tuple[int, str | None]:
    """Makes at least `calls` calls. Returns how many it made, and what went wrong, be it a crash or a hang."""
    settle = partial(contenders.settle, weights.place)
    outcome = watch.attempt(("soak", case), partial(_replay, case, calls, weights), settle, 30 + calls / 50)
    return (0, outcome.reason) if isinstance(outcome, Failure) else outcome


def _is_proven(case: Case | LayerCase, device: Device) -> bool:
    if isinstance(case, LayerCase):
        return moe_machine(device, case.layer, choose_ways(case.layer, device.machine, case.configs)) == device.machine
    return gemm_machine(device, case.problem, case.config) == device.machine


def _replay(case: Case | LayerCase, calls: int, weights: Weights) -> tuple[int, str | None]:
    device = device_for(weights.place)
    if device is not None and not _is_proven(case, device):
        return 0, "it did not pass its check on first use, so it was not soaked"
    round: Round | LayerRound
    if isinstance(case, LayerCase):
        round, forcing = LayerRound(case.layer, case.configs, weights.place), moe_call.forced(*case.configs)
    else:
        round, forcing = Round(case.problem, weights), forced(case.config)
    with forcing:
        replay = timer.capture([round], seconds=0)
    replays = ceil_div(calls, 2 * round.size)
    for _ in range(replays):
        replay.graph.replay()
    alone, wrong_alone = round.tally()

    side, noise = _noise(weights.place)
    for _ in range(replays):
        side.wait_stream(torch.cuda.current_stream())
        replay.graph.replay()
        with torch.cuda.stream(side):
            for _ in range(1 + int(NOISE_SHARE * replay.seconds / noise.seconds)):
                noise.graph.replay()
    made, wrong = round.tally()
    beside = f"{wrong - wrong_alone} of {made - alone} beside a second stream"
    return made, f"{wrong_alone} of {alone} calls were wrong alone, and {beside}" if wrong else None


@functools.cache
def _noise(place: torch.device) -> tuple[torch.cuda.Stream, timer.Replay]:
    pieces = torch.ones(NOISE_PIECES, NOISE_BYTES // 4, device=place)
    return torch.cuda.Stream(place), timer.capture([piece.neg_ for piece in pieces], seconds=0)
