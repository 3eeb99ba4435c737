"""Orders of K in which a row of activations may lie.

wgmma fixes which places along K each thread's registers stand for, but not which elements go there. If activations
come in the order in which 4-bit codes decode most cheaply, the weights can stay as they are stored.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class KOrder:
    """Each `span` elements change places among themselves. A row is filled up with zeros to a whole number of spans."""

    name: str
    sources: tuple[int, ...]  # bit i of an element's place is bit `sources[i]` of its k

    @property
    def span(self) -> int:
        return 1 << len(self.sources)

    @property
    def piece(self) -> int:
        """How many neighbours stay together."""
        return 1 << next(bit for bit, source in enumerate(self.sources) if source != bit)

    def place_of(self, k: int) -> int:
        return k - k % self.span + sum((k >> source & 1) << bit for bit, source in enumerate(self.sources))

    def moves(self, *, inverse: bool = False) -> list[tuple[int, int]]:
        """The same as masks, each with how far left its bits move. `inverse` goes from a place to its k."""
        masks: dict[int, int] = {}
        for bit, source in enumerate(self.sources):
            start, end = (bit, source) if inverse else (source, bit)
            masks[end - start] = masks.get(end - start, 0) | 1 << start
        return [(mask, shift) for shift, mask in masks.items()]


BY_WORDS = KOrder("by_words", (2, 3, 4, 0, 1))
"""For 16-bit values. A thread's places hold one word of 8 codes, whose pairs are the codes i and i + 4."""

BY_BYTES = KOrder("by_bytes", (0, 3, 4, 1, 2))
"""The same, where a pair is the two codes of one byte."""

BY_BLOCKS = KOrder("by_blocks", (0, 1, 5, 6, 2, 3, 4))
"""For FP8. A thread's places in four wgmmas hold 32 neighbours, which need only one or two scales."""
