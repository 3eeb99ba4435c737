"""Serves calls that differ from an earlier one only in their number of rows, with no checks and from few plans."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from mxgen.ops.choices import keeping
from mxgen.ops.dispatch import PREPARED, Prepared, Runner, Tensors, allocator, launching, launching_several
from mxgen.plan.program import Kernel, Program
from mxgen.plan.ranges import MANY, range_of, ranges_up_to
from mxgen.plan.varying import RangePlan
from mxgen.progress import tracked
from mxgen.runtime.device import Device, Launcher
from mxgen.runtime.gpu import Gpu

MOST_ROWS = 2**20

_recordings: list[dict[AnyRows, None]] = []

Allocate = Callable[[torch.device, Sequence[int], torch.dtype], Callable[[], Tensor]]


class Resizable(Protocol):
    """A call, described without tensors."""

    def with_rows(self, rows: int, /) -> Self: ...


Planner = Callable[[Device, Any], Callable[[Any], Program]]
"""Makes the choices for a described call. What it returns plans that call, or any other in its range of M."""


def planned(planner: Planner, device: Device, place: torch.device, described: Any, buffers: Sequence[str]) -> Runner:
    plan = functools.partial(_program, planner, described)
    return Runner(device, place, plan(device), buffers, plan)


def _program(planner: Planner, described: Any, device: Device) -> Program:
    return planner(device, described)(described)


@dataclass(frozen=True)
class Template:
    """A prepared call that may stand for others. `growing` names the tensors that have a row for each of its rows.

    So have its results, or they keep their shape. For those that do neither, `shapes` has a function of the rows, by
    their index. A call that makes no result has `into`, which prepares another from its runner and its tensors.
    """

    run: Prepared
    runner: Runner
    described: Resizable
    planner: Planner
    growing: frozenset[str] = frozenset()
    allocate: Allocate = allocator
    shapes: Mapping[int, Callable[[int], Sequence[int]]] = field(default_factory=dict)
    into: Callable[[Runner, Tensors], Prepared] | None = None

    def __call__(self, tensors: Tensors, addresses: list[int]) -> Any:
        return self.run(tensors, addresses)


class _Piece:
    """The values of M in one range that share their launches. It is loaded when one of them is first called."""

    def __init__(self, plan: RangePlan) -> None:
        self.plan = plan
        self.launcher_at: Callable[[int], Launcher] | None = None


class AnyRows:
    """Prepares `template` for any number of rows. `result` is what it gave for rows of the shape `leading`."""

    def __init__(self, template: Template, leading: Sequence[int], result: Tensor | list[Tensor]) -> None:
        self._template, self._runner, self._several = template, template.runner, isinstance(result, list)
        self._results = [
            (template.shapes.get(index), each.shape[:-1] == leading, each.shape, each.dtype, each.device)
            for index, each in enumerate(result if isinstance(result, list) else [result])
        ]
        self._pieces: dict[int, _Piece] = {}
        self.is_ready = False
        for calls in _recordings:
            calls[self] = None

    @property
    def device(self) -> Device:
        return self._runner.device

    def prepared(self, tensors: Tensors) -> Prepared:
        for calls in _recordings:
            calls[self] = None
        (*leading, _), template = tensors[0].shape, self._template
        m = math.prod(leading)
        piece = self._pieces.get(m) or self._plan(m)
        launcher_at = piece.launcher_at or self._load(piece)
        loaded = launcher_at(m), piece.plan.workspace_bytes(m)
        runner = self._runner.sibling(loaded, functools.partial(self._program, m))
        if template.into:
            return template.into(runner, tensors)
        allocators = [
            template.allocate(place, shape_at(m) if shape_at else (*leading, shape[-1]) if grows else shape, dtype)
            for shape_at, grows, shape, dtype, place in self._results
        ]
        return launching_several(runner, allocators) if self._several else launching(runner, allocators[0])

    def plan_ahead(self) -> list[Kernel]:
        """Plans every M up to `MANY`, and the largest of each further range. Returns the kernels that they launch."""
        sizes = (m for rows in ranges_up_to(MOST_ROWS) for m in (rows if rows.start <= MANY else rows[-1:]))
        with keeping((self._template.described.with_rows(MANY), self.device.machine)):
            pieces = dict.fromkeys(self._pieces.get(m) or self._plan(m) for m in sizes)
        return [launch.kernel for piece in pieces for launch in piece.plan.program.launches]

    def load_ahead(self) -> None:
        for piece in dict.fromkeys(self._pieces.values()):
            if piece.launcher_at is None:
                self._load(piece)
        self.is_ready = True

    def _program(self, m: int, device: Device) -> Program:
        return _program(self._template.planner, self._template.described.with_rows(m), device)

    def _plan(self, m: int) -> _Piece:
        """Longer calls hide the time that it takes to plan each alone, and are not kept here."""
        described = self._template.described
        plan = self._template.planner(self.device, described.with_rows(m))
        rows = range_of(m) if m <= MANY else range(m, m + 1)
        piece = _Piece(RangePlan.of(lambda each: plan(described.with_rows(each)), rows, m))
        if m <= MANY:
            self._pieces |= dict.fromkeys(piece.plan.served, piece)
        return piece

    def _load(self, piece: _Piece) -> Callable[[int], Launcher]:
        device, plan, buffers = self.device, piece.plan, self._runner.buffers
        if isinstance(device, Gpu):
            piece.launcher_at = device.prepare_range(plan, buffers)
        else:
            piece.launcher_at = lambda m: device.prepare(plan.at(m), buffers)
        return piece.launcher_at


@contextlib.contextmanager
def recording() -> Iterator[Collection[AnyRows]]:
    """Yields a collection, which gains the `AnyRows` of each call that has one."""
    calls: dict[AnyRows, None] = {}
    _recordings.append(calls)
    PREPARED.forget_sizes()  # a warm call passes them by
    try:
        yield calls
    finally:
        _recordings[:] = [each for each in _recordings if each is not calls]


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For calls that another will stand for, with the same kernels."""
    before = [(calls, set(calls)) for calls in _recordings]
    yield
    for calls, known in before:
        for each in calls.keys() - known:
            del calls[each]
        PREPARED.forget_sizes()  # whoever else makes them must be recorded


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Plans are many small objects that all stay, so Python would search its whole heap for garbage again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def ready(calls: Collection[AnyRows]) -> None:
    """After this, these calls compile nothing for up to `MOST_ROWS` rows, and plan nothing for up to `MANY`."""
    kernels: dict[Device, list[Kernel]] = defaultdict(list)
    calls = [call for call in calls if not call.is_ready]
    for call in tracked(calls, "Planning"):
        kernels[call.device] += call.plan_ahead()
    for device, wanted in kernels.items():
        if isinstance(device, Gpu):
            device.load(wanted)
    for call in calls:
        call.load_ahead()
