"""Each publisher's names and shapes, and the entries that come with them."""

import json

import pytest
import torch

import mxgen
from mxgen.nn import convert
from tests.models.test_checkpoint import nvfp4_ones, random_bytes, written
from tests.models.test_checkpoint_gaps import configured, fp6_layer, quark
from tests.support.tiny_models import values


@pytest.mark.parametrize(
    "extra", ["k_proj.k_scale", "k_proj.k_bias", "k_proj.output_scale", "v_scale", "kv_fake_quantizer.qscale_act"]
)
def test_kv_cache_scales_do_not_stop_a_load(extra, tmp_path):
    file = written(tmp_path, nvfp4_ones("attn.k_proj", 0.5, "modelopt") | {f"attn.{extra}": torch.tensor(3.0)})
    attention = torch.nn.ModuleDict({"k_proj": torch.nn.Linear(64, 64, bias=False)})
    model = convert(torch.nn.ModuleDict({"attn": attention}), "nvfp4")
    for names in (None, "attn.*"):
        model.load_state_dict(mxgen.load_checkpoint(file, names=names))
    assert (values(attention.k_proj.weight) == 0.5).all()
    state = mxgen.load_checkpoint(file)
    assert state[f"attn.{extra}"] == 3
    with pytest.raises(RuntimeError, match=r'Unexpected key.*: "attn.other_scale"\. '):
        model.load_state_dict(state | {"attn.other_scale": torch.ones(())})


def test_a_models_own_parameter_may_have_such_a_name():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    model.k_scale = torch.nn.Parameter(torch.zeros(()))
    convert(model, "nvfp4").load_state_dict(model.state_dict() | {"k_scale": torch.tensor(3.0)})
    assert model.k_scale == 3


def test_an_activation_scale_also_keeps_its_own_name(tmp_path):
    stored = {
        "0.weight": fp8(256, 256),
        "0.weight_scale_inv": torch.ones(2, 2),
        "0.activation_scale": torch.tensor(3.0),
    }
    state = mxgen.load_checkpoint(written(tmp_path, stored))
    assert state["0.activation_scale"] == state["0.input_global_scale"] == 3
    convert(torch.nn.Sequential(torch.nn.Linear(256, 256, bias=False)), "fp8_128x128").load_state_dict(state)


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def exponents(*shape):
    return random_bytes(*shape, low=115, high=135)


BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
E8M0 = torch.float8_e8m0fnu

# The scales' name, the config, the format, and the codes and scales of a 256 x 384 weight.
FINE_GRAINED = {
    "MiniMax": (
        "weight_scale_inv",
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        "mxfp8",
        lambda: (fp8(256, 384), exponents(256, 12)),
    ),
    "DeepSeek-V4": ("scale", BLOCKS, "fp8_128x128", lambda: (fp8(256, 384), exponents(2, 3).view(E8M0))),
    "DeepSeek-V4's experts": (
        "scale",
        BLOCKS | {"expert_dtype": "fp4"},
        "mxfp4",
        lambda: (random_bytes(256, 192).view(torch.int8), exponents(256, 12).view(E8M0)),
    ),
    "Mistral by block": ("qscale_weight", BLOCKS, "fp8_128x128", lambda: (fp8(256, 384), torch.rand(2, 3))),
    "Mistral by tensor": (
        "qscale_weight",
        {"quant_method": "fp8", "weight_block_size": None},
        "fp8_tensor",
        lambda: (fp8(256, 384), torch.rand(()).bfloat16()),
    ),
}


@pytest.mark.parametrize("family", FINE_GRAINED)
def test_values_are_those_of_transformers_dequantiser(family, tmp_path):
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    key, settings, format, make = FINE_GRAINED[family]
    codes, scale = make()
    expected = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    written(tmp_path, {"ffn.experts.0.w1.weight": codes, f"ffn.experts.0.w1.{key}": scale})
    for config in (None, settings):
        configured(tmp_path, config)
        ((name, weight),) = mxgen.load_checkpoint(tmp_path).items()
        assert (name, weight.format) == ("ffn.experts.0.w1.weight", format) and torch.equal(values(weight), expected)


@pytest.mark.parametrize(
    ("algorithm", "format", "shape", "scales", "covered"),
    [
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8_row", (64, 96), (64,), (1, 96)),
        ("FP8_PER_CHANNEL_PER_TOKEN", "fp8_row", (64, 64), (64,), (1, 64)),
        ("FP8_PB_WO", "fp8_128x128", (256, 384), (2, 1, 3, 1), (128, 128)),
        ("FP8_PB_WO", "fp8_128x128", (192, 288), (2, 1, 3, 1), (128, 128)),
    ],
)
def test_modelopt_fp8(algorithm, format, shape, scales, covered, tmp_path):
    codes, scale = fp8(*shape), torch.rand(scales)
    expected = codes.float() * scale.view(scales[0], -1).kron(torch.ones(covered))[: shape[0], : shape[1]]
    written(tmp_path, {"a.weight": codes, "a.weight_scale": scale})
    if shape in ((64, 64), (192, 288)):  # by column, and in blocks of 96, the shapes would be the same
        with pytest.raises(mxgen.ArgumentError, match=r"a\.weight: .* expected a config\.json"):
            mxgen.load_checkpoint(tmp_path)
    else:
        assert torch.equal(values(mxgen.load_checkpoint(tmp_path)["a.weight"]), expected)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
    weight = mxgen.load_checkpoint(tmp_path)["a.weight"]
    assert weight.format == format and torch.equal(values(weight), expected)


BY_COLUMN = {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 1}}


@pytest.mark.parametrize(
    ("settings", "scales", "message"),
    [
        ({"quant_method": "quark", "global_quant_config": BY_COLUMN}, (192,), "per_channel along axis 1"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 96}, (2, 1, 2, 1), "groups of 96"),
        (BLOCKS, (192,), "expected fp8_128x128 as the config says"),
    ],
)
def test_the_config_overrules_shapes(settings, scales, message, tmp_path):
    written(tmp_path, {"a.weight": fp8(192, 192), "a.weight_scale": torch.ones(scales)})
    configured(tmp_path, settings)
    with pytest.raises(mxgen.ArgumentError, match=rf"a\.weight: .*{message}"):
        mxgen.load_checkpoint(tmp_path)


def test_the_config_names_the_format_of_a_matrix_too_small_to_tell(tmp_path):
    written(tmp_path, {"a.weight": fp8(8, 32), "a.weight_scale_inv": exponents(8, 1)})
    configured(tmp_path, {"quant_method": "mxfp8"})
    assert mxgen.load_checkpoint(tmp_path)["a.weight"].format == "mxfp8"


@pytest.mark.parametrize("settings", [{"quant_method": "fp8"}, {"quant_method": "mxfp8", "ignored_layers": ["a"]}])
def test_tensors_decide_where_the_config_gives_no_format(settings, tmp_path):
    written(tmp_path, {"a.weight": fp8(256, 256), "a.weight_scale_inv": torch.ones(2, 2)})
    configured(tmp_path, settings)
    assert mxgen.load_checkpoint(tmp_path)["a.weight"].format == "fp8_128x128"


def test_each_layer_has_the_fp6_element_that_the_config_gives_it(tmp_path):
    (first, a), (second, b) = fp6_layer("a", "e2m3"), fp6_layer("b", "e3m2")
    written(tmp_path, a | b)
    general, special = (quark(f"fp6_{element}") for element in ("e2m3", "e3m2"))
    for scheme in (general, special):
        scheme["weight"]["scale_format"] = "e8m0"
    configured(
        tmp_path, {"quant_method": "quark", "global_quant_config": general, "layer_quant_config": {"b": special}}
    )
    state = mxgen.load_checkpoint(tmp_path)
    assert torch.equal(values(state["a.weight"]), first) and torch.equal(values(state["b.weight"]), second)


def test_mistrals_own_files(tmp_path):
    written(
        tmp_path, {"wq.weight": fp8(192, 192), "wq.qscale_weight": torch.ones(2, 2), "wq.qscale_act": torch.ones(())}
    )
    for content in ("[1]", '{"quantization": {"bits": 4}}'):  # another program's
        (tmp_path / "params.json").write_text(content)
        assert list(mxgen.load_checkpoint(tmp_path)) == ["wq.weight", "wq.input_global_scale"]
    settings = {"qformat_weight": "fp8_e4m3", "qscheme_weight": "BLOCK", "block_size_out": 96, "block_size_in": 96}
    (tmp_path / "params.json").write_text(json.dumps({"quantization": settings}))
    with pytest.raises(mxgen.ArgumentError, match=r"params\.json: got weights in blocks of \[96, 96\]"):
        mxgen.load_checkpoint(tmp_path)


def test_a_scale_belongs_only_to_codes(tmp_path):
    tensors = {"norm.weight": torch.ones(4, 4), "norm.scale": torch.ones(4, 1), "hc_attn_scale": torch.ones(3)}
    assert set(mxgen.load_checkpoint(written(tmp_path, tensors))) == set(tensors)
    with pytest.raises(mxgen.ArgumentError, match=r"a\.weight: .*qscale_weight without codes"):
        mxgen.load_checkpoint(written(tmp_path, {"a.weight": torch.ones(4, 4), "a.qscale_weight": torch.ones(())}))
