"""Benchmark results, and the JSON file that holds them."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxgen.compiler.atomic import write_atomically
from mxgen.errors import ArgumentError

VERSION = 1


@dataclass(frozen=True)
class Timing:
    """One contender at one shape: its time for `amount` of work, or why it has none."""

    microseconds: float | None = None
    amount: int = 1
    extra_bytes: int | None = None  # the most memory held during a call, beyond its inputs and outputs
    error: str | None = None

    @property
    def rate(self) -> float | None:
        """Work per second, in units of 10^12."""
        return self.amount / self.microseconds / 1e6 if self.microseconds else None


@dataclass(frozen=True)
class Row:
    """mxgen and one peer, timed together. Compile times have no peer."""

    suite: str
    work: str
    peer: str
    shape: str
    m: int
    unit: str  # of the rates: "TFLOP/s", "TB/s", or "" where only the time counts
    ours: Timing
    theirs: Timing

    @property
    def ratio(self) -> float | None:
        """Our speed over the peer's."""
        return self.ours.rate / self.theirs.rate if self.ours.rate and self.theirs.rate else None


@dataclass
class Results:
    card: str
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def series(self, suite: str) -> dict[tuple[str, str], list[Row]]:
        """A suite's rows by work and peer."""
        found: dict[tuple[str, str], list[Row]] = {}
        for row in self.rows:
            if row.suite == suite:
                found.setdefault((row.work, row.peer), []).append(row)
        return found

    @property
    def suites(self) -> list[str]:
        return list(dict.fromkeys(row.suite for row in self.rows))


def geometric_mean(rows: Iterable[Row]) -> float | None:
    """Of the ratios, leaving out shapes that the peer refuses. There is none if mxgen failed anywhere."""
    rows = list(rows)
    logs = [math.log(row.ratio) for row in rows if row.ratio]
    return math.exp(sum(logs) / len(logs)) if logs and all(row.ours.rate for row in rows) else None


def save(results: Results, path: Path) -> None:
    document = {"version": VERSION, **dataclasses.asdict(results)}
    rows = ",\n".join(json.dumps(row) for row in document.pop("rows"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, f'{json.dumps(document)[:-1]}, "rows": [\n{rows}\n]}}\n'.encode())
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be written: {error.strerror}") from None


def load(path: Path) -> Results:
    try:
        document = json.loads(path.read_bytes())
        if document["version"] != VERSION:
            raise ValueError(f"got version {document['version']!r}, expected {VERSION}")
        return Results(document["card"], document["versions"], [_row(**fields) for fields in document["rows"]])
    except OSError as error:
        raise ArgumentError(f"{path}: cannot be read: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise ArgumentError(f"{path}: expected results from `mxgen bench --json` ({error})") from None


def _row(ours: dict[str, Any], theirs: dict[str, Any], **fields: Any) -> Row:
    """Files from 0.1.0 also hold speed targets, and a limit in the place of a compile time's peer. Both are dropped."""
    fields = {name: value for name, value in fields.items() if name not in ("target", "floor")}
    row = Row(ours=Timing(**ours), theirs=Timing(**theirs), **fields)
    return dataclasses.replace(row, peer="", theirs=Timing()) if row.suite == "compile" else row


def merge(runs: Sequence[Results]) -> Results:
    """A later run's rows replace an earlier one's. A row is never split, so each ratio still comes from one run."""
    cards = list(dict.fromkeys(run.card for run in runs))
    if len(cards) != 1:
        raise ArgumentError(f"results: got runs on {' and '.join(cards) or 'no card'}, expected one card")
    rows = {(row.suite, row.work, row.peer, row.shape): row for run in runs for row in run.rows}
    versions: dict[str, dict[str, None]] = {}
    for run in runs:
        for name, version in run.versions.items():
            versions.setdefault(name, {})[version] = None
    return Results(cards[0], {name: " and ".join(found) for name, found in versions.items()}, list(rows.values()))
