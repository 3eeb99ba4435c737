"""What a config says about each layer, with no tensor read."""

import json

import pytest
import torch

import mxgen
from mxgen.checkpoint.quantization_config import find_section
from mxgen.checkpoint.schemes import read_schemes
from tests.support.tiny_models import causal_model

Q, EXPERT, SHARED = (
    f"model.layers.1.{end}" for end in ("self_attn.q_proj", "mlp.experts.3.w1", "mlp.shared_experts.w1")
)


def said(section, layer, *classes):
    scheme = read_schemes(section).of(layer, *classes)
    return scheme and (scheme.weight.name, scheme.activation and scheme.activation.name, scheme.calibrated)


def compressed(groups, ignore=()):
    quantization = pytest.importorskip("compressed_tensors.quantization")
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    return config, json.loads(config.model_dump_json())


PRESETS = {
    "NVFP4": ("nvfp4", "nvfp4", True),
    "NVFP4A16": ("nvfp4", None, False),
    "MXFP4": ("mxfp4", "mxfp4", False),
    "MXFP6A16": ("mxfp6_e2m3", None, False),
    "MXFP8": ("mxfp8", "mxfp8", False),
    "FP8_BLOCK": ("fp8_128x128", "fp8_1x128", False),
    "FP8_DYNAMIC": ("fp8_row", "fp8_row", False),
    "FP8": ("fp8_tensor", "fp8_tensor", True),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_compressed_tensors_presets(preset):
    assert said(compressed({preset: ["Linear"]})[1], Q) == PRESETS[preset]


def test_layers_get_the_schemes_that_compressed_tensors_gives_them():
    groups = {"MXFP4": ["model.layers.0.mlp.up_proj"], "FP8_DYNAMIC": ["re:.*mlp"], "NVFP4": ["Linear"]}
    config, section = compressed(groups, ["lm_head", "re:.*k_proj$", r"re:.*mlp(\.act_fn)?$"])
    from compressed_tensors.quantization import apply_quantization_config

    model, found = causal_model(), set()
    apply_quantization_config(model, config)
    for name, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        preset = scheme and next(preset for preset, targets in groups.items() if targets == scheme.targets)
        assert said(section, name, [cls.__name__ for cls in type(module).__mro__]) == PRESETS.get(preset), name
        found.add(preset)
    assert found == {None, *groups}


def test_layers_stay_dense_as_transformers_keeps_them():
    model = causal_model(num_hidden_layers=12)
    from transformers.quantizers.quantizers_utils import should_convert_module

    listed = ["model.layers.1", "model.layers.*.mlp.gate", "model.layers.*.self_attn.k_proj", "o_proj", "lm_head"]
    schemes = read_schemes({"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": listed})
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            assert (schemes.of(name) is not None) == should_convert_module(name, listed), name


def mx(dtype):
    return {"dtype": dtype, "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}


QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
BLOCK, MXFP8 = PRESETS["FP8_BLOCK"], PRESETS["MXFP8"]

# A config, and what it says about Q, EXPERT and SHARED.
CONFIGS = {
    "gpt-oss": (
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
        [None, ("mxfp4", None, False), None],
    ),
    "DeepSeek-V4": (
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
        [BLOCK, ("mxfp4", "fp8_1x128", False), BLOCK],
    ),
    "MiniMax": ({"quant_method": "mxfp8", "ignored_layers": [SHARED]}, [MXFP8, MXFP8, None]),
    "Mistral": (
        {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
        [PRESETS["FP8"]] * 3,
    ),
    "ModelOpt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.self_attn*"]},
        [None, PRESETS["NVFP4"], PRESETS["NVFP4"]],
    ),
    "ModelOpt mixed": (
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {Q: {"quant_algo": "FP8"}, "model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}},
        },
        [PRESETS["FP8"], PRESETS["NVFP4"], None],
    ),
    "Quark": (
        {
            "quant_method": "quark",
            "exclude": ["lm_head", "*shared_experts*"],
            "global_quant_config": {"weight": mx("fp4"), "input_tensors": mx("fp6_e3m2") | {"is_dynamic": True}},
            "layer_quant_config": {"*self_attn*": {"weight": QUARK_FP8, "input_tensors": QUARK_FP8}},
        },
        [PRESETS["FP8"], ("mxfp4", "mxfp6_e3m2", False), None],
    ),
}


@pytest.mark.parametrize("family", CONFIGS)
def test_each_familys_config(family):
    section, expected = CONFIGS[family]
    assert [said(section, layer) for layer in (Q, EXPERT, SHARED)] == expected
    assert said(section, "lm_head") is None and said(section, "model.embed_tokens", ["Embedding"]) is None


def test_what_mxgen_cannot_run_raises_only_for_its_own_layers():
    section = compressed({"W3A16": [Q], "FP8": ["Linear"]})[1]
    assert said(section, EXPERT) == PRESETS["FP8"]
    with pytest.raises(mxgen.ArgumentError, match="q_proj: got weights of int3"):
        said(section, Q)
    with pytest.raises(mxgen.ArgumentError, match="quant_method: got 'hqq'"):
        read_schemes({"quant_method": "hqq"})
    with pytest.raises(mxgen.ArgumentError, match="got malformed settings"):
        read_schemes({"quant_method": "compressed-tensors", "ignore": ["re:("]})


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        (
            "config.json",
            {"expert_dtype": "fp4", "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
            ("mxfp4", "fp8_1x128", False),
        ),
        ("config.json", {"text_config": {"quantization_config": {"quant_method": "mxfp8"}}}, MXFP8),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, PRESETS["NVFP4"]),
        ("params.json", {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}}, PRESETS["FP8"]),
    ],
)
def test_the_config_is_found_wherever_its_publisher_keeps_it(file, content, expected, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert find_section(tmp_path) is None
    (tmp_path / file).write_text(json.dumps(content))
    assert said(find_section(tmp_path), EXPERT) == expected
