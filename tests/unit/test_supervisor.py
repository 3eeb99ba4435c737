"""A step that faults, hangs or kills its process costs one result."""

import os
import time
from functools import partial

import pytest

from mxgen.bench import supervisor
from mxgen.bench.supervisor import Failure, supervise
from mxgen.errors import DeviceError


def job(steps, watch):
    faulted = []

    def settle():
        if faulted:
            raise RuntimeError("illegal address")

    actions = {
        "raises": lambda: 1 / 0,
        "faults": lambda: faulted.append(True),
        "hangs": lambda: time.sleep(60),
        "dies": lambda: os._exit(3),
    }
    for step in steps[watch.delivered :]:
        yield watch.attempt(step, actions.get(step, lambda step=step: step), settle, 0.1 if step == "hangs" else 60)


def test_the_run_goes_on_after_each_kind_of_failure():
    steps = ["a", "raises", "faults", "b", "hangs", "dies", "faults", "c"]
    assert list(supervise(partial(job, steps))) == [
        "a",
        Failure("ZeroDivisionError: division by zero"),
        Failure("RuntimeError: illegal address"),
        "b",
        Failure("no answer in 0.1 s"),
        Failure("the process died"),
        Failure("RuntimeError: illegal address"),
        "c",
    ]


def test_restarts_are_limited(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_RESTARTS", 1)
    with pytest.raises(DeviceError, match="after 1 restarts: RuntimeError: illegal address"):
        list(supervise(partial(job, ["dies", "faults"])))
