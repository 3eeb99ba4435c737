"""`quantize` and its fused forms."""

from __future__ import annotations

from typing import Any

import torch

from mxgen.errors import ArgumentError
from mxgen.formats import FormatLike
from mxgen.ops.arguments import check_tensor, checked_global_scale
from mxgen.ops.cast.quantize_call import QUANTIZE, QUANTIZE_WITH_SEARCH
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import FORMATS, format_name
from mxgen.reference.scale_search import check_search

GlobalScale = torch.Tensor | float | str | None
Seed = torch.Tensor | int | None


def quantize(
    x: torch.Tensor,
    format: FormatLike,
    *,
    scale_rounding: str | None = None,
    scale_layout: str = "plain",
    global_scale: GlobalScale = None,
    seed: Seed = None,
    hadamard: int | None = None,
    square_blocks: bool = False,
    offs: torch.Tensor | None = None,
    offs_axis: int = 0,
    scale_search: bool = False,
    importance: torch.Tensor | None = None,
) -> QTensor:
    """Casts `x` in groups along its last axis. `x` may have any strides. No gradient flows through a cast.

    Args:
        scale_rounding: For e8m0 scales: "floor" (the default), "rceil", "ceil" or "even".
        scale_layout: "plain", or "swizzled" for cuBLASLt's 128x4 tiles.
        global_scale: For e4m3 scales: one value, one per matrix or one per row. None derives one from the largest
            finite magnitude, and "per_matrix" one for each matrix of a stack.
        seed: Rounds the elements stochastically. An int64 tensor is read on the device, so a CUDA graph can change it.
        hadamard: 16 sign bits. Each run of 16 elements first goes through that random Hadamard transform.
        square_blocks: For groups of 16: each 16x16 block shares one scale, which is stored for every row.
        offs: Where each group of a grouped matmul ends, as int32. Each group's scales are swizzled alone.
        offs_axis: The axis that `offs` cuts: 0 for rows, 1 for K.
        scale_search: For groups of 16 to 256 along a row: tries a few scales for each, and keeps the one with the
            least squared error.
        importance: Weights those errors: fp32 of shape (K,), or (..., K) with a row for each matrix of a stack. A value
            that is negative or not finite raises on the CPU. On a GPU, the groups that it belongs to become NaN.
    """
    [q] = _cast(
        x,
        format_name(format),
        scale_rounding,
        scale_layout,
        global_scale,
        seed=seed,
        hadamard=hadamard,
        square_blocks=square_blocks,
        offs=offs,
        offs_axis=offs_axis,
        scale_search=scale_search,
        importance=importance,
    )
    return q


def quantize_both(
    x: torch.Tensor,
    format: FormatLike,
    *,
    scale_rounding: str | None = None,
    scale_layout: str = "plain",
    global_scale: GlobalScale = None,
    seed: Seed = None,
    hadamard: int | None = None,
    square_blocks: bool = False,
) -> tuple[QTensor, QTensor]:
    """`quantize` of `x` and of `x.mT`, from one read. `hadamard` applies to the second alone."""
    q, transposed = _cast(
        x,
        format_name(format),
        scale_rounding,
        scale_layout,
        global_scale,
        both=True,
        seed=seed,
        hadamard=hadamard,
        square_blocks=square_blocks,
    )
    return q, transposed


def rmsnorm_quantize(
    x: torch.Tensor,
    weight: torch.Tensor,
    format: FormatLike,
    *,
    eps: float = 1e-6,
    scale_rounding: str | None = None,
    scale_layout: str = "plain",
    global_scale: GlobalScale = None,
) -> QTensor:
    """`quantize` of x / sqrt(mean(x * x) + eps) * weight, computed in fp32 along the last axis in the same kernel."""
    name, weight = format_name(format), _detached("weight", weight)
    [q] = _cast(x, name, scale_rounding, scale_layout, global_scale, prologue="rmsnorm", other=weight, eps=eps)
    return q


def swiglu_quantize(
    gate: torch.Tensor,
    up: torch.Tensor,
    format: FormatLike,
    *,
    scale_rounding: str | None = None,
    scale_layout: str = "plain",
    global_scale: GlobalScale = None,
    offs: torch.Tensor | None = None,
) -> QTensor:
    """`quantize` of silu(gate) * up, computed in fp32 in the same kernel. Both may be views of one tensor."""
    check_tensor("gate", gate)
    name, up = format_name(format), _detached("up", up)
    [q] = _cast(gate, name, scale_rounding, scale_layout, global_scale, prologue="swiglu", other=up, offs=offs)
    return q


def _cast(
    x: torch.Tensor,
    format: str,
    scale_rounding: str | None,
    scale_layout: str,
    global_scale: Any,
    *,
    both: bool = False,
    seed: Seed = None,
    hadamard: int | None = None,
    square_blocks: bool = False,
    offs: torch.Tensor | None = None,
    offs_axis: int = 0,
    prologue: str | None = None,
    other: torch.Tensor | None = None,
    eps: float | None = None,
    scale_search: bool = False,
    importance: torch.Tensor | None = None,
) -> list[QTensor]:
    """The cast of `x`, and with `both` that of its transpose."""
    if type(x) is not torch.Tensor or x.requires_grad:
        x = _detached("x", x)
    per_matrix = type(global_scale) is str and global_scale == "per_matrix"
    if per_matrix:
        global_scale = None
    elif global_scale is not None:
        global_scale = _global_scale_tensor(global_scale, x)
    if offs is not None:
        check_tensor("offs", offs)
    if seed is not None:
        seed = _seed_tensor(seed, x)
    if prologue != "rmsnorm":
        eps = 0.0  # as a default, Dynamo would make it a symbol, which it cannot pass into an autograd function

    if scale_search is False and importance is None:
        options = (
            format, scale_rounding, scale_layout, both, hadamard, square_blocks, prologue, eps, offs_axis, per_matrix
        )  # fmt: skip
        planes = iter(QUANTIZE.call((x, other, global_scale, seed, offs), options))
    else:
        excluded = {"seed": seed, "hadamard": hadamard, "square_blocks": square_blocks}
        check_search(FORMATS[format], scale_search, importance, **excluded)
        tensors = x, global_scale, offs, None if importance is None else _detached("importance", importance)
        planes = iter(QUANTIZE_WITH_SEARCH.call(tensors, (format, scale_rounding, scale_layout, offs_axis, per_matrix)))
    found, results = FORMATS[format], []
    derived = global_scale is None and found.scale is not None and found.scale.name == "e4m3"  # spares a call
    for k_axis in (-1, -2) if both else (-1,):
        data, scale = next(planes), next(planes)
        q = QTensor._wrap(data, scale, format, next(planes) if derived else global_scale, scale_layout, x.shape[k_axis])
        if found.zero_point:
            q.zero_point = next(planes)
        if offs is not None:
            q.scale_layout, q.offs, q.offs_axis = "grouped", offs, offs_axis
        results.append(q)
    return results


def _detached(argument: str, tensor: torch.Tensor) -> torch.Tensor:
    check_tensor(argument, tensor)
    return tensor.detach() if tensor.requires_grad else tensor


def _global_scale_tensor(value: Any, x: torch.Tensor) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value.detach() if value.requires_grad else value
    if not (isinstance(value, int | float) and 0 < value < 3.4e38):
        raise ArgumentError(f"global_scale: got {value!r}, expected a positive number, a tensor, 'per_matrix' or None")
    return checked_global_scale(value, x)


def _seed_tensor(seed: Seed, x: torch.Tensor) -> torch.Tensor:
    if isinstance(seed, torch.Tensor):
        return seed
    if not isinstance(seed, int) or not -(2**63) <= seed < 2**64:
        raise ArgumentError(f"seed: got {seed!r}, expected a 64-bit int or one torch.int64")
    return torch.full((), seed if seed < 2**63 else seed - 2**64, dtype=torch.int64, device=x.device)
