"""Calls a spec's op on seeded inputs of small, ragged shapes, and compares the results with the reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import DeviceError
from mxgen.formats import BF16, Number
from mxgen.op import Op
from mxgen.operand import PLANES
from mxgen.ops import cast
from mxgen.ops.dispatch import device_for
from mxgen.ops.qtensor import TORCH_DTYPES, QTensor, from_reference, to_reference
from mxgen.reference import Quantized
from mxgen.reference.codes import nearest
from mxgen.runtime import driver
from mxgen.spec import OperandSpec
from mxgen.targets import Target
from mxgen.verify.samples import first_difference, varied_values

# Few rows and many rows take different kernels, and so do rows that start off 16-byte boundaries.
MATMUL_SHAPES = ((3, 136, 256), (70, 72, 204), (260, 136, 352))
CAST_SHAPES = ((128, 256), (67, 204))

Outcomes = Iterator[str | None]
"""For each call, None if it was right, else what was wrong."""


def find_device() -> tuple[torch.device, Target]:
    place = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    device = device_for(place)
    if device is None:
        try:
            driver.describe()
            reason = f"torch {torch.__version__} cannot use the GPU. Install a build for this driver's CUDA."
        except DeviceError as error:
            reason = str(error)
        raise DeviceError(f"no kernel was run, so nothing was checked: {reason}")
    return place, device.machine.target


def run(op: Op, place: torch.device) -> Outcomes:
    calls = _matmuls if op.spec.is_matmul else _quantizes if op.spec.op == "quantize" else _dequantizes
    return calls(op, place, np.random.default_rng(0))


def _random(rng: np.random.Generator, shape: tuple[int, ...], number: Number = BF16) -> torch.Tensor:
    return torch.from_numpy(varied_values(rng, shape, largest_size=4)).to(TORCH_DTYPES[number])


def _floats(x: torch.Tensor) -> np.ndarray:
    return x.cpu().float().numpy()


def _quantizes(op: Op, place: torch.device, rng: np.random.Generator) -> Outcomes:
    spec = op.spec
    for number in spec.inputs:
        for rows, k in (*CAST_SHAPES, CAST_SHAPES[0][::-1]):
            x = _random(rng, (rows, k), number)
            if rows > k and spec.prologue is None:
                x = x.T  # the column-wise cast
            inputs = [x]
            if spec.prologue is not None:
                inputs.append(_random(rng, (k,) if spec.prologue == "rmsnorm" else (rows, k), number))
            values = getattr(reference, spec.prologue)(*map(_floats, inputs)) if spec.prologue else _floats(x)
            expected = reference.quantize(values, spec.a.format, scale_rounding=spec.scale_rounding)
            got = to_reference(op(*(tensor.to(place) for tensor in inputs)))
            differences = (
                first_difference(part, np.ravel(getattr(got, part)), np.ravel(getattr(expected, part)))
                for part in reversed(PLANES)  # wrong scales explain wrong codes
            )
            wrong = next(filter(None, differences), None)
            yield wrong and f"{number.name} of shape {tuple(x.shape)}: {wrong}"


def _dequantizes(op: Op, place: torch.device, rng: np.random.Generator) -> Outcomes:
    spec = op.spec
    for shape in CAST_SHAPES:
        stored = reference.quantize(_floats(_random(rng, shape)), spec.a.format)
        got = op(from_reference(stored, place, spec.a.scale_layout))
        wrong = first_difference("value", _floats(got), nearest(reference.dequantize(stored), spec.out))
        yield wrong and f"shape {shape}: {wrong}"


def _operand(
    x: torch.Tensor, operand: OperandSpec, place: torch.device, offs: torch.Tensor | None, axis: int
) -> tuple[QTensor | torch.Tensor, Quantized]:
    """The operand for the op and for the reference."""
    if operand.format.scale is None:
        x = x.to(TORCH_DTYPES[operand.format.element])
        return x.to(place), to_reference(x)
    stored = reference.quantize(_floats(x), operand.format)
    if operand.swizzled and offs is not None and x.dim() == 2:
        return cast.quantize(x.to(place), operand.format, scale_layout="swizzled", offs=offs, offs_axis=axis), stored
    return from_reference(stored, place, operand.scale_layout), stored


def _one_for_each_group(q: Quantized, inside: np.ndarray) -> Quantized:
    """A stack of copies of a matrix that the offsets cut, each zero outside its group."""
    scale = None if q.scale is None else np.broadcast_to(q.scale, (len(inside), *q.scale.shape))
    number = q.format.element
    codes = reference.unpack(q.data, number, q.k)
    return replace(q, data=reference.pack(np.where(inside, codes, 0).astype(codes.dtype), number), scale=scale)


def _matmuls(op: Op, place: torch.device, rng: np.random.Generator) -> Outcomes:
    spec, cut = op.spec, op.spec.grouping
    for m, n, k in MATMUL_SHAPES:
        k = k if cut != "k" else 384  # groups along K end where scale groups do
        extent = {"m": m, "n": n, "k": k}.get(cut, 0)
        ends = np.array([128, 128, 384] if cut == "k" else [extent // 3, extent // 3, extent], np.int32)
        offs = torch.from_numpy(ends).to(place) if extent else None
        a_shape, w_shape = (len(ends), m, k) if cut == "n" else (m, k), (len(ends), n, k) if cut == "m" else (n, k)
        a, a_stored = _operand(_random(rng, a_shape), spec.a, place, offs, int(cut == "k"))
        w, w_stored = _operand(_random(rng, w_shape), spec.b, place, offs, int(cut == "k"))
        if offs is None:
            bias = _random(rng, (n,))
            got, bias_values = _floats(op(a, w, bias=bias.to(place))), _floats(bias)
        else:
            got, bias_values = _floats(op(a, w, offs)), None
            inside = np.searchsorted(ends, np.arange(extent), side="right") == np.arange(len(ends))[:, None]
            rows, columns = inside[:, :, None], inside[:, None, :]
            if cut != "n":
                a_stored = _one_for_each_group(a_stored, rows if cut == "m" else columns)
            if cut != "m":
                w_stored = _one_for_each_group(w_stored, rows if cut == "n" else columns)
            if cut != "k":
                got = np.where(rows if cut == "m" else columns, got, 0)
        wrong = reference.check_matmul(got, a_stored, w_stored, bias_values, out=spec.out, precision=spec.precision)
        yield wrong and f"M = {m}, N = {n}, K = {k}: {wrong}"
