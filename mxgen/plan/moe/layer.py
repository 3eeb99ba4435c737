"""One call of a mixture-of-experts layer, described without tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.epilogue import Expression
from mxgen.formats import Format, Number
from mxgen.plan.cast.problem import Source
from mxgen.plan.gemm.problem import Bias
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Pointer

MAX_EXPERTS = 4096
MAX_TOP = 1024
"""A block counts every expert's pairs in shared memory, and has a thread for each pair of a token."""

NO_BIAS = Bias()


def row_format(activation: Format | None, number: Number) -> Format:
    """The format of the matmuls' inputs. Each row is cast as a matrix of its own, so no scale spans rows."""
    return Format(number) if activation is None else replace(activation, group_rows=1)


@dataclass(frozen=True)
class Routing:
    """The router's choices, as two matrices of tokens by `top`. Each entry is a pair: a token and an expert."""

    top: int
    ids: View
    id_bits: int  # 32 or 64
    weights: View
    weight_number: Number


@dataclass(frozen=True)
class Layer:
    """out[t] = the sum over j of weights[t, j] times what expert ids[t, j] makes of x[t].

    No size is 0. The weights' K may be a little longer, with zeros, to fill whole bytes.
    """

    x: Source
    routing: Routing
    w_in: PlacedOperand
    w_out: PlacedOperand
    out: Pointer  # contiguous, with the shape and type of x
    bias_in: Bias = NO_BIAS
    bias_out: Bias = NO_BIAS
    expression: Expression | None = None  # with no inputs
    interleaved: bool = False
    activation: Format | None = None
    precision: str = "exact"

    @property
    def resizable(self) -> bool:
        """Whether `with_rows` describes the same call with more or fewer tokens."""
        views = self.routing.ids, self.routing.weights
        return not self.x.column_major and all(view.column_stride <= view.row_stride for view in views)

    def with_rows(self, tokens: int) -> Layer:
        old, routing = self.x.rows, self.routing
        ids = routing.ids.resized(old, tokens, routing.id_bits // 8)
        weights = routing.weights.resized(old, tokens, routing.weight_number.bytes_for(1))
        out = self.out.grown(2 * (tokens - old) * self.x.k)
        return replace(self, x=self.x.with_rows(tokens), routing=replace(routing, ids=ids, weights=weights), out=out)

    @property
    def experts(self) -> int:
        return self.w_in.batch

    @property
    def pairs(self) -> int:
        return self.x.rows * self.routing.top

    @property
    def gated(self) -> bool:
        return self.expression is not None and self.expression.gated

    @property
    def inner(self) -> int:
        """The hidden values of one pair."""
        return self.w_in.rows // 2 if self.gated else self.w_in.rows

    @property
    def row_format(self) -> Format:
        return row_format(self.activation, self.x.number)

    @property
    def scratch_limit(self) -> int:
        """The pairs' inputs, hidden values and outputs in 16 bits, and 32 MiB."""
        return 2 * self.pairs * (2 * self.x.k + self.inner) + 32 * 2**20
