"""Hopper's kernel where offsets cut K: a stage may hold parts of several groups."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import SPARE_BYTES, choose, plan_gemm
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import POISON, Guarded, assert_exact, integers, offsets, placed_in_groups
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])


@pytest.mark.parametrize(
    ("format", "precision", "family"),
    [
        ("fp8_row", "exact", "wgmma"),
        ("fp8_1x128", "exact", "wgmma"),
        ("bf16", "exact", "wgmma_decoded"),
        ("mxfp8", "exact", "wgmma_decoded"),
        ("nvfp4", "exact", "wgmma_decoded"),
        ("mxfp8", "fast", "wgmma_shifted"),
        ("nvfp4", "fp8", "wgmma_shifted"),
        ("mxfp4", "exact", "wgmma_shifted"),
    ],
)
@pytest.mark.parametrize(("m", "groups"), [(2048, 8), (192, 128)])
def test_weight_gradients_take_hoppers_kernel(format, precision, family, m, groups):
    both, n, k = [get_format(format)] * 2, 4096, 2048 * groups
    problem = example_problem(*both, m, n, k, grouping="k", groups=groups, precision=precision)
    assert choose(problem, HOPPER).family == family
    assert plan_gemm(problem, HOPPER).workspace_bytes <= 2 * (m + n) * k + SPARE_BYTES


def test_a_tile_that_only_the_portable_kernel_has_is_obeyed():
    problem = example_problem(*[get_format("fp8_row")] * 2, 512, 512, 4096, grouping="k", groups=4, tile=(32, 32, 64))
    assert (choose(problem, HOPPER).family, choose(problem, HOPPER).tile) == ("mma", (32, 32, 64))


def with_nan(q, begin, end):
    """In the codes, and in any scales of blocks."""
    data, scale, format = q.data.copy(), q.scale, q.format
    data.view(np.uint8)[:, format.element.bytes_for(begin) : format.element.bytes_for(end)] = POISON
    if format.scaled_along_k:
        scale = scale.copy()
        scale[:, begin // format.group_k : -(-end // format.group_k)].view(np.uint8)[...] = POISON
    return replace(q, data=data, scale=scale)


def check_between_nans(place, format, config, ends, k, layout="plain", m=130, n=72, **options):
    """Every other group has only NaN, and so has what follows the last."""
    a, w = integers(format, m, k), integers(format, n, k, seed=1)
    left, right, cuts = reference.dequantize(a), reference.dequantize(w), list(pairwise([0, *ends]))
    exact = np.stack([left[:, begin:end] @ right[:, begin:end].T for begin, end in cuts[1::2]])
    for begin, end in [*cuts[::2], (ends[-1], k)]:
        a, w = (with_nan(q, begin, end) if begin < end else q for q in (a, w))
    guarded = Guarded((len(ends), m, n), torch.float32, place)
    with running(config):
        operands = (placed_in_groups(q, place, layout, ends, 1) for q in (a, w))
        mxgen.grouped_gemm(*operands, offsets(ends, place), out=guarded.out, **options)
    assert_exact(guarded.values()[1::2], exact)


PING_PONG = {"cluster_m": 2, "ping_pong": True}
ANYWHERE = [16, 48, 67, 67, 83, 371, 384, 640, 641, 646, 650, 1500]
BY_BLOCKS = [32, 64, 96, 96, 128, 2336, 2368, 2496, 2528, 2600]
CASES = {
    "fp8": ("fp8_row", WgmmaConfig("wgmma", 128, 256, 128, cluster_m=2), ANYWHERE, 1504, "plain"),
    "blocks": ("fp8_1x128", WgmmaConfig("wgmma", 128, 128, 128), [128, 640, 768, 768, 896, 1000], 1000, "plain"),
    "decoded": ("mxfp8", WgmmaConfig("wgmma_decoded", 128, 128, 64, **PING_PONG), BY_BLOCKS, 2600, "swizzled"),
    "shifted": ("mxfp4", WgmmaConfig("wgmma_shifted", 128, 256, 128, cluster_m=2), BY_BLOCKS, 2600, "plain"),
}


@pytest.mark.parametrize("case", CASES)
def test_nothing_of_one_group_reaches_another(hopper, case):
    check_between_nans(hopper, *CASES[case])
