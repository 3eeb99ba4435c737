"""The matmul operators under opcheck, fake tensors and torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.nn.functional import ScalingType
from torch.utils._python_dispatch import TorchDispatchMode

import mxgen
from tests.support.multiplying import (
    HAS_GPU,
    gaussian,
    integer_bias,
    integers,
    offsets,
    placed,
    placed_in_groups,
    same_bits,
    torch_arguments,
)

BACKEND = "inductor" if HAS_GPU else "aot_eager"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def scaled(a, w):
    return lambda m, place: (mxgen.scaled_mm, torch_arguments(integers(a, m, 160), integers(w, 300, 160), place))


def plain(m, place):
    def call(a, w, bias):
        return mxgen.gemm(a, w, bias=bias, out_dtype=torch.float32)

    a, w = placed(integers("mxfp8", 2, m, 160), place, "swizzled"), placed(integers("nvfp4", 300, 160), place)
    return call, (a, w, integer_bias(300).to(place))


def into(m, place):
    def call(a, w, offs, start):
        out = start.clone()
        mxgen.grouped_gemm(a, w, offs, out=out)
        return out

    a, w = placed(integers("bf16", m, 160), place), placed(integers("mxfp4", 2, 300, 160), place)
    return call, (a, w, offsets([3, m - 2], place), torch.ones(m, 300, device=place))


def row_wise_groups(m, place):
    a, w = placed(integers("fp8_row", m, 160), place), placed(integers("fp8_row", 2, 300, 160), place)
    scales = a.scale[:, 0], ScalingType.RowWise, w.scale[..., 0], ScalingType.RowWise
    return mxgen.scaled_grouped_mm, (a.data, w.data.mT, *scales, None, None, None, offsets([3, m], place))


def mx_fp8(m, place):
    a, w = (placed(integers("mxfp8", rows, 160), place, "swizzled") for rows in (m, 300))
    return mxgen.mx_fp8_bf16, (a.data, w.data.T, a.scale, w.scale)


def fp4(m, place):
    a, w = (placed(integers("nvfp4", rows, 160), place, "swizzled") for rows in (m, 300))
    return mxgen.f4f4bf16, (a.data, w.data, a.scale, w.scale, None, w.global_scale)


def fp4_groups(m, place):
    a, w = (placed_in_groups(integers("mxfp4", *s, 160), place, "swizzled", [3, m], 0) for s in ((m,), (2, 300)))
    return mxgen.f4f4bf16_grouped_mm, (a.data, w.data.mT, a.scale, w.scale, a.offs)


CALLS = {
    "gemm": plain,
    "grouped_gemm": into,
    "scaled_mm-row": scaled("fp8_row", "fp8_tensor"),
    "scaled_mm-blocks": scaled("fp8_1x128", "fp8_128x128"),
    "scaled_mm-nvfp4": scaled("nvfp4", "nvfp4"),
    "scaled_grouped_mm": row_wise_groups,
    "mx_fp8_bf16": mx_fp8,
    "f4f4bf16": fp4,
    "f4f4bf16_grouped_mm": fp4_groups,
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "mxgen":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", CALLS)
def test_opcheck(device, monkeypatch, name):
    function, arguments = CALLS[name](19, device)
    with Recorder() as recorder:
        function(*arguments)
    [(operator, args)] = recorder.calls
    assert operator.name() == f"mxgen::{name.split('-')[0]}"
    others = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    torch.library.opcheck(operator, args, test_utils=others)

    # The schema test copies the inputs and compares them, and torch can neither compare FP8 nor copy FP4.
    monkeypatch.setattr(torch, "allclose", lambda left, right, **_: same_bits(left, right))
    args = [x.view(torch.uint8) if getattr(x, "dtype", None) == torch.float4_e2m1fn_x2 else x for x in args]
    torch.library.opcheck(operator, tuple(args), test_utils="test_schema")


@pytest.mark.parametrize("name", CALLS)
def test_one_dynamic_graph_serves_every_m(device, name):
    counter = CompileCounterWithBackend(BACKEND)
    compiled = torch.compile(CALLS[name](19, device)[0], backend=counter, fullgraph=True, dynamic=True)
    for m in (19, 131):
        function, arguments = CALLS[name](m, device)
        assert same_bits(compiled(*arguments), function(*arguments))
    assert counter.frame_count == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cast_and_a_matmul_compile_as_one_graph(device, dynamic):
    def layer(x, w, out):
        a = mxgen.quantize(x, "mxfp8", scale_layout="swizzled")
        return mxgen.gemm(a, w, out=out, tile=(128, 128, 128)).relu()

    k = 4096 if HAS_GPU else 256
    x, w = placed(gaussian("bf16", 32, k), device), placed(gaussian("mxfp8", 48, k), device, "swizzled")
    outs = torch.zeros(32, 48, device=device), torch.zeros(32, 48, device=device)
    got = torch.compile(layer, backend=BACKEND, fullgraph=True, dynamic=dynamic)(x, w, outs[0])
    assert same_bits(got, layer(x, w, outs[1]))
    assert same_bits(*outs)


def test_fake_and_meta_tensors_get_real_shapes_and_the_same_checks():
    def weights(place):
        data, scale = (torch.empty(8, n, dtype=torch.uint8, device=place) for n in (32, 2))
        return mxgen.QTensor(data, scale, "mxfp4")

    def check(place):
        x = torch.empty(64, 3, 2, dtype=torch.float16, device=place).permute(2, 1, 0)
        got = mxgen.gemm(x, weights(place))
        assert (got.shape, got.stride(), got.dtype, got.device) == ((2, 3, 8), (24, 8, 1), x.dtype, x.device)
        with pytest.raises(mxgen.ArgumentError, match="bias: got shape"):
            mxgen.gemm(x, weights(place), bias=torch.empty(7, device=place))

    check("meta")
    with FakeTensorMode():
        check("cpu")
