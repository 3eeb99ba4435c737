"""A spec's call at given sizes, on contiguous and aligned tensors that do not exist."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mxgen.errors import ArgumentError, SpecError
from mxgen.formats import E4M3
from mxgen.operand import PLANES
from mxgen.plan.cast.dequantize import plan_dequantize
from mxgen.plan.cast.problem import Cast, Result, Source
from mxgen.plan.cast.quantize import plan_quantize
from mxgen.plan.cast.swizzle import grouped_shape
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.moe.examples import example_layer
from mxgen.plan.moe.layer import MAX_EXPERTS, MAX_TOP, Layer
from mxgen.plan.moe.select import plan_moe
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.spec import Spec
from mxgen.targets import Machine, Target

Sizes = dict[str, int]
"""A call's sizes by the letters of its op's form in `SHAPES`."""

ShapeLike = str | Sequence[int]

SHAPES = {
    "gemm": ("MxNxK", "GxMxNxK"),
    "grouped_gemm": ("GxMxNxK",),
    "moe": ("MxGxTxHxI",),
    "quantize": ("MxK",),
    "dequantize": ("MxK",),
}
"""G counts matrices, groups or experts. The size that offsets cut is that of each group. T is a token's experts."""


def call_sizes(spec: Spec, shape: ShapeLike) -> Sizes:
    """`shape` is text such as "16x4096x4096", or those integers."""
    text = "x".join(map(str, shape)) if isinstance(shape, tuple | list) else str(shape).strip().lower()
    numbers = text.split("x") if re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8})*", text, re.ASCII) else []
    forms = {len(letters): letters for letters in (form.split("x") for form in SHAPES[spec.op])}
    sizes = dict(zip(forms.get(len(numbers), ()), map(int, numbers), strict=False))
    expected = _unmet(spec, sizes) if sizes else f"positive sizes as {' or '.join(SHAPES[spec.op])}"
    if expected:
        raise ArgumentError(f"shape: got {shape!r}, expected {expected} for spec {spec.name}")
    return sizes


def _unmet(spec: Spec, sizes: Sizes) -> str | None:
    for letter in "K" if spec.is_matmul else "HI" if spec.op == "moe" else "":
        if any(sizes[letter] * operand.format.element.bits % 8 for operand in (spec.a, spec.b)):
            return f"{letter} to fill whole bytes, since the op pads other rows in a copy,"
    for letter, fixed in (("N", spec.n), ("K", spec.k)):
        if fixed and sizes[letter] != fixed:
            return f"{letter} = {fixed}"
    if spec.is_matmul and spec.gated and sizes["N"] % 2:
        return "an even N, half for gate and half for up,"
    if spec.op == "moe" and (sizes["G"] > MAX_EXPERTS or sizes["T"] > MAX_TOP):
        return f"G up to {MAX_EXPERTS} and T up to {MAX_TOP}"
    return None


def shape_text(sizes: Sizes) -> str:
    return "x".join(map(str, sizes.values()))


def example_matmul(spec: Spec, target: Target, m: int, n: int, k: int, groups: int = 1) -> Problem:
    """The spec's `example_problem`. The sizes are those of the whole tensors."""
    problem = example_problem(
        spec.a.format,
        spec.b.format,
        m,
        n,
        k,
        a_layout=spec.a.scale_layout,
        w_layout=spec.b.scale_layout,
        out=spec.out,
        precision=spec.precision,
        grouping=spec.grouping,
        groups=groups,
        batch_invariant=spec.batch_invariant,
        tile=spec.tile_for(target),
        expression=spec.expression,
        interleaved=spec.interleaved,
        input_kinds=[kind for _, kind in spec.epilogue_inputs],
        out_format=spec.quantized.format if spec.quantized else None,
        out_scale_layout=spec.quantized.scale_layout if spec.quantized else "plain",
    )
    return replace(problem, constants="n" * bool(spec.n) + "k" * bool(spec.k), schedule=spec.pins_for(target))


def _with_global_scale(name: str, operand: PlacedOperand) -> PlacedOperand:
    """As `mxgen.quantize` leaves it: with one global scale over e4m3 scales."""
    if operand.format.scale != E4M3:
        return operand
    return replace(operand, global_scale=View(Pointer(Buffer(name + PLANES["global_scale"], 4))))


def _as_given(name: str, operand: PlacedOperand) -> PlacedOperand:
    """As an op sees an argument: with no stride for an axis of one entry."""
    data, format = operand.data, operand.format
    operand = replace(operand, data=replace(data, batch_stride=data.batch_stride * (operand.batch > 1)))
    if format.scale and not operand.swizzled:
        rows, columns = format.scale_shape(operand.rows, operand.k)
        operand = replace(
            operand, scale=_matrix(operand.scale, rows, columns), zero_point=_matrix(operand.zero_point, rows, columns)
        )
    return _with_global_scale(name, operand)


def _matrix(view: View, rows: int, columns: int) -> View:
    return replace(view, row_stride=view.row_stride * (rows > 1), column_stride=view.column_stride * (columns > 1))


def _cut(name: str, operand: PlacedOperand, groups: int, axis: int) -> PlacedOperand:
    """One that offsets cut along `axis`. Scales that are swizzled group by group have room to spare."""
    if not operand.swizzled:
        return operand
    rows, columns = grouped_shape(operand.rows, operand.scale_columns, groups, axis)
    return replace(operand, scale=View(Pointer(Buffer(name + PLANES["scale"], rows * columns))))


def matmul_call(spec: Spec, target: Target, sizes: Sizes) -> Problem:
    """`op(a, w)` with no bias. Its buffers have the names of the operator's arguments, and "out".

    The global scale of a result with e4m3 scales is derived, into "out_global".
    """
    groups = sizes.get("G", 1)
    m, n, k = (sizes[axis.upper()] * (groups if spec.grouping == axis else 1) for axis in "mnk")
    return whole_matmul_call(spec, target, m, n, k, groups)


def whole_matmul_call(spec: Spec, target: Target, m: int, n: int, k: int, groups: int) -> Problem:
    """The same by the sizes of the whole tensors, which the groups need not share evenly."""
    problem = example_matmul(spec, target, m, n, k, groups)
    out = replace(problem.out, batch_stride=problem.out.batch_stride * (problem.out_matrices > 1))
    a, w, axis = _as_given("a", problem.a), _as_given("w", problem.w), int(spec.grouping == "k")
    a = _cut("a", a, groups, axis) if spec.grouping in ("m", "k") else a
    w = _cut("w", w, groups, axis) if spec.grouping in ("n", "k") else w
    problem = replace(problem, a=a, w=w, out=out)
    if problem.offsets:
        problem = replace(problem, offsets=Pointer(Buffer("offs", 4 * groups)))
    if result := problem.quantized:
        problem = replace(problem, quantized=replace(result, derive=result.matrix.format.scale == E4M3))
    return problem


def layer_call(spec: Spec, sizes: Sizes) -> Layer:
    """The spec's `example_layer`, as the op sees its arguments."""
    layer = example_layer(
        spec.b.format,
        *(sizes[letter] for letter in "MGTHI"),
        expression=spec.expression,
        interleaved=spec.interleaved,
        activation=spec.activation,
        precision=spec.precision,
        number=spec.out,
        w_layout=spec.b.scale_layout,
    )
    ids, weights = (_matrix(each, sizes["M"], sizes["T"]) for each in (layer.routing.ids, layer.routing.weights))
    routing = replace(layer.routing, ids=ids, weights=weights)
    return replace(layer, routing=routing, w_in=_as_given("w_in", layer.w_in), w_out=_as_given("w_out", layer.w_out))


def _cast_operand(spec: Spec, sizes: Sizes) -> PlacedOperand:
    q = PlacedOperand.dense("q", spec.a.format, sizes["M"], sizes["K"], scale_layout=spec.a.scale_layout)
    return _with_global_scale("q", q)


def quantize_call(spec: Spec, sizes: Sizes) -> Cast:
    """From "x" and a prologue's "other", of the spec's first input type, into "q", "q_scale" and "q_global"."""
    number, rows, k = spec.inputs[0], sizes["M"], sizes["K"]

    def matrix(name: str, row_stride: int) -> Source:
        return Source(number, Pointer(Buffer(name, number.bytes_for((rows - 1) * row_stride + k))), rows, k, row_stride)

    return Cast(
        matrix("x", k),
        Result(_cast_operand(spec, sizes), derive=spec.a.format.scale == E4M3),
        scale_rounding=spec.scale_rounding,
        scale_search=spec.scale_search,
        prologue=spec.prologue,
        other=matrix("other", k * (spec.prologue == "swiglu" or rows == 1)) if spec.prologue else None,
        eps=1e-6 if spec.prologue == "rmsnorm" else 0.0,
    )


@contextlib.contextmanager
def blaming(spec: Spec) -> Iterator[None]:
    """Gives a planner's refusal the place in the spec that it is about."""
    try:
        yield
    except SpecError:
        raise
    except ArgumentError as error:
        reason = str(error)
        if reason.startswith("tile: "):
            raise SpecError(spec.tile_origin + reason.removeprefix("tile")) from None
        if reason.startswith("schedule."):
            raise SpecError(spec.schedule_origin + reason.removeprefix("schedule")) from None
        raise SpecError(f"{spec.origin}: {reason}") from None


def plan_call(spec: Spec, machine: Machine, sizes: Sizes) -> Program:
    """The launches of that call. A dequantising cast goes from "q", "q_scale" and "q_global" to "out"."""
    with blaming(spec):
        if spec.is_matmul:
            return plan_gemm(matmul_call(spec, machine.target, sizes), machine)
        if spec.op == "moe":
            return plan_moe(layer_call(spec, sizes), machine)
        if spec.op == "quantize":
            return plan_quantize(quantize_call(spec, sizes), machine)
        out = Pointer(Buffer("out", spec.out.bytes_for(sizes["M"] * sizes["K"])))
        return plan_dequantize(_as_given("q", _cast_operand(spec, sizes)), out, spec.out, machine)
