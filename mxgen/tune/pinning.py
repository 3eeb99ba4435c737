"""A config as the lines of a spec."""

from __future__ import annotations

from dataclasses import fields, replace

from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.pins import pinned_value, spelled
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import possible_configs
from mxgen.spec.keys import SCHEDULE_KEYS
from mxgen.targets import Machine


def spec_lines(problem: Problem, machine: Machine, config: Config) -> str:
    """They leave the planner no other config on this target. An option at its default is there only if it must be."""
    own = {each.name.removesuffix("_m") for each in fields(config) if each.init} - {"stages"}
    pins = {name: pinned_value(config, name) for name in SCHEDULE_KEYS if name in own}
    for name in [name for name in pins if name not in ("family", *config.options)]:
        fewer = {key: value for key, value in pins.items() if key != name}
        pinned = replace(problem, tile=config.tile, schedule=tuple(fewer.items()))
        if not (name == "cluster" and config.cluster > 1) and next(possible_configs(pinned, machine)) == [config]:
            pins = fewer
    target, schedule = machine.target.name, ", ".join(f"{name}: {spelled(value)}" for name, value in pins.items())
    return f"tile: {{{target}: {spelled(config.tile)}}}\nschedule: {{{target}: {{{schedule}}}}}"
