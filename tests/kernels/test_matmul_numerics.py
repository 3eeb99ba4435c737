"""Inputs on which low-precision matmuls are known to go silently wrong, in every family that serves them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import E8M0, FP32, get_format
from mxgen.ops.gemm.call import forced
from tests.support.multiplying import (
    RECIPES,
    assert_exact,
    assert_within_bound,
    integer_bias,
    integers,
    multiply,
    offsets,
    one_config_per_family,
    placed,
    stored,
    values,
)

each_recipe = pytest.mark.parametrize(("a", "w"), RECIPES)


def in_each_family(device, a, w, **options):
    """The result of each family in turn."""
    layout = options.get("layout", "plain")
    for config in one_config_per_family(device, a.format, w.format, layout=layout):
        with forced(config):
            got = multiply(device, a, w, **options)
        print(config)  # shown if the caller's check fails
        yield got


@pytest.mark.parametrize(("a", "w"), [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("bf16", "mxfp4")])
@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_swizzle_padding_is_never_used(every_device, a, w, byte):
    def filled(q):
        t = placed(q, every_device, "swizzled")
        if q.scale is not None:
            padding = reference.swizzle_scales(np.ones_like(q.scale)) == 0
            t.scale.view(torch.uint8)[torch.from_numpy(padding).to(every_device)] = byte
        return t

    qa, qw = integers(a, 3, 48), integers(w, 37, 48, seed=1)
    for config in one_config_per_family(every_device, a, w, layout="swizzled"):
        with forced(config):
            assert_exact(mxgen.gemm(filled(qa), filled(qw), out_dtype=torch.float32), reference.matmul(qa, qw))


@each_recipe
def test_zero_rows_give_exactly_the_bias(every_device, a, w):
    def cast(name, x):
        return stored(name, x) if get_format(name).scale is None else reference.quantize(x, get_format(name))

    x, bias = np.random.default_rng(0).standard_normal((4, 128)).astype(np.float32), integer_bias(4)
    x[2] = 0
    for got in in_each_family(every_device, cast(a, x), cast(w, x), bias=bias):
        assert_exact(got[2], values(bias))
        assert_exact(got[:, 2], values(bias[2].expand(4)))
    for got in in_each_family(every_device, cast(a, 0 * x), cast(w, 0 * x)):
        assert not got.any()


def with_nan_scale(q, row, column):
    """NaN in one block's scale, or in one element of an unscaled operand."""
    if q.scale is None:
        return with_code(q, row, column, np.nan)
    scale, format = q.scale.copy(), q.format
    at = row // (format.group_rows or 2**30), column // (format.group_k or 2**30)
    scale[at] = {FP32: np.nan, E8M0: 0xFF}.get(format.scale, 0x7F)
    return replace(q, scale=scale)


def with_code(q, row, column, value):
    element = q.format.element
    codes = reference.unpack(q.data, element, q.k).copy()
    codes[row, column] = reference.encode(np.array(value), element) if np.isnan(value) else element.max_code + 1
    return replace(q, data=reference.pack(codes, element))


@each_recipe
def test_a_nan_scale_spoils_its_rows_and_no_others(every_device, a, w):
    qa, qw = integers(a, 131, 288), integers(w, 133, 288, seed=1)
    qw.data[130] = 0  # NaN times zero is still NaN
    for pair in ((with_nan_scale(qa, 129, 287), qw), (qa, with_nan_scale(qw, 130, 3))):
        for got in in_each_family(every_device, *pair):
            assert_exact(got, reference.matmul(*pair))


@pytest.mark.parametrize(("a", "w"), [*RECIPES[1:3], *RECIPES[5:7], *RECIPES[10:]])
def test_nan_and_inf_elements_spoil_their_rows_and_no_others(every_device, a, w):
    def spoiled(q, first):
        specials = {"none": [], "nan": [np.nan], "ieee": [np.nan, np.inf]}[q.format.element.specials]
        for row, value in enumerate(specials, first):
            q = with_code(q, row, 40 * row, value)
        return q

    qa, qw = spoiled(integers(a, 7, 288), 1), spoiled(integers(w, 37, 288, seed=1), 5)
    for got in in_each_family(every_device, qa, qw):
        assert_exact(got, reference.matmul(qa, qw))


@pytest.mark.parametrize("a", ["bf16", "fp16", "nvfp4"])
def test_every_nvfp4_scale_code(every_device, a):
    """Row 1 has the scale 2^-9 and gives 0.125; row 126 has 448 and gives 28672."""
    scales = np.arange(128, dtype=np.uint8)[:, None].repeat(4, axis=1)
    w = replace(stored("nvfp4", np.ones((128, 64))), scale=scales)
    ones = stored(a, np.ones((3, 64)))
    for got in in_each_family(every_device, ones, w):
        assert (got[0, 1], got[0, 126]) == (0.125, 28672)
        assert_exact(got, reference.matmul(ones, w))


@pytest.mark.parametrize(("a", "w"), [RECIPES[i] for i in (5, 6, 7, 8, 10, 11, 13, 15)])
@pytest.mark.parametrize("power", [-60, 0, 60])
def test_every_e8m0_scale_code(every_device, a, w, power):
    """The other operand brings the ends of the range back among fp32's normal numbers."""
    weights = integers(w, 256, 64)
    weights = replace(weights, scale=np.arange(256, dtype=np.uint8)[:, None].repeat(2, axis=1))
    codes = np.random.default_rng(0).integers(-3, 4, (5, 64))
    factor = 2.0 ** (power // 6 if a == "fp16" else power)
    rows = stored(a, codes, factor) if get_format(a).scale else stored(a, codes * factor)
    for pair in ((rows, weights), (weights, rows))[: 1 + (a == w)]:
        for got in in_each_family(every_device, *pair):
            assert_within_bound(got, *pair)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "nvfp4", "fp8_row"])
def test_every_element_code(every_device, name):
    element = get_format(name).element
    codes = reference.decode(np.arange(2**element.bits, dtype=np.uint8), element)
    w = stored(name, np.resize(codes[np.isfinite(codes)], (9, 32)))
    identity = stored("bf16" if name == "nvfp4" else name, np.eye(32))
    for got in in_each_family(every_device, identity, w):
        assert_exact(got, reference.dequantize(w).T)


@pytest.mark.parametrize("layout", ["plain", "swizzled"])
@pytest.mark.parametrize("side", ["a", "w"])
def test_mxfp4_rows_of_any_spread_lose_nothing(every_device, side, layout):
    """Row r has one block 2^r above the others. It meets zeros, so the small blocks alone make the result."""
    spreads = np.arange(300) % 40 * (np.arange(300) // 128 != 1)  # one band of tiles needs no second look
    codes = np.random.default_rng(0).choice([-6, -1.5, -0.5, 0.5, 1, 4], (300, 128))
    scales = np.ones((300, 4))
    scales[:, 1] = 2.0**spreads
    wide = stored("mxfp4", codes, scales)
    other = np.random.default_rng(1).integers(-2, 3, (137, 128))
    other[:, 32:64] = 0
    pair = (wide, stored("mxfp4", other))[:: 1 if side == "a" else -1]
    bias = integer_bias(pair[1].shape[0])
    for got in in_each_family(every_device, *pair, layout=layout, bias=bias):
        assert_exact(got, reference.matmul(*pair, values(bias)))


def test_the_scale_of_a_zero_block_does_not_count(every_device):
    codes = np.random.default_rng(0).integers(-3, 4, (5, 128)).astype(float)
    codes[:, :32], codes[:, 96:] = 0, -0.0
    a, w = stored("mxfp4", codes, [2.0**100, 1, 2, 2.0**-127]), integers("mxfp4", 40, 128)
    for got in in_each_family(every_device, a, w):
        assert_exact(got, reference.matmul(a, w))


@pytest.mark.parametrize(("a", "w"), RECIPES[:7])
def test_small_terms_survive_a_large_one(every_device, a, w):
    row = np.ones((2, 4096))
    row[:, 0] = 256
    for got in in_each_family(every_device, stored(a, row), stored(w, row)):
        assert np.abs(got - 69631).max() <= 128


@pytest.mark.parametrize("a", ["bf16", "nvfp4"])
def test_fused_shards_keep_their_global_scales(every_device, a):
    per_row = np.repeat([0.5, 0.125], 64)[:, None]
    for got in in_each_family(
        every_device, stored(a, np.ones((3, 64))), stored("nvfp4", np.ones((128, 64)), 1, per_row)
    ):
        assert_exact(got, np.broadcast_to(np.repeat([32.0, 8.0], 64), (3, 128)))


@pytest.mark.parametrize(("a", "w"), [("bf16", "fp8_128x128"), ("fp8_1x128", "fp8_128x128"), ("fp8_row", "fp8_row")])
def test_an_fp32_scale_is_never_rounded(every_device, a, w):
    scale = 1 + 2.0**-15
    for got in in_each_family(every_device, stored(a, np.ones((3, 128))), stored(w, np.ones((5, 128)), scale)):
        assert_exact(got, np.full((3, 5), 128 * scale))


@pytest.mark.parametrize("w", ["mxfp4", "nvfp4", "fp8_row", "mxfp8_e5m2"])
def test_fp16_activations_keep_eleven_bits(every_device, w):
    a = stored("fp16", np.diag(1 + np.arange(64) * 2.0**-10))
    weights = integers(w, 37, 64)
    for got in in_each_family(every_device, a, weights):
        assert_exact(got, reference.matmul(a, weights))


def under_scale(name, rows, k, scale, stack=()):
    """Ones, of which every scale that does not change along K is `scale`."""
    format = get_format(name)
    per_matrix = 1.0 if format.scaled_along_k else scale
    return stored(name, np.ones((*stack, rows, k)), per_matrix, scale if format.scaled_along_k else None)


@pytest.mark.parametrize("scale", [-np.inf, np.nan])
@pytest.mark.parametrize("name", ["fp8_tensor", "fp8_row", "nvfp4"])
def test_an_empty_sum_is_zero_under_any_scale(every_device, name, scale):
    a, w, bias = under_scale(name, 3, 0, scale), under_scale(name, 24, 0, scale), integer_bias(24)
    for config in one_config_per_family(every_device, name, name):
        with forced(config):
            assert_exact(multiply(every_device, a, w, bias=bias), np.tile(values(bias), (3, 1)))


@pytest.mark.parametrize("name", ["fp8_row", "nvfp4"])
@pytest.mark.parametrize("kernels", [True, False])
def test_an_empty_group_along_k_is_zero_under_any_scale(request, kernels, name):
    place = request.getfixturevalue("device") if kernels else torch.device("cpu")
    a, w = (placed(under_scale(name, rows, 32, np.inf), place) for rows in (3, 24))
    got = mxgen.grouped_gemm(a, w, offsets([0, 32, 32], place), out_dtype=torch.float32)
    assert_exact(got, np.broadcast_to(np.array([0, np.inf, 0])[:, None, None], (3, 3, 24)))
