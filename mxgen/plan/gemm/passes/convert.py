"""The pass that rewrites operands, row by row, in a form that the tensor cores read.

It may leave the later rows to the matmul's own spare warps.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

from mxgen.formats import ceil_div, round_up
from mxgen.plan.gemm.decode import Decode, Shift
from mxgen.plan.gemm.passes.align import needs_aligning
from mxgen.plan.gemm.problem import Grouping, Problem
from mxgen.plan.gemm.signature import Decodes, KernelOperand, group_args, grouping_label
from mxgen.plan.placement import ABSENT, PlacedOperand, View
from mxgen.plan.program import NULL, SCRATCH_ALIGN, Argument, Pointer, Program

THREADS = 128
WARPS = THREADS // 32
COUNTED_ROWS = 128
GROUP_WARPS = 8  # that share a row whose groups along K are converted one by one
OVERLAPPED_LOADS = 8  # in flight for each lane, since two warps must do the work of a whole SM

_CTYPES = {"to": "uint4", "factors": "float"}


@dataclass(frozen=True)
class Conversion:
    """The operands either all widen, or all shift."""

    operands: tuple[KernelOperand, ...]
    grouping: Grouping
    in_flight: int = 4  # loads of one lane
    counted_rows: ClassVar[int] = COUNTED_ROWS
    group_warps: ClassVar[int] = GROUP_WARPS

    @property
    def kind(self) -> Literal["decode", "shift"]:
        return "shift" if isinstance(self.operands[0].decode, Shift) else "decode"

    @property
    def warp_k(self) -> int:
        """Elements of which each lane of a warp writes 16 bytes."""
        return 32 * 128 // self.operands[0].decode.to.bits

    def row_pieces(self, k: int) -> int:
        """The warps that share a row."""
        if self.grouping == "k":
            return GROUP_WARPS
        return ceil_div(k, self.warp_k * self.in_flight) if self.kind == "decode" else 1

    @property
    def label(self) -> str:
        each = (f"{operand.name}_{operand.label}_to_{operand.decode.to.name}" for operand in self.operands)
        return f"{self.kind}_{'_and_'.join(each)}{grouping_label(self.grouping)}"


@dataclass(frozen=True)
class Converted:
    """`problem` has the new operands. `rest` is what the matmul must convert itself, with the arguments for that."""

    problem: Problem
    rest: Conversion | None = None
    rest_args: Mapping[str, Argument] = field(default_factory=dict)


@dataclass(frozen=True)
class Rewrite:
    """For the cost model: what a pass does to one operand."""

    rows: int
    row_traffic: int  # bytes read and written
    workspace_bytes: int

    @property
    def traffic(self) -> int:
        return self.rows * self.row_traffic


def shifted_matrices(problem: Problem, operand: PlacedOperand) -> int:
    """Each has its own factors and marks. A group along K counts as a matrix."""
    return problem.groups if problem.grouping == "k" else operand.batch


def _output_bytes(problem: Problem, operand: PlacedOperand, decode: Decode) -> dict[str, int]:
    """The size of each thing that the pass writes."""
    sizes = {"to": operand.batch * operand.rows * _row_stride(operand, decode)}
    if isinstance(decode, Shift):
        sizes["factors"] = 4 * shifted_matrices(problem, operand) * operand.rows
    return sizes


def _row_stride(operand: PlacedOperand, decode: Decode) -> int:
    return round_up(decode.in_kernel.format.element.bytes_for(operand.k), 16)


def counter_bytes(problem: Problem) -> int:
    """The most workspace that counting the converted rows takes."""
    return round_up(4 * (1 + ceil_div(problem.m, COUNTED_ROWS) + ceil_div(problem.n, COUNTED_ROWS)), SCRATCH_ALIGN)


def rewrites(problem: Problem, decodes: Decodes, *, aligns: bool) -> dict[str, Rewrite]:
    """The operands that are converted first, and with `aligns`, those that are copied for their alignment."""
    found = {}
    for name, operand in problem.operands.items():
        decode = decodes[name]
        if decode.site == "pass" or (aligns and needs_aligning(operand)):
            written = decode.in_kernel.format.element.bytes_for(operand.k)
            workspace = sum(round_up(size, SCRATCH_ALIGN) for size in _output_bytes(problem, operand, decode).values())
            found[name] = Rewrite(operand.batch * operand.rows, operand.row_bytes + written, workspace)
    return found


def _as_written(problem: Problem, name: str, decode: Decode, outputs: Mapping[str, Pointer]) -> PlacedOperand:
    operand = problem.operands[name]
    format, stride = decode.in_kernel.format, _row_stride(operand, decode)
    operand = replace(operand, format=format, data=View(outputs["to"].to("const u8"), operand.rows * stride, stride))
    if decode.scaling == "row":
        factors = View(outputs["factors"], operand.rows * (shifted_matrices(problem, operand) > 1), 1)
        return replace(operand, scale=factors, scale_layout="plain")
    return operand if format.scale else replace(operand, scale=ABSENT, zero_point=ABSENT, scale_layout="plain")


def _as_passed_over(problem: Problem, decodes: Decodes) -> Problem:
    """Groups along K matter only to a shift, and to scales that are swizzled group by group."""
    passed = [(problem.operands[name], each) for name, each in decodes.items() if each.site == "pass"]
    if problem.grouping != "k" or any(operand.swizzled or isinstance(each, Shift) for operand, each in passed):
        return problem
    return replace(problem, grouping="batch", groups=1)


def _allocate(program: Program, problem: Problem, decodes: Decodes) -> tuple[Problem, dict[str, dict[str, Pointer]]]:
    """The problem with its converted operands, and what is written for each of them."""
    outputs, written = {}, problem.operands
    for name in (name for name in problem.operands if decodes[name].site == "pass"):
        sizes = _output_bytes(problem, problem.operands[name], decodes[name])
        outputs[name] = {key: program.scratch(size).to(_CTYPES[key]) for key, size in sizes.items()}
        written[name] = _as_written(problem, name, decodes[name], outputs[name])
    return replace(problem, a=written["a"], w=written["w"]) if outputs else problem, outputs


def _operand_args(seen_as: KernelOperand, stored: PlacedOperand, outputs: Mapping[str, Pointer]) -> dict[str, Argument]:
    written = {f"{seen_as.name}_{key}": pointer for key, pointer in outputs.items()}
    return seen_as.data_args(stored) | seen_as.scale_args(stored) | written


def _in_matmul(
    problem: Problem, decodes: Decodes, outputs: Mapping[str, Mapping[str, Pointer]]
) -> tuple[Conversion, dict[str, Argument]]:
    """The matmul sees each of these operands twice: as converted, and under another name as stored."""
    renamed = {name: replace(KernelOperand.of(problem, name, decodes[name]), name=f"{name}_stored") for name in outputs}
    args: dict[str, Argument] = {}
    for name, each in renamed.items():
        args |= _operand_args(each, problem.operands[name], outputs[name])
    return Conversion(tuple(renamed.values()), problem.grouping, OVERLAPPED_LOADS), args


def leave_to_matmul(program: Program, problem: Problem, decodes: Decodes) -> Converted:
    """No launch: the matmul converts all rows itself."""
    written, outputs = _allocate(program, problem, decodes)
    rest, args = _in_matmul(problem, decodes, outputs)
    args |= {f"{name}_stored_rows": each.batch * each.rows for name, each in problem.operands.items()}
    return Converted(written, rest, args)


def convert(
    program: Program, problem: Problem, decodes: Decodes, ahead: Mapping[str, int] | None = None, **marks: Argument
) -> Converted:
    """One launch for the operands whose decode asks for a pass. A shift that marks rows needs the `marks`.

    With `ahead`, the pass does only that many rows of each operand. That is for single matrices with K above 0.
    """
    written, outputs = _allocate(program, problem, decodes)
    if not outputs:
        return Converted(problem)
    stored, seen = {name: problem.operands[name] for name in outputs}, _as_passed_over(problem, decodes)
    conversion = Conversion(tuple(KernelOperand.of(seen, name, decodes[name]) for name in stored), seen.grouping)
    counts = {name: ceil_div(operand.rows, COUNTED_ROWS) for name, operand in stored.items()}
    counter_count = 0 if ahead is None else 1 + sum(counts.values())
    counters = (program.scratch(4 * counter_count) if counter_count else NULL).to("u32")

    args: dict[str, Argument] = {**group_args(seen), "counters": counters, "counter_count": counter_count, **marks}
    blocks, done = 0, {}
    for each in conversion.operands:
        name, rows = each.name, stored[each.name].rows
        done[name] = stored[name].batch * rows if ahead is None else min(round_up(ahead[name], COUNTED_ROWS), rows)
        args |= _operand_args(each, stored[name], outputs[name]) | {f"{name}_first_block": blocks}
        blocks += ceil_div(done[name] * conversion.row_pieces(problem.k), WARPS)
    if blocks:
        program.launch(conversion.label, "gemm/passes/convert.cu.j2", conversion, args, grid=blocks, threads=THREADS)
    if ahead is None:
        return Converted(written)

    rest, rest_args = _in_matmul(problem, decodes, outputs)
    rest_args["claimed"], next_counts = counters, counters + 4
    for name in stored:
        rest_args |= {f"{name}_stored_done": done[name], f"{name}_stored_counts": next_counts}
        next_counts += 4 * counts[name]
    return Converted(written, rest, rest_args)
