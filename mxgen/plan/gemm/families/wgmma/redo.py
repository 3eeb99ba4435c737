"""Rows that a shift could not keep exact: their marks, and the 16-bit kernel that computes their tiles again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mxgen.formats import ceil_div
from mxgen.plan.gemm.decode import Shift
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.passes.convert import shifted_matrices
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes
from mxgen.plan.program import Argument, Pointer, Program

STATE_BYTES = 16  # the `RedoState` of gemm/wgmma/redo
SAVED_PERCENT = 45  # of the 16-bit kernel's time, that the FP8 kernel is taken to save


def marked_operands(decodes: Decodes) -> tuple[str, ...]:
    return tuple(name for name, each in decodes.items() if isinstance(each, Shift) and each.marks_rows)


def configs(family: str, first: WgmmaConfig) -> Iterator[WgmmaConfig]:
    """For the kernel that follows an FP8 kernel with the config `first`, the best first. Their clusters share W."""
    if first.m * first.n <= 128 * 128:
        yield WgmmaConfig(family, 128, 128, 64, cluster_m=2, ping_pong=True)
    yield from (WgmmaConfig(family, 128, n, 64, cluster_m=2) for n in (256, 128))


@dataclass(frozen=True)
class Marks:
    """The part of the workspace that all three launches use."""

    state: Pointer
    rows: dict[str, Pointer]  # a byte for each row, which is 1 where the row lost bits
    redone: Pointer  # a byte for each tile of the 16-bit kernel
    tiles: int
    wave: int  # of those tiles

    @classmethod
    def allocate(cls, program: Program, problem: Problem, names: tuple[str, ...], config: WgmmaConfig) -> Marks:
        """`config` is the 16-bit kernel's."""
        state, tiles = program.scratch(STATE_BYTES), config.work_items(problem)
        rows = {name: program.scratch(_count(problem, name)).to("u8") for name in names}
        wave = max(1, program.machine.sms // config.cluster)
        return cls(state.to("u32"), rows, program.scratch(tiles).to("u8"), tiles, wave)

    def pass_args(self) -> dict[str, Argument]:
        return {"alarm": self.state, **self._row_args()}

    def fp8_args(self, problem: Problem) -> dict[str, Argument]:
        waves = ceil_div(self.tiles, self.wave)
        most = self.tiles if problem.batch_invariant else waves * SAVED_PERCENT // 100 * self.wave
        args = self._matmul_args() | {"most_redone": most}
        return args | {f"{name}_marks_count": _count(problem, name) for name in self.rows}

    def redo_args(self, problem: Problem) -> dict[str, Argument]:
        args = self._matmul_args() | {"redone": self.redone}
        for name in self.rows:
            operand = problem.operands[name]
            args[f"{name}_marks_batch_stride"] = operand.rows * (shifted_matrices(problem, operand) > 1)
        return args

    def _matmul_args(self) -> dict[str, Argument]:
        return {"redo_state": self.state, "redo_tiles": self.tiles, **self._row_args()}

    def _row_args(self) -> dict[str, Argument]:
        return {f"{name}_marks": marks for name, marks in self.rows.items()}


def _count(problem: Problem, name: str) -> int:
    operand = problem.operands[name]
    return shifted_matrices(problem, operand) * operand.rows
