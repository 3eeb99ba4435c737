"""The reference against ml_dtypes, torchao and values worked out from the formats' definitions."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mxgen import ArgumentError, reference
from mxgen.formats import (
    BF16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    ELEMENTS,
    FP16,
    FP32,
    GROUPS,
    SCALE_ROUNDINGS,
    Format,
)


def counterpart(element):
    """The type of ml_dtypes with these bit fields, or None. `fn` in its name means that it has no Inf."""
    if element.specials == ("none" if element.bits == 8 else "nan"):  # its `fn` types have NaN only at 8 bits
        return None
    fields = f"float{element.bits}_e{element.exponent_bits}m{element.mantissa_bits}"
    return getattr(ml_dtypes, fields + "fn" * (element.specials != "ieee"), None)


KNOWN_ELEMENTS = {element: dtype for element in ELEMENTS.values() if (dtype := counterpart(element))}
ML_DTYPES = KNOWN_ELEMENTS | {
    E8M0: ml_dtypes.float8_e8m0fnu,
    BF16: ml_dtypes.bfloat16,
    FP16: np.float16,
}
TORCHAO_DTYPES = {
    E4M3: torch.float8_e4m3fn,
    E5M2: torch.float8_e5m2,
    E2M3: "fp6_e2m3",
    E3M2: "fp6_e3m2",
    E2M1: torch.float4_e2m1fn_x2,
}
FORMATS = [Format(e, s, *group) for e in ELEMENTS.values() for s in (E8M0, E4M3, FP32) for group in GROUPS.values()]
EVERY_BF16 = (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)
seeds = st.integers(0, 2**32 - 1)


def each(values):
    return pytest.mark.parametrize("number", values, ids=lambda number: number.name)


def raw(tensor):
    return tensor.view(torch.uint8).numpy()


def spread(seed, shape, binades=8):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal(shape) * 2 ** rng.uniform(-binades, binades, (*shape[:-1], 1))).astype(np.float32)


def test_ml_dtypes_has_a_counterpart_of_each_ocp_element():
    assert KNOWN_ELEMENTS.keys() >= {E4M3, E5M2, E2M3, E3M2, E2M1}


@each(ML_DTYPES)
def test_every_code_decodes_and_encodes_again(number):
    codes = np.arange(1 << number.bits).astype(f"u{number.bytes_for(1)}")
    with np.errstate(invalid="ignore"):
        expected = codes.view(ML_DTYPES[number]).astype(np.float64)
    values, finite = reference.decode(codes, number), np.isfinite(expected)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(np.signbit(values[finite]), np.signbit(expected[finite]))
    np.testing.assert_array_equal(reference.encode(values[finite], number), codes[finite])


@each([*KNOWN_ELEMENTS, BF16, FP16])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_at_every_tie_and_beside_it(number, dtype):
    low_bits = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (EVERY_BF16.view(np.uint32)[:, None] | low_bits).view(np.float32)
    values = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        expected = (np.clip(values, -number.max, number.max) if number.bits <= 8 else values).astype(ML_DTYPES[number])
    codes = reference.encode(values.astype(dtype), number)
    np.testing.assert_array_equal(codes, expected.view(codes.dtype))


def test_float64_is_rounded_once():
    assert reference.decode(reference.encode(1 + 2.0**-8 + 2.0**-40, BF16), BF16) == 1 + 2.0**-7
    values = np.random.default_rng(0).standard_normal(1000) * 2.0 ** np.linspace(-155, 130, 1000)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(reference.decode(reference.encode(values, FP32), FP32), values.astype(np.float32))


@seeded
@given(st.sampled_from([*ELEMENTS.values(), BF16]), st.integers(0, 21), seeds)
def test_a_packed_row_is_one_little_endian_integer(number, k, seed):
    codes = np.random.default_rng(seed).integers(1 << number.bits, size=(2, k))
    data = reference.pack(codes, number)
    whole = sum(int(code) << (number.bits * index) for index, code in enumerate(codes[1]))
    assert data[1].tobytes() == whole.to_bytes(number.bytes_for(k), "little")
    np.testing.assert_array_equal(reference.unpack(data, number, k), codes)


@pytest.mark.parametrize("shape", [(1, 1), (130, 5), (256, 8), (3, 90)])
def test_swizzle_equals_torchao_for_each_matrix(shape):
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    plain = np.random.default_rng(0).integers(1, 256, (2, *shape), dtype=np.uint8)
    flat = reference.swizzle_scales(plain)
    np.testing.assert_array_equal(flat, [utils.to_blocked(torch.from_numpy(matrix)).numpy() for matrix in plain])
    np.testing.assert_array_equal(reference.unswizzle_scales(flat, *shape), plain)


@each(TORCHAO_DTYPES)
@pytest.mark.parametrize("rounding", SCALE_ROUNDINGS)
def test_mx_equals_torchao_at_every_bf16_maximum(number, rounding):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    fractions = np.random.default_rng(0).uniform(-1, 1, (0x7F80, 16)).astype(np.float32)
    fractions[:, 0] = 1
    x = torch.from_numpy(EVERY_BF16[:0x7F80, None] * fractions).bfloat16()
    scale, data = map(raw, mx.to_mx(x, TORCHAO_DTYPES[number], 16, mx.ScaleCalculationMode[rounding.upper()]))
    q = reference.quantize(x.float().numpy(), Format(number, E8M0, 1, 16), scale_rounding=rounding)
    np.testing.assert_array_equal(q.scale, scale)
    ours = reference.unpack(q.data, number, 16) if number.bits == 6 else q.data
    # torchao mishandles scale byte 0, and under `even` takes a maximum that rounds up to 2^128 for Inf.
    comparable = (scale[:, 0] > 0) & (scale[:, 0] < 255)
    np.testing.assert_array_equal(ours[comparable], data[comparable])


@seeded
@given(seeds, st.sampled_from([None, 1.0, 0.0137, 300.0]), st.booleans())
def test_nvfp4_equals_torchao(seed, outer, from_bf16):
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = torch.from_numpy(spread(seed, (32, 64)))
    x = x.bfloat16().float() if from_bf16 else x
    x[0, :16] = 0
    given_scale = nv.per_tensor_amax_to_scale(x.abs().max()) if outer is None else torch.tensor(outer)
    scale, data = nv.nvfp4_quantize(x, 16, given_scale)
    q = reference.quantize(x.numpy(), "nvfp4", global_scale=outer)
    assert q.global_scale == given_scale.numpy()
    np.testing.assert_array_equal(q.scale, raw(scale))
    np.testing.assert_array_equal(q.data, raw(data))


@seeded
@given(
    st.sampled_from([f for f in FORMATS if f.element in ML_DTYPES]),
    st.sampled_from([1, 3, 130]),
    st.integers(1, 200),
    seeds,
)
def test_every_format_follows_its_rule_group_by_group(format, rows, k, seed):
    x = spread(seed, (2, rows, k))
    q = reference.quantize(x, format)
    values, one, top = reference.dequantize(q), np.float32(1), np.float32(format.element.max)
    # The last group of the second matrix, which is the ragged one.
    row, column = (count - 1 for count in format.scale_shape(rows, k))
    group = np.s_[1, row * format.group_rows :, column * format.group_k :]
    amax = np.abs(x[group]).max()
    if format.scale == E8M0:
        scale = 2.0 ** (np.floor(np.log2(float(amax))) - format.element.emax)
        multiplier = np.float32(1 / scale)
    elif format.scale == FP32:
        scale, multiplier = float(amax / top), one / (amax / top)
    else:
        outer = np.abs(x).max() / (448 * top)
        block = np.float32(ml_dtypes.float8_e4m3fn(np.clip(amax / top / outer, 2.0**-6, 448)))
        scale, multiplier = float(block) * float(outer), one / outer / block
    codes = np.clip(x[group] * multiplier, -top, top).astype(ML_DTYPES[format.element])
    np.testing.assert_array_equal(values[group], codes.astype(np.float64) * scale)


def test_ties_go_to_even():
    q = reference.quantize([[6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]], "mxfp4")
    assert reference.dequantize(q).tolist() == [[6, 0, 1, 1, 2, 2, 4, 4]]


def test_scale_byte_zero_is_a_scale_like_any_other():
    x = np.float32([[6, -0.5, 3]]) * np.float32(2.0**-127)
    for rounding in ("floor", "rceil"):
        q = reference.quantize(x, "mxfp4", scale_rounding=rounding)
        assert q.scale.item() == 0
        np.testing.assert_array_equal(reference.dequantize(q), x)


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_nan_and_inf_spoil_their_group_and_no_other(special):
    for format in FORMATS:
        x = np.ones((2, 2, 160), np.float32)
        x[0, 0, 3] = special
        q = reference.quantize(x, format)
        spoilt = np.zeros(x.shape, bool)
        spoilt[0, : format.group_rows or None, : format.group_k or None] = True
        np.testing.assert_allclose(reference.dequantize(q), np.where(spoilt, np.nan, 1), rtol=1e-6, err_msg=format.name)
        assert not reference.unpack(q.data, format.element, 160)[spoilt].any()


@pytest.mark.parametrize("size", [0, 1e-45, 1e-38, 1e-33, 3e38])
def test_zeros_and_extremes_stay_finite(size):
    for format in FORMATS:
        q = reference.quantize(np.float32([[size, 0] * 16, [0] * 32]), format)
        values = reference.dequantize(q)
        assert np.isfinite(values).all() and not values[1].any() and not values[:, 1::2].any(), format.name
        assert q.global_scale is None or 0 < 1 / q.global_scale < np.inf


def test_global_scales_for_a_stack():
    x = spread(0, (3, 4, 32))
    assert reference.quantize(x, "nvfp4").global_scale.shape == ()
    stacked = reference.dequantize(reference.quantize(x, "nvfp4", global_scale="per_matrix"))
    np.testing.assert_array_equal(stacked, [reference.dequantize(reference.quantize(m, "nvfp4")) for m in x])


@pytest.mark.parametrize("shape", [(0, 256), (4, 0), (0, 4, 32)])
def test_empty(shape):
    for format in FORMATS:
        assert reference.dequantize(reference.quantize(np.zeros(shape), format)).shape == shape


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("nvfp4", {"scale_rounding": "floor"}),
        ("mxfp8", {"scale_rounding": "up"}),
        ("mxfp8", {"global_scale": 1.0}),
        ("nvfp4", {"global_scale": [1.0, 2.0, 3.0]}),
    ],
)
def test_options_that_cannot_apply_are_refused(format, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        reference.quantize(np.ones((2, 32)), format, **options)
