"""Hopper's families for FP4 weights as stored by activations in another order of K, and tiles that fit their groups."""

from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.k_order import BY_BLOCKS, BY_WORDS
from mxgen.targets import TARGETS, Machine
from tests.kernels.test_matmul_grouped import expected
from tests.support.multiplying import (
    POISON,
    Guarded,
    assert_exact,
    assert_within_bound,
    gaussian,
    integer_bias,
    integers,
    offsets,
    placed,
    stored,
)
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])
NARROW = WgmmaConfig("wgmma_lookup", 16, 64, 512, k_slices=4)
WIDE = WgmmaConfig("wgmma_lookup", 32, 256, 128)


def lookup(*tile, **options):
    return WgmmaConfig("wgmma_lookup", *tile, **options)


def reordered(*tile, **options):
    return WgmmaConfig("wgmma_reordered", *tile, **options)


def weights(w, device, layout):
    return placed(w, device).repack() if layout == "repacked" else placed(w, device, layout)


def product(device, config, a, w, layout="plain", **options):
    guarded = Guarded((a.shape[0], w.shape[0] // (2 if "epilogue" in options else 1)), torch.float32, device)
    operands = placed(a, device), weights(w, device, layout)
    with running(config):
        mxgen.gemm(*operands, out=guarded.out, **options)
    return guarded.values()


@pytest.mark.parametrize("order", [BY_WORDS, BY_BLOCKS])
def test_an_order_only_moves_elements_within_a_span(order):
    assert sorted(order.place_of(k) for k in range(order.span, 2 * order.span)) == [*range(order.span, 2 * order.span)]


@pytest.mark.parametrize(
    ("a", "w", "layout", "precision", "config"),
    [
        ("fp8_row", "mxfp4", "plain", "exact", NARROW),
        ("fp8_row", "mxfp4", "repacked", "fast", NARROW),
        ("fp8_1x128", "mxfp4", "swizzled", "exact", lookup(32, 128, 256, k_slices=2, stream_k=True)),
        ("mxfp8", "mxfp4", "plain", "fast", lookup(256, 128, 128, cluster_n=2)),
        ("nvfp4", "nvfp4", "repacked", "fp8", lookup(64, 64, 256, k_slices=2, split_k=2)),
        ("fp8_tensor", "nvfp4", "plain", "fp8", WIDE),
        ("bf16", "mxfp4", "plain", "exact", reordered(128, 128, 128, stream_k=True)),
        ("fp8_row", "nvfp4", "swizzled", "exact", reordered(64, 64, 256, k_slices=2)),
    ],
    ids=str,
)
def test_exact_on_integers(hopper, a, w, layout, precision, config):
    for m, n, k in ((37, 328, 1216), (3, 72, 34)):
        left, right = integers(a, m, k), integers(w, n, k, seed=1)
        got = product(hopper, config, left, right, layout, precision=precision)
        assert_exact(got, reference.matmul(left, right))


@pytest.mark.parametrize(("layout", "precision"), [("plain", "exact"), ("repacked", "fast")])
def test_mxfp4_loses_nothing_under_any_scale_code(hopper, layout, precision):
    """Each row of A picks out one block, so each output is one weight. Rows of W have any scales in any order."""
    random, k = np.random.default_rng(0), 32 * 20
    codes = np.concatenate([np.arange(255), np.arange(255), random.integers(110, 140, 20 * 64 - 510)])
    codes = np.concatenate([codes.reshape(64, 20), random.permutation(codes).reshape(64, 20)])
    magnitudes = np.where(codes.repeat(32, 1) < 253, random.choice([0.5, 1, 1.5, 2, 3, 4, 6], (128, k)), 1.5)
    w = stored("mxfp4", magnitudes * random.choice([-1, 1], (128, k)), 2.0 ** (codes - 127))
    a = stored("fp8_row", np.eye(k)[np.arange(20) * 33 % k])
    assert_exact(product(hopper, NARROW, a, w, layout, precision=precision), reference.matmul(a, w))


@pytest.mark.parametrize("layout", ["plain", "swizzled"])
def test_blocks_of_zeros_count_only_under_nan(hopper, layout):
    a, w = integers("fp8_1x128", 5, 256), integers("mxfp4", 128, 256, seed=1)
    w.data[:, 16:32], w.scale[:, 1] = 0, np.arange(128) * 2 + 1
    w.scale[7, 5] += 9
    config = lookup(32, 128, 256, k_slices=2, stream_k=True)
    exact = reference.matmul(a, w)
    assert np.isnan(exact[:, 127]).all() and np.isfinite(exact[:, :127]).all()
    assert_exact(product(hopper, config, a, w, layout), exact)


@pytest.mark.parametrize("config", [reordered(32, 256, 256), NARROW], ids=str)
@pytest.mark.parametrize("k", [34, 128, 130, 250, 256 * 13 + 64])
def test_no_scale_past_the_end_of_k_counts(hopper, config, k):
    """Neither the padding of swizzled scales, nor what a stage held before."""
    a, w = integers("fp8_row" if config == NARROW else "bf16", 3, k), integers("mxfp4", 136, k, seed=1)
    w.scale[5] = POISON
    weight = placed(w, hopper, "swizzled")
    padding = torch.from_numpy(reference.swizzle_scales(np.ones_like(w.scale)).ravel() == 0)
    weight.scale.view(torch.uint8).view(-1)[padding.to(hopper)] = POISON
    with running(config):
        got = mxgen.gemm(placed(a, hopper), weight, out_dtype=torch.float32, precision="fast")
    assert_exact(got, reference.matmul(a, w))


def test_wrong_tops_change_only_the_speed(hopper):
    a, w = integers("fp8_row", 9, 640), integers("mxfp4", 128, 640, seed=1)
    repacked = weights(w, hopper, "repacked")
    repacked.scale.view(torch.uint8)[-128:] = torch.arange(128, dtype=torch.uint8) * 2 + 1
    with running(NARROW):
        got = mxgen.gemm(placed(a, hopper), repacked, out_dtype=torch.float32, precision="fast")
    assert_exact(got, reference.matmul(a, w))


def test_nvfp4_is_within_its_bound_under_any_scale_code(hopper):
    a, w = gaussian("fp8_tensor", 9, 512), gaussian("nvfp4", 256, 512, seed=1)
    w.scale[np.arange(256), np.arange(256) % 32] = np.arange(256)
    assert_within_bound(product(hopper, WIDE, a, w, precision="fp8"), a, w, precision="fp8")


@pytest.mark.parametrize(
    ("config", "n", "interleaved"), [(WIDE, 512, False), (WIDE, 336, True), (WIDE, 336, False), (NARROW, 512, False)]
)
def test_gate_and_up_get_their_own_scales(hopper, config, n, interleaved):
    a, w = integers("fp8_row", 20, 384), integers("mxfp4", n, 384, seed=1)
    w.scale[::5, 3] += 7  # outliers
    gating = {"epilogue": "gate - 2 * up", "interleaved": interleaved}
    y = reference.matmul(a, w)
    gate, up = (y[:, ::2], y[:, 1::2]) if interleaved else np.split(y, 2, 1)
    assert_exact(product(hopper, config, a, w, "swizzled", **gating), gate - 2 * up)


@pytest.mark.parametrize(
    ("a", "w", "precision", "config"),
    [
        ("fp8_row", "mxfp4", "fast", lookup(144, 256, 128)),
        ("fp8_1x128", "mxfp4", "exact", lookup(48, 256, 128)),
        ("bf16", "mxfp4", "exact", reordered(56, 256, 256)),
        ("fp8_row", "mxfp4", "fast", lookup(24, 128, 256)),
        ("fp8_row", "mxfp4", "fast", lookup(16, 128, 512, k_slices=2)),
        ("bf16", "mxfp8", "exact", WgmmaConfig("wgmma_packed", 32, 64, 256, k_slices=4)),
    ],
    ids=str,
)
def test_tiles_fit_groups_of_every_size(hopper, a, w, precision, config):
    ends = list(accumulate([0, 1, *range(17, config.m + 16, 16), 0, 2 * config.m, 2 * config.m + 1, 16]))
    left, right, bias = integers(a, ends[-1] + 3, 352), integers(w, len(ends), 72, 352), integer_bias(len(ends), 72)
    guarded = Guarded((ends[-1] + 3, 72), torch.bfloat16, hopper)
    operands = placed(left, hopper), weights(right, hopper, "repacked"), offsets(ends, hopper)
    with running(config):
        mxgen.grouped_gemm(*operands, bias=bias.to(hopper), out=guarded.out, precision=precision)
    assert_exact(guarded.values(), expected(left, right, "m", ends, bias), torch.bfloat16)


@pytest.mark.parametrize(("a", "precision"), [("fp8_row", "exact"), ("fp8_1x128", "exact"), ("mxfp8", "fast")])
@pytest.mark.parametrize("m", [16, 300, 1024])
def test_no_copy_of_the_weights_up_to_1024_rows(a, precision, m):
    problem = example_problem(get_format(a), get_format("mxfp4"), m, 8192, 8192, precision=precision)
    assert plan_gemm(problem, HOPPER).workspace_bytes < 8192 * 8192
    grouped = example_problem(problem.a.format, problem.w.format, 8 * m, 8192, 8192, grouping="m", groups=8)
    assert plan_gemm(replace(grouped, precision=precision), HOPPER).workspace_bytes < 8 * 8192 * 8192
