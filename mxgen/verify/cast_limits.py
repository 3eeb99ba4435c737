"""Judges a quantised result whose fp32 values are known only within limits."""

from __future__ import annotations

import numpy as np

from mxgen import reference
from mxgen.formats import FP32, WHOLE
from mxgen.reference import Quantized
from mxgen.reference.intervals import Interval
from mxgen.reference.quantized import element_values, scale_values

_MULTIPLIER_ERROR = 2.0**-22  # a cast rounds two reciprocals and a product


def check_cast(got: Quantized, values: Interval, *, derived: bool) -> str | None:
    """Describes the first scale or code that the cast of no such values has. `derived` is for the global scale."""
    with np.errstate(all="ignore"):
        least = np.maximum(np.maximum(values.low, -values.high), 0)
        most = np.where(values.nan, np.nan, np.maximum(-values.low, values.high))
        finite = np.where(np.isfinite(least), np.fmin(most, FP32.max), least)
        if derived:
            certain = np.where(np.isfinite(most), least, 0)
            casts = got, *(reference.quantize(x.astype(np.float32), got.format) for x in (certain, finite))
            found, low, high = (np.asarray(each.global_scale).ravel() for each in casts)
            if wrong := _outside("global scale", found, _between(low, high)):
                return wrong

        # Scales grow with the magnitudes, and a group that holds NaN or Inf has the NaN scale.
        lowest, highest, unless_nan = (
            scale_values(reference.quantize(x.astype(np.float32), got.format, global_scale=got.global_scale))
            for x in (least, finite, most)
        )
        scales = scale_values(got)
        if wrong := _outside("scale", scales, Interval(lowest, highest, np.isnan(unless_nan))):
            return wrong

        group = got.format.group_k
        steps = scales if group == WHOLE else scales.repeat(group, -1)[..., : got.k]
        steps = steps * (1 if got.global_scale is None else got.global_scale)
        first, last = (
            np.where(np.isnan(steps), 0, end / steps * (1 + side * np.sign(end) * _MULTIPLIER_ERROR))
            for end, side in ((values.low, -1), (values.high, 1))
        )
        return _outside("code", element_values(got), _between(first, last).rounded(got.format.element))


def _between(low: np.ndarray, high: np.ndarray) -> Interval:
    return Interval(low, high, np.asarray(False))


def _outside(name: str, got: np.ndarray, limits: Interval) -> str | None:
    wrong = np.argwhere(~limits.holds(got))
    if not len(wrong):
        return None
    at = tuple(wrong[0].tolist())
    return f"{name}{list(at)}: got {got[at]:.9g}, expected from {limits.low[at]:.9g} to {limits.high[at]:.9g}"
