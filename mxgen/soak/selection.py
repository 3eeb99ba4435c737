"""What is soaked: each config that may be chosen, at a layer's size, and each tuned choice at its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mxgen.formats import get_format
from mxgen.plan.gemm import cost, tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.epilogue import Epilogue
from mxgen.plan.gemm.examples import example_problem, resized
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import candidates, choose, estimate, plan_gemm
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.plan.moe.examples import every_way, resized_layer
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.select import Configs, choose_ways, plan_moe
from mxgen.plan.program import Kernel
from mxgen.plan.variants import large_layer, large_problem, repacked_spec, selectable
from mxgen.spec import Spec
from mxgen.targets import Machine

# N and K in the MLP of Llama 3 8B.
UP = 28672, 4096
DOWN = 4096, 14336
SPLITS = 4
EXPERTS = 32, 4, 2048, 768  # how many, top, hidden and inner: those of Qwen3-30B-A3B, with fewer of them
MAX_TILES_DOWN = 32

GRADIENT = 1536, 2048, 8400  # M, N, and the tokens of all 8 experts
GRADIENT_RECIPES = (
    ("fp8_row", "exact"),
    ("fp8_1x128", "exact"),
    ("mxfp8", "exact"),
    ("mxfp8", "fast"),
    ("mxfp4", "exact"),
)


@dataclass(frozen=True)
class Case:
    problem: Problem
    config: Config

    def kernels(self, machine: Machine) -> list[Kernel]:
        return plan_gemm(self.problem, machine, self.config).kernels

    def cycles(self, machine: Machine) -> float | None:
        """The estimated time of one call. None if the config is not meant for these sizes."""
        figures = estimate(self.problem, machine, self.config)
        return cost.cycles(self.problem, machine, self.config, figures) if figures else None

    @property
    def recipe(self) -> str:
        problem = self.problem
        notes = [problem.precision] * (problem.precision != "exact") + ["grouped"] * (problem.grouping != "batch")
        notes += ["along K"] * (problem.grouping == "k")
        notes += ["with an epilogue"] * bool(problem.expression or problem.quantized)
        return ", ".join([f"{problem.a.format.name} by {problem.w.format.name}", *notes])

    def __str__(self) -> str:
        problem = self.problem
        notes = ["swizzled"] * (problem.a.swizzled or problem.w.swizzled) + ["unaligned"] * (not problem.w.aligned)
        notes += ["in place"] * problem.in_place
        sizes = f"{problem.m}x{problem.n}x{problem.k} {Epilogue.of(problem).label.replace('_', ' ')}"
        return ", ".join([self.recipe, *notes, f"{sizes}: {self.config}"])


@dataclass(frozen=True)
class LayerCase:
    """A call of `moe`."""

    layer: Layer
    configs: Configs

    def kernels(self, machine: Machine) -> list[Kernel]:
        return plan_moe(self.layer, machine, self.configs).kernels

    def cycles(self, machine: Machine) -> float | None:
        ways = choose_ways(self.layer, machine, self.configs)
        first, second = (Case(way.problem, way.config).cycles(machine) for way in ways)
        return first + second if first and second else None

    @property
    def recipe(self) -> str:
        layer = self.layer
        notes = [layer.precision] * (layer.precision != "exact")
        return ", ".join([f"experts of {layer.w_in.format.name} on {layer.row_format.name}", *notes])

    def __str__(self) -> str:
        return f"{self.recipe}, {self.layer.x.rows} tokens: {self.configs[0]}, then {self.configs[1]}"


@dataclass(frozen=True)
class Soaked:
    case: Case | LayerCase
    kernels: tuple[str, ...]
    calls: int
    fault: str | None


def with_repacked(specs: Iterable[Spec], machine: Machine) -> list[Spec]:
    return [each for spec in specs for each in (spec, repacked_spec(spec, machine)) if each]


def cases_for(specs: Iterable[Spec], machine: Machine, *, all_tuned: bool) -> list[Case]:
    """They launch all the kernels of the specs' matmuls. Those with the same weights come together."""
    recipes = [large_problem(spec, machine.target) for spec in with_repacked(specs, machine) if spec.is_matmul]
    cases = list(_tuned_cases(machine)) if all_tuned else []
    others = [case for each in cases for case in _swizzled(each)]
    others += [_at_layer_size(*call, machine) for recipe in recipes for call in selectable(recipe, machine)]
    sequences = {tuple(case.kernels(machine)) for case in cases}
    covered = {kernel for sequence in sequences for kernel in sequence}
    for case in others:
        # Each sequence of kernels gets a case, but the copy of unaligned operands is not tried before every one.
        kernels = tuple(case.kernels(machine))
        if kernels not in sequences and (case.problem.w.aligned or not covered.issuperset(kernels)):
            sequences.add(kernels)
            covered.update(kernels)
            cases.append(case)
    return sorted(cases, key=lambda case: (case.recipe, repr(case.problem.w), repr(case.problem)))


def gradient_cases(machine: Machine) -> list[Case]:
    """The weight gradients of experts, where offsets cut K, with their three best configs. No shipped spec has them."""
    cases = []
    for name, precision in GRADIENT_RECIPES:
        format = get_format(name)
        problem = example_problem(format, format, *GRADIENT, precision=precision, grouping="k", groups=8)
        cases += [Case(problem, config) for config in candidates(problem, machine)[:3]]
    return cases


def layer_cases_for(specs: Iterable[Spec], machine: Machine) -> list[LayerCase]:
    """They launch every config of both matmuls of the specs' layers, and both dispatch kernels."""
    cases, covered = [], set[Kernel]()
    for spec in with_repacked(specs, machine):
        for case in _layer_cases(large_layer(spec), machine) if spec.op == "moe" else ():
            if not covered.issuperset(kernels := case.kernels(machine)):
                covered.update(kernels)
                cases.append(case)
    return cases


def _layer_cases(recipe: Layer, machine: Machine) -> Iterator[LayerCase]:
    """Each pair of configs with a tile's rows for the average expert, if it is meant for so many; and with a few."""
    experts, top, *_ = EXPERTS
    for first, second in every_way(resized_layer(recipe, 1, *EXPERTS), machine):
        for tokens in (max(first.config.m, second.config.m) * experts // top, 2):
            case = LayerCase(resized_layer(recipe, tokens, *EXPERTS), (first.config, second.config))
            if case.cycles(machine):
                yield case


def share_calls(cases: Sequence[Case | LayerCase], machine: Machine, calls: int) -> list[int]:
    """Divides `calls`. A short kernel gets a little more time than a long one, as each start and end is a chance."""
    weights = [(case.cycles(machine) or math.inf) ** -1.5 for case in cases]
    total = sum(weights)
    return [int(calls * weight / total) + 1 for weight in weights]


def _tuned_cases(machine: Machine) -> Iterator[Case]:
    """Each entry for this machine that can still be built, at the most rows that it covers."""
    for key, config in tuned.choices_for(machine.card).items():
        problem = tuned.problem_for(key, machine)
        if problem and (config == choose(problem, machine) or (problem, config) in selectable(problem, machine)):
            yield Case(problem, config)


def _swizzled(case: Case) -> Iterator[Case]:
    """A tuned choice serves both layouts of scales, with a kernel for each."""
    problem = case.problem
    a, w = (
        replace(each, scale_layout="swizzled") if each.format.can_swizzle else each for each in (problem.a, problem.w)
    )
    if a.swizzled or w.swizzled:
        yield replace(case, problem=resized(replace(problem, a=a, w=w), problem.m, problem.n, problem.k))


def _at_layer_size(recipe: Problem, config: Config, machine: Machine) -> Case:
    """With the fewest rows at which the config does all that it can: blocks take a second tile, and share some."""
    split = config.split_k > 1
    n, k = DOWN if split else UP
    experts = recipe.groups if recipe.grouping == "m" else 1
    k = recipe.k if "k" in recipe.constants else k
    config = replace(config, split_k=replace(config, split_k=SPLITS).busy_splits(k)) if split else config
    short = config.m // 4 * config.stream_k  # the last rows come in a shorter box
    usable = []
    for tiles_down in range(1, MAX_TILES_DOWN + 1):
        m = tiles_down * config.m * config.cluster_m * experts - short
        case = Case(resized(recipe, m, n // experts + recipe.n % 128, k), config)
        if case.cycles(machine) and (
            not config.stream_k or StreamK.of(case.problem, machine, config).shared_iterations
        ):
            usable.append(case)
            if split or config.work_items(case.problem) * config.cluster > machine.sms:
                return case
    return usable[-1] if usable else case
