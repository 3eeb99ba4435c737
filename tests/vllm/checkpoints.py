"""Small checkpoints in each publisher's layout, and their dequantised twins."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

import mxgen
from tests.support.tiny_models import distance, values

TOKENS = torch.arange(12) * 7 + 3

# Half of 352 ends inside a group of 32, and all of it inside a block of 128.
_SIZES = {
    "hidden_size": 256,
    "intermediate_size": 352,
    "head_dim": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
}
_SIZES |= {"num_hidden_layers": 1, "vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 352}
MODELS = {
    "llama": {"attention_bias": True},
    "mistral": {"num_key_value_heads": 2, "sliding_window": None},
    "phi3": {},  # stores q, k and v as one weight
    "falcon": {"head_dim": None, "new_decoder_architecture": True, "num_kv_heads": 2},  # likewise, head by head
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 352, "attn_temperature_tuning": False},
    "minimax_m2": _EXPERTS
    | {"num_local_experts": 4, "rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "gpt_oss": _EXPERTS | {"num_local_experts": 4, "intermediate_size": 96, "num_key_value_heads": 2},
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4}
    | {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}


def raw(tensor):
    return tensor.view(torch.uint8)


def plain(q):
    codes = q.data if q.data.dtype == torch.float8_e4m3fn else raw(q.data)
    scale = raw(q.scale) if q.scale.dtype == torch.float8_e8m0fnu else q.scale
    return {"weight": codes, "weight_scale": scale.reshape(()) if q.format == "fp8_tensor" else scale}


def input_scale(q):
    """It differs between the layers of a fused one, and does not clip."""
    return (1 + raw(q.data)[0, 0] / 256) * 100 / 6 / 448


def compressed(q):
    parts = plain(q)
    if parts["weight"].dtype == torch.uint8:
        parts["weight_packed"] = parts.pop("weight")
    if q.global_scale is not None:
        parts |= {"weight_global_scale": 1 / q.global_scale.view(1), "input_global_scale": 1 / input_scale(q).view(1)}
    return parts


def modelopt(q):
    outer = {} if q.global_scale is None else {"weight_scale_2": q.global_scale.view(())}
    return plain(q) | outer | {"input_scale": input_scale(q)}


def fine_grained(q):
    codes, scale = plain(q).values()
    return {"weight": codes, "weight_scale_inv": scale}


def compressed_section(preset, targets=("Linear",), ignore=("lm_head",)):
    from compressed_tensors.quantization import QuantizationConfig

    return json.loads(QuantizationConfig(config_groups={preset: list(targets)}, ignore=list(ignore)).model_dump_json())


def quark_section(dtype):
    spec = {"dtype": dtype, "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
    settings = {"weight": spec, "input_tensors": spec | {"is_dynamic": True}}
    return {"quant_method": "quark", "exclude": ["lm_head"], "global_quant_config": settings}


class Layout(NamedTuple):
    format: str
    section: dict | None
    parts: Callable | None
    packs: str = r"_proj\w*\.weight|\.w\d\.weight|(dense\w*|query_key_value)\.weight"


_MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"], "producer": {"name": "modelopt"}}
_MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}}}
_QUARK_ROWS = quark_section("fp8_e4m3") | {
    "global_quant_config": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel", "ch_axis": 0}}
}
_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
LAYOUTS = {
    "compressed nvfp4": Layout("nvfp4", compressed_section("NVFP4"), compressed),
    "compressed mxfp4": Layout("mxfp4", compressed_section("MXFP4A16"), compressed),
    "compressed mxfp8": Layout("mxfp8", compressed_section("MXFP8"), compressed),
    "compressed rows": Layout("fp8_row", compressed_section("FP8_DYNAMIC"), compressed),
    "compressed blocks": Layout("fp8_128x128", compressed_section("FP8_BLOCK"), compressed),
    "modelopt nvfp4": Layout("nvfp4", _MODELOPT | {"quant_algo": "NVFP4"}, modelopt),
    "modelopt fp8": Layout("fp8_tensor", _MODELOPT | {"quant_algo": "FP8"}, modelopt),
    "modelopt with head": Layout(
        "nvfp4", _MODELOPT | {"quant_algo": "NVFP4", "ignore": []}, modelopt, r"(_proj|lm_head)\.weight"
    ),
    "modelopt mxfp8": Layout("mxfp8", _MODELOPT | {"quant_algo": "MXFP8"}, plain),
    "modelopt mixed": Layout("nvfp4", _MODELOPT | _MIXED, modelopt, r"experts.*weight"),
    "quark rows": Layout("fp8_row", _QUARK_ROWS, lambda q: {"weight": q.data, "weight_scale": q.scale[:, 0]}),
    "quark mxfp4": Layout("mxfp4", quark_section("fp4"), plain),
    "quark mxfp6": Layout("mxfp6_e3m2", quark_section("fp6_e3m2"), plain),
    "fp8 blocks": Layout("fp8_128x128", _BLOCKS, fine_grained),
    "fp8 tensors": Layout(
        "fp8_tensor",
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        lambda q: fine_grained(q) | {"activation_scale": input_scale(q)},
    ),
    "mxfp8": Layout("mxfp8", {"quant_method": "mxfp8", "weight_block_size": [1, 32]}, fine_grained),
    "gpt-oss": Layout(
        "mxfp4",
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]},
        lambda q: {"_blocks": raw(q.data).unflatten(-1, (-1, 16)), "_scales": raw(q.scale)},
        r"_proj$",
    ),
    **{
        f"dense {format}": Layout(format, None, None, Layout._field_defaults["packs"] + "|_proj$")
        for format in ("mxfp4", "nvfp4", "fp8_128x128")
    },
}


def weight_only(layout):
    """The options that make vLLM's model the twin's arithmetic."""
    return {"activation": None} | ({} if LAYOUTS[layout].parts else {"weight": LAYOUTS[layout].format})


class Written(NamedTuple):
    weights: dict  # the QTensors, by the checkpoint's names
    twin: torch.nn.Module  # transformers' model with their values, in fp32

    def assert_logits(self, got):
        """Rounding to bf16 costs about 1%. Rounding to FP8 once more would cost over 3%."""
        with torch.no_grad():
            assert distance(got, self.twin(TOKENS[None]).logits[0]) < 0.015


def write(folder, kind, layout, **sizes):
    """Each matrix, and each block of 32 in it, has its own magnitude, so that a misplaced scale shows."""
    layout = LAYOUTS[layout] if isinstance(layout, str) else layout
    sizes = _SIZES | MODELS[kind] | sizes
    if sizes["head_dim"] is None:
        del sizes["head_dim"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    stored, twin, weights = {}, {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith("bias"):
            tensor = torch.randn_like(tensor) / 8
        elif name.endswith("sinks"):  # the tests' attention has none
            tensor = torch.full_like(tensor, -1e4)
        elif tensor.dim() > 1:
            rows, columns = (2 ** torch.rand(size // 32 + 1).repeat_interleave(32)[:size] for size in tensor.shape[-2:])
            tensor = (torch.randn_like(tensor) * rows[:, None] * columns * 2 ** torch.rand(()) / 50).bfloat16()
        stored[name], twin[name] = tensor, tensor.float()
        if re.search(layout.packs, name):
            is_stack = tensor.dim() == 3  # with K first
            outer = "per_matrix" if is_stack and layout.format == "nvfp4" else None
            weights[name] = q = mxgen.quantize(tensor.mT if is_stack else tensor, layout.format, global_scale=outer)
            twin[name] = values(q).mT.contiguous() if is_stack else values(q)
            if layout.parts is not None:
                del stored[name]
                stored |= {name.removesuffix("weight") + part: each for part, each in layout.parts(q).items()}
    save(folder, twin)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    save(folder, stored)
    if layout.section is not None:
        configured(folder, quantization_config=layout.section)
    return Written(weights, model)


def save(folder, tensors):
    (folder / "model.safetensors").unlink()  # it may be mapped
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def edit(folder, changes):
    """None removes the tensors whose names start so."""
    gone = tuple(name for name, tensor in changes.items() if tensor is None)
    tensors = load_file(folder / "model.safetensors") | changes
    save(folder, {name: tensor for name, tensor in tensors.items() if not name.startswith(gone)})


def configured(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
