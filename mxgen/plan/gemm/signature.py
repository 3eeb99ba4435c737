"""What every matmul kernel shares: the compile-time recipe and the run-time arguments of templates/gemm."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import BF16, E8M0, FP32, WIDE, Format, Number, ceil_div
from mxgen.plan.gemm.config import Tiling
from mxgen.plan.gemm.problem import Grouping, Problem
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Argument, Long


@dataclass(frozen=True)
class Side:
    """One operand, as a template sees it."""

    name: str  # a or w, with a suffix in a kernel that sees two forms of it
    format: Format
    swizzled: bool
    cut: str  # the axis of this operand that the offsets cut: "rows", "k" or ""

    @property
    def axis(self) -> str:
        return "m" if self.name[0] == "a" else "n"

    @property
    def label(self) -> str:
        return self.format.name + "_swizzled" * self.swizzled


@dataclass(frozen=True)
class Recipe:
    a: Side
    w: Side
    out: Number
    grouping: Grouping

    @classmethod
    def of(cls, problem: Problem) -> Recipe:
        def side(name: str, matrix: PlacedOperand, axis: str) -> Side:
            return Side(name, matrix.format, matrix.swizzled, {axis: "rows", "k": "k"}.get(problem.grouping, ""))

        return cls(side("a", problem.a, "m"), side("w", problem.w, "n"), problem.out.number, problem.grouping)

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.a, self.w

    @property
    def label(self) -> str:
        operands = self.a.label if self.a.label == self.w.label else f"{self.a.label}_by_{self.w.label}"
        return f"{operands}_to_{self.out.name}" + f"_grouped_{self.grouping}" * (self.grouping != "batch")


def wide_type(problem: Problem) -> Number | None:
    """The 16-bit type that holds both operands' elements."""
    unscaled = {matrix.format.element for matrix in (problem.a, problem.w) if matrix.format.scale is None}
    return None if len(unscaled) > 1 else unscaled.pop() if unscaled else BF16


def folds_into(format: Format, wide: Number) -> bool:
    """Whether element times scale is exact in `wide`, so that the scale can be applied before the tensor cores."""
    element, scale = format.element, format.scale
    if scale is None or scale == FP32 or not format.scaled_along_k:
        return False
    if scale == E8M0:
        return wide.exponent_bits == scale.exponent_bits
    return (
        element.mantissa_bits + scale.mantissa_bits + 1 <= wide.mantissa_bits
        and element.max * scale.max <= wide.max
        and element.tiny_exponent + scale.tiny_exponent >= wide.tiny_exponent
    )


def lag(format: Format) -> int:
    """Binades by which folded values may come out too small, which saves a multiply. The epilogue makes up for it."""
    element, scale = format.element, format.scale
    return scale.emax - element.bias if scale and scale != E8M0 and element.specials == "none" else 0


def group_args(problem: Problem) -> dict[str, Argument]:
    """For gemm/groups."""
    args: dict[str, Argument] = {"m": problem.m, "n": problem.n, "k": problem.k, "groups": problem.groups}
    if problem.grouping != "batch":
        args["offsets"] = problem.offsets.to("const int")
    return args


def schedule_args(problem: Problem, tiling: Tiling) -> dict[str, Argument]:
    """For gemm/scheduler."""
    return group_args(problem) | {
        "splits": tiling.splits,
        "k_per_split": ceil_div(ceil_div(problem.k, tiling.k), tiling.splits) * tiling.k,
    }


def data_args(side: Side, matrix: PlacedOperand) -> dict[str, Argument]:
    """For `<side>_row` of operand/address. Kernels that read through tensor maps do without."""
    return {
        f"{side.name}_data": matrix.data.pointer,
        f"{side.name}_row_stride": Long(matrix.data.row_stride),
        f"{side.name}_batch_stride": Long(matrix.data.batch_stride * (matrix.batch > 1)),
        f"{side.name}_aligned": int(matrix.aligned),
    }


def scale_args(side: Side, matrix: PlacedOperand) -> dict[str, Argument]:
    """For the scale and factor functions of operand/address."""
    args: dict[str, Argument] = {}
    scale = side.format.scale
    if scale is not None:
        batch, row, column = matrix.scale.batch_stride, matrix.scale.row_stride, matrix.scale.column_stride
        args["scale"] = matrix.scale.pointer.to("const u8" if scale.bits == 8 else "const u32")
        args["scale_batch_stride"] = Long(batch)
        if not side.swizzled:
            args |= {"scale_row_stride": Long(row), "scale_column_stride": Long(column)}
        elif side.cut:
            args["scale_bytes"] = Long(matrix.scale.pointer.reach)
        if scale.bits == 8 and side.format.scaled_along_k:
            whole_words = side.swizzled or (column == 1 and matrix.scale_columns % 4 == 0 and side.cut != "k")
            args["scale_in_words"] = int(whole_words and matrix.scale.pointer.aligned(4, batch, row))
    args["global"] = matrix.global_scale.pointer.to("const float")
    args["global_batch_stride"], args["global_row_stride"] = (
        Long(matrix.global_scale.batch_stride),
        Long(matrix.global_scale.row_stride),
    )
    return {f"{side.name}_{key}": value for key, value in args.items()}


def output_args(problem: Problem) -> dict[str, Argument]:
    """For epilogue/epilogue."""
    out, bias = problem.out, problem.bias
    args: dict[str, Argument] = {
        "out": out.data.to(f"u{out.number.bits}"),
        "out_row_stride": Long(out.row_stride),
        "out_batch_stride": Long(out.batch_stride),
        "bias": bias.data.to("const void"),
        "bias_batch_stride": Long(bias.batch_stride),
        "bias_type": list(WIDE).index(bias.number.name),
    }
    if out.number.bits == 8:
        args["out_divisor"] = problem.out_divisor.to("const float")
    return args


def matmul_args(problem: Problem, tiling: Tiling) -> dict[str, Argument]:
    """Everything but the operands' data."""
    recipe = Recipe.of(problem)
    scales = scale_args(recipe.a, problem.a) | scale_args(recipe.w, problem.w)
    return schedule_args(problem, tiling) | scales | output_args(problem)
