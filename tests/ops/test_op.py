"""`mxgen.load`: the op does what the function does, less what the spec fixes."""

import pytest
import torch

import mxgen
from mxgen import resources
from mxgen.ops.dispatch import device_for, substituted
from mxgen.ops.qtensor import from_reference, to_reference
from mxgen.plan.gemm.examples import resized
from mxgen.plan.gemm.select import candidates, plan_gemm
from mxgen.plan.variants import large_problem
from mxgen.spec import find_specs, load_spec
from mxgen.targets import TARGETS, Machine
from mxgen.verify import spec_check
from tests.support.listing import listed_kernels
from tests.support.recording import Recorder
from tests.support.watching import watching

SHIPPED = find_specs([str(resources.SPECS)])[0]
CPU = torch.device("cpu")


def randn(*shape, dtype=torch.bfloat16, device=CPU):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def same(q, expected):
    pairs = ((q.data, expected.data), (q.scale, expected.scale))
    equal = all(torch.equal(x.view(torch.uint8), y.view(torch.uint8)) for x, y in pairs)
    return equal and (q.format, q.scale_layout) == (expected.format, expected.scale_layout)


@pytest.fixture
def launched(device):
    with watching() as launches:
        yield launches


def names(launches):
    return {launch.kernel.name for launch in launches}


def test_a_matmul_op_passes_on_what_the_spec_fixes():
    op = mxgen.load({"format": "mxfp8", "out_dtype": torch.float32, "precision": "fast"})
    a, w, bias = mxgen.quantize(randn(5, 96), "mxfp8"), mxgen.quantize(randn(7, 96), "mxfp8"), randn(7)
    out = torch.empty(5, 7)
    assert op(a, w, bias=bias, out=out) is out
    assert torch.equal(out, mxgen.gemm(a, w, bias=bias, out_dtype=torch.float32, precision="fast"))
    with pytest.raises(TypeError, match="out_dtype"):
        op(a, w, out_dtype=torch.float16)


def test_cast_ops_pass_on_what_the_spec_fixes():
    x, up, weight = randn(5, 96), randn(6, 96)[1:], randn(96)
    options = {"scale_rounding": "rceil", "scale_layout": "swizzled"}
    spec = {"op": "quantize", "format": "mxfp4", **options}
    q = mxgen.load(spec)(x)
    assert same(q, mxgen.quantize(x, "mxfp4", **options)) and not same(q, mxgen.load("quantize_mxfp4")(x))
    normed = mxgen.load(spec | {"prologue": "rmsnorm"})(x, weight, eps=4.0)
    assert same(normed, mxgen.rmsnorm_quantize(x, weight, "mxfp4", eps=4.0, **options))
    assert same(mxgen.load(spec | {"prologue": "swiglu"})(x, up), mxgen.swiglu_quantize(x, up, "mxfp4", **options))
    assert mxgen.load("quantize_nvfp4")(x, global_scale=0.5).global_scale == 0.5
    back = mxgen.load({"op": "dequantize", "format": "mxfp4", "scale_layout": "swizzled", "out_dtype": "fp16"})(q)
    assert back.dtype == torch.float16 and torch.equal(back, mxgen.dequantize(q, dtype=torch.float16))


def test_operands_must_match_the_spec():
    x = randn(4, 64)
    plain, swizzled = (mxgen.quantize(x, "mxfp8", scale_layout=layout) for layout in ("plain", "swizzled"))
    fp4, offs = mxgen.quantize(x, "mxfp4"), torch.tensor([4], dtype=torch.int32)
    for name, arguments, error, message in [
        ("mx_fp8_bf16", (swizzled, plain), ValueError, "w: got mxfp8 with plain scales, expected mxfp8 with swizzled"),
        ("mx_fp8_bf16", (x, swizzled), TypeError, "a: got a torch.bfloat16 tensor, expected a QTensor of mxfp8"),
        ("weight_mxfp4", (x, plain), ValueError, "w: got mxfp8 with plain scales, expected mxfp4"),
        ("weight_mxfp4", (x.half(), fp4), TypeError, "a: got a torch.float16 tensor, expected a torch.bfloat16"),
        ("grouped_weight_mxfp4", (x, fp4, offs), ValueError, "a, w: got 2 and 2 axes, expected 2 and 3"),
        ("swiglu_mxfp8", (x.float(), x.float()), TypeError, "gate: got a torch.float32 tensor"),
        ("quantize_mxfp8", ([1.0],), TypeError, "x: got list"),
        ("dequantize_mxfp4", (plain,), ValueError, "q: got mxfp8"),
    ]:
        with pytest.raises(error, match=message) as caught:
            mxgen.load(name)(*arguments)
        assert isinstance(caught.value, mxgen.MxgenError) and name in str(caught.value)


def test_ops_compile_into_one_graph():
    cast = mxgen.load("quantize_mxfp8")
    matmul = mxgen.load({"format": "mxfp8", "scale_layout": "swizzled", "tile": {"sm_90": [128, 128, 64]}})

    def layer(x, w):
        return matmul(cast(x), cast(w))

    x, w = randn(4, 64), randn(8, 64)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, w), layer(x, w))


@pytest.mark.parametrize("spec", SHIPPED, ids=lambda spec: spec.name)
def test_every_shipped_spec_runs_on_the_cpu(spec):
    assert set(spec_check.run(mxgen.load(spec), CPU)) == {None}


@pytest.mark.parametrize("grouping", ["m", "n", "k"])
def test_every_grouping(grouping):
    op = mxgen.load({"op": "grouped_gemm", "format": "nvfp4", "scale_layout": "swizzled", "grouping": grouping})
    assert set(spec_check.run(op, CPU)) == {None}


def test_scales_swizzled_as_one_matrix_launch_only_listed_kernels(device, launched):
    op = mxgen.load({"op": "grouped_gemm", "format": "mxfp8", "scale_layout": "swizzled"})
    stored = [mxgen.reference.quantize(randn(*shape).float().numpy(), "mxfp8") for shape in ((5, 64), (1, 8, 64))]
    a, w = (from_reference(q, device, "swizzled") for q in stored)
    y = op(a, w, torch.tensor([5], dtype=torch.int32, device=device))
    assert mxgen.reference.check_matmul(y[None].float().cpu().numpy(), *stored, out=op.spec.out) is None
    assert launched and names(launched) <= set(op.kernels(device_for(device).machine.target))


def test_source_and_kernels():
    op = mxgen.load("mx_fp4_bf16")
    names = op.kernels(9.0)
    assert len(set(names)) == len(names) == op.source("sm90").count('extern "C"')
    assert op.source("sm_90", names[-1]).count('extern "C"') == 1 and f"{names[-1]}(" in op.source("sm_90", names[-1])
    with pytest.raises(mxgen.ArgumentError, match=f"kernel: got 'nope', expected one of {names[0]}"):
        op.source("sm_90", "nope")


@pytest.mark.parametrize("name", ["mx_fp4_bf16", "quantize_mxfp4"])
def test_blackwell_lists_its_fallback_too(name, monkeypatch):
    listed = mxgen.load(name).kernels("sm_120")
    monkeypatch.setenv("MXGEN_PORTABLE", "1")
    assert set(mxgen.load(name).kernels("sm_120")) < set(listed)


def test_a_spec_that_leaves_out_hopper_defaults_to_its_own_target():
    op = mxgen.load({"op": "quantize", "format": "mxfp8", "target": "sm_121"})
    assert op.source() == op.source("sm_121")


def test_an_explicit_tile_is_obeyed(device, launched):
    machine = device_for(device).machine
    problem = large_problem(load_spec({"format": "fp8_row"}), machine.target)
    a, w = (mxgen.quantize(randn(rows, 256), "fp8_row").to(device) for rows in (3, 72))
    best = candidates(problem, machine)[0]  # for large calls, so that auto would not choose it here
    op = mxgen.load({"format": "fp8_row", "tile": {machine.target.name: [best.m, best.n, best.k]}})
    launched.clear()
    y = op(a, w)
    assert any(f"{best.m}x{best.n}x{best.k}" in name for name in names(launched))
    assert names(launched) <= set(op.kernels(machine.target))
    stored = (to_reference(q) for q in (a, w))
    assert mxgen.reference.check_matmul(y.float().cpu().numpy(), *stored, out=op.spec.out) is None


def test_a_tile_that_cannot_be_built_names_its_line_and_the_nearest(tmp_path):
    (tmp_path / "odd.yaml").write_text("format: mxfp8\ntile: 100x128x128\n")
    with pytest.raises(
        mxgen.SpecError, match=r"odd\.yaml:2: tile: got \[100, 128, 128\].*nearest tiles that fit are \["
    ):
        mxgen.load(tmp_path / "odd.yaml")
    op = mxgen.load({"format": "mxfp8", "tile": {"sm_80": "100x128x128"}})
    assert op.kernels("sm_90")
    with pytest.raises(mxgen.SpecError, match="cannot be built for sm_80"):
        op.kernels("sm_80")


@pytest.mark.parametrize("spec", [spec for spec in SHIPPED if spec.is_matmul], ids=lambda spec: spec.name)
def test_the_listed_kernels_serve_every_size(spec):
    """What `mxgen build` caches is enough for a server, on a chip with any number of SMs."""
    target = TARGETS["sm_90"]
    listed, large = set(listed_kernels(spec, target)), large_problem(spec, target)
    for sms, n, k in ((132, 4096, 4096), (132, 8192, 8192), (132, 28672, 8192), (114, 200, 204), (78, 576, 2880)):
        for m in (1, 9, 16, 17, 33, 64, 100, 129, 256, 257, 1000, 2048, 4096, 8192, 16384):
            problem = resized(large, m, n, k)
            assert {kernel.name for kernel in set(plan_gemm(problem, Machine(target, sms)).kernels) - listed} == set()


def test_a_wrong_call_says_what_the_op_takes():
    op, x = mxgen.load("quantize_mxfp8"), randn(4, 32)
    for args, options in (((), {}), ((x, "mxfp8"), {}), ((x,), {"scale_layout": "plain"})):
        with pytest.raises(mxgen.ArgumentTypeError, match=r"quantize_mxfp8: .*op\(x, global_scale=\.\.\., importance"):
            op(*args, **options)
    with pytest.raises(mxgen.ArgumentError, match="kernel: got"):
        op.source(kernel=op.kernels())


@pytest.mark.parametrize(("matrices", "rows", "k"), [(3, 1, 32), (4, 100, 288), (2, 131, 160)])
def test_a_stack_with_swizzled_scales_gives_the_bits_of_one_tall_matrix(device, matrices, rows, k):
    x, w = randn(matrices, rows, k) * 2.0 ** torch.arange(rows)[:, None].remainder(9), randn(8, k)
    stack, tall, w = (
        mxgen.quantize(each, "mxfp8", scale_layout="swizzled").to(device) for each in (x, x.view(-1, k), w)
    )
    assert torch.equal(mxgen.gemm(stack, w).view(-1, 8), mxgen.gemm(tall, w))


def test_the_listed_kernels_serve_a_stack_with_swizzled_scales(device, launched):
    op = mxgen.load("mx_fp8_bf16")
    a, w = (mxgen.quantize(x, "mxfp8", scale_layout="swizzled").to(device) for x in (randn(2, 5, 64), randn(8, 64)))
    launched.clear()
    op(a, w)
    assert "join_scales" in names(launched)
    assert names(launched) <= set(op.kernels(device_for(device).machine.target))


@pytest.mark.parametrize("width", [2056, 2057])
def test_the_listed_kernels_serve_large_ragged_casts(width):
    x, listed = randn(65, width), {*mxgen.load("quantize_mxfp4").kernels("sm_90")}
    listed |= {*mxgen.load("dequantize_mxfp4").kernels("sm_90")}
    layout = load_spec("quantize_mxfp4").a.scale_layout
    with substituted(x.device, recorder := Recorder(Machine.typical(TARGETS["sm_90"]))):
        mxgen.load("quantize_mxfp4")(x), mxgen.load("quantize_mxfp4")(x.T)
        mxgen.quantize_both(x, "mxfp4", scale_layout=layout, scale_rounding=load_spec("quantize_mxfp4").scale_rounding)
        mxgen.dequantize(mxgen.quantize(x, "mxfp4"))
    assert {
        kernel.name for program in recorder.programs[:3] + recorder.programs[-1:] for kernel in program.kernels
    } <= listed
