"""One matmul call, described without tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

from mxgen.epilogue import Expression, InputKind
from mxgen.formats import BF16, FP32, Number
from mxgen.plan.cast.problem import Result
from mxgen.plan.k_order import KOrder
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import NULL, Pointer

Grouping = Literal["batch", "m", "n", "k"]
"""Which axis the offsets cut. A plain matmul is a batch of one.

| grouping | a         | w         | out       | torch's name |
| batch    | (G, M, K) | (G, N, K) | (G, M, N) | 3d-3d        |
| m        | (M, K)    | (G, N, K) | (M, N)    | 2d-3d        |
| n        | (G, M, K) | (N, K)    | (M, N)    | 3d-2d        |
| k        | (M, K)    | (N, K)    | (G, M, N) | 2d-2d        |

The batch strides of scales, global scales and bias always step by group, also for an operand whose data has no
batch axis. Its plain scales are indexed by the row and column in the whole operand. Its swizzled scales are swizzled
group by group and laid end to end. Along K, groups end on multiples of 16 and of both formats' `group_k`.
Outputs that no group covers are left unwritten; an empty K group gives zeros plus the bias.
"""

Answer = TypeVar("Answer")

Pins = tuple[tuple[str, Any], ...]
"""The keys of a spec's `schedule`, with their values."""


@dataclass(frozen=True)
class Output:
    """Rows are contiguous. Strides count elements."""

    number: Number
    data: Pointer
    row_stride: int
    batch_stride: int = 0
    partial: bool = False  # split-K's partials, which are not finished: they get no bias
    k_order: KOrder | None = None  # of its columns, for the matmul that reads it next


QUANTIZED = Output(FP32, NULL, 0)
"""Stands for fp32 values that go into `Problem.quantized`."""


@dataclass(frozen=True)
class Input:
    """A tensor of bf16, fp16 or fp32 that the expression reads, with the output's axes. Its rows are contiguous."""

    kind: InputKind
    number: Number
    view: View


@dataclass(frozen=True)
class Bias:
    """N contiguous values of bf16, fp16 or fp32 for each group."""

    data: Pointer = NULL
    number: Number = BF16
    batch_stride: int = 0


@dataclass(frozen=True)
class Problem:
    """out = expression(a @ w.T + bias) / out_divisor, with M and N at least 1. K may be 0."""

    a: PlacedOperand
    w: PlacedOperand
    out: Output
    bias: Bias = Bias()
    out_divisor: Pointer = NULL  # one fp32
    grouping: Grouping = "batch"
    groups: int = 1
    offsets: Pointer = NULL  # int32 (groups,): where each group ends
    precision: str = "exact"
    batch_invariant: bool = False
    tile: tuple[int, int, int] | None = None  # M, N and K of a spec's explicit tile
    expression: Expression | None = None  # one that is gated halves the output's columns; not for groups along N
    interleaved: bool = False  # gate and up are the even and odd rows of W, and not its halves
    inputs: tuple[Input, ...] = ()  # of the expression, in its order
    in_place: bool = False  # a matrix among them is the output itself
    quantized: Result | None = None  # its rows are those of all output matrices, though its stack may be cut otherwise
    constants: str = ""  # the sizes that are compiled in: "n", "k" or "nk"
    schedule: Pins = ()
    _known: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def once(self, question: Hashable, answer: Callable[[], Answer]) -> Answer:
        """Weighing some forty configs asks the same of a call many times."""
        if question not in self._known:
            self._known[question] = answer()
        return self._known[question]

    @property
    def steered(self) -> bool:
        """Whether the caller has a say in the config."""
        return self.tile is not None or bool(self.schedule)

    @property
    def resizable(self) -> bool:
        """Whether `with_rows` describes the same call on taller or shorter tensors."""
        one_matrix = self.grouping == "m" or (self.grouping == "batch" and self.groups == 1)
        results = self.quantized is None or self.quantized.matrix.resizable
        return one_matrix and self.a.resizable and results and not (self.a.swizzled and self.grouping == "m")

    @property
    def chosen_by_range(self) -> bool:
        """Whether one choice of config serves its whole range of M."""
        return self.resizable and not self.steered

    def with_rows(self, m: int) -> Problem:
        old, out, result = self.m, self.out, self.quantized
        data = out.data.grown((m - old) * out.number.bytes_for(out.row_stride))
        inputs = (replace(each, view=each.view.resized(old, m, each.number.bytes_for(1))) for each in self.inputs)
        return replace(
            self,
            a=self.a.with_rows(m),
            out=replace(out, data=data, batch_stride=0),
            inputs=tuple(inputs),
            quantized=result and replace(result, matrix=result.matrix.with_rows(m)),
        )

    def pinned(self, name: str) -> Any:
        """None if it is left to the planner."""
        return dict(self.schedule).get(name)

    @property
    def operands(self) -> dict[str, PlacedOperand]:
        return {"a": self.a, "w": self.w}

    @property
    def m(self) -> int:
        return self.a.rows

    @property
    def n(self) -> int:
        return self.w.rows

    @property
    def k(self) -> int:
        return self.a.k

    @property
    def busy_groups(self) -> float:
        return _busy_groups(self.m, self.groups) if self.grouping == "m" else self.groups

    @property
    def typical_rows(self) -> float:
        """Of A, for each matrix of W that is read."""
        return self.typical_rows_at(self.m)

    def typical_rows_at(self, m: int) -> float:
        return m / _busy_groups(m, self.groups) if self.grouping == "m" else m

    @property
    def gated(self) -> bool:
        return self.expression is not None and self.expression.gated

    @property
    def out_columns(self) -> int:
        return self.n // 2 if self.gated else self.n

    @property
    def out_order(self) -> KOrder | None:
        return self.quantized.matrix.k_order if self.quantized else self.out.k_order

    @property
    def out_matrices(self) -> int:
        return self.groups if self.grouping in ("batch", "k") else 1


def _busy_groups(rows: int, groups: int) -> float:
    """How many groups have any rows, if offsets send each row to one at random."""
    return max(1.0, -groups * math.expm1(-rows / groups))
