"""The same source gives the same bits in the emulator and on a Hopper card."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

from mxgen.ops.cast import dequantize, quantize
from mxgen.ops.dispatch import substituted
from mxgen.ops.gemm import gemm
from mxgen.ops.qtensor import to_reference
from tests.emulator import Emulator, snippet
from tests.emulator.operands import operand

pytestmark = pytest.mark.gpu

CPU = torch.device("cpu")


@pytest.fixture
def card():
    from mxgen.runtime.gpu import open_gpu

    gpu = open_gpu(torch.cuda.current_device())
    if gpu.machine.target.name != "sm_90":
        pytest.skip("needs Hopper")
    return gpu


def on_both(card, call, *arguments, portable=False):
    """What `call` gives on the card and in the emulator, planned for one Machine."""
    machine, place = dataclasses.replace(card.machine, portable=portable), torch.device("cuda", card.index)
    with substituted(place, type(card)(card.index, machine)):
        real = call(*(argument.to(place) for argument in arguments))
    with substituted(CPU, Emulator(machine)):
        return real.to(CPU), call(*arguments)


def difference(real, emulated, *inputs):
    """How two arrays of 32-bit words differ, in words, or None."""
    real, emulated = (np.ascontiguousarray(values).view(np.uint32).ravel() for values in (real, emulated))
    wrong = np.flatnonzero(real != emulated)
    if not wrong.size:
        return None
    ordered = [np.where(bits >> 31, -1, 1) * (bits & 0x7FFFFFFF).astype(np.int64) for bits in (real, emulated)]
    ulps = np.abs(ordered[0] - ordered[1])[wrong]
    samples = [
        f"[{i}] card {real[i]:#x}, emulator {emulated[i]:#x}" + "".join(f", {column[i]:#x}" for column in inputs)
        for i in wrong[:4]
    ]
    summary = f"{wrong.size} of {real.size} differ, by {np.median(ulps):g} ulps at the median and {ulps.max()} at most"
    return f"{summary}: {'; '.join(samples)}"


def assert_same_matmul(card, a, w, precision="exact", portable=False):
    call = functools.partial(gemm, out_dtype=torch.float32, precision=precision)
    real, emulated = on_both(card, call, a, w, portable=portable)
    assert not (message := difference(real.numpy(), emulated.numpy())), message


@pytest.mark.parametrize(
    ("a", "w", "m", "precision", "portable"),
    [
        ("fp8_row", "fp8_row", 200, "exact", False),
        ("fp8_tensor", "fp8_tensor", 200, "fast", False),
        ("fp8_1x128", "fp8_128x128", 200, "exact", False),
        ("mxfp8", "mxfp8_e5m2", 200, "exact", False),
        ("mxfp4", "mxfp4", 300, "exact", False),
        ("nvfp4", "nvfp4", 9, "exact", False),
        ("bf16", "mxfp4", 9, "exact", False),
        ("fp16", "mxfp6_e3m2", 40, "exact", False),
        ("bf16", "nvfp4", 70, "exact", True),
        ("mxfp8", "mxfp8", 70, "exact", True),
    ],
)
def test_matmuls_agree_bit_for_bit(card, a, w, m, precision, portable):
    assert_same_matmul(card, operand(a, m, 640, 1, spread=5), operand(w, 264, 640, 2, spread=5), precision, portable)


@pytest.mark.parametrize("k", [32, 128])
@pytest.mark.parametrize("codes", [8, 24, 127], ids=["subnormal", "small", "any"])
def test_fp8_sums_agree_on_zeros_and_subnormals(card, codes, k):
    rng = np.random.default_rng(codes)
    a, w = (operand("fp8_tensor", 128, k, seed) for seed in (1, 2))
    for side, limit in ((a, codes), (w, 127)):
        chosen = rng.integers(0, limit, (128, k)) | rng.integers(0, 2, (128, k)) << 7
        side.data.view(torch.uint8).copy_(torch.from_numpy(chosen))
        side.scale.fill_(1)
    assert_same_matmul(card, a, w, "fast")


@pytest.mark.parametrize("format", ["fp8_row", "fp8_128x128", "mxfp8", "mxfp6_e2m3", "mxfp4", "nvfp4"])
def test_casts_agree_byte_for_byte(card, format):
    x = operand("bf16", 150, 416, 3, spread=20)
    x[3], x[5, 7], x[9, 40] = 0, float("nan"), -float("inf")
    real, emulated = on_both(card, lambda x: quantize(x, format), x)
    for part in ("data", "scale"):
        codes = [np.ascontiguousarray(getattr(to_reference(q), part)).view(np.uint8) for q in (real, emulated)]
        assert not (message := difference(*(c.astype(np.uint32) for c in codes))), f"{part}: {message}"
    values = [x.float().nan_to_num(12345.0).numpy() for x in on_both(card, dequantize, real)]
    assert not (message := difference(*values)), f"dequantize: {message}"


def test_scalar_instructions_agree(card, monkeypatch):
    halves = ("f16x2", "bf16x2")
    statements = [
        *(f"{name}.{type} %0, %1, %2" for type in (*halves, "f32") for name in ("add.rn", "sub.rn", "mul.rn")),
        *(f"{name}.{type} %0, %1, %2" for type in (*halves, "f32") for name in ("min", "max", "max.NaN")),
        *(f"max.NaN.xorsign.abs.{type} %0, %1, %2" for type in halves),
        *(f"fma.rn.{type} %0, %1, %2, %3" for type in (*halves, "f32")),
        *(f"cvt.rn.{type}.f32 %0, %1, %2" for type in halves),
        *(f"cvt.rn.satfinite.{type}x2.f32 h, %1, %2" for type in ("e4m3", "e5m2")),
        *(f"cvt.rn.satfinite.{type}x2.f16x2 h, %1" for type in ("e4m3", "e5m2")),
        *(f"cvt.rn.f16x2.{type}x2 %0, h1" for type in ("e4m3", "e5m2")),
        "cvt.f32.f16 %0, h1",
        "div.rn.f32 %0, %1, %2",
        "prmt.b32 %0, %1, %2, %3",
        "lop3.b32 %0, %1, %2, %3, 0xD8",
    ]
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 2**32, (4096, 3), dtype=np.uint32)
    inputs[:1024] = rng.choice([0, 1, 0x80008000, 0x80000000, 0x7F807C00, 0xFF800000, 0x3F803C00], (1024, 3))
    body, arrays, geometry = snippet.elementwise(statements, inputs)
    snippet.run(body, arrays, target="sm_90", **geometry)

    monkeypatch.setattr("mxgen.runtime.gpu.render", functools.partial(snippet.source, body))
    given = torch.from_numpy(inputs.view(np.int32)).cuda()
    real = torch.zeros(arrays["out"].shape, dtype=torch.int32, device="cuda")
    launch = type(card)(card.index).prepare(snippet.program_for(arrays, "sm_90", **geometry), list(arrays))
    launch(torch.cuda.current_stream().cuda_stream, [given.data_ptr(), real.data_ptr()])
    rows = zip(statements, real.cpu().numpy(), arrays["out"], strict=True)
    messages = [f"{statement}: {found}" for statement, *pair in rows if (found := difference(*pair, *inputs.T))]
    assert not messages, "\n".join(messages)
