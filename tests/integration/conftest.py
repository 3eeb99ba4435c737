"""Fixtures of the benchmark's tests."""

import pytest

from mxgen.bench import timer


@pytest.fixture
def stand_in_clock(monkeypatch):
    """Calls everything once. The first contender takes 1 microsecond, the second 2, and so on."""
    monkeypatch.setattr(timer, "capture", lambda calls: [call() for call in calls])
    for clock in ("race", "time_host"):
        monkeypatch.setattr(timer, clock, lambda timed, seconds: {key: i + 1.0 for i, key in enumerate(timed)})
