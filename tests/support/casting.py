"""Inputs for the cast tests, and the comparison of a cast with the reference."""

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import FP32, Number, get_format
from mxgen.ops import swizzle
from mxgen.ops.cast import dequantize_call, quantize_call
from mxgen.ops.dispatch import PREPARED, allocator
from mxgen.ops.qtensor import to_numpy, to_reference

ON_GPU = torch.cuda.is_available()


def _poisoning(allocate):
    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.is_contiguous():
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    return poisoned


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """Every tensor that a cast allocates starts as 0xFF bytes, so a byte that it fails to write shows."""
    monkeypatch.setattr(torch, "empty", _poisoning(torch.empty))
    for module in (dequantize_call, quantize_call, swizzle):
        monkeypatch.setattr(module, "allocator", lambda *args: _poisoning(allocator(*args)))
    PREPARED.clear()  # prepared calls keep their allocators
    yield
    PREPARED.clear()


def seed_for(format, seed):
    """Only floats round stochastically."""
    return seed if isinstance(get_format(format).element, Number) else None


def layout_for(format):
    return "swizzled" if get_format(format).can_swizzle else "plain"


def sample(shape, dtype=torch.bfloat16, seed=0, specials=False):
    """Values whose size changes from row to row and along each row, so that neighbouring groups differ in scale."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-4, 5, (*shape[:-1], 1))
    values *= 2.0 ** np.resize(np.repeat(rng.integers(-3, 4, 61), 11), shape[-1])
    x = torch.from_numpy(values).to(dtype)
    if specials and x.numel():
        info = torch.finfo(dtype)
        odd = [0.0, -0.0, np.nan, np.inf, -np.inf, info.max, -info.max, info.tiny, info.tiny * info.eps]
        for value in rng.choice(odd, 4):
            start = rng.integers(x.numel())
            x.view(-1)[start : start + rng.choice([1, 40])] = value
    return x


def floats(x):
    return np.atleast_2d(x.detach().float().cpu().numpy())


def assert_same_bytes(got, expected, what):
    assert got.shape == expected.shape, f"{what}: shape {got.shape}, expected {expected.shape}"
    got, expected = (np.ascontiguousarray(each).view(f"u{each.itemsize}") for each in (got, expected))
    wrong = np.argwhere(got != expected)
    if len(wrong):
        at = tuple(wrong[0])
        pytest.fail(f"{what}: {len(wrong)} differ, first at {wrong[0]}: {got[at]:#x}, expected {expected[at]:#x}")


def assert_cast_of(q, values, **options):
    """`q` holds the reference's bytes for the fp32 array `values`, padding included."""
    for name in ("global_scale", "importance"):
        if isinstance(options.get(name), torch.Tensor):
            options[name] = to_numpy(options[name])
    expected = reference.quantize(values, q.format, **options)
    what = f"{q} with {options}"
    if q.scale_layout == "swizzled":
        assert_same_bytes(to_numpy(q.scale), reference.swizzle_scales(expected.scale), f"swizzled scales of {what}")
    got = to_reference(q)
    assert (got.global_scale is None) == (expected.global_scale is None)
    if expected.global_scale is not None:
        assert_same_bytes(got.global_scale, expected.global_scale, f"global scale of {what}")
    assert_same_bytes(got.scale, expected.scale, f"scales of {what}")
    if expected.zero_point is not None:
        assert_same_bytes(got.zero_point, expected.zero_point, f"zero points of {what}")
    assert_same_bytes(got.data, expected.data, f"codes of {what}")


def check_quantize(x, format, scale_layout=None, **options):
    q = mxgen.quantize(x, format, scale_layout=scale_layout or layout_for(format), **options)
    assert q.shape == x.shape
    assert_cast_of(q, floats(x), **options)
    return q


def check_both(x, format, scale_layout=None, **options):
    q, transposed = mxgen.quantize_both(x, format, scale_layout=scale_layout or layout_for(format), **options)
    assert_cast_of(q, floats(x), **options | {"hadamard": None})
    assert_cast_of(transposed, floats(x).mT, **options)
    return q, transposed


def check_dequantize(q, dtype=torch.bfloat16):
    got = mxgen.dequantize(q, dtype=dtype).cpu()
    with np.errstate(over="ignore"):
        exact = reference.dequantize(to_reference(q))
        expected = torch.from_numpy(exact.astype(np.float32)).to(dtype).reshape(q.shape)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    return got


def nan_scales(q):
    scale, number = to_reference(q).scale, get_format(q.format).scale
    return np.isnan(scale if number == FP32 else reference.decode(scale, number))
