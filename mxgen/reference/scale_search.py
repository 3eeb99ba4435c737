"""The search for each group's scale. Every step is one fp32 operation, so a kernel can match each choice."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mxgen.errors import ArgumentError, checked_flag
from mxgen.formats import FP32, Element, Format
from mxgen.reference.codes import decode, encode


def check_search(format: Format, scale_search: bool, importance: object, **excluded: object) -> None:
    """`excluded` holds the options that a search does not combine with, each None or False unless it was given."""
    if not checked_flag("scale_search", scale_search):
        if importance is not None:
            raise ArgumentError("importance: got a value, expected None without scale_search=True")
        return
    if not format.search_factors:
        reason = "has zero points" if format.zero_point else "does not have groups of 16 to 256 along a row"
        raise ArgumentError(f"scale_search: got True, expected False: {format.name} {reason}")
    for name, value in excluded.items():
        if value is not None and value is not False:
            raise ArgumentError(f"{name}: got a value, expected none with scale_search=True")


def check_importance_shape(shape: tuple[int, ...], of_x: tuple[int, ...]) -> None:
    shared, per_matrix = of_x[-1:], (*of_x[:-2], of_x[-1])
    if shape != (per_matrix if len(shape) > 1 else shared):
        stack = f", or {per_matrix} for one row per matrix" if len(of_x) > 2 else ""
        raise ArgumentError(f"importance: got shape {shape}, expected {shared}{stack}")


def importance_values(importance: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """The importance for a tensor of `shape`, as float32 that broadcasts against (..., rows, K)."""
    values = np.asarray(importance, np.float32)
    check_importance_shape(values.shape, shape)
    for index in np.argwhere(~(np.isfinite(values) & (values >= 0)))[:1].tolist():
        raise ArgumentError(f"importance: got {values[*index]} at {index}, expected finite values of at least 0")
    return values[..., None, :]


def searched_amax(
    values: np.ndarray,
    importance: np.ndarray | None,
    amax: np.ndarray,
    format: Format,
    multiplier_for: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """For each group, the multiple of `amax` from which the scale rule, `multiplier_for`, gives the least error.

    Of equal errors, the first in `format.search_factors` wins.
    """
    weights = np.ones(values.shape[-1], np.float32) if importance is None else importance
    values, weights = (_by_place(np.array(each, ndmin=values.ndim), format.group_k) for each in (values, weights))
    usual, best, least = multiplier_for(amax), amax, np.full_like(amax, np.inf)
    for factor in format.search_factors:
        candidate = np.minimum(amax * np.float32(factor), np.float32(FP32.max))
        multiplier = multiplier_for(candidate)
        step = usual / multiplier  # brings all errors to one unit
        error = _squared_error(values * multiplier, weights, format.element) * step * step
        better = error < least
        best, least = np.where(better, candidate, best), np.where(better, error, least)
    return best


def _by_place(array: np.ndarray, group: int) -> np.ndarray:
    """(..., K) as (place in the group, ..., groups), padded with zeros."""
    array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % group)])
    return np.ascontiguousarray(np.moveaxis(array.reshape(*array.shape[:-1], array.shape[-1] // group, group), -1, 0))


def _squared_error(scaled: np.ndarray, weights: np.ndarray, element: Element) -> np.ndarray:
    """Neighbours are added in pairs, then those sums in pairs, and so on."""
    terms = decode(np.arange(1 << element.bits), element).astype(np.float32).take(encode(scaled, element))
    terms -= scaled
    terms *= terms
    terms *= weights
    while len(terms) > 1:
        terms = terms[0::2] + terms[1::2]
    return terms[0]
