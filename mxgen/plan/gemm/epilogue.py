"""What turns finished accumulators into outputs. Every family and pass calls it through templates/epilogue."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import WIDE, Number
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.program import Argument, Long


@dataclass(frozen=True)
class Epilogue:
    """Applies the operands' factors, which are the scales that do not change along K, and then finishes the values.

    Split-K cuts it in two: the matmul applies the factors, and the reduction does the rest, once.
    """

    out: Number
    applies_factors: bool = True
    finishes: bool = True
    deferred_exponent: int = 0  # that the decodes leave to it

    @property
    def adjacent_columns(self) -> int:
        """How many neighbours in a row it must be given together."""
        return 1

    @property
    def row_terms(self) -> tuple[str, ...]:
        """The floats that it needs for each row. A kernel loads them early, and keeps them where it likes."""
        return ("a_factor",) if self.applies_factors else ()

    @property
    def column_terms(self) -> tuple[str, ...]:
        return ("w_factor",) * self.applies_factors + ("bias",) * self.finishes

    @property
    def divides(self) -> bool:
        return self.out.bits == 8

    @property
    def label(self) -> str:
        return self.out.name if self.finishes else "partials"

    def args(self, problem: Problem) -> dict[str, Argument]:
        out, bias = problem.out, problem.bias
        args: dict[str, Argument] = {
            "out": out.data.to(f"u{self.out.bits}"),
            "out_row_stride": Long(out.row_stride),
            "out_batch_stride": Long(out.batch_stride),
        }
        if self.finishes:
            args["bias"] = bias.data.to("const void")
            args["bias_batch_stride"] = Long(bias.batch_stride)
            args["bias_type"] = list(WIDE).index(bias.number.name)
        if self.divides:
            args["out_divisor"] = problem.out_divisor.to("const float")
        return args
