"""Checkpoints in each family's layout. Those of compressed-tensors are written by that library."""

import json

import pytest
import torch
from safetensors.torch import save_file

import mxgen
from mxgen.checkpoint.shards import Files
from mxgen.nn import convert
from tests.support.tiny_models import causal_model, distance, mlp, values

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
TOKENS = torch.arange(3, 15)[None]


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp4(data):
    return E2M1[torch.stack([data & 15, data >> 4], -1).long()].flatten(-2)


def written(folder, tensors, name="model.safetensors"):
    save_file(tensors, folder / name)
    return folder / name


def nvfp4_ones(layer, outer, family):
    """64 x 64, with codes and block scales of 1."""
    data, scale = torch.full((64, 32), 0x22, dtype=torch.uint8), torch.ones(64, 4).to(torch.float8_e4m3fn)
    if family == "modelopt":
        parts = {"weight": data, "weight_scale_2": torch.tensor(outer), "input_scale": torch.tensor(outer / 4)}
    else:
        divisor = torch.tensor([1 / outer])
        parts = {"weight_packed": data, "weight_global_scale": divisor, "input_global_scale": divisor * 4}
    return {f"{layer}.{name}": part for name, part in (parts | {"weight_scale": scale}).items()}


def write_compressed(model, scheme, folder):
    """Calibrates and saves `model`, and returns each weight as the library decodes it."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"]))
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for layer in layers.values():
        weight, arguments, outer = layer.weight.data, layer.quantization_scheme.weights, None
        (rows, k), shape = weight.shape, layer.weight_scale.shape
        extent = arguments.block_structure or (1 if len(shape) > 1 else rows, arguments.group_size or k)
        amax = torch.nn.functional.max_pool2d(weight.abs()[None], extent, ceil_mode=True).view(shape)
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        for name in ("input_global_scale", "input_scale"):
            if hasattr(layer, name):
                getattr(layer, name).data.fill_(64)
        layer.weight_scale.data.copy_(calculate_qparams(-amax, amax, arguments, outer)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="30KB")
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {f"{name}.weight": layer.weight.data for name, layer in layers.items()}


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4"),
        ("MXFP4A16", "mxfp4"),
        ("MXFP6A16", "mxfp6_e2m3"),
        ("MXFP8A16", "mxfp8"),
        ("FP8_BLOCK", "fp8_128x128"),
        ("FP8_DYNAMIC", "fp8_row"),
        ("FP8", "fp8_tensor"),
    ],
)
def test_compressed_tensors(scheme, format, tmp_path):
    expected = write_compressed(causal_model(), scheme, tmp_path)
    assert len(expected) == 7 and len(list(tmp_path.glob("*.safetensors"))) > 1
    state, dense = mxgen.load_checkpoint(tmp_path), causal_model()
    for name, weight in expected.items():
        assert state[name].format == format
        torch.testing.assert_close(values(state[name]), weight.float(), rtol=2**-7, atol=0)  # it decodes to bf16
        assert distance(weight, dense.get_parameter(name)) < 0.15
    model = convert(causal_model(seed=1), format, skip="lm_head")
    model.load_state_dict(state)
    dense.load_state_dict(expected, strict=False)
    assert distance(model(TOKENS).logits, dense(TOKENS).logits) < 0.02


def test_integers_with_no_config_are_refused(tmp_path):
    write_compressed(causal_model(), "W8A8", tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(mxgen.ArgumentError, match=r"proj\.weight: got an unknown layout \(torch\.int8"):
        mxgen.load_checkpoint(tmp_path)


@pytest.mark.parametrize(("name", "joint"), [("mlp.experts.down_proj", "_"), ("block.0.mlp.mlp2_weight", ".")])
def test_gpt_oss(name, joint, tmp_path):
    blocks, scales = random_bytes(3, 8, 90, 16), random_bytes(3, 8, 90, low=110, high=140)
    state = mxgen.load_checkpoint(written(tmp_path, {f"{name}{joint}blocks": blocks, f"{name}{joint}scales": scales}))
    assert list(state) == [name] and state[name].shape == (3, 8, 2880)
    assert torch.equal(values(state[name]), (fp4(blocks) * 2.0 ** (scales[..., None] - 127.0)).flatten(-2))


def test_gpt_oss_loads_into_a_converted_model(tmp_path):
    pytest.importorskip("transformers", minversion="5")
    dense, model = (causal_model("gpt_oss", seed, num_local_experts=4, num_experts_per_tok=2) for seed in (0, 1))
    stored = dense.state_dict()
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, k, n = stored[name].shape
        blocks, scales = random_bytes(experts, n, k // 32, 16), random_bytes(experts, n, k // 32, low=119, high=123)
        stored.pop(name).copy_((fp4(blocks) * 2.0 ** (scales[..., None] - 127.0)).flatten(-2).mT)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    convert(model, "mxfp4", skip=["self_attn", "lm_head"])
    model.load_state_dict(mxgen.load_checkpoint(written(tmp_path, stored)))
    assert distance(model(TOKENS).logits, dense(TOKENS).logits) < 0.02
    again = mxgen.load_checkpoint(written(tmp_path, model.state_dict(), "again.safetensors"))
    assert torch.equal(values(again[name]), dense.get_parameter(name).mT.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu])
def test_deepseek_with_ragged_blocks(dtype, tmp_path):
    codes, scale = torch.randn(192, 160).to(torch.float8_e4m3fn), torch.tensor([[0.3, 2], [5, 0.07]]).to(dtype)
    state = mxgen.load_checkpoint(written(tmp_path, {"weight": codes, "weight_scale_inv": scale}))
    layer = convert(mlp()[0], "fp8_128x128")
    assert layer.load_state_dict(state, strict=False) == (["bias"], [])
    assert torch.equal(values(layer.weight), codes.float() * scale.float().kron(torch.ones(128, 128))[:192, :160])


@pytest.mark.parametrize("family", ["modelopt", "compressed-tensors"])
def test_fused_shards_keep_their_own_global_scales(family, tmp_path):
    file = written(tmp_path, nvfp4_ones("mlp.gate", 0.5, family) | nvfp4_ones("mlp.up", 0.125, family))
    state = mxgen.load_checkpoint(file, fuse={"both": ["gate", "up"]})
    assert state["mlp.both.input_global_scale"] == 0.125
    both = mxgen.nn.Linear(64, 128, bias=False, weight="nvfp4", activation="nvfp4")
    model = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"both": both})})
    model.load_state_dict(state)
    assert both(torch.full((64,), 1.5)).tolist() == [48] * 64 + [12] * 64
    assert both(torch.full((64,), 1000.0))[0] == 32 * 6 * 448 * 0.125  # the calibrated range saturates
    again = mxgen.load_checkpoint(written(tmp_path, model.state_dict(), "again.safetensors"))
    assert again["mlp.both.input_global_scale"] == 0.125


def test_fusing_fp8(tmp_path):
    def stored(scale):
        layers = {
            name: {"weight": torch.ones(64, 256).to(torch.float8_e4m3fn), "bias": torch.ones(64)} for name in "kv"
        }
        tensors = {f"{name}.{key}": part for name, parts in layers.items() for key, part in parts.items()}
        return written(tmp_path, tensors | {"k.weight_scale": scale, "v.weight_scale": 3 * scale})

    state = mxgen.load_checkpoint(stored(torch.ones(1)), fuse={"kv": ["k", "v"]})
    assert values(state["kv.weight"])[:, 0].tolist() == [1] * 64 + [3] * 64 and state["kv.bias"].shape == (128,)
    with pytest.raises(mxgen.ArgumentError, match="expected multiples of 128"):
        mxgen.load_checkpoint(stored(torch.ones(1, 2)), fuse={"kv": ["k", "v"]})
    with pytest.raises(mxgen.ArgumentError, match=r"fuse: got no q\."):
        mxgen.load_checkpoint(tmp_path, fuse={"kq": ["k", "q"]})


def test_only_what_is_asked_for_is_read(tmp_path, monkeypatch):
    wanted = nvfp4_ones("a", 1.0, "modelopt")
    written(tmp_path, wanted | nvfp4_ones("b", 1.0, "modelopt") | {"c.qweight": random_bytes(4, 4)})
    read, original = set(), Files.__getitem__
    monkeypatch.setattr(Files, "__getitem__", lambda files, name: read.add(name) or original(files, name))
    assert set(mxgen.load_checkpoint(tmp_path, names="a.*")) == {"a.weight", "a.input_global_scale"}
    assert read == set(wanted)
    with pytest.raises(mxgen.ArgumentError, match=r"names: got 'd\.\*'"):
        mxgen.load_checkpoint(tmp_path, names=["a.*", "d.*"])


@pytest.mark.parametrize(
    "change",
    [
        {"a.weight_scale_2": None},
        {"a.weight_scale": None},
        {"a.weight": None},
        {"a.weight_scale": None, "a.weight_scale_2": None},
        {"a.weight_scale": torch.ones(64, 3).to(torch.float8_e4m3fn)},
        {"a.weight_scale_2": torch.ones(3)},
        {"a.weight_zero_point": torch.ones(64, 4)},
        {"a.pre_quant_scale": torch.ones(64)},
    ],
    ids=lambda change: "+".join(change),
)
def test_an_unknown_layout_is_named(change, tmp_path):
    tensors = {name: part for name, part in (nvfp4_ones("a", 1.0, "modelopt") | change).items() if part is not None}
    with pytest.raises(mxgen.ArgumentError, match=r"^a\.weight: "):
        mxgen.load_checkpoint(written(tmp_path, tensors))


def test_a_config_that_changes_the_meaning_is_refused(tmp_path):
    written(tmp_path, nvfp4_ones("a", 1.0, "modelopt"))
    for settings in ({"weight_block_size": [96, 96]}, {"transform_config": {"config_groups": {"u": {}}}}):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
        with pytest.raises(mxgen.ArgumentError, match=r"config\.json: got"):
            mxgen.load_checkpoint(tmp_path)


@pytest.mark.parametrize("keep", [0, 5, 100, -1])
def test_a_cut_file_is_named(keep, tmp_path):
    file = written(tmp_path, nvfp4_ones("a", 1.0, "modelopt"), "part-2.safetensors")
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(mxgen.ArgumentError, match=r"part-2\.safetensors: got a missing, cut or damaged file"):
        mxgen.load_checkpoint(tmp_path)


def test_missing_pieces_are_named(tmp_path):
    for path, message in [(tmp_path / "absent", "does not exist"), (tmp_path, "holds no .safetensors")]:
        with pytest.raises(mxgen.ArgumentError, match=message):
            mxgen.load_checkpoint(path)
    written(tmp_path, {"a": torch.ones(1)}, "1.safetensors")
    for shard, message in [("2.safetensors", "2.safetensors: got a missing"), ("1.safetensors", "got no tensor b")]:
        index = {"weight_map": {"a": "1.safetensors", "b": shard}}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(mxgen.ArgumentError, match=message):
            mxgen.load_checkpoint(tmp_path)


@pytest.mark.parametrize("name", ["experts.w1", "experts.gate_up_proj"])
def test_fp8_codes_never_come_back_without_their_scales(tmp_path, name):
    tensors = {name: torch.ones(2, 8, 8).to(torch.float8_e4m3fn), f"{name}.factor": torch.ones(2, 8, 1)}
    with pytest.raises(mxgen.ArgumentError, match=f"{name}: got an unknown layout"):
        mxgen.load_checkpoint(written(tmp_path, tensors))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"text_config": {"quantization_config": {"weight_block_size": [96, 96]}}}, r"blocks of \[96, 96\]"),
        (
            {"quantization_config": {"config_groups": {"a": ["Linear"], "b": {"weights": {"block_structure": 96}}}}},
            "96",
        ),
        ({"quantization_config": "fp8"}, "expected a JSON object"),
    ],
)
def test_settings_are_checked_wherever_the_config_keeps_them(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = {"l.weight": torch.ones(160, 160).to(torch.float8_e4m3fn), "l.weight_scale_inv": torch.ones(2, 2)}
    with pytest.raises(mxgen.ArgumentError, match=f"config.json: .*{message}"):
        mxgen.load_checkpoint(written(tmp_path, tensors))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": torch.float16}, "device: got torch.float16"),
        ({"device": "gpu"}, "device: got 'gpu'"),
        ({"names": 0}, "names: got int"),
        ({"names": [None]}, "names: got NoneType"),
        ({"fuse": ["q", "k"]}, "fuse: got list"),
        ({"fuse": {"qk": 2}}, "fuse: got 2"),
        ({"fuse": {"qk": ["q", "k"]}}, "fuse: got l.k.bias"),
        ({"fuse": {"qv": ["q", "v"]}}, "l.qv.weight: got shards"),
        ({"fuse": {"st": ["s", "t"]}}, "l.st.gain: got a scalar"),
    ],
)
def test_wrong_options_are_named(tmp_path, options, message):
    shapes = {"q.weight": (8, 8), "k.weight": (8, 8), "k.bias": (8,), "v.weight": (8, 4), "s.gain": (), "t.gain": ()}
    file = written(tmp_path, {f"l.{name}": torch.ones(shape) for name, shape in shapes.items()})
    with pytest.raises(mxgen.MxgenError, match=message):
        mxgen.load_checkpoint(file, **options)
