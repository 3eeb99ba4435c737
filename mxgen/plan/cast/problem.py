"""One cast, described without tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import Number
from mxgen.plan.placement import ABSENT, PlacedOperand, View
from mxgen.plan.program import NULL, Pointer

RUN = 16
"""Neighbours along K that one thread casts together. Every group is a whole number of runs."""


@dataclass(frozen=True)
class Source:
    """A stack of bf16, fp16 or fp32 matrices with two stacking axes. Strides count elements, and may be anything."""

    number: Number
    data: Pointer
    rows: int
    k: int
    row_stride: int
    k_stride: int = 1
    stack: tuple[int, int] = (1, 1)
    stack_strides: tuple[int, int] = (0, 0)

    @property
    def batch(self) -> int:
        return self.stack[0] * self.stack[1]

    @property
    def aligned(self) -> bool:
        """Whether rows are contiguous and each starts on 16 bytes."""
        strides = (self.row_stride * (self.rows > 1), *self.stack_strides)
        return self.k_stride == 1 and self.data.aligned(16, *map(self.number.bytes_for, strides))

    @property
    def ragged(self) -> bool:
        """Whether rows are contiguous, and some do not start on 16 bytes."""
        return self.k_stride == 1 and not self.aligned

    @property
    def span(self) -> int:
        """The elements from the first to the end of the last."""
        sizes, strides = (*self.stack, self.rows, self.k), (*self.stack_strides, self.row_stride, self.k_stride)
        return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))

    @property
    def column_major(self) -> bool:
        return self.rows > 1 and self.k > 1 and 0 < self.row_stride < self.k_stride

    def with_rows(self, rows: int) -> Source:
        """For a single matrix."""
        more = (rows - self.rows) * self.number.bytes_for(self.row_stride)
        return replace(self, data=self.data.grown(more), rows=rows)

    def transposed(self) -> Source:
        return replace(self, rows=self.k, k=self.rows, row_stride=self.k_stride, k_stride=self.row_stride)


@dataclass(frozen=True)
class Result:
    """A dense matrix to fill in. If `derive` is set, its global scale is written too, and not read."""

    matrix: PlacedOperand
    derive: bool = False
    hadamard: int | None = None
    importance: View = ABSENT  # for a scale search: K fp32 weights, for all matrices or for each


@dataclass(frozen=True)
class Groups:
    """`count` int32 offsets that cut an axis of a matrix: 0 for its rows, 1 for K."""

    offsets: Pointer
    count: int
    axis: int


@dataclass(frozen=True)
class Cast:
    """Quantises `x`, which is not empty, into `result`, and its transpose into `transposed` if that is given."""

    x: Source
    result: Result
    transposed: Result | None = None
    scale_rounding: str | None = None
    square_blocks: bool = False
    seed: Pointer = NULL  # one int64
    prologue: str | None = None  # "rmsnorm" or "swiglu"
    other: Source | None = None  # RMSNorm's weight, repeated for each row, or SwiGLU's `up`
    eps: float = 0.0
    groups: Groups | None = None  # swizzles each group's scales alone
    scale_search: bool = False
    any_alignment: bool = False  # its kernels must not depend on where rows start

    @property
    def resizable(self) -> bool:
        """Whether `with_rows` describes the same cast of a taller or shorter matrix."""
        return self.result.matrix.resizable and not (self.transposed or self.groups or self.x.column_major)

    @property
    def is_by_token(self) -> bool:
        """Whether it casts a stack of single rows, each with its own global scale. `with_rows` serves that too."""
        x, matrix = self.x, self.result.matrix
        own_scales = self.result.derive and matrix.global_scale.batch_stride == 1 and not matrix.swizzled
        plain = not (self.transposed or self.other or self.result.importance.pointer)
        return x.rows == 1 and x.stack[0] == 1 and own_scales and plain

    def _with_tokens(self, count: int) -> Cast:
        x, matrix, more = self.x, self.result.matrix, count - self.x.batch

        def grown(view: View, entry_bytes: int = 1) -> View:
            return replace(view, pointer=view.pointer.grown(more * view.batch_stride * entry_bytes))

        x = replace(x, data=x.data.grown(more * x.number.bytes_for(x.stack_strides[1])), stack=(1, count))
        data, scale, global_scale = grown(matrix.data), grown(matrix.scale), grown(matrix.global_scale, 4)
        matrix = replace(matrix, shape=(count, 1, x.k), data=data, scale=scale, global_scale=global_scale)
        return replace(self, x=x, result=replace(self.result, matrix=matrix))

    def with_rows(self, rows: int) -> Cast:
        if self.is_by_token:
            return self._with_tokens(rows)
        result = replace(self.result, matrix=self.result.matrix.with_rows(rows))
        return replace(self, x=self.x.with_rows(rows), other=self.other and self.other.with_rows(rows), result=result)
