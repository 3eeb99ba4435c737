"""The check of a result that takes several roundings."""

from __future__ import annotations

import torch

import mxgen
from mxgen.bench.operands import WIDE_DTYPES, Matrix
from mxgen.formats import get_format
from mxgen.ops.qtensor import QTensor

BF16_ROUNDINGS = 4 * 2.0**-8  # of gate, up, the activation and their product, where each is a step of its own


def rows_differ(what: str, got: torch.Tensor, expected: torch.Tensor, *casts: str) -> str | None:
    """Describes the rows that are further off than rounding explains, with these `casts` on the way."""
    bits = [get_format(cast).element.mantissa_bits for cast in casts if cast not in WIDE_DTYPES]
    allowed = BF16_ROUNDINGS + sum(2.0 ** -(each + 1) for each in bits)
    wrong = ~((got - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1))
    if count := int(wrong.sum()):
        return f"{count} of {wrong.numel()} rows of {what} are off by more than {allowed:.1%}"
    return None


def result_differs(what: str, got: Matrix, expected: torch.Tensor) -> str | None:
    """`rows_differ` for a result that may be quantised."""
    if isinstance(got, QTensor):
        return rows_differ(what, mxgen.dequantize(got, dtype=torch.float32), expected, got.format)
    return rows_differ(what, got, expected)
