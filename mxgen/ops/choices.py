"""Keeps the configs that planning ahead has chosen on disk, since weighing them is most of its time."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import time
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from mxgen.compiler import Store
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import as_weighed, choose
from mxgen.targets import Machine

_STORE = Store("choices")
_PACKAGE = Path(__file__).parents[1]
_IMPORTED = time.time()

_kept: ContextVar[dict[str, Config] | None] = ContextVar("kept", default=None)


def chosen(problem: Problem, machine: Machine) -> Config:
    """What `choose` gives."""
    kept = _kept.get()
    if kept is None:
        return choose(problem, machine)
    weighed = as_weighed(problem)
    question = repr((weighed, machine, tuned.lookup(weighed, machine)))
    if (key := hashlib.sha256(question.encode()).hexdigest()) not in kept:
        kept[key] = choose(problem, machine)
    return kept[key]


@contextlib.contextmanager
def keeping(subject: object) -> Iterator[None]:
    """Meanwhile, `chosen` reads and adds to the entry for `subject`. Each choice is keyed by all that decides it."""
    if (code := _code_digest()) is None:
        yield
        return
    key = repr((code, subject))
    stored = _STORE.get(key)
    kept = pickle.loads(stored) if stored else {}
    known, token = len(kept), _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
    if len(kept) > known and _STORE.why_unwritable() is None:  # a prebuilt cache that is read-only needs no warning
        _STORE.put(key, pickle.dumps(kept))


@functools.cache
def _code_digest() -> str | None:
    """Of mxgen's source. None if the files need not be what this process runs."""
    paths = sorted(_PACKAGE.rglob("[!.]*.py"))
    digest = hashlib.sha256(b"\0".join(path.read_bytes() for path in paths)).hexdigest()
    return digest if paths and all(path.stat().st_ctime < _IMPORTED for path in paths) else None
