"""Results as Markdown tables, padded so that they also read well in a terminal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from mxgen.bench.results import Results, Row, Timing, geometric_mean
from mxgen.bench.suites import SUITES, Floor

MAX_SHAPE_COLUMNS = 4
RATE_FROM_M = 512  # below this a matmul is bound by memory, and its time says more than its TFLOP/s


def report(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    suites = [suite for suite in SUITES if suite in results.suites] + [s for s in results.suites if s not in SUITES]
    return "\n\n".join([f"{results.card}; {versions}.", *(suite_report(results, suite) for suite in suites)])


def suite_report(results: Results, suite: str) -> str:
    """A heading, and the suite's tables."""
    parts = [f"### {SUITES[suite].title if suite in SUITES else suite}"]
    for caption, table in by_table(results, suite).items():
        listed = suite in SUITES and caption in SUITES[suite].listed
        legend, cells = _list(table.rows) if listed else _grid(table, suite)
        lines = [f"#### {caption}", ""] if caption else []
        lines += [f"`mxgen bench {suite}`: {legend}.", "", *_lines(cells), "", *_notes(table.rows)]
        parts.append("\n".join(lines).rstrip())
    return "\n\n".join(parts)


def by_table(results: Results, suite: str) -> dict[str, Results]:
    """A suite's results under the captions of their tables."""
    pairs = SUITES[suite].comparisons if suite in SUITES else ()
    captions = {(pair.work, str(shape)): pair.table for pair in pairs for shape in pair.shapes}
    tables: dict[str, list[Row]] = {}
    for row in results.rows:
        if row.suite == suite:
            tables.setdefault(captions.get((row.work, row.shape), ""), []).append(row)
    return {caption: replace(results, rows=rows) for caption, rows in tables.items()}


def _list(rows: Sequence[Row]) -> tuple[str, list[list[str]]]:
    """A legend, and a line for each row. Failures of mxgen's come first, and rows with no peer's time last."""
    table = [["ratio", "times", "mxgen", "shape", "beside"]]
    for row in sorted(rows, key=lambda row: (row.ratio or math.inf) if row.ours.rate else 0):
        times = f"{_figure(row.ours, False)} / {_figure(row.theirs, False)}"
        rate = f", at {_figure(row.theirs, True)} {row.unit}" if row.peer == Floor.name and row.theirs.rate else ""
        table.append([_times(row.ratio and 1 / row.ratio), times, row.work, row.shape, row.peer + rate])
    return "mxgen's time over the one beside it, worst first, and both in microseconds", table


def _grid(results: Results, suite: str) -> tuple[str, list[list[str]]]:
    """A legend, and a cell for each recipe at each shape."""
    series = results.series(suite)
    rows = [row for found in series.values() for row in found]
    shapes = list(dict.fromkeys(row.shape for row in rows))
    has_peers = any(row.peer for row in rows)
    overhead = suite in SUITES and SUITES[suite].overhead
    has_means = has_peers and len(shapes) > 1 and not overhead
    as_rate = bool(rows[0].unit) and min(row.m for row in rows) >= RATE_FROM_M and not overhead

    table = [["mxgen", *["peer"] * has_peers, *shapes, *["geometric mean"] * has_means]]
    for (work, peer), found in series.items():
        cells = {row.shape: _cell(row, as_rate, overhead) for row in found}
        mean = [_times(geometric_mean(found))] * has_means
        table.append([work, *[peer] * has_peers, *(cells.get(shape, "") for shape in shapes), *mean])
    if len(shapes) > MAX_SHAPE_COLUMNS:
        table = [list(line) for line in zip(*table, strict=True)]

    unit = rows[0].unit if as_rate else "microseconds"
    measure = "time" if overhead else "speed"
    legend = f"mxgen / peer in {unit}, and mxgen's {measure} over the peer's" if has_peers else f"in {unit}"
    return legend, table


def _cell(row: Row, as_rate: bool, overhead: bool) -> str:
    if not row.peer:
        return _figure(row.ours, as_rate)
    figures = f"{_figure(row.ours, as_rate)} / {_figure(row.theirs, as_rate)}"
    return f"{figures} ({_times(1 / row.ratio if overhead else row.ratio)})" if row.ratio else figures


def _figure(timing: Timing, as_rate: bool) -> str:
    value = timing.rate if as_rate else timing.microseconds
    return "-" if value is None else f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _notes(rows: Sequence[Row]) -> list[str]:
    """One line for each distinct failure, and one for the largest workspace."""
    failures: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        for name, timing in (("mxgen", row.ours), (row.peer, row.theirs)):
            if timing.error:
                failures.setdefault((name, timing.error), []).append(row)
    notes = []
    for (name, error), failed in failures.items():
        works, shapes = _few([row.work for row in failed], "recipes"), _few([row.shape for row in failed], "shapes")
        notes.append(f"- No time from {name} for {works} at {shapes}: {error}")
    most = max(rows, key=lambda row: row.ours.extra_bytes or 0)
    if most.ours.extra_bytes:
        notes.append(f"- Largest workspace: {most.ours.extra_bytes / 2**20:.1f} MiB, for {most.work} at {most.shape}.")
    return notes


def _few(names: Sequence[str], plural: str) -> str:
    distinct = list(dict.fromkeys(names))
    return " and ".join(distinct) if len(distinct) <= 3 else f"{len(distinct)} {plural}"


def _lines(table: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = [table[0], ["-" * width for width in widths], *table[1:]]
    return ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]
