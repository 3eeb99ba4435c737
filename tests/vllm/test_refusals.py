"""What is left to vLLM, and what is refused by name."""

import pytest
import torch
from safetensors.torch import load_file

from mxgen import MxgenError
from tests.vllm.checkpoints import LAYOUTS, compressed_section, configured, edit, quark_section, write
from tests.vllm.serving import configure, served

pytestmark = pytest.mark.usefixtures("one_rank")

LAYER = "model.layers.0"


def assert_refused(message, folder, *flags, **options):
    """vLLM wraps errors in a config with its own ValueError."""
    with pytest.raises((MxgenError, ValueError), match=message), served(folder, *flags, **options):
        pass


@pytest.mark.parametrize(
    ("layout", "method"),
    [("compressed nvfp4", "compressed-tensors"), ("fp8 blocks", "fp8"), ("dense mxfp4", None)],
)
def test_without_the_flag_a_checkpoint_is_vllms(layout, method, tmp_path):
    write(tmp_path, "llama", layout)
    assert configure(tmp_path).model_config.quantization == method


@pytest.mark.parametrize(
    ("kind", "layout", "gone", "message"),
    [
        ("llama", "compressed nvfp4", "self_attn.k_proj", "k_proj.weight: got none"),
        ("llama", "compressed nvfp4", "mlp.down_proj", "down_proj.weight: got none"),
        ("llama", "compressed nvfp4", "mlp.up_proj.weight_packed", "up_proj: got only .* expected weight_packed"),
        ("llama", "compressed nvfp4", "mlp.up_proj.weight_global_scale", "up_proj: .* expected weight_global_scale"),
        ("llama", "modelopt nvfp4", "mlp.up_proj.input_scale", "up_proj: .* expected input_global_scale or input_"),
        ("llama", "dense mxfp4", "mlp.gate_proj", "gate_proj.weight: got none"),
        ("qwen3_moe", "fp8 blocks", "mlp.experts.2.up_proj", "experts.2.up_proj.weight: got none"),
        ("qwen3_moe", "fp8 blocks", "mlp.experts.1.down_proj.weight_s", "experts.1.down_proj: .* expected weight_sc"),
        ("qwen3_moe", "fp8 blocks", "mlp.gate.weight", "mlp.gate.weight: got rows that are missing"),
        ("gpt_oss", "gpt-oss", "mlp.experts.down_proj_scales", "experts.down_proj: got only"),
        ("gpt_oss", "gpt-oss", "mlp.experts.down_proj_bias", "down_proj.bias: got none"),
        ("gpt_oss", "gpt-oss", "self_attn.v_proj.weight", "qkv_proj.weight: got rows that are missing"),
    ],
)
def test_a_missing_tensor(kind, layout, gone, message, tmp_path):
    write(tmp_path, kind, layout)
    edit(tmp_path, {f"{LAYER}.{gone}": None})
    assert_refused(message, tmp_path)


def test_vllm_can_check_the_other_tensors(tmp_path):
    write(tmp_path, "llama", "compressed nvfp4")
    edit(tmp_path, {"model.norm": None})
    assert_refused("model.norm.weight", tmp_path, "--model-loader-extra-config", '{"enable_weights_track": true}')


def with_ignored(*layers):
    return compressed_section("FP8_DYNAMIC", ignore=["lm_head", *layers])


@pytest.mark.parametrize(
    ("section", "message"),
    [
        (with_ignored("re:.*o_proj"), "o_proj.weight: got torch.float8_e4m3fn, expected this layer to be dense"),
        (with_ignored("re:.*k_proj"), "qkv_proj: got .*q_proj in fp8_row by fp8_row, .*k_proj dense"),
        (compressed_section("FP8_BLOCK"), r"down_proj.weight: got .* expected fp8_128x128"),
        (compressed_section("W4A16"), "got int4_.* expected float elements"),
        (with_ignored() | {"transform_config": {"config_groups": {}}}, "got a transform_config"),
        ({"quant_method": "awq"}, "got 'awq', expected compressed-tensors"),
        ({"quant_method": "mxgen"}, "mxgen's own layout"),
        (None, "got torch.float8_e4m3fn, expected a quantization_config"),
    ],
)
def test_a_config_that_does_not_fit(section, message, tmp_path):
    write(tmp_path, "qwen3_moe", LAYOUTS["compressed rows"]._replace(section=section))
    assert_refused(message, tmp_path)


def test_mxgens_own_layout_without_the_flag(tmp_path):
    write(tmp_path, "llama", "dense mxfp4")
    configured(tmp_path, quantization_config={"quant_method": "mxgen"})
    with pytest.raises(ValueError, match="mxgen's own layout"):
        configure(tmp_path)


def test_a_dense_weight_where_the_config_has_a_format(tmp_path):
    write(tmp_path, "llama", LAYOUTS["fp8 blocks"]._replace(packs=r"mlp.*weight"))
    assert_refused(r"_proj: got only weight \(torch.bfloat16\)", tmp_path)


@pytest.mark.parametrize("name", ["self_attn.o_proj.weight", "mlp.experts.1.up_proj.weight"])
def test_a_weight_of_another_shape(name, tmp_path):
    write(tmp_path, "qwen3_moe", "dense mxfp4")
    edit(tmp_path, {f"{LAYER}.{name}": torch.ones(256, 128)})
    assert_refused(r"_proj.*: got shape \(256, 128\)", tmp_path)


def test_gpt_oss_in_another_layout(tmp_path):
    write(tmp_path, "gpt_oss", "dense mxfp4")
    configured(tmp_path, quantization_config=quark_section("fp4"))
    assert_refused("gpt-oss's experts in the layout of quark", tmp_path)


@pytest.mark.parametrize(
    ("layout", "flags", "options", "message"),
    [
        ("dense mxfp4", (), {"weight": "nvfp5"}, "weight: got 'nvfp5'"),
        ("dense mxfp4", (), {"format": "nvfp4"}, "got 'format', expected only weight"),
        ("fp8 blocks", (), {"weight": "nvfp4"}, "got 'weight', expected only activation, precision"),
        ("dense mxfp4", ("--quantization-config", '{"linear": "mxfp8"}'), {}, "expected mxgen's in --additional"),
        ("dense mxfp4", ("--enable-lora",), {}, "got --enable-lora"),
    ],
)
def test_options_that_cannot_work(layout, flags, options, message, tmp_path):
    write(tmp_path, "qwen3_moe", layout)
    assert_refused(message, tmp_path, *flags, **options)


@pytest.mark.parametrize("layer", ["o_proj", "experts"])
def test_new_weights_for_a_running_model(layer, tmp_path):
    write(tmp_path, "qwen3_moe", "compressed rows")
    tensors = [each for each in load_file(tmp_path / "model.safetensors").items() if layer in each[0]]
    with served(tmp_path) as model, pytest.raises(MxgenError, match="got new weights"):
        model.load_weights(tensors)
