"""Operands of any size whose product is known exactly: small integers, under scales of 1 or 2.

Their sums fit the 14 bits that Hopper's FP8 tensor cores keep, so every order of adding gives the same bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import ArgumentError
from mxgen.formats import E8M0, FP32, Element, IntegerType, Number, ceil_div, swizzled_size
from mxgen.ops.qtensor import TORCH_DTYPES, QTensor, to_numpy
from mxgen.ops.swizzle import swizzle_scales
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.placement import PlacedOperand
from mxgen.reference.grouped import swizzle_groups

RUN = 4  # elements of any type fill whole bytes in fours
RUNS = np.array(list(itertools.product((0, 1, -1, 2, -2), repeat=RUN)), np.float32)  # the first is all zeros
DENSE_K = 2**16  # longer rows are thinned out, to keep their sums small
GROUP_K = 128  # the elements that may lie under a tiny scale

# A row's scales may lie so far apart that a second kernel redoes it. The other operand has zeros under the tiny one.
TINY_SCALE = 2.0**-30
TINY_SEEDS, ZERO_SEEDS = (0, 3), (1, 2)  # A has the even seeds. Its wide row takes more of the tiles than W's


@dataclass(frozen=True)
class Known:
    """Its values are worked out when they are needed: a stack of experts would not fit in memory as fp32."""

    stored: torch.Tensor | QTensor
    matrix: PlacedOperand
    runs: torch.Tensor  # indices into RUNS
    scales: torch.Tensor | None
    shifts: torch.Tensor | None = None  # what each zero point adds to its group's values

    def values(self, index: int | EllipsisType = ...) -> torch.Tensor:
        """All of them, or one matrix of a stack, in fp32."""
        format, rows, k = self.matrix.format, self.matrix.rows, self.matrix.k
        values = _runs(format.element, self.runs.device)[1][self.runs[index].int()].flatten(-2)[..., :k]
        if self.scales is not None:
            scales = self.scales[index]
            if format.group_rows > 1:
                scales = scales.repeat_interleave(format.group_rows, -2)[..., :rows, :]
            if self.shifts is not None:
                values += self._for_each_column(self.shifts[index])
            values *= self._for_each_column(scales)
        return values.float()

    def _for_each_column(self, per_group: torch.Tensor) -> torch.Tensor:
        size = self.matrix.format.group_k
        return per_group.repeat_interleave(size, -1)[..., : self.matrix.k] if size else per_group


def group_ends(problem: Problem) -> list[int]:
    """Uneven groups that cover the axis which is cut. A call with no offsets has none."""
    if problem.grouping == "batch":
        return []
    along_k = max(16, problem.a.format.group_k, problem.w.format.group_k)
    extent, step = getattr(problem, problem.grouping), along_k if problem.grouping == "k" else 1
    shares = [(group + 0.3 * (group % 2)) / problem.groups for group in range(1, problem.groups)]
    return [int(extent * share) // step * step for share in shares] + [extent]


def make_operand(
    matrix: PlacedOperand,
    place: torch.device,
    seed: int,
    *,
    stacked: bool,
    cut: tuple[int, Sequence[int]] | None = None,
) -> Known:
    """`matrix` says how it is stored. `cut` is the axis that offsets cut, and those offsets.

    `TINY_SEEDS` give the first row a tiny scale in its first group, and `ZERO_SEEDS` give all rows zeros there.
    """
    format, k = matrix.format, matrix.k
    random, stack = torch.Generator(place).manual_seed(seed), (matrix.batch,) * stacked
    draw = functools.partial(torch.randint, generator=random, device=place)
    shape = (*stack, matrix.rows, ceil_div(k, RUN))
    runs = draw(len(RUNS), shape, dtype=torch.int16)
    if k > DENSE_K:
        runs *= draw(k, shape, dtype=torch.int32) < DENSE_K
    runs[..., k // RUN :] = 0
    has_room = k >= 2 * GROUP_K and format.group_k <= GROUP_K
    if seed in ZERO_SEEDS and k >= 2 * GROUP_K:
        runs[..., : GROUP_K // RUN] = 0
    # Contiguous, and as far past an aligned address as the matrix says.
    offset, run_bytes = matrix.data.pointer.offset, _runs(format.element, place)[0]
    data = run_bytes.new_empty(offset + matrix.nbytes)[offset:].view(*stack, matrix.rows, matrix.row_bytes)
    for to, each in zip(data, runs, strict=True) if stacked else [(data, runs)]:
        to.copy_(run_bytes[each.int()].flatten(-2)[:, : matrix.row_bytes])
    if format.scale is None:
        return Known(data.view(TORCH_DTYPES[format.element]), matrix, runs, None)

    scales = draw(1, 3, (*stack, *format.scale_shape(matrix.rows, k)), dtype=torch.bfloat16)
    if seed in TINY_SEEDS and has_room and format.scale == E8M0 and format.scaled_along_k:
        scales[..., 0, 0] = TINY_SCALE
    if format.zero_point and isinstance(format.element, IntegerType):
        shifts = draw(-1, 2, scales.shape, dtype=torch.bfloat16) * (k <= DENSE_K)
        shifts[..., : ceil_div(GROUP_K, format.group_k or k)] *= seed not in ZERO_SEEDS
        zeros, scale = (format.element.middle - shifts).to(torch.uint8), scales.to(TORCH_DTYPES[format.scale])
        return Known(QTensor(data, scale, format, k=k, zero_point=zeros), matrix, runs, scales, shifts)
    return Known(_quantized(data, scales.float().to(TORCH_DTYPES[format.scale]), matrix, cut), matrix, runs, scales)


def exact_product(problem: Problem, a: Known, w: Known) -> torch.Tensor:
    """In fp32, which no sum outgrows. A zero is +0, as the kernels' bias of +0 makes it."""
    cuts = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *group_ends(problem)]))))
    if problem.grouping == "m":
        left = a.values()
        product = torch.cat([left[cut] @ w.values(group).T for group, cut in cuts])
    elif problem.grouping == "n":
        right = w.values()
        product = torch.cat([a.values(group) @ right[cut].T for group, cut in cuts], 1)
    elif problem.grouping == "k":
        left, right = a.values(), w.values()
        product = torch.stack([left[:, cut] @ right[:, cut].T for _, cut in cuts])
    else:
        product = a.values() @ w.values().mT
    return product.add_(0.0)


@functools.cache
def _runs(element: Element, place: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes and the values of every run. An element that lacks 2 takes 1 in its place."""
    runs = RUNS if isinstance(element, Number) or {-2, 2} <= set(element.values) else np.sign(RUNS)
    codes = reference.encode(runs, element)
    if not np.array_equal(reference.decode(codes, element), runs):
        raise ArgumentError(f"dtype: got {element.name}, expected -1, 0 and 1 among its values, for exact products")
    return torch.tensor(reference.pack(codes, element), device=place), torch.tensor(runs, device=place).bfloat16()


def _quantized(
    data: torch.Tensor, scale: torch.Tensor, matrix: PlacedOperand, cut: tuple[int, Sequence[int]] | None
) -> QTensor:
    format = matrix.format
    if not matrix.swizzled:
        column_major = format.scale == FP32 and matrix.scale.column_stride > 1
        return QTensor(data, scale.mT.contiguous().mT if column_major else scale, format, k=matrix.k)
    if cut is None:
        return QTensor(data, swizzle_scales(scale), format, scale_layout="swizzled", k=matrix.k)
    axis, ends = cut
    room = swizzled_size(scale.shape[0] + 128 * len(ends), scale.shape[1] + 4 * len(ends))
    flat = swizzle_groups(to_numpy(scale), ends, axis, format.group_k, room)
    q = QTensor(data, scale, format, k=matrix.k)
    q.scale, q.scale_layout = torch.tensor(flat, device=data.device).view(scale.dtype), "grouped"
    q.offs, q.offs_axis = torch.tensor(ends, dtype=torch.int32, device=data.device), axis
    return q
