"""Gated MLPs that `convert` runs as two matmuls."""

import copy
import gc
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, load_model, save_model
from torch.multiprocessing.reductions import StorageWeakRef

import mxgen
from mxgen.nn import convert, joining, products
from tests.support.tiny_models import causal_model, distance, values

X = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1)).bfloat16()
TOKENS = torch.arange(3, 15)[None]


class MLP(torch.nn.Module):
    """Up is much larger than gate, so that neither can do with the other's scales."""

    def __init__(self, inner=160, bias=False):
        super().__init__()
        torch.manual_seed(0)
        self.gate_proj, self.up_proj = (torch.nn.Linear(64, inner, bias) for _ in range(2))
        self.down_proj, self.act_fn = torch.nn.Linear(inner, 64, bias), torch.nn.SiLU()
        self.up_proj.weight.data *= 11
        self.bfloat16()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def calls(monkeypatch):
    """The name, operands and options of each cast and matmul."""
    made = []

    def watch(function):
        def watched(*operands, **options):
            made.append((function.__name__, operands, options))
            return function(*operands, **options)

        monkeypatch.setattr(products, function.__name__, watched)

    for function in (mxgen.quantize, mxgen.gemm):
        watch(function)
    return made


def both(build, *formats):
    return convert(build(), *formats, fuse_mlp=True), convert(build(), *formats)


def by_steps(mlp, x):
    """The fused arithmetic, from each layer's own weight: nothing is rounded before the gate."""

    def project(layer, x):
        if layer.activation:
            scale = layer.input_global_scale
            x = values(
                mxgen.quantize(x, layer.activation, global_scale=None if scale is None else scale.view(torch.float32))
            )
        return F.linear(x.double(), values(layer.weight).double(), None if layer.bias is None else layer.bias.double())

    rows = x.flatten(0, -2)
    hidden = (mlp.act_fn(project(mlp.gate_proj, rows)) * project(mlp.up_proj, rows)).float()
    direct = mlp.down_proj.activation in ("mxfp8", "nvfp4", "fp8_1x128")
    return project(mlp.down_proj, hidden if direct else hidden.bfloat16()).to(x.dtype).view(x.shape)


def assert_fused(mlp, calls, x=X):
    """Two matmuls, of which the first reads the layers' own memory, and that is all the memory there is."""
    calls.clear()
    torch.testing.assert_close(mlp(x), by_steps(mlp, x))
    first, _ = (operands[1] for name, operands, _ in calls if name == "gemm")
    assert first.data.data_ptr() == mlp.gate_proj.weight_data.data_ptr()
    storages = {p.untyped_storage().data_ptr(): p.untyped_storage().nbytes() for p in mlp.parameters()}
    assert sum(storages.values()) == sum(p.nbytes for p in mlp.parameters())


@pytest.mark.parametrize(
    ("weight", "activation", "casts"),
    [
        ("mxfp4", None, 0),
        ("nvfp4", None, 0),
        ("nvfp4", "nvfp4", 1),
        ("mxfp6_e2m3", "mxfp8", 1),
        ("fp8_tensor", "fp8_tensor", 2),
        ("fp8_row", "fp8_row", 2),
        ("fp8_128x128", "fp8_1x128", 1),
    ],
)
@pytest.mark.parametrize(("inner", "bias"), [(128, False), (163, True)])
def test_formats_biases_and_ragged_sizes(calls, weight, activation, casts, inner, bias):
    fused, plain = both(lambda: MLP(inner, bias), weight, activation)
    assert_fused(fused, calls)
    assert len(calls) == 2 + casts
    assert list(fused.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("formats", [("nvfp4", None), ("fp8_128x128", "fp8_1x128")])
def test_on_generated_kernels(device, formats):
    mlp = convert(MLP(), *formats, fuse_mlp=True)
    expected = mlp(X)
    assert distance(mlp.to(device)(X.to(device)).cpu(), expected) < 2**-6


def test_inputs_of_any_shape_and_dtype():
    fused, plain = both(lambda: MLP(bias=True))
    fused.up_proj.bias = plain.up_proj.bias = None
    for x in (X[0, 0], X.float(), X.half(), X.transpose(0, 1)):
        for autocast in (False, True):
            with torch.autocast("cpu", enabled=autocast):
                got, expected = fused(x=x), plain(x)
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype) and distance(got, expected) < 2**-6
    assert fused(X[:0]).shape == (0, 3, 64)
    with pytest.raises(mxgen.ArgumentError, match="input: got shape"):
        fused(X[..., :32])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2")),
        *(("llama", {"hidden_act": name, "mlp_bias": True}) for name in ("gelu", "gelu_new", "relu", "swish")),
    ],
)
def test_models_of_transformers(calls, kind, options):
    fused, plain = both(lambda: causal_model(kind, **options))
    mlp = fused.model.layers[0].mlp
    assert isinstance(mlp, type(plain.model.layers[0].mlp))
    assert_fused(mlp, calls, 8 * X)
    assert distance(fused(TOKENS).logits, plain(TOKENS).logits) < 2**-6


def through_a_file(mlp):
    torch.save(mlp, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assigned(mlp):
    with torch.device("meta"):
        empty = convert(MLP(), "nvfp4", fuse_mlp=True)
    empty.load_state_dict({name: each.clone() for name, each in mlp.state_dict().items()}, assign=True)
    return empty


def emptied(mlp):
    state = copy.deepcopy(mlp.state_dict())
    mlp.to("meta").to_empty(device="cpu").load_state_dict(state)
    return mlp


COPIES = [copy.deepcopy, lambda mlp: pickle.loads(pickle.dumps(mlp)), through_a_file, assigned, emptied, MLP.float]


@pytest.mark.parametrize("change", COPIES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_copies_and_moves_stay_fused(calls, change, mode):
    with mode():
        mlp = convert(MLP(), "nvfp4", fuse_mlp=True)
        expected, changed = mlp(X), change(mlp)
        assert_fused(changed, calls)
        assert torch.equal(changed(X), expected)


def test_memory_that_a_load_replaces_is_freed():
    mlp = convert(MLP(), fuse_mlp=True)
    mlp(X)
    before = StorageWeakRef(mlp.gate_proj.weight_data.untyped_storage())
    mlp.load_state_dict(convert(MLP()).state_dict(), assign=True)
    assert before.expired()


@pytest.mark.parametrize("format", ["nvfp4", "fp8_tensor"])
def test_new_weights_are_used_however_they_come(calls, format):
    torch.compiler.reset()
    mlp = convert(MLP(), format, fuse_mlp=True)
    compiled, address = torch.compile(mlp, fullgraph=True, backend="aot_eager"), mlp.up_proj.weight_data.data_ptr()
    assert torch.equal(compiled(X), mlp(X))
    mlp.load_state_dict({"up_proj.weight": torch.randn(160, 64)}, strict=False)
    assert_fused(mlp, calls)
    assert mlp.up_proj.weight_data.data_ptr() == address
    mlp.gate_proj.load_state_dict({"weight": torch.randn(160, 64)}, assign=True)
    for _ in range(2):
        torch.testing.assert_close([mlp(X), compiled(X)], [by_steps(mlp, X)] * 2)
        mlp.up_proj.weight_data.data = mlp.up_proj.weight_data.flip(0)


def test_checkpoints(calls, tmp_path):
    fused, plain = both(causal_model, "nvfp4")
    save_model(fused, tmp_path / "state.safetensors")
    fused.save_pretrained(tmp_path / "fused")
    plain.save_pretrained(tmp_path / "plain")
    torch.testing.assert_close(load_file(tmp_path / "state.safetensors"), plain.state_dict())
    torch.testing.assert_close(*(load_file(tmp_path / each / "model.safetensors") for each in ("fused", "plain")))
    other = convert(causal_model(seed=1), "nvfp4", fuse_mlp=True)
    load_model(other, tmp_path / "state.safetensors")
    assert torch.equal(other(TOKENS).logits, fused(TOKENS).logits)
    other.load_state_dict(mxgen.load_checkpoint(tmp_path / "plain"), assign=True)
    assert_fused(other.model.layers[0].mlp, calls)
    assert torch.equal(other(TOKENS).logits, fused(TOKENS).logits)


def test_a_state_dict_shares_the_weights_memory_and_outlives_them(device):
    mlp = convert(MLP().to(device), "nvfp4", fuse_mlp=True)
    state, expected = mlp.state_dict(), [p.clone() for p in mlp.parameters()]
    addresses = {name: p.data_ptr() for name, p in mlp.named_parameters()}
    del mlp
    gc.collect()
    assert {name: state[name].data_ptr() for name in addresses} == addresses
    torch.testing.assert_close([state[name] for name in addresses], expected)


def test_memory_that_moves_in_place_is_followed():
    mlp = convert(MLP(), "nvfp4", fuse_mlp=True)
    state, expected = mlp.state_dict(), mlp(X)
    for parameter in mlp.parameters():
        parameter.share_memory_()
    assert torch.equal(mlp(X), expected)
    mlp.up_proj.weight_data.copy_(mlp.up_proj.weight_data.flip(0))
    torch.testing.assert_close(mlp(X), by_steps(mlp, X))
    assert all(p.is_shared() and state[name].data_ptr() == p.data_ptr() for name, p in mlp.float().named_parameters())


def test_temporary_scales_that_happen_to_adjoin_are_copied(monkeypatch):
    """CUDA's allocator often puts them so, and hands their memory out again before the matmul runs."""
    mlp = convert(MLP(), "fp8_tensor", fuse_mlp=True)
    pool, by_row = torch.empty(2, 160, 1), joining._by_row
    blocks = iter(pool)
    monkeypatch.setattr(joining, "_by_row", lambda *arguments: next(blocks).copy_(by_row(*arguments)))
    weight = joining.joined(mlp.gate_proj.weight, mlp.up_proj.weight)
    pool.zero_()
    expected = torch.cat([mxgen.dequantize(layer.weight) for layer in (mlp.gate_proj, mlp.up_proj)])
    assert torch.equal(mxgen.dequantize(weight), expected)


def test_a_projection_is_saved_alone(tmp_path):
    fused, plain = both(MLP, "nvfp4")
    save_model(fused.up_proj, tmp_path / "up.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "up.safetensors"), dict(plain.up_proj.state_dict()))


@pytest.mark.filterwarnings("error")
def test_converting_a_replaced_layer_fuses_again(calls):
    mlp = convert(MLP(), fuse_mlp=True)
    mlp.down_proj = MLP().down_proj
    assert_fused(convert(mlp, fuse_mlp=True), calls)


def test_calibrated_input_scales_are_kept(calls):
    fused, plain = both(MLP, "nvfp4", "nvfp4")

    def calibrate(**scales):
        state = {f"{name}_proj.input_global_scale": torch.tensor(value) for name, value in scales.items()}
        for mlp in (fused, plain):
            mlp.load_state_dict(state, strict=False)

    calibrate(gate=0.01, down=0.03)
    assert torch.equal(fused(X), plain(X))
    calibrate(up=0.01)
    assert_fused(fused, calls)
    fused.up_proj.input_global_scale.data.add_(1)
    assert fused(X).isnan().all()
    calibrate(up=0.013)
    assert torch.equal(fused(X), plain(X))


class Clamped(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=0.1)) * self.up_proj(x))


class Scaled(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x) * 2)


class Swapped(MLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))


class DroppedInTraining(MLP):
    def forward(self, x):
        y = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
        return F.dropout(y, 1.0) if self.training else y


class Residual(MLP):
    def forward(self, x):
        return x + super().forward(x)


class OwnSiLU(torch.nn.SiLU):
    def forward(self, x):
        return 2 * super().forward(x)


def changed(change):
    mlp = MLP()
    change(mlp)
    return mlp


OTHERS = [
    *(Clamped, Scaled, Swapped, DroppedInTraining, Residual),
    lambda: changed(lambda mlp: setattr(mlp, "act_fn", OwnSiLU())),
    lambda: changed(lambda mlp: setattr(mlp, "forward", lambda x: mlp.down_proj(mlp.up_proj(x)))),
    lambda: causal_model(hidden_act="gelu_10").model.layers[0].mlp,
]


@pytest.mark.parametrize("build", OTHERS)
def test_an_mlp_that_does_something_else_is_left_unfused(build):
    with pytest.warns(mxgen.MxgenWarning, match="fuse_mlp has no effect"):
        fused, plain = both(build)
    assert type(fused) is type(plain) and torch.equal(fused(X), plain(X))


def with_lora(mlp):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False), mlp)


LATER = [
    with_lora,
    lambda mlp: mlp.gate_proj.register_forward_hook(lambda _, __, y: 2 * y),
    lambda mlp: mlp.down_proj.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    lambda mlp: mlp.act_fn.register_forward_hook(lambda _, __, y: 2 * y),
    lambda mlp: setattr(mlp, "act_fn", torch.nn.Tanh()),
    lambda mlp: setattr(mlp.up_proj, "forward", mlp.gate_proj.forward),
    lambda mlp: setattr(mlp.up_proj, "activation", "mxfp4"),
    lambda mlp: setattr(mlp, "up_proj", convert(MLP(), "mxfp8").up_proj),
]


@pytest.mark.parametrize("change", LATER)
def test_a_later_change_makes_it_run_unfused(change):
    fused, plain = both(MLP)
    before = fused(X)
    for mlp in (fused, plain):
        change(mlp)
    assert torch.equal(fused.bfloat16()(X), plain.bfloat16()(X)) and not torch.equal(fused(X), before)


@torch.enable_grad()
def test_gradients_are_those_of_the_unfused_layers():
    results = []
    for mlp in both(lambda: MLP(bias=True)):
        x = X.clone().requires_grad_()
        results.append(torch.autograd.grad(mlp(x).square().sum(), (x, mlp.gate_proj.bias)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("how", ["hooks", "preloaded", "offloaded"])
@pytest.mark.parametrize("first", [False, True])
def test_accelerate(how, first):
    accelerate = pytest.importorskip("accelerate")
    attach = {
        "hooks": lambda model: accelerate.dispatch_model(model, {"0": "cpu"}, force_hooks=True),
        "preloaded": lambda model: accelerate.cpu_offload(model, "cpu", preload_module_classes=["MLP"]),
        "offloaded": lambda model: accelerate.cpu_offload(model, "cpu"),
    }[how]
    fused, plain = both(MLP, "nvfp4")
    model = torch.nn.Sequential(MLP())
    model = convert(attach(model), "nvfp4", fuse_mlp=True) if first else attach(convert(model, "nvfp4", fuse_mlp=True))
    for _ in range(2):
        assert torch.equal(model(X), (plain if how == "offloaded" else fused)(X))
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(model(X), fused(X))
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(X), fused(X))


@pytest.mark.parametrize("kind", ["gemma2", "mixtral"])
def test_compiling(kind):
    torch.compiler.reset()
    mlp = convert(causal_model(kind), "nvfp4", "mxfp8", fuse_mlp=True).model.layers[0].mlp
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (X, X.repeat(2, 3, 1)):
        assert torch.equal(compiled(x), mlp(x))


def test_the_option_is_a_flag():
    with pytest.raises(mxgen.ArgumentTypeError, match="fuse_mlp: got 'yes'"):
        convert(MLP(), fuse_mlp="yes")
