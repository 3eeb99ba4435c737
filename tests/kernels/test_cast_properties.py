"""Seeded random casts: format, options, shape, strides, alignment and special values."""

import numpy as np
import pytest
import torch

from mxgen.formats import E4M3, E8M0, SCALE_ROUNDINGS, all_formats
from tests.support.casting import (
    ON_GPU,
    check_both,
    check_dequantize,
    check_quantize,
    poisoned_outputs,  # noqa: F401
    sample,
    seed_for,
)

# A recipe fixes what chooses kernels, so that its cases share a few.
RECIPES, CASES = (40, 25) if ON_GPU else (10, 6)
FORMATS = sorted({format.name for format in all_formats().values() if format.scale})
SIZES = [1, 2, 3, 15, 16, 17, 31, 32, 48, 64, 127, 128, 129, 200, 256, 384, 520]


def random_recipe(rng):
    name = str(rng.choice(FORMATS))
    format = all_formats()[name]
    options = {"scale_layout": "swizzled" if format.can_swizzle and rng.random() < 0.6 else "plain"}
    if format.scale == E8M0:
        options["scale_rounding"] = str(rng.choice(SCALE_ROUNDINGS))
    if rng.random() < 0.2:
        options["seed"] = seed_for(name, int(rng.integers(2**63)))
    if rng.random() < 0.2:
        options["hadamard"] = int(rng.integers(2**16))
    if format.group_k == 16 and not format.zero_point and rng.random() < 0.4:
        options["square_blocks"] = True
    return name, [torch.bfloat16, torch.float16, torch.float32][rng.integers(3)], options


def random_view(rng, dtype, device):
    """A window into a larger tensor, whose axes may lie in any order in memory."""
    shape = [*rng.integers(1, 4, rng.choice([0, 0, 1, 2])), *rng.choice(SIZES, 2)]
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    starts = rng.choice([0, 0, 0, 1, 8], len(shape)) * (np.arange(len(shape)) >= len(shape) - 2)
    steps = rng.choice([1] * 7 + [2], len(shape))
    whole = starts + np.array(shape) * steps
    x = sample(tuple(whole[order]), dtype, int(rng.integers(2**31)), specials=rng.random() < 0.4)
    x = (
        (x * float(rng.choice([1, 1, 1, 2.0**-12, 2.0**-118, 2.0**100])))
        .to(device)
        .permute(*np.argsort(order).tolist())
    )
    return x[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]


@pytest.mark.parametrize("seed", range(RECIPES))
def test_random_casts_equal_the_reference(device, seed):
    rng = np.random.default_rng(seed)
    format, dtype, options = random_recipe(rng)
    for _ in range(CASES):
        x = random_view(rng, dtype, device)
        if all_formats()[format].scale == E4M3:
            options["global_scale"] = [None, "per_matrix", float(rng.lognormal(0, 3)), 1e-37][rng.integers(4)]
        if seed % 2:
            check_both(x, format, **options)
        else:
            check_dequantize(check_quantize(x, format, **options), dtype)
