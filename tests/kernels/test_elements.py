"""Every entry of `ELEMENTS` decodes and encodes as its bit fields say, on every target."""

import jinja2
import ml_dtypes
import numpy as np
import pytest
import torch

import mxgen
from mxgen import ArgumentError, reference
from mxgen.codegen.render import _environment
from mxgen.formats import BF16, ELEMENTS, FP16, FP32, Number, checked_element
from mxgen.ops.dispatch import Runner, device_for, pointer_to
from mxgen.ops.qtensor import to_reference
from mxgen.plan.program import Program
from mxgen.targets import FP8_TYPES, NARROW_TYPES
from tests.support.casting import (
    assert_same_bytes,
    check_dequantize,
    check_quantize,
    poisoned_outputs,  # noqa: F401
    sample,
)
from tests.support.multiplying import check_gaussian, one_config_per_family
from tests.support.watching import running
from tests.unit.test_reference import ML_DTYPES

each_element = pytest.mark.parametrize("element", ELEMENTS.values(), ids=ELEMENTS)

# Types that are not elements, for the branches of the macros that no element takes yet.
MADE_UP = (
    Number("e2m5_nan", 2, 5, "nan"),
    Number("e3m4_none", 3, 4, "none"),
    Number("e4m3_ieee", 4, 3, "ieee"),
    Number("e4m1_ieee", 4, 1, "ieee"),
    Number("e2m1_nan", 2, 1, "nan"),
)
PROBED = (*ELEMENTS.values(), *map(checked_element, MADE_UP))

# It uses the macros as any kernel would, with nothing of the casts. Each thread converts one input for each type.
PROBE = """{% extends "base.cu.j2" %}
{% from "elements/decode.cu.j2" import pair_to, value with context %}
{% from "elements/encode.cu.j2" import code with context %}
{% block summary %}Converts to and from each type.{% endblock %}
{% block grid %}one thread for each input{% endblock %}
{% block definitions %}
{% for number in plan %}
{{ pair_to(number, FP16) }}
{{ pair_to(number, BF16) }}
{{ value(number) }}
{{ code(number) }}
{% endfor %}
{% endblock %}
{% block body %}
    await_earlier_kernels();
    const u32 i = blockIdx.x * THREADS + threadIdx.x;
{% for number in plan %}
    {
        const u32* in = p.in + ({{ loop.index0 }} * p.count + i) * 2;
        u32* out = p.out + ({{ loop.index0 }} * p.count + i) * 4;
        out[0] = {{ number.name }}_pair_to_fp16(in[0]);
        out[1] = {{ number.name }}_pair_to_bf16(in[0]);
        out[2] = __float_as_uint({{ number.name }}_value(in[0] % {{ 2 ** number.bits }}));
        out[3] = {{ number.name }}_code(__uint_as_float(in[1])) % {{ 2 ** number.bits }};
    }
{% endfor %}
{% endblock %}
"""
PROBE_INPUTS = 2048


@pytest.fixture
def probe(every_device, monkeypatch):
    """Runs PROBE: (types, inputs, 2) words in, and (types, inputs, 4) out."""
    environment = _environment()
    loader = jinja2.ChoiceLoader([environment.loader, jinja2.DictLoader({"probe": PROBE})])
    monkeypatch.setattr(environment, "loader", loader)

    def run(words):
        inputs = torch.from_numpy(words.view(np.int32)).to(every_device)
        out, device = inputs.new_zeros(*words.shape[:2], 4), device_for(every_device)
        args = {"in": pointer_to("in", inputs).to("const u32"), "out": pointer_to("out", out).to("u32")}
        program = Program(device.machine)
        program.launch("probe", "probe", PROBED, args | {"count": PROBE_INPUTS}, grid=PROBE_INPUTS // 128, threads=128)
        Runner(device, every_device, program, ["in", "out"])(inputs.data_ptr(), out.data_ptr())
        return out.cpu().numpy().view(np.uint32)

    return run


def ties(number):
    """Each code's value, each midpoint, and their fp32 neighbours, with both signs."""
    exact = reference.decode(np.arange(number.max_code + 1), number).astype(np.float32)
    points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])
    return np.concatenate([points, -points])


def assert_same_values(got, expected, what):
    """Zeros must agree in sign. Any NaN is as good as another."""
    got, expected = (np.where(np.isnan(each), np.nan, each).astype(np.float64) for each in (got, expected))
    assert_same_bytes(got, expected, what)


def test_every_code_decodes_and_every_tie_rounds(probe):
    index = np.arange(PROBE_INPUTS)
    words, inputs = np.zeros((len(PROBED), PROBE_INPUTS, 2), np.uint32), []
    for row, number in zip(words, PROBED, strict=True):
        # Each code stands in both halves of a pair, beside several others.
        pairs = np.stack([index, index * 5 + (index >> number.bits) * 9], axis=1) % 2**number.bits
        points = np.concatenate([ties(number), np.float32([np.nan, np.inf, -np.inf, 2 * number.max, -3e38])])
        assert len(points) <= PROBE_INPUTS
        points = np.resize(points, PROBE_INPUTS)
        row[:, 0], row[:, 1] = pairs[:, 0] | pairs[:, 1] << number.bits, points.view(np.uint32)
        inputs.append((reference.decode(pairs, number), points))

    for number, (values, points), out in zip(PROBED, inputs, probe(words), strict=True):
        halves = out.view(np.uint16)
        assert_same_values(reference.decode(halves[:, 0:2], FP16), values, f"{number.name} as fp16")
        assert_same_values(reference.decode(halves[:, 2:4], BF16), values, f"{number.name} as bf16")
        assert_same_values(reference.decode(out[:, 2], FP32), values[:, 0], f"{number.name} as fp32")
        assert_same_bytes(out[:, 3], reference.encode(points, number).astype(np.uint32), f"{number.name} codes")


@each_element
def test_every_code_and_tie_on_every_target(every_device, element):
    """Each code's value, each midpoint, and their fp32 neighbours, in groups whose scale is 1."""
    sweep = np.linspace(0, 1.999, 99, dtype="f") * 2**element.emax
    sweep = np.concatenate([sweep, np.nextafter(sweep, np.inf), np.nextafter(sweep, -np.inf)])
    points = np.concatenate([ties(element), sweep, -sweep])
    x = np.resize(points, (len(points) // 31 + 1, 31))
    x = np.concatenate([x, np.full((len(x), 1), element.max, np.float32)], axis=1)
    q = check_quantize(torch.from_numpy(x).to(every_device), f"{element.name}_e8m0_32")
    assert (to_reference(q).scale == 127).all()


@each_element
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_dequantize_gives_every_code(device, element, dtype):
    codes = np.arange(256)[None] % 2**element.bits
    data = torch.from_numpy(reference.pack(codes, element)).to(device)
    q = mxgen.QTensor(data, torch.ones(1, 1, device=device), f"{element.name}_fp32_row")
    got = mxgen.dequantize(q, dtype=dtype).cpu().double().numpy()
    assert_same_values(got, reference.decode(codes, element), element.name)


@each_element
def test_bf16_is_rounded_as_fp32_is(device, element):
    """Every bf16 from below the smallest step up to saturation, under a scale of 1. Narrow types round it in pairs."""
    ends = (BF16.code_of(2.0**exponent) for exponent in (element.tiny_exponent - 2, element.emax + 1))
    points = reference.decode(np.arange(*ends), BF16)
    x = np.resize(np.concatenate([points, -points]), (2 * len(points) // 31 + 1, 31))
    x = np.concatenate([x, np.full((len(x), 1), element.max)], axis=1)
    check_quantize(torch.from_numpy(x).to(device, torch.bfloat16), f"{element.name}_e8m0_32")


@each_element
@pytest.mark.parametrize(
    ("scaling", "options"),
    [("e8m0_16", {"scale_rounding": "rceil"}), ("e4m3_16", {"global_scale": 0.37, "seed": 3}), ("fp32_16", {})],
    ids=["e8m0", "e4m3", "fp32"],
)
def test_scales_at_both_ends_of_fp32(device, element, scaling, options):
    exponents = np.array([-128, -127, -126, -125, -124, 0, 126 - element.emax, 127 - element.emax]) + element.emax
    amax = np.random.default_rng(0).uniform(1, 1.999, (8, 128, 1)) * 2.0 ** exponents[:, None, None]
    x = torch.from_numpy((amax * np.linspace(-1, 0.9, 16)).astype(np.float32).reshape(64, -1))
    x = torch.cat([x, sample((8, 256), torch.float32, specials=True)])
    check_quantize(x.to(device), f"{element.name}_{scaling}", "plain", **options)


@each_element
def test_a_cast_on_the_cpu_comes_back(element):
    x = sample((4, 64), torch.float32)
    back = check_dequantize(check_quantize(x, f"{element.name}_fp32_row"), torch.float32)
    half_step = 2.0 ** (element.emax - element.mantissa_bits - 1) / element.max
    assert ((back - x).abs() <= 1.001 * half_step * x.abs().amax(1, keepdim=True)).all()


@each_element
def test_the_bit_fields_agree_with_ml_dtypes(element):
    """tests/unit/test_reference.py compares every code and every tie."""
    if element not in ML_DTYPES:
        pytest.skip("ml_dtypes does not have it")
    info = ml_dtypes.finfo(ML_DTYPES[element])
    assert (element.max, 2.0**element.emin) == (float(info.max), float(info.smallest_normal))
    assert 2.0**element.tiny_exponent == float(info.smallest_subnormal)
    assert element.code_of(element.max) == np.array(info.max).view(np.uint8) == element.max_code


def test_e3m4_is_that_of_ml_dtypes():
    assert ML_DTYPES[ELEMENTS["e3m4"]] is ml_dtypes.float8_e3m4 and ELEMENTS["e3m4"].max == 15.5


@pytest.mark.parametrize(
    ("number", "reason"),
    [
        (Number("e2m2", 2, 2, "none"), "4, 6 or 8 bits"),
        (Number("ue4m4", 4, 4, "none", signed=False), "a sign"),
        (Number("e3m0", 3, 0, "none"), "one of mantissa"),
        (Number("e1m2", 1, 2, "none"), "at least 4"),
        (Number("e2m5", 2, 5, "ieee"), "at least 4"),
        (Number("e5m2", 5, 2, "nan"), "fp16 holds"),
        (Number("e6m1", 6, 1, "ieee"), "fp16 holds"),
        (Number("e4m3", 4, 3, "fnuz"), "specials of"),
    ],
)
def test_a_type_that_the_kernels_cannot_serve_is_refused(number, reason):
    with pytest.raises(ArgumentError, match=f"element: got .*{number.name}.* expected .*{reason}"):
        checked_element(number)


@pytest.mark.parametrize(
    "element", [each for each in ELEMENTS.values() if each not in FP8_TYPES + NARROW_TYPES], ids=lambda e: e.name
)
@pytest.mark.parametrize(
    ("a", "w", "precision"),
    [("bf16", "{}_e8m0_32", "exact"), ("{}_e8m0_32", "mxfp8", "fast"), ("{}_fp32_row", "{}_fp32_128", "fast_accum")],
)
def test_every_family_multiplies_an_element_that_no_tensor_core_takes(every_device, element, a, w, precision):
    """Its bytes must never be taken for another type's. The other elements are in test_matmul.py."""
    a, w = a.format(element.name), w.format(element.name)
    for config in one_config_per_family(every_device, a, w, precision=precision):
        with running(config):
            check_gaussian(every_device, a, w, 5, 40, 288, precision=precision)
