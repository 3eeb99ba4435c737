"""INT4, INT8 and NF4 weights, against what their own libraries decode. `files/write.py` made the files."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import mxgen
from mxgen.nn import convert, to_dense
from tests.support.pretrained import WIDE, configure, logits, packed, plain, rewrite, saved, section, transformers
from tests.support.tiny_models import distance, values

FILES = Path(__file__).parent / "files"


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("gptq_symmetric", {"int4_fp16_32"}),
        ("gptq_mixed", {"int4_fp16_32_zp", "int8_fp16_64_zp"}),
        ("awq", {"int4_fp16_32_zp"}),
    ],
)
def test_gptq_and_awq(name, formats, tmp_path):
    model, decoded = mxgen.from_pretrained(FILES / name), np.load(FILES / name / "decoded.npz")
    assert packed(model).keys() == decoded.keys() and set(packed(model).values()) == {(each, None) for each in formats}
    for layer, expected in decoded.items():
        got = mxgen.dequantize(model.get_submodule(layer).weight, dtype=torch.float16)
        assert torch.equal(got[::5].float(), torch.from_numpy(expected))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(mxgen.from_pretrained(tmp_path)), logits(model))


@pytest.fixture
def gptq(tmp_path):
    return shutil.copytree(FILES / "gptq_mixed", tmp_path / "gptq")


def test_gptqs_second_version_has_no_offset(gptq):
    expected = mxgen.load_checkpoint(gptq)

    def add_ones(tensors):
        for name in [name for name in tensors if name.endswith("qzeros")]:
            tensors[name] += 0x01010101 if "o_proj" in name else 0x11111111

    rewrite(gptq, add_ones)
    configure(gptq, section(gptq) | {"checkpoint_format": "gptq_v2", "format": "gptq_v2"})
    weights = {name: q for name, q in mxgen.load_checkpoint(gptq).items() if isinstance(q, mxgen.QTensor)}
    assert len(weights) == 7 and all(torch.equal(values(q), values(expected[name])) for name, q in weights.items())


UP = "model.layers.0.mlp.up_proj."


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({}, lambda t: t.update({UP + "g_idx": t[UP + "g_idx"].flip(0)}), "up_proj.weight: got a g_idx that reorders"),
        ({}, lambda t: t.pop(UP + "qzeros"), "up_proj.weight: got qweight"),
        ({}, lambda t: t.pop(UP + "scales"), "up_proj.weight: got an unknown layout"),
        ({}, lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(4)}), "after an activation"),
        ({"bits": 3}, None, "expected int3 in groups of 32 as the config says"),
        ({"group_size": 16}, None, "expected int4 with a scale and a zero point for each 16"),
        ({"checkpoint_format": "marlin"}, None, "checkpoint_format: got 'marlin'"),
        ({"quant_method": "awq", "checkpoint_format": None, "format": None, "version": "GEMV"}, None, "version: got"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(gptq, settings, change, message):
    configure(gptq, section(gptq) | settings)
    rewrite(gptq, change or dict)
    with pytest.raises(mxgen.ArgumentError, match=message):
        mxgen.from_pretrained(gptq)


def test_gptq_weights_come_rows_first_for_conv1d(tmp_path):
    """Square, so that no shape could show a mistake."""
    stored, q = load_file(FILES / "gptq_symmetric/model.safetensors"), "model.layers.0.self_attn.q_proj."
    parts = {name.replace(q, "transformer.h.0.attn.c_proj."): each for name, each in stored.items() if q in name}
    rewrite(saved(tmp_path, "gpt2"), lambda t: (t.pop("transformer.h.0.attn.c_proj.weight"), t.update(parts)))
    configure(tmp_path, section(FILES / "gptq_symmetric"))
    expected = values(mxgen.load_checkpoint(FILES / "gptq_symmetric")[q + "weight"])
    for skip in (None, "h.0.attn"):
        layer = to_dense(mxgen.from_pretrained(tmp_path, dtype=torch.float32, skip=skip)).transformer.h[0].attn.c_proj
        assert torch.equal(layer.weight.T, expected)


def test_nf4_is_bitsandbytes():
    stored = {name: torch.from_numpy(each) for name, each in np.load(FILES / "nf4.npz").items()}
    codes = (stored["codes"] >> 4 | stored["codes"] << 4).view(16, -1)  # it has the high nibble first
    assert torch.equal(values(mxgen.QTensor(codes, stored["absmax"].view(16, -1), "nf4")), stored["decoded"])
    assert torch.equal(values(mxgen.quantize(stored["x"], "nf4")), stored["decoded"])


def compressed(folder, weights, inputs=None):
    """Has compressed-tensors quantise and save a Llama, and returns each weight as that library decodes it."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = plain(saved(folder / "dense", **WIDE))
    scheme = QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs)
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    layers = {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}
    for layer in layers.values():
        groups = layer.weight.data.view(*layer.weight_scale.shape, -1) + 0.03
        scale, zero_point = calculate_qparams(*groups.aminmax(dim=-1), scheme.weights)
        layer.weight_scale.data.copy_(scale)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.data.copy_(zero_point)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: layer.weight.data for name, layer in layers.items()}


TOKENS_IN_INT8 = {"num_bits": 8, "strategy": "token", "dynamic": True}


@pytest.mark.parametrize(
    ("weights", "inputs", "formats"),
    [
        ({"num_bits": 4, "group_size": 32}, None, ("int4_g32", None)),  # Kimi K2's
        ({"num_bits": 4, "group_size": 128, "symmetric": False}, None, ("int4_g128_zp", None)),
        ({"num_bits": 4, "strategy": "channel"}, None, ("int4_bf16_row", None)),
        ({"num_bits": 8, "group_size": 64, "symmetric": False}, None, ("int8_bf16_64_zp", None)),
        ({"num_bits": 8, "strategy": "channel"}, TOKENS_IN_INT8, ("int8_bf16_row", "int8_row")),
        ({"num_bits": 8, "strategy": "channel", "symmetric": False}, TOKENS_IN_INT8, ("int8_bf16_row_zp", "int8_row")),
        ({"num_bits": 8, "strategy": "tensor"}, TOKENS_IN_INT8, ("int8_bf16_tensor", "int8_row")),
    ],
)
def test_compressed_tensors(weights, inputs, formats, tmp_path):
    expected, model = compressed(tmp_path, weights, inputs), mxgen.from_pretrained(tmp_path)
    assert packed(model) == dict.fromkeys(expected, formats)
    assert all(torch.equal(mxgen.dequantize(model.get_submodule(name).weight), w) for name, w in expected.items())


@pytest.mark.parametrize(
    ("kind", "weight", "activation"),
    [("mixtral", "int4_g32", None), ("llama", "int4_g128_zp", None), ("llama", "int8_row", "int8_row")],
)
def test_saved_integers_are_read_by_transformers_alone(kind, weight, activation, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = mxgen.from_pretrained(saved(tmp_path / "dense", kind, **WIDE), weight=weight, activation=activation)
    model.save_pretrained(tmp_path)
    other, again = plain(tmp_path), mxgen.from_pretrained(tmp_path)
    assert not packed(other) and distance(logits(other), logits(model)) < 2**-4 and packed(again) == packed(model)
    torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("weight", ["int4_g32_zp", "int8_row", "mxint8", "nf4"])
@pytest.mark.parametrize("for_others", [True, False])
@pytest.mark.filterwarnings("ignore:.*stay dense")
def test_experts_save_and_load_by_every_route(weight, for_others, tmp_path):
    model = convert(plain(saved(tmp_path / "dense", "qwen3_moe", num_hidden_layers=1)), weight)
    model.save_pretrained(tmp_path, save_original_format=for_others)
    torch.testing.assert_close(mxgen.from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)
    for state in (mxgen.load_checkpoint(tmp_path, stack_experts=True), load_file(tmp_path / "model.safetensors")):
        other = convert(transformers.AutoModelForCausalLM.from_config(model.config), weight)
        other.load_state_dict(state)
        torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
