"""Readies any contender, and compiles ahead of time what it will launch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from mxgen.bench import casts, host_calls, humming_peer, matmuls, mlps, moe_layers, read_rate
from mxgen.bench.operands import Entry
from mxgen.bench.recorder import Recorder
from mxgen.bench.suites import (
    AnyShape,
    CastContender,
    Contender,
    Elsewhere,
    LinearContender,
    MatmulContender,
    MlpContender,
    MoeContender,
    MoeShape,
    NewM,
    Read,
)
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.errors import DeviceError
from mxgen.ops import dispatch
from mxgen.plan.program import Kernel
from mxgen.targets import Machine

PEER_THREADS = 32


def current_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise DeviceError("measuring needs a GPU, and torch finds none. `mxgen doctor` says why")
    return torch.device("cuda", torch.cuda.current_device())


def machine_of(place: torch.device) -> Machine:
    device = dispatch.device_for(place)
    if device is None:
        raise DeviceError(f"measuring needs a GPU, got {place}")
    return device.machine


def settle(place: torch.device) -> None:
    """Waits for the GPU, which raises if a kernel has faulted."""
    if place.type == "cuda":
        torch.cuda.synchronize(place)


def release_memory(place: torch.device) -> None:
    """A finished graph's memory stays reserved until the cache is emptied. That is slow, so it is done seldom."""
    if place.type == "cuda" and torch.cuda.memory_reserved() > torch.cuda.get_device_properties(place).total_memory / 3:
        torch.cuda.empty_cache()


def enter(contender: Contender, shape: AnyShape, place: torch.device) -> Entry:
    if isinstance(contender, Elsewhere):
        return enter(contender.of, contender.shape, place)
    if isinstance(contender, NewM):
        return host_calls.enter_new_m(contender, enter(contender.of, shape, place), shape.m, place)
    if isinstance(contender, MoeContender):
        assert isinstance(shape, MoeShape)
        return (moe_layers.enter if contender.ours else humming_peer.enter_moe)(contender, shape, place)
    assert not isinstance(shape, MoeShape)
    if isinstance(contender, Read):
        return read_rate.enter(shape, place)
    if isinstance(contender, CastContender):
        return casts.enter(contender, shape, place)
    if isinstance(contender, MlpContender):
        return mlps.enter(contender, shape, place)
    if isinstance(contender, LinearContender):
        return host_calls.enter_linear(contender, shape, place)
    assert isinstance(contender, MatmulContender)
    return (humming_peer if contender.by == "humming" else matmuls).enter(contender, shape, place)


@contextlib.contextmanager
def portable_path(place: torch.device) -> Iterator[None]:
    from mxgen.runtime.gpu import Gpu

    with dispatch.substituted(place, Gpu(place.index, replace(machine_of(place), portable=True))):
        yield


def compile_kernel(kernel: Kernel) -> None:
    """Into the cache."""
    compile_source(render(kernel), kernel.target.arch)


def compile_ahead(place: torch.device, rehearsals: Iterable[tuple[Machine, Callable[[], object]]]) -> int:
    """Runs each rehearsal with no launches, and compiles its kernels in parallel. Returns how many there were.

    Errors are dropped here: the real call meets them again, and reports them.
    """
    seen: set[Kernel] = set()
    with ThreadPoolExecutor(os.cpu_count()) as pool:

        def start(kernel: Kernel) -> None:
            pool.submit(compile_kernel, kernel)

        for machine, rehearse in rehearsals:
            with dispatch.substituted(place, Recorder(machine, start, seen)), contextlib.suppress(Exception):
                rehearse()
    return len(seen)


def call_once(contender: Contender, shape: AnyShape, place: torch.device) -> None:
    enter(contender, shape, place).calls[0]()


def call_and_check(contender: Contender, shape: AnyShape, place: torch.device) -> None:
    """A rehearsal. A check may need kernels of its own, and its verdict on unwritten memory means nothing."""
    entry = enter(contender, shape, place)
    entry.calls[0]()
    if entry.check:
        with np.errstate(all="ignore"):
            entry.check()


def compile_peer(entries: Sequence[tuple[Contender, AnyShape]], place: torch.device) -> list[BaseException]:
    """Calls each entry once, in threads, for a peer that compiles on its first call. Returns the errors."""
    enter(*entries[0], place)  # alone, so that the peer is imported and set up by one thread
    with ThreadPoolExecutor(PEER_THREADS) as pool:
        futures = [pool.submit(call_once, *entry, place) for entry in entries]
    settle(place)
    return [error for future in futures if (error := future.exception())]
