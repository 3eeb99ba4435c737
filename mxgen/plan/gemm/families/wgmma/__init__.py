"""Hopper's matmul families. All end in one TMA and wgmma kernel; they differ in how operands reach it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from mxgen.formats import BF16, FP32, PRESETS, Format, round_up
from mxgen.plan.gemm.config import MAY_SPLIT, Cost, Tiling
from mxgen.plan.gemm.families.mma import redo_marked
from mxgen.plan.gemm.families.wgmma import overlap
from mxgen.plan.gemm.families.wgmma.kernel import Layout, decodes_by_warp
from mxgen.plan.gemm.passes import align as passes
from mxgen.plan.gemm.passes import convert as conversion
from mxgen.plan.gemm.passes.convert import Converted
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.scheduler import Stream
from mxgen.plan.gemm.signature import Recipe, matmul_args, wide_type
from mxgen.plan.gemm.tensor_maps import operand_map, output_map
from mxgen.plan.program import Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Machine

MACS_PER_CYCLE = {8: 4096, 16: 2048}
DECODED_PER_CYCLE = {4: 20.0, 6: 12.0, 8: 25.0}  # weights that an SM decodes in registers, by their bits
STRADDLING_TRAFFIC = 1.6  # rows that do not start on a line of L2 touch two for each box
ROW_EXTRAS = 8  # bytes of workspace, at most, for a converted row's factor, mark and counter
PREFETCH_K = 1024  # of the weights, at small M; more gets in the way of the kernel before

_layout = functools.lru_cache(maxsize=4096)(Layout)


def _runs_as_fp8(format: Format) -> bool:
    """Whether the FP8 tensor cores take this as stored. Short one-byte-scaled groups are faster, and finer, as bf16."""
    shortest = 32 if format.scale == FP32 else 128
    return format.element.bits == 8 and (not format.scaled_along_k or format.group_k >= shortest)


def _step_cycles(problem: Problem, layout: Layout) -> float:
    """For which one K tile keeps an SM busy."""
    t, (a_bits, w_bits) = layout.tiling, (side.format.element.bits for side in layout.recipe.sides)
    if layout.main_loop == "by_warp":  # it decodes, then regroups and multiplies each row of A
        return t.k * (t.n / 36 + t.m * (t.n + 90) / 2000)
    # Narrow wgmmas wait for their left operand, and promotion needs a second warpgroup to hide behind.
    part, paired = layout.part * layout.products_at_once, layout.products_at_once > 1
    width = max(part, 16 if layout.packed else 64 + part // 3)
    cycles = t.m * t.n * t.k / MACS_PER_CYCLE[a_bits] * width / part
    if layout.promoted:
        cycles *= 1.05 if paired else {1: 1.4, 2: 1.09}.get(layout.warpgroups, 1.04)
        if layout.loaders > 1:
            cycles *= 1.1 if part < 128 else 1.05
        # Gathering a column of row-major scales takes shared memory's time, and paired products leave it none.
        left = getattr(problem, layout.left.side.name)
        gathers = layout.left.scale_columns and left.format.group_rows == 1 and left.scale.row_stride > 1
        if gathers and not layout.packed:
            cycles *= 1.13 if paired else 1.03
        if layout.scales_by_column and layout.part > 64:
            cycles *= 1.4
    if layout.packed:
        decoding = t.n * t.k / DECODED_PER_CYCLE[w_bits]
        cycles = (cycles**1.3 + decoding**1.3) ** (1 / 1.3)
    return cycles


class Direct:
    """FP8 operands go to the tensor cores as stored."""

    name = "wgmma"
    packed = False

    def takes(self, problem: Problem) -> bool:
        return _runs_as_fp8(problem.a.format) and _runs_as_fp8(problem.w.format)

    def converted(self, problem: Problem) -> dict[str, Format]:
        """The operands that a pass rewrites first, and their new formats."""
        return {}

    def serves(self, problem: Problem, machine: Machine) -> bool:
        return machine.target.wgmma and problem.grouping != "k" and self.takes(problem)

    def layout(self, problem: Problem, machine: Machine, tiling: Tiling) -> Layout:
        recipe = Recipe.of(problem)
        for name, format in self.converted(problem).items():
            side = getattr(recipe, name)
            side = replace(side, format=format, swizzled=side.swizzled and format.scaled_along_k)
            recipe = replace(recipe, a=side) if name == "a" else replace(recipe, w=side)
        fast_sums = problem.precision != "exact" and recipe.a.format.element.bits == 8
        tiling = replace(tiling, family="", splits=1)
        return _layout(recipe, tiling, self.packed, fast_sums, machine.target.shared_bytes)

    def misfit(self, problem: Problem, machine: Machine, tiling: Tiling) -> str | None:
        return self.layout(problem, machine, tiling).misfit()

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        k = 4 * self.layout(problem, machine, Tiling(self.name, 64, 64, 128)).step
        tiling = functools.partial(Tiling, self.name, streams=True)
        # Scales for 128x128 blocks cost least on the right, where one serves a whole wgmma.
        side = "transposed" if problem.a.format.group_rows > 1 and problem.w.format.group_rows == 1 else ""
        yield tiling(256, 128, k, cluster_n=2, variant=side)
        yield tiling(128, 256, k, cluster_m=2, variant=side)
        yield tiling(192, 128, k, cluster_n=2, variant=side)
        yield tiling(128, 192, k, cluster_m=2, variant=side, streams=False)
        yield tiling(128, 128, k, variant=side, splits=MAY_SPLIT)
        yield tiling(128, 128, k, cluster_m=2, variant="alternating", streams=False)
        if "w" not in self.converted(problem):
            yield tiling(128, 96, k, cluster_n=2, streams=False)
            yield tiling(128, 64, k, cluster_n=2, streams=False)
            yield tiling(64, 128, k, splits=MAY_SPLIT)
            yield tiling(64, 64, 2 * k, splits=MAY_SPLIT, streams=False)
            yield tiling(32, 64, 2 * k, variant="transposed", splits=MAY_SPLIT, streams=False)
            yield tiling(16, 64, 2 * k, variant="transposed", splits=MAY_SPLIT)
        if wide:
            clusters = ((1, 1), (2, 1), (1, 2))
            for m, n, cluster in itertools.product((64, 128, 192, 256), (64, 128, 192, 256), clusters):
                yield tiling(m, n, k, *cluster, variant=side)
            for m, n in itertools.product((8, 32), (64, 128)):
                yield tiling(m, n, 2 * k, variant="transposed", splits=MAY_SPLIT)

    def _overlapping(self, problem: Problem, k: int) -> Iterator[Tiling]:
        if "w" in self.converted(problem) and problem.grouping == "batch" and problem.groups == 1:
            yield Tiling(self.name, 128, 256, k, cluster_m=2, streams=True, overlaps=True)

    def cost(self, problem: Problem, machine: Machine, tiling: Tiling) -> Cost | None:
        if tiling.overlaps and not overlap.keeps_pace(problem, machine, tiling):
            return None
        layout = self.layout(problem, machine, tiling)
        a_bits, w_bits = (side.format.element.bits for side in layout.recipe.sides)
        cycles = _step_cycles(problem, layout)

        moved, filled, launches, copies = 0, 0, 0, False
        converted = self.converted(problem)
        for name, matrix in (("a", problem.a), ("w", problem.w)):
            if name in converted or not passes.tma_can_read(matrix):
                written = converted.get(name, matrix.format).element.bytes_for(matrix.k)
                rows: float = matrix.batch * matrix.rows
                filled += int(rows) * (round_up(written, 16) + ROW_EXTRAS)
                if tiling.overlaps and name in converted:
                    rows -= overlap.GAIN * max(0, rows - overlap.first_rows(problem, machine, tiling)[name])
                moved += int(rows * (matrix.row_bytes + written))
                launches, copies = launches + 1, name == "w"
        epilogue = 700 + tiling.m * tiling.n / 20 + 5 * max(0, layout.right.rows - 128) * (not self.packed)
        if layout.teams > 1:  # it takes longer alone, but only what outlasts the other team's tile counts
            epilogue = max(100, 1.5 * epilogue - cycles * problem.k / tiling.k)
        traffic = STRADDLING_TRAFFIC if "w" not in converted and problem.w.data.row_stride % 128 else 1.0
        return Cost(
            cycles,
            epilogue,
            a_bits,
            w_bits,
            traffic=traffic,
            passes=launches,
            pass_bytes=moved,
            workspace_bytes=filled,
            copies_weights=copies,
        )

    def convert(self, program: Program, problem: Problem, ahead: dict[str, int] | None) -> Converted:
        return Converted(problem)

    def emit(self, program: Program, problem: Problem, tiling: Tiling) -> None:
        tiling = replace(tiling, overlaps=tiling.overlaps and problem.groups == 1 and problem.k > 0)
        ahead = overlap.first_rows(problem, program.machine, tiling) if tiling.overlaps else None
        converted = self.convert(program, problem, ahead)
        layout = replace(self.layout(problem, program.machine, tiling), overlapped=converted.rest)
        self._multiply(program, converted, layout, tiling)
        if converted.marks:
            redo_marked(program, problem, converted.marks)

    @staticmethod
    def _multiply(program: Program, converted: Converted, layout: Layout, tiling: Tiling) -> None:
        problem = passes.align_operands(program, converted.problem)
        args = matmul_args(problem, tiling) | dict(converted.rest_args)
        for operand in layout.operands:
            name = operand.side.name
            matrix = getattr(problem, name)
            whole = operand.share * (matrix.rows >= operand.share or not operand.has_edge)
            args[f"{name}_map"] = operand_map(matrix, operand.span, whole)
            if operand.has_edge:
                args[f"{name}_edge_map"] = operand_map(matrix, operand.span, matrix.rows % operand.share)
        columns = layout.chunk_span * 8 // problem.out.number.bits
        args["out_map"] = out_map = output_map(problem, tiling.splits, columns, layout.chunk_shape[0])
        args["out_has_map"] = int(bool(out_map.base))
        args["prefetch_k"] = PREFETCH_K if problem.m <= 64 and tiling.splits == 1 else 0
        clusters = min(tiling.work_items(problem), max(1, program.machine.sms // tiling.cluster))
        if tiling.streams:
            stream = Stream.of(problem, program.machine, tiling)
            args, clusters = args | stream.args(program), stream.clusters
        sources = "".join(f"_{job.side.name}_{job.side.label}" for job in converted.rest.jobs) if converted.rest else ""
        program.launch(
            f"wgmma_{layout.recipe.label}_{tiling.label}{sources}" + "_fast_sums" * layout.fast_sums,
            "gemm/wgmma/kernel.cu.j2",
            layout,
            args,
            grid=clusters * tiling.cluster,
            threads=layout.threads,
            shared=SharedMemory.of([Region("all", layout.offsets["end"], "")]),
            cluster=tiling.cluster,
        )


class Decoded(Direct):
    """A pass decodes the quantised operands to 16 bits."""

    name = "wgmma_decoded"
    decodes = "aw"

    def takes(self, problem: Problem) -> bool:
        return wide_type(problem) is not None and not super().takes(problem)

    def converted(self, problem: Problem) -> dict[str, Format]:
        formats = {name: getattr(problem, name).format for name in self.decodes}
        wide = wide_type(problem) or BF16
        return {name: conversion.decoded_format(format, wide) for name, format in formats.items() if format.scale}

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        if wide or problem.w.format.scale is None:
            yield from super().tilings(problem, machine, wide)
        else:
            yield Tiling(self.name, 128, 256, 64, cluster_m=2)
            yield Tiling(self.name, 128, 128, 64, cluster_m=2, variant="alternating")
        if problem.a.format.scale is None:  # two decoded operands fill all the workspace that a call may take
            yield from self._overlapping(problem, 64)

    def convert(self, program: Program, problem: Problem, ahead: dict[str, int] | None) -> Converted:
        return conversion.decode(program, problem, "".join(self.converted(problem)), wide_type(problem) or BF16, ahead)


class Packed(Decoded):
    """The weights stay as stored and are decoded in registers. Only quantised activations take a pass."""

    name = "wgmma_packed"
    packed = True
    decodes = "a"

    def takes(self, problem: Problem) -> bool:
        return problem.w.format.scale is not None and super().takes(problem)

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        tiling = functools.partial(Tiling, self.name, streams=True)
        deep = 512 if problem.w.format.element.bits < 8 else 256
        yield tiling(256, 128, 64, cluster_n=2, splits=MAY_SPLIT)
        yield tiling(192, 128, 64, cluster_n=2)
        yield tiling(128, 128, 128, splits=MAY_SPLIT)
        yield tiling(96, 128, 128)
        yield tiling(64, 256, 128)
        yield tiling(64, 64, 256, k_ways=2, splits=MAY_SPLIT)
        yield tiling(32, 64, 256, k_ways=4, splits=MAY_SPLIT)
        variant = "mma" * decodes_by_warp(self.layout(problem, machine, tiling(8, 64, deep)).recipe)
        if variant:
            yield tiling(32, 128, 256, k_ways=2, variant=variant)
            yield tiling(8, 128, 256, k_ways=4, variant=variant)
        yield tiling(16, 128, deep // 2, k_ways=4 if variant else 2, variant=variant)
        yield tiling(16, 64, deep, k_ways=4, variant=variant, splits=MAY_SPLIT)
        yield tiling(8, 64, deep, k_ways=4, variant=variant, splits=MAY_SPLIT)
        if wide:
            for m, n, k, cluster in itertools.product((64, 128, 256), (128, 256), (64, 128), (1, 2)):
                yield tiling(m, n, k, cluster_n=cluster, splits=MAY_SPLIT)
            for m, (n, ways) in itertools.product((8, 16, 32, 64), ((64, 4), (128, 2))):
                yield tiling(m, n, deep * ways // 4, k_ways=ways, splits=MAY_SPLIT)


class Shifted(Direct):
    """A pass moves MX operands onto one scale a row, so that they run on the FP8 tensor cores."""

    name = "wgmma_shifted"

    def takes(self, problem: Problem) -> bool:
        converted = self.converted(problem)
        return bool(converted) and all(
            name in converted or _runs_as_fp8(getattr(problem, name).format) for name in "aw"
        )

    def converted(self, problem: Problem) -> dict[str, Format]:
        formats = {"a": problem.a.format, "w": problem.w.format}
        shifted = [
            name for name, f in formats.items() if conversion.shifts(f, problem.precision) and not _runs_as_fp8(f)
        ]
        return dict.fromkeys(shifted, PRESETS["fp8_row"])

    def tilings(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[Tiling]:
        yield from (replace(tiling, splits=1) for tiling in super().tilings(problem, machine, wide))
        if problem.a.format.element.bits == problem.w.format.element.bits == 8:  # narrower codes take longer to shift
            yield from self._overlapping(problem, 128)

    def convert(self, program: Program, problem: Problem, ahead: dict[str, int] | None) -> Converted:
        return conversion.shift(program, problem, "".join(self.converted(problem)), ahead)
