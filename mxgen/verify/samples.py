"""Inputs for calls with known answers, and the comparison of results that must be exact."""

from __future__ import annotations

import numpy as np

BLOCK = 16  # the smallest group of any format


def varied_values(rng: np.random.Generator, shape: tuple[int, ...], largest_size: float = 1.0) -> np.ndarray:
    """Normal values whose size varies 16-fold from block to block, so that a scale in the wrong place shows."""
    *leading, k = shape
    sizes = largest_size * np.exp2(rng.uniform(-4, 0, (*leading, k // BLOCK + 1))).repeat(BLOCK, -1)[..., :k]
    return rng.standard_normal(shape) * sizes


def first_difference(name: str, got: np.ndarray, expected: np.ndarray) -> str | None:
    if got.shape != expected.shape:
        return f"{name}: got shape {got.shape}, expected {expected.shape}"
    wrong = np.argwhere(got != expected)
    if not len(wrong):
        return None
    index = wrong[0].tolist()
    return f"{name}{index}: got {got[tuple(index)]}, expected {expected[tuple(index)]}"
