"""The ranges of M that share a choice of kernel. Each lies within one of the buckets of `gemm.tuned`."""

from __future__ import annotations

from collections.abc import Iterator

from mxgen.formats import round_up

FEW = 8  # up to here each M is its own range
MANY = 16384  # from here on there are two ranges to an octave, and before it eight


def _step(m: int) -> int:
    below = 1 << (m - 1).bit_length() >> 1  # the power of two
    if m > MANY:
        return below // 2
    return max(below // 8, 64) if m > 128 else FEW if m > FEW else 1


def range_end(m: int) -> int:
    """The most rows in the range of `m`. Choices are made for that many."""
    return round_up(m, _step(m))


def range_of(m: int) -> range:
    end = range_end(m)
    return range(end - _step(m) + 1, end + 1)


def ranges_up_to(m: int) -> Iterator[range]:
    first = 1
    while first <= m:
        yield (rows := range_of(first))
        first = rows.stop
