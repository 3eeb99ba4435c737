"""Layers with packed weights."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import mxgen
from mxgen import reference
from mxgen.formats import BF16, PRESETS
from mxgen.nn import Linear, convert
from mxgen.ops.qtensor import to_reference
from tests.support.tiny_models import causal_model, distance, mlp, values

X = torch.randn(2, 3, 160, generator=torch.Generator().manual_seed(1)).bfloat16()
TOKENS = torch.arange(3, 15)[None]
RECIPES = [("mxfp4", None), ("nvfp4", "nvfp4"), ("fp8_128x128", "fp8_1x128")]
each_recipe = pytest.mark.parametrize(("weight", "activation"), RECIPES)


@pytest.mark.parametrize("format", [*PRESETS, "e2m3_e4m3_16"])
@pytest.mark.parametrize("cast_input", [False, True])
def test_a_layer_is_the_product_of_the_default_casts(format, cast_input):
    layer, x = mlp()[0], X.flatten(0, 1)
    w = mxgen.quantize(layer.weight, format)
    assert convert(layer, format, format if cast_input else None) is layer
    expected = mxgen.gemm(mxgen.quantize(x, format) if cast_input else x, w, bias=layer.bias.detach())
    assert torch.equal(layer(X), expected.view(2, 3, -1))
    assert layer(X[0, 0]).shape == (192,) and layer(X[:0]).shape == (0, 3, 192)
    assert torch.equal(values(layer.weight), values(w))
    assert [name for name, p in layer.named_parameters() if p.is_floating_point()] == ["bias"]


@each_recipe
def test_on_generated_kernels(device, weight, activation):
    layer = convert(mlp()[0].to(device), weight, activation)
    x = X.flatten(0, 1).to(device).requires_grad_()
    y = layer(x)
    operands = to_reference(mxgen.quantize(x, activation) if activation else x), to_reference(layer.weight)
    got, bias = y.detach().float().cpu().numpy(), layer.bias.detach().float().cpu().numpy()
    assert reference.check_matmul(got, *operands, bias, out=BF16) is None
    y.backward(y.detach())
    assert distance(x.grad, y.detach().float() @ values(layer.weight)) < 2**-7


def test_a_forward_pass_is_one_operator():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            if not function.is_view:
                seen.append(function.name())
            return function(*arguments, **options or {})

    seen, layer = [], convert(mlp()[0], "nvfp4")
    with torch.no_grad(), Record():
        layer(X)
    assert seen == ["mxgen::gemm"]


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_changing_dtype_leaves_codes_and_scales_alone(weight, activation, dtype):
    model = convert(mlp(), weight, activation)
    before, expected = values(model[0].weight), model(X)
    model.to(dtype)
    assert torch.equal(values(model[0].weight), before) and model[0].weight.dtype == model[0].bias.dtype == dtype
    assert model(X.to(dtype)).dtype == dtype
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model.bfloat16()(X.float()), expected)


@each_recipe
def test_saving_and_loading_in_place(weight, activation, tmp_path):
    source, file = convert(mlp(), weight, activation), tmp_path / "model.safetensors"
    save_file(source.state_dict(), file)
    for state in (load_file(file), mxgen.load_checkpoint(file), mlp().state_dict()):
        target = convert(mlp(seed=1), weight, activation)
        addresses, keys = [p.data_ptr() for p in target.parameters()], list(state)
        assert not torch.equal(target(X), source(X))
        target.load_state_dict(state)
        assert torch.equal(target(X), source(X))
        assert [p.data_ptr() for p in target.parameters()] == addresses and list(state) == keys


@each_recipe
def test_a_model_built_on_meta_never_holds_dense_weights(weight, activation):
    source = convert(mlp(), weight, activation)
    with torch.device("meta"):
        assigned, filled = convert(mlp(), weight, activation), convert(mlp(), weight, activation)
    assigned.load_state_dict(source.state_dict(), assign=True)
    filled.to_empty(device="cpu").load_state_dict(source.state_dict())
    assert torch.equal(assigned(X), source(X)) and torch.equal(filled(X), source(X))


def test_copies_are_independent():
    model, buffer = convert(mlp(), "nvfp4"), io.BytesIO()
    with torch.inference_mode():
        expected = model(X)
    torch.save(model, buffer)
    buffer.seek(0)
    copies = copy.deepcopy(model), torch.load(buffer, weights_only=False)
    model(X).sum().backward()
    model[0].weight_data.data = torch.zeros_like(model[0].weight_data)
    assert not torch.equal(model(X), expected)
    assert all(torch.equal(other(X), expected) for other in copies)


def test_other_formats_and_versions_are_refused():
    target, state = convert(mlp(), "mxfp8"), convert(mlp(), "mxfp8_e5m2").state_dict()
    with pytest.raises(mxgen.ArgumentError, match=r"0\.weight: got mxfp8_e5m2 .* expected mxfp8"):
        target.load_state_dict(state)
    with pytest.raises(mxgen.ArgumentError, match=r"2\.weight: got mxfp4 .* expected mxfp8"):
        target.load_state_dict({"2.weight": mxgen.quantize(mlp()[2].weight, "mxfp4")}, strict=False)
    state["0.weight_format"] = torch.tensor(list(b'{"version": 2}'), dtype=torch.uint8)
    with pytest.raises(mxgen.ArgumentError, match="got format version 2, expected 1"):
        target.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Missing.*0\.weight_format"):
        target.load_state_dict({})


def test_constructors():
    q = mxgen.quantize(mlp()[0].weight, "nvfp4", scale_layout="swizzled")
    assert torch.equal(Linear.from_qtensor(q)(X), mxgen.gemm(X, q))
    layer = Linear(160, 8, weight="mxfp6_e3m2", dtype=torch.bfloat16)
    before = layer(X)
    layer.reset_parameters()
    assert layer.weight.shape == (8, 160) and "mxfp6_e3m2" in repr(layer) and not torch.equal(layer(X), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": "mxfp5"}, "weight: got 'mxfp5'"),
        ({"weight": "bf16"}, "weight: got 'bf16'"),
        ({"activation": "int8"}, "activation: got 'int8'"),
        ({"precision": "loose"}, "precision: got 'loose'"),
        ({"skip": ["0", "lm_haed"]}, "skip: got 'lm_haed'"),
    ],
)
def test_bad_options_leave_the_model_unchanged(options, message):
    model = mlp()
    with pytest.raises(mxgen.ArgumentError, match=message):
        convert(model, **options)
    assert type(model[0]) is type(model[2]) is torch.nn.Linear


def test_converting_nothing_warns():
    with pytest.warns(mxgen.MxgenWarning, match="unchanged"):
        convert(convert(mlp()), "nvfp4")


@pytest.mark.parametrize("skip", ["mlp", ["gate_proj", "layers.*.mlp.[ud]*"], lambda name, _: ".mlp." in name])
@pytest.mark.parametrize("tied", [False, True])
def test_skipped_and_tied_layers_are_left_alone(skip, tied):
    model = convert(causal_model(tie_word_embeddings=tied), skip=skip)
    packed = {name.split(".")[-1] for name, module in model.named_modules() if isinstance(module, Linear)}
    assert packed == {"q_proj", "k_proj", "v_proj", "o_proj"} | (set() if tied else {"lm_head"})


def test_torchs_fused_transformer_layer_does_not_bypass_the_packed_weights():
    layer = convert(torch.nn.TransformerEncoderLayer(160, 2, 64, 0.0, batch_first=True).eval())
    with torch.no_grad():
        got = layer(X.float())
    assert distance(got, layer.train()(X.float())) < 1e-3
    with pytest.raises(mxgen.ArgumentTypeError, match="packed weight"):
        torch.nn.functional.linear(X, layer.linear1.weight)


def test_a_hugging_face_model_saves_and_loads(tmp_path):
    source, target = convert(causal_model(), "nvfp4"), convert(causal_model(seed=1), "nvfp4")
    source.save_pretrained(tmp_path, max_shard_size="20KB")
    target.load_state_dict(mxgen.load_checkpoint(tmp_path))
    assert torch.equal(target(TOKENS).logits, source(TOKENS).logits)


@each_recipe
def test_gradients_pass_through_and_no_dense_weight_is_saved(weight, activation):
    layer, x, saved = convert(mlp(dtype=torch.float32)[0], weight, activation), X.float().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x).mul_(2)
    assert {t.data_ptr() for t in saved if t.dim()} <= {p.data_ptr() for p in layer.parameters()}
    grad = torch.randn_like(y)
    y.backward(grad)
    torch.testing.assert_close(x.grad, 2 * grad @ values(layer.weight))
    torch.testing.assert_close(layer.bias.grad, 2 * grad.sum((0, 1)))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxfp8"])
def test_lora_gradients_equal_those_of_the_decoded_model(format):
    peft = pytest.importorskip("peft")
    packed, dense = convert(causal_model().float(), format), causal_model().float()
    for name, layer in packed.named_modules():
        if isinstance(layer, Linear):
            twin = dense.get_submodule(name)
            twin.weight.data = values(layer.weight)
            twin.register_forward_pre_hook(lambda _, xs: xs[0] + (xs[0].bfloat16() - xs[0]).detach())
    models, gradients = [], []
    for model in (packed, dense):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        models.append(peft.get_peft_model(model, config))
        models[-1](TOKENS, labels=TOKENS).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert distance(*gradients) < 2**-9  # the order of fp32 sums can tip an input's rounding to bf16
    for safe in (False, True):
        with pytest.raises(mxgen.ArgumentError, match="merge_and_unload"):
            models[0].merge_adapter(safe_merge=safe)


@each_recipe
def test_compiles_to_one_graph_with_gradients(weight, activation):
    torch.compiler.reset()
    model = convert(mlp(), weight, activation)
    results = []
    for run in (model, torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")):
        x = X.clone().requires_grad_()
        y = run(x)
        results.append((y, *torch.autograd.grad(y, (x, model[0].bias), y.detach())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.gpu
@each_recipe
@torch.no_grad()
def test_a_graph_follows_new_inputs_and_new_weights(weight, activation):
    model, other = convert(mlp(), weight, activation).cuda(), convert(mlp(seed=1), weight, activation)
    x, graph = X.cuda(), torch.cuda.CUDAGraph()
    model(x)
    with torch.cuda.graph(graph):
        y = model(x)
    x.mul_(-3)
    model.load_state_dict(other.state_dict())
    graph.replay()
    assert torch.equal(y, other.cuda()(x))


@pytest.mark.gpu
@torch.no_grad()
def test_inductor_equals_eager():
    torch.compiler.reset()
    layers = [convert(mlp()[0].cuda(), weight, activation) for weight, activation in RECIPES]

    def run(x):
        return [layer(x) for layer in layers]

    torch.testing.assert_close(torch.compile(run, fullgraph=True)(X.cuda()), run(X.cuda()), rtol=0, atol=0)


def test_assigning_to_a_packed_weight_is_refused():
    layer, dense = Linear(64, 8), torch.nn.Parameter(torch.zeros(8, 64))
    for owner, name in ((layer, "weight"), (layer.weight, "data"), (layer.weight, "global_scale")):
        with pytest.raises(mxgen.ArgumentTypeError, match=f"{name}: .*load_state_dict"):
            setattr(owner, name, dense)


@each_recipe
def test_module_type_leaves_codes_and_scales_alone(weight, activation):
    layer = convert(mlp()[0], weight, activation)
    before = values(layer.weight)
    assert layer.type(torch.float16).bias.dtype == torch.float16
    assert torch.equal(values(layer.weight), before)


@pytest.mark.parametrize("change", [convert, mxgen.nn.convert_for_training])
def test_a_refused_conversion_changes_no_layer(change):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8).double())
    with pytest.raises(mxgen.ArgumentTypeError, match=r"1\.weight: got torch\.float64"):
        change(model)
    with pytest.raises(mxgen.ArgumentTypeError, match="skip: got int"):
        change(model, skip=0)
    assert type(model[0]) is torch.nn.Linear
    assert type(change(model, skip="1")[0]) is not torch.nn.Linear


def test_a_bias_must_be_a_tensor():
    with pytest.raises(mxgen.ArgumentTypeError, match="bias: got bool"):
        Linear.from_qtensor(mxgen.quantize(X[0], "mxfp4"), True)


@torch.no_grad()
def test_a_warm_call_follows_every_change(device):
    """Layers keep their call from one time to the next, and those that are alike share what was prepared."""
    layer, twin = (convert(mlp(seed)[0].to(device)) for seed in (0, 1))
    x = X.to(device)

    def check(x=x):
        for each in (layer, twin, layer):
            expected = mxgen.gemm(x, each.weight, bias=each.bias, precision=each.precision)
            assert torch.equal(each(x), expected) and torch.equal(each(x), expected)

    for each in (x, x.half(), x[:1], x.transpose(0, 1), torch.cat([x, x], -1)[..., 1:161]):
        check(each)
    layer.bias.data = torch.ones_like(layer.bias)
    check()
    layer.bias = None
    check()
    layer.weight_data.data = twin.weight_data.flip(0)
    check()
    layer.load_state_dict({"weight": mxgen.quantize(torch.randn(192, 160, device=device), "mxfp4")}, assign=True)
    check()
    with pytest.raises(mxgen.ArgumentError):
        layer(x[..., 1:])
    layer.precision = "none"
    with pytest.raises(mxgen.ArgumentError, match="precision"):
        layer(x)


def test_a_compiled_model_may_slice_its_layers():
    """transformers' models do. A slice is a new ModuleList, so Dynamo traces the hook that watches for libraries."""
    pytest.importorskip("transformers.modeling_utils")
    layers = torch.nn.ModuleList([mxgen.nn.Linear(32, 32), torch.nn.ReLU()])
    x, first = torch.randn(2, 32), lambda x: layers[:1][0](x)
    with torch.no_grad():
        assert torch.equal(torch.compile(first, fullgraph=True, backend="eager")(x), first(x))
