"""Integers, zero points, tables, 16-bit scales and groups of 256, through each kernel that decodes or encodes them."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.formats import BF16, FP32, get_format
from mxgen.ops.qtensor import from_reference, to_reference
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.gemv import GemvConfig
from mxgen.plan.gemm.families.mma.family import MmaConfig
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import choose, plan_gemm
from mxgen.reference.codes import nearest
from mxgen.reference.quantized import scale_dtype, scale_values
from mxgen.reference.tops import row_tops
from mxgen.targets import TARGETS, Machine
from tests.support.casting import check_both, check_dequantize, check_quantize, poisoned_outputs, sample  # noqa: F401
from tests.support.multiplying import assert_within_bound, gaussian, multiply, offsets, placed, stored, values
from tests.support.watching import running

NO_ZERO = [0.3, -2.5, 0.01, 1.0, -0.1, 0.7, 3.0, -1.0, 0.05, -0.6, 1.7, -1.9, 2.2, -0.33, 0.5, 1e-3]

HOPPER = Machine.typical(TARGETS["sm_90"])
GEMV = GemvConfig("gemv", 4, 16, 1024, k_slices=4)
MMA = MmaConfig("mma", 16, 64, 128)
PACKED = WgmmaConfig("wgmma_packed", 32, 64, 256, k_slices=4)
MMA_SYNC = WgmmaConfig("wgmma_packed", 16, 64, 512, k_slices=4, mma_sync=True)
SUMMED = WgmmaConfig("wgmma_summed", 16, 64, 512, k_slices=4)
REORDERED = WgmmaConfig("wgmma_reordered", 32, 64, 256, k_slices=2)
DECODED = WgmmaConfig("wgmma_decoded", 128, 128, 64)


def table(scale, group, factor=1):
    keys = {"dtype": {"table": [factor * value for value in NO_ZERO]}, "scale_format": scale, "group_size": group}
    return get_format(keys).name


def short(value):
    return get_format(value).label if isinstance(value, str) else getattr(value, "family", "")


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("int4_g32_zp", {}),
        ("int8_row_zp", {"hadamard": 5}),
        ("mxint8", {"scale_rounding": "ceil"}),
        ("int4_fp16_32", {"scale_search": True}),
        (table("e4m3", 256), {"scale_search": True}),
        (table("e8m0", 16, 0.05), {"scale_rounding": "rceil"}),
    ],
    ids=short,
)
def test_casts_equal_the_reference_at_any_size(device, format, options):
    for size in (1, 2.0**-120, 2.0**100):
        x = sample((2, 9, 301), torch.float32, specials=True) * size
        x[0, 0, :2] = torch.tensor([1, -1]) * FP32.max
        check_dequantize(check_quantize(x.to(device), format, **options), torch.float32)


@pytest.mark.parametrize("format", ["nf4", table("fp32", 64)], ids=short)
def test_a_table_rounds_down_at_each_threshold_and_up_just_above_it(device, format):
    element = get_format(format).element
    at = torch.tensor(element.thresholds)
    x = torch.cat([at, at.nextafter(at + 1), at.nextafter(at - 1), torch.tensor([element.max, 0.0, -0.0])])
    check_quantize(x[None].to(device), format)


@pytest.mark.parametrize("format", ["int4_g32_zp", "e4m3_bf16_256"])
def test_what_no_tile_holds_is_cast_both_ways_by_rows(device, format):
    check_both(sample((270, 40), torch.float32).to(device), format)


def test_repacking_knows_which_code_is_zero(device):
    x = sample((5, 96))
    x[1, :32], x[2] = 0, 0
    q = mxgen.quantize(x, "int4_e4m3_32")
    tops = q.to(device).repack().scale.view(torch.uint8)[-128:].tolist()
    assert tops[:5] == row_tops(to_reference(q)).tolist() and tops[2] == 0 < tops[1]


def every_code(name, k):
    """Random codes under scales of both signs and many sizes, and every zero point."""
    format, random = get_format(name), np.random.default_rng(0)
    element, shape = format.element, format.scale_shape(72, k)
    scales = random.standard_normal(shape) * 2.0 ** random.integers(-14, 4, shape)
    scale = reference.encode(scales, format.scale).view(scale_dtype(format.scale))
    zeros = random.integers(0, 1 << element.bits, shape, np.uint8) if format.zero_point else None
    return reference.Quantized(
        random.integers(0, 256, (72, element.bytes_for(k)), np.uint8), scale, format, k, None, zeros
    )


@pytest.mark.parametrize(
    ("a", "w", "config"),
    [
        ("bf16", "int4_g32", GEMV),
        ("bf16", "int8_row_zp", replace(GEMV, k=512)),
        ("fp16", "nf4", GEMV),
        ("bf16", "int4_g32", MMA),
        ("fp16", "int8_fp32_64_zp", MMA),
        ("bf16", "int4_fp16_256", PACKED),
        ("bf16", "int4_fp32_32_zp", PACKED),
        ("fp16", "int4_fp16_128_zp", MMA_SYNC),
        ("bf16", "int4_g32", MMA_SYNC),
        ("bf16", table("bf16", 64), REORDERED),
        ("bf16", "int4_g128_zp", DECODED),
    ],
    ids=short,
)
def test_a_weight_is_rounded_once(hopper, a, w, config):
    """Each row of A picks one weight, from the whole tiles along K or from the ragged one."""
    k, picked = 1176, [5, 134, 711, 1175]
    qa, qw = stored(a, np.eye(k)[picked]), every_code(w, k)
    expected = nearest(nearest(reference.dequantize(qw)[:, picked].T, FP32), qa.format.element)
    for strides in (None, {"pad": 4}):  # only the second aligns the rows of 4-bit codes
        with running(config):
            operands = placed(qa, hopper), placed(qw, hopper, **(strides or {}))
            np.testing.assert_array_equal(values(mxgen.gemm(*operands, out_dtype=torch.float32)), expected)


@pytest.mark.parametrize(
    ("a", "w", "config"),
    [
        ("bf16", "int4_g128", GEMV),
        ("fp16", "int4_fp32_64", GEMV),
        ("bf16", "nf4", GEMV),
        ("bf16", "int4_g128", SUMMED),
        ("fp16", "int4_fp16_256", SUMMED),
        ("bf16", "nf4", SUMMED),
    ],
    ids=short,
)
def test_at_few_rows_a_scale_follows_the_sums(hopper, a, w, config):
    """So an integer is not rounded at all, and a table's value before its scale."""
    k, picked = 1176, [5, 70, 199, 1175]
    qa, qw = stored(a, np.eye(k)[picked]), every_code(w, k)
    bare = replace(qw, scale=reference.encode(np.ones(qw.scale.shape), qw.format.scale).view(qw.scale.dtype))
    expected = nearest(
        nearest(reference.dequantize(bare), qa.format.element) * scale_values(qw).repeat(qw.format.group_k, 1)[:, :k],
        FP32,
    )
    for strides in (None, {"pad": 4}):
        with running(config):
            got = values(mxgen.gemm(placed(qa, hopper), placed(qw, hopper, **(strides or {})), out_dtype=torch.float32))
        np.testing.assert_array_equal(got, expected[:, picked].T)
    assert_within_bound(got, qa, qw)


@pytest.mark.parametrize(
    ("a", "w", "config"),
    [
        ("int4_g32", "int4_g128_zp", MMA),  # past the end of K, code 0 is the value 0 in neither
        ("int8_row_zp", "nf4", MMA),
        ("int8_row", "int8_row", PACKED),
        ("bf16", "mxint8", replace(GEMV, k=512)),
        ("fp16", table("e4m3", 256), MMA),
        ("e2m1_bf16_32", "e4m3_fp16_256", PACKED),
    ],
    ids=short,
)
def test_products_are_within_the_bound(hopper, a, w, config):
    qa, qw = gaussian(a, 3, 565), gaussian(w, 40, 565, seed=1)
    with running(config):
        assert_within_bound(multiply(hopper, qa, qw), qa, qw)


def test_zero_points_on_every_target(every_device):
    a, w = gaussian("bf16", 19, 320), gaussian("int4_g32_zp", 2, 40, 320, seed=1)
    got = mxgen.grouped_gemm(placed(a, every_device), placed(w, every_device), offsets([0, 19], every_device))
    second = replace(w, data=w.data[1], scale=w.scale[1], zero_point=w.zero_point[1])
    assert_within_bound(got, a, second, dtype=torch.bfloat16)


def test_a_zero_point_out_of_range_makes_its_group_nan(device):
    q = from_reference(gaussian("int4_g32_zp", 8, 64), device)
    q.zero_point[3, 1] = 16
    y = mxgen.gemm(torch.ones(1, 64, dtype=torch.bfloat16, device=device), q)
    assert y.isnan().nonzero().tolist() == [[0, 3]]
    if device.type == "cuda":  # on the CPU, `dequantize` checks the values
        assert mxgen.dequantize(q).isnan().sum() == 32


@pytest.mark.parametrize(("format", "activation"), [("int4_g32_zp", None), ("nf4", "int8_row")])
def test_a_layer_of_experts(device, format, activation):
    random = np.random.default_rng(0)
    x = torch.from_numpy(random.standard_normal((5, 96))).bfloat16()
    w_in, w_out = (reference.quantize(random.normal(0.02, 0.1, shape), format) for shape in ((3, 80, 96), (3, 96, 40)))
    ids, weights = torch.from_numpy(random.integers(0, 3, (5, 2))), torch.from_numpy(random.random((5, 2), np.float32))
    operands = x.to(device), placed(w_in, device), placed(w_out, device), ids.to(device), weights.to(device)
    call = reference.MoeCall(values(x), w_in, w_out, ids.numpy(), weights.numpy(), BF16, activation=activation)
    assert reference.check_moe(values(mxgen.moe(*operands, activation=activation)), call) is None


@pytest.mark.parametrize(("format", "m"), [("int4_g128", 1), ("nf4", 1), ("int4_g128_zp", 16)])
def test_few_rows_read_the_weights_as_stored_and_do_not_spill(format, m):
    problem = example_problem(get_format("bf16"), get_format(format), m, 8192, 8192)
    program = plan_gemm(problem, HOPPER)
    kernel = program.kernels[-1]
    assert program.workspace_bytes <= 2 * m * 8192
    assert compile_source(render(kernel), "sm_90a").spill_bytes == 0


def test_4_bit_integers_borrow_the_choices_measured_for_nvfp4():
    ours, theirs = (example_problem(get_format("bf16"), get_format(w), 16, 8192, 8192) for w in ("int4_g32", "nvfp4"))
    assert choose(ours, HOPPER) == tuned.lookup(theirs, HOPPER)
