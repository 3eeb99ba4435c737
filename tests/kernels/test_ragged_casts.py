"""The kernels for large casts whose rows start anywhere, against the reference."""

import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.formats import PRESETS
from tests.support.casting import (
    ON_GPU,
    assert_cast_of,
    check_both,
    check_dequantize,
    check_quantize,
    floats,
    layout_for,
    poisoned_outputs,  # noqa: F401
    sample,
)
from tests.support.watching import watching

ALL = [*PRESETS, "int4_g32_zp", "int8_row_zp", "e2m1_e4m3_row", "e3m2_e8m0_256"]


@pytest.fixture
def ragged(device, monkeypatch):
    """The device, with small casts planned as large ones are."""
    for planner in ("quantize", "dequantize"):
        monkeypatch.setattr(f"mxgen.plan.cast.{planner}.RAGGED_FROM", 0)
    with watching() as launches:
        yield device
    assert any("ragged" in launch.kernel.name for launch in launches)


def shifted(shape, device, by=0, dtype=torch.bfloat16):
    """With NaN between its rows and around them, which a cast that used its neighbours would show."""
    around = torch.full((*shape[:-1], shape[-1] + by), torch.nan, dtype=dtype, device=device)
    around[..., by:] = sample(shape, dtype, seed=by)
    return around[..., by:]


@pytest.mark.parametrize(
    ("format", "shape", "expected"),
    [
        ("mxfp8", (64, 2056), True),
        ("mxfp8", (63, 2056), False),
        ("mxfp8", (64, 2112), False),
        ("mxfp6_e2m3", (64, 2112), True),
        ("mxfp6_e2m3", (64, 3072), False),
    ],
)
def test_they_serve_large_casts_with_unaligned_rows_or_much_to_skip(device, format, shape, expected):
    with watching() as launches:
        check_quantize(sample(shape).to(device), format, "plain")
    assert ["ragged" in launch.kernel.name for launch in launches] == [expected]


@pytest.mark.parametrize("format", ALL if ON_GPU else ["mxfp8", "mxfp6_e2m3", "int4_g32_zp"])
def test_rows_that_start_and_end_anywhere(ragged, format):
    for k in (1, 5, 31, 113, 127, 129, 143, 257, 511, 513, 521, 2051):
        check_dequantize(check_quantize(sample((17, k), seed=k, specials=True).to(ragged), format))
    for by in (1, 2, 4, 7):
        check_quantize(shifted((2, 9, 160 + by // 4), ragged, by), format)
    check_quantize(shifted((1, 600), ragged, 3), format)


@pytest.mark.parametrize("format", ALL if ON_GPU else ["nvfp4"])
def test_both_ways(ragged, format):
    with watching() as launches:
        check_both(sample((259, 141), specials=True).to(ragged), format)
    binary = compile_source(render(launches[-1].kernel), launches[-1].kernel.target.arch)
    assert (binary.spill_bytes, binary.stack_bytes) == (0, 0)
    check_both(shifted((2, 128, 128), ragged, 3), format)


@pytest.mark.parametrize("format", ALL if ON_GPU else ["mxfp6_e3m2"])
def test_column_wise_from_aligned_columns(ragged, format):
    for x in (sample((259, 136)).to(ragged), sample((37, 80)).to(ragged)[:, ::2]):
        check_quantize(x.T, format)


@pytest.mark.parametrize("format", ALL if ON_GPU else ["fp8_row"])
def test_fp32(ragged, format):
    for k, by in ((3, 0), (77, 0), (258, 1), (8203, 2)):
        check_dequantize(check_quantize(shifted((5, k), ragged, by, torch.float32), format), torch.float32)
    if ON_GPU:
        check_both(shifted((130, 259), ragged, 2, torch.float32), format)


@pytest.mark.parametrize("format", [name for name in ALL if "128x128" not in name] if ON_GPU else ["mxfp8"])
def test_prologues(ragged, format):
    layout = layout_for(format)
    for k in (77, 1033, 16391):
        x, weight = shifted((3, k), ragged, 3), shifted((k,), ragged, k % 2)
        q = mxgen.rmsnorm_quantize(x, weight, format, eps=1e-5, scale_layout=layout)
        assert_cast_of(q, reference.rmsnorm(floats(x), floats(weight), 1e-5))
        for up in (shifted((3, k), ragged), shifted((3, 2 * k), ragged)[:, ::2]):
            q = mxgen.swiglu_quantize(x, up, format, scale_layout=layout)
            assert_cast_of(q, reference.swiglu(floats(x), floats(up)))
