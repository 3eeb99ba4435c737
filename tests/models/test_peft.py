"""peft's adapters on packed models, beside the same adapters on their decoded twins."""

import copy
import subprocess
import sys

import pytest
import torch

import mxgen
from mxgen.nn import Linear, convert, to_dense
from mxgen.nn.packed import PackedModule
from tests.support.tiny_models import causal_model, distance

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TOKENS = torch.arange(24).view(2, 12) * 7
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
OPTIONS = {"mixtral": EXPERTS, "gpt_oss": EXPERTS, "llama4_text": EXPERTS | {"intermediate_size_mlp": 64}}
ROUNDING = 2**-7  # packed layers round fp32 inputs to bf16
each_order = pytest.mark.parametrize("adapt_first", [False, True], ids=["convert_first", "adapt_first"])


def twins(kind="llama", skip=None):
    """A packed model, and a dense one with the same values. Packing that again changes none."""
    packed = convert(causal_model(kind, **OPTIONS.get(kind, {})).float(), skip=skip)
    return packed, to_dense(copy.deepcopy(packed))


def adapt(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "init_lora_weights": False} | options))


def adapted_twins(kind, adapt_first, **options):
    packed, dense = twins(kind)
    tuned = convert(adapt(copy.deepcopy(dense), **options)) if adapt_first else adapt(packed, **options)
    return tuned, adapt(dense, **options)


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def gradients(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_trains_alike(tuned, twin):
    assert any(isinstance(each, PackedModule) for each in tuned.modules())
    assert distance(logits(tuned), logits(twin)) < ROUNDING
    got, expected = gradients(tuned), gradients(twin)
    assert got.keys() == expected.keys()
    for name in expected:
        assert distance(got[name], expected[name]) < 2 * ROUNDING, name


@each_order
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
def test_lora_on_experts_trains_as_on_the_decoded_model(kind, adapt_first):
    tuned, twin = adapted_twins(kind, adapt_first, target_modules=["q_proj"], target_parameters=STACKS)
    assert_trains_alike(tuned, twin)
    with tuned.disable_adapter():
        assert torch.equal(logits(tuned), logits(twins(kind)[0]))


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "w1", "w2", "w3"]])
def test_experts_are_found_under_the_names_of_linear_layers(targets):
    tuned, twin = adapted_twins("mixtral", False, target_modules=targets)
    assert any("experts" in name for name in tuned.targeted_parameter_names)
    assert_trains_alike(tuned, twin)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "llama4_text"])
def test_saved_adapters_move_between_packed_and_dense_models(kind, tmp_path):
    tuned, twin = adapted_twins(kind, False, target_modules=["q_proj"], target_parameters=STACKS)
    twin.save_pretrained(tmp_path / "dense")
    tuned.save_pretrained(tmp_path / "packed")
    packed, dense = twins(kind)
    by_transformers = copy.deepcopy(packed)
    by_transformers.load_adapter(str(tmp_path / "dense"))
    assert torch.equal(logits(by_transformers), logits(tuned))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(packed, tmp_path / "dense")), logits(tuned))
    assert torch.equal(logits(peft.PeftModel.from_pretrained(dense, tmp_path / "packed")), logits(twin))


def test_two_adapters_on_experts_add_up():
    models = adapted_twins("mixtral", False, target_modules=[], target_parameters=STACKS)
    for model in models:
        torch.manual_seed(2)
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=STACKS, init_lora_weights=False)
        model.add_adapter("other", config)
        model.base_model.set_adapter(["default", "other"])
    assert_trains_alike(*models)


def test_adapted_bf16_experts_compile_to_one_graph(device):
    model = convert(causal_model("mixtral", **EXPERTS)).to(device)
    tuned = adapt(model, target_modules=[], target_parameters=STACKS)
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(6, 64, dtype=torch.bfloat16).to(device)
    inputs = x, torch.tensor([[0, 3], [1, -1], [3, 4]] * 2).to(device), torch.rand(6, 2).to(device)
    torch.compiler.reset()
    with torch.no_grad():
        y = experts(*inputs)
        assert torch.equal(torch.compile(experts, fullgraph=True, backend="aot_eager")(*inputs), y)
        with tuned.disable_adapter():
            assert distance(experts(*inputs), y) > 0.1


@each_order
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_dora_trains_as_on_the_decoded_model(kind, adapt_first):
    assert_trains_alike(*adapted_twins(kind, adapt_first, target_modules="all-linear", use_dora=True))


@each_order
@pytest.mark.parametrize("saved", ["lm_head", "mlp"])
def test_modules_to_save_are_trained_dense_and_reload(saved, adapt_first, tmp_path):
    tuned, twin = adapted_twins("llama", adapt_first, target_modules=["q_proj"], modules_to_save=[saved])
    assert_trains_alike(tuned, twin)
    torch.optim.SGD([p for p in tuned.parameters() if p.requires_grad], lr=0.1).step()
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(twins()[0], tmp_path)), logits(tuned))


def test_a_classifiers_head_is_trained():
    config = causal_model(pad_token_id=0).config
    packed = convert(transformers.AutoModelForSequenceClassification.from_config(config).float())
    tuned = adapt(packed, task_type="SEQ_CLS", target_modules="all-linear")
    tuned(TOKENS, labels=torch.tensor([0, 1])).loss.backward()
    assert packed.score.modules_to_save["default"].weight.grad.any()


@each_order
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"use_dora": True, "modules_to_save": ["lm_head"]}), ("gpt_oss", {"target_parameters": STACKS})],
)
def test_merge_and_unload_keeps_the_whole_adapter(kind, options, adapt_first):
    tuned, twin = adapted_twins(kind, adapt_first, target_modules=["q_proj"], **options)
    with pytest.warns(mxgen.MxgenWarning, match="packed layers dense"):
        merged = tuned.merge_and_unload()
    assert isinstance(merged.model.layers[0].self_attn.k_proj, Linear)
    expected = twin.merge_and_unload().state_dict()
    torch.testing.assert_close(to_dense(merged).state_dict(), expected)


def test_unload_gives_the_packed_model_back():
    packed = twins("mixtral")[0]
    before, names = logits(packed), list(packed.state_dict())
    unloaded = adapt(packed, target_modules=["q_proj"], target_parameters=STACKS, modules_to_save=["lm_head"]).unload()
    assert torch.equal(logits(unloaded), before)
    assert list(unloaded.state_dict()) == names


def test_merging_in_place_is_refused_until_the_model_is_dense():
    tuned = adapt(twins("mixtral", skip="q_proj")[0], target_modules=["q_proj"], target_parameters=STACKS)
    before = logits(tuned)
    with pytest.raises(mxgen.ArgumentError, match="to_dense"):
        tuned.merge_adapter()
    assert torch.equal(logits(tuned), before)
    to_dense(tuned).merge_adapter()
    assert distance(logits(tuned), before) < ROUNDING
    with pytest.raises(mxgen.ArgumentError, match=r"unmerge_adapter\(\) before"):
        convert(tuned).unmerge_adapter()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"target_modules": ["k_proj"], "target_parameters": ["q_proj.weight"]}, "in target_modules"),
        ({"target_modules": ["q_proj"], "trainable_token_indices": {"lm_head": [1]}}, "token_indices: got a packed"),
        ({"target_modules": ["q_proj"], "init_lora_weights": "pissa"}, "'pissa', which needs a dense weight"),
        ({"target_modules": ["q_proj"], "init_lora_weights": "olora"}, "'olora', which needs a dense weight"),
    ],
)
def test_what_needs_a_dense_weight_is_refused(options, cause):
    packed = twins()[0]
    layers = [each for each in packed.modules() if isinstance(each, Linear)]
    with pytest.raises(mxgen.ArgumentError, match=cause):
        adapt(packed, **options)
    assert not any("weight" in layer.state_dict() for layer in layers)


@pytest.mark.parametrize("method", ["OSF", "Shira", "TrainableTokens"])
def test_methods_that_would_compute_with_the_codes_are_refused(method):
    config = getattr(peft, f"{method}Config")(target_modules=["q_proj"])
    with pytest.raises(mxgen.ArgumentError, match=r"q_proj: got a packed layer.*skip="):
        peft.get_peft_model(convert(causal_model(), "mxfp8"), config)


def test_another_method_applies_and_unloads():
    config = peft.IA3Config(target_modules=["q_proj", "up_proj"], feedforward_modules=[], init_ia3_weights=False)
    models = []
    for model in twins():
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, config))
    assert_trains_alike(*models)
    assert torch.equal(logits(models[0].unload()), logits(twins()[0]))


def test_resizing_a_packed_head_names_the_way_that_works():
    packed = twins()[0]
    with pytest.raises(AttributeError, match=r"packed weight.*skip='lm_head'"):
        packed.resize_token_embeddings(260, mean_resizing=False)
    to_dense(packed.lm_head)
    packed.resize_token_embeddings(260, mean_resizing=False)
    assert logits(packed).shape == (2, 12, 260)


def test_peft_may_be_imported_after_converting():
    program = """
import sys, torch, mxgen
model = mxgen.nn.convert(torch.nn.Sequential(torch.nn.Linear(32, 32)))
assert "peft" not in sys.modules
import peft
peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], use_dora=True))(torch.ones(1, 32))
"""
    subprocess.run([sys.executable, "-c", program], check=True)
