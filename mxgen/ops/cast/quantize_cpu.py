"""Quantising casts of CPU tensors: the numpy reference, chunk by chunk."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import torch

from mxgen import reference
from mxgen.formats import Format
from mxgen.operand import Operand
from mxgen.ops.cast.quantize_arguments import (
    Allocation,
    QuantizeInputs,
    QuantizeOptions,
    Results,
    derives_global_scale,
    transposed,
)
from mxgen.ops.chunks import Chunk, chunks, data_index, length, scale_index, spans, within
from mxgen.ops.storage import FORMATS, scale_shape, to_numpy
from mxgen.reference.grouped import swizzle_groups
from mxgen.reference.quantized import Quantized, global_values, group_maxima, scale_dtype
from mxgen.reference.quantizing import PER_MATRIX, derived_global_scale, magnitude_bits, quantize_part
from mxgen.reference.scale_search import importance_values
from mxgen.reference.transforms import RUN, inverse_rms, normalized, square_sums

Reader = Callable[[Chunk], np.ndarray]
"""Gives a chunk of what is to be cast, in fp32. The array may be a view of the caller's tensor."""


def run_reference(options: QuantizeOptions, results: Results, inputs: QuantizeInputs) -> list[torch.Tensor]:
    """The planes of `results`, for an input that has elements."""
    x = inputs.x if inputs.x.dim() > 1 else inputs.x[None]
    read = _after_prologue(options, x, inputs.other)
    readers: dict[str, Reader] = {"q": read, "qt": lambda chunk: read(transposed(chunk)).mT}
    if (signs := options.hadamard) is not None:
        rotated = "qt" if options.both else "q"
        read_unrotated = readers[rotated]
        readers[rotated] = lambda chunk: reference.hadamard_transform(read_unrotated(chunk), signs)

    return [plane for name, result in results.items() for plane in cast_from(readers[name], options, result, inputs)]


def cast_from(
    read: Reader, options: QuantizeOptions, result: Operand[Allocation], inputs: QuantizeInputs
) -> list[torch.Tensor]:
    """The planes of `result`. The values come from `read`, and not from `inputs.x`."""
    q = _laid_out(_quantize(options, inputs, result.shape, read), options, inputs, result)
    return [
        torch.tensor(np.reshape(getattr(q, plane), shape), device=inputs.x.device).contiguous().view(dtype)
        for plane, (shape, dtype) in result.planes().items()
    ]


def _floats(tensor: torch.Tensor, chunk: Chunk) -> np.ndarray:
    chunk = chunk[-tensor.dim() :]
    return to_numpy((tensor if tuple(map(length, chunk)) == tensor.shape else tensor[chunk]).float())


def _after_prologue(options: QuantizeOptions, x: torch.Tensor, other: torch.Tensor | None) -> Reader:
    if options.prologue is None or other is None:
        return functools.partial(_floats, x)
    if options.prologue == "swiglu":
        return lambda chunk: reference.swiglu(_floats(x, chunk), _floats(other, chunk))
    k, factors = x.shape[-1], np.empty((*x.shape[:-1], 1), np.float32)
    for *rows, whole in chunks(x.shape, 1, k):
        sums = [square_sums(_floats(x, (*rows, span))) for span in spans(whole, 1, RUN)]
        factors[tuple(rows)] = inverse_rms(np.concatenate(sums, -1), k, options.eps)
    return lambda chunk: normalized(_floats(x, chunk), factors[chunk[:-1]], _floats(other, chunk))


def _quantize(options: QuantizeOptions, inputs: QuantizeInputs, shape: tuple[int, ...], read: Reader) -> Quantized:
    format = FORMATS[options.format]
    cast = functools.partial(
        quantize_part,
        format=format,
        scale_rounding=options.scale_rounding,
        seed=None if inputs.seed is None else int(inputs.seed),
        square_blocks=options.square_blocks,
        scale_search=options.scale_search,
    )
    importance = None if inputs.importance is None else importance_values(to_numpy(inputs.importance), shape)
    outer = None if inputs.global_scale is None else to_numpy(inputs.global_scale)
    row_unit = format.group_k if options.square_blocks else format.group_rows or 1
    k_unit = format.group_k or (shape[-1] if format.zero_point else 0)  # a zero point is chosen from its whole group
    pieces = list(chunks(shape, row_unit, max(k_unit, RUN)))
    if len(pieces) == 1:
        return cast(read(pieces[0]), global_scale=PER_MATRIX if options.per_matrix else outer, importance=importance)

    # What depends on more than one chunk is found first, in a pass of its own.
    if derives_global_scale(options.format, inputs.global_scale):
        outer = _global_scale(format, shape, read, pieces, options.per_matrix)
    largest = _maxima_of_cut_groups(format, shape, read, pieces)
    data = np.empty((*shape[:-1], format.element.bytes_for(shape[-1])), np.uint8)
    scale = np.empty(scale_shape(format, shape), scale_dtype(format.scale))
    zero_point = np.empty(scale.shape, np.uint8) if format.zero_point else None
    for chunk in pieces:
        first_row = int(np.ravel_multi_index([span.start for span in chunk[:-1]], shape[:-1]))
        part = cast(
            read(chunk),
            global_scale=None if outer is None else within(global_values(outer, shape), chunk),
            importance=None if importance is None else within(importance, chunk),
            largest=None if largest is None else within(largest, chunk),
            origin=(first_row, chunk[-1].start),
        )
        assert part.scale is not None
        data[data_index(chunk, format)], scale[scale_index(chunk, format)] = part.data, part.scale
        if zero_point is not None and part.zero_point is not None:
            zero_point[scale_index(chunk, format)] = part.zero_point
    return Quantized(data, scale, format, shape[-1], outer, zero_point)


def _global_scale(
    format: Format, shape: tuple[int, ...], read: Reader, pieces: list[Chunk], per_matrix: bool
) -> np.ndarray:
    """It grows with the largest magnitude, so the whole's is the largest of the chunks'."""
    outer = np.zeros(shape[:-2] if per_matrix else (), np.float32)
    for chunk in pieces:
        index = chunk[: outer.ndim]
        found = derived_global_scale(magnitude_bits(read(chunk)), format.element, per_matrix)
        outer[index] = np.maximum(outer[index], found)
    return outer


def _maxima_of_cut_groups(
    format: Format, shape: tuple[int, ...], read: Reader, pieces: list[Chunk]
) -> np.ndarray | None:
    """Each group's largest `magnitude_bits`, if groups are whole rows or matrices that no chunk holds."""
    extents = {-2: format.group_rows, -1: format.group_k}
    if all(extent or length(pieces[0][axis]) == shape[axis] for axis, extent in extents.items()):
        return None
    largest = np.zeros(scale_shape(format, shape), np.int32)
    for chunk in pieces:
        so_far = within(largest, chunk)
        np.maximum(so_far, group_maxima(magnitude_bits(read(chunk)), format), out=so_far)
    return largest


def _laid_out(
    q: Quantized, options: QuantizeOptions, inputs: QuantizeInputs, result: Operand[Allocation]
) -> Operand[np.ndarray]:
    """With its scales in the layout of `result`."""
    assert q.scale is not None and result.scale is not None
    scale = q.scale
    if inputs.offs is not None:
        scale = swizzle_groups(scale, inputs.offs.tolist(), options.offs_axis, q.format.group_k, result.scale.nbytes)
    elif result.swizzled:
        scale = reference.swizzle_scales(scale)
    global_scale = None if q.global_scale is None else np.asarray(q.global_scale)
    return Operand(q.format, result.shape, q.data, scale, global_scale, result.scale_layout, q.zero_point)
