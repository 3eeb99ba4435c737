"""Low-rank terms beside the packed stacks of experts, as LoRA adds them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from mxgen.ops.qtensor import QTensor


class LowRank(NamedTuple):
    """Expert e adds `x @ down[e].T @ up[e] * scale`."""

    down: torch.Tensor  # (E, rank, K)
    up: torch.Tensor  # (E, rank, N)
    scale: float

    def product(self, x: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
        """Each row meets all experts' factors and keeps its own, so no shape depends on the routing."""
        count, rank, _ = self.down.shape
        group = torch.searchsorted(offs, torch.arange(x.shape[0], device=x.device), right=True)
        foreign = group[:, None] != torch.arange(count, device=x.device)
        hidden = (x @ self.down.flatten(0, 1).to(x.dtype).T).unflatten(1, (count, rank))
        return hidden.masked_fill(foreign[..., None], 0).flatten(1) @ self.up.flatten(0, 1).to(x.dtype) * self.scale


class AdaptedStack(NamedTuple):
    """Only `packed_product` takes it. It is no QTensor, so nothing else can multiply by it and miss the terms."""

    stack: QTensor
    terms: tuple[LowRank, ...]

    @property
    def data(self) -> torch.Tensor:
        return self.stack.data


def with_terms(stack: QTensor, name: str, terms: Sequence[tuple[str, LowRank]]) -> Any:
    own = tuple(term for owner, term in terms if owner == name)
    return AdaptedStack(stack, own) if own else stack


@contextlib.contextmanager
def adding_low_rank(experts: Any, name: str, terms: Sequence[LowRank]) -> Iterator[None]:
    """Calls of `experts` inside this block run step by step, and add `terms` to their product with the stack `name`."""
    before = experts._low_rank, experts._gate_name
    if terms:
        experts._low_rank += tuple((name, term) for term in terms)
        experts._gate_name = None  # a known gate would run in the matmul's epilogue, before the terms are added
    try:
        yield
    finally:
        experts._low_rank, experts._gate_name = before
