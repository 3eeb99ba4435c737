"""Batch-1 decoding of a random-weight Llama, in bf16 and with MXFP4 weights."""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mxgen.nn import convert


@dataclass(frozen=True)
class LlamaSize:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int

    @property
    def head(self) -> int:
        return self.width // self.heads


LLAMA_8B = LlamaSize(layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocabulary=128256, context=512)
LLAMA_TINY = LlamaSize(layers=1, width=64, hidden=128, heads=4, kv_heads=2, vocabulary=96, context=8)


class LlamaBlock(torch.nn.Module):
    """A decoder layer for one token. Its cache is a full sliding window, so attention needs no mask."""

    cache: torch.Tensor

    def __init__(self, size: LlamaSize) -> None:
        super().__init__()
        self.size = size
        self.attention_norm, self.mlp_norm = torch.nn.RMSNorm(size.width, 1e-5), torch.nn.RMSNorm(size.width, 1e-5)
        self.qkv = torch.nn.Linear(size.width, (size.heads + 2 * size.kv_heads) * size.head, bias=False)
        self.out = torch.nn.Linear(size.width, size.width, bias=False)
        self.gate_up = torch.nn.Linear(size.width, 2 * size.hidden, bias=False)
        self.down = torch.nn.Linear(size.hidden, size.width, bias=False)
        self.register_buffer("cache", torch.randn(2, 1, size.kv_heads, size.context, size.head))

    def forward(self, x: torch.Tensor, rotation: torch.Tensor, slot: torch.Tensor) -> torch.Tensor:
        size, (keys, values) = self.size, self.cache
        heads = self.qkv(self.attention_norm(x)).view(-1, size.head)
        rotated = heads[: -size.kv_heads] @ rotation
        keys.index_copy_(2, slot, rotated[size.heads :].view(1, -1, 1, size.head))
        values.index_copy_(2, slot, heads[-size.kv_heads :].view(1, -1, 1, size.head))
        queries = rotated[: size.heads].view(1, -1, 1, size.head)
        x = x + self.out(F.scaled_dot_product_attention(queries, keys, values, enable_gqa=True).reshape(1, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Llama(torch.nn.Module):
    """Each call decodes one token greedily and advances the position, all on the device."""

    token: torch.Tensor
    position: torch.Tensor

    def __init__(self, size: LlamaSize) -> None:
        super().__init__()
        self.size = size
        self.embedding = torch.nn.Embedding(size.vocabulary, size.width)
        self.blocks = torch.nn.ModuleList(LlamaBlock(size) for _ in range(size.layers))
        self.norm = torch.nn.RMSNorm(size.width, 1e-5)
        self.head = torch.nn.Linear(size.width, size.vocabulary, bias=False)
        self.register_buffer("token", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("position", torch.full((1,), size.context))
        self.frequencies = 500000.0 ** -(torch.arange(0, size.head, 2) / size.head)  # no buffer, so it stays fp32

    @torch.no_grad()
    def forward(self) -> torch.Tensor:
        x, slot = self.embedding(self.token), self.position % self.size.context
        # The rotary embedding as a matrix, built once for all layers, costs each of them one kernel.
        angles = self.position * self.frequencies
        sines = torch.diag(angles.sin(), self.size.head // 2)
        rotation = (torch.diag(angles.cos().repeat(2)) + sines - sines.T).to(x.dtype)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            for block in self.blocks:
                x = block(x, rotation, slot)
        logits = self.head(self.norm(x))
        self.token.copy_(logits.argmax(-1))
        self.position += 1
        return logits


def llamas(size: LlamaSize, place: torch.device) -> dict[str, Llama]:
    """One model in both forms."""
    torch.manual_seed(0)
    with place:
        dense = Llama(size).bfloat16()
    models = {"bf16": dense, "mxfp4": convert(copy.deepcopy(dense), "mxfp4")}
    for name, model in models.items():
        if not model().isfinite().all():
            raise FloatingPointError(f"the {name} model's logits are not finite")
    return models


def linear_bytes(model: torch.nn.Module) -> int:
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    return sum(parameter.untyped_storage().nbytes() for layer in layers for parameter in layer.parameters())
