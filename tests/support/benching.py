"""The benchmark at tiny shapes, made-up results, and its command."""

from dataclasses import replace

import pytest

from mxgen.bench.results import Results, Row, Timing
from mxgen.bench.suites import SUITES, Elsewhere, MoeShape
from mxgen.cli import main


def tiny(shape):
    """As ragged as it was, and grouped in the same way."""
    if isinstance(shape, MoeShape):
        return MoeShape(replace(shape.experts, count=8, hidden=128, inner=64), 5, shape.skewed)
    sizes = {"m": 24, "n": shape.n and 144 + shape.n % 16, "k": 256 + shape.k % 128}
    return replace(shape, **sizes, groups=min(shape.groups, 3), empty=min(shape.empty, 3))


def tiny_contender(contender):
    if isinstance(contender, Elsewhere):
        return replace(contender, shape=tiny(contender.shape))
    return replace(contender, wide_rows=2) if getattr(contender, "wide_rows", 0) > 2 else contender


def tiny_suite(suite):
    def shrunk(pair):
        shapes = tuple(dict.fromkeys(map(tiny, pair.shapes)))
        return replace(pair, ours=tiny_contender(pair.ours), peer=tiny_contender(pair.peer), shapes=shapes)

    return replace(suite, comparisons=tuple(map(shrunk, suite.comparisons)))


def made_up(suite, ours=10.0, card="Test card"):
    """Every peer takes 20 microseconds."""
    rows = [
        Row(suite, p.work, p.peer.name, str(s), s.m, "TFLOP/s", Timing(ours), Timing(20.0))
        for p in SUITES[suite].comparisons
        for s in p.shapes
    ]
    return Results(card, {"torch": "2.11"}, rows)


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["bench", *map(str, arguments)])
    return stop.value.code, *capsys.readouterr()
