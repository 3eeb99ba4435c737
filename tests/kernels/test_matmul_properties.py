"""Seeded random calls over format, shape, strides, alignment and special values.

Each chunk keeps to one recipe and one output type, so that the number of kernels stays small.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mxgen import reference
from mxgen.formats import E8M0, FP32, get_format
from tests.support.multiplying import (
    HAS_GPU,
    RECIPES,
    UNUSUAL_RECIPES,
    assert_exact,
    assert_within_bound,
    gaussian,
    integer_bias,
    integers,
    multiply,
    values,
    with_global,
)

CHUNKS = [*RECIPES, *UNUSUAL_RECIPES[2:9]]
CASES = 50 if HAS_GPU else 5
LARGEST = 700 if HAS_GPU else 200
EDGES = (1, 2, 7, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 192, 255, 256, 257, 384, 512, 513, 640)


def size(random):
    return int(random.choice([n for n in EDGES if n < LARGEST]) if random.integers(2) else random.integers(1, LARGEST))


def with_specials(q, random):
    """A zero row, and a few arbitrary bytes among the codes and extreme values among the scales."""
    data = q.data.copy()
    data[random.integers(len(data))] = 0
    data.flat[random.integers(data.size, size=2)] = random.choice([0x7C, 0x7E, 0x7F, 0x80, 0xFF, 0x01], 2)
    if q.scale is None:
        return replace(q, data=data)
    extremes = {FP32: [0, 2.0**-40, 2.0**40, np.nan], E8M0: [0, 1, 90, 160, 254, 255]}
    scale = q.scale.copy()
    scale.flat[random.integers(scale.size, size=2)] = random.choice(extremes.get(q.format.scale, [0, 1, 126, 127]), 2)
    return replace(q, data=data, scale=scale)


def one_case(device, a_name, w_name, random, layout, dtype):
    m, n, k, seed = (
        size(random),
        size(random),
        size(random) * int(random.choice([1, 1, 4])),
        int(random.integers(2**31)),
    )
    strides = [{}, {}, {"pad": 16}, {"pad": int(random.integers(1, 9))}, {"offset": int(random.integers(1, 17))}]
    strides = random.choice([*strides, {"transposed": True, "offset": 1}])
    kind = random.choice(["integers", "gaussian", "specials"])
    print(f"{kind}: m={m} n={n} k={k} seed={seed} {strides}")  # the last line shown is the case that failed

    make = integers if kind == "integers" else gaussian
    a, w = make(a_name, m, k, seed=seed), make(w_name, n, k, seed=seed + 1)
    if kind == "specials":
        a, w = with_specials(a, random), with_specials(w, random)
    if w.scale is not None and random.integers(4) == 0:
        w = with_global(w, (n, 1), seed)
    bias = integer_bias(n, dtype=random.choice([torch.bfloat16, torch.float16, torch.float32]))
    bias = bias if random.integers(2) else None
    got = multiply(device, a, w, layout=layout, dtype=dtype, bias=bias, strides=strides)
    offsets = None if bias is None else values(bias)
    if kind == "integers":
        assert_exact(got, reference.matmul(a, w, offsets), dtype)
    else:
        assert_within_bound(got, a, w, offsets, dtype=dtype)


@pytest.mark.parametrize("chunk", range(len(CHUNKS)), ids=["-".join(recipe) for recipe in CHUNKS])
def test_random_calls(device, chunk):
    a, w = CHUNKS[chunk]
    layout = "swizzled" if chunk % 2 and get_format(w).can_swizzle else "plain"
    dtype = torch.bfloat16 if chunk % 5 == 1 else torch.float32
    for case in range(CASES):
        one_case(device, a, w, np.random.default_rng([chunk, case]), layout, dtype)
