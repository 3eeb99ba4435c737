"""Matmul calls on tensors that do not exist, for listing, trying and timing kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mxgen.epilogue import Expression, InputKind
from mxgen.formats import BF16, E4M3, Format, Number, round_up
from mxgen.operand import PLANES
from mxgen.plan.cast.problem import Result
from mxgen.plan.gemm.problem import QUANTIZED, Grouping, Input, Output, Problem
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import NULL, Buffer, Pointer


def example_problem(
    a: Format,
    w: Format,
    m: int,
    n: int,
    k: int,
    *,
    a_layout: str = "plain",
    w_layout: str = "plain",
    out: Number = BF16,
    precision: str = "exact",
    grouping: Grouping = "batch",
    groups: int = 1,
    batch_invariant: bool = False,
    tile: tuple[int, int, int] | None = None,
    expression: Expression | None = None,
    interleaved: bool = False,
    input_kinds: Sequence[InputKind] = (),
    out_format: Format | None = None,
    out_scale_layout: str = "plain",
) -> Problem:
    """A call on contiguous, aligned tensors, with no bias. `n` counts the rows of W.

    The expression's inputs lie in "input0", "input1" and so on. They have the output's type, or bf16 if that is FP8 or
    quantised. A quantised result lies in "out" and "out_scale", and a global scale is given in "out_global".
    """
    outputs = groups if grouping in ("batch", "k") else 1
    columns = n // 2 if expression is not None and expression.gated else n
    problem = Problem(
        a=PlacedOperand.dense("a", a, m, k, batch=groups if grouping in ("batch", "n") else 1, scale_layout=a_layout),
        w=PlacedOperand.dense("w", w, n, k, batch=groups if grouping in ("batch", "m") else 1, scale_layout=w_layout),
        out=Output(out, Pointer(Buffer("out", out.bytes_for(outputs * m * columns))), columns, m * columns),
        grouping=grouping,
        groups=groups,
        offsets=NULL if grouping == "batch" else Pointer(Buffer("offsets", 4 * groups)),
        precision=precision,
        batch_invariant=batch_invariant,
        tile=tile,
        expression=expression,
        interleaved=interleaved,
    )
    number = out if out.bits > 8 and out_format is None else BF16
    inputs = tuple(example_input(problem, index, kind, number) for index, kind in enumerate(input_kinds))
    problem = replace(problem, inputs=inputs)
    return problem if out_format is None else with_quantized_result(problem, out_format, out_scale_layout)


def example_input(
    problem: Problem, index: int, kind: InputKind, number: Number, *, aligned: bool | None = None
) -> Input:
    """A contiguous input. `aligned` pads its rows to start on 16 bytes, or else moves it one element off them."""
    rows = problem.m if kind in ("row", "matrix") else 1
    matrices = problem.out_matrices if kind in ("row", "matrix") else 1
    columns = problem.out_columns if kind in ("column", "matrix") else 1
    stride = round_up(columns, 128 // number.bits) if aligned else columns
    offset = number.bytes_for(aligned is False)
    pointer = Pointer(Buffer(f"input{index}", offset + number.bytes_for(matrices * rows * stride)), offset)
    view = View(pointer, rows * stride * (matrices > 1), stride * (rows > 1), int(columns > 1))
    return Input(kind, number, view)


def rows_are_aligned(given: Input) -> bool:
    """Whether each starts on 16 bytes."""
    view = given.view
    return view.pointer.aligned(16, *map(given.number.bytes_for, (view.row_stride, view.batch_stride)))


def with_quantized_result(
    problem: Problem, format: Format, scale_layout: str, *, derive: bool = False, stack: int = 1
) -> Problem:
    """`stack` cuts the rows of each output matrix into that many, as when a stack of A was folded into one."""
    rows, batch = problem.m // stack, problem.out_matrices * stack
    matrix = PlacedOperand.dense("out", format, rows, problem.out_columns, batch=batch, scale_layout=scale_layout)
    if format.scale == E4M3:
        matrix = replace(matrix, global_scale=View(Pointer(Buffer("out" + PLANES["global_scale"], 4))))
    return replace(problem, out=QUANTIZED, quantized=Result(matrix, derive))


def with_operand_offset(problem: Problem, nbytes: int) -> Problem:
    """With the codes of both operands `nbytes` further on."""
    a, w = (replace(each, data=each.data + nbytes) for each in problem.operands.values())
    return replace(problem, a=a, w=w)


def with_output_offset(problem: Problem, nbytes: int) -> Problem:
    """With a dense output that starts `nbytes` into its buffer."""
    out = problem.out
    return replace(problem, out=replace(out, data=Pointer(Buffer("out", nbytes + out.data.reach), nbytes)))


def output_is_aligned(problem: Problem) -> bool:
    """Whether each row of a dense output starts on 16 bytes."""
    out = problem.out
    return out.data.aligned(16, *map(out.number.bytes_for, (out.row_stride, out.batch_stride)))


def with_output_rows(problem: Problem, *, aligned: bool) -> Problem:
    """With the rows of a dense output padded to start on 16 bytes, or else moved one element off them."""
    number = problem.out.number
    stride = round_up(problem.out_columns, 128 // number.bits) if aligned else problem.out_columns
    data = Pointer(Buffer("out", number.bytes_for(problem.out_matrices * problem.m * stride)))
    moved = replace(problem, out=Output(number, data, stride, problem.m * stride))
    moved = with_output_offset(moved, number.bytes_for(not aligned))
    return accumulating(moved, accumulated_input(problem)) if problem.in_place else moved


def accumulating(problem: Problem, index: int) -> Problem:
    """With the matrix input `index` in the output's own buffer."""
    out, inputs = problem.out, list(problem.inputs)
    view = View(out.data, out.batch_stride * (problem.out_matrices > 1), out.row_stride * (problem.m > 1), 1)
    inputs[index] = Input("matrix", out.number, view)
    return replace(problem, inputs=tuple(inputs), in_place=True)


def resized(problem: Problem, m: int, n: int, k: int) -> Problem:
    """An `example_problem` with the same formats, options and epilogue, and the same offsets into its buffers.

    Each input keeps its type, and the rows of a matrix input stay aligned or unaligned. Constant sizes stay too.
    """
    n, k = problem.n if "n" in problem.constants else n, problem.k if "k" in problem.constants else k
    sized = example_problem(
        problem.a.format,
        problem.w.format,
        m,
        n,
        k,
        a_layout=problem.a.scale_layout,
        w_layout=problem.w.scale_layout,
        out=problem.out.number,
        precision=problem.precision,
        grouping=problem.grouping,
        groups=problem.groups,
        batch_invariant=problem.batch_invariant,
        tile=problem.tile,
        expression=problem.expression,
        interleaved=problem.interleaved,
    )
    a, w = (
        replace(new, data=new.data + old.data.pointer.offset)
        for new, old in ((sized.a, problem.a), (sized.w, problem.w))
    )
    return _with_epilogue_of(problem, replace(sized, a=a, w=w, constants=problem.constants, schedule=problem.schedule))


def _with_epilogue_of(old: Problem, new: Problem) -> Problem:
    inputs = []
    for index, each in enumerate(old.inputs):
        aligned = rows_are_aligned(each) if each.kind == "matrix" else None
        inputs.append(example_input(new, index, each.kind, each.number, aligned=aligned))
    new = replace(new, inputs=tuple(inputs))
    if old.quantized is not None:
        q = old.quantized.matrix
        stack = q.batch // old.out_matrices
        stack = 1 if new.m % stack else stack
        return with_quantized_result(new, q.format, q.scale_layout, derive=old.quantized.derive, stack=stack)
    new = with_output_offset(new, old.out.data.offset)
    return accumulating(new, accumulated_input(old)) if old.in_place else new


def accumulated_input(problem: Problem) -> int:
    """The input that is the output. A real call names their buffers apart, so it is the one that is most like it."""
    out = problem.out

    def likeness(index: int) -> tuple[bool, ...]:
        given = problem.inputs[index]
        same_rows = given.view.row_stride == out.row_stride
        return given.kind == "matrix", given.number == out.number, given.view.pointer == out.data, same_rows

    return max(range(len(problem.inputs)), key=likeness)


def with_column_major_scales(problem: Problem) -> Problem:
    """With A's scales as torch's scaled_mm wants them."""
    return replace(problem, a=replace(problem.a, scale=View(problem.a.scale.pointer, 0, 1, problem.m)))
