"""Layers on tensors that do not exist, and the list of the kernels that a layer may launch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

from mxgen.epilogue import Expression
from mxgen.formats import BF16, FP32, Format, Number
from mxgen.plan.cast.problem import Source
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.families import FAMILIES, FEW_ROWS
from mxgen.plan.gemm.passes.align import ALIGNMENT_CASES
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import possible_configs
from mxgen.plan.moe.form import RowForm
from mxgen.plan.moe.kernels import add_dispatch
from mxgen.plan.moe.layer import Layer, Routing
from mxgen.plan.moe.select import Way, first_ways, plan_ways, second_ways
from mxgen.plan.moe.steps import Handover, Steps
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Kernel, Pointer, Program
from mxgen.targets import Machine


def example_layer(
    w: Format,
    tokens: int,
    experts: int,
    top: int,
    hidden: int,
    inner: int,
    *,
    expression: Expression | None,
    interleaved: bool = False,
    activation: Format | None = None,
    precision: str = "exact",
    number: Number = BF16,
    w_layout: str = "plain",
) -> Layer:
    """A call on contiguous, aligned tensors, with int32 ids, fp32 routing weights and no biases.

    Its buffers have the names of the operator's arguments, and "out". `number` is the type of x and of the result.
    """
    rows = inner * (2 if expression is not None and expression.gated else 1)
    ids, weights = (
        View(Pointer(Buffer(name, 4 * tokens * top)), 0, top, 1) for name in ("expert_ids", "expert_weights")
    )
    return Layer(
        Source(number, Pointer(Buffer("x", 2 * tokens * hidden)), tokens, hidden, hidden),
        Routing(top, ids, 32, weights, FP32),
        PlacedOperand.dense("w_in", w, rows, hidden, batch=experts, scale_layout=w_layout),
        PlacedOperand.dense("w_out", w, hidden, inner, batch=experts, scale_layout=w_layout),
        Pointer(Buffer("out", 2 * tokens * hidden)),
        expression=expression,
        interleaved=interleaved,
        activation=activation,
        precision=precision,
    )


def resized_layer(layer: Layer, tokens: int, experts: int, top: int, hidden: int, inner: int) -> Layer:
    """An `example_layer` with the same formats and options."""
    first, second = (
        example_layer(
            w.format,
            tokens,
            experts,
            top,
            hidden,
            inner,
            expression=layer.expression,
            interleaved=layer.interleaved,
            activation=layer.activation,
            precision=layer.precision,
            number=layer.x.number,
            w_layout=w.scale_layout,
        )
        for w in (layer.w_in, layer.w_out)
    )
    return replace(first, w_out=second.w_out)


def outside_scratch(problem: Problem) -> Problem:
    """One of a layer's matmuls, with A and the output at the start of buffers. `resized` keeps any offsets."""
    a, out = problem.a, problem.out
    a, out = replace(a, data=a.data + -a.data.pointer.offset), replace(out, data=out.data + -out.data.offset)
    return replace(problem, a=a, out=out)


def _every_config(problem: Problem, machine: Machine) -> Iterator[Config]:
    """Those of the tier that `machine` prefers, and the measured ones."""
    yield from next(filter(None, possible_configs(problem, machine)), ())
    yield from tuned.at_any_size(problem, machine)


def every_way(layer: Layer, machine: Machine) -> Iterator[tuple[Way, Way]]:
    """Pairs among which is every way that either matmul may take, for any number of tokens."""
    machines = list(dict.fromkeys([machine, replace(machine, portable=True)]))
    seconds = next(ways for each in machines if (ways := second_ways(layer, each, _every_config)))
    for form in dict.fromkeys(way.form for way in seconds):
        readers = [way for way in seconds if way.form == form]
        firsts = _every_first(layer, machines, form)
        yield from ((way, readers[0]) for way in firsts)
        yield from ((firsts[0], way) for way in readers[1:])


def _every_first(layer: Layer, machines: list[Machine], hidden: RowForm) -> list[Way]:
    found: list[Way] = []
    for machine in machines:
        direct, values, ungated = (
            first_ways(layer, machine, each, hidden, _every_config) for each in get_args(Handover)
        )
        found += direct + values
        if any(FAMILIES[way.config.family] not in FEW_ROWS for way in direct + values):
            break
        found += ungated
    return found


def moe_kernels(layer: Layer, machine: Machine, *, any_size: bool = False) -> list[Kernel]:
    """Every kernel that `layer` may launch, whatever its tokens and routing.

    `any_size` adds those for other widths, and for weights whose rows are not aligned.
    """
    program = Program(machine)
    for each in _other_sizes(layer) if any_size else (layer,):
        for first, second in every_way(each, machine):
            steps = Steps.of(program, each, first.form, first.handover, second.form)
            for few in (False, True):
                add_dispatch(program, each, first.form, steps.first.a, steps.found, few=few)
            program.launches += plan_ways(each, machine, first, second).launches
    return program.kernels


def _other_sizes(layer: Layer) -> Iterator[Layer]:
    """Either matmul may find its weights not aligned, and the halves of a gate may part inside a block of scales."""
    ins, outs = ([replace(w, data=w.data + nbytes) for nbytes in ALIGNMENT_CASES] for w in (layer.w_in, layer.w_out))
    yield from (replace(layer, w_in=w_in, w_out=w_out) for w_out in outs for w_in in ins)
    if layer.gated and layer.w_in.format.group_rows > 1:
        inner = layer.inner // 128 * 128 + 32
        w_in, w_out = layer.w_in, layer.w_out
        w_in = replace(w_in, shape=(w_in.batch, 2 * inner, w_in.k))
        yield replace(layer, w_in=w_in, w_out=replace(w_out, shape=(w_out.batch, w_out.rows, inner)))
