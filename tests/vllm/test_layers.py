"""vLLM's layers with the settings of models that are too large or too tied to a GPU to build here."""

import contextlib
from unittest import mock

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ColumnParallelLinear, MergedColumnParallelLinear
from vllm.model_executor.models.utils import WeightsMapper
from vllm.utils.torch_utils import set_default_torch_dtype

import mxgen
from tests.support.tiny_models import distance, values
from tests.vllm.checkpoints import write
from tests.vllm.serving import configure

pytestmark = pytest.mark.usefixtures("one_rank")

EXPERTS, HIDDEN, INNER = 3, 256, 128


@contextlib.contextmanager
def building(folder, layout):
    write(folder, "qwen3_moe", layout)
    config = configure(folder, "--quantization", "mxgen", activation=None)
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        yield config.quant_config


def loaded_experts(quant_config, tensors, top=2, **settings):
    sizes = {"num_experts": EXPERTS, "top_k": top, "hidden_size": HIDDEN, "intermediate_size": INNER}
    with mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform"):  # it refuses ungated ones on a CPU
        layer = FusedMoEFactory(**sizes, quant_config=quant_config, prefix="mlp.experts", **settings).routed_experts
    assert list(layer.load_weights(tensors.items()))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def assert_experts(layer, w_in, w_out, activate, top=2):
    x, (weights, ids) = torch.randn(9, HIDDEN).bfloat16(), torch.rand(9, EXPERTS).float().topk(top)
    before, after = (weights[..., None], 1) if layer.apply_router_weight_on_input else (1, weights[..., None])
    inputs = (x.float()[:, None].expand(-1, top, -1) * before)[..., None]
    outputs = values(w_out)[ids] @ activate((values(w_in)[ids] @ inputs)[..., 0])[..., None]
    assert distance(layer.forward_modular(x, weights, ids.int()), (outputs[..., 0] * after).sum(1)) < 0.01


def stacks(gated=True):
    """Their products reach well past the gates' limits."""
    return torch.randn(EXPERTS, INNER * (1 + gated), HIDDEN) / 2, torch.randn(EXPERTS, HIDDEN, INNER)


UNGATED = {"ckpt_names": ("up_proj", "down_proj", None)}
GATES = {
    "gelu": ({}, activations.GeluAndMul),
    "gelu_pytorch_tanh": ({}, lambda: activations.GeluAndMul("tanh")),
    "silu": ({"swiglu_limit": 3}, lambda: activations.SiluAndMulWithClamp(3)),
    "swiglustep": ({}, activations.SwigluStepAndMul),
    "swigluoai_uninterleave": (
        {"swiglu_limit": 4.0, "swiglu_alpha": 0.3, "swiglu_beta": 1.0},
        lambda: activations.SiluAndMulWithClamp(4, alpha=0.3, beta=1),
    ),
    "relu2_no_mul": (UNGATED, activations.ReLUSquaredActivation),
    "silu_no_mul": (UNGATED, torch.nn.SiLU),
}


@pytest.mark.parametrize("name", GATES)
def test_each_gate_is_vllms(name, tmp_path):
    settings, module = GATES[name]
    w_in, w_out = stacks(gated=settings is not UNGATED)
    tensors = {"up_proj" if settings is UNGATED else "gate_up_proj": w_in, "down_proj": w_out}
    with building(tmp_path, "dense mxfp4") as config:
        layer, gate = loaded_experts(config, tensors, activation=name, **settings), module()
        assert_experts(layer, *(mxgen.quantize(w, "mxfp4") for w in (w_in, w_out)), gate)


def test_an_unknown_gate(tmp_path):
    with building(tmp_path, "dense mxfp4") as config, pytest.raises(mxgen.ArgumentError, match="activation situ"):
        loaded_experts(config, {}, activation="situ", activation_situ_beta=4.0)


def test_stacks_of_blocks_that_are_stored_with_k_first(tmp_path):
    """As Qwen3-VL's are. Gate and up together are square, so only the values show a wrong transpose."""
    w_in, w_out = (mxgen.quantize(w * 4 ** (torch.arange(w.shape[-1]) // 128), "fp8_128x128") for w in stacks())
    tensors = {"gate_up_proj": w_in.data.mT, "gate_up_proj_scale_inv": w_in.scale.mT}
    tensors |= {"down_proj": w_out.data.mT, "down_proj_scale_inv": w_out.scale.mT}
    with building(tmp_path, "fp8 blocks") as config:
        layer = loaded_experts(config, tensors, is_fused_checkpoint_transposed=True)
        assert_experts(layer, w_in, w_out, activations.SiluAndMul())


def test_a_layer_that_the_model_multiplies_by_itself_is_decoded(tmp_path):
    weight = mxgen.quantize(torch.randn(256, HIDDEN), "fp8_128x128")
    with building(tmp_path, "fp8 blocks") as config:
        layer = ColumnParallelLinear(HIDDEN, 256, bias=False, quant_config=config, prefix="attn.wo_a")
    layer.is_bmm = True
    for param, tensor in ((layer.weight, weight.data), (layer.weight_scale_inv, weight.scale)):
        param.weight_loader(param, tensor)
    layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(layer.weight, mxgen.dequantize(weight, dtype=torch.bfloat16))


def test_one_stored_weight_for_several_shards(tmp_path):
    """As in Qwen3.5's linear attention."""
    first, last, x = torch.randn(96, HIDDEN), torch.randn(32, HIDDEN), torch.randn(3, HIDDEN).bfloat16()
    with building(tmp_path, "dense mxfp4") as config:
        layer = MergedColumnParallelLinear(HIDDEN, [32] * 4, bias=False, quant_config=config, prefix="in_proj_qkvz")
    layer.weight.weight_loader(layer.weight, first, (0, 1, 2))
    layer.weight.weight_loader(layer.weight, last, 3)
    layer.quant_method.process_weights_after_loading(layer)
    assert torch.equal(layer(x)[0], mxgen.gemm(x, mxgen.quantize(torch.cat([first, last]), "mxfp4")))


def test_a_multimodal_model_moves_its_layers(tmp_path):
    """The config has the checkpoint's names, as Qwen3-VL's has."""
    section = {
        "quant_method": "modelopt",
        "quant_algo": "NVFP4",
        "ignore": ["model.language_model.*.q_*", "model.visual*"],
    }
    moves = {"model.visual.": "visual.", "model.language_model.": "language_model.model."}
    with building(tmp_path, "dense mxfp4") as any_config:
        config = any_config.from_config(section)
        config.apply_vllm_mapper(WeightsMapper(orig_to_new_prefix=moves))
        names = ("visual.blocks.0.proj", "language_model.model.layers.0.q_a", "language_model.model.layers.0.o_proj")
        layers = [ColumnParallelLinear(32, 32, quant_config=config, prefix=name) for name in names]
    assert [layer.weight.dtype for layer in layers] == [torch.bfloat16, torch.bfloat16, torch.uint8]
