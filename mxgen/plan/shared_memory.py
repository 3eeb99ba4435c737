"""The map of a kernel's shared memory. The source derives the same offsets, and asserts that the two agree."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Region:
    name: str  # its offset is SMEM_<NAME> in the source
    nbytes: int
    holds: str
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@dataclass(frozen=True)
class SharedMemory:
    """Each overlay is a run of regions from offset 0. A kernel uses one overlay at a time."""

    overlays: tuple[tuple[Region, ...], ...] = ()

    @classmethod
    def of(cls, *overlays: Iterable[Region]) -> SharedMemory:
        """Lays each overlay's regions end to end, and leaves out those that are empty."""
        placed = []
        for regions in overlays:
            run: list[Region] = []
            for region in regions:
                if region.nbytes:
                    run.append(replace(region, offset=run[-1].end if run else 0))
            placed.append(tuple(run))
        return cls(tuple(filter(None, placed)))

    @property
    def nbytes(self) -> int:
        return max((run[-1].end for run in self.overlays), default=0)


NO_SHARED_MEMORY = SharedMemory()
