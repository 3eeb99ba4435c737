"""Why a matmul got its family and config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mxgen.plan.gemm import select, tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.families import FAMILIES, NATIVE, PORTABLE
from mxgen.plan.gemm.families.interface import Family
from mxgen.plan.gemm.pins import steering
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import Machine


@dataclass(frozen=True)
class Choice:
    """`estimates` has the SM cycles that the cost model expects of each config that it weighed, the fewest first."""

    matmul: str
    family: str
    tile: tuple[int, int, int]
    options: dict[str, int]
    config: str  # those three, as `estimates` spells them
    reason: str
    estimates: dict[str, int]
    left_out: dict[str, str]  # why, for each family that was not weighed
    copies_weights: bool

    @classmethod
    def of(
        cls,
        matmul: str,
        problem: Problem,
        machine: Machine,
        config: Config,
        reason: str,
        cycles: Mapping[Config, float],
        left_out: Mapping[str, str],
    ) -> Choice:
        estimates = {str(each): round(cycles[each]) for each in sorted(cycles, key=cycles.__getitem__)}
        copies = select.copies_weights(problem, machine, config)
        return cls(
            matmul, config.family, config.tile, config.options, str(config), reason, estimates, dict(left_out), copies
        )


def measured_reason(problem: Problem, machine: Machine) -> str:
    key = tuned.entry_for(problem, machine)
    assert key is not None
    return f"It was measured to be the fastest: '{key}' in {tuned.file_with(key)}."


def range_note(rows: int, weighed: int) -> str:
    return f" The choice and the estimates are those for M = {weighed}, the end of this range." * (rows != weighed)


def _reason(problem: Problem, machine: Machine, config: Config, ranked: Mapping[Config, float]) -> str:
    measured = tuned.lookup(problem, machine)
    if config == measured:
        return measured_reason(problem, machine)
    among = f" with the spec's {steering(problem.tile, dict(problem.schedule))}" * problem.steered
    among += " that add along K in one order, for batch_invariant" * problem.batch_invariant
    reason = f"The cost model ranks it first of the {len(ranked)} configs{among}."
    if len(ranked) == 1:
        reason = f"It is the only one of the configs{among} that suits this call."
    if measured is not None:
        fits = select.still_applies(measured, problem, machine)
        reason += f" The measured choice, {measured}, {'fuses another part of the epilogue' if fits else 'does not'}"
        reason += "." if fits else " suit this call."
    return reason


def _why_left_out(family: Family[Any], problem: Problem, machine: Machine) -> str:
    if not family.serves(problem, machine):
        return "not for this GPU, or for these formats with this precision and grouping"
    if machine.portable and family in NATIVE:
        return "MXGEN_PORTABLE is set"
    if problem.pinned("family"):
        return "the spec pins another"
    if family in PORTABLE and not machine.portable:
        return "weighed only where none of the chip's own families will do"
    if problem.steered:
        return "others suit this call better under the spec's tile or schedule"
    if problem.batch_invariant:
        return "batch_invariant keeps to one family"
    configs = (config.unsplit for config in family.configs(problem, machine, False))
    if not (fitting := [config for config in configs if select.fusion(problem, machine, config)]):
        return "no config fits this call"
    if not any(select.estimate(problem, machine, config) for config in fitting):
        return "not meant for these sizes"
    return f"would copy the weights, which no call of up to {select.few_rows(problem, machine)} rows does"


def explain_gemm(problem: Problem, machine: Machine) -> Choice:
    rows, problem = problem.m, select.as_weighed(problem)
    ranked, config = select.ranking(problem, machine), select.choose(problem, machine)
    weighed = {each.family for each in (*ranked, config)}
    left_out = {name: _why_left_out(each, problem, machine) for name, each in FAMILIES.items() if name not in weighed}
    reason = _reason(problem, machine, config, ranked) + range_note(rows, problem.m)
    return Choice.of("matmul", problem, machine, config, reason, ranked, left_out)
