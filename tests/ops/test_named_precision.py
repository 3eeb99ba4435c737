"""`precision=` in the functions for one format."""

from functools import partial

import pytest
import torch

import mxgen
from mxgen.formats import PRECISIONS
from mxgen.ops.gemm import call as matmul_call
from tests.support.multiplying import HAS_GPU, assert_within_bound, gaussian, offsets, placed, same_bits

M, N, K = 19, 40, 256


def mx_fp8(a, w):
    return partial(mxgen.mx_fp8_bf16, a.data, w.data.T, a.scale, w.scale)


def fp4(a, w):
    return partial(mxgen.f4f4bf16, a.data, w.data, a.scale, w.scale, None, a.global_scale * w.global_scale)


def fp4_groups(a, w):
    tensors = a.data, w.data[None].mT, a.scale, w.scale, offsets([M], a.device), None, a.global_scale * w.global_scale
    return partial(mxgen.f4f4bf16_grouped_mm, *tensors)


@pytest.fixture(params=[(mx_fp8, "mxfp8"), (fp4, "nvfp4"), (fp4_groups, "nvfp4")], ids=lambda each: each[0].__name__)
def case(request, device):
    """A call that lacks only its precision, and its operands as the reference takes them."""
    bind, format = request.param
    a, w = gaussian(format, M, K), gaussian(format, N, K, seed=1)
    return bind(placed(a, device, "swizzled"), placed(w, device, "swizzled")), a, w


def test_each_precision_reaches_the_planner_and_keeps_its_bound(case, monkeypatch):
    (call, a, w), planned, load = case, [], matmul_call.load

    def watched(device, place, problem, *rest):
        planned.append(problem.precision)
        return load(device, place, problem, *rest)

    monkeypatch.setattr(matmul_call, "load", watched)
    matmul_call.PREPARED.clear()
    default = call()
    for precision in PRECISIONS:
        assert_within_bound(call(precision=precision), a, w, dtype=torch.bfloat16, precision=precision)
    assert planned == list(PRECISIONS) and same_bits(default, call(precision="exact"))


def test_a_compiled_graph_keeps_the_precision(case, monkeypatch):
    (call, *_), planned, load = case, [], matmul_call.load
    expected = {precision: call(precision=precision) for precision in ("exact", "fp8")}
    monkeypatch.setattr(matmul_call, "load", lambda *given: planned.append(given[2].precision) or load(*given))
    matmul_call.PREPARED.clear()
    torch._dynamo.reset()
    compiled = torch.compile(call.func, backend="inductor" if HAS_GPU else "aot_eager", fullgraph=True)
    for precision, eager in expected.items():
        assert same_bits(compiled(*call.args, precision=precision), eager)
    assert planned == list(expected)


@pytest.mark.parametrize("precision", ["quick", None, ["fast"]], ids=str)
def test_a_bad_precision_is_named(case, precision):
    with pytest.raises(mxgen.ArgumentError, match=r"precision: got .+, expected one of exact, fast_accum, fast, fp8"):
        case[0](precision=precision)
