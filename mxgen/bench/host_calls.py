"""Contenders that only the host's clock times: linear layers, and calls whose M is new."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import torch

import mxgen
from mxgen.bench import timer
from mxgen.bench.checks import rows_differ
from mxgen.bench.operands import WIDE_DTYPES, Entry, layer_weight, normal
from mxgen.bench.recorder import needs_new_kernels
from mxgen.bench.suites import LinearContender, NewM, Shape
from mxgen.ops.dispatch import PREPARED
from mxgen.ops.resizing import ready, recording

_STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "after warm": statistics.median,
    "median": statistics.median,
    "mean": statistics.fmean,
}


def enter_linear(linear: LinearContender, shape: Shape, place: torch.device) -> Entry:
    """The layers have no bias and no gradients, as in a language model that is served."""
    x = normal((shape.m, shape.k), place, 0)
    if not linear.ours:
        dense = torch.nn.Linear(shape.k, shape.n, False, place, WIDE_DTYPES[linear.w]).requires_grad_(False)
        return Entry([partial(dense, x)])
    w = layer_weight(linear.w, (shape.n, shape.k), place, 1)
    layer = mxgen.nn.Linear.from_qtensor(w, activation=linear.activation)

    def check() -> str | None:
        expected = x.float() @ mxgen.dequantize(w, dtype=torch.float32).T
        return rows_differ("the output", layer(x), expected, linear.activation or "bf16")

    return Entry([partial(layer, x)], check)


def enter_new_m(new: NewM, warm: Entry, most: int, place: torch.device) -> Entry:
    """`warm` is the same call with the `most` rows.

    Every fourth M loads the kernels. The others are dealt out between the statistics, so that none is called twice.
    One that still had to load a kernel does not count. That is found out last, since a rehearsal plans the call too.
    """
    first_rows, step = warm.first_rows, 1 + len(_STATISTICS)
    assert first_rows is not None

    loading = [first_rows(m) for m in range(1, most + 1, step)]
    timed = [first_rows(m) for m in range(2 + list(_STATISTICS).index(new.statistic), most, step)]

    def load_kernels() -> None:
        for call in loading:
            call()

    def time_first_calls() -> float:
        load_kernels()
        PREPARED.clear()
        if new.statistic == "after warm":
            with recording() as calls:
                load_kernels()
            ready(calls)
        times = timer.time_each(timed)
        loaded = needs_new_kernels(loading + timed, place)[len(loading) :]
        return _STATISTICS[new.statistic]([time for time, skip in zip(times, loaded, strict=True) if not skip])

    return Entry([load_kernels], warm.check, own_clock=time_first_calls)
