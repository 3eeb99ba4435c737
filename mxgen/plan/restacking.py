"""A matmul whose A is a stack taken as one tall matrix, though its scales were swizzled matrix by matrix."""

from __future__ import annotations

from dataclasses import replace

from mxgen.plan.cast.swizzle import add_join
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import add_gemm
from mxgen.plan.placement import View
from mxgen.plan.program import Program
from mxgen.targets import Machine


def plan_restacked(problem: Problem, machine: Machine, config: Config, matrices: int) -> Program:
    program, a = Program(machine), problem.a
    swizzled = add_join(program, a.scale.pointer, matrices, a.rows // matrices, a.scale_columns)
    add_gemm(program, replace(problem, a=replace(a, scale=View(swizzled))), config)
    return program
