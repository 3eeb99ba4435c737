"""Hopper's matmul families. All end in one kernel; they differ in how operands reach it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.families.wgmma import overlap, redo, routes
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.families.wgmma.cycles import iteration_cycles, slowdown, tile_cycles, typical_rows
from mxgen.plan.gemm.families.wgmma.kernel import WgmmaKernel, plan_kernel
from mxgen.plan.gemm.families.wgmma.output import OutputChunks
from mxgen.plan.gemm.passes.align import align
from mxgen.plan.gemm.passes.convert import Converted, convert, counter_bytes, leave_to_matmul, rewrites
from mxgen.plan.gemm.problem import Output, Problem
from mxgen.plan.gemm.signature import Decodes, Signature
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.plan.gemm.tensor_maps import operand_map, output_map
from mxgen.plan.placement import ABSENT, PlacedOperand
from mxgen.plan.program import Argument, Long, Program
from mxgen.plan.ranges import range_end
from mxgen.targets import Machine

STRADDLING_TRAFFIC = 1.6  # rows that do not start on a line of L2 touch two for each box
PREFETCH_K = 1024  # of the weights, at small M; more gets in the way of the kernel before
FEW_ALONG_K = 64  # rows of A. Where offsets cut K, no family here reads packed operands, so more are worth a pass


@dataclass(frozen=True)
class WgmmaFamily:
    name: str
    choose_decodes: Callable[[Problem], Decodes | None]  # None for operands that it does not take
    offer: Callable[[routes.MakeConfig, Problem, Decodes, bool], Iterator[WgmmaConfig]]
    _routes: dict[object, Decodes | None] = field(default_factory=dict, compare=False, repr=False)
    config_type = WgmmaConfig
    orders_output = True

    def serves(self, problem: Problem, machine: Machine) -> bool:
        if not machine.target.wgmma or (decodes := self._route(problem)) is None:
            return False
        return problem.grouping != "k" or decodes["w"].site != "registers"

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[WgmmaConfig]:
        offered = list(self.offer(functools.partial(WgmmaConfig, self.name), problem, self._decodes(problem), wide))
        yield from (replace(config, stream_k=False) for config in offered)
        if problem.grouping == "batch" and not problem.batch_invariant:
            yield from (config.unsplit for config in offered if config.stream_k)

    def decodes(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> Decodes:
        return self._decodes(problem)

    def misfit(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> str | None:
        kernel = self._kernel(problem, machine, config)
        scales = kernel.stage.w.scales
        if scales and scales.gate == "halves" and problem.out_columns % scales.rows_per_scale:
            return "the rows of up must start with a block of scales"
        marks = redo.marked_operands(self._decodes(problem))
        if marks and (reason := _redo_misfit(problem, machine, config)):
            return reason
        if problem.out_order and (marks or (not problem.quantized and problem.out_columns % problem.out_order.span)):
            return "it cannot write these outputs in another order"
        return kernel.misfit

    def cost(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> Cost | None:
        if config.overlap and not (problem.pinned("overlap") or overlap.keeps_pace(problem, machine, config)):
            return None
        kernel, decodes = self._kernel(problem, machine, config), self._decodes(problem)
        passes = rewrites(problem, decodes, aligns=True)
        if kernel.stage.w.in_pieces:
            del passes["w"]
        pass_bytes = sum(each.traffic for each in passes.values())
        workspace_bytes = sum(each.workspace_bytes for each in passes.values())
        if config.overlap:
            pass_bytes -= overlap.hidden_traffic(problem, machine, config, passes)
            workspace_bytes += counter_bytes(problem)
        reorders = problem.a.k_order != decodes["a"].k_order
        reordered_bytes = reorders * problem.a.batch * problem.m * decodes["a"].to.bytes_for(problem.k)
        straddles = decodes["w"].site != "pass" and problem.w.data.row_stride % 128
        return Cost(
            iteration_cycles(problem, kernel) * slowdown(machine, kernel),
            tile_cycles(problem, kernel),
            a_bits=kernel.signature.a.format.element.bits,
            w_bits=kernel.signature.w.format.element.bits,
            traffic=STRADDLING_TRAFFIC if straddles else 1.0,
            rows=typical_rows(problem, kernel),
            passes=len(passes) + reorders,
            pass_bytes=pass_bytes + 2 * reordered_bytes,
            workspace_bytes=workspace_bytes + reordered_bytes,
            copies_weights="w" in passes and not (problem.grouping == "k" and problem.m > FEW_ALONG_K),
        )

    def emit(self, program: Program, problem: Problem, config: WgmmaConfig) -> None:
        if marked := redo.marked_operands(self._decodes(problem)):
            return self._emit_with_redo(program, problem, config, marked)
        config = replace(config, overlap=config.overlap and problem.groups == 1 and problem.k > 0)
        ahead = overlap.first_rows(problem, program.machine, config) if config.overlap else None
        converted = convert(program, problem, self._decodes(problem), ahead)
        kernel = replace(self._kernel(problem, program.machine, config), overlapped=converted.rest)
        _launch(program, converted, kernel, config)

    def _emit_with_redo(self, program: Program, problem: Problem, config: WgmmaConfig, names: tuple[str, ...]) -> None:
        """The decoded operands take the place of the shifted ones in the workspace."""

        def kernel(family: WgmmaFamily, config: WgmmaConfig) -> WgmmaKernel:
            plain = family._kernel(problem, program.machine, config)
            return replace(plain, marked=tuple(each for each in plain.signature.operands if each.name in names))

        second = _redo_config(problem, program.machine, config)
        assert second is not None
        marks = redo.Marks.allocate(program, problem, names, second)
        start = program.workspace_bytes
        shifted = convert(program, problem, self._decodes(problem), None, **marks.pass_args())
        _launch(program, shifted, kernel(self, config), config, **marks.fp8_args(problem))
        end, program.workspace_bytes = program.workspace_bytes, start
        decoded = leave_to_matmul(program, problem, WGMMA_DECODED._decodes(problem))
        redoing = replace(kernel(WGMMA_DECODED, second), redoes=decoded.rest, only_marked=problem.batch_invariant)
        _launch(program, decoded, redoing, second, **marks.redo_args(problem))
        program.workspace_bytes = max(program.workspace_bytes, end)

    def _route(self, problem: Problem) -> Decodes | None:
        """Planning asks this many times, and sizes do not count."""
        key = problem.a.format, problem.w.format, problem.precision, problem.grouping, problem.batch_invariant
        if key not in self._routes:
            self._routes[key] = self.choose_decodes(problem)
        return self._routes[key]

    def _decodes(self, problem: Problem) -> Decodes:
        decodes = problem.once(self.name, lambda: self._route(problem))
        assert decodes is not None, f"{self.name} does not serve these formats"
        return decodes

    def _kernel(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> WgmmaKernel:
        return problem.once((self.name, machine, config), lambda: self._planned_kernel(problem, machine, config))

    def _planned_kernel(self, problem: Problem, machine: Machine, config: WgmmaConfig) -> WgmmaKernel:
        signature = problem.once((self.name, Signature), lambda: Signature.of(problem, self._decodes(problem)))
        fast_accum = problem.precision != "exact" and signature.a.decode.to.bits == 8
        # Families may arrive at the same kernel, and so may any number of splits.
        shape, staged = replace(config, family="", split_k=1), next(iter(_stageable_inputs(problem, signature)), "")
        plan = functools.partial(
            plan_kernel, signature, shape, fast_accum, machine.target.shared_bytes, staged, _has_scale_tiles(problem)
        )
        kernel = plan(routes.reads_in_pieces(problem, signature.w.decode))
        return plan(False) if kernel.stage.w.in_pieces and kernel.misfit else kernel  # then a pass aligns the rows


def _redo_config(problem: Problem, machine: Machine, first: WgmmaConfig) -> WgmmaConfig | None:
    offered = (replace(each, split_k=first.split_k) for each in redo.configs(WGMMA_DECODED.name, first))
    return next((each for each in offered if not WGMMA_DECODED.misfit(problem, machine, each)), None)


def _redo_misfit(problem: Problem, machine: Machine, config: WgmmaConfig) -> str | None:
    if problem.in_place:
        return "marked rows are computed again, and would find their input overwritten"
    if problem.batch_invariant and (problem.gated or problem.quantized):
        return "with batch_invariant, it computes single outputs again, which a gate or a cast would join to others"
    if config.overlap:
        return "all rows must be marked before it starts"
    return None if _redo_config(problem, machine, config) else "no 16-bit kernel fits, to compute marked rows again"


def _has_scale_tiles(problem: Problem) -> bool:
    """Whether W's swizzled scales can be copied as they lie: they are aligned, and gate and up each start a tile."""
    w = problem.w
    in_step = problem.interleaved or not problem.gated or problem.out_columns % 128 == 0
    return w.swizzled and in_step and w.scale.pointer.aligned(16, w.scale.batch_stride)


def _stageable_inputs(problem: Problem, signature: Signature) -> dict[str, Output]:
    """The epilogue's inputs that TMA can read as it writes the output. In place, it must not read another group's."""
    if problem.quantized or problem.grouping == "n" or (problem.in_place and problem.grouping == "m"):
        return {}
    found = {}
    for seen, given in zip(signature.epilogue.inputs, problem.inputs, strict=False):
        view = given.view
        repeats = (problem.m > 1 and not view.row_stride) or (problem.out_matrices > 1 and not view.batch_stride)
        like_output = Output(given.number, view.pointer, view.row_stride, view.batch_stride)
        if seen.kind == "matrix" and given.number == problem.out.number and not repeats:
            found[seen.name] = like_output
    return {name: each for name, each in found.items() if output_map(problem, each, 1, 0, 0).base}


def _gate_and_up(w: PlacedOperand, interleaved: bool) -> tuple[PlacedOperand, PlacedOperand]:
    """Only their data means anything."""
    rows, stride = w.rows // 2, w.data.row_stride
    gate = replace(w, shape=(w.batch, rows, w.k), data=replace(w.data, row_stride=stride * (2 if interleaved else 1)))
    return gate, replace(gate, data=gate.data + stride * (1 if interleaved else rows))


def _scale_args(problem: Problem, kernel: WgmmaKernel) -> dict[str, Argument]:
    args: dict[str, Argument] = {}
    for scales in kernel.stage.scales:
        name, placed = scales.operand.name, problem.operands[scales.operand.name]
        if scales.with_tops:
            tops = placed.tops if placed.tops.pointer.aligned(16, placed.tops.batch_stride) else ABSENT
            args |= {f"{name}_tops": tops.pointer, f"{name}_tops_batch_stride": Long(tops.batch_stride)}
        elif kernel.stage.merges_scales and scales is kernel.stage.left.scales:
            view = placed.scale
            aligned = view.pointer.aligned(16, 4 * view.batch_stride, 4 * view.row_stride)
            args[f"{name}_scale_in_fours"] = int(view.column_stride == 1 and aligned and problem.grouping != "k")
        elif scales.strided and scales.per_load == 4:
            view = placed.scale
            in_halves = view.column_stride == 1 and view.pointer.aligned(
                2, view.batch_stride, view.row_stride, placed.scale_columns
            )
            args[f"{name}_scale_in_halves"] = int(in_halves)
        if scales.operand.decode.scaling == "table":  # for the outliers
            args |= kernel.signature.a.data_args(problem.a) | kernel.signature.w.data_args(problem.w)
    return args


def _launch(program: Program, converted: Converted, kernel: WgmmaKernel, config: WgmmaConfig, **more: Argument) -> None:
    a, w = align(program, converted.problem.a, kernel.signature.a.decode.k_order), converted.problem.w
    problem = replace(converted.problem, a=a, w=w if kernel.stage.w.in_pieces else align(program, w))
    args = kernel.signature.args(problem, config) | dict(converted.rest_args) | more
    for staged in kernel.stage.operands:
        name, placed = staged.operand.name, problem.operands[staged.operand.name]
        if staged.in_pieces:
            args |= staged.operand.data_args(placed) | {"w_rows_start_on_8": int(placed.rows_start_on(8))}
            continue
        if staged.gated:
            placed, up = _gate_and_up(placed, problem.interleaved)
            args["w_up_map"] = operand_map(up, staged.span, staged.box_rows)
        has_whole_box = placed.rows >= staged.box_rows or not staged.has_edge
        args[f"{name}_map"] = operand_map(placed, staged.span, staged.box_rows if has_whole_box else 0)
        if staged.has_edge:
            args[f"{name}_edge_map"] = operand_map(placed, staged.span, placed.rows % staged.box_rows)
        elif staged.last_box_rows:
            args[f"{name}_edge_map"] = operand_map(placed, staged.span, staged.last_box_rows)
    args |= _scale_args(problem, kernel)
    if kernel.stage.w.may_stream:  # a line that rows straddle is needed again, by the next stage
        few_rows = problem.typical_rows_at(range_end(problem.m)) <= 2 * config.m
        args["w_read_once"] = int(problem.w.data.row_stride % 128 == 0 and few_rows)
    if isinstance(kernel.output, OutputChunks):
        box = kernel.output.span * 8 // problem.out.number.bits, kernel.output.m
        args["out_map"] = out_map = output_map(problem, problem.out, config.split_k, *box)
        args["out_has_map"] = int(bool(out_map.base) and not kernel.only_marked)
        if kernel.staged_input:
            staged_input = _stageable_inputs(problem, kernel.signature)[kernel.staged_input]
            args["input_map"] = output_map(problem, staged_input, 1, *box)
    args["prefetch_k"] = PREFETCH_K if problem.m <= 64 and config.split_k == 1 else 0
    wave = max(1, program.machine.sms // config.cluster)
    clusters = wave if kernel.redoes else min(config.work_items(problem), wave)  # blocks with no tile still decode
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


WGMMA_DECODED = WgmmaFamily("wgmma_decoded", routes.decoded_decodes, routes.decoded_configs)
WGMMA_LOOKUP = WgmmaFamily("wgmma_lookup", routes.lookup_decodes, routes.lookup_configs)
WGMMA_FAMILIES = (
    WgmmaFamily("wgmma", routes.direct_decodes, routes.direct_configs),
    WgmmaFamily("wgmma_packed", routes.packed_decodes, routes.packed_configs),
    WGMMA_DECODED,
    WgmmaFamily("wgmma_shifted", routes.shifted_decodes, routes.shifted_configs),
    WgmmaFamily("wgmma_reordered", routes.reordered_decodes, routes.reordered_configs),
    WgmmaFamily("wgmma_summed", routes.summed_decodes, routes.summed_configs),
    WGMMA_LOOKUP,
)
