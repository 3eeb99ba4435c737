"""The training recipes at work: one large layer's step, and a small transformer's loss."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from mxgen.nn import convert_for_training

VARIANTS: dict[str, tuple[str, str] | None] = {
    "bf16": None,
    "fp8_block": ("fp8_block", "exact"),
    "mxfp8 fast": ("mxfp8", "fast"),
    "mxfp8": ("mxfp8", "exact"),
    "nvfp4": ("nvfp4", "exact"),
}


@dataclass(frozen=True)
class RunSize:
    layers: int
    width: int
    batch: int
    length: int
    steps: int


SMALL_RUN = RunSize(layers=4, width=384, batch=32, length=128, steps=400)
TINY_RUN = RunSize(layers=1, width=64, batch=4, length=16, steps=12)
HEAD = 64


def _apply(variant: str, model: torch.nn.Module) -> None:
    if options := VARIANTS[variant]:
        convert_for_training(model, options[0], precision=options[1])


def linear_step(variant: str, size: int, place: torch.device) -> Callable[[], object]:
    """A call that runs a square layer forward and backward on `size` rows, for both gradients."""
    layer = torch.nn.Linear(size, size, bias=False, device=place, dtype=torch.bfloat16)
    _apply(variant, layer)
    x, grad = torch.randn(2, size, size, device=place, dtype=torch.bfloat16)
    x = x.detach().requires_grad_()
    return lambda: torch.autograd.grad(layer(x), (x, layer.weight), grad)


class TransformerBlock(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.out = torch.nn.Linear(width, 3 * width, bias=False), torch.nn.Linear(width, width, bias=False)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, turns: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD)).permute(2, 0, 3, 1, 4)
        pairs = torch.view_as_complex(qkv[:2].float().unflatten(-1, (-1, 2)))
        queries, keys = torch.view_as_real(pairs * turns).flatten(-2).to(qkv.dtype)
        mixed = F.scaled_dot_product_attention(queries, keys, qkv[2], is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class ByteModel(torch.nn.Module):
    def __init__(self, size: RunSize) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, size.width)
        self.blocks = torch.nn.ModuleList(TransformerBlock(size.width) for _ in range(size.layers))
        self.norm, self.head = torch.nn.LayerNorm(size.width), torch.nn.Linear(size.width, 256)
        angles = torch.outer(torch.arange(size.length), 10000.0 ** -(torch.arange(0, HEAD, 2) / HEAD))
        self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


def train(variant: str, size: RunSize, place: torch.device) -> list[float]:
    """Each step's loss at predicting the next byte of Python's standard library, which every machine has.

    All variants start from the same weights and see the same batches. The output head stays in bf16.
    """
    torch.manual_seed(0)
    text = bytearray().join(file.read_bytes() for file in sorted(Path(os.__file__).parent.glob("*.py")))
    windows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, size.length + 1, size.length)
    batches = windows[torch.randint(len(windows), (size.steps, size.batch))].to(place).long()
    model = ByteModel(size).to(place)
    _apply(variant, model.blocks)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, betas=(0.9, 0.95), fused=True)
    losses = []
    for step, batch in enumerate(batches):
        warm_up, decay = min(1, 10 * (step + 1) / size.steps), 0.55 + 0.45 * math.cos(math.pi * step / size.steps)
        optimizer.param_groups[0]["lr"] = 2e-3 * warm_up * decay
        with torch.autocast(place.type, torch.bfloat16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).tolist()
