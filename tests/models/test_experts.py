"""The converted experts of transformers' models: as one call of `moe`, and step by step."""

import copy
import pickle

import pytest
import torch

import mxgen
from mxgen.nn import convert, products
from mxgen.nn import experts as experts_module
from tests.support.tiny_models import causal_model, distance, values
from tests.support.watching import watching

pytest.importorskip("transformers", minversion="5")

SIZES = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 96, "moe_intermediate_size": 96}
X = 4 * torch.randn(4, 64, generator=torch.Generator().manual_seed(1)).bfloat16()  # reaches gpt-oss's limit
IDS = torch.tensor([[4, 0], [0, 1], [3, 4], [0, 4]])
WEIGHTS = torch.rand(4, 2, generator=torch.Generator().manual_seed(2))

each_kind = pytest.mark.parametrize("kind", ["gpt_oss", "mixtral", "qwen3_moe"])


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of `moe`."""
    made = []

    def watched(*tensors, **options):
        made.append(options)
        return mxgen.moe(*tensors, **options)

    monkeypatch.setattr(experts_module, "moe", watched)
    return made


def dense_experts(kind):
    dense = causal_model(kind, **SIZES).model.layers[0].mlp.experts
    for parameter in dense.parameters():
        parameter.data.normal_(0, 0.1)
    dense.config._experts_implementation = "eager"
    return dense


def packed_and_decoded(kind):
    """Converted experts, and the original module with their weights, in fp32."""
    dense = dense_experts(kind)
    packed = convert(copy.deepcopy(dense), "nvfp4")
    for name in experts_module.PROJECTIONS:
        decoded = values(getattr(packed, name))
        getattr(dense.float(), name).data = decoded.mT.contiguous() if dense.is_transposed else decoded
    return packed, dense


def with_gradients(module, x, ids, weights, call=None):
    inputs = [x.clone().requires_grad_(), weights.clone().requires_grad_()]
    y = (module if call is None else call)(inputs[0], ids, inputs[1])
    inputs += [p for name, p in module.named_parameters() if name.endswith("bias")]
    return [y, *torch.autograd.grad(y.square().sum(), inputs)]


def by_steps(module, x):
    with torch.enable_grad():
        return module(x, IDS, WEIGHTS.clone().requires_grad_()).detach()


@each_kind
@torch.no_grad()
def test_one_call_of_moe_equals_the_original_module(calls, kind):
    packed, dense = packed_and_decoded(kind)
    assert all(torch.equal(getattr(packed, key), entry) for key, entry in packed.state_dict().items())
    got = packed(X, IDS, WEIGHTS)
    assert len(calls) == 1 and got.dtype == X.dtype and distance(got, dense(X.float(), IDS, WEIGHTS)) < 2**-7
    assert packed(X[:0], IDS[:0], WEIGHTS[:0]).shape == (0, 64)


@torch.no_grad()
def test_experts_run_on_generated_kernels(device):
    packed, dense = packed_and_decoded("gpt_oss")
    with watching() as launches:
        got = packed.to(device)(*(each.to(device) for each in (X, IDS, WEIGHTS))).cpu()
    assert 0 < len(launches) <= 5 and distance(got, dense(X.float(), IDS, WEIGHTS)) < 2**-7


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gradients_reach_the_input_the_routing_weights_and_the_biases(kind, dtype):
    packed, dense = packed_and_decoded(kind)
    got = with_gradients(packed.to(dtype), X.to(dtype) / 4, IDS, WEIGHTS)
    expected = with_gradients(dense, X.float() / 4, IDS, WEIGHTS)
    assert len(got) == 3 + 2 * dense.has_bias
    assert all(distance(*pair) < 0.02 for pair in zip(got, expected, strict=True))


@each_kind
def test_a_whole_model_uses_moe_and_trains_its_router(calls, kind):
    model, tokens = convert(causal_model(kind, **SIZES), "mxfp4"), torch.arange(3, 15)[None]
    with torch.no_grad():
        fused = model(tokens).logits
    model.requires_grad_(False)
    router = next(p for name, p in model.named_parameters() if name.endswith(("gate.weight", "router.weight")))
    router.requires_grad_()
    logits = model(tokens).logits
    logits.square().sum().backward()
    assert len(calls) == 1 and distance(fused, logits) < 2**-6 and router.grad.any()


@pytest.mark.parametrize(
    ("activation", "by_default"),
    [("fp8_row", True), ("mxfp8", True), ("fp8_tensor", False), ("fp8_128x128", False), ("nvfp4", False)],
)
@torch.no_grad()
def test_scales_that_span_rows_are_kept_unless_fusing_is_asked_for(calls, activation, by_default):
    plain, fused = (
        convert(dense_experts("mixtral"), "mxfp4", activation, precision="fast", fuse_mlp=fuse)
        for fuse in (False, True)
    )
    got = plain(X, IDS, WEIGHTS)
    assert len(calls) == by_default
    assert distance(got, by_steps(plain, X)) <= (2**-4 if by_default else 0)
    assert torch.equal(fused(X, IDS, WEIGHTS)[:1], fused(X[:1], IDS[:1], WEIGHTS[:1]))
    assert [(call["activation"], call["precision"]) for call in calls[-2:]] == [(activation, "fast")] * 2


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
@torch.no_grad()
def test_a_gate_that_changes_after_converting_is_obeyed(calls, kind):
    packed, dense = packed_and_decoded(kind)
    for module in (packed, dense):
        module.limit, module.act_fn = 1.0, torch.nn.Tanh()
    assert distance(packed(X, IDS, WEIGHTS), dense(X.float(), IDS, WEIGHTS)) < 2**-6 and not calls


@torch.no_grad()
def test_a_hook_on_the_activation_runs(calls):
    packed = convert(dense_experts("mixtral"))
    with packed.act_fn.register_forward_hook(lambda module, inputs, output: 0 * output):
        assert not packed(X, IDS, WEIGHTS).any() and not calls
    assert packed(X, IDS, WEIGHTS).any() and calls


@pytest.mark.parametrize(
    ("dtype", "autocast", "fused"),
    [
        (torch.float16, None, True),
        (torch.float32, None, False),
        (torch.float32, torch.bfloat16, True),
        (torch.float32, torch.float16, True),
        (torch.bfloat16, torch.float16, False),
    ],
)
@torch.no_grad()
def test_the_result_has_the_dtype_of_the_input(calls, dtype, autocast, fused):
    packed, x = convert(dense_experts("gpt_oss").to(dtype)), X.to(dtype)
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        got, expected = packed(x, IDS, WEIGHTS), by_steps(packed, x)
    assert len(calls) == fused and got.dtype == dtype and distance(got, expected) <= (2**-6 if fused else 0)


@torch.no_grad()
def test_routing_that_moe_refuses_still_works():
    packed, halves = convert(dense_experts("mixtral")), torch.full((4, 2), 0.5)
    expected = packed(X, IDS, halves)
    for ids, weights in ((IDS.to(torch.uint8), halves), (IDS, halves.double()), (IDS, halves[:, :1])):
        assert distance(packed(X, ids, weights), expected) < 2**-6


@pytest.mark.parametrize("absent", [5, -1, 2**40])
def test_an_id_of_no_expert_adds_nothing(monkeypatch, absent):
    def unwritten_rows_are_nan(a, w, offs, **options):
        y = mxgen.grouped_gemm(a, w, offs, **options)
        y[offs[-1] :] = torch.nan
        return y

    monkeypatch.setattr(products, "grouped_gemm", unwritten_rows_are_nan)
    packed, gone = convert(dense_experts("gpt_oss")), torch.tensor([[0, 1], [1, 1], [0, 0], [1, 0]]).bool()
    routing = IDS.masked_fill(gone, absent), WEIGHTS.masked_fill(gone, torch.nan)
    got, expected = with_gradients(packed, X, *routing), with_gradients(packed, X, IDS, WEIGHTS * ~gone)
    expected[2] *= ~gone
    torch.testing.assert_close(got, expected)
    with torch.no_grad():
        assert torch.equal(packed(X, *routing), packed(X, IDS, WEIGHTS * ~gone))


@pytest.mark.parametrize("kind", ["gpt_oss", "mixtral"])
def test_both_ways_compile_to_one_graph(kind):
    torch.compiler.reset()
    packed = convert(dense_experts(kind))
    compiled = torch.compile(packed, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        assert torch.equal(compiled(X, IDS, WEIGHTS), packed(X, IDS, WEIGHTS))
    got, expected = (with_gradients(packed, X, IDS, WEIGHTS, call) for call in (compiled, packed))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@torch.no_grad()
def test_a_pickle_that_does_not_name_its_gate_uses_moe(calls):
    packed = convert(dense_experts("gpt_oss"))
    expected = packed(X, IDS, WEIGHTS)
    del packed._gate_name  # as in 0.1.0
    assert torch.equal(pickle.loads(pickle.dumps(packed))(X, IDS, WEIGHTS), expected) and len(calls) == 2
