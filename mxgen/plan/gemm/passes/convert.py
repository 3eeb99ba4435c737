"""Rewrites operands, row by row, in a form that the tensor cores read.

A pass before the matmul does that. It may leave the later rows to the matmul's own spare warps.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar

from mxgen.formats import E2M1, E4M3, E5M2, E8M0, FP32, PRESETS, Format, Number, ceil_div, round_up
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Recipe, Side, data_args, folds_into, group_args, scale_args
from mxgen.plan.placement import ABSENT, PlacedOperand, View
from mxgen.plan.program import NULL, Argument, Pointer, Program

THREADS = 128
WARPS = THREADS // 32
COUNTED_ROWS = 128
OVERLAPPED_LOADS = 8  # in flight for each lane, since two warps must do the work of a whole SM


@dataclass(frozen=True)
class Job:
    """What a conversion does to one operand."""

    side: Side
    to: Number
    folds: bool = False  # decoding: the scales go into the values
    exact: bool = False  # shifting: rows that would lose bits are marked

    @property
    def headroom(self) -> int:
        """Binades by which the elements move up when shifted, so that the largest just fits."""
        element = self.side.format.element
        steps = self.to.emax - element.emax
        return steps - (element.max * 2**steps > self.to.max)

    @property
    def spread(self) -> int:
        """How many binades a block's scale may lie below its row's largest with no loss."""
        return self.side.format.element.tiny_exponent + self.headroom - self.to.tiny_exponent

    @property
    def magnitude_masks(self) -> list[int]:
        """The bits that are not signs, in the words that hold 16 packed elements."""
        bits = self.side.format.element.bits
        signs = sum(1 << (bits * i + bits - 1) for i in range(16))
        return [~signs >> (32 * word) & 0xFFFFFFFF for word in range(bits // 2)]


@dataclass(frozen=True)
class Conversion:
    kind: str  # "decode" or "shift"
    recipe: Recipe
    jobs: tuple[Job, ...]
    in_flight: int = 4  # loads of one lane
    counted_rows: ClassVar[int] = COUNTED_ROWS

    @property
    def warp_k(self) -> int:
        """Elements of which each lane of a warp writes 16 bytes."""
        return 32 * 128 // self.jobs[0].to.bits


@dataclass(frozen=True)
class Converted:
    """`problem` has the new operands. `rest` is what the matmul must convert itself, with the arguments for that."""

    problem: Problem
    marks: Mapping[str, Pointer] = field(default_factory=dict)
    rest: Conversion | None = None
    rest_args: Mapping[str, Argument] = field(default_factory=dict)


def _scratch_like(program: Program, matrix: PlacedOperand, format: Format) -> PlacedOperand:
    """`matrix` with new, aligned data for the elements of `format`."""
    stride = round_up(format.element.bytes_for(matrix.k), 16)
    data = program.scratch(matrix.batch * matrix.rows * stride)
    return replace(matrix, format=format, data=View(data, matrix.rows * stride, stride))


def _convert(
    program: Program,
    problem: Problem,
    kind: str,
    work: Mapping[Job, tuple[PlacedOperand, Mapping[str, Argument]]],
    ahead: Mapping[str, int] | None,
) -> Converted:
    """One launch for both operands. `work` has each job's new matrix, and the arguments that say where it goes."""

    def job_args(job: Job, name: str) -> dict[str, Argument]:
        side, matrix = replace(job.side, name=name), getattr(problem, job.side.name)
        outputs = {f"{name}_{key}": value for key, value in work[job][1].items()}
        return data_args(side, matrix) | scale_args(side, matrix) | outputs

    jobs = tuple(work)
    result = replace(problem, **{job.side.name: matrix for job, (matrix, _) in work.items()})  # type: ignore[arg-type]
    conversion = Conversion(kind, replace(Recipe.of(problem), a=jobs[0].side, w=jobs[-1].side, out=FP32), jobs)
    pieces = ceil_div(problem.k, conversion.warp_k * conversion.in_flight) if kind == "decode" else 1
    count = 0 if ahead is None else 1 + sum(ceil_div(work[job][0].rows, COUNTED_ROWS) for job in jobs)
    counters = (program.scratch(4 * count) if count else NULL).to("u32")

    args: dict[str, Argument] = {**group_args(problem), "counters": counters, "counter_count": count}
    blocks, done = 0, {}
    for job in jobs:
        name, matrix = job.side.name, work[job][0]
        rows = matrix.batch * matrix.rows if ahead is None else min(round_up(ahead[name], COUNTED_ROWS), matrix.rows)
        args |= job_args(job, name) | {f"{name}_first_block": blocks}
        blocks, done[job] = blocks + ceil_div(rows * pieces, WARPS), rows
    label = "_and_".join(f"{job.side.name}_{job.side.label}_to_{job.to.name}" for job in jobs)
    name = f"{kind}_{label}" + f"_grouped_{problem.grouping}" * (problem.grouping != "batch")
    if blocks:
        program.launch(name, "gemm/passes/convert.cu.j2", conversion, args, grid=blocks, threads=THREADS)
    if ahead is None:
        return Converted(result)

    rest_args: dict[str, Argument] = {"claimed": counters}
    renamed, counts = [], counters + 4
    for job in jobs:
        name = f"{job.side.name}_stored"
        renamed.append(replace(job, side=replace(job.side, name=name)))
        rest_args |= job_args(job, name) | {f"{name}_done": done[job], f"{name}_counts": counts}
        counts += 4 * ceil_div(work[job][0].rows, COUNTED_ROWS)
    rest = replace(conversion, jobs=tuple(renamed), in_flight=OVERLAPPED_LOADS)
    return Converted(result, rest=rest, rest_args=rest_args)


def decoded_format(format: Format, wide: Number) -> Format:
    """An operand's format after `decode`. Scales that do not fold into the values stay as they are."""
    return Format(wide) if folds_into(format, wide) else replace(format, element=wide)


def decode(
    program: Program, problem: Problem, names: str, wide: Number, ahead: Mapping[str, int] | None = None
) -> Converted:
    """The operands in `names` ("a", "w" or "aw") as 16-bit values. Not for groups along K.

    With `ahead`, the pass does only that many rows of each operand. That is for single matrices with K above 0.
    """
    work = {}
    for side in Recipe.of(problem).sides:
        if side.name in names:
            format = decoded_format(side.format, wide)
            matrix = _scratch_like(program, getattr(problem, side.name), format)
            matrix = matrix if format.scale else replace(matrix, scale=ABSENT, scale_layout="plain")
            work[Job(side, wide, folds=format.scale is None)] = matrix, {"to": matrix.data.pointer.to("uint4")}
    return _convert(program, problem, "decode", work, ahead) if work else Converted(problem)


def shifts(format: Format, precision: str) -> bool:
    """Whether an operand may move onto one power-of-two scale a row, as e4m3."""
    if format.scale != E8M0 or not format.scaled_along_k or format.element == E5M2:
        return False
    return format.element == E2M1 or precision == "fast"


def shift(program: Program, problem: Problem, names: str, ahead: Mapping[str, int] | None = None) -> Converted:
    """Like `decode`, to row-scaled e4m3.

    Each operand that must stay exact gets `marks`: one byte a row, which is 1 where the row did not.
    """
    work, marks = {}, {}
    for side in Recipe.of(problem).sides:
        if side.name in names:
            matrix = _scratch_like(program, getattr(problem, side.name), PRESETS["fp8_row"])
            rows, exact = matrix.batch * matrix.rows, side.format.element == E2M1
            factors, strides = program.scratch(4 * rows), (matrix.rows * (matrix.batch > 1), 1, 0)
            outputs = {"to": matrix.data.pointer.to("uint4"), "factors": factors.to("float")}
            if exact:
                marks[side.name] = outputs["marks"] = program.scratch(round_up(rows, 16)).to("u8")
            matrix = replace(matrix, scale=View(factors, *strides), scale_layout="plain")
            work[Job(side, E4M3, exact=exact)] = matrix, outputs
    return replace(_convert(program, problem, "shift", work, ahead), marks=marks)
