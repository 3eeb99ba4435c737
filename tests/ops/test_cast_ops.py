"""The casts inside PyTorch: the CPU path, bad arguments, tracing, streams, graphs and memory."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mxgen
from mxgen import reference
from mxgen.formats import PRESETS
from tests.support.casting import (
    assert_cast_of,
    check_both,
    check_dequantize,
    check_quantize,
    floats,
    layout_for,
    sample,
    seed_for,
)

X = sample((4, 64))
OFFS = torch.tensor([1, 4], dtype=torch.int32)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("format", PRESETS)
def test_cpu_path(format):
    x = sample((2, 35, 70), specials=True)
    for q in (*check_both(x, format, seed=seed_for(format, 3), hadamard=77), check_quantize(x[0, 0], format, "plain")):
        assert q.data.is_contiguous() and q.scale.is_contiguous()
        check_dequantize(q)


def test_cpu_path_with_offsets():
    q = mxgen.quantize(X, "mxfp4", scale_layout="swizzled", offs=OFFS)
    assert_cast_of(q, floats(X))
    assert torch.equal(
        as_bytes(q.scale).view(-1)[512:1024], as_bytes(mxgen.quantize(X[1:], "mxfp4", scale_layout="swizzled").scale)
    )


def test_the_prologues_are_torchs_functions():
    x, other = sample((8, 1000), torch.float32), sample((8, 1000), torch.float32, seed=1)
    normed = F.rms_norm(x.double(), (1000,), other[0].double(), 1e-3)
    np.testing.assert_allclose(reference.rmsnorm(x.numpy(), other[0].numpy(), 1e-3), normed, rtol=2.0**-21)
    gate = torch.linspace(-80, 80, 8000).view(8, 1000)
    exact = (F.silu(gate.double()) * other).numpy()
    # The rounding of gate * log2(e) grows with the gate.
    bound = (8 + 2 * (-gate).clamp(min=0).numpy()) * 2.0**-24 * abs(exact)
    assert (abs(reference.swiglu(gate.numpy(), other.numpy()) - exact) <= bound).all()
    assert reference.swiglu([-1e30, 1e30, 0], 1).tolist() == [0, np.float32(1e30), 0]


def test_the_hadamard_transform_keeps_products():
    matrix = reference.hadamard_transform(np.eye(20), 0b101)
    assert (matrix @ matrix.T == np.eye(20)).all() and (abs(matrix[:16, :16]) == 0.25).all()
    assert matrix[:4, 0].tolist() == [-0.25, 0.25, -0.25, 0.25]


def test_a_cast_keeps_no_graph():
    assert not mxgen.quantize(torch.nn.Parameter(X), "mxfp8").data.requires_grad


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxgen.quantize(X.numpy, "mxfp8"), "x: got builtin"),
        (lambda: mxgen.quantize(X.double(), "mxfp8"), "x: got torch.float64"),
        (lambda: mxgen.quantize(X.to_sparse(), "mxfp8"), "x: got the layout"),
        (lambda: mxgen.quantize(X[0, 0], "mxfp8"), r"x: got shape \(\)"),
        (lambda: mxgen.quantize_both(X[0], "mxfp8"), r"x: got shape \(64,\)"),
        (lambda: mxgen.quantize(X, "mxpf8"), "did you mean 'mxfp8'"),
        (lambda: mxgen.quantize(X, "mxfp8", scale_rounding="up"), "scale_rounding: got 'up'"),
        (lambda: mxgen.quantize(X, "mxfp8", scale_rounding=["ceil"]), "scale_rounding: got"),
        (lambda: mxgen.quantize(X, "nvfp4", scale_rounding="ceil"), "scale_rounding: got 'ceil'"),
        (lambda: mxgen.quantize(X, "fp8_row", scale_layout="swizzled"), "scale_layout: got 'swizzled'"),
        (lambda: mxgen.quantize(X, "mxfp8", global_scale=2.0), "global_scale: got a value"),
        (lambda: mxgen.quantize(X, "nvfp4", global_scale=0.0), "global_scale: got 0.0"),
        (lambda: mxgen.quantize_both(X, "nvfp4", global_scale=torch.ones(4, 1)), "global_scale: got one per row"),
        (lambda: mxgen.quantize(X, "nvfp4", seed=0.5), "seed: got 0.5"),
        (lambda: mxgen.quantize(X, "nvfp4", seed=OFFS), "seed: got torch.int32"),
        (lambda: mxgen.quantize(X, "nvfp4", hadamard=True), "hadamard: got True"),
        (lambda: mxgen.quantize(X, "mxfp4", square_blocks=True), "square_blocks: got True"),
        (lambda: mxgen.quantize(X, "nvfp4", square_blocks="no"), "square_blocks: got 'no'"),
        (lambda: mxgen.quantize(X, "mxfp4")[: 4 / 2], "index: got slice"),
        (lambda: mxgen.quantize(X, "mxfp4").to("gpu"), "device: got 'gpu'"),
        (lambda: mxgen.quantize(X, "mxfp4", offs=OFFS), "expected 'swizzled' with offs"),
        (lambda: mxgen.quantize(X, "mxfp4", offs=OFFS.long()), "offs: got torch.int64"),
        (lambda: mxgen.quantize(X, "mxfp4", offs_axis=1), "offs_axis: got 1"),
        (lambda: mxgen.rmsnorm_quantize(X, X[0].float(), "mxfp8"), "weight: got torch.float32"),
        (lambda: mxgen.rmsnorm_quantize(X, X[0], "mxfp8", eps=0), "eps: got 0"),
        (lambda: mxgen.swiglu_quantize(X, X[:2], "mxfp8"), r"up: got torch.bfloat16 of shape \(2, 64\)"),
        (lambda: mxgen.swiglu_quantize(X, X, "fp8_128x128"), "format: got fp8_128x128"),
        (lambda: mxgen.dequantize(X), "q: got Tensor"),
        (lambda: mxgen.dequantize(mxgen.quantize(X, "mxfp8"), dtype=torch.int8), "dtype: got torch.int8"),
        (lambda: mxgen.swizzle_scales(X), "plain: got torch.bfloat16"),
        (lambda: mxgen.unswizzle_scales(as_bytes(X)[:2], 4, 4), r"expected \(..., 512\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(mxgen.MxgenError, match=message):
        call()


def test_opcheck(device):
    x, ops = sample((130, 80)).to(device), torch.ops.mxgen
    q = mxgen.quantize(x, "nvfp4")
    plain = as_bytes(q.scale)
    options = "nvfp4", None, "swizzled", False, None, False, None, 0.0, 0, False
    for operator, arguments in (
        (ops.quantize, (x, None, None, None, None, *options[:3], True, *options[4:])),
        (ops.quantize, (x, None, q.global_scale, None, OFFS.to(device), *options)),
        (ops.dequantize, (q.data, plain, q.global_scale, None, "nvfp4", "plain", 80, None, torch.bfloat16)),
        (ops.swizzle_scales, (plain,)),
        (ops.unswizzle_scales, (mxgen.swizzle_scales(plain), 130, 5)),
    ):
        torch.library.opcheck(operator.default, arguments)


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_compiles_once_for_all_shapes(device, format):
    def casts(x, given):
        q, transposed = mxgen.quantize_both(x, format, scale_layout="swizzled")
        fused = mxgen.rmsnorm_quantize(x, x[0], format)
        rebuilt = mxgen.QTensor(as_bytes(given.data), given.scale, format, global_scale=given.global_scale)
        return q, transposed, fused, mxgen.dequantize(given) + mxgen.dequantize(rebuilt)

    torch.compiler.reset()
    compiled = torch.compile(
        casts, fullgraph=True, dynamic=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for stance, shape in (("default", (130, 160)), ("fail_on_recompile", (200, 288))):
        x = sample(shape).to(device)
        given = mxgen.quantize(x, format)
        with torch.compiler.set_stance(stance):
            q, transposed, fused, doubled = compiled(x, given)
        assert_cast_of(q, floats(x))
        assert_cast_of(transposed, floats(x).T)
        assert_cast_of(fused, reference.rmsnorm(floats(x), floats(x)[0]))
        assert torch.equal(doubled, 2 * mxgen.dequantize(given))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8_tensor"])
def test_side_streams_and_graphs(format):
    x, seed = torch.zeros(16, 256, device="cuda"), torch.tensor(1, device="cuda")
    first, second = (sample((16, 256), torch.float32, seed=n).cuda() for n in (1, 2))
    mxgen.quantize(x, format, seed=seed)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        q = mxgen.quantize(x.copy_(first), format, seed=seed)
        assert_cast_of(q, floats(first), seed=1)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        q = mxgen.quantize(x, format, seed=seed)
    x.copy_(second / 64)
    seed.fill_(2)
    graph.replay()
    assert_cast_of(q, floats(second / 64), seed=2)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxfp8", "mxfp6_e2m3", "nvfp4", "fp8_128x128"])
def test_one_pass_casts_allocate_only_their_outputs(format):
    x = torch.randn(512, 1024, device="cuda", dtype=torch.bfloat16)
    options = {"scale_layout": layout_for(format), "global_scale": x.new_ones(1).float() if format == "nvfp4" else None}
    for cast, view, outputs in ((mxgen.quantize, x, 2), (mxgen.quantize, x.T, 2), (mxgen.quantize_both, x, 4)):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        cast(view, format, **options)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == outputs


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    x = torch.randn(32800, 65536, device="cuda", dtype=torch.bfloat16)
    for format in ("mxfp8", "mxfp6_e2m3", "fp8_row"):
        q = mxgen.quantize(x, format, scale_layout=layout_for(format))
        assert_cast_of(q[32768:], floats(x[32768:]))
        assert torch.equal(mxgen.dequantize(q)[32768:], mxgen.dequantize(q[32768:]))
    q, transposed = mxgen.quantize_both(x, "mxfp8", scale_layout="swizzled")
    assert_cast_of(q[32768:], floats(x[32768:]))
    assert_cast_of(transposed[65408:], floats(x.T[65408:]))
    for shape in ((1, -1), (-1, 32)):  # one row that long, and more rows than one layer of a grid holds
        q = mxgen.quantize(x.view(shape), "mxfp8")
        assert torch.equal(as_bytes(q.data).view(-1)[-65536:], as_bytes(mxgen.quantize(x[-1], "mxfp8").data))
        assert torch.equal(mxgen.dequantize(q).view(-1)[-65536:], mxgen.dequantize(mxgen.quantize(x[-1], "mxfp8")))
