"""Matmul operands for the tests of the emulator."""

import numpy as np
import torch

from mxgen import reference
from mxgen.formats import get_format
from mxgen.ops.qtensor import from_reference

_UNSCALED = {"bf16": torch.bfloat16, "fp16": torch.float16}


def operand(format, rows, k, seed, *, spread=2):
    """Random values whose sizes differ by up to 2^spread either way, from row to row and along K."""
    rng = np.random.default_rng(seed)
    exponents = rng.integers(-spread, spread + 1, (rows, -(-k // 16))).repeat(16, axis=1)[:, :k]
    values = np.ldexp(rng.standard_normal((rows, k)), exponents).astype(np.float32)
    if format in _UNSCALED:
        return torch.from_numpy(values).to(_UNSCALED[format])
    return from_reference(reference.quantize(values, get_format(format)))
