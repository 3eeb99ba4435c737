"""Two packed weights as one, the first's rows and then the second's. If they lie end to end, nothing is copied."""

from __future__ import annotations

import weakref
from dataclasses import replace

import torch
from torch import Tensor

from mxgen.checkpoint.rows import global_scale_by_row
from mxgen.nn.linear import Linear
from mxgen.nn.packed import PARTS
from mxgen.ops.operators import PLAIN_TYPES
from mxgen.ops.planes import as_bytes
from mxgen.ops.qtensor import FORMATS, QTensor
from mxgen.ops.storage import format_name

# By the first weight, which its layer keeps only while the parameters stay where they are.
_VIEWS: weakref.WeakKeyDictionary[QTensor, tuple[tuple[int, ...], QTensor]] = weakref.WeakKeyDictionary()


def lay_end_to_end(first: Linear, second: Linear) -> None:
    """Moves each part of the two weights into the halves of one allocation. The parameters keep their identity."""
    for part in PARTS:
        one, other = first._parameters.get("weight" + part), second._parameters.get("weight" + part)
        if one is None or other is None or not (_can_move(one) and _can_move(other)) or _adjoin(one, other):
            continue
        if (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device):
            with torch.inference_mode(one.is_inference()):
                one.data, other.data = map(_standing_alone, torch.cat([one.data, other.data]).chunk(2))
    first._views.clear()
    second._views.clear()


def _can_move(tensor: Tensor) -> bool:
    return _has_memory(tensor) and not (tensor.is_cpu and tensor.is_shared())


def _standing_alone(half: Tensor) -> Tensor:
    """The same memory, in a storage that holds nothing else. Savers refuse part of a storage, or write all of it.

    It keeps the whole storage alive but would not follow it if it moved, so nothing else may get hold of that.
    """
    start = half.data_ptr() - half.untyped_storage().data_ptr()
    return half.new_empty(0).set_(half.untyped_storage()[start : start + half.nbytes], 0, half.shape, half.stride())


def joined(first: QTensor, second: QTensor) -> QTensor:
    """Of two matrices with one format and shape, and plain scales. Valid only while they stay where they are."""
    parts = first.data, first.scale, first.global_scale, second.data, second.scale, second.global_scale
    addresses = tuple([0 if part is None else part.data_ptr() for part in parts])
    if first.zero_point is not None and second.zero_point is not None:
        addresses += first.zero_point.data_ptr(), second.zero_point.data_ptr()
    known = _VIEWS.get(first)
    if known is not None and known[0] == addresses:
        return known[1]
    format, rows = FORMATS[first.format], first.data.shape[0]
    pairs = [(first.data, second.data), (first.scale, second.scale)]
    if not format.group_rows or rows % format.group_rows:
        # A group would hold rows of both, so each row gets its own copy of its scales.
        pairs[1] = _by_row(first.scale, format.group_rows, rows), _by_row(second.scale, format.group_rows, rows)
        format = replace(format, group_rows=1)
    if first.zero_point is not None and second.zero_point is not None:
        pairs.append((first.zero_point, second.zero_point))
    if first.global_scale is not None or second.global_scale is not None:
        pairs.append((global_scale_by_row(first), global_scale_by_row(second)))
    # Temporaries may adjoin by chance, and are freed on return.
    in_place = [_adjoin(one, other) and {one.data_ptr(), other.data_ptr()} <= set(addresses) for one, other in pairs]
    data, scale, *rest = (
        _spanning(pair[0]) if stays else _copied(*pair) for pair, stays in zip(pairs, in_place, strict=True)
    )
    zero_point = rest.pop(0) if format.zero_point else None
    both = QTensor._wrap(data, scale, format_name(format), rest[0] if rest else None, "plain", first.k, zero_point)
    if both.format == first.format and all(in_place):  # a copy would miss a later load
        _VIEWS[first] = addresses, both
    return both


def _by_row(scale: Tensor, group_rows: int, rows: int) -> Tensor:
    repeated = as_bytes(scale)[:, None].expand(-1, group_rows or rows, -1)
    return repeated.flatten(0, 1)[:rows].view(scale.dtype)


def _spanning(first: Tensor) -> Tensor:
    """`first` and as much again behind it. It does not keep that memory alive."""
    rows, columns = first.shape
    both = torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, 2 * first.nbytes)
    return first.new_empty(0).set_(both, 0, (2 * rows, columns), (columns, 1))


def _copied(first: Tensor, second: Tensor) -> Tensor:
    return torch.cat([as_bytes(first), as_bytes(second)]).view(first.dtype)


def _has_memory(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not tensor.is_meta


def _adjoin(first: Tensor, second: Tensor) -> bool:
    return (
        all(_has_memory(each) and each.is_contiguous() for each in (first, second))
        and first.data_ptr() + first.nbytes == second.data_ptr()
        and first.device == second.device
    )
