"""An operand: a format, a shape, a layout of scales, and the named planes that hold it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from mxgen.formats import Format

Plane = TypeVar("Plane")
Other = TypeVar("Other")

PLANES = {"data": "", "scale": "_scale", "global_scale": "_global", "zero_point": "_zero"}
"""Each plane, and what follows the operand's name in the name of its buffer."""


@dataclass(frozen=True)
class Operand(Generic[Plane]):
    """A matrix, or a stack of them, whose values are (code - zero point) x scale x global scale.

    A plane is a tensor in `mxgen.ops`, and a place in memory in `mxgen.plan`. `shape` counts elements and ends in
    rows and K. `scale_layout` is one of `SCALE_LAYOUTS`, or in `mxgen.ops` also "repacked".
    """

    format: Format
    shape: tuple[int, ...]
    data: Plane
    scale: Plane | None = None
    global_scale: Plane | None = None  # fp32
    scale_layout: str = "plain"
    zero_point: Plane | None = None  # uint8, shaped like the plain scales, if the format has them

    def planes(self) -> dict[str, Plane]:
        """Those that it has, by name."""
        return {name: plane for name in PLANES if (plane := getattr(self, name)) is not None}

    def buffers(self, name: str) -> dict[str, Plane]:
        """Its planes by the names of their buffers, for the operand called `name`."""
        return {name + PLANES[plane]: held for plane, held in self.planes().items()}

    def map(self, change: Callable[[Plane], Other]) -> Operand[Other]:
        planes = {name: change(plane) for name, plane in self.planes().items()}
        return Operand(self.format, self.shape, scale_layout=self.scale_layout, **planes)

    @property
    def leading(self) -> tuple[int, ...]:
        return self.shape[:-2]

    @property
    def rows(self) -> int:
        return self.shape[-2]

    @property
    def k(self) -> int:
        return self.shape[-1]

    @property
    def swizzled(self) -> bool:
        return self.scale_layout != "plain"

    @property
    def row_bytes(self) -> int:
        return self.format.element.bytes_for(self.k)

    @property
    def scale_columns(self) -> int:
        return self.format.scale_shape(self.rows, self.k)[1]
