"""vLLM's own models and loader, on one rank, against transformers with the dequantised weights."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

import mxgen
from tests.models.test_checkpoint import write_compressed
from tests.support.tiny_models import causal_model, distance, values
from tests.vllm.checkpoints import (
    LAYOUTS,
    TOKENS,
    Layout,
    Written,
    compressed,
    compressed_section,
    configured,
    edit,
    input_scale,
    plain,
    weight_only,
    write,
)
from tests.vllm.serving import logits, served

pytestmark = pytest.mark.usefixtures("one_rank")

LAYER = "model.layers.0"
QKV = [f"{LAYER}.self_attn.{each}_proj.weight" for each in "qkv"]


def packed(model):
    """The format of each packed layer, by the end of its name."""
    found = {}
    for name, layer in model.named_modules():
        forward = getattr(getattr(layer, "quant_method", None), "forward", None)
        if isinstance(layer, LinearBase | RoutedExperts) and forward is not None:
            found[name.rpartition(".")[2]] = (
                forward.w_in if isinstance(layer, RoutedExperts) else forward.weight
            ).format
    return found


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(("qwen3_moe", layout) for layout in LAYOUTS if layout != "gpt-oss"),
        ("llama", "compressed nvfp4"),
        ("llama", "dense mxfp4"),
        ("mistral", "fp8 tensors"),
        ("phi3", "modelopt nvfp4"),
        ("falcon", "compressed nvfp4"),
        ("falcon", "modelopt fp8"),
        ("deepseek_v3", "fp8 blocks"),
        ("deepseek_v3", "modelopt nvfp4"),
        ("minimax_m2", "fp8 blocks"),
        ("minimax_m2", "mxfp8"),
        ("llama4_text", "dense mxfp4"),
        ("gpt_oss", "gpt-oss"),
        ("gpt_oss", "dense nvfp4"),
    ],
)
def test_a_model_is_its_dequantised_twin(kind, layout, tmp_path):
    written = write(tmp_path, kind, layout)
    tracking = "--model-loader-extra-config", '{"enable_weights_track": true}'
    with served(tmp_path, *tracking, **weight_only(layout)) as model:
        written.assert_logits(logits(model))
        assert packed(model)
        assert sum(p.numel() for p in model.parameters() if p.dtype == torch.uint8) >= sum(
            q.data.numel() for q in written.weights.values()
        )


@pytest.mark.parametrize("scheme", ["NVFP4A16", "MXFP4A16", "FP8_BLOCK", "FP8"])
def test_what_compressed_tensors_itself_wrote(scheme, tmp_path):
    twin = causal_model()
    twin.load_state_dict(write_compressed(causal_model(), scheme, tmp_path), strict=False)
    with served(tmp_path, activation=None) as model:
        assert distance(logits(model), twin.float()(TOKENS[None]).logits[0]) < 0.015


@pytest.mark.parametrize(
    ("kind", "format"),
    [("llama", "nvfp4"), ("qwen3_moe", "nvfp4"), ("qwen3_moe", "fp8_128x128"), ("gpt_oss", "mxfp4")],
)
def test_what_save_pretrained_wrote(kind, format, tmp_path):
    write(tmp_path / "dense", kind, "dense mxfp4", moe_intermediate_size=128, num_key_value_heads=2)
    skip = ["self_attn", "lm_head"] if kind == "gpt_oss" else None
    model = mxgen.from_pretrained(tmp_path / "dense", weight=format, skip=skip)
    model.save_pretrained(tmp_path / "packed")
    with served(tmp_path / "packed") as got:
        Written({}, mxgen.nn.to_dense(model).float()).assert_logits(logits(got))
        assert format in packed(got).values()


def test_the_older_file_of_modelopt(tmp_path):
    written = write(tmp_path, "llama", LAYOUTS["modelopt nvfp4"]._replace(section=None))
    settings = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"], "kv_cache_quant_algo": None}
    (tmp_path / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    with served(tmp_path, activation=None) as model:
        written.assert_logits(logits(model))


def test_mistrals_own_files(tmp_path):
    layout = LAYOUTS["fp8 tensors"]._replace(parts=lambda q: plain(q) | {"input_scale": input_scale(q)})
    written = write(tmp_path, "mistral", layout)
    words = {"model.embed_tokens": "tok_embeddings", "model.": "", "lm_head": "output", "self_attn": "attention"}
    words |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
    words |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", **{f"{each}_proj": f"w{each}" for each in "qkvo"}}
    words |= {"weight_scale": "qscale_weight", "input_scale": "qscale_act"}
    tensors = {}
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        if name in QKV[:2]:  # each head's rotary pairs are neighbours
            tensor = tensor.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        for old, new in words.items():
            name = name.replace(old, new)
        tensors[name] = tensor
    (folder := tmp_path / "mistral").mkdir()
    save_file(tensors, folder / "consolidated.safetensors")
    params = {"dim": 256, "hidden_dim": 352, "n_layers": 1, "n_heads": 4, "n_kv_heads": 2, "head_dim": 64}
    params |= {"vocab_size": 200, "norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 64}
    (folder / "params.json").write_text(json.dumps(params | {"quantization": {"qformat_weight": "fp8_e4m3"}}))
    with served(folder, "--config-format", "mistral", "--load-format", "mistral", activation=None) as model:
        written.assert_logits(logits(model))


def test_fp4_experts_beside_fp8_blocks(tmp_path):
    """DeepSeek-V4's tensors, under the names that vLLM's model of it gives them."""
    layout = LAYOUTS["fp8 blocks"]._replace(
        format="mxfp4",
        packs=r"experts\.\d",
        parts=lambda q: {"weight": q.data.view(torch.int8), "weight_scale": q.scale},
    )
    written = write(tmp_path, "qwen3_moe", layout)
    section = layout.section | {"modules_to_not_convert": [f"{LAYER}.self_attn"]}
    configured(tmp_path, expert_dtype="fp4", quantization_config=section)
    with served(tmp_path, activation=None) as model:
        written.assert_logits(logits(model))
        assert packed(model) == {"routed_experts": "mxfp4"}


@pytest.mark.parametrize("layout", ["compressed nvfp4", "modelopt nvfp4", "modelopt fp8"])
def test_each_row_of_a_fused_layer_keeps_its_own_scale(layout, tmp_path):
    weights = write(tmp_path, "llama", layout).weights
    assert len({float(weights[name].scale if "fp8" in layout else weights[name].global_scale) for name in QKV}) == 3
    with served(tmp_path) as model:
        layer = model.model.layers[0].self_attn.qkv_proj
        got = values(layer.quant_method.forward.weight.of(layer))
    torch.testing.assert_close(got, torch.cat([values(weights[name]) for name in QKV]), rtol=2**-22, atol=0)


@pytest.mark.parametrize(
    ("layout", "cast"),
    [
        ("compressed nvfp4", "nvfp4"),
        ("modelopt nvfp4", "nvfp4"),
        ("compressed mxfp4", None),
        ("quark mxfp4", "mxfp4"),
        ("fp8 blocks", "fp8_1x128"),
        ("fp8 tensors", "fp8_row"),
    ],
)
def test_inputs_are_cast_as_the_config_says(layout, cast, tmp_path):
    written, x = write(tmp_path, "qwen3_moe", layout), torch.randn(5, 256).bfloat16()
    shards = [written.weights[name] for name in QKV]
    outer = max(map(input_scale, shards)) if cast == "nvfp4" else None
    a = x.float() if cast is None else values(mxgen.quantize(x, cast, global_scale=outer))
    with served(tmp_path) as model:
        block = model.model.layers[0]
        assert distance(block.self_attn.qkv_proj(x)[0], a @ torch.cat([values(q) for q in shards]).T) < 2**-8
        experts = block.mlp.experts.routed_experts.quant_method.forward.activation
        assert experts == ("fp8_tensor" if layout == "fp8 tensors" else cast)


def test_latent_attention_gets_the_weights_that_are_stored(tmp_path):
    weight = write(tmp_path, "deepseek_v3", "modelopt nvfp4").weights[f"{LAYER}.self_attn.kv_b_proj.weight"]
    with served(tmp_path) as model:
        got = model.model.layers[0].self_attn.mla_attn.mla_attn.W_UK_T
    assert distance(got, values(weight).view(4, 128, 128)[:, :64]) < 2**-8


def test_blocks_stay_blocks_unless_a_join_cuts_one(tmp_path):
    write(tmp_path, "qwen3_moe", "fp8 blocks")
    with served(tmp_path) as model:
        assert packed(model) == {"qkv_proj": "fp8_1x128", "o_proj": "fp8_128x128", "routed_experts": "fp8_128x128"}


def test_what_a_dense_checkpoint_packs(tmp_path):
    write(tmp_path, "qwen3_moe", "dense mxfp4")
    with served(tmp_path) as model:
        assert packed(model) == dict.fromkeys(["qkv_proj", "o_proj", "routed_experts"], "mxfp4")
    with served(
        tmp_path, "--additional-config.mxgen.weight", "nvfp4", "--additional-config.mxgen.skip", "o_proj"
    ) as model:
        assert packed(model) == dict.fromkeys(["qkv_proj", "routed_experts"], "nvfp4")


def test_names_are_the_checkpoints_where_vllm_has_others(tmp_path):
    write(tmp_path, "gpt_oss", "dense mxfp4")
    with served(tmp_path, skip=["self_attn"]) as model:  # vLLM says "attn"
        assert packed(model) == {"routed_experts": "mxfp4"}


def test_layers_that_the_config_leaves_dense(tmp_path):
    section = compressed_section("NVFP4A16", ignore=["lm_head", "re:.*[qkv]_proj"])
    written = write(tmp_path, "llama", Layout("nvfp4", section, compressed, r"(o|gate|up|down)_proj\.weight"))
    with served(tmp_path) as model:
        written.assert_logits(logits(model))
        assert set(packed(model)) == {"o_proj", "gate_up_proj", "down_proj"}


def test_joined_layers_may_differ_in_the_rows_that_share_a_scale(tmp_path):
    section = compressed_section("FP8_DYNAMIC")
    (group,) = section["config_groups"].values()
    by_tensor = group | {"targets": ["re:.*k_proj"], "weights": group["weights"] | {"strategy": "tensor"}}
    section["config_groups"]["k"] = by_tensor
    weights = write(tmp_path, "llama", Layout("fp8_row", section, compressed)).weights
    weights[QKV[1]] = k = mxgen.quantize(values(weights[QKV[1]]), "fp8_tensor")
    edit(tmp_path, {QKV[1]: k.data, f"{QKV[1]}_scale": k.scale.view(1)})
    with served(tmp_path) as model:
        layer = model.model.layers[0].self_attn.qkv_proj
        got = values(layer.quant_method.forward.weight.of(layer))
    assert torch.equal(got, torch.cat([values(weights[name]) for name in QKV]))


def test_parts_may_come_in_any_order(tmp_path):
    written = write(tmp_path, "qwen3_moe", "modelopt nvfp4")
    tensors = list(load_file(tmp_path / "model.safetensors").items())
    for n in range(5):
        save_file(dict(tensors[n::5]), tmp_path / f"part{n}.safetensors")
    (tmp_path / "model.safetensors").unlink()
    with served(tmp_path, activation=None) as model:
        written.assert_logits(logits(model))


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
@pytest.mark.parametrize(
    "extras",
    [
        {"k_proj.k_scale": (), "v_proj.v_scale": (), "k_proj.k_bias": (1, 1, 1, 64), "v_proj.v_bias": (1, 1, 1, 64)},
        {"k_scale": (4, 1, 1), "v_scale": (4, 1, 1), "q_scale": (1,), "k_zero_point": (1,), "k_global_scale": (1,)},
        {"k_proj.output_scale": (), "v_proj.output_scale": (), "prob_output_scale": (), "o_proj.input_zero_point": ()},
    ],
    ids=["ModelOpt", "compressed-tensors", "Quark"],
)
def test_kv_cache_scales_do_not_stop_a_load(kind, extras, tmp_path):
    written = write(tmp_path, kind, "modelopt fp8")
    edit(tmp_path, {f"{LAYER}.self_attn.{name}": torch.ones(shape) for name, shape in extras.items()})
    with served(tmp_path, activation=None) as model:
        written.assert_logits(logits(model))


def test_an_fp8_cache_gets_its_scales(tmp_path):
    write(tmp_path, "llama", "modelopt fp8")
    edit(
        tmp_path,
        {f"{LAYER}.self_attn.{each}_proj.{each}_scale": torch.tensor(n) for each, n in (("k", 2.0), ("v", 3.0))},
    )
    accepting = mock.patch.object(CPUAttentionBackend, "supports_kv_cache_dtype", return_value=True)  # few CPUs do
    with accepting, served(tmp_path, "--kv-cache-dtype", "fp8") as model:
        attention = model.model.layers[0].self_attn.attn
        assert (attention._k_scale, attention._v_scale) == (2, 3)


@pytest.mark.parametrize("layout", ["fp8 blocks", "dense nvfp4"])
def test_dummy_weights(layout, tmp_path):
    write(tmp_path, "qwen3_moe", layout)
    with served(tmp_path, "--load-format", "dummy") as model:
        assert logits(model).isfinite().all()


@pytest.mark.parametrize(("kind", "layout"), [("llama", "compressed nvfp4"), ("qwen3_moe", "fp8 blocks")])
def test_vllms_tracing_changes_nothing(kind, layout, tmp_path, monkeypatch):
    """It traces once, with a symbolic number of tokens and no guards."""
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # no Inductor, which rounds the norms differently
    write(tmp_path, kind, layout)
    with served(tmp_path) as model:
        expected = [logits(model, count) for count in (12, 5, 1)]
    graphs = torch._dynamo.utils.counters["stats"]
    with served(tmp_path, compiled=True) as model:
        before = graphs["unique_graphs"]
        assert all(torch.equal(logits(model, len(each)), each) for each in expected)
        assert graphs["unique_graphs"] == before + 1


def test_vllms_compilation_with_inductor(tmp_path):
    written = write(tmp_path, "gpt_oss", "dense nvfp4")
    with served(tmp_path, compiled=True, weight="nvfp4") as model:
        logits(model, 5)
        written.assert_logits(logits(model))
