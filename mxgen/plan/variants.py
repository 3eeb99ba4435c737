"""Lists the kernels that a spec, a matmul or a cast may launch, so that they can be read and built ahead of time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from mxgen.errors import ArgumentError, SpecError
from mxgen.formats import E4M3, FP32, PRESETS, WHOLE, Format, Number
from mxgen.plan.calls import blaming, example_matmul, layer_call
from mxgen.plan.cast.dequantize import plan_dequantize
from mxgen.plan.cast.problem import RUN, Cast, Result, Source
from mxgen.plan.cast.quantize import can_write_in, plan_quantize
from mxgen.plan.cast.repack import plan_repack
from mxgen.plan.cast.swizzle import PlainScales, add_join, add_swizzle
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import (
    accumulating,
    example_input,
    example_problem,
    output_is_aligned,
    resized,
    with_operand_offset,
    with_output_rows,
    with_quantized_result,
)
from mxgen.plan.gemm.families.wgmma.family import WGMMA_LOOKUP
from mxgen.plan.gemm.passes.align import ALIGNMENT_CASES
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import choose, plan_gemm, possible_configs, repacking_wins
from mxgen.plan.k_order import BY_BLOCKS
from mxgen.plan.moe.examples import moe_kernels
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.select import plan_moe
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Kernel, Pointer, Program
from mxgen.spec import OperandSpec, Spec
from mxgen.targets import TARGETS, Machine, Target, machine_for

LARGE = 4096
FEW = 16
GROUPS = 8
TOP = 2
_SIZE = 1024
_ANYWHERE = Pointer(Buffer("x", 8 * _SIZE * _SIZE))


def _other_widths(problem: Problem) -> Iterator[Problem]:
    """N is not aligned; or it is, but the halves of a gate part inside a group of W's rows."""
    spans_rows = problem.gated and problem.w.format.group_rows > 1
    for extra in (1, 32) if spans_rows else (1,):
        yield resized(problem, problem.m, problem.n + extra * (2 if problem.gated else 1), problem.k)


def _stacks(problem: Problem) -> Iterator[Problem]:
    """Both operands are stacks; or only A was, so that a quantised result is cut into matrices."""
    if problem.grouping != "batch":
        return
    if problem.quantized is not None:
        q = problem.quantized.matrix
        yield (problem := with_quantized_result(problem, q.format, q.scale_layout, stack=2))
    yield resized(replace(problem, groups=2), problem.m, problem.n, problem.k)


def _derived_global_scale(problem: Problem) -> Iterator[Problem]:
    if problem.quantized and problem.quantized.matrix.format.scale == E4M3:
        yield replace(problem, quantized=replace(problem.quantized, derive=True))


def _other_output_rows(problem: Problem) -> Iterator[Problem]:
    """A dense output's rows start on 16 bytes or do not, whatever N is."""
    if problem.quantized is None:
        yield with_output_rows(problem, aligned=not output_is_aligned(problem))


def _matrices_like_the_output(problem: Problem) -> list[int]:
    dense = problem.quantized is None
    inputs = enumerate(problem.inputs)
    return [index for index, each in inputs if dense and each.kind == "matrix" and each.number == problem.out.number]


def _inputs_before_a_cast(problem: Problem) -> Iterator[Problem]:
    """Where a pass casts, the matmul writes fp32. So it may stage any one matrix input of that type."""
    for index, each in enumerate(problem.inputs if problem.quantized else ()):
        if each.kind == "matrix":
            staged = example_input(problem, index, "matrix", FP32, aligned=True)
            yield replace(problem, inputs=(*problem.inputs[:index], staged, *problem.inputs[index + 1 :]))


def _other_staged_inputs(problem: Problem) -> Iterator[Problem]:
    """A kernel may stage the first matrix input that has the output's type and aligned rows: any of them, or none."""
    inputs = list(problem.inputs)
    for index in _matrices_like_the_output(problem):
        inputs[index] = example_input(problem, index, "matrix", problem.out.number, aligned=False)
        yield replace(problem, inputs=tuple(inputs))


def _in_place(problem: Problem) -> Iterator[Problem]:
    yield from (accumulating(problem, index) for index in _matrices_like_the_output(problem))


EPILOGUE_VARIANTS: tuple[Callable[[Problem], Iterator[Problem]], ...] = (
    _other_widths,
    _stacks,
    _derived_global_scale,
    _other_output_rows,
    _inputs_before_a_cast,
    _other_staged_inputs,
    _in_place,
)
"""All that a spec leaves to the call, and that the kernels of an epilogue may depend on. Each gives the calls that
differ in one way, from every call that those before it gave. Split-K comes with the configs."""


def call_variants(problem: Problem) -> list[Problem]:
    """An aligned `example_problem`, and if it has an epilogue, a call for each combination of `EPILOGUE_VARIANTS`."""
    calls = [problem]
    for others in EPILOGUE_VARIANTS if problem.expression or problem.quantized else ():
        calls += [other for call in calls for other in others(call)]
    return list(dict.fromkeys(calls))


def selectable(problem: Problem, machine: Machine) -> Iterator[tuple[Problem, Config]]:
    """Every config that this matmul may use at some size, with the calls that may take it.

    Of an epilogue's variants, it leaves out those that launch the same kernels as an earlier one.
    """
    first, *others = call_variants(problem)
    yield from (found := list(_selectable(first, machine)))
    seen = {tuple(plan_gemm(call, machine, config).kernels) for call, config in found} if others else set()
    for call, config in (each for other in others for each in _if_obeyed(other, machine)):
        if (kernels := tuple(plan_gemm(call, machine, config).kernels)) not in seen:
            seen.add(kernels)
            yield call, config


def _if_obeyed(problem: Problem, machine: Machine) -> Iterator[tuple[Problem, Config]]:
    """A call that cannot obey the spec's tile or schedule is refused, and launches nothing."""
    with contextlib.suppress(*[ArgumentError] * problem.steered):
        yield from _selectable(problem, machine)


def _selectable(problem: Problem, machine: Machine) -> Iterator[tuple[Problem, Config]]:
    """With aligned operands and with unaligned ones."""
    measured = tuned.at_any_size(problem, machine)
    for offset in ALIGNMENT_CASES:
        call = with_operand_offset(problem, offset)
        for configs in possible_configs(call, machine):
            for config in configs:
                yield from ((call, replace(config, split_k=splits)) for splits in sorted({1, config.split_k}))
            if configs and not offset:
                break  # later tiers serve only weights that the first would have to copy
        if measured:
            legal = {each.unsplit for tier in possible_configs(call, machine, wide=True) for each in tier}
            usable = (each for each in measured if each.split_k == 1 or problem.groups == 1)
            yield from ((call, each) for each in usable if each.unsplit in legal)


def gemm_kernels(problem: Problem, machine: Machine) -> list[Kernel]:
    """Every kernel that this matmul may launch, at any size and alignment."""
    calls = (each for variant in call_variants(problem) for each in _if_obeyed(variant, machine))
    programs = (plan_gemm(call, machine, config) for call, config in calls)
    return list(dict.fromkeys(kernel for program in programs for kernel in program.kernels))


def quantize_kernels(
    format: Format,
    *,
    source: Number,
    scale_layout: str,
    scale_rounding: str | None,
    prologue: str | None,
    machine: Machine,
    main_only: bool = False,
    scale_search: bool = False,
) -> list[Kernel]:
    """Those of a row-wise call first. The options for training, and `offs`, select further kernels."""
    prologue = None if prologue == "none" else prologue

    def cast(k: int, row_stride: int = 0) -> Cast:
        x = Source(source, _ANYWHERE, _SIZE, k, row_stride or k)
        matrix = PlacedOperand.dense("q", format, _SIZE, k, scale_layout=scale_layout)
        result = Result(replace(matrix, global_scale=View(_ANYWHERE)), derive=format.scale == E4M3)
        other = x if prologue else None
        return Cast(x, result, scale_rounding=scale_rounding, prologue=prologue, other=other, scale_search=scale_search)

    square, ragged = cast(_SIZE), [] if main_only else [cast(_SIZE + 1, 2 * _SIZE), cast(_SIZE + 1)]
    # A kernel that holds its row needs a row too short for that, and one for each size of block.
    casts = [cast(4 * RUN), cast(2 * _SIZE)] if prologue == "rmsnorm" else [square]
    if prologue == "swiglu" and format.group_k == WHOLE and not main_only:
        casts += [cast(k) for k in (_SIZE // 4, 8 * _SIZE, 16 * _SIZE, 32 * _SIZE)]
    casts += ragged
    for each in [] if main_only or prologue else [square, *ragged]:
        casts.append(replace(each, x=each.x.transposed()))
        casts += [] if scale_search else [replace(each, transposed=each.result)]
    casts += [] if main_only else _for_fp4_weights(square, machine)
    return list(dict.fromkeys(kernel for each in casts for kernel in plan_quantize(each, machine).kernels))


def _for_fp4_weights(cast: Cast, machine: Machine) -> list[Cast]:
    """A layer's cast writes K in the order in which such weights decode."""
    matrix = cast.result.matrix
    problem = example_problem(matrix.format, PRESETS["mxfp4"], FEW, _SIZE, _SIZE)
    looked_up = not (machine.portable or matrix.swizzled) and WGMMA_LOOKUP.serves(problem, machine)
    ordered = replace(cast, result=replace(cast.result, matrix=replace(matrix, k_order=BY_BLOCKS)))
    return [ordered] if looked_up and can_write_in(BY_BLOCKS, cast) else []


def dequantize_kernels(
    format: Format, *, out: Number, scale_layout: str, machine: Machine, main_only: bool = False
) -> list[Kernel]:
    sizes = [_SIZE] if main_only else [_SIZE, _SIZE + 1]
    matrices = (PlacedOperand.dense("q", format, _SIZE, k, scale_layout=scale_layout) for k in sizes)
    return [kernel for q in matrices for kernel in plan_dequantize(q, _ANYWHERE, out, machine).kernels]


def large_problem(spec: Spec, target: Target) -> Problem:
    """With few rows if the spec splits K, since the partial sums of many would not fit in a workspace."""
    m = FEW if dict(spec.pins_for(target)).get("split_k", 1) != 1 else LARGE
    return example_matmul(spec, target, m, spec.n or LARGE, spec.k or LARGE, GROUPS if spec.op == "grouped_gemm" else 1)


def warn_of_copies(spec: Spec, target: Target) -> None:
    """Warns if the spec's tile or schedule makes a call of a few rows copy its weights."""
    if spec.is_matmul and (problem := large_problem(spec, target)).steered:
        with blaming(spec):
            choose(resized(problem, FEW, problem.n, problem.k), machine_for(target, target.typical_sms))


def _matmul_kernels(spec: Spec, machine: Machine, main_only: bool) -> list[Kernel]:
    problem = large_problem(spec, machine.target)
    with blaming(spec):
        main = plan_gemm(problem, machine).kernels
        return main if main_only else main + gemm_kernels(problem, machine) + _unswizzling_kernels(spec, machine)


def _unswizzling_kernels(spec: Spec, machine: Machine) -> list[Kernel]:
    """Where offsets cut an operand whose scales were swizzled as one matrix, the call makes them plain first.

    A stack of `a` with swizzled scales has them joined, as one tall matrix.
    """
    program, anywhere = Program(machine), Pointer(Buffer("scales", LARGE))
    if spec.grouping == "batch":
        add_join(program, anywhere, 2, 1, 1)
        return program.kernels if spec.a.swizzled else []
    add_swizzle(program, PlainScales(View(anywhere, 0, 0, 1), 1, 1, 1), anywhere, inverse=True)
    a_choices = (spec.a, OperandSpec(spec.a.format)) if spec.grouping in ("m", "k") else (spec.a,)
    b_choices = (spec.b, OperandSpec(spec.b.format)) if spec.grouping in ("n", "k") else (spec.b,)
    others = [replace(spec, a=a, b=b) for a in a_choices for b in b_choices if (a, b) != (spec.a, spec.b)]
    if not others:
        return []
    return program.kernels + [
        k for other in others for k in gemm_kernels(large_problem(other, machine.target), machine)
    ]


def large_layer(spec: Spec) -> Layer:
    return layer_call(spec, {"M": LARGE, "G": GROUPS, "T": TOP, "H": LARGE, "I": LARGE})


def _layer_kernels(spec: Spec, machine: Machine, main_only: bool) -> list[Kernel]:
    layer = large_layer(spec)
    with blaming(spec):
        main = plan_moe(layer, machine).kernels
        return main if main_only else main + moe_kernels(layer, machine, any_size=True)


def _cast_kernels(spec: Spec, machine: Machine, main_only: bool) -> list[Kernel]:
    format, scale_layout = spec.a.format, spec.a.scale_layout
    with blaming(spec):
        if spec.op == "dequantize":
            return dequantize_kernels(
                format, out=spec.out, scale_layout=scale_layout, machine=machine, main_only=main_only
            )
        return [
            kernel
            for source in spec.inputs[: 1 if main_only else None]
            for kernel in quantize_kernels(
                format,
                source=source,
                scale_layout=scale_layout,
                scale_rounding=spec.scale_rounding,
                scale_search=spec.scale_search,
                prologue=spec.prologue,
                machine=machine,
                main_only=main_only,
            )
        ]


def repacked_spec(spec: Spec, machine: Machine) -> Spec | None:
    """The same matmul or layer as kernels see it with repacked weights, if layers would repack them here."""
    if spec.op not in ("gemm", "grouped_gemm", "moe") or spec.grouping in ("n", "k"):
        return None
    if not repacking_wins(spec.a.format, spec.b.format, spec.precision, machine, stacked=spec.op != "gemm"):
        return None
    return replace(spec, b=replace(spec.b, scale_layout="swizzled"))


def spec_kernels(spec: Spec, target: Target, *, main_only: bool = False) -> list[Kernel]:
    """All that any call may launch on `target`, or with `main_only` those of one large, aligned call."""
    machine = machine_for(target, target.typical_sms)
    list_kernels = _matmul_kernels if spec.is_matmul else _layer_kernels if spec.op == "moe" else _cast_kernels
    kernels = list_kernels(spec, machine, main_only)
    if not main_only and (repacked := repacked_spec(spec, machine)):
        weight = PlacedOperand.dense("q", spec.b.format, _SIZE, _SIZE)
        kernels += plan_repack(weight, _ANYWHERE, machine).kernels
        with contextlib.suppress(*[SpecError] * bool(spec.tiles or spec.schedules)):  # they may fit only as stored
            kernels += list_kernels(repacked, machine, main_only)
    if (target.narrow_convert or not target.known) and not machine.portable and not main_only:
        # Blackwell's own kernels, and all on an unknown chip, prove themselves before they serve, a fused cast through
        # the plain one. On Blackwell, the portable kernels stand in for any that fail.
        if spec.prologue:
            kernels += _cast_kernels(replace(spec, prologue=None), machine, main_only=False)
        if spec.n or spec.k:  # on trial, they are arguments
            kernels += list_kernels(replace(spec, n=None, k=None), machine, main_only)
        with contextlib.suppress(SpecError):  # a tile or a schedule that only the chip's own kernels fit
            kernels += list_kernels(spec, replace(machine, portable=True), main_only)
    return list(dict.fromkeys(kernels))


def check_steering(spec: Spec) -> None:
    """Refuses a tile or schedule that fits none of the spec's targets. It starts no GPU, so is safe before a fork."""
    refusals = []
    for target in (spec.targets or (TARGETS["sm_90"], *TARGETS.values())) if spec.tiles or spec.schedules else ():
        try:
            spec_kernels(spec, target, main_only=True)
            return
        except SpecError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
