"""vLLM's own compressed-tensors loader on what `save_pretrained` wrote. Its kernels need a GPU, so it only loads."""

from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model

import mxgen
from tests.vllm.checkpoints import write
from tests.vllm.serving import configure


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(  # for other formats, it finds no kernel on a CPU
    ("kind", "weight", "activation"),
    [("llama", "fp8_row", "fp8_row"), ("qwen3_moe", "fp8_row", "fp8_row"), ("llama", "int4_g32", None)],
)
def test_it_finds_every_weight(kind, weight, activation, tmp_path):
    write(tmp_path / "dense", kind, "dense mxfp4", moe_intermediate_size=128, num_key_value_heads=2)
    ours = mxgen.from_pretrained(tmp_path / "dense", weight=weight, activation=activation)
    ours.save_pretrained(tmp_path)
    config = configure(tmp_path, "--model-loader-extra-config", '{"enable_weights_track": true}')
    with (
        set_current_vllm_config(config),
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"),
    ):
        layer = get_model(vllm_config=config).model.layers[0].self_attn.qkv_proj
    attention = ours.model.layers[0].self_attn
    expected = torch.cat([each.weight_data for each in (attention.q_proj, attention.k_proj, attention.v_proj)])
    codes = layer.weight_packed if hasattr(layer, "weight_packed") else layer.weight
    assert type(layer.quant_method).__module__.startswith("vllm.") and torch.equal(codes.view(torch.uint8), expected)
