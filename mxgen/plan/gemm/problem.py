"""One matmul call, described without tensors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mxgen.formats import BF16, Number
from mxgen.plan.placement import PlacedOperand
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


@dataclass(frozen=True)
class Output:
    """Rows are contiguous. Strides count elements."""

    number: Number
    data: Pointer
    row_stride: int
    batch_stride: int = 0
    partial: bool = False  # split-K's partials, which are not finished: they get no bias


@dataclass(frozen=True)
class Bias:
    """N contiguous values of bf16, fp16 or fp32 for each group."""

    data: Pointer = NULL
    number: Number = BF16
    batch_stride: int = 0


@dataclass(frozen=True)
class Problem:
    """out = (a @ w.T + bias) / out_divisor, with M and N at least 1. K may be 0."""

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
