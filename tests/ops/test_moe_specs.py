"""`op: moe` in a spec: its keys, its op, and the kernels that it lists."""

import pickle

import pytest
import torch

import mxgen
from mxgen.ops import loaded
from mxgen.ops.dispatch import device_for
from mxgen.plan.moe.examples import example_layer
from mxgen.plan.moe.select import plan_moe
from mxgen.plan.variants import spec_kernels
from mxgen.spec import load_spec
from mxgen.targets import TARGETS, Machine
from mxgen.verify import spec_check
from tests.support.listing import listed_kernels
from tests.support.watching import watching

CPU = torch.device("cpu")
LAYER = {"op": "moe", "a": "bf16", "b": "mxfp4"}

each_shipped = pytest.mark.parametrize("name", ["moe_mxfp4", "moe_mxfp4_fp8"])


def arguments(dtype=torch.bfloat16, format="mxfp4", scale_layout="plain"):
    torch.manual_seed(0)
    w_in, w_out = (mxgen.quantize(torch.randn(3, n, 64) / 8, format, scale_layout=scale_layout) for n in (128, 64))
    return torch.randn(5, 64).to(dtype), w_in, w_out, torch.randint(3, (5, 2)), torch.rand(5, 2)


def test_the_op_passes_on_what_the_spec_fixes():
    options = {"epilogue": "swiglu_oai", "interleaved": True, "precision": "fast"}
    op = mxgen.load(LAYER | options | {"a": "mxfp8", "out_dtype": "fp16", "scale_layout": "swizzled"})
    given = arguments(torch.float16, scale_layout="swizzled")
    biases = {"bias_in": torch.randn(3, 128), "bias_out": torch.randn(3, 64)}
    expected = mxgen.moe(*given, **biases, **options, activation="mxfp8")
    assert torch.equal(op(*given, **biases), expected) and torch.equal(
        pickle.loads(pickle.dumps(op))(*given, **biases), expected
    )
    assert "moe, mxfp8 with plain scales by mxfp4 with swizzled scales, then swiglu_oai" in repr(op)


def test_the_defaults_are_those_of_the_function():
    x, w_in, w_out, *routing = arguments()
    op, expected = mxgen.load(LAYER), mxgen.moe(x, w_in, w_out, *routing)
    assert torch.equal(op(x, w_in.repack(), w_out.repack(), *routing), expected)
    assert torch.equal(torch.compile(op, fullgraph=True, backend="aot_eager")(x, w_in, w_out, *routing), expected)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a: bf16\ntile: auto", "4: tile: this key is for op gemm or grouped_gemm, but the op is moe"),
        ("a: bf16\ninputs: {r: row}", "4: inputs: this key is for op gemm or grouped_gemm, but"),
        ("a: bf16\nepilogue: y * r", r"4:15: epilogue: .*'r'"),
        ("a: bf16\nepilogue: relu\ninterleaved: true", "5:14: interleaved: .* unless the epilogue uses gate and up"),
        ("a: bf16\nout_dtype: fp16", "4: out_dtype: got 'fp16', expected bf16: .* type of its tokens"),
        ("a: fp8_row\nout_dtype: fp32", "4: out_dtype: got 'fp32', expected bf16 or fp16"),
        ("a: {format: mxfp8, scale_layout: swizzled}", "3: a: got swizzled scales, expected no scale_layout"),
        ("precision: fast", "1: a: no format"),
    ],
)
def test_a_wrong_spec_names_its_line_and_key(tmp_path, lines, message):
    (tmp_path / "layer.yaml").write_text(f"op: moe\nb: mxfp4\n{lines}\n")
    with pytest.raises(mxgen.SpecError, match=rf"layer\.yaml:{message}"):
        mxgen.load(tmp_path / "layer.yaml")


def test_arguments_must_match_the_spec():
    op, (x, w_in, w_out, *routing) = mxgen.load("moe_mxfp4"), arguments()
    _, other_in, other_out, *_ = arguments(format="nvfp4")
    for given, message in [
        ((x.half(), w_in, w_out, *routing), "x: got a torch.float16 tensor, expected a torch.bfloat16"),
        ((x, other_in, w_out, *routing), "w_in: got nvfp4 with plain scales, expected mxfp4"),
        ((x, w_in, other_out, *routing), "w_out: got nvfp4"),
        ((x, w_in, w_out), r"op\(x, w_in, w_out, expert_ids, expert_weights, bias_in=\.\.\., bias_out=\.\.\.\)"),
    ]:
        with pytest.raises(mxgen.MxgenError, match=message):
            op(*given)


@pytest.mark.parametrize(
    "keys",
    [
        {"a": "fp16", "b": "fp16", "epilogue": "y"},
        {"a": "nvfp4", "b": "nvfp4", "scale_layout": "swizzled", "epilogue": "relu2", "precision": "fp8"},
        {"a": "fp8_1x128", "b": "fp8_128x128", "epilogue": "swiglu_oai", "interleaved": True},
    ],
    ids=lambda keys: keys["a"],
)
def test_other_layers_pass_their_check_and_plan_for_every_target(keys):
    op = mxgen.load(LAYER | keys)
    assert set(spec_check.run(op, CPU)) == {None}
    assert all(spec_kernels(op.spec, target, main_only=True) for target in TARGETS.values())


@each_shipped
@pytest.mark.parametrize("wrong", [{"bias_out": None}, {"interleaved": True}], ids=str)
def test_a_wrong_layer_fails_its_check(monkeypatch, name, wrong):
    monkeypatch.setattr(loaded, "run_moe", lambda *tensors, **options: mxgen.moe(*tensors, **options | wrong))
    assert None not in set(spec_check.run(mxgen.load(name), CPU))


def test_the_check_passes_on_generated_kernels_that_the_spec_lists(device):
    op = mxgen.load("moe_mxfp4")
    with watching() as launches:
        assert set(spec_check.run(op, device)) == {None}
    assert launches and {launch.kernel.name for launch in launches} <= set(
        op.kernels(device_for(device).machine.target)
    )


@each_shipped
def test_the_listed_kernels_serve_every_size(name):
    """What `mxgen build` caches is enough for a server, on a chip with any number of SMs."""
    spec, target = load_spec(name), TARGETS["sm_90"]
    listed = set(listed_kernels(spec, target))
    for sms, sizes in ((132, (128, 8, 2048, 768)), (114, (32, 4, 2880, 2880)), (78, (512, 10, 204, 72))):
        for tokens in (1, 3, 16, 100, 256, 1000, 4096, 32768):
            layer = example_layer(spec.b.format, tokens, *sizes, expression=spec.expression, activation=spec.activation)
            assert {kernel.name for kernel in set(plan_moe(layer, Machine(target, sms)).kernels) - listed} == set()
