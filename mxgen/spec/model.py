"""What a spec says, once read and checked."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from mxgen.epilogue import Expression, InputKind, parse
from mxgen.formats import BF16, Format, Number
from mxgen.targets import TARGETS, Target

Tile = tuple[int, int, int]
Pin = str | int | tuple[int, ...]


@dataclass(frozen=True)
class Schedule:
    """The values of the keys under `schedule` that are not left to mxgen."""

    pins: tuple[tuple[str, Pin], ...]
    text: str = field(init=False, repr=False)  # as an operator takes it

    def __post_init__(self) -> None:
        spelled = (f"{name}={'x'.join(map(str, pin)) if isinstance(pin, tuple) else pin}" for name, pin in self.pins)
        object.__setattr__(self, "text", " ".join(spelled))


@dataclass(frozen=True)
class OperandSpec:
    """How a spec says that an operand is stored. `scale_layout` is one of `SCALE_LAYOUTS`."""

    format: Format
    scale_layout: str = "plain"
    format_name: str = field(init=False, repr=False)  # stored, since every call of a loaded op compares it

    def __post_init__(self) -> None:
        object.__setattr__(self, "format_name", self.format.name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles from 0.1.0 hold a flag in place of the layout."""
        layout = "swizzled" if state.pop("swizzled", False) else "plain"
        vars(self).update({"scale_layout": layout} | state)

    @property
    def swizzled(self) -> bool:
        return self.scale_layout != "plain"

    def __str__(self) -> str:
        return f"{self.format_name} with {self.scale_layout} scales" if self.format.scale else self.format_name


Operand = OperandSpec  # the name that pickles from 0.1.0 ask for


@dataclass(frozen=True)
class Spec:
    """A cast has one operand, which is both `a` and `b`. In a moe, `a` is what both matmuls take, `b` their weights."""

    name: str
    op: str
    a: OperandSpec
    b: OperandSpec
    targets: tuple[Target, ...] = ()  # what `mxgen build` builds for; empty means the GPU present

    # all but quantize. For a moe it is also the type of the tokens
    out: Number = BF16

    # gemm and grouped_gemm; moe has a precision too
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

    # The epilogue of gemm, grouped_gemm and moe. Pickles from 0.1.0 lack these, and get the defaults from the class.
    epilogue: str | None = None  # a preset's name or an expression, which parses
    epilogue_inputs: tuple[tuple[str, InputKind], ...] = ()  # in the expression's order
    interleaved: bool = False
    quantized: OperandSpec | None = None  # `out` is then fp32, the type of the values that are cast

    scale_search: bool = False  # of quantize

    # What steers the kernels of gemm and grouped_gemm, beside `tiles`.
    n: int | None = None
    k: int | None = None
    schedules: tuple[tuple[str, Schedule], ...] = ()  # by target's name
    schedule_origin: str = field(default="spec: schedule", compare=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled target has the capability flags of the version that wrote it, so only its name counts."""
        vars(self).update(state, targets=tuple(TARGETS.get(target.name, target) for target in state["targets"]))

    @property
    def is_matmul(self) -> bool:
        return self.op in ("gemm", "grouped_gemm")

    @property
    def has_epilogue(self) -> bool:
        """Whether it is a matmul that does more to its product than add a bias."""
        return self.is_matmul and (self.epilogue is not None or self.quantized is not None)

    @property
    def activation(self) -> Format | None:
        """The format that a moe casts its matmuls' inputs to."""
        return self.a.format if self.a.format.scale else None

    @property
    def operands(self) -> str:
        return f"{self.a} by {self.b}" if self.is_matmul or self.op == "moe" else str(self.a)

    @property
    def summary(self) -> str:
        """What it computes, in one line."""
        a, b, result = (
            "swizzled " * each.swizzled + each.format_name
            for each in (self.a, self.b, self.quantized or OperandSpec(Format(self.out)))
        )
        if self.op == "quantize":
            after = f" after {self.prologue}" if self.prologue else ""
            return f"{' or '.join(number.name for number in self.inputs)}{after} to {a}"
        notes = [f"then {self.epilogue}"] * (self.epilogue is not None) + [f"to {result}"]
        notes += [f"groups along {self.grouping.upper()}"] * (self.grouping != "batch")
        notes += [f"{axis} = {size}" for axis, size in (("N", self.n), ("K", self.k)) if size]
        notes += [f"precision {self.precision}"] * (self.precision != "exact")
        return ", ".join([a if self.op == "dequantize" else f"{a} by {b}", *notes])

    @property
    def expression(self) -> Expression | None:
        return None if self.epilogue is None else parse(self.epilogue, dict(self.epilogue_inputs))

    @property
    def gated(self) -> bool:
        return (expression := self.expression) is not None and expression.gated

    def tile_for(self, target: Target) -> Tile | None:
        return dict(self.tiles).get(target.name)

    def pins_for(self, target: Target) -> tuple[tuple[str, Pin], ...]:
        schedule = dict(self.schedules).get(target.name)
        return schedule.pins if schedule else ()
