"""An integer as a function of M, from its value at every M at which it is used. Each form gives them all exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The rows that a block or a tile of scales may take, the usual numbers first.
_PERIODS = tuple(dict.fromkeys([*(2**n for n in range(9, 0, -1)), *range(8, 1025, 8)]))


@dataclass(frozen=True)
class Formula:
    """slope * m + rise * ((m + lead) // period) + constant."""

    constant: int
    slope: int = 0
    rise: int = 0
    lead: int = 0
    period: int = 1


class Piece(NamedTuple):
    """From `first_m` until the next piece, value + slope * (m - first_m)."""

    first_m: int
    value: int
    slope: int


Pieces = tuple[Piece, ...]


def fit(rows: Sequence[int], values: Sequence[int]) -> Formula | Pieces:
    """`rows` are the values of M, in rising order. What it gives at any other M means nothing."""
    if min(values) == max(values):
        return Formula(values[0])
    ms, ys = np.array(rows, np.int64), np.array(values, np.int64)
    stairs = ((period - 1 if up else 0, period) for up in (True, False) for period in _PERIODS)
    formulas = (_formula(ms, ys, lead, period) for lead, period in ((0, 1), *stairs))
    return next(filter(None, formulas), None) or pieces(rows, values)


def _formula(ms: np.ndarray, ys: np.ndarray, lead: int, period: int) -> Formula | None:
    """Two differences between neighbours decide it, and all the values then test it."""
    stairs = (ms + lead) // period
    dm, ds, dy = np.diff(ms), np.diff(stairs), np.diff(ys)
    determinants = dm[0] * ds - dm * ds[0]
    other = np.argmax(determinants != 0)
    if determinant := determinants[other]:
        slope = (dy[0] * ds[other] - dy[other] * ds[0]) // determinant
        rise = (dm[0] * dy[other] - dm[other] * dy[0]) // determinant
    else:  # the stairs rise evenly with M, or not at all
        slope, rise = (dy[0] // dm[0], 0) if period == 1 else (0, dy[0] // max(ds[0], 1))
    rest = ys - slope * ms - rise * stairs
    return Formula(int(rest[0]), int(slope), int(rise), lead, period) if (rest == rest[0]).all() else None


def pieces(rows: Sequence[int], values: Sequence[int]) -> Pieces:
    """A piece slopes only if three values in a row lie on it."""
    found: list[Piece] = []
    for index, (m, value) in enumerate(zip(rows, values, strict=True)):
        if found and found[-1].value + found[-1].slope * (m - found[-1].first_m) == value:
            continue
        ahead = [(rows[i] - m, values[i] - value) for i in range(index + 1, min(index + 3, len(rows)))]
        slope = ahead[0][1] // ahead[0][0] if len(ahead) == 2 else 0
        found.append(Piece(m, value, slope if all(slope * dm == dy for dm, dy in ahead) else 0))
    return tuple(found)
