"""Casts from bf16, fp16 and fp32 to block-scaled formats, and back."""

from __future__ import annotations

from typing import Any

import torch

from mxgen.errors import ArgumentError
from mxgen.formats import FormatLike
from mxgen.ops.arguments import check_tensor, checked_global_scale
from mxgen.ops.cast.dequantize_call import dequantize
from mxgen.ops.cast.quantize_arguments import Inputs, Recipe, allocations, check
from mxgen.ops.cast.quantize_call import Extras, run
from mxgen.ops.operators import can_skip_dispatcher, define
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import format_name
from mxgen.ops.swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "dequantize",
    "quantize",
    "quantize_both",
    "rmsnorm_quantize",
    "swiglu_quantize",
    "swizzle_scales",
    "unswizzle_scales",
]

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
    """
    options = format_name(format), scale_rounding, scale_layout, False, hadamard, square_blocks, None, 0.0, offs_axis
    return _cast(options, x, None, global_scale, seed, offs)[0]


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
    options = format_name(format), scale_rounding, scale_layout, True, hadamard, square_blocks, None, 0.0, 0
    q, transposed = _cast(options, x, None, global_scale, seed, None)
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
    options = format_name(format), scale_rounding, scale_layout, False, None, False, "rmsnorm", eps, 0
    return _cast(options, x, _detached("weight", weight), global_scale, None, None)[0]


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
    options = format_name(format), scale_rounding, scale_layout, False, None, False, "swiglu", 0.0, 0
    return _cast(options, gate, _detached("up", up), global_scale, None, offs)[0]


def _cast(
    options: tuple, x: torch.Tensor, other: torch.Tensor | None, global_scale: Any, seed: Any, offs: torch.Tensor | None
) -> list[QTensor]:
    """`options` holds the fields of a `Recipe` but the last. It stays a plain tuple, which is cheaper to build."""
    if type(x) is not torch.Tensor or x.requires_grad:
        x = _detached("x", x)
    per_matrix = type(global_scale) is str and global_scale == "per_matrix"
    options += (per_matrix,)
    if per_matrix:
        global_scale = None
    elif global_scale is not None:
        global_scale = _global_scale_tensor(global_scale, x)
    extras: Extras = ()
    if other is not None or global_scale is not None or seed is not None or offs is not None:
        if offs is not None:
            check_tensor("offs", offs)
        extras = other, global_scale, None if seed is None else _seed_tensor(seed, x), offs

    if can_skip_dispatcher(x, *extras):
        parts = run(options, x, extras)
    else:
        inputs = Inputs(x, *(extras or (None,) * 4))
        check(Recipe(*options), inputs)
        parts = _QUANTIZE(*inputs, *options)

    name, layout, both = options[0], options[2], options[3]
    derived = len(parts) % 3 == 0
    q = QTensor._wrap(parts[0], parts[1], name, parts[2] if derived else global_scale, layout, x.shape[-1])
    if offs is not None:
        q.scale_layout, q.offs, q.offs_axis = "grouped", offs, options[8]
    if not both:
        return [q]
    rest = parts[len(parts) // 2 :]
    return [q, QTensor._wrap(rest[0], rest[1], name, rest[2] if derived else global_scale, layout, x.shape[-2])]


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


def _real(x: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    extras = rest[:4] if any(tensor is not None for tensor in rest[:4]) else ()
    return run(rest[4:], x, extras)


def _fake(*arguments: Any) -> list[torch.Tensor]:
    inputs, recipe = Inputs(*arguments[:5]), Recipe(*arguments[5:])
    check(recipe, inputs)
    return [inputs.x.new_empty(shape, dtype=dtype) for shape, dtype in allocations(recipe, inputs)]


_QUANTIZE = define(
    "quantize(Tensor x, Tensor? other, Tensor? global_scale, Tensor? seed, Tensor? offs, str format, "
    "str? scale_rounding, str scale_layout, bool both, int? hadamard, bool square_blocks, str? prologue, float eps, "
    "int offs_axis, bool per_matrix) -> Tensor[]",
    _real,
    _fake,
)
