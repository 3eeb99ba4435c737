"""The check of a result that takes several roundings."""

from __future__ import annotations

import torch

from mxgen.bench.operands import WIDE_DTYPES
from mxgen.formats import get_format

BF16_ROUNDINGS = 4 * 2.0**-8  # of gate, up, the activation and their product, where each is a step of its own


def rows_differ(what: str, got: torch.Tensor, expected: torch.Tensor, cast: str = "bf16") -> str | None:
    """Describes the rows that are further off than rounding explains, with one `cast` on the way."""
    allowed = BF16_ROUNDINGS
    if cast not in WIDE_DTYPES:
        allowed += 2.0 ** -(get_format(cast).element.mantissa_bits + 1)
    wrong = ~((got - expected).norm(dim=-1) <= allowed * expected.norm(dim=-1))
    if count := int(wrong.sum()):
        return f"{count} of {len(wrong)} rows of {what} are off by more than {allowed:.1%}"
    return None
