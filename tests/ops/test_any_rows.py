"""A call that differs from an earlier one only in its rows skips the checks, and shares a plan with its neighbours."""

import contextlib
from unittest import mock

import pytest
import torch

import mxgen
from mxgen.errors import ArgumentError
from mxgen.ops.dispatch import PREPARED, substituted
from mxgen.ops.gemm import call as matmul_call
from mxgen.ops.prepared import Operator
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import same_bits
from tests.support.recording import Recorder, outline

CPU = torch.device("cpu")
N, K, EXPERTS = 256, 256, 4


def randn(*shape, device=CPU, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def q(format, *shape, device=CPU, **options):
    return mxgen.quantize(randn(*shape, device=device), format, **options)


def dense(a=None, w="mxfp4", **options):
    def build(rows, device):
        left = q(a, *rows, K, device=device) if a else randn(*rows, K, device=device)
        return lambda weight=q(w, N, K, device=device): mxgen.gemm(left, weight, **options)  # noqa: B008

    return build


def with_inputs(rows, device):
    x, w = randn(*rows, K, device=device), q("fp8_row", N, K, device=device)
    shapes = {"skip": (*rows, N), "each": (*rows, 1), "gain": (N,), "alpha": ()}
    inputs = {name: randn(*shape, device=device) for name, shape in shapes.items()}
    return lambda: mxgen.gemm(x, w, epilogue="y * each * gain * alpha + skip", inputs=inputs)


def global_by_row(rows, device):
    outer = randn(*rows, 1, device=device, dtype=torch.float32).abs() + 0.01
    a, w = q("nvfp4", *rows, K, device=device, global_scale=outer), q("nvfp4", N, K, device=device)
    return lambda: mxgen.gemm(a, w)


def with_out(accumulating):
    def build(rows, device):
        x, w, first = randn(*rows, K, device=device), q("mxfp4", N, K, device=device), randn(*rows, N, device=device)

        def call():
            out = first.clone()
            return mxgen.gemm(x, w, out=out, **{"epilogue": "y + c", "inputs": {"c": out}} if accumulating else {})

        return call

    return build


def swizzled(rows, device):
    a, w = q("mxfp8", *rows, K, device=device, scale_layout="swizzled"), q("mxfp4", N, K, device=device)
    return lambda: mxgen.gemm(a, w)


def by_token(rows, device):
    return lambda x=randn(*rows, 1, K, device=device): mxgen.quantize(x, "nvfp4", global_scale="per_matrix")  # noqa: B008


def grouped(rows, device):
    a, w = q("fp8_row", *rows, K, device=device), q("mxfp4", EXPERTS, N, K, device=device)
    offs = torch.tensor([1, 1, rows[0] // 2 + 1, rows[0]], dtype=torch.int32, device=device).clamp(max=rows[0])
    return lambda: mxgen.grouped_gemm(a, w, offs)


def cast(format, **options):
    return lambda rows, device: lambda x=randn(*rows, K, device=device): mxgen.quantize(x, format, **options)  # noqa: B008


def swiglu(rows, device):
    gate, up = randn(*rows, K, device=device), randn(*rows, K, device=device) + 1
    return lambda: mxgen.swiglu_quantize(gate, up, "mxfp8")


def rmsnorm(rows, device):
    x, weight = randn(*rows, K, device=device), randn(K, device=device)
    return lambda: mxgen.rmsnorm_quantize(x, weight, "fp8_row")


def moe(**options):
    def build(rows, device):
        weights = q("mxfp4", EXPERTS, 256, K, device=device), q("mxfp4", EXPERTS, K, 128, device=device)
        ids = (torch.arange(rows[0] * 3, device=device) % (EXPERTS + 1)).view(-1, 3)
        x, shares = randn(*rows, K, device=device), randn(*rows, 3, device=device)
        return lambda: mxgen.moe(x, *weights, ids, shares, **options)

    return build


STACKABLE = {
    "packed": dense(),
    "zero points": dense(w="int4_g32_zp"),
    "block fp8": dense("fp8_1x128", "fp8_128x128"),
    "mxfp4 by mxfp4": dense("mxfp4"),
    "integers": dense("int4_g32_zp", "int8_row"),
    "one global scale": dense("nvfp4", "nvfp4"),
    "a global scale a row": global_by_row,
    "batch invariant": dense(batch_invariant=True),
    "inputs": with_inputs,
    "out": with_out(accumulating=False),
    "out and input in one": with_out(accumulating=True),
    "quantised result": dense("fp8_row", "fp8_row", epilogue="swiglu", out_format="fp8_1x128"),
    "derived global scale": dense(out_format="nvfp4"),
}
CALLS = STACKABLE | {
    "one scale": dense("fp8_tensor", "fp8_tensor"),
    "grouped": grouped,
    "swizzled": swizzled,
    "swizzled cast": cast("mxfp4", scale_layout="swizzled"),
    "cast by token": by_token,
    "cast": cast("mxfp4"),
    "cast by tensor": cast("fp8_tensor"),
    "cast with a derived scale": cast("nvfp4", square_blocks=True),
    "cast with zero points": cast("int4_g32_zp"),
    "swiglu": swiglu,
    "rmsnorm": rmsnorm,
    "moe": moe(),
    "moe with casts": moe(activation="fp8_row"),
}


@contextlib.contextmanager
def with_no_first_call():
    with mock.patch.object(Operator, "_first_call", side_effect=AssertionError("it was checked and planned anew")):
        yield


def tensors_of(result):
    if isinstance(result, torch.Tensor):
        return [result]
    return [each for each in (result.data, result.scale, result.global_scale, result.zero_point) if each is not None]


def planned(call, recorder):
    """What it launches, the memory that it may reach, and the tensors that it makes."""
    made = [(each.shape, each.stride(), each.dtype) for each in tensors_of(call())]
    program = recorder.programs[-1]
    return outline(program), {name: buffer.nbytes for name, buffer in program.buffers.items()}, made


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize("name", CALLS)
def test_it_launches_what_a_first_call_would(name, target):
    shapes = [[(5,), (2,), (20,), (23,), (24,), (130,), (191,), (192,), (1100,)]]
    shapes += [[(2, 3), (1, 20), (7, 3), (64, 3)]] * (name in STACKABLE)
    for first, *others in ([CALLS[name](rows, CPU) for rows in each] for each in shapes):
        with substituted(CPU, recorder := Recorder(Machine.typical(TARGETS[target]))):
            first()
            with with_no_first_call():
                got = [planned(call, recorder) for call in others]
            for call, resized in zip(others, got, strict=True):
                PREPARED.clear()
                assert planned(call, recorder) == resized


@pytest.mark.parametrize(
    "name",
    [
        "packed",
        "inputs",
        "quantised result",
        "grouped",
        "cast by tensor",
        "moe",
        "out and input in one",
        "swizzled",
        "cast by token",
    ],
)
def test_it_gives_the_bits_of_a_first_call(device, name):
    first, *others = (CALLS[name]((m,), device) for m in (3, 1, 21, 18))
    PREPARED.clear()
    first()
    with with_no_first_call():
        got = [call() for call in others]
    for call, resized in zip(others, got, strict=True):
        PREPARED.clear()
        assert all(same_bits(*pair) for pair in zip(tensors_of(call()), tensors_of(resized), strict=True))


def test_an_output_that_overlaps_its_input_is_staged_at_any_number_of_rows(device):
    x, w = randn(40, K, device=device), q("mxfp4", N, K, device=device)
    expected = mxgen.gemm(x[:21], w)
    mxgen.gemm(x[:3], w, out=randn(3, N, device=device))
    with mock.patch.object(matmul_call, "arranged", wraps=matmul_call.arranged) as arranged:
        assert same_bits(mxgen.gemm(x[:21], w, out=x[19:]), expected) and arranged.called


@pytest.mark.parametrize("options", [{}, {"out_format": "mxfp8"}])
def test_a_stack_with_swizzled_scales_is_checked_once(device, options):
    x, w = randn(3, 50, K, device=device), q("mxfp4", N, K, device=device)
    stack, tall = (mxgen.quantize(each, "mxfp8", scale_layout="swizzled") for each in (x, x.view(-1, K)))
    expected = tensors_of(mxgen.gemm(tall, w, **options))
    mxgen.gemm(stack, w, **options)
    with mock.patch.object(matmul_call.CheckedOperator, "described", side_effect=AssertionError("it was checked anew")):
        got = tensors_of(mxgen.gemm(stack, w, **options))
    assert all(same_bits(each.flatten(0, 1), wanted) for each, wanted in zip(got, expected, strict=True))


def loose(a, w, **changed):
    """The torch operator, which takes planes that need not fit together."""
    planes = {"data": a.data, "scale": a.scale, "global_scale": a.global_scale} | changed
    options = a.format, a.scale_layout, a.k, w.format, "plain", w.k, None, "exact", False, None
    return torch.ops.mxgen.gemm(*planes.values(), w.data, w.scale, w.global_scale, None, None, None, *options)


def test_what_fitted_an_earlier_call_is_refused_for_other_rows():
    w, stack = q("mxfp4", N, K), q("mxfp4", 2, N, K)
    offs, ids, shares = torch.tensor([1, 4], dtype=torch.int32), torch.zeros(4, 2, dtype=torch.int64), randn(4, 2)
    plain, blocks, whole = q("mxfp8", 4, K), q("fp8_128x128", 4, K), q("fp8_tensor", 4, K)
    tiled, each = q("mxfp8", 4, K, scale_layout="swizzled"), q("nvfp4", 4, 1, K, global_scale="per_matrix")
    shared, skip, up = plain.scale[:1].expand(4, -1), randn(4, N), randn(4, K)

    def rows(a, *shape):
        return a.data.new_zeros(*shape, K // 2 if a is each else K)

    mistakes = [
        (lambda *shape: loose(plain, w, data=rows(plain, *shape)), (4,), (5,)),
        (lambda *shape: loose(plain, w, data=rows(plain, *shape), scale=shared), (4,), (5,)),
        (lambda *shape: loose(blocks, w, data=rows(blocks, *shape)), (4,), (200,)),
        (lambda *shape: loose(tiled, w, data=rows(tiled, *shape)), (4,), (200,)),
        (lambda m: loose(tiled, w, data=rows(tiled, m), scale=tiled.scale.new_zeros(m, 8)), (128,), (5,)),
        (lambda *shape: loose(whole, w, data=rows(whole, *shape)), (4,), (2, 2)),
        (lambda *s: loose(each, w, data=rows(each, *s), scale=each.scale.new_zeros(*s, K // 16)), (4, 1), (5, 1)),
        (lambda *shape: mxgen.gemm(randn(*shape, K), stack), (2, 4), (4, 2)),
        (lambda *shape: mxgen.gemm(randn(*shape, K), stack[:1]), (1, 4), (2, 4)),
        (lambda *shape: mxgen.gemm(randn(*shape, K), w, epilogue="y + skip", inputs={"skip": skip}), (4,), (5,)),
        (lambda *shape: mxgen.gemm(randn(*shape, K), w, out=skip), (4,), (5,)),
        (lambda *shape: mxgen.grouped_gemm(randn(*shape, K), stack, offs), (4,), (3, 2)),
        (lambda *shape: mxgen.swiglu_quantize(randn(*shape, K), up, "mxfp8"), (4,), (5,)),
        (lambda *shape: mxgen.moe(randn(*shape, K), stack, stack, ids, shares, epilogue=None), (4,), (5,)),
    ]
    for call, right, wrong in mistakes:
        with substituted(CPU, Recorder(Machine.typical(TARGETS["sm_90"]))):
            call(*right)
            with pytest.raises(ArgumentError):
                call(*wrong)


@pytest.mark.parametrize("format", ["fp8_tensor", "fp8_128x128", "nvfp4"])
def test_a_stack_keeps_a_scale_for_each_matrix(format):
    options, w = {"global_scale": "per_matrix"} if format == "nvfp4" else {}, q("mxfp4", N, K)
    calls = [lambda x: mxgen.quantize(x, format, **options), lambda x: mxgen.gemm(x, w, out_format=format)]
    for call in calls:
        expected = [each.shape for each in tensors_of(call(randn(3, 200, K)))]
        with substituted(CPU, Recorder(Machine.typical(TARGETS["sm_90"]))):
            call(randn(4, K)), call(randn(1, 4, K)), call(randn(4, 1, K))
            assert [each.shape for each in tensors_of(call(randn(3, 200, K)))] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_neighbours_take_turns_back_to_back_and_in_graphs(device, name):
    calls, expected = [CALLS[name]((m,), device) for m in (3, 1030, 1100, 1151)], []
    for call in calls:
        PREPARED.clear()
        expected.append(tensors_of(call()))
    PREPARED.clear()
    got, graph = [call() for call in calls * 20], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got += [call() for call in calls]
    graph.replay()
    for result, wanted in zip(got, expected * 21, strict=True):
        assert all(same_bits(*pair) for pair in zip(tensors_of(result), wanted, strict=True))
