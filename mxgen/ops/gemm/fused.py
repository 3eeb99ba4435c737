"""The operators of `gemm` and `grouped_gemm` for calls with an epilogue, a quantised result or zero points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxgen.epilogue import INPUT_KINDS, MAX_INPUTS, InputKind, parse
from mxgen.errors import ArgumentError, ArgumentTypeError, checked_flag
from mxgen.formats import E4M3, FormatLike, get_format
from mxgen.ops.arguments import check_scale_layout, check_tensor
from mxgen.ops.dispatch import Tensors
from mxgen.ops.gemm.arguments import BIAS_AND_SCALE, OPERANDS, OPTIONS, ZERO_POINTS, describe_gemm, describe_grouped
from mxgen.ops.gemm.call import Arguments, MatmulOperator
from mxgen.ops.gemm.checks import Matmul, check_dtype, has_shape
from mxgen.ops.gemm.fusion import INPUT_SLOTS, CastRequest, Fusion, InputTensor
from mxgen.ops.gemm.quantizing import QuantizingMatmulOperator
from mxgen.ops.prepared import Options
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import FORMATS, WIDE_DTYPES, format_name

_NO_INPUTS = (None,) * MAX_INPUTS

FusedOperators = tuple[tuple[MatmulOperator, QuantizingMatmulOperator], ...]
"""For a dense result and for a quantised one, and then the same with zero points.

Those have operators of their own, since every argument costs a warm call time, even one that is None.
"""


class DeclaredInputs(dict[str, Tensor]):
    """Inputs whose kinds a spec declares. Shapes alone leave them open where the output has one row or one column."""

    kinds: tuple[InputKind, ...]


def call_fused(
    tensors: Tensors,
    zeros: Tensors,
    options: Options,
    grouped: bool,
    out: Tensor | None,
    epilogue: str | None,
    inputs: Mapping[str, Tensor] | None,
    interleaved: bool,
    out_format: FormatLike | None,
    out_scale_layout: str,
    out_global_scale: Tensor | float | None,
    operators: FusedOperators | None = None,
) -> Tensor | QTensor:
    """`tensors` and `options` are those of the plain grouped operator, without the output.

    `zeros` holds the zero points of both operands, and is empty if neither has any.
    """
    dense, quantizing = (operators or _OPERATORS)[1 if zeros else 0]
    names, kinds, slots = "", "", _NO_INPUTS
    if inputs is not None:
        names, slots = _slots(inputs)
        kinds = ",".join(inputs.kinds) if isinstance(inputs, DeclaredInputs) else ""
    if epilogue is not None and not isinstance(epilogue, str):
        raise ArgumentTypeError(f"epilogue: got {type(epilogue).__name__}, expected a string such as 'gelu(y) + skip'")
    options = (*options, grouped, epilogue, names, kinds, interleaved)
    if out_format is None:
        if out_scale_layout != "plain" or out_global_scale is not None:
            raise ArgumentError("out_format: got None, expected a format with out_scale_layout or out_global_scale")
        return dense.call((*tensors, *zeros, *slots, out), options)

    if out is not None:
        raise ArgumentError("out: got a tensor, expected None with out_format, which returns a new QTensor")
    format, global_scale = _format_name(out_format), _global_scale(out_global_scale, tensors[0])
    data, scale, *derived = quantizing.call(
        (*tensors, *zeros, *slots, global_scale), (*options, format, out_scale_layout)
    )
    n = tensors[3].shape[-2] // _columns_per_output(epilogue, names)
    return QTensor._wrap(data, scale, format, derived[0] if derived else global_scale, out_scale_layout, n)


def bound_with_zero_points(constants: Tensors, w_zero: Tensor, options: Options) -> Callable[[Tensor], Tensor]:
    """A plain matmul, as `Operator.bound` gives it. `constants` are the `tensors` of `call_fused`, less the first."""
    dense, _ = _OPERATORS[1]
    return dense.bound((*constants, None, w_zero, *_NO_INPUTS, None), (*options, False, None, "", "", False))


def _slots(inputs: Mapping[str, Tensor]) -> tuple[str, tuple[Any, ...]]:
    """The names, as one string, and the tensors in the operator's places for them."""
    if not isinstance(inputs, dict) and not isinstance(inputs, Mapping):  # the first test is much the quicker
        raise ArgumentTypeError(f"inputs: got {type(inputs).__name__}, expected a mapping from names to tensors")
    if len(inputs) > MAX_INPUTS:
        raise ArgumentError(f"inputs: got {len(inputs)}, expected at most {MAX_INPUTS}")
    for name, tensor in inputs.items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise ArgumentError(f"inputs: got the name {name!r}, expected one of letters, digits and '_'")
        if not isinstance(tensor, Tensor):
            check_tensor(f"inputs[{name!r}]", tensor)
    return ",".join(inputs), (*inputs.values(), *_NO_INPUTS[len(inputs) :])


def _format_name(format: FormatLike) -> str:
    if not (isinstance(format, str) and format in FORMATS) and get_format(format, "out_format").scale is None:
        raise ArgumentError(f"out_format: got {format!r}, expected a format with scales; out_dtype takes the others")
    return format_name(format)


def _global_scale(value: Tensor | float | None, a: Tensor) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    if not (isinstance(value, int | float) and 1e-45 < value < 3.4e38):
        raise ArgumentError(f"out_global_scale: got {value!r}, expected a positive fp32 number, a tensor or None")
    check_tensor("a", a)
    return torch.full((), value, dtype=torch.float32, device=a.device)


@torch.compiler.assume_constant_result
def _columns_per_output(epilogue: str | None, names: str) -> int:
    return 2 if _is_gated(epilogue, names) else 1


@functools.lru_cache(maxsize=1024)
def _is_gated(epilogue: str | None, names: str) -> bool:
    return epilogue is not None and parse(epilogue, _split(names)).gated


def _split(words: str) -> list[str]:
    return words.split(",") if words else []


def _describe(given: Arguments) -> Matmul:
    if given["offs"] is not None and not given["grouped"]:
        raise ArgumentError("offs: got a tensor, expected None for a matmul that is not grouped")
    call = (describe_grouped if given["grouped"] else describe_gemm)(given)
    names, interleaved = _split(given["input_names"]), given["interleaved"]
    if given["epilogue"] is None and names:
        raise ArgumentError(f"inputs: got {', '.join(names)}, expected them only with an epilogue")
    expression = None if given["epilogue"] is None else parse(given["epilogue"], names)
    fusion, shape = Fusion(expression, interleaved), call.shape
    checked_flag("interleaved", interleaved)
    if fusion.gated:
        if call.grouping == "n":
            raise ArgumentError("epilogue: got gate and up, expected y alone when the offsets cut N")
        if shape[-1] % 2:
            raise ArgumentError(f"w: got N = {shape[-1]} rows, expected an even number: half for gate and half for up")
        shape = (*shape[:-1], shape[-1] // 2)
    elif interleaved:
        raise ArgumentError("interleaved: got True, expected False unless the epilogue uses gate and up")
    if [given[slot] is not None for slot in INPUT_SLOTS] != [index < len(names) for index in range(MAX_INPUTS)]:
        raise ArgumentError(f"input_names: got {names}, expected one name for each input")

    declared, inputs = _split(given["input_kinds"]), {}
    for name in expression.inputs if expression else ():
        index = names.index(name)
        tensor = given[INPUT_SLOTS[index]]
        inputs[INPUT_SLOTS[index]] = _checked_input(name, tensor, shape, declared[index] if declared else None)
    return replace(call, shape=shape, fusion=replace(fusion, inputs=inputs))


def _checked_input(name: str, tensor: Tensor, out: tuple[int, ...], declared: str | None) -> InputTensor:
    check_dtype(f"inputs[{name!r}]", tensor.dtype, WIDE_DTYPES)
    shapes: dict[InputKind, tuple[tuple[int, ...], ...]] = {
        "matrix": (out,),
        "column": (out[-1:], (1, out[-1])),
        "row": ((*out[:-1], 1),),
        "scalar": ((), (1,), (1, 1)),
    }
    for kind, allowed in shapes.items():
        if declared in (None, kind) and has_shape(tensor, *allowed):
            return InputTensor(kind, tensor)
    expected = ", ".join(f"{shapes[kind][0]} for a {kind}" for kind in INPUT_KINDS if declared in (None, kind))
    raise ArgumentError(f"inputs[{name!r}]: got shape {tuple(tensor.shape)}, expected {expected}")


def _describe_quantizing(given: Arguments) -> Matmul:
    for name in ("out_dtype", "out_scale"):
        if given[name] is not None:
            raise ArgumentError(f"{name}: got one, expected None with out_format")
    call, name, global_scale = _describe(given), _format_name(given["out_format"]), given["out_global_scale"]
    if FORMATS[name].zero_point:
        raise ArgumentError(
            f"out_format: got {name!r}, expected a format with no zero points; mxgen.quantize makes those"
        )
    check_scale_layout(given["out_scale_layout"], name, "out_scale_layout")
    if global_scale is not None:
        if FORMATS[name].scale != E4M3:
            raise ArgumentError(f"out_global_scale: got a value, expected None: {name} has no e4m3 scales")
        check_dtype("out_global_scale", global_scale.dtype, (torch.float32,))
        if global_scale.numel() != 1:
            raise ArgumentError(f"out_global_scale: got shape {tuple(global_scale.shape)}, expected one value")
    cast = CastRequest(FORMATS[name], given["out_scale_layout"], global_scale)
    return replace(call, dtype=torch.float32, fusion=replace(call.fusion, cast=cast))


def fused_operators(suffix: str, own_options: str, finish: Callable[[Matmul, Arguments], Matmul]) -> FusedOperators:
    """`own_options` come first, and `finish` adds them to the call."""
    options = f"{own_options}{OPTIONS}, bool grouped, str? epilogue, str input_names, str input_kinds, bool interleaved"

    def pair(name: str, zeros: dict[str, str]) -> tuple[MatmulOperator, QuantizingMatmulOperator]:
        tensors = OPERANDS | {"offs?": "offs"} | BIAS_AND_SCALE | zeros | {f"{slot}?": slot for slot in INPUT_SLOTS}
        dense = MatmulOperator(
            f"gemm_epilogue{name}", tensors, options, lambda given: finish(_describe(given), given), any_rows=True
        )
        return dense, QuantizingMatmulOperator(
            f"gemm_quantize{name}",
            tensors | {"out_global_scale?": "out_global"},
            f"{options}, str out_format, str out_scale_layout",
            lambda given: finish(_describe_quantizing(given), given),
        )

    return pair(suffix, {}), pair(f"{suffix}_zero_points", ZERO_POINTS)


_OPERATORS = fused_operators("", "", lambda call, _: call)
