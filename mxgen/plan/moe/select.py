"""Chooses the configs of a layer's matmuls, with the forms of their rows, and plans its launches.

A matmul takes exactly one launch here. The kernel before it writes A as it will be read, and weights are never copied.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from mxgen.errors import ArgumentError
from mxgen.plan.gemm import select, tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.cost import cycles
from mxgen.plan.gemm.families import FAMILIES, FEW_ROWS
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.reasons import Choice, measured_reason, range_note
from mxgen.plan.moe.form import RowForm, without_pass
from mxgen.plan.moe.kernels import add_combine, add_dispatch, add_hidden_pass
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.steps import Handover, Steps, can_hand_over
from mxgen.plan.program import Program
from mxgen.plan.ranges import range_end
from mxgen.targets import Machine

Configs = tuple[Config | None, Config | None]
"""For the first matmul and for the second. None leaves one to the planner."""

Offer = Callable[[Problem, Machine], Iterable[Config]]
"""The configs to consider for a matmul."""


@dataclass(frozen=True)
class Way:
    """One way to run a matmul in a single launch."""

    config: Config
    form: RowForm  # of its A
    problem: Problem  # with A in that form
    handover: Handover = "values"  # of the first matmul


def _plain_form(layer: Layer, machine: Machine) -> RowForm:
    return RowForm.of(layer.x.number, without_pass(layer.row_format), machine.target)


def _ways(
    layer: Layer, machine: Machine, problem_for: Callable[[RowForm], Problem], offer: Offer, *, again: bool
) -> Iterator[Way]:
    """With `again`, a form whose own config then refuses it gets whatever is offered for rows in that form."""
    stored, refused = problem_for(_plain_form(layer, machine)), {}
    for config in offer(stored, machine):
        if not FAMILIES[config.family].serves(stored, machine):
            continue
        decode = FAMILIES[config.family].decodes(stored, machine, config)["a"]
        form = RowForm.of(layer.x.number, decode, machine.target)
        if not form.can_be_written:
            continue
        if _is_one_launch(problem := problem_for(form), machine, config):
            refused[form] = False
            yield Way(config, form, problem)
        else:
            refused.setdefault(form, problem != stored)
    for form in (form for form, by_all in refused.items() if by_all and again):
        problem = problem_for(form)
        yield from (
            Way(each, form, problem) for each in offer(problem, machine) if _is_one_launch(problem, machine, each)
        )


def _is_one_launch(problem: Problem, machine: Machine, config: Config) -> bool:
    found = FAMILIES[config.family].serves(problem, machine) and select.fusion(problem, machine, config)
    if not found or found[0] != "all":
        return False
    program = select.plan_gemm(problem, machine, config)
    return len(program.launches) == 1 and not program.workspace_bytes


def second_ways(layer: Layer, machine: Machine, offer: Offer, *, again: bool = True) -> list[Way]:
    def problem_for(form: RowForm) -> Problem:
        return Steps.of(Program(machine), layer, _plain_form(layer, machine), "values", form).second

    return list(_ways(layer, machine, problem_for, offer, again=again))


def first_ways(
    layer: Layer, machine: Machine, handover: Handover, hidden: RowForm, offer: Offer, *, again: bool = True
) -> list[Way]:
    def problem_for(form: RowForm) -> Problem:
        return Steps.of(Program(machine), layer, form, handover, hidden).first

    if not can_hand_over(layer, handover, hidden):
        return []
    return [replace(way, handover=handover) for way in _ways(layer, machine, problem_for, offer, again=again)]


def _candidates(problem: Problem, machine: Machine) -> list[Config]:
    """The measured choice first, if there is one."""
    try:
        ranked = select.candidates(problem, machine)
    except ArgumentError:  # no kernel reads or writes these rows
        return []
    return list(dict.fromkeys([select.choose(problem, machine), *ranked])) if tuned.lookup(problem, machine) else ranked


def _cycles(layer: Layer, machine: Machine, way: Way, *, first: bool) -> float:
    cost = select.estimate(way.problem, machine, way.config)
    if cost and first and way.handover != "direct":
        cost = replace(cost, passes=1, pass_bytes=layer.pairs * 3 * way.problem.out_columns)
    return cycles(way.problem, machine, way.config, cost) if cost else math.inf


def _best(layer: Layer, machine: Machine, ways: list[Way], stored: Problem, *, first: bool) -> Way:
    """The measured choice, else the cheapest. Rows are written anyway, so their form costs nothing."""
    measured = tuned.lookup(stored, machine)
    return min(ways, key=lambda way: (way.config != measured, _cycles(layer, machine, way, first=first)))


def _second_candidates(layer: Layer, machine: Machine, config: Config | None) -> list[Way]:
    for each in (machine, replace(machine, portable=True)):
        if ways := second_ways(layer, each, _offering(config), again=config is None):
            return ways
    raise _refusal("second", machine, config)


def _first_candidates(layer: Layer, machine: Machine, hidden: RowForm, config: Config | None) -> list[Way]:
    """Gate and up are left to the pass only by a family that cannot apply a gate, and if there is room for them."""

    def ways_for(machine: Machine, *handovers: Handover) -> list[Way]:
        offer = _offering(config)
        return [way for each in handovers for way in first_ways(layer, machine, each, hidden, offer, again=not config)]

    def has_room(way: Way) -> bool:
        Steps.of(program := Program(machine), layer, way.form, way.handover, hidden)
        return config is not None or program.workspace_bytes <= layer.scratch_limit

    for each in (machine, replace(machine, portable=True)):
        ways = ways_for(each, "direct", "values")
        if all(FAMILIES[way.config.family] in FEW_ROWS for way in ways):
            ways += filter(has_room, ways_for(each, "gate_and_up"))
        if ways:
            return ways
    raise _refusal("first", machine, config)


def _offering(config: Config | None) -> Offer:
    return _candidates if config is None else lambda *_: [config]


def _refusal(which: str, machine: Machine, config: Config | None) -> ArgumentError:
    return ArgumentError(
        f"config: got {config}, which cannot run this layer's {which} matmul in one launch on {machine.target.name}"
    )


def stored_problems(layer: Layer, machine: Machine) -> tuple[Problem, Problem]:
    """The two matmuls with A in the activation's format. Measured choices are looked up under their keys."""
    form = _plain_form(layer, machine)
    steps = Steps.of(Program(machine), layer, form, "values", form)
    return steps.first, steps.second


def _as_weighed(layer: Layer) -> Layer:
    """The call whose choices serve this one: the largest of its range of tokens."""
    return layer.with_rows(range_end(layer.x.rows)) if layer.resizable else layer


def choose_ways(layer: Layer, machine: Machine, configs: Configs = (None, None)) -> tuple[Way, Way]:
    """For the first matmul and the second. The second decides the form of the hidden rows, so it is chosen first."""
    layer = _as_weighed(layer)
    stored = stored_problems(layer, machine)
    second = _best(layer, machine, _second_candidates(layer, machine, configs[1]), stored[1], first=False)
    firsts = _first_candidates(layer, machine, second.form, configs[0])
    return _best(layer, machine, firsts, stored[0], first=True), second


def explain_moe(layer: Layer, machine: Machine) -> list[Choice]:
    tokens, layer = layer.x.rows, _as_weighed(layer)
    chosen, choices = choose_ways(layer, machine), []
    rivals = _first_candidates(layer, machine, chosen[1].form, None), _second_candidates(layer, machine, None)
    for which, way, ways, stored in zip(
        ("first", "second"), chosen, rivals, stored_problems(layer, machine), strict=True
    ):
        timed: dict[Config, float] = {}
        for each in ways:
            if (time := _cycles(layer, machine, each, first=which == "first")) < timed.get(each.config, math.inf):
                timed[each.config] = time
        reason = f"The cost model ranks it first of the {len(timed)} configs that take one launch and no workspace."
        reason = measured_reason(stored, machine) if way.config == tuned.lookup(stored, machine) else reason
        reason += range_note(tokens, layer.x.rows)
        choices.append(Choice.of(f"{which} matmul", way.problem, machine, way.config, reason, timed, {}))
    return choices


def plan_ways(layer: Layer, machine: Machine, first: Way, second: Way) -> Program:
    program = Program(machine)
    steps = Steps.of(program, layer, first.form, first.handover, second.form)
    add_dispatch(program, layer, first.form, steps.first.a, steps.found)
    select.add_gemm(program, steps.first, first.config)
    if first.handover != "direct":
        add_hidden_pass(program, layer, second.form, steps.second.a, steps.found, gates=first.handover != "values")
    select.add_gemm(program, steps.second, second.config)
    add_combine(program, layer, steps.second.out, steps.found)
    return program


def plan_moe(layer: Layer, machine: Machine, configs: Configs = (None, None)) -> Program:
    """Four launches, or five with a pass over the hidden rows."""
    return plan_ways(layer, machine, *choose_ways(layer, machine, configs))
