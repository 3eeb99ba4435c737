"""The scale layout of a grouped matmul: each group of rows or columns swizzled alone, and laid end to end."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from mxgen.formats import ceil_div, swizzled_size
from mxgen.reference.swizzle import swizzle_scales, unswizzle_scales


def swizzle_groups(plain: np.ndarray, offs: ArrayLike, axis: int, group_k: int, size: int) -> np.ndarray:
    """`size` bytes: the groups that `offs` cuts along `axis`, what follows the last as one more group, then zeros."""
    flat = np.concatenate([swizzle_scales(part) for part in _groups(plain, offs, axis, group_k)])
    return np.pad(flat, (0, size - flat.size))


def unswizzle_groups(flat: np.ndarray, offs: ArrayLike, axis: int, group_k: int, shape: tuple[int, ...]) -> np.ndarray:
    plain, start = np.empty(shape, flat.dtype), 0
    for part in _groups(plain, offs, axis, group_k):
        end = start + swizzled_size(*part.shape)
        part[...] = unswizzle_scales(flat[start:end], *part.shape)
        start = end
    return plain


def _groups(plain: np.ndarray, offs: ArrayLike, axis: int, group_k: int) -> Iterator[np.ndarray]:
    """Views of `plain`. An offset that falls back, or lies outside, is moved to the nearest that does not."""
    start, extent = 0, plain.shape[axis]
    for end in (*(ceil_div(int(offset), group_k if axis else 1) for offset in np.asarray(offs)), extent):
        end = min(max(end, start), extent)
        yield plain[:, start:end] if axis else plain[start:end]
        start = end
