"""Every recipe, shape and config of gemm, on generated kernels."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from tests.gpu import sanitizer_cases
from tests.support.multiplying import (
    HAS_GPU,
    RECIPES,
    UNUSUAL_RECIPES,
    assert_exact,
    check_gaussian,
    check_integers,
    configs,
    gaussian,
    integer_bias,
    integers,
    multiply,
    one_config_per_family,
    placed,
    same_bits,
    values,
    with_global,
)
from tests.support.watching import expecting_tile, running

MAIN = [("fp8_row", "fp8_row"), ("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("bf16", "nvfp4")]
main_recipes = pytest.mark.parametrize(("a", "w"), MAIN)


@pytest.mark.parametrize(("a", "w"), RECIPES + UNUSUAL_RECIPES)
def test_each_family_of_each_recipe(device, a, w):
    for config in one_config_per_family(device, a, w):
        with running(config):
            check_integers(device, a, w, 19, 139, 416)
            check_gaussian(device, a, w, 131, 45, 160)


@pytest.mark.parametrize(("a", "w"), [*MAIN, ("nvfp4", "nvfp4"), ("mxfp6_e2m3", "mxfp4"), ("fp16", "mxfp4")])
def test_each_target(every_device, a, w):
    check_integers(every_device, a, w, 35, 139, 416, layout="swizzled")
    check_gaussian(every_device, a, w, 35, 139, 128, layout="swizzled")


@pytest.mark.parametrize(("a", "w"), [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("bf16", "mxfp4")])
def test_swizzled_scales_in_each_family(device, a, w):
    for config in one_config_per_family(device, a, w, layout="swizzled"):
        with running(config):
            check_integers(device, a, w, 130, 161, 176, layout="swizzled")


@pytest.mark.parametrize(
    ("a", "w", "precision"),
    [
        ("fp8_tensor", "fp8_tensor", "fast_accum"),
        ("fp8_row", "fp8_row", "fast_accum"),
        ("fp8_1x128", "fp8_128x128", "fast_accum"),
        ("mxfp4", "mxfp4", "fast_accum"),
        ("mxfp8", "mxfp8", "fast"),
        ("mxfp6_e3m2", "mxfp6_e2m3", "fast"),
    ],
)
def test_faster_precisions(device, a, w, precision):
    for config in one_config_per_family(device, a, w, precision=precision):
        with running(config):
            check_integers(device, a, w, 70, 139, 672, precision=precision)
            check_gaussian(device, a, w, 70, 45, 256, precision=precision)


IN_EVERY_CONFIG = [*RECIPES[1:4], RECIPES[8], *RECIPES[11:14], ("fp8_row", "mxfp4")] if HAS_GPU else MAIN[1::3]


@pytest.mark.parametrize("part", range(3))
@pytest.mark.parametrize(("a", "w"), IN_EVERY_CONFIG)
def test_every_candidate_config(device, a, w, part):
    """On a GPU there are more tiles than SMs, so that every block takes several."""
    m, n, k = (2100, 2200, 1056) if HAS_GPU else (270, 300, 544)
    offered = {}
    for size in ((16, 4096, 8192), (512, 512, 8192), (4096, 4096, 4096)):
        for config in configs(device, a, w, *size, dtype=torch.bfloat16):
            offered[replace(config, split_k=min(config.split_k, 2))] = None
    qa, qw, bias = integers(a, m, k), integers(w, n, k, seed=1), integer_bias(n)
    operands = placed(qa, device), placed(qw, device)
    expected = torch.from_numpy(reference.matmul(qa, qw, values(bias))).to(device, torch.bfloat16)
    for config in sorted(offered, key=repr)[part :: 3 if HAS_GPU else 6]:
        out = torch.full_like(expected, torch.nan)
        with running(config):
            mxgen.gemm(*operands, bias=bias.to(device), out=out)
        wrong = (out != expected).nonzero()
        assert not len(wrong), f"{config}: {len(wrong)} wrong, the first at {wrong[0].tolist()}"


@pytest.mark.parametrize(("a", "w"), [*MAIN, ("mxfp6_e2m3", "mxfp6_e3m2")])
def test_ragged_shapes(device, a, w):
    shapes = [(1, 1, 4), (3, 200, 192), (129, 7, 36), (1, 130, 1100), (257, 131, 100), (5, 9, 33)]
    for m, n, k in shapes + [(129, 576, 2048), (1000, 1001, 1004), (513, 264, 2880)] * HAS_GPU:
        check_integers(device, a, w, m, n, k)


@pytest.mark.parametrize(("a", "w", "k"), [("bf16", "mxfp4", 33), ("mxfp4", "mxfp6_e3m2", 34), ("mxfp8", "nvfp4", 63)])
def test_spare_bits_in_the_last_byte_do_not_count(device, a, w, k):
    qa, qw = integers(a, 5, k), integers(w, 9, k)
    exact = reference.matmul(qa, qw)
    qw.data[:, -1] |= 0xF0
    assert_exact(multiply(device, qa, qw), exact)


@main_recipes
def test_no_elements_along_k_gives_the_bias(every_device, a, w):
    for config in one_config_per_family(every_device, a, w):
        with running(config):
            check_integers(every_device, a, w, 5, 40, 0)


@main_recipes
@pytest.mark.parametrize(
    "strides", [{"pad": 16}, {"pad": 3}, {"offset": 1}, {"transposed": True}], ids=lambda strides: str(*strides.items())
)
def test_strides_and_alignment(device, a, w, strides):
    for config in one_config_per_family(device, a, w):
        with running(config):
            check_integers(device, a, w, 21, 72, 160, strides=strides)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(("a", "w"), [("fp8_row", "fp8_row"), ("bf16", "nvfp4")])
def test_outputs_are_rounded_once(device, a, w, dtype):
    for m, n, k in ((140, 144, 64), (3, 37, 2048)):
        check_integers(device, a, w, m, n, k, dtype=dtype)


@pytest.mark.parametrize("k", [128, 2048])
def test_bias_comes_before_the_output_scale(device, k):
    a, w, bias = integers("fp8_row", 5, k), integers("fp8_row", 40, k, seed=1), integer_bias(40)
    dtype, scale = torch.float8_e4m3fn, torch.tensor(16.0, device=device)
    got = multiply(device, a, w, dtype=dtype, bias=bias, out_scale=scale)
    assert_exact(got, reference.matmul(a, w, values(bias)) / 16, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_bias_keeps_its_own_precision(device, dtype):
    a, w = integers("fp8_row", 5, 32), integers("fp8_row", 40, 32, seed=1)
    bias = integer_bias(40, dtype=dtype) + 2**-7
    assert_exact(multiply(device, a, w, bias=bias), reference.matmul(a, w, values(bias)))


@main_recipes
def test_global_scales_for_each_row(every_device, a, w):
    qa, qw = integers(a, 21, 160), with_global(integers(w, 139, 160), (139, 1))
    qa = qa if qa.scale is None else with_global(qa, (21, 1), seed=1)
    for config in one_config_per_family(every_device, a, w):
        with running(config):
            assert_exact(multiply(every_device, qa, qw), reference.matmul(qa, qw))


@pytest.mark.parametrize(
    ("a", "w", "layout", "rows"),
    [
        ("bf16", "nvfp4", "plain", 5),
        ("mxfp8", "mxfp8", "plain", 5),
        ("mxfp8", "mxfp8", "swizzled", 5),
        ("mxfp8", "mxfp8", "swizzled", 128),
        ("mxfp4", "mxfp4", "swizzled", 70),
        ("fp8_tensor", "fp8_tensor", "plain", 5),
        ("fp8_128x128", "fp8_1x128", "plain", 5),
        ("fp8_128x128", "fp8_1x128", "plain", 128),
    ],
)
def test_leading_axes(device, a, w, layout, rows):
    qa, qw, bias = integers(a, 2, 2, rows, 160), integers(w, 40, 160, seed=1), integer_bias(40)
    assert_exact(multiply(device, qa, qw, layout=layout, bias=bias), reference.matmul(qa, qw, values(bias)))


@pytest.mark.parametrize("shape", [(), (3,), (3, 5, 1)])
def test_global_scales_of_a_stack(device, shape):
    a, w = with_global(integers("nvfp4", 3, 5, 96), shape), integers("nvfp4", 40, 96)
    assert_exact(multiply(device, a, w), reference.matmul(a, w))


@main_recipes
def test_a_stack_of_weights(device, a, w):
    qa, qw, bias = integers(a, 3, 5, 160), with_global(integers(w, 3, 40, 160), (3,)), integer_bias(3, 40)
    assert_exact(multiply(device, qa, qw, bias=bias), reference.matmul(qa, qw, values(bias)))


@pytest.mark.parametrize("m", [5, 300])
def test_a_repeated_row(device, m):
    a, w = integers("bf16", 1, 128), integers("nvfp4", 40, 128)
    got = mxgen.gemm(placed(a, device).expand(m, 128), placed(w, device), out_dtype=torch.float32)
    assert_exact(got, np.repeat(reference.matmul(a, w), m, axis=0))


@pytest.mark.parametrize(("a", "w"), [*MAIN, ("fp16", "mxfp4")])
def test_batch_invariance(every_device, a, w):
    n, k, batches = (2048, 2048, (1, 17, 33, 257, 1025)) if HAS_GPU else (72, 1024, (1, 17, 257))
    rows, weights = gaussian(a, batches[-1], k), placed(gaussian(w, n, k, seed=1), every_device)
    results = []
    for m in batches:
        # The last row, so that its place in a tile changes too.
        part = replace(rows, data=rows.data[-m:], scale=None if rows.scale is None else rows.scale[-m:])
        results.append(
            mxgen.gemm(placed(part, every_device), weights, out_dtype=torch.float32, batch_invariant=True)[-1]
        )
    assert results[0].isfinite().all()
    assert [same_bits(result, results[0]) for result in results] == [True] * len(batches)


def test_an_explicit_tile_is_obeyed_or_refused(device):
    square = (128, 128, 128)
    offered = [(config.m, config.n, config.k) for config in configs(device, "mxfp8", "mxfp8", 4096, 4096, 4096)]
    for tile in (square, next(tile for tile in offered if tile != square)):  # the planner would choose at most one
        with expecting_tile(tile):
            check_integers(device, "mxfp8", "mxfp8", 40, 72, 160, tile=tile)
    with pytest.raises(mxgen.ArgumentError, match="nearest tiles"):
        check_integers(device, "mxfp8", "mxfp8", 40, 72, 160, tile=[100, 100, 100])


def test_the_cases_for_the_sanitizer_pass(device):
    for case in sanitizer_cases.cases(device).values():
        case(device)
