"""What turns finished accumulators into outputs. Every family and pass calls it through templates/epilogue."""

from __future__ import annotations

import functools
import hashlib
import math
from dataclasses import dataclass
from typing import Literal

from mxgen.epilogue import PRESETS, Expression, parse
from mxgen.formats import BF16, FP16, WIDE, Format, Number
from mxgen.plan.cast.config import Rounding
from mxgen.plan.cast.problem import RUN, Result
from mxgen.plan.gemm.problem import Grouping, Problem
from mxgen.plan.k_order import KOrder
from mxgen.plan.program import Argument, Long
from mxgen.targets import FP8_TYPES, Target

# Roughly, in issue slots. An instruction of the special function unit takes eight.
_WORK = {"sigmoid": 16, "silu": 16, "gelu_tanh": 16, "tanh": 20, "gelu": 28, "exp": 8, "divide": 8}
_CAST_WORK = 8


@dataclass(frozen=True)
class EpilogueInput:
    name: str  # of its arguments and functions
    kind: Literal["row", "column", "matrix"]  # a scalar is a row whose stride is 0


@dataclass(frozen=True)
class OutputCast:
    """Each thread casts a run of 16 neighbours, and the runs of one group lie in neighbouring lanes."""

    format: Format
    scale_layout: str

    @staticmethod
    def can_write(result: Result) -> bool:
        """Whether each scale depends on just a few neighbours in one row, and takes no division."""
        format = result.matrix.format
        cheap = isinstance(format.element, Number) and format.scale not in (BF16, FP16)
        return cheap and format.grouped_along_rows and format.group_k <= 8 * RUN and not result.derive

    def rounding(self, target: Target) -> Rounding:
        """Blackwell's conversions to narrower types would need a check on first use."""
        return "cvt" if self.format.element in FP8_TYPES and target.fp8_convert else "software"

    @property
    def label(self) -> str:
        return self.format.label + "_swizzled" * (self.scale_layout == "swizzled")


@dataclass(frozen=True)
class Epilogue:
    """Applies the operands' factors, which are the scales that do not change along K, and then finishes the values.

    Split-K cuts it in two: the matmul applies the factors, and a pass does the rest, once.
    """

    out: Number
    applies_factors: bool = True
    finishes: bool = True
    deferred_exponent: int = 0  # that the decodes leave to it
    expression: Expression | None = None
    interleaved: bool = False
    inputs: tuple[EpilogueInput, ...] = ()
    cast: OutputCast | None = None
    order: KOrder | None = None  # of the output's columns

    @classmethod
    def of(cls, problem: Problem, *, applies_factors: bool = True, deferred_exponent: int = 0) -> Epilogue:
        if problem.out.partial:
            return cls(problem.out.number, finishes=False, deferred_exponent=deferred_exponent)
        inputs = tuple(
            EpilogueInput(f"input{index}", "row" if each.kind == "scalar" else each.kind)
            for index, each in enumerate(problem.inputs)
        )
        # None of the user's text reaches the source.
        expression = problem.expression and Expression(problem.expression.steps, tuple(each.name for each in inputs))
        q = problem.quantized.matrix if problem.quantized else None
        cast = None if q is None else OutputCast(q.format, q.scale_layout)
        out = problem.out.number
        return cls(
            out,
            applies_factors,
            True,
            deferred_exponent,
            expression,
            problem.interleaved,
            inputs,
            cast,
            problem.out_order,
        )

    @property
    def gated(self) -> bool:
        return self.expression is not None and self.expression.gated

    @property
    def gate(self) -> Literal["", "halves", "interleaved"]:
        """Where gate and up lie among the rows of W."""
        return "interleaved" if self.interleaved else "halves" if self.gated else ""

    @property
    def columns_per_output(self) -> int:
        return 2 if self.gated else 1

    @property
    def adjacent_columns(self) -> int:
        """How many columns of the product belong together. A tile's N must be a multiple of it."""
        return self.columns_per_output * (self.cast.format.group_k if self.cast else 1)

    def misfit(self, tile_n: int, grouping: Grouping) -> str | None:
        if self.adjacent_columns > 1 and (tile_n % self.adjacent_columns or grouping == "n"):
            return f"its epilogue needs tiles that start and end on a multiple of {self.adjacent_columns} columns"
        return None

    @property
    def run(self) -> int:
        """Outputs that a thread takes together, where it has the choice."""
        return RUN if self.cast else 4

    @property
    def row_terms(self) -> tuple[str, ...]:
        """The floats that scale each row of the product. A kernel loads them early, and keeps them where it likes."""
        return ("a_factor",) if self.applies_factors else ()

    @property
    def column_terms(self) -> tuple[str, ...]:
        return ("w_factor",) * self.applies_factors + ("bias",) * self.finishes

    def inputs_of(self, kind: str) -> tuple[str, ...]:
        return tuple(each.name for each in self.inputs if each.kind == kind)

    @property
    def divides(self) -> bool:
        return self.out.bits == 8

    @property
    def work(self) -> float:
        """For the cost model: the issue slots that the expression and the cast add, for each column of the product."""
        steps = self.expression.steps if self.expression else ()
        work = sum(_WORK.get(step.op, 1) for step in steps if step.arguments) + _CAST_WORK * bool(self.cast)
        return work / self.columns_per_output

    @property
    def label(self) -> str:
        if not self.finishes:
            return "to_partials"
        parts = [_name_of(self.expression), *(each.kind for each in self.inputs)] if self.expression else []
        parts += ["interleaved"] * self.interleaved
        parts += ["to", self.cast.label if self.cast else self.out.name]
        return "_".join([*parts, self.order.name] if self.order else parts)

    def args(self, problem: Problem) -> dict[str, Argument]:
        out, bias = problem.out, problem.bias
        args: dict[str, Argument] = {
            "out": out.data.to(f"u{self.out.bits}"),
            "out_row_stride": Long(out.row_stride),
            "out_batch_stride": Long(out.batch_stride),
        }
        if self.cast and problem.quantized:
            args = _cast_args(problem.quantized)
        if self.finishes:
            args["bias"] = bias.data.to("const u16")
            args["bias_batch_stride"] = Long(bias.batch_stride)
            args["bias_type"] = list(WIDE).index(bias.number.name)
        if self.divides:
            args["out_divisor"] = problem.out_divisor.to("const float")
        for seen, given in zip(self.inputs, problem.inputs, strict=False):
            args[seen.name] = given.view.pointer.to("const u16")
            args[f"{seen.name}_type"] = list(WIDE).index(given.number.name)
            if seen.kind != "column":
                args[f"{seen.name}_row_stride"] = Long(given.view.row_stride)
                args[f"{seen.name}_batch_stride"] = Long(given.view.batch_stride)
        return args


def _cast_args(result: Result) -> dict[str, Argument]:
    q = result.matrix
    assert q.format.scale is not None
    return {
        "out": q.data.pointer.to("u8"),
        "out_row_bytes": Long(q.row_bytes),
        "out_aligned": int(q.data.pointer.aligned(math.gcd(q.format.element.bytes_for(RUN), 16), q.row_bytes)),
        "out_scale": q.scale.pointer.to(f"u{q.format.scale.bits}"),
        "out_scale_batch_stride": Long(q.scale.batch_stride),
        "out_global": q.global_scale.pointer.to("const float"),
        "out_rows": q.rows,
        "out_scale_columns": q.scale_columns,
    }


@functools.lru_cache(maxsize=1024)
def _name_of(expression: Expression) -> str:
    """A preset's name, or a hash."""
    named = (name for name in PRESETS if repr(parse(name).steps) == repr(expression.steps))
    return next(named, f"epilogue_{hashlib.sha256(repr(expression.steps).encode()).hexdigest()[:10]}")
