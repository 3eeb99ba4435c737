"""Chooses a kernel family and a config for a matmul, and plans its launches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mxgen.errors import ArgumentError
from mxgen.formats import PRESETS, Format, ceil_div
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.cost import Cost, cycles
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families import FAMILIES, FEW_ROWS, NATIVE, PORTABLE
from mxgen.plan.gemm.families.interface import Family
from mxgen.plan.gemm.families.wgmma.family import WGMMA_LOOKUP
from mxgen.plan.gemm.passes.finish import Fused, add_later_passes, later_passes, matmul_part, ways_to_fuse
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.plan.program import Program
from mxgen.targets import Machine

SMALL_M = 256
"""Up to this many rows a group, the weights are read once as stored and never copied."""

LOOKUP_M = 1024
"""The same, where they can become FP8 in registers."""

SPLITS = (2, 3, 4, 6, 8, 12, 16)

Tier = list[Family[Any]]


def _tiers(problem: Problem, machine: Machine) -> list[Tier]:
    """The families that serve `problem`: the chip's own first, then the portable ones."""

    def serving(families: Tier) -> Tier:
        return [family for family in families if family.serves(problem, machine)]

    tiers = [serving(PORTABLE)] if machine.portable else [serving(NATIVE), serving(PORTABLE)]
    return [tier + serving(FEW_ROWS) for tier in tiers if tier]


def fusion(problem: Problem, machine: Machine, config: Config) -> tuple[Fused, Problem] | None:
    """The most of the epilogue that fits in this config's kernel, and what it then computes. None if nothing fits."""
    family = FAMILIES[config.family]
    if problem.a.k_order and problem.a.k_order != family.decodes(problem, machine, config)["a"].k_order:
        return None
    for fused in ways_to_fuse(problem, config.split_k):
        if problem.out_order and not (fused == "all" and family.orders_output):
            break
        part = matmul_part(Program(machine), problem, fused, config.split_k)
        if not family.misfit(part, machine, config):
            return fused, part
    return None


def estimate(problem: Problem, machine: Machine, config: Config) -> Cost | None:
    """Of the matmul and all its passes. None if the config does not fit, or is not meant for these sizes."""
    found = fusion(problem, machine, config)
    cost = found and FAMILIES[config.family].cost(found[1], machine, config)
    if not (found and cost):
        return None
    launches, nbytes = later_passes(problem, found[0], config.split_k)
    return replace(cost, passes=cost.passes + launches, pass_bytes=cost.pass_bytes + nbytes)


def _fitting(problem: Problem, machine: Machine, tier: Tier, wide: bool) -> list[Config]:
    def fit(configs: Iterable[Config]) -> list[Config]:
        return [config for config in configs if fusion(problem, machine, replace(config, split_k=1))]

    def offered(wide: bool) -> list[Config]:
        configs = (config for family in tier for config in family.configs(problem, machine, wide))
        return fit(config for config in configs if problem.tile in (None, config.tile))

    if problem.tile is None:
        return offered(wide)
    return offered(wide) or fit(family.config_type(family.name, *problem.tile) for family in tier) or offered(True)


def _refusal(problem: Problem, machine: Machine, tier: Tier, tile: tuple[int, int, int]) -> ArgumentError:
    fitting = {each.tile: each for each in _fitting(replace(problem, tile=None), machine, tier, wide=True)[::-1]}
    nearest = sorted(fitting, key=lambda t: (sum(abs(math.log(a / b)) for a, b in zip(t, tile, strict=True)), t))
    family = FAMILIES[fitting[nearest[0]].family] if nearest else tier[0]
    *_, least = ways_to_fuse(problem, 1)
    part = matmul_part(Program(machine), problem, least, 1)
    reason = family.misfit(part, machine, family.config_type(family.name, *tile))
    return ArgumentError(
        f"tile: got {list(tile)}, which cannot be built for {machine.target.name}: {reason}. "
        f"The nearest tiles that fit are {', '.join(str(list(t)) for t in nearest[:3])}"
    )


def _may_split(problem: Problem, machine: Machine, config: Config) -> bool:
    """Partials are fp32, which may need more shared memory than the caller's output type."""
    if config.split_k == 1 or problem.groups > 1 or problem.grouping != "batch":
        return False
    return fusion(problem, machine, config) is not None


def _in_one_order(configs: list[Config]) -> list[Config]:
    """Those that add along K in the same order as the first does, whatever the number of rows."""
    first = next((config for config in configs if config.k_slices == 1), configs[0])
    same = [config for config in configs if (config.family, config.k_slices) == (first.family, first.k_slices)]
    return [replace(config, split_k=1) for config in same]


def possible_configs(problem: Problem, machine: Machine, *, wide: bool = False) -> Iterator[list[Config]]:
    """Tier by tier, the configs that some size of this matmul may use. Split ones stand for any number of splits."""
    for rank, tier in enumerate(_tiers(problem, machine)):
        configs = _fitting(problem, machine, tier, wide)
        if problem.tile is not None and not configs and rank == 0:
            raise _refusal(problem, machine, tier, problem.tile)
        if problem.batch_invariant and configs:
            configs = _in_one_order(configs)
        yield list(dict.fromkeys(c if _may_split(problem, machine, c) else replace(c, split_k=1) for c in configs))


def _with_splits(problem: Problem, machine: Machine, config: Config, cost: Cost) -> Iterator[Config]:
    whole = replace(config, split_k=1)
    room = 2 * (problem.m + problem.n) * problem.k - cost.workspace_bytes  # no more than the operands in bf16
    if not config.stream_k or 0 < StreamK.of(problem, machine, config).workspace_bytes <= room:
        yield whole
    if config.split_k > 1 and whole.work_items(problem) * whole.cluster < 4 * machine.sms:
        iterations = ceil_div(problem.k, config.k)
        for splits in SPLITS:
            all_busy = iterations >= 2 * splits and (splits - 1) * ceil_div(iterations, splits) < iterations
            if all_busy and 4 * splits * problem.m * problem.n <= room:
                yield replace(config, split_k=splits)


def _with_reduction(problem: Problem, machine: Machine, config: Config, split_k: int) -> Cost:
    cost = _bare_cost(replace(problem, expression=None, interleaved=False, inputs=(), quantized=None), machine, config)
    launches, nbytes = later_passes(problem, "factors", split_k)
    return replace(cost, passes=cost.passes + launches, pass_bytes=cost.pass_bytes + nbytes)


@functools.lru_cache(maxsize=16)
def _bare_cost(problem: Problem, machine: Machine, config: Config) -> Cost:
    """It is the same for any number of splits."""
    cost = FAMILIES[config.family].cost(problem, machine, config)
    assert cost is not None
    return cost


def few_rows(problem: Problem, machine: Machine) -> int:
    """Up to how many rows the weights are read as stored."""
    few = LOOKUP_M if WGMMA_LOOKUP.serves(problem, machine) and not machine.portable else SMALL_M
    return few * (problem.groups if problem.grouping == "m" else 1)


def copies_weights(problem: Problem, machine: Machine, config: Config) -> bool:
    cost = estimate(problem, machine, replace(config, split_k=1))
    return cost is not None and cost.copies_weights


def candidates(problem: Problem, machine: Machine, *, wide: bool = False) -> list[Config]:
    """The configs for this call, the likely fastest first. `wide` adds those worth a search."""
    timed = ranking(problem, machine, wide=wide)
    return sorted(timed, key=timed.__getitem__)


def ranking(problem: Problem, machine: Machine, *, wide: bool = False) -> dict[Config, float]:
    """The `candidates`, in no order, with their estimated cycles."""
    small = problem.m <= few_rows(problem, machine)
    keep_packed = small and problem.tile is None and not problem.batch_invariant
    for configs in possible_configs(problem, machine, wide=wide):
        timed = {}
        for config in configs:
            cost = estimate(problem, machine, replace(config, split_k=1))
            if cost and not (keep_packed and cost.copies_weights):
                for each in _with_splits(problem, machine, config, cost):
                    own = cost if each.split_k == 1 else _with_reduction(problem, machine, config, each.split_k)
                    timed[each] = cycles(problem, machine, each, own)
        # The next tier has the families for few rows too, and something to weigh them against.
        if any(problem.tile or FAMILIES[config.family] not in FEW_ROWS for config in timed):
            return timed
    formats = f"{problem.a.format.name} by {problem.w.format.name}"
    raise ArgumentError(f"operands: no kernel multiplies {formats} on {machine.target.name}")


def choose(problem: Problem, machine: Machine) -> Config:
    """A measured choice if there is one that still applies, else the cost model's."""
    ranked = candidates(problem, machine)
    measured = tuned.lookup(problem, machine)
    if measured is None or not (measured in ranked or measured in candidates(problem, machine, wide=True)):
        return ranked[0]
    # Choices are measured with no epilogue. One that would now need a further pass is weighed like any other.
    whole = (fusion(problem, machine, replace(config, split_k=1)) for config in (measured, ranked[0]))
    return measured if len({found and found[0] for found in whole}) == 1 else ranked[0]


def plan_gemm(problem: Problem, machine: Machine, config: Config | None = None) -> Program:
    program = Program(machine)
    add_gemm(program, problem, config)
    return program


def add_gemm(program: Program, problem: Problem, config: Config | None = None) -> None:
    """Appends a matmul and its passes."""
    machine = program.machine
    if problem.out_divisor and problem.out.number.bits != 8:
        raise ArgumentError(f"output scale: got one with {problem.out.number.name} output, expected FP8 output")
    config = config or choose(problem, machine)
    if (found := fusion(problem, machine, config)) is None:
        raise ArgumentError(f"config: got {config}, which cannot be built for this call on {machine.target.name}")
    fused, _ = found
    part = matmul_part(program, problem, fused, config.split_k)
    FAMILIES[config.family].emit(program, part, config)
    add_later_passes(program, problem, fused, config.split_k, part.out)


def repacking_wins(a: Format, w: Format, precision: str, machine: Machine, *, stacked: bool) -> bool:
    """As measured on Hopper: for MXFP4 experts, and for weights that become FP8 in registers."""
    if not machine.target.wgmma or machine.portable:
        return False
    on_fp8 = WGMMA_LOOKUP.serves(example_problem(a, w, 1, 1, 128, precision=precision), machine)
    return on_fp8 or (stacked and w == PRESETS["mxfp4"])
