"""Runs measurements in a child process, so that a kernel that faults or hangs costs one result and not the run.

A fault leaves a process unable to use its GPU. The child is then replaced, and the new one skips both the results
already delivered and the step that was lost.
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import TypeVar

from mxgen.errors import DeviceError, MxgenError

T = TypeVar("T")

MAX_RESTARTS = 4


@dataclass(frozen=True)
class Failure:
    reason: str

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        first_line = next(iter(str(error).strip().splitlines()), "")
        return cls(f"{type(error).__name__}: {first_line}"[:300])


@dataclass
class Watch:
    """A job's side of the supervision. The job must leave out its first `delivered` results."""

    delivered: int = 0
    lost: dict[Hashable, Failure] = field(default_factory=dict)
    pipe: Connection | None = None

    def attempt(self, key: Hashable, step: Callable[[], T], settle: Callable[[], None], seconds: float) -> T | Failure:
        """Runs `step`, then `settle`, which waits for the GPU and raises if this process can no longer use it."""
        if key in self.lost:
            return self.lost[key]
        self._send("begin", (key, seconds))
        try:
            outcome: T | Failure = step()
        except Exception as error:
            outcome = Failure.of(error)
        try:
            settle()
        except Exception as error:
            if self.pipe is None:
                raise
            self._send("fault", Failure.of(error))
            os._exit(1)  # destructors would only meet the same fault
        self._send("end", None)
        return outcome

    def _send(self, kind: str, value: object) -> None:
        if self.pipe is not None:
            self.pipe.send((kind, value))


def supervise(job: Callable[[Watch], Iterator[T]]) -> Iterator[T]:
    """What `job` yields in a child process. The job and its results must be picklable."""
    context = multiprocessing.get_context("spawn")
    watch = Watch()
    while True:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(job, Watch(watch.delivered, watch.lost, theirs)))
        child.start()
        theirs.close()
        key = limit = None  # between steps the child only compiles, which may take any time
        try:
            while (message := _receive(ours, limit))[0] != "fault":
                kind, value = message
                if kind == "done":
                    child.join(10)
                    return
                if kind == "error":
                    raise value
                key, limit = value if kind == "begin" else (None, None)
                if kind == "result":
                    watch.delivered += 1
                    yield value
        finally:
            child.kill()
            child.join()
            ours.close()
        if key is None or len(watch.lost) == MAX_RESTARTS:
            raise DeviceError(f"measuring stopped after {len(watch.lost)} restarts: {message[1].reason}")
        watch.lost[key] = message[1]


def _receive(pipe: Connection, seconds: float | None) -> tuple:
    try:
        return pipe.recv() if pipe.poll(seconds) else ("fault", Failure(f"no answer in {seconds:g} s"))
    except (EOFError, OSError):
        return "fault", Failure("the process died")


def _work(job: Callable[[Watch], Iterator[object]], watch: Watch) -> None:
    try:
        for result in job(watch):
            watch._send("result", result)
    except MxgenError as error:
        watch._send("error", error)
    except KeyboardInterrupt:
        pass  # the parent got it too, and reports it
    else:
        watch._send("done", None)
