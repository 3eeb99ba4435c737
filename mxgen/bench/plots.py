"""Plots of saved results."""

from __future__ import annotations

import io
from pathlib import Path
from typing import TYPE_CHECKING

from mxgen.bench.results import Results, Row, geometric_mean
from mxgen.bench.suites import SUITES, Read
from mxgen.compiler.atomic import write_atomically
from mxgen.errors import ArgumentError, MxgenError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADLINE_SUITES = ("mx", "fp8", "packed", "casts")
GREEN, GREY, INK = "#2f8f5b", "#a9b0b8", "#22272e"
PALETTE = (GREEN, "#2a6fbb", "#c9722b", "#7b5aa6")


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


def _headline(results: Results) -> Figure | None:
    """For each suite, a bar for each geometric mean."""
    panels = {}
    for suite in HEADLINE_SUITES:
        means = {key: geometric_mean(rows) for key, rows in results.series(suite).items() if key[1] != Read.name}
        if bars := {key: mean for key, mean in means.items() if mean}:
            panels[suite] = bars
    if not panels:
        return None
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    figure = _figure(5.5 * columns, 0.5 + 2.3 * lines)
    figure.suptitle(f"mxgen's speed over its peer's on an {results.card} (geometric means)", color=INK)
    for index, (suite, bars) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, columns, index)
        colours = [GREEN if mean >= 1 else GREY for mean in bars.values()]
        drawn = axes.barh([work for work, _ in bars], list(bars.values()), 0.62, color=colours)
        axes.bar_label(drawn, fmt="%.2fx", padding=3, fontsize=9, bbox={"color": "white", "pad": 0.5})
        axes.axvline(1, color=INK, linewidth=0.8, linestyle="--", zorder=1.5)
        axes.set_title(SUITES[suite].title, fontsize=10, loc="left", fontweight="bold")
        axes.set_xlim(0, 1.18 * max(1, *bars.values()))
        axes.set_xticks([1], [next(iter(bars))[1]])
        axes.invert_yaxis()
        axes.tick_params(length=0, labelsize=9)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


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
