"""QTensor: wrapping stored bytes, slicing, and exchange with torchao."""

import pytest
import torch

import mxgen
from mxgen import QTensor
from mxgen.formats import PRESETS
from mxgen.ops.qtensor import to_numpy
from tests.support.casting import assert_cast_of, floats, layout_for, sample


def raw(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=torch.uint8 if dtype.itemsize == 1 else dtype).view(dtype)


def values(q):
    return mxgen.dequantize(q, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float4_e2m1fn_x2])
def test_wraps_bytes_without_a_copy(dtype):
    data, scale = raw(3, 32, dtype=dtype), raw(2, 3, dtype=torch.int8).T
    q = QTensor(data, scale, "e2m1_e8m0_32")
    assert (q.format, q.shape, q.data.dtype, q.scale.dtype) == ("mxfp4", (3, 64), torch.uint8, torch.float8_e8m0fnu)
    assert (q.data.data_ptr(), q.scale.data_ptr(), q.scale.stride()) == (data.data_ptr(), scale.data_ptr(), (1, 3))
    assert repr(q) == "QTensor(mxfp4, shape (3, 64), plain scales, cpu)"


def test_accepted_shapes():
    assert QTensor(raw(3, 32), raw(32, 16), "mxfp8", scale_layout="swizzled").shape == (3, 32)
    assert QTensor(raw(3, 32), torch.ones(3), "fp8_row").scale.shape == (3, 1)
    assert QTensor(raw(2, 3, 32), torch.ones(()), "fp8_tensor").scale.shape == (2, 1, 1)
    assert QTensor(raw(3, 3), raw(3, 1), "mxfp6_e2m3", k=3).shape == (3, 3)
    assert QTensor(raw(3, 8), raw(3, 1), "nvfp4", global_scale=0.5).to("meta").global_scale.is_meta


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": raw(3, 16, dtype=torch.float8_e4m3fn)}, "data: got torch.float8_e4m3fn, expected torch.uint8"),
        ({"data": [1]}, "data: got list"),
        ({"scale": raw(3, 2, dtype=torch.float8_e8m0fnu)}, "scale: got torch.float8_e8m0fnu"),
        ({"scale": raw(2, 3)}, r"scale: got shape \(2, 3\).*expected shape \(3, 2\)"),
        ({"scale": raw(3, 2).to("meta")}, "scale: got a tensor on meta"),
        ({"scale_layout": "swizzled"}, "expected 512 contiguous"),
        ({"scale_layout": "tiled"}, "scale_layout: got 'tiled'"),
        ({"format": "bf16"}, "format: got 'bf16'"),
        ({"global_scale": torch.ones(3)}, r"global_scale: got shape \(3,\)"),
        ({"global_scale": torch.ones(1).double()}, "global_scale: got torch.float64"),
        ({"k": 30}, "k: got 30"),
    ],
)
def test_refuses(change, message):
    with pytest.raises(mxgen.MxgenError, match=message):
        QTensor(**{"data": raw(3, 16), "scale": raw(3, 2), "format": "nvfp4"} | change)


@pytest.mark.parametrize("format", PRESETS)
def test_slices_hold_the_same_values(format):
    x = sample((2, 260, 300))
    outer = sample((2, 260, 1), torch.float32).abs() + 0.01 if format == "nvfp4" else None
    for layout in {"plain", layout_for(format)}:
        q = mxgen.quantize(x, format, scale_layout=layout, global_scale=outer)
        whole, s = values(q), slice
        for index in (-1, s(1, 2), (0, s(128, 256)), (..., s(128, None)), (1, s(256, None), s(256)), (0, s(260, None))):
            part = q[index]
            assert torch.equal(values(part), whole[index]), index
            assert part.data.untyped_storage().data_ptr() == q.data.untyped_storage().data_ptr()


def test_sliced_swizzled_scales_have_clean_padding():
    x = sample((200, 96))
    q = mxgen.quantize(x, "mxfp4", scale_layout="swizzled")
    for index in ((slice(0, 100),), (slice(3, 150), slice(32, 64))):
        assert_cast_of(q[index], floats(x[index]))
    assert q[128:].scale.data_ptr() == q.scale.data_ptr() + 512


def test_a_stack_iterates_with_its_global_scales():
    x = sample((3, 4, 32))
    for matrix, part in zip(x, mxgen.quantize(x, "nvfp4", global_scale="per_matrix"), strict=True):
        assert_cast_of(part, floats(matrix))


@pytest.mark.parametrize("index", [(..., slice(16, 64)), slice(0, 4, 2), 0, (..., 0), (slice(1),) * 3, None])
def test_refuses_a_cut_through_a_group(index):
    with pytest.raises(mxgen.MxgenError, match="index: got"):
        mxgen.quantize(sample((4, 64)), "mxfp8")[index]


@pytest.mark.parametrize("layout", ["plain", "swizzled"])
@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "nvfp4"])
def test_to_torchao_and_back(format, layout):
    pytest.importorskip("torchao", "0.18" if format == "nvfp4" else None)
    q = mxgen.quantize(sample((130, 160)), format, scale_layout=layout)
    theirs = q.to_torchao()
    # torchao rounds the product of NVFP4's two scales first.
    torch.testing.assert_close(theirs.dequantize(torch.float32), values(q), rtol=2.0**-22 * (format == "nvfp4"), atol=0)
    back = QTensor.from_torchao(theirs)
    assert (back.format, back.scale_layout) == (format, layout) and torch.equal(values(back), values(q))
    assert back.scale.data_ptr() == q.scale.data_ptr()
    assert (back.data.data_ptr() == q.data.data_ptr()) == ("fp6" not in format)


def test_from_torchao_casts():
    pytest.importorskip("torchao")
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    x = sample((64, 64))
    theirs = MXTensor.to_mx(x, "fp6_e3m2", 32, is_swizzled_scales=True)
    assert (to_numpy(QTensor.from_torchao(theirs).data) == to_numpy(mxgen.quantize(x, "mxfp6_e3m2").data)).all()
    stack = mxgen.quantize(sample((2, 4, 32)), "nvfp4", global_scale="per_matrix")
    assert torch.equal(values(QTensor.from_torchao(stack.to_torchao())), values(stack))
    with pytest.raises(mxgen.ArgumentError, match="transposed"):
        QTensor.from_torchao(MXTensor.to_mx(x, torch.float8_e4m3fn, 32).t())
    with pytest.raises(mxgen.ArgumentError, match="expected NVFP4"):
        mxgen.quantize(x, "fp8_row").to_torchao()


def test_torchao_stands_in_only_for_a_wide_dtype():
    pytest.importorskip("torchao")
    with pytest.raises(mxgen.ArgumentTypeError, match=r"dtype: got torch\.int8"):
        mxgen.quantize(torch.ones(4, 32), "mxfp8").to_torchao(dtype=torch.int8)
