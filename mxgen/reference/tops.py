"""What a repacked weight records of each row."""

from __future__ import annotations

import numpy as np

from mxgen.reference.quantized import Quantized, element_values, group_maxima


def row_tops(q: Quantized) -> np.ndarray:
    """(..., rows): the largest one-byte scale code, without its sign, among a row's blocks that are not all zeros.

    NaN scales do not count, and a row with no such block gets 0.
    """
    assert q.scale is not None and q.format.scale is not None
    magnitudes = q.scale & q.format.scale.magnitude_mask
    counts = group_maxima(element_values(q) != 0, q.format) & (magnitudes <= q.format.scale.max_code)
    return magnitudes.max(-1, where=counts, initial=0)
