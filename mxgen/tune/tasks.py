"""What there is to tune, and which configs are tried for it."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from mxgen.bench.suites import MatmulContender, Shape, Suite
from mxgen.errors import ArgumentError
from mxgen.formats import OUTPUTS, SCALE_LAYOUTS, get_format
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import example_problem, with_column_major_scales
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import as_weighed, candidates
from mxgen.spec import Spec
from mxgen.targets import Machine

SPLITS_PER_KERNEL = 3


@dataclass(frozen=True)
class Task:
    matmul: MatmulContender
    shape: Shape

    @property
    def problem(self) -> Problem:
        matmul, shape = self.matmul, self.shape
        problem = example_problem(
            get_format(matmul.a),
            get_format(matmul.w),
            shape.rows,
            shape.n,
            shape.k,
            a_layout=SCALE_LAYOUTS[matmul.swizzled[0]],
            w_layout=SCALE_LAYOUTS[matmul.swizzled[1]],
            out=OUTPUTS[matmul.out],
            precision=matmul.precision,
            grouping="m" if shape.groups else "batch",
            groups=shape.groups or 1,
        )
        if matmul.by == "scaled_mm" and problem.a.format.scaled_along_k:
            return with_column_major_scales(problem)
        return problem

    def __str__(self) -> str:
        return f"{self.matmul.name} at {self.shape}"


@dataclass(frozen=True)
class Outcome:
    """`times` holds the microseconds of each config that was right. `default` is the cost model's choice."""

    task: Task
    key: str
    default: Config
    winner: Config | None
    times: dict[Config, float] = field(default_factory=dict)
    failures: dict[Config, str] = field(default_factory=dict)
    spec_lines: str = ""  # that pin the winner


def parse_shape(text: str) -> Shape:
    """MxNxK, or GxMxNxK for G groups of M rows each."""
    if not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){2,3}", tidy := text.strip().lower()):
        raise ArgumentError(f"--shape: got {text!r}, expected MxNxK such as 16x8192x8192, or GxMxNxK for G groups")
    *groups, m, n, k = map(int, tidy.split("x"))
    return Shape(m, n, k, *groups)


def spec_tasks(spec: Spec, shapes: Iterable[Shape]) -> list[Task]:
    """Of the bare matmul: choices are measured with no epilogue, and serve calls with any."""
    grouped = spec.op == "grouped_gemm"
    if spec.op != "gemm" and not (grouped and spec.grouping == "m"):
        raise ArgumentError(f"{spec.name}: got op {spec.op}, expected gemm, or grouped_gemm with groups of rows")
    if spec.batch_invariant or spec.tiles or spec.schedules:
        raise ArgumentError(
            f"{spec.name}: a spec with batch_invariant, an explicit tile or a schedule never uses a tuned choice"
        )
    swizzled = (spec.a.swizzled, spec.b.swizzled)
    out = "bf16" if spec.quantized else spec.out.name  # a quantised result takes the choices for 16 bits
    matmul = MatmulContender(spec.a.format.name, spec.b.format.name, spec.precision, "gemm", swizzled, out)
    tasks = [Task(matmul, shape) for shape in shapes]
    for task in tasks:
        if bool(task.shape.groups) != grouped:
            raise ArgumentError(f"--shape: got {task.shape}, expected {'Gx' * grouped}MxNxK for {spec.name}")
        if (task.shape.n, task.shape.k) != (fixed := (spec.n or task.shape.n, spec.k or task.shape.k)):
            raise ArgumentError(
                f"--shape: got {task.shape}, expected N = {fixed[0]} and K = {fixed[1]} for {spec.name}"
            )
    return tasks


def suite_tasks(suites: Iterable[Suite]) -> list[Task]:
    """mxgen's matmuls in those suites that are meant to be tuned."""
    return [
        Task(pair.ours, shape)
        for suite in suites
        if suite.tuned
        for pair in suite.comparisons
        if isinstance(pair.ours, MatmulContender)
        for shape in pair.shapes
        if isinstance(shape, Shape)
    ]


def by_key(tasks: Iterable[Task], machine: Machine) -> dict[str, Task]:
    """One task for each entry of the tuning file: of those that share one, the task with the most rows."""
    found: dict[str, Task] = {}
    for task in tasks:
        key = tuned.key_for(task.problem, machine)
        if key not in found or task.shape.rows > found[key].shape.rows:
            found[key] = task
    return found


def shortlist(problem: Problem, machine: Machine, *, wide: bool, limit: int | None) -> list[Config]:
    """The configs to try, the cost model's choice first. Under a `limit`, no one kernel's splits of K fill the list."""
    problem = as_weighed(problem)  # so that a call will take whichever wins
    configs = candidates(problem, machine)
    if wide:
        configs = list(dict.fromkeys([configs[0], *candidates(problem, machine, wide=True)]))
    if limit is None:
        return configs
    taken: collections.Counter[Config] = collections.Counter()
    varied = []
    for config in configs:
        taken[kernel := config.unsplit] += 1
        if taken[kernel] <= SPLITS_PER_KERNEL:
            varied.append(config)
    return varied[:limit]
