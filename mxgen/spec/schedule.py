"""A matmul spec's keys that steer its kernels: `n`, `k`, `tile` and `schedule`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from mxgen.errors import SpecError
from mxgen.spec.document import from_python
from mxgen.spec.keys import FAMILY_FREE_KEYS, MAX_CLUSTER, MAX_SIZE, SCHEDULE_KEYS
from mxgen.spec.model import Pin, Schedule, Spec
from mxgen.spec.values import Field
from mxgen.targets import TARGETS

T = TypeVar("T")


def with_steering_keys(spec: Spec, fields: Mapping[str, Field]) -> Spec:
    """`spec` has its other keys."""
    if field := fields.get("tile"):
        tiles = _by_target(field, Field.tile, each_own=field.node.pairs is not None)
        spec = replace(spec, tiles=tiles, tile_origin=field.origin)
    if field := fields.get("schedule"):
        each_own = any(Field("", key).is_target for key, _ in field.node.pairs or ())
        spec = replace(spec, schedules=_by_target(field, _schedule, each_own=each_own), schedule_origin=field.origin)
    for axis in "nk":
        if (field := fields.get(axis)) and spec.grouping == axis:
            raise field.error(f"no {axis} with grouping {axis}, since the offsets cut that size")
    if field := fields.get("n"):
        spec = replace(spec, n=(n := field.integer(1, MAX_SIZE)))
        if spec.gated and n % 2:
            raise field.error("an even number: half for gate and half for up")
    if field := fields.get("k"):
        spec = replace(spec, k=(k := field.integer(1, MAX_SIZE)))
        if any(k * operand.format.element.bits % 8 for operand in (spec.a, spec.b)):
            raise field.error("a number of elements that fills whole bytes")
    return spec


def _by_target(field: Field, read: Callable[[Field], T | None], *, each_own: bool) -> tuple[tuple[str, T], ...]:
    """One value for all targets, or with `each_own` a mapping. Targets that are left to mxgen are left out."""
    values: dict[str, T | None] = {} if each_own else dict.fromkeys(TARGETS, read(field))
    for key, value in (field.node.pairs or ()) if each_own else ():
        target = Field(field.key, key).target().name
        if target in values:
            raise SpecError(f"{key.where}: {field.key}.{target}: repeated key")
        values[target] = read(Field(f"{field.key}.{target}", value))
    return tuple((name, found) for name in TARGETS if (found := values.get(name)))


def _pin(name: str, field: Field) -> Pin:
    values = SCHEDULE_KEYS[name].values
    if name == "cluster":
        if len(blocks := field.integers()) not in (1, 2) or not all(1 <= each <= MAX_CLUSTER for each in blocks):
            raise field.error(f"the blocks along M and N, such as [2, 1], or their number, up to {MAX_CLUSTER}")
        return blocks
    if "enum" in values:
        return str(field.choice(values["enum"]))
    return field.flag() if values["type"] == "boolean" else field.integer(values["minimum"], values["maximum"])


def _schedule(field: Field) -> Schedule | None:
    fields = {} if field.word == "auto" else field.fields(tuple(SCHEDULE_KEYS))
    pins = {name: _pin(name, fields[name]) for name in SCHEDULE_KEYS if name in fields and fields[name].word != "auto"}
    if "family" not in pins and (own := next((name for name in pins if name not in FAMILY_FREE_KEYS), None)):
        raise SpecError(f"{fields[own].origin}: got it with no family, expected both: it is an option of some families")
    return Schedule(tuple(pins.items())) if pins else None


def read_schedule(text: str) -> Schedule | None:
    """From its `text`."""
    pairs = (pair.partition("=") for pair in text.split())
    return _schedule(Field("schedule", from_python({name: value for name, _, value in pairs})))
