"""What is measured: contenders and shapes, as data."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mxgen.bench.suites.cliffs import cliffs
from mxgen.bench.suites.contenders import (
    CastContender,
    Contender,
    Elsewhere,
    Floor,
    LinearContender,
    MatmulContender,
    MlpContender,
    MoeContender,
    NewM,
    Read,
)
from mxgen.bench.suites.deepgemm import DEEPGEMM
from mxgen.bench.suites.host import COMPILE, HOST
from mxgen.bench.suites.neighbours import NEIGHBOURS
from mxgen.bench.suites.shapes import AnyShape, ExpertsShape, MoeShape, Shape
from mxgen.bench.suites.standard import STANDARD
from mxgen.bench.suites.suite import Comparison, Suite
from mxgen.errors import ArgumentError

__all__ = [
    "SUITES",
    "AnyShape",
    "CastContender",
    "Comparison",
    "Contender",
    "Elsewhere",
    "ExpertsShape",
    "Floor",
    "LinearContender",
    "MatmulContender",
    "MlpContender",
    "MoeContender",
    "MoeShape",
    "NewM",
    "Read",
    "Shape",
    "Suite",
    "choose",
    "peer_entries",
]

SUITES = {suite.name: suite for suite in (*STANDARD, DEEPGEMM, NEIGHBOURS, cliffs(), HOST, COMPILE)}


def peer_entries(suites: Iterable[Suite], name: str) -> list[tuple[Contender, AnyShape]]:
    """Each contender of that peer's at each of its shapes, once."""
    entries = ((pair.peer, shape) for suite in suites for pair in suite.comparisons for shape in pair.shapes)
    return [(peer, shape) for peer, shape in dict.fromkeys(entries) if peer.name == name]


def choose(names: Iterable[str]) -> Sequence[Suite]:
    """The suites with these names. "all" stands for every suite."""
    chosen: dict[str, Suite] = {}
    for name in names:
        if name != "all" and name not in SUITES:
            raise ArgumentError(f"suite: got {name!r}, expected all, {', '.join(SUITES)}")
        chosen |= SUITES if name == "all" else {name: SUITES[name]}
    return list(chosen.values())
