"""How long one kernel takes to compile, and to load from the cache in a new process."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from mxgen.bench.results import Row, Timing
from mxgen.bench.suites import Suite
from mxgen.bench.supervisor import Failure
from mxgen.codegen import render
from mxgen.compiler import compile_source, nvrtc_version
from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.targets import Machine

STEPS = ("compile", "load from the cache")
CALLS = (("mxfp8", "mxfp8", 4096), ("bf16", "mxfp4", 16))  # A, W and M, at N = K = 4096


def compile_rows(suite: Suite, machine: Machine) -> list[Row]:
    """Two new processes do the same work in turn. The first fills the cache, and the second finds it full."""
    rows = []
    with tempfile.TemporaryDirectory() as cache:
        for work in STEPS:
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    timings = [Timing(round(s * 1e6)) for s in pool.submit(_slowest_kernels, machine, cache).result()]
            except Exception as error:
                timings = [Timing(error=Failure.of(error).reason)] * len(CALLS)
            for (a, w, m), timing in zip(CALLS, timings, strict=True):
                shape = f"{a} by {w}, M = {m}"
                rows.append(Row(suite.name, work, peer="", shape=shape, m=m, unit="", ours=timing, theirs=Timing()))
    return rows


def _slowest_kernels(machine: Machine, cache: str) -> list[float]:
    """For each call, the most seconds that one of its kernels takes from plan to cubin."""
    os.environ["MXGEN_CACHE_DIR"] = cache
    nvrtc_version()  # loads the library, which a process does once
    slowest = []
    for a, w, m in CALLS:
        seconds = []
        for kernel in plan_gemm(example_problem(get_format(a), get_format(w), m, 4096, 4096), machine).kernels:
            start = time.perf_counter()
            compile_source(render(kernel), kernel.target.arch)
            seconds.append(time.perf_counter() - start)
        slowest.append(max(seconds))
    return slowest
