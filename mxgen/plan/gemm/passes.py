"""The small kernels around a matmul: operands to a form that the tensor cores read, and split sums to the output."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import E2M1, E4M3, E5M2, E8M0, FP32, PRESETS, Format, Number, ceil_div, round_up
from mxgen.plan.gemm.problem import Bias, Output, Problem
from mxgen.plan.gemm.recipe import Recipe, Side, data_args, folds_into, group_args, output_args, scale_args
from mxgen.plan.matrix import Matrix
from mxgen.plan.program import NULL, Argument, Long, Pointer, Program

THREADS = 128
WARPS = THREADS // 32
DECODE_CHUNK = 1024  # elements of one row for each warp


@dataclass(frozen=True)
class Conversion:
    """What a pass does to one operand."""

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
class RowPass:
    recipe: Recipe
    conversions: tuple[Conversion, ...]


def _scratch_like(program: Program, matrix: Matrix, format: Format) -> Matrix:
    """`matrix` with new, aligned data for the elements of `format`."""
    stride = round_up(format.element.bytes_for(matrix.k), 16)
    data = program.scratch(matrix.batch * matrix.rows * stride)
    return replace(matrix, format=format, data=data, row_stride=stride, batch_stride=matrix.rows * stride)


def _row_pass(
    program: Program, problem: Problem, kind: str, jobs: list[Conversion], outputs: dict[str, Argument], chunks: int
) -> None:
    """One launch for both operands: a warp takes one of the `chunks` of a row."""
    args, blocks = group_args(problem) | outputs, 0
    for job in jobs:
        matrix: Matrix = getattr(problem, job.side.name)
        args |= data_args(job.side, matrix) | scale_args(job.side, matrix)
        args[f"{job.side.name}_first_block"] = blocks
        blocks += ceil_div(matrix.batch * matrix.rows * chunks, WARPS)
    recipe = replace(Recipe.of(problem), out=FP32)
    label = "_and_".join(f"{job.side.name}_{job.side.label}_to_{job.to.name}" for job in jobs)
    name = f"{kind}_{label}" + f"_grouped_{recipe.grouping}" * (recipe.grouping != "batch")
    config = RowPass(replace(recipe, a=jobs[0].side, w=jobs[-1].side), tuple(jobs))
    program.launch(name, f"kernels/gemm_{kind}.cu.j2", config, args, grid=blocks, threads=THREADS)


def decoded_format(format: Format, wide: Number) -> Format:
    """An operand's format after `decode`. Scales that do not fold into the values stay as they are."""
    return Format(wide) if folds_into(format, wide) else replace(format, element=wide)


def decode(program: Program, problem: Problem, names: str, wide: Number) -> Problem:
    """The same problem with the operands in `names` ("a", "w" or "aw") as 16-bit values. Not for groups along K."""
    jobs, args, changed = [], dict[str, Argument](), {}
    for side in Recipe.of(problem).sides:
        if side.name in names:
            format = decoded_format(side.format, wide)
            matrix = _scratch_like(program, getattr(problem, side.name), format)
            changed[side.name] = matrix if format.scale else replace(matrix, scale=NULL, swizzled=False)
            args[f"{side.name}_to"] = matrix.data.to("uint4")
            jobs.append(Conversion(side, wide, folds=format.scale is None))
    if jobs and problem.k:
        _row_pass(program, problem, "decode", jobs, args, ceil_div(problem.k, DECODE_CHUNK))
    return replace(problem, a=changed.get("a", problem.a), w=changed.get("w", problem.w))


def shifts(format: Format, precision: str) -> bool:
    """Whether an operand may move onto one power-of-two scale a row, as e4m3."""
    if format.scale != E8M0 or not format.scaled_along_k or format.element == E5M2:
        return False
    return format.element == E2M1 or precision == "fast"


def shift(program: Program, problem: Problem, names: str) -> tuple[Problem, dict[str, Pointer]]:
    """The same problem with the operands in `names` as row-scaled e4m3. Not for groups along K.

    Also gives, for each operand that must stay exact, one byte a row that is 1 where the row did not.
    """
    jobs, args, changed, marks = [], dict[str, Argument](), {}, {}
    for side in Recipe.of(problem).sides:
        if side.name in names:
            matrix = _scratch_like(program, getattr(problem, side.name), PRESETS["fp8_row"])
            rows = matrix.batch * matrix.rows
            factors = program.scratch(4 * rows)
            strides = (matrix.rows * (matrix.batch > 1), 1, 0)
            changed[side.name] = replace(matrix, scale=factors, swizzled=False, scale_strides=strides)
            args |= {f"{side.name}_to": matrix.data.to("uint4"), f"{side.name}_factors": factors.to("float")}
            jobs.append(Conversion(side, E4M3, exact=side.format.element == E2M1))
            if jobs[-1].exact:
                marks[side.name] = program.scratch(round_up(rows, 16))
                args[f"{side.name}_marks"] = marks[side.name].to("u8")
    _row_pass(program, problem, "shift", jobs, args, 1)
    return replace(problem, a=changed.get("a", problem.a), w=changed.get("w", problem.w)), marks


def tma_can_read(matrix: Matrix) -> bool:
    return matrix.k == 0 or matrix.aligned


def align(program: Program, matrix: Matrix) -> Matrix:
    """`matrix`, or a copy of it if its rows do not start on 16 bytes."""
    return matrix if tma_can_read(matrix) else copy_rows(program, matrix, round_up(matrix.row_bytes, 16))


def copy_rows(program: Program, matrix: Matrix, stride: int) -> Matrix:
    """A copy whose rows are filled up with zeros to `stride` bytes, a multiple of 16."""
    data = program.scratch(matrix.batch * matrix.rows * stride)
    copy = replace(matrix, data=data, row_stride=stride, batch_stride=matrix.rows * stride)
    words = matrix.batch * copy.batch_stride // 16
    args: dict[str, Argument] = {
        "from": matrix.data,
        "to": copy.data.to("uint4"),
        "words": Long(words),
        "row_stride": Long(matrix.row_stride),
        "batch_stride": Long(matrix.batch_stride),
        "rows": matrix.rows,
        "row_bytes": matrix.row_bytes,
        "words_per_row": stride // 16,
    }
    program.launch("align_rows", "kernels/gemm_align.cu.j2", None, args, grid=ceil_div(words, THREADS), threads=THREADS)
    return copy


def partial_sums(program: Program, problem: Problem, splits: int) -> Problem:
    """The same product, with no bias, into one fp32 matrix for each split of K."""
    stride = round_up(problem.n, 4)
    sums = Output(FP32, program.scratch(4 * splits * problem.m * stride), stride, problem.m * stride)
    return replace(problem, out=sums, bias=Bias(), out_divisor=NULL)


def add_up(program: Program, problem: Problem, sums: Output, splits: int) -> None:
    """Finishes `problem` from its partial sums, in a fixed order."""
    args = output_args(problem)
    args |= {"sums": sums.data.to("const float4"), "splits": splits, "m": problem.m, "n": problem.n}
    out, blocks = problem.out.number, ceil_div(sums.batch_stride // 4, THREADS)
    program.launch(
        f"add_splits_to_{out.name}", "kernels/gemm_add_splits.cu.j2", out, args, grid=blocks, threads=THREADS
    )
