"""`save_pretrained` with packed layers, read back by mxgen and by transformers alone."""

import copy

import pytest
import torch
from safetensors.torch import load_file

import mxgen
from mxgen.nn import convert, to_dense
from tests.models.test_architectures import ARCHITECTURES
from tests.support.pretrained import WIDE, logits, packed, plain, saved, section, transformers
from tests.support.tiny_models import causal_model, distance

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense:mxgen.MxgenWarning")

OWN_LAYOUT = ("gpt2", "gpt_oss", "granitemoe")  # Conv1D, and experts that their family stores in stacks


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), **WIDE)


def assert_reloads(model, folder):
    again = mxgen.from_pretrained(folder)
    assert packed(again) == packed(model) and torch.equal(logits(again), logits(model))
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_architecture_loads_saves_and_reloads(kind, tmp_path):
    model = mxgen.from_pretrained(saved(tmp_path / "dense", kind), weight="mxfp4")
    model.save_pretrained(tmp_path)
    assert section(tmp_path)["quant_method"] == ("mxgen" if kind in OWN_LAYOUT else "compressed-tensors")
    assert packed(model) and distance(logits(model), logits(plain(tmp_path / "dense"))) < 0.7
    assert_reloads(model, tmp_path)


@pytest.mark.parametrize(
    ("weight", "activation"),
    [
        ("fp8_tensor", "fp8_tensor"),
        ("fp8_row", "fp8_row"),
        ("fp8_1x128", None),
        ("fp8_128x128", "fp8_1x128"),
        ("mxfp8", "mxfp8"),
        ("mxfp6_e2m3", None),
        ("mxfp4", "fp8_row"),
        ("nvfp4", "nvfp4"),
    ],
)
@pytest.mark.filterwarnings("error::mxgen.MxgenWarning")
def test_transformers_alone_reads_the_same_values(llama, weight, activation, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = mxgen.from_pretrained(llama, weight=weight, activation=activation)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    other, info = plain(tmp_path, output_loading_info=True)
    assert not packed(other) and not any(info.values()) and distance(logits(other), logits(model)) < 0.5
    assert_reloads(model, tmp_path)
    assert all(distance(other.get_parameter(name), each) < 2**-7 for name, each in to_dense(model).state_dict().items())


@pytest.mark.parametrize("kind", ["mixtral", "llama4_text", "gpt_oss"])
def test_transformers_alone_reads_experts(kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = mxgen.from_pretrained(saved(tmp_path / "dense", kind), weight="mxfp4", skip="self_attn")
    model.save_pretrained(tmp_path)
    names = load_file(tmp_path / "model.safetensors")
    assert kind != "mixtral" or "model.layers.0.block_sparse_moe.experts.3.w1.weight_packed" in names
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if kind == "gpt_oss" else {}
    other = plain(tmp_path, **options)
    assert not packed(other) and distance(logits(other), logits(model)) < 2**-5
    assert_reloads(model, tmp_path)


def test_mixed_formats_and_calibrated_inputs_survive(llama, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = convert(plain(llama), "nvfp4", "nvfp4", skip=lambda name, _: not name.endswith("down_proj"))
    scale = next(each for each in torch.linspace(0.11, 0.12, 50) if 1 / (1 / each) != each)
    model.model.layers[0].mlp.down_proj.load_state_dict({"input_global_scale": scale}, strict=False)
    convert(model, "fp8_row", skip=["lm_head", "o_proj"])
    model.save_pretrained(tmp_path)
    assert section(tmp_path)["format"] == "mixed-precision" and distance(logits(plain(tmp_path)), logits(model)) < 0.25
    assert_reloads(model, tmp_path)


def test_a_converted_part_is_enough_and_the_config_is_left_alone(tmp_path):
    model = causal_model()
    before = copy.deepcopy(model.config)
    convert(model.model.layers[0].mlp, "mxfp8", fuse_mlp=True)
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config") and model.config.to_dict().keys() == before.to_dict().keys()
    assert packed(mxgen.from_pretrained(tmp_path)) == packed(model)


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text", "gpt_oss"])
@pytest.mark.parametrize("weight", ["mxfp4", "fp8_tensor", "fp8_128x128", "mxfp6_e3m2"])
def test_load_state_dict_takes_what_was_saved(kind, weight, tmp_path):
    skip = ["lm_head", *["self_attn"] * (kind == "gpt_oss")]
    model = convert(plain(saved(tmp_path / "dense", kind)), weight, skip=skip)
    model.save_pretrained(tmp_path)
    for state in (mxgen.load_checkpoint(tmp_path), load_file(tmp_path / "model.safetensors")):
        other = convert(transformers.AutoModelForCausalLM.from_config(model.config), weight, skip=skip)
        other.load_state_dict(state)
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_what_others_cannot_read_raises_without_mxgen(llama, tmp_path, monkeypatch):
    model = mxgen.from_pretrained(llama, weight="mxfp6_e3m2", activation="mxfp8")
    model.save_pretrained(tmp_path / "linear")
    experts = mxgen.from_pretrained(saved(tmp_path / "dense", "mixtral"), weight="nvfp4", skip="self_attn")
    experts.save_pretrained(tmp_path / "experts", save_original_format=False)
    with monkeypatch.context() as patch:
        patch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "mxgen")
        for folder in ("linear", "experts"):
            with pytest.raises(RuntimeError, match="mismatch"):
                plain(tmp_path / folder)
    assert_reloads(model, tmp_path / "linear")
    assert_reloads(experts, tmp_path / "experts")
    assert torch.equal(logits(plain(tmp_path / "linear")), logits(model))  # MxgenConfig has been imported


def test_a_folder_without_a_quantization_config_opens_as_it_did(llama, tmp_path):
    """As 0.1.0 saved them."""
    model = convert(plain(llama), "nvfp4")
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    assert section(tmp_path) is None
    assert_reloads(model, tmp_path)


def test_nvfp4_that_others_misread_is_pointed_out(llama, tmp_path):
    with pytest.warns(mxgen.MxgenWarning, match="vLLM gives wrong results"):
        convert(plain(llama), "nvfp4").save_pretrained(tmp_path)
    with pytest.warns(mxgen.MxgenWarning, match="checkpoint, transformers without mxgen gives wrong results"):
        mxgen.from_pretrained(saved(tmp_path / "dense", "mixtral"), weight="nvfp4").save_pretrained(tmp_path)


@pytest.mark.parametrize("sizes", [("1GB", "100KB"), ("100KB", "1GB")])
def test_a_save_over_another_leaves_nothing_that_is_read_in_its_place(llama, sizes, tmp_path):
    plain(llama).save_pretrained(tmp_path, max_shard_size=sizes[0])
    model = mxgen.from_pretrained(tmp_path, weight="mxfp4")
    model.save_pretrained(tmp_path, max_shard_size=sizes[1])
    assert_reloads(model, tmp_path)
    assert any(isinstance(each, mxgen.QTensor) for each in mxgen.load_checkpoint(tmp_path).values())


def test_a_variant_leaves_the_dense_checkpoint_as_it_is(tmp_path):
    expected, model = logits(plain(saved(tmp_path))), mxgen.from_pretrained(tmp_path, weight="mxfp4")
    model.save_pretrained(tmp_path, variant="packed")
    assert section(tmp_path) is None and torch.equal(logits(plain(tmp_path)), expected)
    assert torch.equal(logits(mxgen.from_pretrained(tmp_path, variant="packed")), logits(model))
    with pytest.raises(RuntimeError, match="mismatch"):
        plain(tmp_path, variant="packed")
    with pytest.raises(mxgen.ArgumentError, match="variant: "):
        mxgen.from_pretrained(tmp_path, weight="mxfp4", activation="mxfp8").save_pretrained(tmp_path, variant="other")


def test_a_model_with_adapters_inside_loads_only_into_its_like(llama, tmp_path):
    peft = pytest.importorskip("peft")
    one, other = (peft.inject_adapter_in_model(peft.LoraConfig(), convert(plain(llama))) for _ in range(2))
    one.save_pretrained(tmp_path)
    other.load_state_dict(mxgen.load_checkpoint(tmp_path))
    torch.testing.assert_close(other.state_dict(), one.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="quant_method"):
        plain(tmp_path)
