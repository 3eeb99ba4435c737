"""Mixture-of-experts layers: their weights and routings, mxgen's call, and the check of anyone's result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import mxgen
from mxgen.bench.checks import rows_differ
from mxgen.bench.operands import WIDE_DTYPES, Entry, layer_weight, normal, spread
from mxgen.bench.suites import ExpertsShape, MoeContender, MoeShape
from mxgen.formats import ceil_div
from mxgen.ops import dispatch
from mxgen.ops.qtensor import QTensor

ROUTINGS = 4
CHECKED_TOKENS = 3

_GATES = {
    "swiglu": lambda gate, up: F.silu(gate) * up,
    "swiglu_oai": lambda gate, up: gate.clamp(max=7) * torch.sigmoid(1.702 * gate.clamp(max=7)) * (up.clamp(-7, 7) + 1),
}


class ExpertWeights(NamedTuple):
    w_in: QTensor
    w_out: QTensor
    bias_in: torch.Tensor | None
    bias_out: torch.Tensor | None


class Routed(NamedTuple):
    """What one call takes beside the weights."""

    x: torch.Tensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor


def enter(moe: MoeContender, shape: MoeShape, place: torch.device) -> Entry:
    experts = shape.experts
    w_in, w_out, bias_in, bias_out = weights_of(experts, moe.w, place)
    if moe.repacked:
        w_in, w_out = w_in.repack(), w_out.repack()
    options: dict[str, Any] = {
        "bias_in": bias_in,
        "bias_out": bias_out,
        "epilogue": experts.epilogue,
        "interleaved": experts.interleaved,
        "activation": None if moe.a in WIDE_DTYPES else moe.a,
        "precision": moe.precision,
    }
    return entry_for(lambda x, ids, weights: mxgen.moe(x, w_in, w_out, ids, weights, **options), moe, shape, place)


def entry_for(layer: Callable[..., torch.Tensor], moe: MoeContender, shape: MoeShape, place: torch.device) -> Entry:
    """`layer` takes the fields of `Routed`. Every contender gets the same ones, and the same check."""
    inputs = routings(shape, place, WIDE_DTYPES.get(moe.a, torch.bfloat16))
    calls = [functools.partial(layer, *routed) for routed in inputs]
    return Entry(
        calls,
        lambda: _check(moe, shape.experts, inputs[-1], calls[-1]()),
        lambda m: functools.partial(layer, *(tensor[:m] for tensor in inputs[0])),
    )


def weights_of(experts: ExpertsShape, format: str, place: torch.device) -> ExpertWeights:
    made_by: object = dispatch.device_for(place)
    return _weights(experts, format, place, made_by)


@functools.lru_cache(maxsize=1)
def _weights(experts: ExpertsShape, format: str, place: torch.device, made_by: object) -> ExpertWeights:
    """`made_by` keeps a rehearsal's weights, which no kernel has written, from a real call."""
    sizes = (experts.count, 2 * experts.inner, experts.hidden), (experts.count, experts.hidden, experts.inner)
    w_in, w_out = (layer_weight(format, size, place, seed) for seed, size in enumerate(sizes, 1))
    if not experts.biased:
        return ExpertWeights(w_in, w_out, None, None)
    return ExpertWeights(w_in, w_out, normal(sizes[0][:2], place, 3) / 4, normal(sizes[1][:2], place, 4) / 4)


def routings(shape: MoeShape, place: torch.device, dtype: torch.dtype = torch.bfloat16) -> list[Routed]:
    """Inputs to use in turn, so that an expert's weights have left L2 by their next use.

    The experts are dealt into as many shares as hold one routing each, and successive calls take successive shares.
    Where there is only one share, a single call reads about half of the weights, or more.
    """
    rng, count, top = np.random.default_rng(0), shape.experts.count, shape.experts.top
    draws = [_draw(shape, rng) for _ in range(ROUTINGS)]
    shares = np.array_split(rng.permutation(count), count // (1 + max(int(draw.max()) for draw in draws)))
    inputs = []
    for index in range(len(shares) * ceil_div(ROUTINGS, len(shares))):
        ids = rng.permutation(shares[index % len(shares)])[draws[index % ROUTINGS]]
        weights = rng.uniform(0.5, 1.5, ids.shape) / top
        x = normal((shape.m, shape.experts.hidden), place, 5 + index, dtype)
        inputs.append(Routed(x, torch.tensor(ids).to(place, torch.int32), torch.tensor(weights).float().to(place)))
    return inputs


def experts_used(shape: MoeShape) -> float:
    """By one call of `routings`, on average."""
    rng = np.random.default_rng(0)
    return sum(1 + int(_draw(shape, rng).max()) for _ in range(ROUTINGS)) / ROUTINGS


def _draw(shape: MoeShape, rng: np.random.Generator) -> np.ndarray:
    """Each token's experts, drawn without replacement. Those that occur are numbered from 0, the most popular first."""
    count = shape.experts.count
    popularity = 1 / np.arange(1, count + 1) if shape.skewed else np.ones(count)
    arrivals = rng.exponential(size=(shape.m, count)) / popularity
    ranks = arrivals.argsort(axis=1)[:, : shape.experts.top]
    return np.searchsorted(np.unique(ranks), ranks)


def _check(moe: MoeContender, experts: ExpertsShape, routed: Routed, out: torch.Tensor) -> str | None:
    """Every output must be finite, and a few tokens' within rounding of what torch computes in fp32."""
    weights, tokens = weights_of(experts, moe.w, out.device), spread(len(out), CHECKED_TOKENS)
    expected = torch.zeros(len(tokens), experts.hidden, device=out.device)
    for row, token in enumerate(tokens):
        for expert, weight in zip(routed.expert_ids[token].tolist(), routed.expert_weights[token], strict=True):
            y = _linear(routed.x[token].float(), moe.a, weights.w_in, weights.bias_in, expert)
            hidden = _GATES[experts.epilogue](*((y[0::2], y[1::2]) if experts.interleaved else y.chunk(2)))
            expected[row] += weight * _linear(hidden, moe.a, weights.w_out, weights.bias_out, expert)
    if unwritten := int((~out.isfinite()).sum()):
        return f"{unwritten} of {out.numel()} outputs are not finite"
    rounded_weights = ["fp8_row"] * (moe.precision == "fp8")
    return rows_differ("the sample", out[tokens], expected, moe.a, *rounded_weights)


def _linear(x: torch.Tensor, format: str, w: QTensor, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
    if format not in WIDE_DTYPES:
        x = mxgen.dequantize(mxgen.quantize(x, format), dtype=torch.float32)
    y = mxgen.dequantize(w[expert], dtype=torch.float32) @ x
    return y if bias is None else y + bias[expert]
