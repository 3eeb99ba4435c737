"""Layers of experts at real sizes, and in CUDA graphs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from tests.support.multiplying import same_bits, values
from tests.support.routing import arguments, choices, exact_layer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("tokens", [4, 301])
@pytest.mark.parametrize("activation", [None, "fp8_row"])
def test_a_graph_follows_new_routing_at_each_replay(device, tokens, activation):
    call = exact_layer("mxfp4", activation, tokens=tokens, experts=16, top=4)
    given, graph = arguments(call, device), torch.cuda.CUDAGraph()
    mxgen.moe(**given)
    with torch.cuda.graph(graph):
        got = mxgen.moe(**given)
    for seed, experts in enumerate((16, 2, 400, 16)):
        ids, weights = choices(tokens, 4, experts, seed)
        given["expert_ids"].copy_(torch.tensor(ids))
        given["expert_weights"].copy_(torch.tensor(weights))
        graph.replay()
        expected = reference.apply_moe(replace(call, expert_ids=ids, expert_weights=weights))
        np.testing.assert_array_equal(values(got), expected)


def in_torch(x, w_in, w_out, ids, weights, activation):
    def cast(rows):
        return mxgen.dequantize(mxgen.quantize(rows, activation), dtype=torch.float32) if activation else rows.float()

    total = torch.zeros(x.shape, device=x.device)
    for expert in ids.unique().tolist():
        tokens, slots = (ids == expert).nonzero().T
        gate, up = (cast(x[tokens]) @ w_in[expert].float().T).chunk(2, -1)
        outputs = cast((torch.nn.functional.silu(gate) * up).bfloat16()) @ w_out[expert].float().T
        total.index_add_(0, tokens, weights[tokens, slots, None] * outputs)
    return total


@pytest.mark.timeout(180)  # up to a dozen matmul kernels, some of which take seconds to compile
@pytest.mark.parametrize(
    ("activation", "precision", "noise"),
    # Roundings to bf16 alone; then hidden values that another order of adding moves to a neighbouring e4m3 code.
    [(None, "exact", 0.004), ("fp8_row", "exact", 0.03), ("fp8_row", "fast", 0.03), ("mxfp8", "fast", 0.03)],
)
@pytest.mark.parametrize("shape", [(128, 8, 2048, 768), (32, 4, 2880, 2880)], ids=["qwen", "gpt-oss"])
def test_real_sizes_agree_with_torch_and_repeat(device, shape, activation, precision, noise):
    (experts, top, hidden, inner), random = shape, torch.Generator(device).manual_seed(0)

    def normal(*sizes):
        return torch.randn(sizes, generator=random, device=device, dtype=torch.bfloat16)

    packed = [
        mxgen.quantize(normal(experts, n, k) / k**0.5, "mxfp4") for n, k in ((2 * inner, hidden), (hidden, inner))
    ]
    dense = [mxgen.dequantize(w) for w in packed]
    for tokens, skew in ((1, 0), (16, 0), (256, 0), (256, 4), (4096, 0), (4096, 4)):
        scores = normal(tokens, experts).float() + torch.linspace(skew, 0, experts, device=device)
        x, (weights, ids) = normal(tokens, hidden), scores.softmax(-1).topk(top)
        got, again = (mxgen.moe(x, *packed, ids, weights, activation=activation, precision=precision) for _ in range(2))
        expected = in_torch(x, *dense, ids, weights, activation)
        errors = (got - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.mean() <= noise, f"{tokens} tokens are off by {errors.mean()}"
        assert errors.max() <= 3 * noise, f"{tokens} tokens: token {errors.argmax()} is off by {errors.max()}"
        assert same_bits(got, again)
