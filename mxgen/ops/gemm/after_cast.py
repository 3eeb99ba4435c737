"""`quantize` and then `gemm`, for a layer that casts its input: one lookup, one result and one workspace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxgen.operand import PLANES
from mxgen.ops.arguments import check_features
from mxgen.ops.bound import bind
from mxgen.ops.cast import quantize
from mxgen.ops.cast.quantize_arguments import QuantizeInputs, QuantizeOptions, results_of
from mxgen.ops.cast.quantize_call import describe
from mxgen.ops.dispatch import Prepared, Tensors, allocator, device_for, launching
from mxgen.ops.gemm.arguments import describe_gemm
from mxgen.ops.gemm.call import decided
from mxgen.ops.gemm.functions import gemm, unpacked
from mxgen.ops.gemm.lowering import arranged, inputs, problem_for
from mxgen.ops.qtensor import QTensor
from mxgen.ops.resizing import AnyRows, Template, planned, unrecorded
from mxgen.plan.gemm.after_cast import CastAndMatmul, plan_after_cast
from mxgen.plan.program import Program
from mxgen.runtime.device import Device
from mxgen.verify import first_use

_TENSORS = ("x", "global_scale", *(f"w{suffix}" for suffix in PLANES.values()), "bias")


class _Options(NamedTuple):
    activation: str
    w_format: Any
    w_layout: str
    w_k: int
    out_dtype: torch.dtype
    precision: str


def bound_after_cast(
    activation: str, global_scale: Tensor | None, w: QTensor, bias: Tensor | None, dtype: torch.dtype, precision: str
) -> Callable[[Tensor], Tensor]:
    """A function of an input of shape (..., K), which is cast as one matrix. The terms are those of `bind`."""
    *planes, format, layout, k = unpacked(w)
    options = _Options(activation, format, layout, k, dtype, precision)
    return bind(options, (global_scale, *planes, bias), functools.partial(_first_call, options))


def _in_two_calls(options: _Options, tensors: Tensors) -> tuple[QTensor, Tensor]:
    x, global_scale, data, scale, w_global, zero_point, bias = tensors
    w = QTensor._wrap(data, scale, options.w_format, w_global, options.w_layout, options.w_k, zero_point)
    a = quantize(x if x.dim() == 2 else x.reshape(-1, options.w_k), options.activation, global_scale=global_scale)
    return a, gemm(a, w, bias=bias, out_dtype=options.out_dtype, precision=options.precision)


def _first_call(options: _Options, tensors: Tensors) -> tuple[Tensor, Prepared, AnyRows | None]:
    def apart(tensors: Tensors, _: list[int]) -> Tensor:
        _a, y = _in_two_calls(options, tensors)
        return y.view(*tensors[0].shape[:-1], y.shape[-1])

    x = tensors[0]
    check_features(x, options.w_k)
    with unrecorded():
        a, y = _in_two_calls(options, tensors)
    result, device = y.view(*x.shape[:-1], y.shape[-1]), device_for(x.device)
    both = device and x.is_contiguous() and x.numel() and y.numel() and _described(options, tensors, a, y)
    if not (device and both):
        return result, apart, None
    given = [name for name, tensor in zip(_TENSORS, tensors, strict=True) if tensor is not None]
    runner = planned(_planner, device, x.device, both, (*given, "out"))
    run = launching(runner, allocator(x.device, result.shape, result.dtype))
    resizes = len(y) > 1 and both.cast.resizable and both.matmul.resizable
    return result, run, AnyRows(Template(run, runner, both, _planner), x.shape[:-1], result) if resizes else None


def _described(options: _Options, tensors: Tensors, a: QTensor, y: Tensor) -> CastAndMatmul | None:
    """The two calls that made `a` and `y`. None unless kernels read every tensor in place."""
    given = dict(zip(_TENSORS, tensors, strict=True)) | options._asdict()
    given |= zip([f"a{suffix}" for suffix in (*PLANES.values(), "_format", "_layout", "_k")], unpacked(a), strict=True)
    call = arranged(
        describe_gemm(given | {"out_scale": None, "batch_invariant": False, "tile": None}), for_kernels=True
    )
    if any(tensor.data_ptr() != given[name].data_ptr() for name, tensor in inputs(call).items()):
        return None
    settings = QuantizeOptions(options.activation, None, "plain", False, None, False, None, 0.0, 0, False)
    source = QuantizeInputs(given["x"].view(-1, options.w_k), None, given["global_scale"], None, None)
    return CastAndMatmul(describe(settings, source, results_of(settings, source)), problem_for(call, y[None]))


def _planner(device: Device, both: CastAndMatmul) -> Callable[[CastAndMatmul], Program]:
    cast_machine, (machine, config) = first_use.quantize_machine(device, both.cast), decided(device, both.matmul)
    return functools.partial(plan_after_cast, cast_machine=cast_machine, machine=machine, config=config)
