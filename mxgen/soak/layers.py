"""A round of calls of `moe`, each with other tokens and routing than the one before.

The second matmul adds hidden values that are not integers, so only the kernels themselves can give the expected bits.
Every call must repeat the first one with its inputs.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

import mxgen
from mxgen.ops.moe.call import forced
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import TORCH_DTYPES
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.select import Configs
from mxgen.soak.exact import make_operand

ROUTINGS = 4
TURNS = 3


class LayerRound:
    """As `Round`. Every other routing is skewed, and some ids are absent."""

    def __init__(self, layer: Layer, configs: Configs, place: torch.device) -> None:
        w_in, w_out = (make_operand(w, place, 4, stacked=True).stored for w in (layer.w_in, layer.w_out))
        if layer.w_in.swizzled:  # the same kernels, which then read the rows' tops too
            w_in, w_out = (w.repack() if isinstance(w, QTensor) else w for w in (w_in, w_out))
        run = partial(
            mxgen.moe,
            epilogue=layer.expression.text if layer.expression else None,
            interleaved=layer.interleaved,
            activation=layer.activation,
            precision=layer.precision,
        )
        inputs = (_inputs(layer, place, seed) for seed in range(ROUTINGS))
        self._calls = [partial(run, x, w_in, w_out, ids, weights) for x, ids, weights in inputs]
        with forced(*configs):
            self._expected = [call().view(torch.int16) for call in self._calls]
        self.size = ROUTINGS * TURNS
        self._rounds, self._wrong = torch.zeros(2, dtype=torch.int64, device=place)

    def __call__(self) -> None:
        results = [call() for call in self._calls * TURNS]
        for got, expected in zip(results, self._expected * TURNS, strict=True):
            self._wrong += ((got.view(torch.int16) != expected) | got.isnan()).any()
            got.fill_(torch.nan)  # a later call gets this memory
        self._rounds += 1

    def tally(self) -> tuple[int, int]:
        """The calls so far, and how many of them had a wrong bit. It waits for the device."""
        return int(self._rounds) * self.size, int(self._wrong)


def _inputs(layer: Layer, place: torch.device, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Gate and up come out near 1."""
    random, (tokens, k) = torch.Generator(place).manual_seed(seed), (layer.x.rows, layer.x.k)
    x = torch.randn((tokens, k), generator=random, device=place) / (2 * k**0.5)
    draws, weights = torch.rand((2, tokens, layer.routing.top), generator=random, device=place)
    ids = (draws ** (1 + 2 * (seed % 2)) * (layer.experts + 1)).int()
    return x.to(TORCH_DTYPES[layer.x.number]), ids, weights
