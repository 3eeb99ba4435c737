"""Layers of experts for the tests: as the reference takes them, and as `mxgen.moe` does."""

import numpy as np
import torch

import mxgen
from mxgen import reference
from mxgen.formats import BF16, E4M3, get_format
from mxgen.ops.storage import TORCH_DTYPES
from mxgen.reference.codes import nearest
from tests.support.multiplying import gaussian, placed, stored, values


def choices(tokens, top, experts, seed=0):
    """Ids that repeat within a token and favour the first experts, with a few absent ones; and their weights."""
    random = np.random.default_rng([seed, tokens, top])
    ids = (random.random((tokens, top)) ** 2 * (experts + 1)).astype(np.int64)
    ids[random.random(ids.shape) < 0.05] = -1
    return ids, random.random((tokens, top), np.float32)


def exact_layer(weight, activation=None, *, tokens=9, experts=3, top=2, hidden=128, inner=128, gated=True, **options):
    """Every kernel must give the reference's bits for this one.

    Gate and up are small integers. Each 16 inputs and hidden values reach a limit that makes their scales exact.
    """
    random = np.random.default_rng([tokens, experts, hidden, inner])
    limit = 21 if activation and get_format(activation).scale == E4M3 else 7

    def matrices(rows, k, density):
        codes = random.integers(-2, 3, (experts, rows, k)) * (random.random((experts, rows, k)) < density)
        blocks = (experts, *get_format(weight).scale_shape(rows, k))
        return stored(
            weight,
            codes,
            random.integers(1, 3, blocks),
            [1, 0.5] * (experts // 2) + [1] * (experts % 2) if weight == "nvfp4" else None,
        )

    x = random.integers(-3, 4, (tokens, hidden))
    x[:, ::16] = limit
    rows = inner * (1 + gated)
    bias_in = random.integers(-2, 3, (experts, rows))
    bias_in[:, : rows if options.get("interleaved") else inner : 32 if options.get("interleaved") else 16] = 4096
    defaults = {
        "number": BF16,
        "epilogue": f"clamp({'gate - up / 2' if gated else 'y'}, -{limit}, {limit})",
        "bias_in": bias_in,
        "bias_out": random.integers(-8, 9, (experts, hidden)),
        "activation": activation,
    }
    w_in, w_out = matrices(rows, hidden, 2 / hidden), matrices(hidden, inner, 16 / inner)
    return reference.MoeCall(x, w_in, w_out, *choices(tokens, top, experts), **defaults | options)


def random_layer(weight, activation=None, *, tokens=9, experts=3, top=2, hidden=128, inner=128, **options):
    """With a gate, and values of all sizes."""
    number = options.pop("number", BF16)
    x = nearest(reference.dequantize(gaussian("fp16", tokens, hidden)) / hidden**0.5 / 4, number)
    w_in, w_out = gaussian(weight, experts, 2 * inner, hidden), gaussian(weight, experts, hidden, inner, seed=1)
    return reference.MoeCall(x, w_in, w_out, *choices(tokens, top, experts), number, activation=activation, **options)


def arguments(call, device, layout="plain"):
    """The keywords of `mxgen.moe` for `call`."""

    def tensor(array, dtype):
        return None if array is None else torch.tensor(np.asarray(array)).to(dtype).to(device)

    return {
        "x": tensor(call.x, TORCH_DTYPES[call.number]),
        "w_in": placed(call.w_in, device, layout),
        "w_out": placed(call.w_out, device, layout),
        "expert_ids": tensor(call.expert_ids, torch.int64),
        "expert_weights": tensor(call.expert_weights, torch.float32),
        "bias_in": tensor(call.bias_in, torch.bfloat16),
        "bias_out": tensor(call.bias_out, torch.float32),
    } | {name: getattr(call, name) for name in ("epilogue", "interleaved", "activation", "precision")}


def assert_layer_exact(call, device, layout="plain", **replaced):
    got = mxgen.moe(**arguments(call, device, layout) | replaced)
    assert got.dtype == TORCH_DTYPES[call.number] and got.is_contiguous()
    np.testing.assert_array_equal(values(got), reference.apply_moe(call), strict=True)
    return got
