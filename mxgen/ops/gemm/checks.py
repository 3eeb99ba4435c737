"""A checked matmul call, and the checks that every way of asking for one shares.

Nothing here reads memory, so the same code runs on the fake tensors of a traced call.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mxgen.errors import ArgumentError, ArgumentTypeError, checked_flag
from mxgen.formats import OUTPUTS, Element, Format, checked_precision, swizzled_size
from mxgen.operand import Operand
from mxgen.ops.gemm.fusion import Fusion
from mxgen.ops.storage import NUMBERS, TORCH_DTYPES, WIDE_DTYPES
from mxgen.plan.gemm.problem import Grouping, Pins

RAW_BYTES = (torch.uint8, torch.int8)
OUTPUT_DTYPES = tuple(TORCH_DTYPES[number] for number in OUTPUTS.values())


@dataclass(frozen=True)
class Matmul:
    """(a @ w.T + bias) / out_scale, whose result has `shape` and `dtype`."""

    a: Operand[Tensor]
    w: Operand[Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    grouping: Grouping
    groups: int
    offs: Tensor | None
    bias: Tensor | None  # (..., N)
    out_scale: Tensor | None
    precision: str
    batch_invariant: bool
    tile: tuple[int, int, int] | None
    a_name: str  # the arguments, as the caller spells them
    w_name: str
    fusion: Fusion = field(default_factory=Fusion)  # with one, `shape` is that of its result
    constants: str = ""  # these two as in `Problem`
    schedule: Pins = ()
    scale_matrices: int = 1  # a's swizzled scales are still those of so many padded matrices, which kernels must join


def checked_matmul(
    a: Operand[Tensor],
    w: Operand[Tensor],
    dtype: torch.dtype,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_scale: Tensor | None = None,
    precision: str = "exact",
    batch_invariant: bool = False,
    tile: tuple[int, ...] | None = None,
    a_name: str = "a",
    w_name: str = "w",
) -> Matmul:
    """Checks that the parts fit together. `offs` has passed `check_groups`."""
    if a.k != w.k:
        raise ArgumentError(f"{w_name}: got K = {w.k} elements, expected {a.k}, as in {a_name}")
    grouping: Grouping
    if offs is None:
        if w.leading and w.leading != a.leading:
            raise ArgumentError(f"{w_name}: got the leading axes {w.leading}, expected none or {a.leading}")
        grouping, groups, leading = "batch", math.prod(a.leading), a.leading
    else:
        grouping, groups = "m" if w.leading else "n" if a.leading else "k", offs.shape[0]
        leading = (groups,) if grouping == "k" else ()
    if grouping == "k" and not fills_bytes(a, w):
        raise ArgumentError(f"{a_name}: got K = {a.k}, expected one that fills whole bytes when the offsets cut K")
    if a.format.zero_code is None and w.format.zero_code is None and not fills_bytes(a, w):
        raise ArgumentError(
            f"{a_name}: got K = {a.k}, expected an even one: neither format has a code for 0 to pad with"
        )
    if bias is not None:
        bias = _checked_bias(bias, w.rows, (groups,) if grouping == "k" else w.leading)
    if out_scale is not None:
        check_dtype("out_scale", out_scale.dtype, (torch.float32,))
        if out_scale.numel() != 1:
            raise ArgumentError(f"out_scale: got shape {tuple(out_scale.shape)}, expected one value")
        if dtype.itemsize != 1:
            raise ArgumentError(f"out_scale: got one with {dtype} output, expected it only with FP8 output")
    checked_precision(precision)
    checked_flag("batch_invariant", batch_invariant)
    shape = (*leading, a.rows, w.rows)
    return Matmul(
        a,
        w,
        shape,
        dtype,
        grouping,
        groups,
        offs,
        bias,
        out_scale,
        precision,
        batch_invariant,
        _tile(tile),
        a_name,
        w_name,
    )


def fills_bytes(a: Operand[Tensor], w: Operand[Tensor]) -> bool:
    """Whether rows end on a byte, which kernels need."""
    return all(side.k * side.format.element.bits % 8 == 0 for side in (a, w))


def _tile(tile: tuple[int, ...] | None) -> tuple[int, int, int] | None:
    if tile is None:
        return None
    if not (isinstance(tile, tuple) and len(tile) == 3 and all(isinstance(n, int) and n > 0 for n in tile)):
        raise ArgumentError(f"tile: got {tile!r}, expected None or three positive integers, for M, N and K")
    m, n, k = tile
    return m, n, k


def _checked_bias(bias: Tensor, n: int, leading: tuple[int, ...]) -> Tensor:
    check_dtype("bias", bias.dtype, WIDE_DTYPES)
    if leading and has_shape(bias, (*leading, n)):
        return bias
    if has_shape(bias, (n,), (1, n)):
        return bias.view(n)
    per_group = f", or {(*leading, n)} for one row per matrix" if leading else ""
    raise ArgumentError(f"bias: got shape {tuple(bias.shape)}, expected {(n,)}{per_group}")


def check_groups(name: str, offs: Tensor | None, **operands: Tensor) -> int:
    """The number of groups. The offsets `name` cut whichever of the two operands' data are single matrices."""
    for argument, data in operands.items():
        check_axes(argument, data, 2, 3)
    stacks = {argument: data.shape[0] for argument, data in operands.items() if data.dim() == 3}
    if len(stacks) == 2:
        if offs is not None:
            raise ArgumentError(f"{name}: got a tensor, expected None when {' and '.join(stacks)} both have 3 axes")
        groups, _ = stacks.values()
    elif offs is None:
        raise ArgumentError(f"{name}: got None, expected the int32 position at which each group ends")
    else:
        check_dtype(name, offs.dtype, (torch.int32,))
        check_axes(name, offs, 1)
        groups = offs.shape[0]
    for argument, count in stacks.items():
        if count != groups:
            raise ArgumentError(f"{argument}: got {count} matrices, expected {groups}, one for each group")
    return groups


def check_out(name: str, out: Tensor, call: Matmul) -> None:
    check_dtype(name, out.dtype, (call.dtype,))
    if not has_shape(out, call.shape):
        raise ArgumentError(f"{name}: got shape {tuple(out.shape)}, expected {call.shape}")
    if out.is_contiguous():
        return
    reach = 1
    for stride, size in sorted(
        (stride, size) for stride, size in zip(out.stride(), out.shape, strict=True) if size > 1
    ):
        if stride < reach:
            raise ArgumentError(f"{name}: got strides {out.stride()}, expected elements that do not share memory")
        reach += stride * (size - 1)


def has_shape(tensor: Tensor, *shapes: tuple[int, ...]) -> bool:
    # Lengths first: comparing symbolic sizes of unrelated axes would tie a compiled graph to them.
    return any(tensor.dim() == len(shape) and tuple(tensor.shape) == shape for shape in shapes)


def check_axes(name: str, tensor: Tensor, *counts: int) -> None:
    if tensor.dim() not in counts:
        axes = "one axis" if counts == (1,) else f"{' or '.join(map(str, counts))} axes"
        raise ArgumentError(f"{name}: got shape {tuple(tensor.shape)}, expected {axes}")


def check_dtype(name: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        raise ArgumentTypeError(f"{name}: got {dtype!r}, expected {' or '.join(map(str, allowed))}")


def check_holds(name: str, tensor: Tensor, number: Element) -> None:
    """Raw bytes will do for any type of up to 8 bits."""
    own = tuple(dtype for dtype, held in NUMBERS.items() if held == number)
    check_dtype(name, tensor.dtype, own + RAW_BYTES if number.bits <= 8 else own)


def swizzled_scales(name: str, scale: Tensor, format: Format, data: Tensor, k: int, *, cut: bool = False) -> Tensor:
    """Swizzled scales of any shape, as (..., bytes). Those of a `cut` matrix are swizzled group by group."""
    if not format.can_swizzle:
        raise ArgumentError(
            f"{name}: got swizzled scales, expected plain ones for {format.name}: "
            "the swizzle is for e8m0 or e4m3 scales in groups of 16 to 256"
        )
    *leading, rows, _ = data.shape
    columns = format.scale_shape(rows, k)[1]
    # How much padding the groups need depends on the offsets, which stay on the device.
    count = rows * columns if cut else math.prod(leading) * swizzled_size(rows, columns)
    if not (scale.numel() >= count if cut else scale.numel() == count):
        raise ArgumentError(
            f"{name}: got {scale.numel()} scales of shape {tuple(scale.shape)}, expected {'at least ' * cut}{count}: "
            f"{(*leading, rows, columns)} in the 128x4 swizzle, which mxgen.swizzle_scales makes"
        )
    return scale.reshape(scale.numel()) if cut else scale.reshape(*leading, swizzled_size(rows, columns))


def shaped(name: str, scale: Tensor, shape: tuple[int, ...], *others: tuple[int, ...]) -> Tensor:
    """`scale` as `shape`. It may also come in one of the `others`, which hold the same entries in the same order."""
    if not has_shape(scale, *others, shape):
        expected = " or ".join(map(str, others or (shape,)))
        raise ArgumentError(f"{name}: got shape {tuple(scale.shape)}, expected {expected}")
    return scale.reshape(shape)


def one_or_per_group(name: str, scale: Tensor, groups: int | None) -> Tensor:
    """One value as (1,), or one for each group as (G, 1)."""
    if scale.numel() == 1:
        return scale.view(1)
    if groups is not None and has_shape(scale, (groups,), (groups, 1), (groups, 1, 1)):
        return scale.view(groups, 1)
    per_group = "" if groups is None else f", or ({groups},) for one per group"
    raise ArgumentError(f"{name}: got shape {tuple(scale.shape)}, expected one value{per_group}")
