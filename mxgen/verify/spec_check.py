"""Calls a spec's op on seeded inputs of small, ragged shapes, and compares the results with the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from mxgen import reference
from mxgen.errors import DeviceError
from mxgen.formats import BF16, E4M3, FP16, FP32, IntegerType, Number
from mxgen.op import Op
from mxgen.operand import PLANES
from mxgen.ops import cast
from mxgen.ops.dispatch import device_for
from mxgen.ops.gemm.call import forced
from mxgen.ops.qtensor import TORCH_DTYPES, QTensor, from_reference, to_reference
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import resized
from mxgen.plan.gemm.select import candidates, fusion
from mxgen.plan.variants import large_problem
from mxgen.reference import Quantized
from mxgen.reference.bound import OutputBound
from mxgen.reference.codes import codes_of_levels, nearest
from mxgen.reference.quantized import for_each_column
from mxgen.runtime import driver
from mxgen.spec import OperandSpec, Spec
from mxgen.targets import Target
from mxgen.verify.samples import first_difference, varied_values

# Few rows and many rows take different kernels, and so do rows that start off 16-byte boundaries.
MATMUL_SHAPES = ((3, 136, 256), (70, 72, 204), (260, 136, 352))
EPILOGUE_SHAPES = (*MATMUL_SHAPES, (19, 37, 128), (270, 128, 128))  # with N as the output's columns
IN_PLACE_TURN = 2
MOE_SHAPES = ((2, 256, 128), (37, 204, 72), (260, 128, 160))  # tokens, hidden and inner size
EXPERTS, TOP = 4, 2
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
        raise DeviceError(f"no kernel was run, so nothing was checked: {reason} `--emulate` needs no GPU.")
    return place, device.machine.target


def run(op: Op, place: torch.device) -> Outcomes:
    others = {"moe": _layers, "quantize": _quantizes, "dequantize": _dequantizes}
    calls = _matmuls if op.spec.is_matmul else others[op.spec.op]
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
            expected = reference.quantize(
                values, spec.a.format, scale_rounding=spec.scale_rounding, scale_search=spec.scale_search
            )
            wrong = _cast_difference(op(*(tensor.to(place) for tensor in inputs)), expected)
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
    scale, zeros = (None if x is None else np.broadcast_to(x, (len(inside), *x.shape)) for x in (q.scale, q.zero_point))
    element, filling = q.format.element, np.asarray(q.format.zero_code or 0)
    if zeros is not None and isinstance(element, IntegerType):
        filling = codes_of_levels(for_each_column(zeros, q.format, q.k), element)
    codes = reference.unpack(q.data, element, q.k)
    data = reference.pack(np.where(inside, codes, filling).astype(codes.dtype), element)
    return replace(q, data=data, scale=scale, zero_point=zeros)


def _inputs(spec: Spec, rng: np.random.Generator, shape: tuple[int, ...], turn: int) -> dict[str, torch.Tensor]:
    """On even turns they have the output's type, where an input can. On odd ones they have another."""
    shapes = {"scalar": (1,), "row": (*shape[:-1], 1), "column": shape[-1:], "matrix": shape}
    own = spec.out if spec.out.bits > 8 else BF16
    number = own if turn % 2 == 0 else FP16 if own == FP32 else FP32
    return {name: _random(rng, shapes[kind], number) for name, kind in spec.epilogue_inputs}


def _cast_difference(got: QTensor, expected: Quantized) -> str | None:
    stored = to_reference(got)
    differences = (
        first_difference(part, np.ravel(getattr(stored, part)), np.ravel(getattr(expected, part)))
        for part in reversed(PLANES)  # wrong scales explain wrong codes
    )
    return next(filter(None, differences), None)


def _one_config(specs: list[Spec], place: torch.device, sizes: tuple[int, int, int], groups: int) -> Config | None:
    """The likeliest config for the first spec that serves the others too, so that all get the same accumulators."""
    if (device := device_for(place)) is None:
        return None
    machine = device.machine
    first, *others = (resized(replace(large_problem(spec, machine.target), groups=groups), *sizes) for spec in specs)
    return next(c for c in candidates(first, machine) if all(fusion(other, machine, c) for other in others))


def _values_and_cast(
    op: Op, operands: list[Any], options: dict[str, Any], config_for: Callable[[list[Spec]], Config | None], turn: int
) -> tuple[np.ndarray, str | None]:
    """The fp32 values of a call with a quantised result, and how that differs from their cast."""
    spec, unquantized = op.spec, replace(op.spec, quantized=None)
    assert spec.quantized is not None
    format = spec.quantized.format
    given = 0.75 if format.scale == E4M3 and turn % 2 else None
    with forced(config_for([spec, unquantized])):
        values = _floats(Op(unquantized)(*operands, **options))
        got = op(*operands, out_global_scale=given, **options)
    expected = reference.quantize(values, format, global_scale=None if given is None else np.float32(given))
    return values, _cast_difference(got, expected)


def _matmuls(op: Op, place: torch.device, rng: np.random.Generator) -> Outcomes:
    spec, cut = op.spec, op.spec.grouping
    for turn, (m, columns, k) in enumerate(EPILOGUE_SHAPES if spec.has_epilogue else MATMUL_SHAPES):
        n = spec.n or (2 * columns if spec.gated else columns)
        columns, k = n // 2 if spec.gated else n, spec.k or k
        step = max(128, spec.a.format.group_k, spec.b.format.group_k)
        k = k if cut != "k" else 3 * step  # groups along K end where scale groups do
        extent = {"m": m, "n": n, "k": k}.get(cut, 0)
        ends = np.array([step, step, k] if cut == "k" else [extent // 3, extent // 3, extent], np.int32)
        offs = torch.from_numpy(ends).to(place) if extent else None
        a_shape, w_shape = (len(ends), m, k) if cut == "n" else (m, k), (len(ends), n, k) if cut == "m" else (n, k)
        a, a_stored = _operand(_random(rng, a_shape), spec.a, place, offs, int(cut == "k"))
        w, w_stored = _operand(_random(rng, w_shape), spec.b, place, offs, int(cut == "k"))
        operands = [a, w] if offs is None else [a, w, offs]
        bias = _random(rng, (n,)) if offs is None or spec.has_epilogue else None
        inputs = _inputs(spec, rng, (len(ends), m, columns) if cut == "k" else (m, columns), turn)
        placed = {name: tensor.to(place, copy=True) for name, tensor in inputs.items()}
        options = {"bias": None if bias is None else bias.to(place), "inputs": placed or None}

        wrong = None
        if spec.quantized is not None:
            config_for = partial(_one_config, place=place, sizes=(m, n, k), groups=len(ends) if extent else 1)
            got, wrong = _values_and_cast(op, operands, options, config_for, turn)
        else:
            matrices = [placed[name] for name, kind in spec.epilogue_inputs if kind == "matrix"]
            in_place = turn == IN_PLACE_TURN and matrices and matrices[0].dtype == TORCH_DTYPES[spec.out]
            got = _floats(op(*operands, out=matrices[0] if in_place else None, **options))

        own = np.asarray(True)  # the outputs that each group gives
        if offs is not None:
            inside = np.searchsorted(ends, np.arange(extent), side="right") == np.arange(len(ends))[:, None]
            by_row, by_column = inside[:, :, None], inside[:, None, :]
            if cut != "n":
                a_stored = _one_for_each_group(a_stored, by_row if cut == "m" else by_column)
            if cut != "m":
                w_stored = _one_for_each_group(w_stored, by_row if cut == "n" else by_column)
            own = {"m": by_row, "n": by_column}.get(cut, own)
        bias_values, values = None if bias is None else _floats(bias), {name: _floats(x) for name, x in inputs.items()}
        bound = OutputBound(a_stored, w_stored, bias_values, spec.precision, spec.epilogue, values, spec.interleaved)
        if own.ndim:
            got = np.where(own, got, nearest(bound.exact, spec.out))
        wrong = bound.check(got, spec.out) or wrong
        yield wrong and f"M = {m}, N = {n}, K = {k}: {wrong}"


def _layers(op: Op, place: torch.device, rng: np.random.Generator) -> Outcomes:
    """Values are sized as a model's are: the reference sets no limits where a hidden value may overflow."""
    spec = op.spec

    def normal(*shape: int, size: float = 1) -> torch.Tensor:
        return torch.from_numpy(rng.normal(0, size, shape)).to(TORCH_DTYPES[spec.out])

    for tokens, hidden, inner in MOE_SHAPES:
        rows = 2 * inner if spec.gated else inner
        w_in, in_stored = _operand(normal(EXPERTS, rows, hidden, size=hidden**-0.5), spec.b, place, None, 0)
        w_out, out_stored = _operand(normal(EXPERTS, hidden, inner, size=inner**-0.5), spec.b, place, None, 0)
        x, bias_in, bias_out = normal(tokens, hidden), normal(EXPERTS, rows), normal(EXPERTS, hidden)
        ids = rng.integers(0, EXPERTS, (tokens, TOP))
        ids[::5, -1], ids[3::7, 0] = EXPERTS, -1  # absent experts
        weights = rng.uniform(0.1, 1, ids.shape).astype(np.float32)
        routing = (torch.from_numpy(each).to(place) for each in (ids, weights))
        got = op(x.to(place), w_in, w_out, *routing, bias_in=bias_in.to(place), bias_out=bias_out.to(place))
        call = reference.MoeCall(
            _floats(x),
            in_stored,
            out_stored,
            ids,
            weights,
            spec.out,
            bias_in=_floats(bias_in),
            bias_out=_floats(bias_out),
            epilogue=spec.epilogue,
            interleaved=spec.interleaved,
            activation=spec.activation,
            precision=spec.precision,
        )
        wrong = reference.check_moe(_floats(got), call)
        yield wrong and f"{tokens} tokens, H = {hidden}, I = {inner}: {wrong}"
