"""Loading each publisher's checkpoints into transformers' models, against twins that hold the decoded values."""

import json

import pytest
import torch

import mxgen
from tests.models.test_checkpoint import write_compressed
from tests.support.pretrained import (
    WIDE,
    assert_same_values,
    configure,
    logits,
    packed,
    plain,
    publish,
    rewrite,
    saved,
    transformers,
)
from tests.support.tiny_models import causal_model, distance, values

BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
STATIC = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.gate"]}


def body(format):
    return lambda layer: format if ".layers." in layer and not layer.endswith((".gate", "conv1d")) else None


def inverse(q):
    return {
        "weight": q.data,
        "weight_scale_inv": q.scale if q.scale.dtype == torch.float32 else q.scale.view(torch.uint8),
    }


def modelopt(q):
    scales = {"weight_scale": q.scale, "weight_scale_2": q.global_scale.reshape(()), "input_scale": torch.tensor(0.25)}
    return {"weight": q.data.view(torch.uint8)} | scales


def mistral(q):
    return {"weight": q.data, "weight_scale_inv": q.scale.reshape(()), "activation_scale": torch.tensor(0.5)}


def quark(q):
    return {"weight": q.data.view(torch.uint8), "weight_scale": q.scale.view(torch.uint8)}


def quark_settings(element):
    stage = {"dtype": element, "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
    scheme = {"weight": stage, "input_tensors": stage | {"is_dynamic": True}}
    return {"quant_method": "quark", "global_quant_config": scheme, "exclude": ["lm_head", "*.gate"]}


# A model, the config, the weights' format and tensors, and the activations' format.
PUBLISHERS = {
    "Qwen": ("qwen3_moe", BLOCKS, "fp8_128x128", inverse, "fp8_1x128"),
    "DeepSeek": ("deepseek_v3", BLOCKS, "fp8_128x128", inverse, "fp8_1x128"),
    "MiniMax": ("mixtral", {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, "mxfp8", inverse, "mxfp8"),
    "Mistral": ("llama", STATIC, "fp8_tensor", mistral, "fp8_tensor"),
    "ModelOpt": ("mixtral", MODELOPT, "nvfp4", modelopt, "nvfp4"),
    "ModelOpt, ungated": ("nemotron_h", MODELOPT, "nvfp4", modelopt, "nvfp4"),
    "Quark": ("qwen3_moe", quark_settings("fp6_e3m2"), "mxfp6_e3m2", quark, "mxfp6_e3m2"),
}


def published(folder, publisher):
    kind, settings, format, parts, _ = PUBLISHERS[publisher]
    saved(folder, kind, **WIDE | {"num_hidden_layers": 2 if kind in ("deepseek_v3", "nemotron_h") else 1})
    return publish(folder, settings, lambda layer: body(format)(layer.replace("backbone.", "model.")), parts)


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.filterwarnings("error::mxgen.MxgenWarning")
def test_the_config_decides_and_every_value_arrives(publisher, tmp_path):
    twin, (kind, _, format, _, activation) = published(tmp_path, publisher), PUBLISHERS[publisher]
    rewrite(tmp_path, lambda tensors: tensors.update({"model.layers.0.self_attn.k_proj.k_scale": torch.ones(())}))
    model, info = mxgen.from_pretrained(tmp_path, dtype=torch.float32, output_loading_info=True)
    assert set(packed(model).values()) == {(format, activation)} and not any(info.values())
    assert kind == "llama" or any(name.endswith("experts") for name in packed(model))
    assert [name for name, each in model.named_modules() if type(each) is torch.nn.Linear] == ["lm_head"]
    assert distance(logits(mxgen.from_pretrained(tmp_path, activation=None)), logits(twin)) < 2**-4
    assert_same_values(model, twin)


def test_calibrated_input_scales_reach_the_layers(tmp_path):
    published(tmp_path, "ModelOpt")
    layer = mxgen.from_pretrained(tmp_path).model.layers[0].self_attn.q_proj
    assert layer.input_global_scale.view(torch.float32) == 0.25


def test_modelopts_own_file_is_enough(tmp_path):
    twin = published(tmp_path, "ModelOpt")
    configure(tmp_path, None)
    settings = {"quant_algo": "NVFP4", "exclude_modules": MODELOPT["ignore"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_same_values(mxgen.from_pretrained(tmp_path, dtype=torch.float32), twin)


def test_deepseek_v4s_names_and_fp4_experts(tmp_path):
    pytest.importorskip("transformers.models.deepseek_v4")
    sizes = {"head_dim": 64, "q_lora_rank": 128, "o_lora_rank": 64, "o_groups": 2, "num_key_value_heads": 1}
    saved(tmp_path, "deepseek_v4", **WIDE | sizes | {"n_routed_experts": 4, "num_experts_per_tok": 2})

    def format_of(layer):
        return "mxfp4" if ".experts." in layer else "fp8_128x128" if layer.endswith(("wq_a", "wo_a", "w1")) else None

    def parts(q):
        codes = q.data.view(torch.int8) if q.format == "mxfp4" else q.data
        return {"weight": codes, "scale": q.scale}

    twin = publish(tmp_path, BLOCKS | {"expert_dtype": "fp4"}, format_of, parts)
    with pytest.warns(mxgen.MxgenWarning, match=r"o_a_proj \(decoded"):  # it multiplies by groups
        model = mxgen.from_pretrained(tmp_path, dtype=torch.float32)
    formats = {name.split(".")[-1]: format for name, (format, _) in packed(model).items()}
    assert formats == {"experts": "mxfp4", "q_a_proj": "fp8_128x128", "gate_proj": "fp8_128x128"}
    assert_same_values(model, twin)


def test_gpt_oss(tmp_path):
    saved(tmp_path, "gpt_oss", intermediate_size=64)  # down_proj is square
    twin = plain(tmp_path, dtype=torch.float32, disable_mmap=True)

    def encode(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            q = mxgen.quantize(tensors.pop(name).mT, "mxfp4")
            twin.get_parameter(name).data.copy_(values(q).mT)
            tensors[f"{name}_blocks"] = q.data.view(torch.uint8).unflatten(-1, (-1, 16)).contiguous()
            tensors[f"{name}_scales"] = q.scale.view(torch.uint8).contiguous()

    rewrite(tmp_path, encode)
    configure(tmp_path, {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]})
    model = mxgen.from_pretrained(tmp_path, dtype=torch.float32, skip="layers.0")
    assert packed(model) == {"model.layers.1.mlp.experts": ("mxfp4", None)}
    assert_same_values(model, twin)


def test_a_checkpoint_that_compressed_tensors_wrote(tmp_path):
    expected = write_compressed(causal_model(), "NVFP4", tmp_path)
    model = mxgen.from_pretrained(tmp_path)
    assert set(packed(model).values()) == {("nvfp4", "nvfp4")} and len(packed(model)) == len(expected)
    for name, weight in expected.items():
        assert distance(values(model.get_submodule(name.removesuffix(".weight")).weight), weight) < 2**-7


def test_blocks_that_a_join_or_a_split_cuts_keep_their_values(tmp_path):
    twin = publish(saved(tmp_path / "join", "mixtral"), BLOCKS, body("fp8_128x128"), inverse)  # 96 rows in a gate
    model = mxgen.from_pretrained(tmp_path / "join", dtype=torch.float32)
    assert model.model.layers[0].mlp.experts.gate_up_proj.format == "fp8_1x128"
    assert distance(logits(model), logits(twin)) < 2**-3
    assert_same_values(model, twin)

    config = transformers.AutoConfig.for_model("nomic_bert", hidden_size=96, intermediate_size=64, vocab_size=128,
                                               num_hidden_layers=1, num_attention_heads=2)  # fmt: skip
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)
    found = {}

    def encode(tensors):
        [name] = [name for name in tensors if name.endswith("Wqkv.weight")]
        found["q"] = mxgen.quantize(tensors[name], "fp8_128x128")
        tensors |= {name: found["q"].data, f"{name}_scale_inv": found["q"].scale}

    rewrite(tmp_path, encode)
    configure(tmp_path, BLOCKS)
    model = mxgen.from_pretrained(tmp_path, skip="k_proj")
    attention = model.base_model.layers[0].self_attn
    assert [format for format, _ in packed(model).values()] == ["fp8_128x128", "fp8_1x128"]
    joined = torch.cat([values(attention.q_proj.weight), attention.k_proj.weight, values(attention.v_proj.weight)])
    assert torch.equal(joined, values(found["q"]))


def test_a_weight_that_the_model_reads_directly_is_decoded(tmp_path):
    twin = publish(saved(tmp_path, "mamba"), BLOCKS, body("fp8_128x128"), inverse)
    with pytest.warns(mxgen.MxgenWarning, match=r"dt_proj \(its weight is used directly\)"):
        assert_same_values(mxgen.from_pretrained(tmp_path, dtype=torch.float32), twin)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("self_attn.q_proj.weight_scale_2", "q_proj.weight: got an unknown layout"),
        ("self_attn.q_proj.weight_scale", "q_proj.weight: got an unknown layout"),
        ("self_attn.q_proj.", "got no usable model.layers.0.self_attn.q_proj.weight"),
        ("experts.3.", r"experts.\w+: got shape \(3, "),
        ("w2.", "experts.down_proj"),
        ("input_layernorm.", "got no usable model.layers.0.input_layernorm.weight"),
        ("lm_head.", "got no usable lm_head.weight"),
    ],
)
@pytest.mark.filterwarnings("ignore::mxgen.MxgenWarning")
def test_a_lost_tensor_is_an_error(lost, message, tmp_path):
    published(tmp_path, "ModelOpt")
    rewrite(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if lost in name])
    with pytest.raises(mxgen.ArgumentError, match=message):
        mxgen.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        (MODELOPT, {"weight": "mxfp4"}, "weight: got 'mxfp4', expected None: .* is quantised already"),
        (None, {}, "got quantised weights, expected a config"),
        ({"quant_method": "hqq"}, {}, "quant_method: got 'hqq'"),
        (MODELOPT | {"quant_algo": "FP8"}, {}, "expected fp8_tensor as the config says"),
        (MODELOPT | {"ignore": ["*q_proj"]}, {}, "q_proj.weight: got a quantised weight, expected a dense one"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(settings, options, message, tmp_path):
    published(tmp_path, "ModelOpt")
    configure(tmp_path, settings)
    with pytest.raises(mxgen.ArgumentError, match=message):
        mxgen.from_pretrained(tmp_path, **options)


@pytest.mark.parametrize(
    ("settings", "extra"),
    [({"algo_config": [{"name": "rotation", "r4": True}]}, "unused"), ({}, "input_rotation"), ({}, "input_prescale")],
)
def test_weights_for_rotated_inputs_are_refused(settings, extra, tmp_path):
    published(tmp_path, "Quark")
    configure(tmp_path, PUBLISHERS["Quark"][1] | settings)
    rewrite(tmp_path, lambda tensors: tensors.update({f"model.layers.0.self_attn.o_proj.{extra}": torch.ones(2, 2)}))
    for load in (mxgen.from_pretrained, mxgen.load_checkpoint):
        with pytest.raises(mxgen.ArgumentError, match="got a r4" if settings else extra):
            load(tmp_path)


def test_a_classifier_on_a_checkpoint_that_names_modelopt_as_its_library(tmp_path):
    published(tmp_path, "ModelOpt")
    configure(tmp_path, {"quant_library": "modelopt", "quant_algo": "NVFP4", "ignore": MODELOPT["ignore"]})
    model = mxgen.from_pretrained(tmp_path, model_class=transformers.AutoModelForSequenceClassification)
    assert len(packed(model)) == 5 and model.score.weight.requires_grad


@pytest.mark.parametrize(("kind", "fused"), [("gpt_oss", False), ("gpt_oss", True), ("granitemoe", False)])
def test_experts_one_by_one_in_a_family_that_has_stacks(kind, fused, tmp_path):
    twin = plain(saved(tmp_path, kind, num_hidden_layers=1), dtype=torch.float32, disable_mmap=True)
    prefix, experts = next((name, each) for name, each in twin.named_modules() if name.endswith("experts"))
    halves = (slice(0, None, 2), slice(1, None, 2)) if kind == "gpt_oss" else (slice(96), slice(96, None))
    first = {"gate_up_proj": slice(None)} if fused else dict(zip(("gate_proj", "up_proj"), halves, strict=True))
    stored = {}
    for stack, layers in (("gate_up_proj", first), ("down_proj", {"down_proj": slice(None)})):
        weight, bias = experts.get_parameter(stack).data, getattr(experts, f"{stack}_bias", None)
        for number, matrix in enumerate(weight.mT if kind == "gpt_oss" else weight):
            for layer, rows in layers.items():
                q, name = mxgen.quantize(matrix[rows], "mxfp4"), f"{prefix}.{number}.{layer}"
                matrix[rows] = values(q)
                stored |= {f"{name}.{end}": part for end, part in quark(q).items()}
                stored |= {} if bias is None else {f"{name}.bias": bias.data[number, rows].normal_().clone()}
    dense = {name: each for name, each in twin.state_dict().items() if not name.startswith(prefix)}
    rewrite(tmp_path, lambda tensors: (tensors.clear(), tensors.update(dense | stored)))
    configure(tmp_path, quark_settings("fp4"))
    model = mxgen.from_pretrained(tmp_path, dtype=torch.float32)
    assert list(packed(model)) == [prefix]
    assert_same_values(model, twin)


@pytest.mark.parametrize("k_first", [False, True])
def test_fp8_stacks_that_the_table_transposes(k_first, tmp_path):
    text = WIDE | {"hidden_size": 384, "num_experts": 2, "num_experts_per_tok": 2, "vocab_size": 64}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path, save_original_format=False)
    weights = {}

    def encode(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            q = weights[name] = mxgen.quantize(tensors[name], "fp8_128x128")
            parts = {name: q.data, f"{name}_scale_inv": q.scale}
            tensors |= {key: (part.mT if k_first else part).contiguous() for key, part in parts.items()}

    rewrite(tmp_path, encode)
    configure(tmp_path, BLOCKS)
    model = mxgen.from_pretrained(tmp_path)
    assert len(weights) == 2
    for name, q in weights.items():
        layer, _, stack = name.rpartition(".")
        assert torch.equal(values(getattr(model.get_submodule(layer), stack)), values(q))


def test_layers_that_a_model_keeps_in_fp32_stay_so(tmp_path):
    config = transformers.T5Config(d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1, vocab_size=64)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    mxgen.from_pretrained(tmp_path, weight="mxfp8").save_pretrained(tmp_path / "packed")
    for load in (
        lambda: mxgen.from_pretrained(tmp_path / "packed", dtype=torch.float16),
        lambda: mxgen.from_pretrained(tmp_path, weight="mxfp8", dtype=torch.float16),
        lambda: mxgen.nn.convert(transformers.T5EncoderModel.from_pretrained(tmp_path, dtype=torch.float16)),
    ):
        with pytest.warns(mxgen.MxgenWarning, match=r"wo \(the model keeps it in fp32\)"):
            layer = load().encoder.block[0].layer[1].DenseReluDense.wo
        assert type(layer) is torch.nn.Linear and layer.weight.dtype == torch.float32
