"""Fills the disk caches of mxgen and of the peers that compile, in parallel processes. Nothing is timed."""

from __future__ import annotations

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial

from mxgen.bench.suites import AnyShape, CastContender, Contender, Suite, peer_entries
from mxgen.bench.supervisor import Failure
from mxgen.errors import MxgenError


def warm(suites: Sequence[Suite]) -> Iterator[str]:
    """Yields a line as each process ends. A peer that fails gets its line like any other."""
    entries = dict.fromkeys((c, shape) for suite in suites for shape, heat in suite.heats().items() for c in heat)
    jobs: dict[str, Callable[[], str]] = {"mxgen": partial(_warm_mxgen, suites)}
    # torch.compile holds the interpreter, so each cast has a process. Humming compiles outside it, so threads do.
    for contender, shape in entries:
        if isinstance(contender, CastContender) and not contender.ours:
            jobs[f"torchao {contender.format} {contender.kind}"] = partial(_warm_peer, [(contender, shape)])
    for entry in peer_entries(suites, "DeepGEMM"):  # it makes no promise about threads
        jobs[f"DeepGEMM {entry[1]}"] = partial(_warm_peer, [entry])
    if humming := peer_entries(suites, "Humming"):
        jobs["Humming"] = partial(_warm_peer, humming)

    start = time.monotonic()
    with ProcessPoolExecutor(len(jobs), multiprocessing.get_context("spawn")) as pool:
        names = {pool.submit(job): name for name, job in jobs.items()}
        for future in as_completed(names):
            error = future.exception()
            if isinstance(error, MxgenError):
                raise error
            outcome = Failure.of(error).reason if error else future.result()
            yield f"{names[future]}: {outcome} ({time.monotonic() - start:.0f} s)"


def _warm_mxgen(suites: Sequence[Suite]) -> str:
    from mxgen.bench import contenders, runner

    return f"{runner.compile_suites(suites, contenders.current_gpu())} kernels"


def _warm_peer(entries: Sequence[tuple[Contender, AnyShape]]) -> str:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    from mxgen.bench import contenders

    errors = contenders.compile_peer(entries, contenders.current_gpu())
    return f"{len(errors)} of {len(entries)} shapes failed: {Failure.of(errors[0]).reason}" if errors else "ready"
