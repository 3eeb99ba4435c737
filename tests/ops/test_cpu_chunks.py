"""With chunks of a few elements, the CPU path still gives what the reference gives for the whole tensor."""

import math

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import PRESETS
from mxgen.ops import chunks
from tests.kernels import test_matmul_grouped as grouped
from tests.support.casting import (
    assert_cast_of,
    check_both,
    check_dequantize,
    check_quantize,
    floats,
    layout_for,
    poisoned_outputs,  # noqa: F401
    sample,
    seed_for,
)
from tests.support.multiplying import (
    RECIPES,
    UNUSUAL_RECIPES,
    assert_exact,
    check_gaussian,
    check_integers,
    integer_bias,
    integers,
    multiply,
    offsets,
    same_bits,
    stored,
    torch_arguments,
    values,
    with_global,
)

CPU = torch.device("cpu")
FORMATS = [*PRESETS, "e3m2_e4m3_row", "e2m1_e4m3_tensor", "e2m3_e8m0_tensor", "e2m1_e4m3_128x128", "e5m2_fp32_16"]

# The shape and the chunk's size.
CUTS = {
    "k": ((2, 3, 301), 100),
    "rows": ((2, 261, 37), 2000),
    "rows_and_k": ((131, 259), 4000),
    "stack": ((3, 5, 4, 19), 200),
}


@pytest.fixture
def chunk_size(monkeypatch):
    return lambda elements: monkeypatch.setattr(chunks, "ELEMENTS", elements)


@pytest.fixture(params=CUTS)
def x(request, chunk_size):
    shape, elements = CUTS[request.param]
    chunk_size(elements)
    return sample(shape)


@pytest.mark.parametrize("units", [(1, 4), (1, 32), (16, 16), (128, 128)])
@pytest.mark.parametrize("shape", [(1, 70001), (70001, 1), (300, 300), (3, 200, 130), (700, 5, 3, 7), (1, 1)])
def test_chunks_are_small_and_cover_each_element_once(chunk_size, shape, units):
    chunk_size(20000)
    seen, pieces = np.zeros(shape, int), list(chunks.chunks(shape, *units))
    for chunk in pieces:
        seen[chunk] += 1
        assert seen[chunk].size <= 20000 and chunk[-2].start % units[0] == chunk[-1].start % units[1] == 0
    assert (seen == 1).all() and len(pieces) <= 4 * math.ceil(seen.size / 20000)


@pytest.mark.parametrize("format", FORMATS)
def test_casts(x, format):
    check_dequantize(check_quantize(x, format))
    check_dequantize(check_quantize(sample(x.shape, torch.float32, specials=True), format, "plain"), torch.float32)
    check_both(x, format, seed=seed_for(format, 2**40 + 3), hadamard=0x1D47)


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "nvfp4", "fp8_row", "fp8_tensor"])
def test_vectors_and_views(chunk_size, format):
    chunk_size(100)
    x = sample((4, 6, 150), torch.float32)
    before = x.clone()
    for view in (x.view(-1), x[..., 1::3], x.permute(2, 0, 1), x[0, :1].expand(5, 150)):
        check_dequantize(check_quantize(view, format, seed=1, hadamard=5))
        check_quantize(view, format)
    assert torch.equal(x, before)


@pytest.mark.parametrize("format", ["nvfp4", "e3m2_e4m3_row"])
def test_global_scales(x, format):
    x.view(-1)[[5, -9, -8]] = torch.tensor([math.inf, math.nan, 3000], dtype=x.dtype)
    given = (sample(shape, torch.float32).abs() for shape in ((1,), x.shape[:-2] or (1,), (*x.shape[:-1], 1)))
    for global_scale in (None, "per_matrix", *given):
        check_dequantize(check_quantize(x, format, global_scale=global_scale))


def test_options(x):
    check_both(x, "nvfp4", square_blocks=True, global_scale="per_matrix", seed=9)
    for rounding in ("rceil", "ceil", "even"):
        check_quantize(x, "e4m3_e8m0_row", scale_rounding=rounding)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_row", "fp8_tensor"])
def test_prologues(x, format):
    up, weight, layout = sample(x.shape, seed=1), sample(x.shape[-1:], seed=2), layout_for(format)
    normed = mxgen.rmsnorm_quantize(x, weight, format, eps=0.01, scale_layout=layout)
    assert_cast_of(normed, reference.rmsnorm(floats(x), floats(weight), 0.01))
    assert_cast_of(mxgen.swiglu_quantize(x, up, format, scale_layout=layout), reference.swiglu(floats(x), floats(up)))


@pytest.mark.parametrize("axis", [0, 1])
def test_casts_with_offsets(chunk_size, axis):
    x, options = sample((140, 200)), {"scale_layout": "swizzled", "offs": offsets([32, 32, 128], CPU)}
    whole = mxgen.quantize(x, "nvfp4", offs_axis=axis, **options)
    chunk_size(150)
    q = mxgen.quantize(x, "nvfp4", offs_axis=axis, **options)
    assert same_bits(q.data, whole.data) and same_bits(q.scale, whole.scale)
    check_dequantize(q)


@pytest.mark.parametrize(("a", "w"), RECIPES + UNUSUAL_RECIPES)
def test_gemm(chunk_size, a, w):
    chunk_size(50 * 128)
    check_integers(CPU, a, w, 131, 140, 301, layout="swizzled", strides={"pad": 3})
    check_gaussian(CPU, a, w, 3, 60, 300)


@pytest.mark.parametrize("grouping", "mnk")
@pytest.mark.parametrize(("a", "w", "layout"), grouped.CASES + grouped.MORE_CASES)
def test_grouped_gemm(chunk_size, a, w, layout, grouping):
    chunk_size(15 * 128)
    grouped.check(CPU, a, w, grouping, layout)


@pytest.mark.parametrize("layout", grouped.LAYOUTS)
def test_scaled_grouped_mm(chunk_size, layout):
    chunk_size(500)
    arguments, offs, exact = grouped.row_wise_case(CPU, layout)
    assert_exact(mxgen.scaled_grouped_mm(*arguments, offs=offs), exact, torch.bfloat16)


@pytest.mark.parametrize("names", [("fp8_tensor", "fp8_row"), ("fp8_1x128", "fp8_128x128"), ("nvfp4", "nvfp4")])
def test_scaled_mm(chunk_size, names):
    chunk_size(15 * 128)
    a, w = integers(names[0], 20, 288), integers(names[1], 140, 288, seed=1)
    assert_exact(mxgen.scaled_mm(*torch_arguments(a, w, CPU)), reference.matmul(a, w), torch.bfloat16)


@pytest.mark.parametrize("w_stack", [(), (2,)])
@pytest.mark.parametrize("name", ["nvfp4", "fp8_tensor"])
def test_stacks_with_a_bias_and_fp8_output(chunk_size, name, w_stack):
    chunk_size(1000)
    a, w = with_global(integers(name, 2, 9, 300), (2, 9, 1)), integers(name, *w_stack, 20, 300, seed=1)
    bias, dtype = integer_bias(*w_stack, 20), torch.float8_e5m2
    got = multiply(CPU, a, w, layout="swizzled", dtype=dtype, bias=bias, out_scale=torch.tensor(4.0))
    assert_exact(got, reference.matmul(a, w, values(bias)) / 4, dtype)


def test_infinities_meet_across_chunks(chunk_size):
    chunk_size(128)
    rows = np.ones((2, 300))
    rows[:, 0], rows[1, -1] = np.inf, -np.inf
    got = multiply(CPU, stored("bf16", rows), stored("bf16", np.ones((1, 300))))
    assert_exact(got, np.array([[np.inf], [np.nan]]))


@pytest.mark.parametrize("elements", [1500, chunks.ELEMENTS])
def test_batch_invariance_where_the_order_of_a_sum_shows(chunk_size, elements):
    chunk_size(elements)
    x, w = sample((70, 600)), sample((37, 600), seed=1)
    x[:, [3, 100]], x[:, [6, 590]], w[:, [3, 6, 100, 590]] = 2.0**60, -(2.0**60), 1
    options = {"out_dtype": torch.float32, "batch_invariant": True}
    whole = mxgen.gemm(x, w, **options)
    for rows in (1, 2, 5, 33):
        assert same_bits(mxgen.gemm(x[-rows:], w, **options), whole[-rows:])
        in_groups = mxgen.grouped_gemm(x, w.expand(2, -1, -1), offsets([rows, 70], CPU), **options)
        assert same_bits(in_groups, whole)


def test_batch_invariant_products_are_right(chunk_size):
    chunk_size(1500)
    check_integers(CPU, "mxfp8", "mxfp4", 30, 40, 300, batch_invariant=True)
