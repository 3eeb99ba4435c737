"""Hopper's matmul families. All end in one kernel; they differ in how operands reach it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.families.mma.family import redo_marked
from mxgen.plan.gemm.families.wgmma import overlap, routes
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.families.wgmma.cycles import iteration_cycles, tile_cycles
from mxgen.plan.gemm.families.wgmma.kernel import WgmmaKernel, plan_kernel
from mxgen.plan.gemm.passes.align import align_operands
from mxgen.plan.gemm.passes.convert import Converted, convert, counter_bytes, rewrites
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes, Signature
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.plan.gemm.tensor_maps import operand_map, output_map
from mxgen.plan.program import Program
from mxgen.targets import Machine

STRADDLING_TRAFFIC = 1.6  # rows that do not start on a line of L2 touch two for each box
PREFETCH_K = 1024  # of the weights, at small M; more gets in the way of the kernel before


@dataclass(frozen=True)
class WgmmaFamily:
    name: str
    choose_decodes: Callable[[Problem], Decodes | None]  # None for operands that it does not take
    offer: Callable[[routes.MakeConfig, Problem, Decodes, bool], Iterator[WgmmaConfig]]
    config_type = WgmmaConfig

    def serves(self, problem: Problem, machine: Machine) -> bool:
        return machine.target.wgmma and problem.grouping != "k" and self.choose_decodes(problem) is not None

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[WgmmaConfig]:
        offered = list(self.offer(functools.partial(WgmmaConfig, self.name), problem, self._decodes(problem), wide))
        yield from (replace(config, stream_k=False) for config in offered)
        if problem.grouping == "batch" and not problem.batch_invariant:
            yield from (replace(config, split_k=1) for config in offered if config.stream_k)

    def misfit(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> str | None:
        return self._kernel(problem, machine, config).misfit

    def cost(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> Cost | None:
        if config.overlap and not overlap.keeps_pace(problem, machine, config):
            return None
        kernel, decodes = self._kernel(problem, machine, config), self._decodes(problem)
        passes = rewrites(problem, decodes, aligns=True)
        pass_bytes = sum(each.traffic for each in passes.values())
        workspace_bytes = sum(each.workspace_bytes for each in passes.values())
        if config.overlap:
            pass_bytes -= overlap.hidden_traffic(problem, machine, config, passes)
            workspace_bytes += counter_bytes(problem)
        straddles = decodes["w"].site != "pass" and problem.w.data.row_stride % 128
        return Cost(
            iteration_cycles(problem, kernel),
            tile_cycles(problem, kernel),
            a_bits=kernel.signature.a.format.element.bits,
            w_bits=kernel.signature.w.format.element.bits,
            traffic=STRADDLING_TRAFFIC if straddles else 1.0,
            passes=len(passes),
            pass_bytes=pass_bytes,
            workspace_bytes=workspace_bytes,
            copies_weights="w" in passes,
        )

    def emit(self, program: Program, problem: Problem, config: WgmmaConfig) -> None:
        config = replace(config, overlap=config.overlap and problem.groups == 1 and problem.k > 0)
        ahead = overlap.first_rows(problem, program.machine, config) if config.overlap else None
        converted = convert(program, problem, self._decodes(problem), ahead)
        kernel = replace(self._kernel(problem, program.machine, config), overlapped=converted.rest)
        _launch(program, converted, kernel, config)
        if converted.marks:
            redo_marked(program, problem, converted.marks)

    def _decodes(self, problem: Problem) -> Decodes:
        decodes = self.choose_decodes(problem)
        assert decodes is not None, f"{self.name} does not serve these formats"
        return decodes

    def _kernel(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> WgmmaKernel:
        signature = Signature.of(problem, self._decodes(problem))
        fast_accum = problem.precision != "exact" and signature.a.decode.to.bits == 8
        # Families may arrive at the same kernel, and so may any number of splits.
        return plan_kernel(signature, replace(config, family="", split_k=1), fast_accum, machine.target.shared_bytes)


def _launch(program: Program, converted: Converted, kernel: WgmmaKernel, config: WgmmaConfig) -> None:
    problem = align_operands(program, converted.problem)
    args = kernel.signature.args(problem, config) | dict(converted.rest_args)
    for staged in kernel.stage.operands:
        name, placed = staged.operand.name, problem.operands[staged.operand.name]
        has_whole_box = placed.rows >= staged.box_rows or not staged.has_edge
        args[f"{name}_map"] = operand_map(placed, staged.span, staged.box_rows if has_whole_box else 0)
        if staged.has_edge:
            args[f"{name}_edge_map"] = operand_map(placed, staged.span, placed.rows % staged.box_rows)
    box_columns = kernel.output.span * 8 // problem.out.number.bits
    args["out_map"] = out_map = output_map(problem, config.split_k, box_columns, kernel.output.m)
    args["out_has_map"] = int(bool(out_map.base))
    args["prefetch_k"] = PREFETCH_K if problem.m <= 64 and config.split_k == 1 else 0
    clusters = min(config.work_items(problem), max(1, program.machine.sms // config.cluster))
    if config.stream_k:
        stream = StreamK.of(problem, program.machine, config)
        args, clusters = args | stream.args(program), stream.clusters
    program.launch(
        kernel.name,
        "gemm/wgmma/kernel.cu.j2",
        kernel,
        args,
        grid=clusters * config.cluster,
        threads=kernel.threads,
        shared=kernel.shared,
        cluster=config.cluster,
    )


WGMMA_FAMILIES = (
    WgmmaFamily("wgmma", routes.direct_decodes, routes.direct_configs),
    WgmmaFamily("wgmma_packed", routes.packed_decodes, routes.packed_configs),
    WgmmaFamily("wgmma_decoded", routes.decoded_decodes, routes.decoded_configs),
    WgmmaFamily("wgmma_shifted", routes.shifted_decodes, routes.shifted_configs),
)
