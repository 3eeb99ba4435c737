"""A suite: which contenders are compared at which shapes, and how."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mxgen.bench.suites.contenders import Contender, Floor
from mxgen.bench.suites.shapes import AnyShape


@dataclass(frozen=True)
class Comparison:
    """mxgen beside one peer, at each of some shapes."""

    ours: Contender
    peer: Contender
    shapes: tuple[AnyShape, ...]
    table: str = ""  # a caption, in a suite of several tables. Each has its own means
    label: str = ""  # for its rows, where our contender's name does not say enough

    @property
    def work(self) -> str:
        return self.label or self.ours.name


@dataclass(frozen=True)
class Suite:
    name: str
    title: str
    comparisons: tuple[Comparison, ...]
    clock: Literal["gpu", "host", "compiler"] = "gpu"
    portable: bool = False
    tuned: bool = True  # whether the shipped tile choices are measured on its shapes
    overhead: bool = False  # whether its table gives our time over the peer's, and not our speed
    listed: tuple[str, ...] = ()  # the captions of tables that give such a ratio on each line, worst first

    @property
    def has_floors(self) -> bool:
        return any(isinstance(comparison.peer, Floor) for comparison in self.comparisons)

    def heats(self) -> dict[AnyShape, list[Contender]]:
        """The contenders that are timed together at each shape."""
        heats: dict[AnyShape, dict[Contender, None]] = {}
        for comparison in self.comparisons:
            timed = [each for each in (comparison.ours, comparison.peer) if not isinstance(each, Floor)]
            for shape in comparison.shapes:
                heats.setdefault(shape, {}).update(dict.fromkeys(timed))
        return {shape: list(contenders) for shape, contenders in heats.items()}
