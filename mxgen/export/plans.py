"""From a call's program at every M to a few plans, in which each integer is a function of M.

Nothing here knows a family or an op. Programs that differ only in integers share a plan.
"""

from __future__ import annotations

import multiprocessing
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

from mxgen.export.formulas import Formula, Pieces, fit, pieces
from mxgen.plan.program import WORKSPACE, Argument, Kernel, Long, Pointer, Program, TensorMap
from mxgen.runtime.launcher import SMALL_MAP_BYTES

BATCH = 512  # values of M that one process plans at a time

Slot = int
"""Stands for an integer: its place among a plan's `values`."""


@dataclass(frozen=True)
class Integer:
    kind: ClassVar = "integer"
    value: Slot


@dataclass(frozen=True)
class Real:
    kind: ClassVar = "real"
    value: float


@dataclass(frozen=True)
class Address:
    kind: ClassVar = "address"
    buffer: str
    offset: Slot


@dataclass(frozen=True)
class Map:
    kind: ClassVar = "map"
    base: Address
    dtype: str
    swizzle: int
    shape: tuple[Slot, ...]
    strides: tuple[Slot, ...]
    box: tuple[Slot, ...]
    is_small: Slot


Field = Integer | Real | Address | Map | None
"""An argument. None is a null pointer, or a tensor map that the kernel does not use."""


@dataclass(frozen=True)
class OpenLaunch:
    """A launch with its integers left open."""

    kernel: Kernel
    grid: tuple[Slot, ...]
    fields: tuple[Field, ...]


Steps = tuple[OpenLaunch, ...]


@dataclass(frozen=True)
class Plan:
    steps: Steps
    rows: list[int]  # the values of M that it serves
    values: list[Formula | Pieces]


@dataclass(frozen=True)
class Plans:
    plans: list[Plan]
    choice: Pieces  # of a plan, by its place
    nbytes: dict[str, Formula | Pieces]  # of each buffer but the workspace
    aligns: dict[str, int]
    workspace_bytes: int  # that serve every M

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(step.kernel for plan in self.plans for step in plan.steps))

    @property
    def has_maps(self) -> bool:
        return any(isinstance(field, Map) for plan in self.plans for step in plan.steps for field in step.fields)


def _opened(program: Program) -> tuple[Steps, list[int]]:
    """Its steps, and the integers in their slots."""
    values: list[int] = []

    def slots(*integers: int) -> tuple[Slot, ...]:
        values.extend(map(int, integers))
        return tuple(range(len(values) - len(integers), len(values)))

    def address(pointer: Pointer) -> Address | None:
        return Address(pointer.buffer.name, *slots(pointer.offset)) if pointer.buffer else None

    def opened(value: Argument) -> Field:
        if isinstance(value, Pointer):
            return address(value)
        if isinstance(value, TensorMap):
            if (base := address(value.base)) is None:
                return None
            axes = slots(*value.shape), slots(*value.strides), slots(*value.box)
            return Map(base, value.dtype, value.swizzle, *axes, *slots(value.span < SMALL_MAP_BYTES))
        if isinstance(value, float):
            return Real(value)
        return Integer(*slots(value.value if isinstance(value, Long) else value))

    steps = (OpenLaunch(each.kernel, slots(*each.grid), tuple(map(opened, each.args))) for each in program.launches)
    return tuple(steps), values


class _Samples:
    """What the programs at some values of M hold."""

    def __init__(self) -> None:
        self.values: dict[Steps, dict[int, list[int]]] = {}
        self.nbytes: dict[str, dict[int, int]] = {}
        self.aligns: dict[str, int] = {}
        self.warnings: dict[str, type[Warning]] = {}  # kept, so that many processes give each only once

    @classmethod
    def of(cls, program_at: Callable[[int], Program], rows: Iterable[int]) -> _Samples:
        samples = cls()
        for m in rows:
            with warnings.catch_warnings(record=True, action="always") as raised:
                steps, values = _opened(program := program_at(m))
            samples.warnings |= {str(each.message): each.category for each in raised or ()}
            samples.values.setdefault(steps, {})[m] = values
            for name, buffer in program.buffers.items():
                samples._add_buffer(name, {m: buffer.nbytes}, buffer.align)
        return samples

    def _add_buffer(self, name: str, nbytes: dict[int, int], align: int) -> None:
        self.nbytes.setdefault(name, {}).update(nbytes)
        self.aligns[name] = max(align, self.aligns.get(name, 1))

    def add(self, later: _Samples) -> None:
        self.warnings |= later.warnings
        for steps, values in later.values.items():
            self.values.setdefault(steps, {}).update(values)
        for name, nbytes in later.nbytes.items():
            self._add_buffer(name, nbytes, later.aligns[name])


def _sampled(program_at: Callable[[int], Program], batches: Sequence[Sequence[int]]) -> Iterator[_Samples]:
    """Choosing a config takes milliseconds, and there may be many thousands of rows."""
    if len(batches) == 1:
        yield _Samples.of(program_at, batches[0])
        return
    pool = ProcessPoolExecutor(min(len(batches), len(os.sched_getaffinity(0))), multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_Samples.of, [program_at] * len(batches), batches)
    finally:
        pool.shutdown(cancel_futures=True)


def plans_for(
    program_at: Callable[[int], Program], rows: Sequence[int], advance: Callable[[int], object] = lambda _: None
) -> Plans:
    """Plans every M in `rows`, which rise. `advance` hears how many more are done."""
    _Samples.of(program_at, rows[-1:])  # a refusal of the largest call comes at once, and not after all the others
    samples, batches = _Samples(), [rows[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    for batch, found in zip(batches, _sampled(program_at, batches), strict=True):
        samples.add(found)
        advance(len(batch))
    for message, category in samples.warnings.items():
        warnings.warn(message, category, stacklevel=2)
    plans = [
        Plan(steps, list(values), [fit(list(values), column) for column in zip(*values.values(), strict=True)])
        for steps, values in samples.values.items()
    ]
    chosen = {m: index for index, plan in enumerate(plans) for m in plan.rows}
    workspace_bytes = max(samples.nbytes.pop(WORKSPACE, {}).values(), default=0)
    nbytes = {name: fit(list(sizes), list(sizes.values())) for name, sizes in samples.nbytes.items()}
    return Plans(plans, pieces(rows, [chosen[m] for m in rows]), nbytes, samples.aligns, workspace_bytes)
