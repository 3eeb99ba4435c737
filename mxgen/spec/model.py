"""What a spec says, once read and checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from mxgen.formats import BF16, Format, Number
from mxgen.targets import Target

Tile = tuple[int, int, int]


@dataclass(frozen=True)
class Operand:
    format: Format
    swizzled: bool = False
    format_name: str = field(init=False, repr=False)  # stored, since every call of a loaded op compares it

    def __post_init__(self) -> None:
        object.__setattr__(self, "format_name", self.format.name)

    @property
    def scale_layout(self) -> str:
        return "swizzled" if self.swizzled else "plain"

    def __str__(self) -> str:
        return f"{self.format_name} with {self.scale_layout} scales" if self.format.scale else self.format_name


@dataclass(frozen=True)
class Spec:
    """A cast has one operand, which is both `a` and `b`."""

    name: str
    op: str
    a: Operand
    b: Operand
    targets: tuple[Target, ...] = ()  # what `mxgen build` builds for; empty means the GPU present

    # gemm, grouped_gemm and dequantize
    out: Number = BF16

    # gemm and grouped_gemm
    tiles: tuple[tuple[str, Tile], ...] = ()  # by target's name; the others are auto
    precision: str = "exact"
    batch_invariant: bool = False
    grouping: Literal["batch", "m", "n", "k"] = "batch"  # the axis that offsets cut; a gemm has none

    # quantize
    inputs: tuple[Number, ...] = ()
    scale_rounding: str | None = None
    prologue: str | None = None

    # For messages: where the spec starts, and where its tile stands.
    origin: str = field(default="spec", compare=False)
    tile_origin: str = field(default="spec: tile", compare=False)

    @property
    def is_matmul(self) -> bool:
        return self.op in ("gemm", "grouped_gemm")

    def tile_for(self, target: Target) -> Tile | None:
        return dict(self.tiles).get(target.name)
