"""Plots of saved results."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mxgen.bench.results import Results, Row, geometric_mean
from mxgen.bench.suites import SUITES, Read
from mxgen.bench.tables import by_table
from mxgen.compiler.atomic import write_atomically
from mxgen.errors import ArgumentError, MxgenError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HEADLINE_SUITES = ("mx", "fp8", "moe", "deepgemm", "packed", "packed_fp8", "casts")
GREEN, GREY, INK = "#2f8f5b", "#a9b0b8", "#22272e"
PALETTE = (GREEN, "#2a6fbb", "#c9722b", "#7b5aa6")


class Bar(NamedTuple):
    """mxgen's speed over a peer's: the geometric mean over some shapes, and the ends of its range."""

    label: str
    peer: str
    mean: float
    worst: float
    best: float


def write_plots(results: Results, folder: Path) -> list[Path]:
    """Writes headline.png and sweep.png, each if the results have its suites."""
    written = []
    for name, draw in (("headline", _headline), ("sweep", _sweep)):
        if (figure := draw(results)) is not None:
            image = io.BytesIO()
            figure.savefig(image, format="png", dpi=130)
            written.append(folder / f"{name}.png")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                write_atomically(written[-1], image.getvalue())
            except OSError as error:
                raise ArgumentError(f"{written[-1]}: cannot be written: {error.strerror}") from None
    return written


def _figure(width: float, height: float) -> Figure:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise MxgenError("plots need matplotlib: pip install matplotlib") from None
    return Figure((width, height), layout="constrained")


def headline_bars(results: Results, suite: str) -> list[Bar]:
    """One for each geometric mean in the suite's tables. Where that is a single one, each shape gets a bar too."""
    series: dict[str, list[Row]] = {}
    for caption, table in by_table(results, suite).items():
        for (work, peer), rows in table.series(suite).items():
            if peer != Read.name:
                series[f"{work}\n({caption.lower()})" if work in series else work] = rows
    if len(series) == 1:
        (rows,) = series.values()
        series = {row.shape: [row] for row in rows} | {"geometric mean": rows}
    bars = []
    for label, rows in series.items():
        if mean := geometric_mean(rows):
            ratios = [row.ratio for row in rows if row.ratio]
            bars.append(Bar(label, rows[0].peer, mean, min(ratios), max(ratios)))
    return bars


def _headline(results: Results) -> Figure | None:
    """A panel for each suite."""
    panels = [(suite, bars) for suite in HEADLINE_SUITES if (bars := headline_bars(results, suite))]
    if not panels:
        return None
    columns = min(2, len(panels))
    counts = [len(bars) for _, bars in panels]
    heights = [max(counts[first : first + columns]) for first in range(0, len(counts), columns)]
    figure = _figure(6 * columns, 0.6 + 0.6 * len(heights) + 0.3 * sum(heights))
    legend = "Bars are geometric means, and lines span the shapes"
    figure.suptitle(f"mxgen's speed over its peer's on an {results.card}\n{legend}", color=INK)
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    for index, (suite, bars) in enumerate(panels):
        _draw_bars(figure.add_subplot(grid[index]), SUITES[suite].title, bars)
    return figure


def _draw_bars(axes: Axes, title: str, bars: list[Bar]) -> None:
    colours = [GREEN if bar.mean >= 1 else GREY for bar in bars]
    axes.barh([bar.label for bar in bars], [bar.mean for bar in bars], 0.62, color=colours)
    for place, bar in enumerate(bars):
        axes.hlines(place, bar.worst, bar.best, color=INK, linewidth=1)
        end = max(bar.best, 1), place
        axes.annotate(f"{bar.mean:.2f}x", end, (4, 0), textcoords="offset points", va="center", fontsize=9)
    axes.axvline(1, color=INK, linewidth=0.8, linestyle="--", zorder=1.5)
    axes.set_title(title, fontsize=10, loc="left", fontweight="bold")
    axes.set_xlim(0, 1.18 * max(1, *(bar.best for bar in bars)))
    axes.set_xticks([1], [bars[0].peer])
    axes.invert_yaxis()
    axes.tick_params(length=0, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _sweep(results: Results) -> Figure | None:
    """For each of mxgen's recipes, time against M beside its peers."""
    panels: dict[str, dict[str, list[Row]]] = {}
    for (work, peer), rows in results.series("sweep").items():
        panels.setdefault(work, {})[peer] = sorted(rows, key=lambda row: row.m)
    if not panels:
        return None
    figure = _figure(5.5 * len(panels), 4)
    for index, (work, peers) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index)
        first = next(iter(peers.values()))
        curves = {"mxgen": [(row.m, row.ours) for row in first]}
        curves |= {peer: [(row.m, row.theirs) for row in rows] for peer, rows in peers.items()}
        for colour, (name, timings) in zip(PALETTE, curves.items(), strict=False):
            if points := [(m, timing.microseconds) for m, timing in timings if timing.microseconds]:
                axes.plot(*zip(*points, strict=True), marker="o", markersize=3, color=colour, label=name)
        axes.set_title(f"{work}, Mx{first[0].shape.partition('x')[2]}", fontsize=10, loc="left", fontweight="bold")
        axes.set(xlabel="M", ylabel="microseconds (lower is better)")
        axes.spines[["top", "right"]].set_visible(False)
        if axes.lines:
            axes.set_xscale("log", base=2)
            axes.set_yscale("log")
            axes.locator_params("y", subs=(1, 2, 5))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
            axes.grid(alpha=0.25)
            axes.legend(frameon=False)
    figure.suptitle(results.card, color=INK)
    return figure
