"""What a loaded op does when called: it checks the operands against its spec, and passes on what the spec fixes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import Element
from mxgen.ops import cast
from mxgen.ops import gemm as matmul
from mxgen.ops.dispatch import device_for
from mxgen.ops.gemm.fused import DeclaredInputs
from mxgen.ops.gemm.steered import steered_gemm
from mxgen.ops.moe import moe as run_moe
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import DTYPES
from mxgen.spec import OperandSpec, Spec

T = TypeVar("T")
Tensor = torch.Tensor
MatmulInput = QTensor | Tensor

_AXES = {"m": (2, 3), "n": (3, 2), "k": (2, 2)}


def _describe(value: object) -> str:
    if isinstance(value, QTensor):
        return f"{value.format} with {value.scale_layout} scales"
    return f"a {value.dtype} tensor" if isinstance(value, Tensor) else type(value).__name__


def _check_dtype(spec: Spec, argument: str, value: object, numbers: tuple[Element, ...]) -> None:
    for number in numbers:
        if isinstance(value, Tensor) and value.dtype == DTYPES[number.name]:
            return
    expected = " or ".join(str(DTYPES[number.name]) for number in numbers)
    raise ArgumentTypeError(f"{argument}: got {_describe(value)}, expected a {expected} tensor for spec {spec.name}")


def _check_operand(spec: Spec, argument: str, value: object, operand: OperandSpec) -> None:
    if operand.format.scale is None:
        _check_dtype(spec, argument, value, (operand.format.element,))
    elif not isinstance(value, QTensor):
        raise ArgumentTypeError(
            f"{argument}: got {_describe(value)}, expected a QTensor of {operand} for spec {spec.name}"
        )
    elif value.format != operand.format_name or (
        (value.scale_layout != "plain") != operand.swizzled and value.scale_layout != "repacked"
    ):
        raise ArgumentError(
            f"{argument}: got {_describe(value)}, expected {operand} for spec {spec.name}, as from "
            f"mxgen.quantize(x, {operand.format_name!r}, scale_layout={operand.scale_layout!r})"
        )


@torch.compiler.assume_constant_result
def _target_name(place: torch.device) -> str:
    device = None if place.type == "meta" else device_for(place)
    return device.machine.target.name if device else ""


def _here(by_target: tuple[tuple[str, T], ...], place: torch.device) -> T | None:
    if by_target:
        here = _target_name(place)
        for target, value in by_target:
            if target == here:
                return value
    return None


def _steering(spec: Spec, place: torch.device) -> tuple[int | None, int | None, str]:
    schedule = _here(spec.schedules, place)
    return spec.n, spec.k, "" if schedule is None else schedule.text


def _declared_inputs(spec: Spec, inputs: Mapping[str, Tensor] | None) -> DeclaredInputs:
    given = {} if inputs is None else inputs
    if not isinstance(given, Mapping):
        raise ArgumentTypeError(f"inputs: got {type(given).__name__}, expected a mapping from names to tensors")
    if len(given) != len(spec.epilogue_inputs) or any(name not in given for name, _ in spec.epilogue_inputs):
        expected = ", ".join(f"{name} (a {kind})" for name, kind in spec.epilogue_inputs) or "none"
        got = ", ".join(map(str, given)) or "none"
        raise ArgumentError(f"inputs: got {got}, expected {expected} for spec {spec.name}")
    declared = DeclaredInputs()
    for name, _ in spec.epilogue_inputs:
        declared[name] = given[name]
    declared.kinds = tuple([kind for _, kind in spec.epilogue_inputs])
    return declared


def _matmul_options(
    spec: Spec,
    a: MatmulInput,
    w: MatmulInput,
    inputs: Mapping[str, Tensor] | None,
    out_global_scale: Tensor | float | None,
) -> dict[str, Any]:
    _check_operand(spec, "a", a, spec.a)
    _check_operand(spec, "w", w, spec.b)
    options: dict[str, Any] = {
        "precision": spec.precision,
        "batch_invariant": spec.batch_invariant,
        "tile": _here(spec.tiles, a.device),
    }
    if spec.epilogue is not None:
        options["epilogue"], options["interleaved"] = spec.epilogue, spec.interleaved
    if spec.epilogue_inputs or inputs is not None:
        options["inputs"] = _declared_inputs(spec, inputs)
    if spec.quantized is not None:
        options["out_format"], options["out_scale_layout"] = spec.quantized.format_name, spec.quantized.scale_layout
        options["out_global_scale"] = out_global_scale
    elif out_global_scale is not None:
        raise ArgumentError(f"out_global_scale: got a value, expected None: spec {spec.name} has no out_format")
    else:
        options["out_dtype"] = DTYPES[spec.out.name]
    return options


def gemm(
    spec: Spec,
    a: MatmulInput,
    w: MatmulInput,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    out_global_scale: Tensor | float | None = None,
) -> Tensor | QTensor:
    options = _matmul_options(spec, a, w, inputs, out_global_scale)
    if spec.schedules or spec.n or spec.k:
        return steered_gemm(
            a, w, steering=_steering(spec, a.device), bias=bias, out=out, out_scale=out_scale, **options
        )
    return matmul.gemm(a, w, bias=bias, out=out, out_scale=out_scale, **options)


def grouped_gemm(
    spec: Spec,
    a: MatmulInput,
    w: MatmulInput,
    offs: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    out_scale: Tensor | None = None,
    inputs: Mapping[str, Tensor] | None = None,
    out_global_scale: Tensor | float | None = None,
) -> Tensor | QTensor:
    options = _matmul_options(spec, a, w, inputs, out_global_scale)
    if (a.ndim, w.ndim) != _AXES[spec.grouping]:
        raise ArgumentError(
            f"a, w: got {a.ndim} and {w.ndim} axes, expected {' and '.join(map(str, _AXES[spec.grouping]))} "
            f"for spec {spec.name}, whose grouping is {spec.grouping}"
        )
    if spec.schedules or spec.n or spec.k:
        options["steering"], options["grouped"] = _steering(spec, a.device), True
        return steered_gemm(a, w, offs, bias=bias, out=out, out_scale=out_scale, **options)
    return matmul.grouped_gemm(a, w, offs, bias=bias, out=out, out_scale=out_scale, **options)


def moe(
    spec: Spec,
    x: Tensor,
    w_in: MatmulInput,
    w_out: MatmulInput,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    bias_in: Tensor | None = None,
    bias_out: Tensor | None = None,
) -> Tensor:
    _check_dtype(spec, "x", x, (spec.out,))
    _check_operand(spec, "w_in", w_in, spec.b)
    _check_operand(spec, "w_out", w_out, spec.b)
    return run_moe(
        x,
        w_in,
        w_out,
        expert_ids,
        expert_weights,
        bias_in=bias_in,
        bias_out=bias_out,
        epilogue=spec.epilogue,
        interleaved=spec.interleaved,
        activation=spec.a.format_name if spec.activation else None,
        precision=spec.precision,
    )


def _cast_options(spec: Spec, argument: str, x: Tensor) -> dict[str, Any]:
    _check_dtype(spec, argument, x, spec.inputs)
    return {"scale_rounding": spec.scale_rounding, "scale_layout": spec.a.scale_layout}


def quantize(
    spec: Spec, x: Tensor, *, global_scale: cast.GlobalScale = None, importance: Tensor | None = None
) -> QTensor:
    name, options = spec.a.format_name, _cast_options(spec, "x", x)
    return cast.quantize(
        x, name, global_scale=global_scale, scale_search=spec.scale_search, importance=importance, **options
    )


def rmsnorm_quantize(
    spec: Spec, x: Tensor, weight: Tensor, *, eps: float = 1e-6, global_scale: cast.GlobalScale = None
) -> QTensor:
    return cast.rmsnorm_quantize(
        x, weight, spec.a.format_name, eps=eps, global_scale=global_scale, **_cast_options(spec, "x", x)
    )


def swiglu_quantize(spec: Spec, gate: Tensor, up: Tensor, *, global_scale: cast.GlobalScale = None) -> QTensor:
    return cast.swiglu_quantize(
        gate, up, spec.a.format_name, global_scale=global_scale, **_cast_options(spec, "gate", gate)
    )


def dequantize(spec: Spec, q: QTensor) -> Tensor:
    _check_operand(spec, "q", q, spec.a)
    return cast.dequantize(q, dtype=DTYPES[spec.out.name])


CALLS: dict[str, Callable[..., Any]] = {
    "gemm": gemm,
    "grouped_gemm": grouped_gemm,
    "moe": moe,
    "quantize": quantize,
    "rmsnorm": rmsnorm_quantize,
    "swiglu": swiglu_quantize,
    "dequantize": dequantize,
}
"""By a spec's prologue if it has one, else by its op."""
