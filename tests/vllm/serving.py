"""Loading and running vLLM's own models on the CPU, with no engine around them."""

import contextlib
import json
from unittest import mock

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.model_loader import get_model
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.vllm.checkpoints import TOKENS

torch.cpu._is_amx_tile_supported = lambda: False  # with AMX, dense layers take an operator that the wheel lacks


def start(rank, ranks, file):
    config = VllmConfig()
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{file}", rank, backend="gloo")
        initialize_model_parallel(ranks, 1)


def configure(folder, *flags, compiled=False, **options):
    """From the flags of `vllm serve`."""
    flags = ["--model", str(folder), "--skip-tokenizer-init", "--max-model-len", "64", *flags]
    flags += ["--compilation-config", json.dumps({"custom_ops": ["none"]})]  # the wheel has none for the CPU
    if not compiled:
        flags.append("--enforce-eager")
    if options:
        flags += ["--additional-config", json.dumps({"mxgen": options})]
    arguments = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    return EngineArgs.from_cli_args(arguments).create_engine_config()


def attend(self, q, k, v, *_, **__):
    """The wheel has no attention for the CPU."""
    q, k, v = (each.unflatten(1, (-1, self.head_size)).transpose(0, 1).float() for each in (q, k, v))
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.impl.scale)
    return out.transpose(0, 1).flatten(1).bfloat16()


def _attend_latent(self, q, latent, k_rope, **_):
    """With the matrices that vLLM took out of `kv_b_proj`."""
    q_plain, q_rope = q.transpose(0, 1).float().split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
    q = torch.cat([q_plain @ self.W_UK_T.float(), q_rope], -1)
    k, v = (each.float().expand(len(q), -1, -1) for each in (torch.cat([latent, k_rope[:, 0]], -1), latent))
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
    return (out @ self.W_UV.float()).transpose(0, 1).flatten(1).bfloat16()


@contextlib.contextmanager
def served(folder, *flags, **options):
    config = configure(folder, "--quantization", "mxgen", *flags, **options)
    with (
        set_current_vllm_config(config),
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch.object(Attention, "forward", attend),
        mock.patch.object(MLAAttention, "forward", _attend_latent),
    ):
        model = get_model(vllm_config=config)
        with torch.inference_mode(), set_forward_context(None, config):
            yield model


def logits(model, count=None):
    tokens = TOKENS[:count].clone()
    return model.compute_logits(model(tokens, torch.arange(len(tokens))))
