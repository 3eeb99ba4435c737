"""MXFP4 rows whose scales spread too far for FP8: Hopper's 16-bit kernel computes their tiles again."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import mxgen
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import Guarded, offsets, placed, placed_in_groups, stored
from tests.support.posing import posing_as
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])
SHIFTED = WgmmaConfig("wgmma_shifted", 128, 256, 128, cluster_m=2)
TILE = 256  # of a cluster
IN_FP8, IN_16_BITS = 2.0**20, 2.0**20 + 32


def telling(*shape, wide=()):
    """The product of two rows tells which tensor cores made it, since FP8's drop its small terms.

    `wide` counts the rows of the whole stack. Their tiny block meets only zeros and other tiny blocks.
    """
    values, scales = np.zeros((np.prod(shape), 96)), np.tile([2.0**8, 1, 1], (np.prod(shape), 1))
    values[:, 0], values[:, 32:64] = 4, 1
    values[list(wide), 64], scales[list(wide), 2] = 1, 2.0**-30
    return stored("mxfp4", values.reshape(*shape, -1), scales.reshape(*shape, -1))


def in_marked_tiles(m, n, a_rows, w_rows):
    down, across = (
        np.isin(np.arange(size) // TILE, np.array(rows) // TILE) for size, rows in ((m, a_rows), (n, w_rows))
    )
    return np.where(down[:, None] | across, IN_16_BITS, IN_FP8)


def test_the_16_bit_kernel_takes_the_marked_tiles_or_all(hopper):
    """Each call gets the workspace of the one before."""
    m, n = 515, 770
    with posing_as(replace(HOPPER, sms=4), on_gpu=hopper.type == "cuda") as place, running(SHIFTED) as launches:
        for a_rows, w_rows, takes_all in (([400], [], False), ([], [], False), ([], [769], False), ([0], [9], True)):
            a, w = placed(telling(m, wide=a_rows), place), placed(telling(n, wide=w_rows), place)
            got = mxgen.gemm(a, w, out_dtype=torch.float32).cpu().numpy()
            np.testing.assert_array_equal(got, IN_16_BITS if takes_all else in_marked_tiles(m, n, a_rows, w_rows))
    assert [launch.kernel.template.split("/")[1] for launch in launches] == ["passes", "wgmma", "wgmma"] * 4


def test_marked_tiles_are_found_among_groups(hopper):
    """They lie past the first 32 tiles. One group is empty, and the last rows belong to none."""
    ends, n = [1, 1, *range(2, 36), 1100], 64
    a, w = telling(1103, wide=[1099, 1102]), telling(len(ends), n, wide=[1 * n, 34 * n + 7])
    expected = np.full((1103, n), np.nan)
    for group, (begin, end) in enumerate(pairwise([0, *ends])):
        expected[begin:end] = IN_16_BITS if group == 34 else IN_FP8
    expected[35 + 4 * TILE : 1100] = IN_16_BITS
    with posing_as(replace(HOPPER, sms=4), on_gpu=hopper.type == "cuda") as place, running(SHIFTED):
        guarded = Guarded(expected.shape, torch.float32, place)
        operands = (placed_in_groups(q, place, "swizzled", ends, 0) for q in (a, w))
        mxgen.grouped_gemm(*operands, offsets(ends, place), out=guarded.out)
    np.testing.assert_array_equal(guarded.values(), expected)


@pytest.mark.parametrize(("a_rows", "w_rows"), [([3], []), ([0, 299], [9, 261])])
def test_with_batch_invariant_only_marked_rows_change(hopper, a_rows, w_rows):
    a, w = placed(telling(300, wide=a_rows), hopper), placed(telling(264, wide=w_rows), hopper)
    got = mxgen.gemm(a, w, out_dtype=torch.float32, batch_invariant=True, tile=(256, 128, 256))
    marked = np.isin(np.arange(300), a_rows)[:, None] | np.isin(np.arange(264), w_rows)
    np.testing.assert_array_equal(got.cpu().numpy(), np.where(marked, IN_16_BITS, IN_FP8))
