"""Packing a dense checkpoint as transformers loads it."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch

import mxgen
from mxgen.nn import convert, to_dense
from tests.support.pretrained import TOKENS, logits, packed, plain, rewrite, saved, transformers
from tests.support.tiny_models import distance

pytestmark = pytest.mark.filterwarnings("error::mxgen.MxgenWarning")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("mixtral"), "mixtral", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("options", "searches"),
    [
        ({"weight": "mxfp4", "activation": "mxfp8", "precision": "fast", "fuse_mlp": True}, True),
        ({"weight": "mxfp4", "scale_rounding": "even", "calibration": [TOKENS]}, True),
        ({"weight": "nvfp4", "scale_search": False}, False),
        ({"weight": "fp8_row"}, False),
    ],
)
def test_the_config_packs_as_convert_does(mixtral, options, searches):
    expected = convert(plain(mixtral), skip=["lm_head", "gate"], **options | {"scale_search": searches})
    by_config = plain(mixtral, quantization_config=mxgen.MxgenConfig(**options))
    for model in (by_config, mxgen.from_pretrained(mixtral, **options)):
        assert type(model) is transformers.MixtralForCausalLM and not model.training
        assert model.lm_head.weight is model.model.embed_tokens.weight
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
        assert torch.equal(logits(model), logits(expected))


def test_other_keywords_reach_transformers(llama):
    model, info = mxgen.from_pretrained(
        llama,
        weight="fp8_row",
        dtype=torch.float16,
        attn_implementation="eager",
        use_cache=False,
        output_loading_info=True,
    )
    assert (model.dtype, model.config._attn_implementation, model.config.use_cache) == (torch.float16, "eager", False)
    assert not any(info.values()) and model.generate(TOKENS, max_new_tokens=2, min_new_tokens=2).shape == (2, 8)


def test_heads_and_routers_stay_dense_unless_told_otherwise(tmp_path):
    folder = saved(tmp_path, "qwen2_moe", intermediate_size=64, num_experts=4, num_key_value_heads=2,
                   moe_intermediate_size=32, shared_expert_intermediate_size=32, num_hidden_layers=1)  # fmt: skip

    def dense(**options):
        model = mxgen.from_pretrained(folder, weight="mxfp8", **options)
        return {name.split(".")[-1] for name, each in model.named_modules() if type(each) is torch.nn.Linear}

    assert dense() == {"lm_head", "shared_expert_gate"}
    assert dense(skip="o_proj") == {"lm_head", "shared_expert_gate", "o_proj"}
    with pytest.warns(mxgen.MxgenWarning, match="TopKRouter"):
        assert dense(skip=[]) == set()
    with pytest.warns(mxgen.MxgenWarning, match="TopKRouter"):
        assert dense(skip=lambda name, _: name.endswith("o_proj")) == {"o_proj"}


def test_a_new_classifier_head_stays_trainable(llama):
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(llama, quantization_config=mxgen.MxgenConfig())
    assert type(model.score) is torch.nn.Linear and model.score.weight.requires_grad and len(packed(model)) == 14


@pytest.mark.parametrize("calibration", [None, [TOKENS]])
def test_layers_that_servers_join_share_a_global_scale(llama, calibration):
    dense = plain(llama).model.layers[0]
    layer = mxgen.from_pretrained(llama, weight="nvfp4", calibration=calibration).model.layers[0]
    for names in (["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["mlp.gate_proj", "mlp.up_proj"]):
        joined = mxgen.quantize(torch.cat([dense.get_submodule(name).weight.data for name in names]), "nvfp4")
        weights = [layer.get_submodule(name).weight for name in names]
        assert all((weight.global_scale == joined.global_scale).all() for weight in weights)


def test_parts_of_a_split_tensor_are_packed_whichever_is_skipped(tmp_path):
    config = transformers.AutoConfig.for_model("nomic_bert", hidden_size=64, intermediate_size=64, vocab_size=128,
                                               num_hidden_layers=1, num_attention_heads=2)  # fmt: skip
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    for skip in ("q_proj", "k_proj"):
        expected = convert(transformers.AutoModel.from_pretrained(tmp_path), "mxfp8", skip=skip).state_dict()
        model = mxgen.from_pretrained(tmp_path, weight="mxfp8", skip=skip, scale_search=False)
        torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_at_most_one_layers_dense_weights_are_alive(mixtral, monkeypatch):
    from mxgen.integrations.transformers.packing import DenseLoad

    seen, alive, original = [], [], DenseLoad.convert

    def watching(self, tensors, **options):
        alive.append(sum(each() is not None for each in seen))
        seen.extend(weakref.ref(value[0] if isinstance(value, list) else value) for value in tensors.values())
        return original(self, tensors, **options)

    monkeypatch.setattr(DenseLoad, "convert", watching)
    model = mxgen.from_pretrained(mixtral, weight="nvfp4", dtype=torch.float32)
    assert len(seen) == 12 and max(alive) <= 2 and not any(each() is not None for each in seen) and packed(model)


@pytest.mark.parametrize("quantised", [False, True])
def test_offloading_frees_the_weights_and_saves_them_whole(mixtral, quantised, tmp_path):
    pytest.importorskip("accelerate")
    whole = mxgen.from_pretrained(mixtral, weight="mxfp4")
    whole.save_pretrained(tmp_path / "packed")
    source, options = (tmp_path / "packed", {}) if quantised else (mixtral, {"weight": "mxfp4"})
    places = dict.fromkeys(["model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= dict.fromkeys(["model.layers.1", "model.embed_tokens", "lm_head"], "disk")
    model = mxgen.from_pretrained(source, device_map=places, offload_folder=tmp_path / "offload", **options)
    layer, fetched = model.model.layers[1].self_attn.q_proj, []
    layer._hf_hook.post_forward = lambda module, output, finish=layer._hf_hook.post_forward: (
        fetched.append(weakref.ref(module.weight_data.untyped_storage())),
        finish(module, output),
    )[1]
    assert torch.equal(logits(model), logits(whole))
    gc.collect()
    assert all(each.is_meta for each in model.model.layers[1].parameters()) and fetched[0]() is None
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(mxgen.from_pretrained(tmp_path / "again")), logits(whole))


def test_a_device_map_counts_packed_bytes(llama, tmp_path):
    pytest.importorskip("accelerate")
    size = sum(each.nbytes for each in plain(llama).parameters())
    options = {"device_map": "auto", "max_memory": {"cpu": size * 3 // 4}, "offload_folder": tmp_path}
    assert any(each.is_meta for each in plain(llama, **options).parameters())
    assert not any(each.is_meta for each in mxgen.from_pretrained(llama, weight="mxfp4", **options).parameters())


def test_a_loaded_model_copies_pickles_and_goes_back(llama, tmp_path):
    model = mxgen.from_pretrained(llama, weight="mxfp4")
    expected = logits(model)
    assert torch.equal(logits(pickle.loads(pickle.dumps(model))), expected)
    for dense in (to_dense(copy.deepcopy(model)), model.dequantize()):
        assert not packed(dense) and not dense.is_quantized and not hasattr(dense.config, "quantization_config")
        dense.save_pretrained(tmp_path)
        assert distance(logits(plain(tmp_path)), expected) < 2**-7


def test_a_loaded_model_exports_and_the_export_saves(llama, tmp_path):
    model = mxgen.from_pretrained(llama, weight="nvfp4", num_hidden_layers=1, use_cache=False)
    model = torch.nn.Sequential(model)
    model.register_forward_hook(lambda module, inputs, output: output.logits)
    torch.export.save(torch.export.export(model, (TOKENS,)), tmp_path / "model.pt2")
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(TOKENS), model(TOKENS))


def test_peft_trains_a_loaded_model_and_its_adapter_reloads(llama, tmp_path):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(mxgen.from_pretrained(llama, weight="mxfp4"), settings)
    tuned(TOKENS, labels=TOKENS).loss.backward()
    assert all(each.grad.any() for each in tuned.parameters() if each.requires_grad)
    tuned.save_pretrained(tmp_path)
    again = peft.PeftModel.from_pretrained(mxgen.from_pretrained(llama, weight="mxfp4"), tmp_path)
    assert torch.equal(logits(again), logits(tuned))


@pytest.mark.parametrize("absent", ["self_attn.k_proj", "self_attn.o_proj", "input_layernorm"])
def test_an_absent_weight_is_an_error(absent, tmp_path):
    rewrite(saved(tmp_path), lambda tensors: tensors.pop(f"model.layers.1.{absent}.weight"))
    with pytest.raises(mxgen.ArgumentError, match=rf"got no .*model.layers.1.{absent}.weight"):
        plain(tmp_path, quantization_config=mxgen.MxgenConfig("nvfp4"))


def test_a_loaded_models_config_serves_again(llama):
    model = mxgen.from_pretrained(llama, weight="mxfp8")
    assert torch.equal(logits(plain(llama, config=model.config)), logits(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "weight: got None, expected a format .* is dense"),
        ({"calibration": [TOKENS]}, "calibration: got one, expected None unless weight="),
        ({"weight": "fp8_row", "scale_search": True}, "scale_search: "),
        ({"weight": "fp5"}, "weight: "),
        ({"weight": "mxfp4", "activation": "bf16"}, "activation: "),
        ({"weight": "mxfp4", "skip": "nothing"}, "skip: got 'nothing'"),
        ({"weight": "mxfp4", "quantization_config": {}}, "quantization_config: "),
    ],
)
def test_bad_options_are_named(llama, options, message):
    with pytest.raises(mxgen.ArgumentError, match=message):
        mxgen.from_pretrained(llama, **options)


def test_mxgen_imports_without_transformers_or_vllm():
    code = "import sys; sys.modules.update(transformers=None, vllm=None); from mxgen import *; nn.Linear(32, 32)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.gpu
def test_a_model_loads_straight_onto_the_gpu(mixtral, tmp_path):
    pytest.importorskip("accelerate")
    model = mxgen.from_pretrained(mixtral, weight="mxfp4", device_map="cuda", warm=False)
    model.save_pretrained(tmp_path)
    again = mxgen.from_pretrained(tmp_path, device_map="cuda", warm=False)
    assert all(each.is_cuda for each in again.parameters()) and torch.equal(logits(again), logits(model))
    assert distance(logits(model).cpu(), logits(mxgen.from_pretrained(mixtral, weight="mxfp4"))) < 2**-5
