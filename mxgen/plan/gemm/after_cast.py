"""A cast and the matmul that reads it, as one program. The cast's result lies in the workspace."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from mxgen.plan.cast.problem import Cast
from mxgen.plan.cast.quantize import add_quantize, can_write_in
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import add_gemm
from mxgen.plan.k_order import KOrder
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Program
from mxgen.targets import Machine


@dataclass(frozen=True)
class CastAndMatmul:
    """Each as it would be on its own. The A of `matmul` is laid out as the result of `cast`."""

    cast: Cast
    matmul: Problem

    def with_rows(self, rows: int) -> CastAndMatmul:
        return CastAndMatmul(self.cast.with_rows(rows), self.matmul.with_rows(rows))


def _order_to_write(both: CastAndMatmul, machine: Machine, config: Config) -> KOrder | None:
    """The order of K that the matmul wants, if the cast can save it the pass that reorders."""
    decode = FAMILIES[config.family].decodes(both.matmul, machine, config)["a"]
    order = decode.k_order
    return order if order and decode.site != "pass" and can_write_in(order, both.cast) else None


def plan_after_cast(both: CastAndMatmul, cast_machine: Machine, machine: Machine, config: Config) -> Program:
    program, result, pointers = Program(machine), both.cast.result, {}
    order = _order_to_write(both, machine, config)
    codes = replace(result.matrix, k_order=order)
    for plane, view in result.matrix.planes().items():
        written = view.pointer and (plane != "global_scale" or result.derive)
        nbytes = codes.nbytes if plane == "data" else view.pointer.reach
        pointers[plane] = program.scratch(nbytes) if written else view.pointer

    def moved(operand: PlacedOperand) -> PlacedOperand:
        views: dict[str, Any] = {name: replace(view, pointer=pointers[name]) for name, view in operand.planes().items()}
        if order:
            views["data"] = View(pointers["data"], 0, codes.row_bytes)
        return replace(operand, k_order=order, **views)

    add_quantize(program, replace(both.cast, result=replace(result, matrix=moved(result.matrix))), cast_machine)
    add_gemm(program, replace(both.matmul, a=moved(both.matmul.a)), config)
    return program
