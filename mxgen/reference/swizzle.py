"""cuBLASLt's scale layout: tiles of 128 rows by 4 columns, each 512 bytes, padded with zeros."""

from __future__ import annotations

import numpy as np

from mxgen.errors import ArgumentError
from mxgen.formats import ceil_div, swizzled_size


def swizzle_scales(plain: np.ndarray) -> np.ndarray:
    """(..., rows, cols) to (..., swizzled_size(rows, cols)). Each matrix of a stack is swizzled alone."""
    if plain.ndim < 2:
        raise ArgumentError(f"plain: got shape {plain.shape}, expected (..., rows, columns)")
    *leading, rows, cols = plain.shape
    down, across = ceil_div(rows, 128), ceil_div(cols, 4)
    padded = np.zeros((*leading, 128 * down, 4 * across), plain.dtype)
    padded[..., :rows, :cols] = plain
    tiles = padded.reshape(*leading, down, 4, 32, across, 4).swapaxes(-4, -2)
    return tiles.reshape(*leading, swizzled_size(rows, cols))


def unswizzle_scales(flat: np.ndarray, rows: int, cols: int) -> np.ndarray:
    """(..., swizzled_size(rows, cols)) to (..., rows, cols)."""
    if flat.shape[-1:] != (swizzled_size(rows, cols),):
        raise ArgumentError(
            f"flat: got shape {flat.shape}, expected (..., {swizzled_size(rows, cols)}) for {rows} by {cols} scales"
        )
    leading = flat.shape[:-1]
    down, across = ceil_div(rows, 128), ceil_div(cols, 4)
    padded = flat.reshape(*leading, down, across, 32, 4, 4).swapaxes(-4, -2).reshape(*leading, 128 * down, 4 * across)
    return np.ascontiguousarray(padded[..., :rows, :cols])
