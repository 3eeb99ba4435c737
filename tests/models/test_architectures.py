"""Tiny transformers models, converted, against dense twins that hold the decoded weights."""

import copy
import pickle
import re
import warnings

import pytest
import torch

import mxgen
from mxgen.nn import convert, to_dense
from tests.support.tiny_models import distance, values

transformers = pytest.importorskip("transformers", minversion="5")

TOKENS = torch.arange(3, 15).view(2, 6)
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 128}
COMMON = SIZES | {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 32}
# Every token goes to every expert, so that no rounding can change the choice.
MOE = DENSE | {"num_local_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
ROUTED = MOE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 32}
JAMBA = {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
NEMOTRON = {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 32}
LONGCAT = {"num_layers": 1, "ffn_hidden_size": 96, "expert_ffn_hidden_size": 32, "zero_expert_num": 2, "moe_topk": 6}

# Each one's options, and the last names of what stays dense.
ARCHITECTURES = {
    "bloom": ({}, "lm_head"),
    "deepseek_v3": (ROUTED | LATENT | {"first_k_dense_replace": 1}, "gate"),
    "falcon": ({"bias": True}, "lm_head"),
    "falcon_mamba": ({}, "conv1d dt_proj lm_head A_log"),
    "gemma3_text": (DENSE, "lm_head"),
    "gpt2": ({}, "lm_head"),
    "gpt_neox": ({"intermediate_size": 96}, ""),
    "gpt_oss": (MOE, "router"),
    "granitemoe": (MOE, "router"),
    "jamba": (MOE | JAMBA, "conv1d dt_proj A_log router"),
    "jetmoe": (MOE | {"kv_channels": 16}, "input_linear output_linear lm_head"),
    "llama": (DENSE, ""),
    "llama4_text": (MOE | {"intermediate_size_mlp": 96}, "router"),
    "longcat_flash": (DENSE | LATENT | LONGCAT | {"n_routed_experts": 4}, "classifier"),
    "mamba": ({}, "conv1d dt_proj lm_head A_log"),
    "mixtral": (MOE, "gate"),
    "nemotron_h": (ROUTED | NEMOTRON, "gate"),
    "opt": ({"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.1}, "lm_head"),
    "phi3": (DENSE, ""),
    "phimoe": (MOE | {"num_experts_per_tok": 2}, "router"),
    "qwen3_moe": (MOE, "gate"),
}


def build(kind):
    config = transformers.AutoConfig.for_model(kind, **COMMON | ARCHITECTURES[kind][0])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model


def expected_dense(kind, model):
    """Two of the models are built otherwise in older versions of transformers, such as 5.17."""
    names, parts = (
        set(ARCHITECTURES[kind][1].split()),
        {name.split(".")[-1]: each for name, each in model.named_modules()},
    )
    if kind == "jamba" and type(parts["router"]) is torch.nn.Linear:
        names.remove("router")
    if kind == "longcat_flash" and not hasattr(parts["experts"], "has_gate"):
        names.add("experts")
    return names


def decoded_twin(model, dense_names):
    twin = copy.deepcopy(model)
    for name, module in twin.named_modules():
        if isinstance(module, torch.nn.Embedding) or name.split(".")[-1] in dense_names:
            continue
        k_first = type(module).__name__ in ("Conv1D", "GptOssExperts", "Llama4TextExperts")
        for key, weight in module.named_parameters(recurse=False):
            if weight.dim() > 1 and not key.endswith("bias") and key not in dense_names:
                rows = weight.data.mT if k_first else weight.data
                rows.copy_(values(mxgen.quantize(rows.contiguous(), "mxfp4")))
    return twin


def logits(model):
    return model(TOKENS, use_cache=False).logits


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_a_model_follows_its_twin_and_turns_back_into_it(kind):
    model = build(kind)
    dense_names = expected_dense(kind, model)
    twin, original = decoded_twin(model, dense_names), logits(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert(model)
    reports = [str(each.message) for each in caught if each.category is mxgen.MxgenWarning]
    assert len(reports) == bool(dense_names) and set(re.findall(r"(\w+) \(", "".join(reports))) == dense_names
    expected = logits(twin)
    # Inputs are rounded to bf16's 8 bits, against the weights' 2.
    assert distance(logits(model), expected) < distance(original, expected) / 16
    to_dense(model)
    assert list(map(type, model.modules())) == list(map(type, twin.modules()))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("kind", ["gpt2", "llama4_text", "nemotron_h"])
@pytest.mark.filterwarnings("ignore::mxgen.MxgenWarning")
@torch.no_grad()
def test_packed_and_dense_state_dicts_load(kind):
    source = convert(build(kind), "nvfp4")
    for state in (source.state_dict(), build(kind).state_dict()):
        target = build(kind)
        for parameter in target.parameters():
            parameter.zero_()
        convert(target, "nvfp4").load_state_dict(state)
        assert torch.equal(logits(target), logits(source))


@pytest.mark.parametrize("kind", ["llama4_text", "nemotron_h"])
def test_experts_of_other_layouts_on_generated_kernels(device, kind):
    dense = next(each for name, each in decoded_twin(build(kind), ()).named_modules() if name.endswith(".experts"))
    packed = convert(copy.deepcopy(dense).to(device, torch.bfloat16))
    x = torch.randn(8, 64).bfloat16()
    routing = () if kind == "llama4_text" else (torch.arange(16).view(8, 2) % 3, torch.rand(8, 2))
    results = []
    for experts, given in ((packed, x.to(device, copy=True)), (dense, x.float())):
        y = experts(given.requires_grad_(), *(each.to(given.device) for each in routing))
        results.append((y.cpu(), torch.autograd.grad(y.square().sum(), given)[0].cpu()))
    assert all(distance(got, expected) < 2**-6 for got, expected in zip(*results, strict=True))


@pytest.mark.parametrize("kind", ["llama4_text", "nemotron_h"])
@torch.no_grad()
def test_experts_of_other_layouts_compile_and_pickle(kind):
    torch.compiler.reset()
    packed = convert(next(each for name, each in build(kind).named_modules() if name.endswith(".experts")))
    routing = () if kind == "llama4_text" else (torch.arange(16).view(8, 2) % 3, torch.rand(8, 2))
    inputs = torch.randn(8, 64), *routing
    for other in (torch.compile(packed, fullgraph=True, backend="eager"), pickle.loads(pickle.dumps(packed))):
        assert torch.equal(other(*inputs), packed(*inputs))
