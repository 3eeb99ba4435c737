"""What every matmul kernel is told: its operands and epilogue at compile time, and their arguments at run time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from mxgen.formats import Format, ceil_div
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.decode import Decode
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.problem import Grouping, Problem
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Argument, Constant, DerivedConstant, Long

Decodes = Mapping[str, Decode]
"""For "a" and for "w"."""

ROW_AXES = {"a": "m", "w": "n"}


@dataclass(frozen=True)
class KernelOperand:
    """What a kernel's source knows of an operand."""

    name: str  # starts the names of its arguments and functions
    axis: str  # of the output, that its rows give
    decode: Decode
    scale_layout: str
    cut: str  # the axis of this operand that the offsets cut: "rows", "k" or ""

    @classmethod
    def of(cls, problem: Problem, name: str, decode: Decode) -> KernelOperand:
        layout = problem.operands[name].scale_layout if decode.format.scaled_along_k else "plain"
        cut = {ROW_AXES[name]: "rows", "k": "k"}.get(problem.grouping, "")
        return cls(name, ROW_AXES[name], decode, layout, cut)

    @property
    def format(self) -> Format:
        return self.decode.format

    @property
    def swizzled(self) -> bool:
        return self.scale_layout == "swizzled"

    @property
    def swizzled_by_group(self) -> bool:
        """Then the offsets say where a scale lies, and each read is checked against the end of the scales."""
        return self.swizzled and bool(self.cut)

    @property
    def code_bits(self) -> int:
        """Of `<name>_scale_code` in operand/address: a scale's own, and as many again for a zero point above them."""
        assert self.format.scale is not None
        return self.format.scale.bits * (1 + self.format.zero_point)

    @property
    def code_type(self) -> str:
        """That holds one of those in registers."""
        return f"u{max(self.code_bits, 32)}"

    @property
    def label(self) -> str:
        order = f"_{self.decode.k_order.name}" if self.decode.k_order and self.name == "a" else ""
        return self.format.label + "_swizzled" * self.swizzled + order

    def data_args(self, placed: PlacedOperand) -> dict[str, Argument]:
        """For `<name>_row` of operand/address. Kernels that read through tensor maps do without."""
        return {
            f"{self.name}_data": placed.data.pointer,
            f"{self.name}_row_stride": Long(placed.data.row_stride),
            f"{self.name}_batch_stride": Long(placed.data.batch_stride * (placed.batch > 1)),
            f"{self.name}_aligned": int(placed.aligned),
        }

    def scale_args(self, placed: PlacedOperand) -> dict[str, Argument]:
        """For the scale and factor functions of operand/address."""
        args: dict[str, Argument] = {}
        number, scale, outer = self.format.scale, placed.scale, placed.global_scale
        if number is not None:
            args["scale"] = scale.pointer.to(f"const u{number.bits}")
            args["scale_batch_stride"] = Long(scale.batch_stride)
            across = scale.column_stride * (placed.format.group_k == self.format.group_k)  # see ROW_AS_GROUPS
            if not self.swizzled:
                args |= {"scale_row_stride": Long(scale.row_stride), "scale_column_stride": Long(across)}
            elif self.cut:
                args["scale_bytes"] = Long(scale.pointer.reach)
            if self.code_bits < 32 and self.format.scaled_along_k:
                whole_words = placed.scale_columns % (32 // number.bits) == 0
                rows_of_words = scale.column_stride == 1 and whole_words and self.cut != "k"
                aligned = scale.pointer.aligned(4, *map(number.bytes_for, (scale.batch_stride, scale.row_stride)))
                args["scale_in_words"] = int((self.swizzled or rows_of_words) and aligned)
        args |= placed.zero_point_args() if self.format.zero_point else {}
        args["global"] = outer.pointer.to("const float")
        args |= {"global_batch_stride": Long(outer.batch_stride), "global_row_stride": Long(outer.row_stride)}
        return {f"{self.name}_{key}": value for key, value in args.items()}


@dataclass(frozen=True)
class Signature:
    """What a matmul kernel computes, whatever its family and config."""

    a: KernelOperand
    w: KernelOperand
    epilogue: Epilogue
    grouping: Grouping

    @classmethod
    def of(cls, problem: Problem, decodes: Decodes) -> Signature:
        """Of the kernel that follows the passes which `decodes` ask for."""
        a, w = (KernelOperand.of(problem, name, decodes[name].in_kernel) for name in ROW_AXES)
        deferred = a.decode.deferred_exponent + w.decode.deferred_exponent
        return cls(a, w, Epilogue.of(problem, deferred_exponent=deferred), problem.grouping)

    @property
    def operands(self) -> tuple[KernelOperand, KernelOperand]:
        return self.a, self.w

    @property
    def label(self) -> str:
        operands = self.a.label if self.a.label == self.w.label else f"{self.a.label}_by_{self.w.label}"
        return f"{operands}_{self.epilogue.label}{grouping_label(self.grouping)}"

    def args(self, problem: Problem, config: Config) -> dict[str, Argument]:
        """For gemm/scheduler, the operands' scales and the epilogue: everything but the operands' data."""
        k_per_split = ceil_div(ceil_div(problem.k, config.k), config.split_k) * config.k
        schedule = group_args(problem) | {"split_k": config.split_k, "k_per_split": k_per_split}
        if "k" in problem.constants and config.split_k == 1:  # so that the main loop's length is known too
            schedule |= {"split_k": DerivedConstant(1), "k_per_split": DerivedConstant(k_per_split)}
        return schedule | self.a.scale_args(problem.a) | self.w.scale_args(problem.w) | self.epilogue.args(problem)


def grouping_label(grouping: Grouping) -> str:
    return f"_grouped_{grouping}" * (grouping != "batch")


def group_args(problem: Problem) -> dict[str, Argument]:
    """For gemm/groups."""
    args: dict[str, Argument] = {"m": problem.m, "n": problem.n, "k": problem.k, "groups": problem.groups}
    args |= {axis: Constant(getattr(problem, axis)) for axis in problem.constants}
    if problem.grouping != "batch":
        args["offsets"] = problem.offsets.to("const int")
    return args
