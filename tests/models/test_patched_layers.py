"""Converting layers that have accelerate's hooks, or another `forward` of their own."""

import copy
import functools
from types import MethodType

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import mxgen
from mxgen.nn import convert, convert_for_training
from tests.support.tiny_models import causal_model, mlp

accelerate = pytest.importorskip("accelerate")
hooks = pytest.importorskip("accelerate.hooks")

X = torch.randn(3, 160, generator=torch.Generator().manual_seed(1)).bfloat16()
TOKENS = torch.arange(3, 15)[None]
each_change = pytest.mark.parametrize("change", [convert, convert_for_training])


def hook_layers(model, *chained):
    for hook in chained:
        for layer in model[::2]:
            hooks.add_hook_to_module(layer, hook(), append=True)


def hook_and_unhook(model, _):
    hook_layers(model, hooks.ModelHook)
    hooks.remove_hook_from_submodules(model)


HOOKED = {
    "device_map": lambda model, _: accelerate.dispatch_model(model, {"0": "cpu", "2": "cpu"}, force_hooks=True),
    "disk": lambda model, folder: accelerate.dispatch_model(model, {"0": "disk", "2": "cpu"}, offload_dir=folder),
    "cpu_offload": lambda model, _: accelerate.cpu_offload(model, "cpu"),
    "preloaded": lambda model, _: accelerate.cpu_offload(model, "cpu", preload_module_classes=["Sequential"]),
    "chained": lambda model, _: hook_layers(model, hooks.ModelHook, lambda: hooks.AlignDevicesHook("cpu", True)),
    "removed": hook_and_unhook,
}


def results(model, device="cpu"):
    x = X.to(device, copy=True).requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y, x, y.detach())


@each_change
@pytest.mark.parametrize("how", HOOKED)
def test_hooks_change_no_result(change, how, tmp_path):
    model, expected = mlp(), results(change(mlp(), "nvfp4" if change is convert else "mxfp8"))
    HOOKED[how](model, tmp_path)
    assert torch.equal(model(X), mlp()(X)) and not torch.equal(model(X), expected[0])
    offloaded = model[0].weight.is_meta
    change(model, "nvfp4" if change is convert else "mxfp8")
    for _ in range(2):
        assert all(p.is_meta == offloaded for p in model[0].parameters())
        torch.testing.assert_close(results(model), expected, rtol=0, atol=0)
    hooks.remove_hook_from_submodules(model)
    torch.testing.assert_close(results(model), expected, rtol=0, atol=0)


def test_a_hooked_model_trains_and_then_packs():
    model, plain = mlp(), convert_for_training(mlp())
    HOOKED["device_map"](model, None)
    model = copy.deepcopy(convert_for_training(model))
    for each in (model, plain):
        each(X).sum().backward()
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    assert torch.equal(convert(model)(X), convert(plain)(X))


def test_offloaded_layers_run_on_the_execution_device(device):
    model = convert(accelerate.cpu_offload(mlp(), device))
    torch.testing.assert_close(results(model, device), results(convert(mlp().to(device)), device), rtol=0, atol=0)
    assert all(p.is_meta for p in model.parameters())


def test_an_offloaded_weight_is_freed_after_each_call(tmp_path):
    class Watch(hooks.ModelHook):
        def pre_forward(self, module, *arguments):
            storages.append(StorageWeakRef(module.weight_data.untyped_storage()))
            return arguments, {}

    storages, model = [], accelerate.disk_offload(convert(mlp()), tmp_path, "cpu")
    offloading = model[0]._hf_hook
    model[0]._hf_hook = hooks.SequentialHook(offloading, Watch())
    with torch.no_grad():
        assert torch.equal(model(X), convert(mlp())(X))
    assert [storage.expired() for storage in storages] == [True]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", {"tie_word_embeddings": True}), ("gpt_oss", {"num_local_experts": 4})],
)
@pytest.mark.parametrize("used", [False, True])
@torch.no_grad()
def test_from_pretrained_with_a_device_map(kind, options, used, tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    causal_model(kind, **options).save_pretrained(tmp_path / "dense")
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, tmp_path / "dense")
    places = {"model.rotary_emb": "cpu", "model.norm": "cpu"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers", "lm_head"], "disk"
    )
    model, plain = load(device_map=places, offload_folder=tmp_path / "offloaded"), convert(load())
    if used:
        model(TOKENS)
    assert torch.equal(convert(model)(TOKENS).logits, plain(TOKENS).logits)
    model.save_pretrained(tmp_path / "packed")
    saved = mxgen.load_checkpoint(tmp_path / "packed")
    name = "model.layers.0.self_attn.q_proj.weight"
    assert torch.equal(saved[name].data, plain.state_dict()[f"{name}_data"])


def wrap(layer):
    inner = layer.forward
    layer.forward = functools.wraps(inner)(lambda x: inner(x))


PATCHES = {
    "closure": [wrap],
    "partial": [lambda layer: setattr(layer, "forward", functools.partial(torch.nn.Linear.forward, layer))],
    "method": [lambda layer: setattr(layer, "forward", MethodType(lambda self, x: x @ self.weight.T, layer))],
    "another layer's": [lambda layer: setattr(layer, "forward", copy.deepcopy(layer).forward)],
    "under a hook": [wrap, lambda layer: hooks.add_hook_to_module(layer, hooks.ModelHook())],
    "over a hook": [lambda layer: hooks.add_hook_to_module(layer, hooks.ModelHook()), wrap],
}


@each_change
@pytest.mark.parametrize("how", PATCHES)
def test_any_other_patch_is_refused_before_a_layer_changes(change, how):
    model = mlp()
    for patch in PATCHES[how]:
        patch(model[2])
    before = model(X)
    with pytest.raises(mxgen.ArgumentError, match=r"^2: got a layer whose forward was replaced.* skip"):
        change(model)
    assert type(model[0]) is torch.nn.Linear and torch.equal(model(X), before)
    assert torch.equal(change(model, skip="2")(X), change(mlp(), skip="2")(X))


@each_change
@torch.no_grad()
def test_a_layer_that_was_compiled_follows_its_new_class(change):
    torch.compiler.reset()
    model = mlp()
    model[0].compile(backend="eager")
    model(X)
    assert torch.equal(change(model)(X), change(mlp())(X))
