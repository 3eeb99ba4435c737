"""A matmul whose A is a stack taken as one tall matrix, though its scales were swizzled matrix by matrix."""

from __future__ import annotations

from dataclasses import replace

from mxgen.formats import swizzled_size
from mxgen.plan.cast.swizzle import PlainScales, add_swizzle
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import add_gemm
from mxgen.plan.placement import View
from mxgen.plan.program import Program
from mxgen.targets import Machine


def plan_restacked(problem: Problem, machine: Machine, config: Config, matrices: int) -> Program:
    """The scales of each of the `matrices` end in rows of padding, so they are first made plain and swizzled again."""
    program, a = Program(machine), problem.a
    rows, columns = a.rows // matrices, a.scale_columns
    tall = PlainScales.scratch(program, a.rows, columns)
    stack = PlainScales(replace(tall.view, batch_stride=rows * columns), matrices, rows, columns)
    swizzled = program.scratch(swizzled_size(a.rows, columns))
    add_swizzle(program, stack, a.scale.pointer, inverse=True)
    add_swizzle(program, tall, swizzled)
    add_gemm(program, replace(problem, a=replace(a, scale=View(swizzled))), config)
    return program
