"""The matmul functions as Python sees them: torch's layouts, outputs, warm calls and messages."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType, SwizzleType

import mxgen
from mxgen import reference
from mxgen.ops import dispatch
from mxgen.ops.gemm import call as matmul_call
from tests.support.multiplying import (
    RECIPES,
    Guarded,
    assert_exact,
    integer_bias,
    integers,
    offsets,
    placed,
    relaid,
    stored,
    torch_arguments,
    values,
    with_global,
)

CPU = torch.device("cpu")
TORCH_RECIPES = [*RECIPES[:7], *RECIPES[8:11], ("e5m2_fp32_tensor", "e5m2_fp32_row")]


@pytest.fixture(params=["kernels", "reference"])
def place(request):
    return request.getfixturevalue("device") if request.param == "kernels" else CPU


@pytest.mark.parametrize(("a", "w"), TORCH_RECIPES)
def test_scaled_mm_takes_the_layouts_of_torch(place, a, w):
    qa, qw, bias = integers(a, 131, 288), integers(w, 139, 288, seed=1), integer_bias(139)
    guarded = Guarded((131, 139), torch.float32, place)
    got = mxgen.scaled_mm(*torch_arguments(qa, qw, place), bias.to(place), torch.float32, out=guarded.out)
    assert got is guarded.out
    assert_exact(guarded.values(), reference.matmul(qa, qw, values(bias)))


@pytest.mark.parametrize(("a", "w"), RECIPES[:2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_scaled_mm_equals_torch_on_the_cpu(a, w, dtype):
    arguments = *torch_arguments(integers(a, 5, 64), integers(w, 48, 64), CPU), integer_bias(48, dtype=dtype), dtype
    try:
        theirs = F.scaled_mm(*arguments)
    except NotImplementedError:
        pytest.skip("this torch has no CPU kernel")
    assert torch.equal(mxgen.scaled_mm(*arguments), theirs)


def test_scaled_mm_takes_more_than_torch():
    a, w = integers("mxfp4", 5, 64), integers("fp8_128x128", 130, 64, seed=1)
    qa, qw = placed(a, CPU), placed(w, CPU)
    got = mxgen.scaled_mm(
        qa.data,  # raw bytes
        qw.data.T.contiguous(),  # row-major
        (qa.scale.view(torch.uint8),),  # plain, raw, and in a tuple
        (ScalingType.BlockWise1x32,),
        qw.scale.T,  # not padded to four blocks
        ScalingType.BlockWise128x128,
        swizzle_a=SwizzleType.NO_SWIZZLE,
        contraction_dim=[-1, 0],
    )
    assert_exact(got, reference.matmul(a, w), torch.bfloat16)


@pytest.mark.parametrize("name", ["fp8_row", "mxfp8", "nvfp4"])
def test_copies_of_recipes_and_swizzles_mean_the_same(name):
    a, w = integers(name, 5, 64), integers(name, 8, 64, seed=1)
    got = mxgen.scaled_mm(*(x if torch.is_tensor(x) else copy.deepcopy(x) for x in torch_arguments(a, w, CPU)))
    assert_exact(got, reference.matmul(a, w), torch.bfloat16)


def test_default_dtypes():
    a, w = integers("fp8_tensor", 5, 32), integers("fp8_tensor", 8, 32, seed=1)
    got = mxgen.scaled_mm(*torch_arguments(a, w, CPU), output_dtype=None)
    assert got.dtype == torch.float8_e4m3fn
    assert_exact(got, reference.matmul(a, w), got.dtype)
    assert mxgen.gemm(placed(a, CPU), placed(w, CPU)).dtype == torch.bfloat16
    assert mxgen.gemm(torch.ones(2, 32).half(), placed(w, CPU)).dtype == torch.float16
    assert mxgen.gemm(placed(a, CPU), torch.ones(2, 32).half()).dtype == torch.float16


def test_options_reach_the_planner(device, monkeypatch):
    problems, decided = [], matmul_call.decided

    def noting(device, problem):
        problems.append(problem)
        return decided(device, problem)

    monkeypatch.setattr(matmul_call, "decided", noting)
    dispatch.PREPARED.clear()
    arguments = torch_arguments(integers("fp8_row", 5, 32), integers("fp8_row", 8, 32), device)
    for fast in (False, True):
        mxgen.scaled_mm(*arguments, use_fast_accum=fast)
    x = placed(with_global(integers("nvfp4", 2, 3, 32), (2,)), device, "swizzled")  # becomes one matrix
    mxgen.gemm(x, placed(integers("mxfp4", 8, 32), device), precision="fast", batch_invariant=True)
    found = [(problem.precision, problem.batch_invariant, problem.m) for problem in problems]
    assert found == [("exact", False, 5), ("fast_accum", False, 5), ("fast", True, 6)]


@pytest.mark.parametrize("layout", ["swizzled", "plain"])
def test_mx_fp8_bf16(place, layout):
    a, w = integers("mxfp8", 19, 160), integers("mxfp8", 37, 160, seed=1)
    qa, qw = placed(a, place, layout), placed(w, place, layout)
    got = mxgen.mx_fp8_bf16(qa.data, qw.data.T, qa.scale, qw.scale.view(torch.uint8), scale_layout=layout)
    assert_exact(got, reference.matmul(a, w), torch.bfloat16)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_f4f4bf16(place, name):
    a, w = integers(name, 19, 160), integers(name, 37, 160, seed=1)
    qa, qw = placed(a, place, "swizzled"), placed(w, place, "swizzled")
    alpha = None if name == "mxfp4" else qa.global_scale * qw.global_scale
    got = mxgen.f4f4bf16(qa.data.view(torch.float4_e2m1fn_x2), qw.data, qa.scale, qw.scale, global_scale=alpha)
    assert_exact(got, reference.matmul(a, w), torch.bfloat16)
    out = torch.empty_like(got)
    assert mxgen.f4f4bf16(qa.data, qw.data, qa.scale.view(torch.int8), qw.scale.view(torch.uint8), out, alpha) is out
    assert torch.equal(out, got)


@pytest.mark.parametrize(("m", "n"), [(0, 128), (5, 0)])
def test_an_empty_result_launches_nothing(place, monkeypatch, m, n):
    monkeypatch.delattr(matmul_call, "load")
    a, w = integers("mxfp8", m, 256), integers("mxfp8", n, 256)
    assert mxgen.gemm(placed(a, place), placed(w, place)).shape == (m, n)
    assert mxgen.scaled_mm(*torch_arguments(a, w, place)).shape == (m, n)


@pytest.mark.parametrize("name", ["bf16", "mxfp4"])
def test_a_vector_gives_a_vector(place, name):
    a, w = integers(name, 1, 64), integers("mxfp4", 8, 64)
    row = placed(a, place)
    row = row[0] if name == "bf16" else mxgen.QTensor(row.data[0], row.scale[0], name)
    assert_exact(mxgen.gemm(row, placed(w, place)), reference.matmul(a, w)[0], torch.bfloat16)


def test_a_warm_call_checks_nothing_and_follows_its_tensors(device, monkeypatch):
    def call(seed, **options):
        a, w, bias = integers("bf16", 2, 3, 64, seed=seed), integers("nvfp4", 8, 64, seed=seed), integer_bias(8) + seed
        got = mxgen.gemm(placed(a, device), placed(w, device), bias=bias.to(device), **options)
        assert_exact(got, reference.matmul(a, w, values(bias)), torch.bfloat16)

    def both(seed):
        call(seed)
        call(seed, out=torch.empty(2, 3, 8, dtype=torch.bfloat16, device=device))

    both(0)
    monkeypatch.delattr(matmul_call.CheckedOperator, "described")
    both(1)


def test_calls_that_differ_in_one_thing_are_told_apart(device):
    a, w = integers("bf16", 5, 64), integers("mxfp4", 64, 64)
    layouts = [{}, {"offset": 1}, {"pad": 8}, {"transposed": True}]
    for a_strides, w_strides in 2 * [*((s, {}) for s in layouts), *(({}, s) for s in layouts)]:
        bias = integer_bias(64, 2)[:, 1] if w_strides else integer_bias(64)
        got = mxgen.gemm(placed(a, device, **a_strides), placed(w, device, **w_strides), bias=bias.to(device))
        assert_exact(got, reference.matmul(a, w, values(bias)), torch.bfloat16)


@pytest.mark.parametrize("layout", ["transposed", "sliced", "spaced"])
def test_out_may_have_any_strides(place, layout):
    a, w = integers("bf16", 2, 3, 64), integers("mxfp4", 8, 64)
    whole = torch.zeros(2, 8, 16, device=place)
    out = {"transposed": whole.mT[:, :3], "sliced": whole[:, :3, :8], "spaced": whole[:, :3, ::2]}[layout]
    for _ in range(2):
        assert mxgen.gemm(placed(a, place), placed(w, place), out=out) is out
        assert_exact(out, reference.matmul(a, w))
        out.zero_()
        assert not whole.any()


def test_out_may_overlap_an_input_even_on_a_warm_call(place):
    a, w = integers("bf16", 150, 320), integers("mxfp4", 320, 320)
    x, weights = placed(a, place), placed(w, place)
    apart = mxgen.gemm(x, weights, out=torch.empty_like(x))
    assert torch.equal(mxgen.gemm(x, weights, out=x), apart)
    assert_exact(apart, reference.matmul(a, w), torch.bfloat16)


def test_writing_to_out_is_seen_by_autograd(place):
    x, w = placed(integers("bf16", 2, 32), place), placed(integers("mxfp4", 8, 32), place)
    out = torch.zeros(2, 8, device=place)
    for _ in range(2):
        loss = (torch.ones_like(out, requires_grad=True) * out).sum()
        mxgen.gemm(x, w, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_forward_works_and_backward_raises(place):
    x, w = placed(integers("bf16", 2, 32), place), placed(integers("mxfp4", 8, 32), place)
    plain = mxgen.gemm(x, w)
    tracked = mxgen.gemm(x.requires_grad_(), w)
    assert torch.equal(tracked, plain)
    with pytest.raises(mxgen.MxgenError, match="no derivative"):
        tracked.sum().backward()
    with torch.no_grad():
        assert torch.equal(mxgen.gemm(x, w), plain)
    with torch.inference_mode():
        assert torch.equal(mxgen.gemm(x, w, out=torch.empty_like(plain)), plain)


def test_a_warm_call_returns_the_kind_of_tensor_that_the_first_did(device):
    x, w = placed(integers("bf16", 2, 3, 32), device), placed(integers("mxfp4", 8, 32), device)
    first = mxgen.gemm(x, w)
    with torch.inference_mode():
        assert mxgen.gemm(x, w).is_inference()
    with torch.device("meta"):
        warm = mxgen.gemm(x, w)
    assert (warm.device, warm.dtype, warm.stride()) == (first.device, first.dtype, first.stride())
    assert torch.equal(warm, first) and warm.data_ptr() != first.data_ptr() and not warm.is_inference()


def test_results_are_allocated_on_their_own_gpu_whichever_is_current(monkeypatch):
    place, current = torch.device("cuda", 1), iter([1, 0])
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: next(current), raising=False)
    monkeypatch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", lambda *_: "the current one")
    monkeypatch.setattr(torch, "empty_strided", lambda *_, dtype, device: device)
    monkeypatch.setattr(dispatch, "_empty_strided_on", dispatch._empty_strided_on.__wrapped__)
    allocate = dispatch.allocator(place, (2, 8), torch.bfloat16)
    assert [allocate(), allocate()] == ["the current one", place]


def test_a_default_dtype_or_device_changes_nothing():
    a, w = integers("bf16", 2, 32), integers("mxfp4", 8, 32)
    operands = placed(a, CPU), placed(w, CPU)
    with torch.device("meta"):
        got = mxgen.gemm(*operands)
    assert_exact(got, reference.matmul(a, w), torch.bfloat16)


X = torch.ones(4, 64, dtype=torch.bfloat16)
W = placed(stored("mxfp4", np.ones((8, 64))), CPU)
STACK = placed(stored("mxfp4", np.ones((2, 8, 64))), CPU)
OFFS = offsets([1, 4], CPU)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"a": X.float()}, TypeError, "a: got torch.float32, expected a QTensor"),
        ({"a": [1.0]}, TypeError, "a: got list"),
        ({"w": None}, TypeError, "w: got NoneType"),
        ({"a": X[0, 0]}, ValueError, "a: got a scalar"),
        ({"a": X.to_sparse()}, ValueError, "a: got a sparse"),
        ({"a": X[:, :32]}, ValueError, "w: got K = 64 elements, expected 32"),
        ({"w": X[0]}, ValueError, "w: got 1 axes"),
        ({"w": STACK}, ValueError, r"w: got the leading axes \(2,\)"),
        ({"bias": torch.ones(4)}, ValueError, r"bias: got shape \(4,\), expected \(8,\)"),
        ({"bias": torch.ones(8, 1)}, ValueError, "bias: got shape"),
        ({"bias": torch.ones(8).double()}, TypeError, "bias: got torch.float64"),
        ({"bias": torch.ones(8, device="meta")}, ValueError, "bias: got a tensor on meta"),
        ({"out": torch.ones(8, 4)}, ValueError, r"out: got shape \(8, 4\), expected \(4, 8\)"),
        ({"out": torch.ones(4, 8).int()}, TypeError, "out: got torch.int32"),
        ({"out": torch.ones(4, 8), "out_dtype": torch.float16}, TypeError, "out: got torch.float32"),
        ({"out": torch.ones(8).expand(4, 8)}, ValueError, "share memory"),
        ({"out": torch.ones(32).as_strided((4, 8), (4, 1))}, ValueError, "share memory"),
        ({"out_dtype": "bf16"}, TypeError, "out_dtype: got 'bf16'"),
        ({"out_scale": torch.ones(())}, ValueError, "only with FP8 output"),
        ({"out_scale": 0.5}, TypeError, "out_scale: got float"),
        ({"precision": "high"}, ValueError, "precision: got 'high'"),
        ({"precision": ["exact"]}, ValueError, "precision: got"),
        ({"batch_invariant": "no"}, TypeError, "batch_invariant: got 'no'"),
        ({"tile": (128, 128)}, ValueError, "tile: got"),
        ({"tile": (128, 0, 128)}, ValueError, "three positive integers"),
    ],
)
def test_gemm_names_what_is_wrong(changes, error, message):
    with pytest.raises(error, match=message) as raised:
        mxgen.gemm(**{"a": X, "w": W} | changes)
    assert isinstance(raised.value, mxgen.MxgenError)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offs": None}, "offs: got NoneType"),
        ({"offs": OFFS.long()}, "offs: got torch.int64, expected torch.int32"),
        ({"offs": OFFS[None]}, "offs: got shape"),
        ({"offs": OFFS[:1]}, "w: got 2 matrices, expected 1"),
        ({"a": X.expand(2, 4, 64)}, "both have 3 axes"),
        ({"bias": torch.ones(3, 8)}, r"\(2, 8\) for one row per matrix"),
        ({"w": W}, "multiples of 32 along K"),
        ({"a": mxgen.quantize(X, "mxfp8", scale_layout="swizzled", offs=OFFS * 32, offs_axis=1)}, "grouped_k scales"),
    ],
)
def test_grouped_gemm_names_what_is_wrong(changes, message):
    with pytest.raises(mxgen.MxgenError, match=message):
        mxgen.grouped_gemm(**{"a": X, "w": STACK, "offs": OFFS} | changes)


def test_gemm_refuses_scales_that_were_swizzled_by_group():
    with pytest.raises(mxgen.ArgumentError, match="a: got grouped_rows scales"):
        mxgen.gemm(mxgen.quantize(X, "mxfp8", scale_layout="swizzled", offs=OFFS), W)


NAMES = ("mat_a", "mat_b", "scale_a", "scale_recipe_a", "scale_b", "scale_recipe_b", "swizzle_a", "swizzle_b")
ONE, ROW_WISE = torch.ones(1), ScalingType.RowWise


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fp8_row", {"mat_a": X}, "mat_a: got torch.bfloat16"),
        ("fp8_row", {"mat_a": X[None]}, "mat_a: got shape"),
        ("fp8_row", {"scale_a": torch.ones(1, 4)}, r"scale_a: got shape \(1, 4\), expected \(4, 1\)"),
        ("fp8_row", {"scale_b": torch.ones(8, 1)}, r"scale_b: got shape \(8, 1\), expected \(1, 8\)"),
        ("fp8_row", {"scale_a": torch.ones(4, 1).half()}, "scale_a: got torch.float16"),
        ("fp8_row", {"scale_a": 1.0}, "scale_a: got float"),
        ("fp8_row", {"scale_recipe_a": 1}, "scale_recipe_a: got 1, expected a torch.nn.functional.ScalingType"),
        ("fp8_row", {"scale_recipe_b": SwizzleType.SWIZZLE_32_4_4}, "scale_recipe_b: got"),
        ("fp8_row", {"scale_recipe_a": [ROW_WISE] * 2}, "scale_recipe_a: got 2 recipes"),
        ("fp8_row", {"swizzle_a": SwizzleType.SWIZZLE_32_4_4}, "scale_a: got swizzled scales"),
        ("fp8_row", {"contraction_dim": (1, 1)}, r"contraction_dim: got \(1, 1\)"),
        ("fp8_row", {"output_dtype": torch.int8}, "output_dtype: got torch.int8"),
        ("fp8_row", {"use_fast_accum": "yes"}, "use_fast_accum: got 'yes'"),
        ("fp8_tensor", {"scale_b": torch.ones(8)}, "scale_b: got shape .*expected one value"),
        ("fp8_1x128", {"scale_b": torch.ones(1, 8)}, r"scale_b: got shape \(1, 8\), expected \(8, 1\)"),
        ("fp8_128x128", {"scale_b": torch.ones(2, 1)}, r"scale_b: got shape \(2, 1\), expected \(4, 1\)"),
        ("mxfp8", {"swizzle_a": None}, r"scale_a: got shape \(512,\), expected \(4, 2\)"),
        ("mxfp8", {"scale_a": torch.ones(4, 2, dtype=torch.uint8)}, "scale_a: got 8 scales .*expected 512"),
        ("mxfp4", {"output_dtype": None}, "output_dtype: got torch.float4"),
        ("nvfp4", {"scale_a": [ONE] * 3}, "scale_a: got 3 scales"),
        ("nvfp4", {"swizzle_a": [SwizzleType.SWIZZLE_32_4_4] * 2}, "swizzle_a: got"),
        ("nvfp4", {"scale_recipe_a": [ScalingType.BlockWise1x16] * 2}, "got a block recipe second"),
    ],
)
def test_scaled_mm_names_what_is_wrong(name, changes, message):
    arguments = dict(zip(NAMES, torch_arguments(integers(name, 4, 64), integers(name, 8, 64), CPU), strict=True))
    with pytest.raises(mxgen.MxgenError, match=message):
        mxgen.scaled_mm(**arguments | changes)


def test_f4f4bf16_checks_dtypes():
    mx, nv = (placed(integers(name, 8, 64), CPU, "swizzled") for name in ("mxfp4", "nvfp4"))
    with pytest.raises(TypeError, match=r"x_scale \(mxfp4\): got torch.float8_e4m3fn"):
        mxgen.f4f4bf16(nv.data, nv.data, nv.scale, nv.scale)
    with pytest.raises(TypeError, match=r"x_scale \(nvfp4\): got torch.float8_e8m0fnu"):
        mxgen.f4f4bf16(mx.data, mx.data, mx.scale, mx.scale, global_scale=ONE)
    with pytest.raises(TypeError, match=r"WQ: got torch.float8_e4m3fn"):
        mxgen.f4f4bf16(mx.data, mx.data.view(torch.float8_e4m3fn), mx.scale, mx.scale)
    with pytest.raises(TypeError, match=r"output: got torch.float32"):
        mxgen.f4f4bf16(mx.data, mx.data, mx.scale, mx.scale, ONE)


def test_swizzled_scales_with_gaps_are_copied(place):
    a = integers("mxfp8", 8, 64)
    q = placed(a, place, "swizzled")
    spaced = relaid(q.scale.view(32, 16), pad=5)
    assert_exact(mxgen.mx_fp8_bf16(q.data, q.data.T, spaced, q.scale), reference.matmul(a, a), torch.bfloat16)


def test_lazily_negated_tensors_keep_their_sign(place):
    """The imaginary part of a conjugate is such a view."""
    a, w = integers("bf16", 5, 64), integers("mxfp4", 8, 64)
    x, weights, bias = placed(a, place), placed(w, place), integer_bias(8).to(place)
    expected = mxgen.gemm(x, weights, bias=bias)  # so that the next call would be warm
    assert torch.equal(mxgen.gemm(x._neg_view(), weights, bias=bias._neg_view()), -expected)
    assert torch.equal(mxgen.gemm(x, weights, bias=bias, out=torch.empty_like(expected)._neg_view()), expected)
    imaginary = torch.complex(x.float(), x.float()).conj().imag
    assert torch.equal(mxgen.dequantize(mxgen.quantize(imaginary, "mxfp8")), -x)


def test_forward_mode_tangents_are_refused():
    x, w = torch.ones(2, 32, dtype=torch.bfloat16), mxgen.quantize(torch.ones(8, 32), "mxfp4")
    for call in (lambda t: mxgen.gemm(t, w), lambda t: mxgen.dequantize(mxgen.quantize(t, "mxfp8"))):
        with pytest.raises(mxgen.MxgenError, match="forward-mode"):
            torch.func.jvp(call, (x,), (x,))
        with torch.autograd.forward_ad.dual_level():
            assert call(x).min() > 0
            with pytest.raises(mxgen.MxgenError, match="forward-mode"):
                call(torch.autograd.forward_ad.make_dual(x, x))
