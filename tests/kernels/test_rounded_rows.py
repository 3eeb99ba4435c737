"""precision="fp8" on Hopper: a pass rounds each value to e4m3 once, and the FP8 tensor cores multiply."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import get_format
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import candidates, choose, plan_gemm
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import (
    assert_exact,
    assert_within_bound,
    gaussian,
    multiply,
    offsets,
    placed,
    placed_in_groups,
    stored,
    values,
    with_global,
)
from tests.support.shifting import rounded
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])
SHIFTING = WgmmaConfig("wgmma_shifted", 128, 128, 128)


def problem_for(a, w, m=4096, precision="fp8"):
    return example_problem(get_format(a), get_format(w), m, 4096, 4096, precision=precision)


def assert_rounds_once(device, w):
    """Rows of the identity read the rounded values out."""
    picked = np.eye(w.k)
    with running(SHIFTING) as launches:
        got = multiply(device, stored("fp8_row", picked), w, precision="fp8")
    assert not any("marked" in launch.kernel.name for launch in launches)
    assert_exact(got, picked @ rounded(w).T)


def every_code(name, rows, k):
    element = get_format(name).element
    codes = reference.decode(np.arange(2**element.bits, dtype=np.uint8), element)
    return stored(name, np.resize(np.random.default_rng(0).permutation(codes[np.isfinite(codes)]), (rows, k)))


@pytest.mark.parametrize("name", ["nvfp4", "e2m3_e4m3_16", "e4m3_e4m3_16", "e2m1_e8m0_16"])
def test_every_scale_code_beside_others(hopper, name):
    """Negative, subnormal, zero and NaN scales included, as the largest of their row and far below it."""
    codes = np.arange(256, dtype=np.uint8)
    scale = np.concatenate([np.stack([codes, 0 * codes + other, codes ^ 5], 1) for other in (1, 0x38, 0x7E, 0xFD)])
    assert_rounds_once(hopper, replace(every_code(name, len(scale), 48), scale=scale))


@pytest.mark.parametrize("name", ["e2m1_fp32_16", "e4m3_fp32_16"])
def test_products_with_fp32_scales_round_once(hopper, name):
    """These scales put 3 x scale so near a tie of e4m3 that its fp32 product is the tie."""
    ties = (np.arange(17, 32, 2) / 3).astype(np.float32)
    near = np.concatenate([np.nextafter(ties, 0), ties, np.nextafter(ties, 99)])
    scales = np.concatenate([near, -near * 2.0**100, near * 2.0**-110, [0, 2.0**-130, np.nan]])
    w = replace(every_code(name, len(scales), 32), scale=np.float32(scales[:, None] * [1, 2.0**-12]))
    threes = stored(name, np.full((len(scales), 32), 3))
    for each in (w, replace(w, data=threes.data)):
        assert_rounds_once(hopper, each)


def test_the_scale_of_a_zero_block_counts_only_if_it_is_nan(hopper):
    codes = np.tile(np.repeat([0, 1.5, -0.0], 16), (3, 1))
    codes[2] = 0
    assert_rounds_once(hopper, stored("nvfp4", codes, [[448, 2.0**-9, -448], [np.nan, 1, 1], [1, np.nan, 1]]))


@pytest.mark.parametrize("layout", ["plain", "swizzled"])
@pytest.mark.parametrize(("k", "strides"), [(2218, {"pad": 11}), (50, {"offset": 1})], ids=["long", "unaligned"])
def test_ragged_rows(hopper, layout, k, strides):
    w = with_global(gaussian("nvfp4", 133, k), (133, 1))
    picked = np.eye(k)[-1::-19]
    with running(SHIFTING):
        got = multiply(hopper, stored("fp8_row", picked), w, precision="fp8", layout=layout, strides=strides)
    assert_exact(got, picked @ rounded(w).T)


@pytest.mark.parametrize("shape", [(), (2,), (2, 37, 1)], ids=["one", "per matrix", "per row"])
def test_both_operands_under_global_scales(hopper, shape):
    a, w = (with_global(gaussian("nvfp4", 2, 37, 304, seed=seed), shape, seed) for seed in (0, 1))
    with running(SHIFTING):
        got = multiply(hopper, a, w, precision="fp8", layout="swizzled")
    assert_within_bound(got, a, w, precision="fp8")
    expected = rounded(a) @ rounded(w).mT
    assert np.abs(got - expected).mean() < np.abs(reference.matmul(a, w) - expected).mean() / 10


def test_groups_of_rows(hopper):
    ends, a, w = [5, 5, 140], gaussian("nvfp4", 140, 96), with_global(gaussian("nvfp4", 3, 24, 96, seed=1), (3,))
    operands = placed_in_groups(a, hopper, "swizzled", ends, 0), placed(w, hopper, "swizzled")
    with running(SHIFTING):
        got = values(mxgen.grouped_gemm(*operands, offsets(ends, hopper), precision="fp8", out_dtype=torch.float32))
    left, right = rounded(a), rounded(w)
    expected = np.concatenate([left[:5] @ right[0].T, left[5:] @ right[2].T])
    assert np.abs(got - expected).max() < 2.0**-9 * np.abs(expected).max()


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_large_calls_take_one_pass_and_one_matmul(name):
    problem = problem_for(name, name)
    assert choose(problem, HOPPER).family == "wgmma_shifted"
    assert len(plan_gemm(problem, HOPPER).launches) == 2


@pytest.mark.parametrize(("a", "w"), [("bf16", "nvfp4"), ("nvfp4", "fp16"), ("e5m2_e4m3_16", "nvfp4")])
def test_16_bit_operands_and_elements_with_inf_are_never_rounded(a, w):
    assert "wgmma_shifted" not in {config.family for config in candidates(problem_for(a, w), HOPPER)}


def test_choices_for_fast_serve_unless_there_is_a_further_route(monkeypatch):
    fast = {name: problem_for(name, name, precision="fast") for name in ("mxfp8", "nvfp4")}
    monkeypatch.setattr(
        tuned, "choices_for", lambda _: {tuned.key_for(each, HOPPER): SHIFTING for each in fast.values()}
    )
    assert tuned.lookup(problem_for("mxfp8", "mxfp8"), HOPPER) == SHIFTING
    assert tuned.at_any_size(problem_for("mxfp8", "mxfp8", m=1), HOPPER) == [SHIFTING]
    assert tuned.lookup(problem_for("nvfp4", "nvfp4"), HOPPER) is None
