"""The cast kernels against the reference, byte for byte."""

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import E2M1, PRESETS, SCALE_ROUNDINGS, get_format
from mxgen.ops.qtensor import to_numpy, to_reference
from mxgen.ops.storage import TORCH_DTYPES
from tests.support.casting import (
    ON_GPU,
    assert_cast_of,
    assert_same_bytes,
    check_both,
    check_dequantize,
    check_quantize,
    floats,
    layout_for,
    nan_scales,
    poisoned_outputs,  # noqa: F401
    sample,
)
from tests.support.watching import watching

UNNAMED = ["e2m1_e8m0_16", "e3m2_e4m3_64", "e5m2_e8m0_128", "e2m1_e4m3_row", "e2m3_e8m0_128x128", "e4m3_e4m3_tensor"]
FORMATS = [*PRESETS, *UNNAMED]


@pytest.mark.parametrize("format", FORMATS)
def test_ragged_shapes_and_any_strides(device, format):
    wide = sample((4, 256)).to(device)
    one_in = sample((1 + 5 * 64,)).to(device)[1:].view(5, 64)
    for x in (sample((3, 48)), sample((130, 523), specials=True), sample((2, 3, 160)), sample((1, 1)), sample((77,))):
        x = x.to(device)
        check_dequantize(check_quantize(x, format) if x.dim() > 1 else check_quantize(x, format, "plain"))
    for view in (wide[:, :128], wide[:, ::2], wide[:1].expand(3, 256), one_in):
        check_quantize(view, format)


@pytest.mark.parametrize("format", FORMATS)
def test_both_ways(device, format):
    for shape in ((256, 128), (130, 200), (2, 33, 7)):
        check_both(sample(shape, specials=shape[0] == 130).to(device), format)
    check_both(sample((40, 144)).to(device).T, format)


@pytest.mark.parametrize("format", FORMATS if ON_GPU else ["mxfp8", "nvfp4", "fp8_row", "fp8_128x128"])
def test_column_wise(device, format):
    for shape in ((128, 256), (150, 136), (2, 35, 9)):
        check_quantize(sample(shape, specials=shape[0] == 150).to(device).mT, format)


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_nan_and_inf(device, format):
    x = sample((4, 128))
    x[2] = 0
    for zeros in (x, torch.zeros_like(x)):
        q = check_quantize(zeros.to(device), format)
        found = get_format(format)
        assert (reference.unpack(to_numpy(q.data)[2], found.element, 128) == found.zero_code).all()
        assert not nan_scales(q).any()
        assert not check_dequantize(q)[2].any()

    x = torch.ones(2, 64, dtype=torch.bfloat16)
    x[0, 3], x[1, 40] = float("nan"), float("inf")
    values = check_dequantize(check_quantize(x.to(device), format))
    assert values[0, 3].isnan() and values[1, 40].isnan()
    if get_format(format).group in ("16", "32"):
        assert (values[0, 32:] == 1).all() and (values[1, :32] == 1).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(0, 256), (3, 0), (0, 2, 32)])
def test_empty(device, format, shape):
    x = torch.zeros(shape, device=device)
    q, transposed = check_both(x, format)
    assert q.shape == shape and transposed.shape == x.mT.shape
    assert check_dequantize(check_quantize(x, format)).shape == shape


def test_fp4_ties_go_to_even(device):
    x = torch.zeros(1, 32, dtype=torch.bfloat16)
    x[0, :8] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    q = check_quantize(x.to(device), "mxfp4")
    assert to_reference(q).scale.item() == 127
    assert check_dequantize(q)[0, :8].tolist() == [6, 0, 1, 1, 2, 2, 4, 4]


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", torch.bfloat16), ("mxfp8", torch.float16)])
def test_whole_cast_on_every_target(every_device, format, dtype):
    x = sample((130, 144), dtype, specials=True).to(every_device)
    q, _ = check_both(x, format, global_scale=0.37 if format == "nvfp4" else None)
    check_dequantize(q, dtype)


@pytest.mark.parametrize("rounding", SCALE_ROUNDINGS)
@pytest.mark.parametrize(
    "format", ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4"] if ON_GPU else ["mxfp4"]
)
def test_scale_rules_at_every_exponent(device, format, rounding):
    """Maxima within two fp32 steps of each place where a rule changes its mind, subnormals included."""
    edges = np.array([0, 0x400000, 0x600000, 0x700000, 0x780000])[:, None] + np.arange(-2, 3)
    bits = ((np.arange(256) << 23)[:, None] + edges.ravel()).clip(0).astype(np.uint32)
    with np.errstate(invalid="ignore"):
        x = bits.view(np.float32).reshape(64, -1, 1) * np.linspace(-1, 0.9, 32, dtype=np.float32)
    check_quantize(torch.from_numpy(x.reshape(64, -1)).to(device), format, scale_rounding=rounding)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "mxfp6_e3m2", "nvfp4", "fp8_1x128"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16] if ON_GPU else [torch.bfloat16])
def test_every_16_bit_value(device, format, dtype):
    codes = torch.arange(1 << 16).to(torch.int16)
    for stride in (1, 32):  # neighbours, then values a few binades apart
        check_quantize(codes.view(-1, 32, stride).mT.reshape(128, -1).view(dtype).to(device), format)


@pytest.mark.parametrize("format", ["fp8_row", "e2m1_e4m3_row"])
def test_rows_of_any_length(device, format):
    for k in (16, 1000, 4096, 16384, 16384 + 17, 40000):
        check_quantize(sample((3, k), seed=k).to(device), format)


@pytest.mark.parametrize("format", ["mxfp8", "fp8_128x128"])
def test_a_tall_grid_continues_along_z(device, monkeypatch, format):
    """In the row kernel and the tile kernel. Under a lower limit, five blocks make two layers with one to spare."""
    monkeypatch.setattr("mxgen.plan.cast.quantize.MAX_GRID", 3)
    with watching() as launches:
        check_quantize(sample((600, 32)).to(device), format, "plain")
    assert [launch.grid for launch in launches] == [(1, 3, 2)]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_row", "fp8_tensor"])
def test_stacks(device, format):
    x = sample((2, 3, 2, 5, 48)).to(device)
    for view in (x, x[0].transpose(1, 2), x[:, :, 0], x.permute(2, 1, 0, 3, 4), x[..., :1, :], x[:, 0, 0, ::2]):
        check_dequantize(check_quantize(view, format, "plain"))


def test_global_scales(device):
    x = sample((3, 20, 80), specials=True).to(device)
    per_row = (sample((3, 20, 1), torch.float32).abs() + 0.01).to(device)
    for given in (None, "per_matrix", 0.3, per_row[:, 0, 0], per_row, torch.zeros((), device=device)):
        for layout in ("plain", "swizzled"):
            check_dequantize(check_quantize(x, "nvfp4", layout, global_scale=given))
        check_quantize(x.mT.contiguous().mT, "nvfp4", global_scale=given)
    check_both(x, "nvfp4", global_scale="per_matrix")


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_every_code_and_scale(device, format):
    rng, found = np.random.default_rng(0), get_format(format)
    data = torch.from_numpy(rng.integers(0, 256, (256, 97), np.uint8)).to(device)[:, 1:]
    shape = found.scale_shape(256, 96 * 8 // found.element.bits)
    if found.scale.bits == 8:
        scale = torch.from_numpy(np.resize(rng.permutation(256).astype(np.uint8), shape))
    else:
        scale = sample(shape, TORCH_DTYPES[found.scale])
    layout = layout_for(format)
    scale = mxgen.swizzle_scales(scale.to(device)) if layout == "swizzled" else scale.T.contiguous().to(device).T
    for global_scale in (None, 0.3):
        check_dequantize(mxgen.QTensor(data, scale, format, scale_layout=layout, global_scale=global_scale))


def test_dequantize_to_fp32(device):
    check_dequantize(check_quantize(sample((5, 100), specials=True).to(device), "mxfp4"), torch.float32)


def test_swizzle_and_back(device):
    plain = torch.from_numpy(np.random.default_rng(0).integers(1, 256, (2, 260, 16), np.uint8)).to(device)
    for view in (plain, plain[0, :130, :5], plain[:, 1:, 1:], plain.mT, plain[0, :0], plain.expand(2, -1, -1, -1)):
        swizzled = mxgen.swizzle_scales(view)
        assert_same_bytes(to_numpy(swizzled), reference.swizzle_scales(to_numpy(view)), "swizzled scales")
        assert torch.equal(mxgen.unswizzle_scales(swizzled, *view.shape[-2:]), view)
    one_in = torch.cat([swizzled[0, 0, :1], swizzled[0, 0]])[1:].view(-1, 16)
    assert torch.equal(mxgen.unswizzle_scales(one_in, 260, 16), plain[0])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_scales_swizzled_group_by_group(device, format, axis):
    x, unit = sample((288, 288)).to(device), get_format(format).group_k if axis else 1
    plain = reference.quantize(floats(x), format).scale
    for ends in ([32, 32, 224, 288], [0, 96], sorted([32, 64, 160, 192, 256] * 9)):
        offs = torch.tensor(ends, dtype=torch.int32, device=device)
        q = mxgen.quantize(x, format, scale_layout="swizzled", offs=offs, offs_axis=axis)
        groups = np.split(plain, np.array(ends) // unit, axis)
        expected = np.concatenate([reference.swizzle_scales(group) for group in groups])
        got = to_numpy(q.scale).ravel()
        assert_same_bytes(got, np.pad(expected, (0, got.size - expected.size)), "grouped scales")
        assert q.scale_layout == "grouped" and q.scale.dim() == 2

    for ends in ([200, 50, -7, 2**31 - 1], [-(2**31), 33, 1]):
        offs = torch.tensor(ends, dtype=torch.int32, device=device)
        q = mxgen.quantize(x, format, scale_layout="swizzled", offs=offs, offs_axis=axis)
        assert_cast_of(q, floats(x))
        check_dequantize(q)


FUSED = FORMATS if ON_GPU else ["mxfp8", "nvfp4", "fp8_row"]


@pytest.mark.parametrize("format", [name for name in FUSED if "128x128" not in name])
def test_rmsnorm(device, format):
    for shape in ((5, 576), (2, 3, 4100), (1, 20000), (128, 1536), (3, 7168)):
        x, weight = sample(shape, specials=len(shape) == 2).to(device), sample(shape[-1:], seed=1).to(device)
        q = mxgen.rmsnorm_quantize(x, weight, format, eps=1e-5, scale_layout=layout_for(format))
        assert_cast_of(q, reference.rmsnorm(floats(x), floats(weight), 1e-5))


@pytest.mark.parametrize("format", [name for name in FUSED if "128x128" not in name])
def test_swiglu(device, format):
    both = sample((2, 5, 1200), specials=True).to(device)
    for gate, up in (both.chunk(2, -1), (both[..., ::2], both[..., 1::2]), (both[0, :, :77], both[1, :, 3:80] * 2)):
        q = mxgen.swiglu_quantize(gate, up, format, scale_layout=layout_for(format))
        assert_cast_of(q, reference.swiglu(floats(gate), floats(up)))


@pytest.mark.parametrize("format", [name for name in FUSED if "128x128" not in name] + ["e2m3_e8m0_128"])
def test_rmsnorm_of_rows_that_end_inside_a_warp(device, format):
    for shape, layout in (((3, 2880), "plain"), ((2, 3, 1408), layout_for(format)), ((1, 9088), "plain")):
        x, weight = sample(shape, specials=len(shape) == 3).to(device), sample(shape[-1:], seed=1).to(device)
        with watching() as launches:
            q = mxgen.rmsnorm_quantize(x, weight, format, eps=1e-5, scale_layout=layout)
        assert_cast_of(q, reference.rmsnorm(floats(x), floats(weight), 1e-5))
        padded = layout == "swizzled" and get_format(format).scale_shape(1, shape[-1])[1] % 4 != 0
        assert ("interior" in launches[-1].kernel.name) != padded


def test_one_row_of_6_bit_codes_may_end_inside_a_store(device):
    x, weight = sample((1, 2080)).to(device), sample((2080,), seed=1).to(device)
    with watching() as launches:
        q = mxgen.rmsnorm_quantize(x, weight, "mxfp6_e2m3", eps=1e-5)
    assert_cast_of(q, reference.rmsnorm(floats(x), floats(weight), 1e-5))
    assert "interior" not in launches[-1].kernel.name


@pytest.mark.parametrize("source", ["bf16", "fp32"])
@pytest.mark.parametrize(("prologue", "format"), [("rmsnorm", "mxfp8"), ("rmsnorm", "fp8_row"), ("swiglu", "fp8_row")])
def test_the_listed_kernels_of_a_fused_cast_serve_every_width(prologue, format, source):
    op = mxgen.load({"op": "quantize", "format": format, "in_dtype": source, "prologue": prologue})
    listed = set(op.kernels("sm_90"))
    for k in (64, 960, 1027, 2080, 8192, 12480, 16384, 32768, 40000):
        assert {launch.name for launch in op.launches(f"256x{k}", "sm_90")} <= listed


@pytest.mark.parametrize("format", ["fp8_row", "int8_row_zp"] + ["e2m1_e4m3_row"] * ON_GPU)
def test_swiglu_holds_whole_rows_of_any_length(device, format):
    for k, threads in ((1056, 256), (12480, 512), (16416, 1024), (32800, None)):
        gate, up = sample((3, 2 * k), specials=True).to(device).chunk(2, -1)
        with watching() as launches:
            q = mxgen.swiglu_quantize(gate, up, format)
        assert_cast_of(q, reference.swiglu(floats(gate), floats(up)))
        kernel = launches[-1].kernel
        assert (kernel.threads if kernel.plan.holds_values else None) == threads


def test_swiglu_on_both_sides_of_the_exponentials_limits(device):
    """Each run of 16 has one gate, so that runs take the short way up to its very end."""
    gates = torch.arange(-90, 90, 0.5).repeat_interleave(16).view(-1, 32).to(device, torch.bfloat16)
    ups = torch.full_like(gates, 2.0**60)
    assert_cast_of(mxgen.swiglu_quantize(gates, ups, "e4m3_fp32_16"), reference.swiglu(floats(gates), floats(ups)))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "mxfp6_e2m3"])
def test_stochastic_rounding(device, format):
    x = sample((2, 70, 150), specials=True).to(device)
    check_both(x, format, seed=-(2**62) + 5)
    q = mxgen.quantize(x, format, seed=torch.tensor([7], device=device))
    assert_cast_of(q, floats(x), seed=7)


def test_stochastic_rounding_is_unbiased(device):
    x = torch.full((256, 256), 1.25, device=device)
    x[:, ::32] = 6
    q = mxgen.quantize(x, "mxfp4", seed=1)
    values = reference.decode(reference.unpack(to_numpy(q.data), E2M1, 256), E2M1).reshape(-1, 32)[:, 1:]
    assert set(values.ravel()) == {1, 1.5}
    assert abs(values.mean() - 1.25) < 4 * 0.25 / values.size**0.5


@pytest.mark.parametrize("format", ["nvfp4", "fp8_row", "fp8_128x128"])
def test_hadamard(device, format):
    x = sample((150, 136)).to(device)
    check_quantize(x, format, hadamard=0x1D47)
    check_both(x, format, hadamard=0x1D47)


def test_square_blocks(device):
    x = sample((150, 136), specials=True).to(device)
    q, transposed = check_both(x, "nvfp4", square_blocks=True)
    torch.testing.assert_close(check_dequantize(q), check_dequantize(transposed).T, rtol=0, atol=0, equal_nan=True)
    check_quantize(x, "nvfp4", square_blocks=True)
