"""The configs that obey an explicit tile and schedule, or why there are none.

A family's options come only in the combinations that it offers. The tile, cluster, split and stages may then differ.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mxgen.errors import ArgumentError
from mxgen.plan.gemm.config import MAX_STAGES, Config
from mxgen.plan.gemm.families.interface import Family
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import Machine

Tile = tuple[int, int, int]
Pins = Mapping[str, Any]


def spelled(value: object) -> str:
    """As in a spec."""
    if isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    return value if isinstance(value, str) else json.dumps(value)


def steering(tile: Tile | None, pins: Pins) -> str:
    return ", ".join(f"{name} {spelled(value)}" for name, value in {"tile": tile, **pins}.items() if value is not None)


def pinned_value(config: Config, name: str) -> Any:
    """What a schedule's key must be to mean this config. None if its family has no such option."""
    return (config.cluster_m, config.cluster_n) if name == "cluster" else getattr(config, name, None)


def _style(config: Config) -> dict[str, int]:
    """The options that make one kind of kernel."""
    apart = ("cluster_m", "cluster_n", "split_k", "stages")
    return {name: value for name, value in config.options.items() if name not in apart}


def _made(like: Config, tile: Tile, **options: int) -> Config:
    m, n, k = tile
    return type(like)(like.family, m, n, k, **_style(like), **options)


def _obeying(config: Config, tile: Tile | None, pins: Pins) -> Config | None:
    """`config` with the pinned stages and split, if it has all else that is pinned."""
    for name, value in pins.items():
        if name == "stages" or (name == "split_k" and (value == 1 or config.split_k > 1)):
            config = replace(config, **{name: value})
        elif value != pinned_value(config, name) and (name, value) != ("cluster", (config.cluster,)):
            return None
    return config if tile in (None, config.tile) else None


def _varied(offered: Sequence[Config], tile: Tile | None, pins: Pins) -> Iterator[Config]:
    """Each style at the tile. Where they are pinned, also with any cluster or split that the style has elsewhere."""
    styles: dict[Config, list[Config]] = {}
    for config in offered:
        styles.setdefault(_made(config, (0, 0, 0)), []).append(config)
    for style, alike in styles.items():
        split_k = max(each.split_k for each in alike) if "split_k" in pins else 1
        clusters = {(each.cluster_m, each.cluster_n) for each in alike if "cluster" in pins} | {(1, 1)}
        tiles = [tile] if tile else dict.fromkeys(each.tile for each in alike)
        for each, (m, n) in itertools.product(tiles, sorted(clusters)):
            yield _made(style, each, split_k=split_k, **({"cluster_m": m, "cluster_n": n} if m * n > 1 else {}))


@dataclass(frozen=True)
class Offers:
    """What some families offer for one call. `misfit` says why a config cannot be built for it."""

    problem: Problem
    machine: Machine
    families: Sequence[Family[Any]]
    misfit: Callable[[Config], str | None]

    def _offered(self, wide: bool) -> list[Config]:
        return [config for family in self.families for config in family.configs(self.problem, self.machine, wide)]

    def _misfit(self, config: Config, pins: Pins) -> str | None:
        return self.misfit(config if "split_k" in pins else config.unsplit)

    def obeying(self, tile: Tile | None, pins: Pins, wide: bool = False) -> list[Config]:
        """The usual configs if any obey. Else the plain one of that tile, those of a search, or varied ones."""

        def kept(configs: Iterable[Config]) -> list[Config]:
            found = dict.fromkeys(filter(None, (_obeying(config, tile, pins) for config in configs)))
            fitting = [config for config in found if not self._misfit(config, pins)]
            # One that converts while it multiplies suits only large calls, so it cannot be all that there is.
            return fitting if any("overlap" in pins or "overlap" not in each.options for each in fitting) else []

        plain = (family.config_type(family.name, *tile) for family in self.families) if tile else ()
        if found := kept(self._offered(wide)) or kept(plain) or kept(every := self._offered(True)):
            return found
        varied = kept(_varied(every, tile, pins))
        fewest = min((len(_style(config)) for config in varied), default=0)
        return [config for config in varied if len(_style(config)) == fewest]

    def refusal(self, tile: Tile | None, pins: Pins) -> ArgumentError:
        """It blames the first choice that cannot be had with those before it, and offers values that can."""
        before = {name: value for name, value in pins.items() if name == "family"}
        if tile and not self.obeying(tile, before):
            return self._tile_refusal(tile, pins if self.obeying(None, pins, True) else before)
        for name, value in pins.items():
            if not self.obeying(tile, before | {name: value}):
                break
            before[name] = value
        return self._pin_refusal(name, value, tile, {key: before[key] for key in before if key != name})

    def _tile_refusal(self, tile: Tile, pins: Pins) -> ArgumentError:
        """The reason and the tiles on offer are those of one kind of kernel, so that they agree."""

        def distance(config: Config) -> float:
            return sum(abs(math.log(a / b)) for a, b in zip(config.tile, tile, strict=True))

        def misfit_at(config: Config, tile: Tile) -> str | None:
            return self._misfit(replace(config, m=tile[0], n=tile[1], k=tile[2]), pins)

        start = f"tile: got {list(tile)}, which cannot be built for {self.machine.target.name}"
        if not (others := self.obeying(None, pins, True)):
            return ArgumentError(f"{start}: {self.misfit(self.families[0].config_type(self.families[0].name, *tile))}")
        nearest, *_ = others = sorted(others, key=lambda config: (distance(config), len(config.options), config.tile))
        reason = misfit_at(nearest, tile) or "it does not fit without a cluster"
        fitting = dict.fromkeys(each.tile for each in others if not misfit_at(nearest, each.tile))
        kind = " with ".join(filter(None, (nearest.family, steering(None, _style(nearest)))))
        tiles = ", ".join(str(list(each)) for each in list(fitting)[:3])
        return ArgumentError(f"{start} as {kind}: {reason}. The nearest tiles that fit are {tiles}")

    def _pin_refusal(self, name: str, value: Any, tile: Tile | None, before: Pins) -> ArgumentError:
        offered = {pinned_value(config, name) for config in self._offered(True)} - {None}
        tried = {"stages": range(2, MAX_STAGES + 1), "split_k": (1, 2)}.get(name, sorted(offered))
        working = [each for each in tried if self.obeying(tile, {**before, name: each})]
        expected = " or ".join(map(spelled, working)) or f"no {name}"
        expected = f"{working[0]} to {working[-1]}" if name == "stages" and len(working) > 2 else expected
        pins = {**before, name: value}
        near = (*self.obeying(tile, before), *_varied(self._offered(True), tile, pins))
        reasons = (self._misfit(found, pins) for config in near if (found := _obeying(config, tile, pins)))
        reason = next(filter(None, reasons), "none of those kernels has it")
        given = f" with {text}" if (text := steering(tile, before)) else ""
        return ArgumentError(
            f"schedule.{name}: got {spelled(value)}, expected {expected} on {self.machine.target.name}{given}: {reason}"
        )
