"""The matmul error bound holds for a bit-level model of the tensor cores, is nearly reached, and catches faults."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mxgen import reference
from mxgen.formats import BF16, E2M1, E4M3, E5M2, FP16, FP32, PRESETS, get_format
from mxgen.reference import Quantized, check_matmul, dequantize, error_bound, matmul, quantize
from mxgen.reference.codes import nearest
from tests.support.shifting import shifted

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)
cases = {
    "kind": st.sampled_from(["normal", "positive", "outliers", "sparse"]),
    "k": st.sampled_from([16, 100, 256, 640]),
    "seed": st.integers(0, 2**32 - 1),
}


def sample(kind, k, seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((2, 6, k))
    if kind == "outliers":
        x *= np.where(rng.random(x.shape) < 0.01, 30000, 1)
    if kind == "sparse":
        x *= (rng.random(x.shape) < 0.1) * 2.0 ** rng.integers(-9, 9, x.shape)
    return np.abs(x) if kind == "positive" else x


def exponents(x, lowest=-999):
    return np.where(x == 0, -999, np.maximum(np.frexp(x)[1] - 1, lowest))


def cut(x, exponent):
    return np.ldexp(np.trunc(np.ldexp(x, -exponent)), exponent)


def tensor_core(a, w, width, bits, lowest):
    """Adds `width` products at a time to the sum, all cut to `bits` below the largest exponent."""
    total = np.zeros((len(a), len(w)))
    for start in range(0, a.shape[1], width):
        left, right = a[:, None, start : start + width], w[None, :, start : start + width]
        top = np.maximum((exponents(left, lowest) + exponents(right, lowest)).max(-1), exponents(total))
        total = cut(left * right, top[..., None] - bits).sum(-1) + cut(total, top - bits)
        total = cut(total, exponents(total) - min(bits, 23))
    return total


def in_runs(a, w, run, core, factor=lambda start: 1):
    total = np.zeros((len(a), len(w)), np.float32)
    for start in range(0, a.shape[1], run):
        total += tensor_core(a[:, start : start + run], w[:, start : start + run], *core).astype("f4") * factor(start)
    return total


def codes_of(q):
    return reference.decode(reference.unpack(q.data, q.format.element, q.k), q.format.element)


def from_codes(values, format, scale, global_scale=None):
    format, values = get_format(format), np.asarray(values, np.float64)
    shape = format.scale_shape(*values.shape)
    scale = np.broadcast_to(np.float32(scale) if format.scale == FP32 else reference.encode(scale, format.scale), shape)
    data = reference.pack(reference.encode(values, format.element), format.element)
    return Quantized(data, scale, format, values.shape[1], global_scale)


@seeded
@given(st.sampled_from(["bf16", "mxfp8", "mxfp6_e2m3", "mxfp4"]), st.sampled_from([32, 256, 4096]), *cases.values())
def test_holds_on_16_bit_tensor_cores(format, split, kind, k, seed):
    a, w = (quantize(x, format) for x in sample(kind, k, seed))
    got = in_runs(dequantize(a), dequantize(w), split, (8, 24, -126))
    assert check_matmul(got, a, w, out=FP32) is None
    assert (np.abs(got - matmul(a, w)) <= error_bound(a, w, out=FP32)).all()


@seeded
@given(
    st.sampled_from(["fp8_row", "fp8_1x128", "e4m3_fp32_32", "e5m2_fp32_row"]),
    st.sampled_from([("exact", 128), ("exact", 64), ("fast_accum", 4096), ("fast_accum", 256)]),
    *cases.values(),
)
def test_holds_on_fp8_tensor_cores(format, mode, kind, k, seed):
    a, w = (quantize(x, format) for x in sample(kind, k, seed))
    (precision, run), group = mode, a.format.group_k or 4096

    def factor(start):
        return np.outer(a.scale[:, start // group], w.scale[:, start // group])

    got = in_runs(codes_of(a), codes_of(w), min(run, group), (16, 13, 1 - a.format.element.bias), factor)
    assert check_matmul(got, a, w, out=FP32, precision=precision) is None
    assert (np.abs(got - matmul(a, w)) <= error_bound(a, w, out=FP32, precision=precision)).all()


@seeded
@given(st.sampled_from([name for name in PRESETS if name.startswith("mxfp")]), st.booleans(), *cases.values())
def test_holds_for_shifted_rows(format, stays, kind, k, seed):
    a, w = (quantize(x, format) for x in sample(kind, k, seed))
    (left, left_factor), (right, right_factor) = shifted(a), shifted(w)
    precision = "exact" if a.format.element == E2M1 and not stays else "fast"
    got = in_runs(left, right, 4096 if stays else 128, (32, 13, -14 if a.format.element == E5M2 else -6))
    got = got * left_factor * right_factor.T
    if a.format.element == E2M1:  # rows that do not shift exactly take the other route
        lossy_a, lossy_w = (left * left_factor != dequantize(a)).any(1), (right * right_factor != dequantize(w)).any(1)
        got = np.where(lossy_a[:, None] | lossy_w, matmul(a, w).astype(np.float32), got)
    assert check_matmul(got, a, w, out=FP32, precision=precision) is None


ROUNDED = ["nvfp4", "mxfp4", "mxfp8", "e2m3_e4m3_32", "e4m3_e4m3_16", "e4m3_fp32_16", "e3m2_fp32_128"]


@seeded
@given(st.sampled_from(ROUNDED), st.sampled_from([128, 4096]), *cases.values())
def test_holds_for_rows_rounded_to_e4m3(format, run, kind, k, seed):
    a, w = (quantize(x, format) for x in sample(kind, k, seed))
    (left, left_factor), (right, right_factor) = shifted(a), shifted(w)
    got = in_runs(left, right, run, (32, 13, -6)) * left_factor * right_factor.T
    assert check_matmul(got, a, w, out=FP32, precision="fp8") is None
    assert (np.abs(got - matmul(a, w)) <= error_bound(a, w, out=FP32, precision="fp8")).all()


@seeded
@given(st.sampled_from([("nvfp4", "fp8"), ("mxfp4", "exact")]), st.integers(-9, 2), *cases.values())
def test_holds_when_blocks_outside_the_normal_range_are_added_exactly(mode, lower, kind, k, seed):
    (format, precision), (x, y) = mode, sample(kind, k, seed)
    a, w = quantize(x, "fp8_1x128"), quantize(y, format)
    factor = shifted(w)[1] * 2.0**-lower
    scales = np.repeat(reference.decode(w.scale, w.format.scale), w.format.group_k, 1)[:, :k]
    exact = dequantize(w) / factor
    steps = scales * (1 if w.global_scale is None else w.global_scale) / factor
    fits = (steps / 2 >= 2.0**-6) & (steps * 6 <= 448)
    on_cores = in_runs(
        codes_of(a), nearest(exact * fits, E4M3), 128, (32, 13, -6), lambda start: a.scale[:, start // 128, None]
    )
    got = (on_cores + dequantize(a) @ (exact * ~fits).T) * factor.T
    assert check_matmul(got, a, w, out=FP32, precision=precision) is None


def test_a_value_may_round_to_nearest_or_stay_and_nothing_else():
    # 1.5 x 1.125 = 1.6875 lies between 1.625 and 1.75, and ties to the second.
    w, one = from_codes([[1.5] * 16], "nvfp4", 1.125), from_codes(np.eye(1, 16), "fp8_row", 1)
    for got, right in [(1.6875, True), (1.75, True), (1.68, False), (1.625, False), (1.76, False)]:
        assert (check_matmul([[got]], one, w, out=FP32, precision="fp8") is None) == right
    assert check_matmul([[1.75]], one, w, out=FP32, precision="fast") is not None
    assert check_matmul([[1.75]], quantize(np.eye(1, 16), "bf16"), w, out=FP32, precision="fp8") is not None


def test_faults_in_rounding_to_e4m3_are_caught():
    a, w = (quantize(x, "nvfp4") for x in sample("positive", 64, 0))
    (left, left_factor), (right, factor) = shifted(a), shifted(w)
    exact = dequantize(w) / factor
    faults = {
        "truncated": cut(exact, exponents(exact) - 3),
        "saturated": np.minimum(right, 112),
        "flushed": nearest(exact / 2**16, E4M3) * 2**16,
        "a lost block": right * (np.arange(64) >= 16),
        "a block twice too large": right * (1 + (np.arange(64) < 16)),
    }
    for name, values in ({"": right} | faults).items():
        fault = check_matmul((left * left_factor) @ (values * factor).T, a, w, out=FP32, precision="fp8")
        assert bool(fault) == bool(name), name


def test_the_fp8_bound_is_nearly_reached():
    # Each small product falls just short of the step that the large one sets.
    a, w = (from_codes([[256] + [small] * 127], "fp8_row", 1) for small in (3.75, 2))
    error = matmul(a, w) - tensor_core(codes_of(a), codes_of(w), 16, 13, -6)
    assert 0.8 < (error / error_bound(a, w, out=FP32)).item() <= 1


def test_sums_that_stay_in_the_tensor_core_pass_only_when_asked_for():
    a = from_codes([[256] + [1] * 4095], "fp8_row", 1)
    assert check_matmul([[69631 - 127]], a, a, out=FP32) is None
    assert "got 65536, expected 69631" in check_matmul([[65536]], a, a, out=FP32)
    assert check_matmul([[65536]], a, a, out=FP32, precision="fast_accum") is None


@pytest.mark.parametrize("format", ["bf16", "mxfp8", "mxfp6_e3m2", "mxfp4", "nvfp4"])
def test_one_lost_block_in_a_long_row_is_caught(format):
    x, y = np.random.default_rng(0).standard_normal((2, 8, 4096))
    a, w = quantize(x, format), quantize(y, format)
    assert error_bound(a, w, out=FP32).max() < 0.02 * matmul(a, w).std()
    assert check_matmul(dequantize(a)[:, 32:] @ dequantize(w)[:, 32:].T, a, w, out=FP32) is not None


def test_a_zero_row_gives_exactly_the_bias():
    a, w = quantize(np.zeros((1, 64)), "mxfp4"), quantize(np.ones((2, 64)), "mxfp4")
    assert not error_bound(a, w, [1.5, 0], out=BF16).any()
    assert "(0, 1)" in check_matmul([[1.5, 1e-40]], a, w, [1.5, 0], out=FP32)


def test_nan_and_inf_must_stand_where_they_belong():
    a, w = quantize([[np.nan, 1], [-np.inf, 1], [2, 1]], "bf16"), quantize([[1.5, 3]], "mxfp4")
    right = np.array([[np.nan], [-np.inf], [6]])
    assert check_matmul(right, a, w, out=BF16) is None
    for row, wrong in [(0, 0), (0, np.inf), (1, np.inf), (1, np.nan), (1, -3e38), (2, np.nan), (2, np.inf)]:
        got = right.copy()
        got[row] = wrong
        assert f"({row}, 0)" in check_matmul(got, a, w, out=BF16)
    assert "shape" in check_matmul(right.T, a, w, out=BF16)


def test_fp8_outputs_saturate_and_wider_ones_overflow():
    a = quantize([[512.0]], "bf16")
    for out, right, wrong in [(E4M3, 448, np.nan), (E5M2, 57344, np.inf), (FP16, np.inf, 65504)]:
        assert check_matmul([[right]], a, a, out=out) is None
        assert check_matmul([[wrong]], a, a, out=out) is not None


def test_factors_may_underflow_in_fp32_but_opposite_extremes_may_not():
    tiny = from_codes([[448] * 32], "fp8_row", 1.3 * 2.0**-74)
    assert check_matmul(tiny.scale * tiny.scale * np.float32(32 * 448 * 448), tiny, tiny, out=FP32) is None
    small, large = (from_codes([[1] * 32], "mxfp4", 2.0**power) for power in (-127, 127))
    assert error_bound(small, large, out=FP32).item() < 0.01


def test_only_scales_that_meet_in_fp32_may_overflow():
    def bound(format, left, right):
        a, w = from_codes([[0] * 256], format, left), from_codes([[1] * 256], format, right)
        return error_bound(a, w, out=FP32).item()

    assert bound("fp8_row", 2.0**127, 4) == bound("e4m3_e8m0_128", 2.0**127, 4) == np.inf
    assert bound("fp8_row", 2.0**127, 1) == bound("mxfp8", 2.0**127, 4) == 0
    assert bound("fp8_1x128", [2.0**100, 1], [1, 2.0**100]) == 0


def test_a_shifted_row_may_overflow_before_its_factor_is_applied():
    a, w = from_codes([[1] * 16], "fp8_1x128", 2.0**120), from_codes([[1] * 16], "nvfp4", 2.0**-4)
    assert np.isfinite(error_bound(a, w, out=FP32, precision="fast").item())
    assert error_bound(a, w, out=FP32, precision="fp8").item() == np.inf
