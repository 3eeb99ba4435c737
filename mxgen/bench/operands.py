"""Random operands, made on the device, and the few rows of them that the reference looks at."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

import mxgen
from mxgen import reference
from mxgen.bench.timer import Call, copies_needed
from mxgen.formats import ceil_div
from mxgen.ops.qtensor import FORMATS, QTensor, to_numpy, to_reference
from mxgen.ops.storage import scales_to_numpy

Matrix = torch.Tensor | QTensor

WIDE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
FAR_BELOW = 2.0**-24  # further than FP8 reaches, from its largest value to its smallest


@dataclass(frozen=True)
class Entry:
    """A contender at one shape: a call for each set of inputs, and a check that describes a wrong result."""

    calls: Sequence[Call]
    check: Callable[[], str | None] | None = None
    first_rows: Callable[[int], Call] | None = None  # the call on only so many rows of its input
    own_clock: Callable[[], float] | None = None  # gives microseconds, for what cannot be repeated


def normal(sizes: Sequence[int], place: torch.device, seed: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(tuple(sizes), generator=torch.Generator(place).manual_seed(seed), device=place, dtype=dtype)


def operand(
    format: str,
    sizes: Sequence[int],
    place: torch.device,
    seed: int,
    swizzled: bool = False,
    wide_rows: int = 0,
    **options: Any,
) -> Matrix:
    """Normal values in `format`. One seed gives every contender the same values. `options` go to the cast.

    In `wide_rows` rows, evenly spaced, the first 32 values are far smaller than the rest.
    """
    x = normal(sizes, place, seed, WIDE_DTYPES.get(format, torch.bfloat16))
    if wide_rows:
        x[:: len(x) // wide_rows][:wide_rows, :32] *= FAR_BELOW
    if format in WIDE_DTYPES:
        return x
    return mxgen.quantize(x, format, scale_layout="swizzled" if swizzled else "plain", **options)


def layer_weight(format: str, sizes: Sequence[int], place: torch.device, seed: int) -> QTensor:
    """Scaled as a model's are, so that gates lie where the activation bends, and a bias or a residual counts."""
    return mxgen.quantize(normal(sizes, place, seed).mul_(sizes[-1] ** -0.5), format)


def rotation(*operands: Matrix) -> list[tuple[Matrix, ...]]:
    """The operands, then enough copies of them to outgrow L2."""
    nbytes = sum(x.data.nbytes + x.scale.nbytes if isinstance(x, QTensor) else x.nbytes for x in operands)
    return [operands, *(tuple(map(_clone, operands)) for _ in range(copies_needed(nbytes, operands[0].device) - 1))]


def spread(size: int, count: int) -> list[int]:
    """Up to `count` indices below `size`: the first, the last, and others that fall anywhere in a tile."""
    drawn = np.random.default_rng(size).permutation(size)[: count - 2]
    return sorted({0, size - 1, *map(int, drawn)})


def sample(x: Matrix, rows: Sequence[int], matrix: int | None = None) -> reference.Quantized:
    """Some rows of `x`, or of one matrix of a stack. Each has its own scales, also where rows share them in `x`."""
    index = torch.tensor(rows, device=x.device)
    if not isinstance(x, QTensor):
        return to_reference((x if matrix is None else x[matrix])[index])
    format = FORMATS[x.format]
    data, scale = x.data.view(torch.uint8), x.scale.view(torch.uint8) if x.scale.element_size() == 1 else x.scale
    if matrix is not None:
        data, scale = data[matrix], scale[matrix]
    if x.scale_layout == "swizzled":
        columns = ceil_div(x.k, format.group_k)
        tiles = scale.view(-1, ceil_div(columns, 4), 32, 4, 4)
        scale = tiles[index // 128, :, index % 32, index % 128 // 32].flatten(1)[:, :columns]
    else:
        scale = scale[index // (format.group_rows or data.shape[0])]
    global_scale = None if x.global_scale is None else to_numpy(x.global_scale)
    zeros = (
        None if x.zero_point is None else to_numpy((x.zero_point if matrix is None else x.zero_point[matrix])[index])
    )
    per_row = replace(format, group_rows=1)
    return reference.Quantized(to_numpy(data[index]), scales_to_numpy(scale), per_row, x.k, global_scale, zeros)


def _clone(x: Matrix) -> Matrix:
    if not isinstance(x, QTensor):
        return x.clone()
    return copy.deepcopy(x)
