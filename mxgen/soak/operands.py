"""Operands of any size whose product is known exactly: small integers, under scales of 1 or 2.

Their sums fit the 14 bits that Hopper's FP8 tensor cores keep, so every order of adding gives the same bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from mxgen import reference
from mxgen.formats import E8M0, FP32, Format, Number, ceil_div, swizzled_size
from mxgen.ops.cast_swizzle import swizzle_scales
from mxgen.ops.qtensor import TORCH_DTYPES, QTensor, to_numpy
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.matrix import Matrix
from mxgen.reference.grouped import swizzle_groups

RUN = 4  # elements of any type fill whole bytes in fours
RUNS = np.array(list(itertools.product((0, 1, -1, 2, -2), repeat=RUN)), np.float32)  # the first is all zeros
DENSE_K = 2**16  # longer rows are thinned out, to keep their sums small
GROUP_K = 128  # every group along K ends on a multiple of it

# A row's scales may lie so far apart that a second kernel redoes it. The other operand has zeros under the tiny one.
TINY_SCALE = 2.0**-30


@dataclass(frozen=True)
class Known:
    stored: torch.Tensor | QTensor
    values: torch.Tensor  # bf16, which holds them exactly


def group_ends(problem: Problem) -> list[int]:
    """Uneven groups that cover the axis which is cut. A call with no offsets has none."""
    if problem.grouping == "batch":
        return []
    extent, step = getattr(problem, problem.grouping), GROUP_K if problem.grouping == "k" else 1
    shares = [(group + 0.3 * (group % 2)) / problem.groups for group in range(1, problem.groups)]
    return [int(extent * share) // step * step for share in shares] + [extent]


def make_operand(
    matrix: Matrix, place: torch.device, seed: int, *, stacked: bool, cut: tuple[int, Sequence[int]] | None = None
) -> Known:
    """`matrix` says how it is stored. `cut` is the axis that offsets cut, and those offsets.

    Seed 0 gives the first row a tiny scale in its first group, and seed 1 gives all rows zeros there.
    """
    format, k = matrix.format, matrix.k
    random, stack = torch.Generator(place).manual_seed(seed), (matrix.batch,) * stacked
    draw = functools.partial(torch.randint, generator=random, device=place, dtype=torch.int32)
    shape = (*stack, matrix.rows, ceil_div(k, RUN))
    runs = draw(len(RUNS), shape)
    if k > DENSE_K:
        runs *= draw(k, shape) < DENSE_K
    runs[..., k // RUN :] = 0
    has_room = k >= 2 * GROUP_K
    if seed == 1 and has_room:
        runs[..., : GROUP_K // RUN] = 0
    run_bytes, run_values = _runs(format.element, place)
    data = _placed(run_bytes[runs].flatten(-2)[..., : matrix.row_bytes], matrix.data.offset)
    values = run_values[runs].flatten(-2)[..., :k]
    if format.scale is None:
        return Known(data.view(TORCH_DTYPES[format.element]), values)

    scales = 1.0 + draw(2, (*stack, *format.scale_shape(matrix.rows, k)))
    if seed == 0 and has_room and format.scale == E8M0 and format.scaled_along_k:
        scales[..., 0, 0] = TINY_SCALE
    values = values * _for_each_element(scales.bfloat16(), format, matrix.rows, k)
    return Known(_quantized(data, scales.to(TORCH_DTYPES[format.scale]), matrix, cut), values)


def exact_product(problem: Problem, a: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    """In fp32, which no sum outgrows. A zero is +0, as the kernels' bias of +0 makes it."""
    a, w = a.float(), w.float()
    cuts = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *group_ends(problem)]))))
    if problem.grouping == "m":
        product = torch.cat([a[cut] @ w[group].T for group, cut in cuts])
    elif problem.grouping == "n":
        product = torch.cat([a[group] @ w[cut].T for group, cut in cuts], 1)
    elif problem.grouping == "k":
        product = torch.stack([a[:, cut] @ w[:, cut].T for _, cut in cuts])
    else:
        product = a @ w.mT
    return product.add_(0.0)


@functools.cache
def _runs(element: Number, place: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The bytes and the values of every run."""
    packed = reference.pack(reference.encode(RUNS, element), element)
    return torch.tensor(packed, device=place), torch.tensor(RUNS, device=place).bfloat16()


def _placed(data: torch.Tensor, offset: int) -> torch.Tensor:
    """A contiguous copy that starts `offset` bytes past an aligned address."""
    return data.new_empty(offset + data.numel())[offset:].view(data.shape).copy_(data)


def _for_each_element(scales: torch.Tensor, format: Format, rows: int, k: int) -> torch.Tensor:
    if format.group_rows > 1:
        scales = scales.repeat_interleave(format.group_rows, -2)[..., :rows, :]
    return scales.repeat_interleave(format.group_k, -1)[..., :k] if format.group_k else scales


def _quantized(
    data: torch.Tensor, scale: torch.Tensor, matrix: Matrix, cut: tuple[int, Sequence[int]] | None
) -> QTensor:
    format = matrix.format
    if not matrix.swizzled:
        column_major = format.scale == FP32 and matrix.scale_strides[2] > 1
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
