"""Chooses a kernel family and a config for a matmul, and plans its launches."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mxgen.errors import ArgumentError, MxgenWarning
from mxgen.formats import PRESETS, Format, ceil_div
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.cost import Cost, cycles
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families import FAMILIES, FEW_ROWS, NATIVE, PORTABLE
from mxgen.plan.gemm.families.interface import Family
from mxgen.plan.gemm.families.wgmma.family import WGMMA_LOOKUP
from mxgen.plan.gemm.passes.align import needs_aligning
from mxgen.plan.gemm.passes.finish import Fused, add_later_passes, later_passes, matmul_part, ways_to_fuse
from mxgen.plan.gemm.pins import Offers, steering
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.plan.program import Program
from mxgen.plan.ranges import range_end, range_of
from mxgen.targets import Machine

SMALL_M = 256
"""Up to this many rows a group, the weights are never converted, and copied only to align their rows."""

LOOKUP_M = 1024
"""The same, where they can become FP8 in registers."""

BUSY_ROWS = 16
"""From this many rows a group, few experts get none."""

SPLITS = (2, 3, 4, 6, 8, 12, 16)
SPARE_BYTES = 32 << 20  # of workspace, beside the operands in bf16 and the output in fp32

Tier = list[Family[Any]]


def _tiers(problem: Problem, machine: Machine) -> list[Tier]:
    """The families that serve `problem`: the chip's own first, then the portable ones. A schedule keeps to one."""

    def serving(families: Tier) -> Tier:
        return [family for family in families if family.serves(problem, machine)]

    tiers = [serving(PORTABLE)] if machine.portable else [serving(NATIVE), serving(PORTABLE)]
    tiers = [tier + serving(FEW_ROWS) for tier in tiers if tier]
    if (name := problem.pinned("family")) is None:
        return tiers[:1] if problem.schedule else tiers
    if name not in (names := dict.fromkeys(family.name for tier in tiers for family in tier)):
        where = machine.target.name + " with its portable kernels" * machine.portable
        raise ArgumentError(
            f"schedule.family: got {name}, expected one of {', '.join(names)}: those that serve these formats, with "
            f"this precision and grouping, on {where}"
        )
    return [[FAMILIES[name]]]


def fusion(problem: Problem, machine: Machine, config: Config) -> tuple[Fused, Problem] | None:
    """The most of the epilogue that fits in this config's kernel, and what it then computes. None if nothing fits."""
    return problem.once((machine, config), lambda: _fusion(problem, machine, config))


def _fusion(problem: Problem, machine: Machine, config: Config) -> tuple[Fused, Problem] | None:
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


def _misfit(problem: Problem, machine: Machine, config: Config) -> str | None:
    """Why it cannot be built, even with the least of the epilogue."""
    for split_k in sorted({1, config.split_k}):
        if split_k > 1 and (problem.groups > 1 or problem.grouping != "batch" or problem.batch_invariant):
            return "K is not split for stacks, for groups or with batch_invariant"
        if not fusion(problem, machine, replace(config, split_k=split_k)):
            *_, least = ways_to_fuse(problem, split_k)
            part = matmul_part(Program(machine), problem, least, split_k)
            return FAMILIES[config.family].misfit(part, machine, config) or "it takes another order of K"
    return None


def _fitting(problem: Problem, machine: Machine, tier: Tier, wide: bool, *, required: bool) -> list[Config]:
    if not problem.steered:
        configs = (config for family in tier for config in family.configs(problem, machine, wide))
        return [config for config in configs if fusion(problem, machine, config.unsplit)]
    offers, pins = Offers(problem, machine, tier, functools.partial(_misfit, problem, machine)), dict(problem.schedule)
    found = offers.obeying(problem.tile, pins, wide)
    if required and not found:
        raise offers.refusal(problem.tile, pins)
    return found


def _may_split(problem: Problem, machine: Machine, config: Config) -> bool:
    """Partials are fp32, which may need more shared memory than the caller's output type."""
    if config.split_k == 1 or problem.groups > 1 or problem.grouping != "batch":
        return False
    return fusion(problem, machine, config) is not None


def _in_one_order(configs: list[Config]) -> list[Config]:
    """Those that add along K in the same order as the first does, whatever the number of rows."""
    first = next((config for config in configs if config.k_slices == 1), configs[0])
    same = [config for config in configs if (config.family, config.k_slices) == (first.family, first.k_slices)]
    return [config.unsplit for config in same]


def possible_configs(problem: Problem, machine: Machine, *, wide: bool = False) -> Iterator[list[Config]]:
    """Tier by tier, the configs that some size of this matmul may use. Split ones stand for any number of splits."""
    tiers = _tiers(problem, machine)
    must_obey = tiers[-1 if problem.grouping == "k" else 0]  # along K, a tile may also be one of the portable kernel's
    for tier in tiers:
        configs = _fitting(problem, machine, tier, wide, required=tier is must_obey)
        if problem.batch_invariant and configs:
            configs = _in_one_order(configs)[: 1 if problem.schedule else None]  # pins reach orders of other kinds
        yield list(dict.fromkeys(c if _may_split(problem, machine, c) else c.unsplit for c in configs))


def _workspace_allowance(problem: Problem) -> int:
    """The bytes of the operands in bf16."""
    return 2 * (problem.m + problem.n) * problem.k


def _with_splits(problem: Problem, machine: Machine, config: Config, cost: Cost) -> Iterator[Config]:
    whole = config.unsplit
    room = _workspace_allowance(problem) - cost.workspace_bytes
    if config.split_k > 1 and problem.pinned("split_k"):
        splits = config.busy_splits(problem.k)
        if (nbytes := 4 * splits * problem.m * problem.n) > (most := room + 4 * problem.m * problem.n + SPARE_BYTES):
            raise ArgumentError(
                f"schedule.split_k: got {config.split_k}, expected fewer splits or rows: at {problem.m}x{problem.n}x"
                f"{problem.k} the partial sums take {nbytes >> 20} MiB, and a call's workspace may take {most >> 20}"
            )
        yield replace(config, split_k=splits)
        return
    spare = SPARE_BYTES * cost.copies_weights  # converted operands may fill all the rest
    if (
        not config.stream_k
        or problem.pinned("stream_k")
        or 0 < StreamK.of(problem, machine, config).workspace_bytes <= room + spare
    ):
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
    cost = estimate(problem, machine, config.unsplit)
    return cost is not None and cost.copies_weights


def candidates(problem: Problem, machine: Machine, *, wide: bool = False) -> list[Config]:
    """The configs for this call, the likely fastest first. `wide` adds those worth a search."""
    timed = ranking(problem, machine, wide=wide)
    return sorted(timed, key=timed.__getitem__)


def ranking(problem: Problem, machine: Machine, *, wide: bool = False) -> Mapping[Config, float]:
    """The `candidates`, in no order, with their estimated cycles."""
    # A steered call is weighed at its own M, so keeping it would take memory for each M and serve no other.
    return (_ranking if problem.steered else _kept_ranking)(problem, machine, wide)


def _ranking(problem: Problem, machine: Machine, wide: bool) -> Mapping[Config, float]:
    small = _rows_served(problem).start <= few_rows(problem, machine)  # with groups, that may lie inside a range
    keep_packed = small and problem.tile is None and not problem.batch_invariant
    timed = _timed(problem, machine, wide, keep_packed) or _timed(problem, machine, wide, False)  # a schedule may copy
    if not timed:
        formats = f"{problem.a.format.name} by {problem.w.format.name}"
        raise ArgumentError(f"operands: no kernel multiplies {formats} on {machine.target.name}")
    if problem.pinned("split_k"):  # a short K may have too few deep tiles for it
        most = max(config.split_k for config in timed)
        return {config: time for config, time in timed.items() if config.split_k == most}
    return timed


_kept_ranking = functools.lru_cache(maxsize=1024)(_ranking)


def _only_aligns(problem: Problem, machine: Machine, config: Config) -> bool:
    """Whether it copies weights as they are, and needs about all. That is faster than to multiply them byte by byte."""
    as_stored = FAMILIES[config.family].decodes(problem, machine, config)["w"].site != "pass"
    one_matrix = problem.w.batch == 1 and problem.grouping == "batch"
    busy_experts = problem.grouping == "m" and problem.m >= BUSY_ROWS * problem.groups
    return as_stored and needs_aligning(problem.w) and (one_matrix or busy_experts)


def _timed(problem: Problem, machine: Machine, wide: bool, keep_packed: bool) -> dict[Config, float]:
    for configs in possible_configs(problem, machine, wide=wide):
        timed = {}
        for config in configs:
            cost = estimate(problem, machine, config.unsplit)
            if cost and not (keep_packed and cost.copies_weights and not _only_aligns(problem, machine, config)):
                for each in _with_splits(problem, machine, config, cost):
                    own = cost if each.split_k == 1 else _with_reduction(problem, machine, config, each.split_k)
                    timed[each] = cycles(problem, machine, each, own)
        # The next tier has the families for few rows too, and something to weigh them against.
        if any(problem.tile or problem.pinned("family") or FAMILIES[each.family] not in FEW_ROWS for each in timed):
            return timed
    return {}


def _warn_of_a_copy(problem: Problem, machine: Machine, config: Config) -> None:
    """If the caller's choice brought it about. The text has no M, so that it shows once for all calls."""
    if copies_weights(problem, machine, config):
        free = choose(unsteered := replace(problem, tile=None, schedule=()), machine)
        if not copies_weights(unsteered, machine, free):
            warnings.warn(
                f"With {steering(problem.tile, dict(problem.schedule))}, every call copies all {problem.n} by "
                f"{problem.k} weights to its workspace, for the family {config.family}. mxgen would choose "
                f"{free.family}, which reads them as stored. A spec's schedule can pin that family.",
                MxgenWarning,
                stacklevel=2,
            )


def _rows_served(problem: Problem) -> range:
    """The values of M that share this call's choice."""
    return range_of(problem.m) if problem.chosen_by_range else range(problem.m, problem.m + 1)


def as_weighed(problem: Problem) -> Problem:
    """The call whose choice serves this one: the largest of its range of M, unless the caller has a say."""
    return problem.with_rows(range_end(problem.m)) if problem.chosen_by_range else problem


def still_applies(measured: Config, problem: Problem, machine: Machine) -> bool:
    """To a call `as_weighed`. It may have been measured lower in the range, where other splits of K are offered."""
    if measured in ranking(problem, machine) or measured in ranking(problem, machine, wide=True):
        return True
    fewest = _rows_served(problem).start
    if fewest == problem.m or measured not in ranking(problem.with_rows(fewest), machine, wide=True):
        return False
    if not (fusion(problem, machine, measured) and estimate(problem, machine, measured.unsplit)):
        return False
    return plan_gemm(problem, machine, measured).workspace_bytes <= _workspace_allowance(problem) + SPARE_BYTES


def choose(problem: Problem, machine: Machine) -> Config:
    """A measured choice if there is one that still applies, else the cost model's."""
    problem = as_weighed(problem)
    ranked = candidates(problem, machine)
    if problem.steered:
        _warn_of_a_copy(problem, machine, ranked[0])
    measured = tuned.lookup(problem, machine)
    if measured is None or not still_applies(measured, problem, machine):
        return ranked[0]
    # Choices are measured with no epilogue. One that would now need a further pass is weighed like any other.
    whole = (fusion(problem, machine, config.unsplit) for config in (measured, ranked[0]))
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
