"""A round: calls back to back, each into an output of its own, and then one comparison of them all."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import mxgen
from mxgen.bench.timer import copies_needed
from mxgen.ops.qtensor import TORCH_DTYPES
from mxgen.plan.gemm.problem import Problem
from mxgen.soak.exact import Known, exact_product, group_ends, make_operand

CALLS = 24  # if their outputs fit in the bytes below
OUTPUT_BYTES = 2**28
FP8_DIVISOR = 64.0  # brings the sums into range

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Weights:
    """Keeps the last weights that were made, as the next problem often has the same."""

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self._key: object = None
        self._sets: list[Known] = []

    def sets_for(self, problem: Problem) -> list[Known]:
        """Enough to outgrow L2. All differ, so that what a call leaves in the workspace is wrong for the next."""
        w, cut = problem.w, _cut(problem, "n")
        if self._key != (w, cut):
            self._key, self._sets = (w, cut), []
        nbytes = problem.a.nbytes + w.nbytes + problem.out.number.bytes_for(problem.m * problem.n)
        count, stacked = copies_needed(nbytes, self.place), problem.grouping == "m" or w.batch > 1
        for index in range(len(self._sets), count):
            self._sets.append(make_operand(w, self.place, 2 * index + 1, stacked=stacked, cut=cut))
        return self._sets[:count]


class Round:
    """Calling it runs one, with no wait for the device, so it can be recorded in a graph."""

    def __init__(self, problem: Problem, weights: Weights) -> None:
        place, dtype = weights.place, TORCH_DTYPES[problem.out.number]
        options: dict[str, Any] = {"precision": problem.precision, "batch_invariant": problem.batch_invariant}
        if dtype.itemsize == 1:
            options["out_scale"] = torch.full((), FP8_DIVISOR, device=place)
        multiply: Callable[..., object] = partial(mxgen.gemm, **options)
        if ends := group_ends(problem):
            multiply = partial(mxgen.grouped_gemm, offs=torch.tensor(ends, dtype=torch.int32, device=place), **options)

        self._calls, results = [], []
        stacked = problem.grouping == "n" or problem.a.batch > 1
        for index, w in enumerate(weights.sets_for(problem)):
            a = make_operand(problem.a, place, 2 * index, stacked=stacked, cut=_cut(problem, "m"))
            self._calls.append(partial(multiply, a.stored, w.stored))
            exact = exact_product(problem, a, w)
            if dtype.itemsize == 1:
                exact = (exact / FP8_DIVISOR).clamp(-problem.out.number.max, problem.out.number.max)
            results.append(exact.to(dtype))
        turns = max(1, min(CALLS, OUTPUT_BYTES // results[0].nbytes) // len(results))
        self.size = turns * len(results)
        self._expected = torch.stack([_words(result) for result in results])
        self._got = self._expected.new_full((turns, *self._expected.shape), -1)
        self._outputs = [words.view(dtype).view(results[0].shape) for words in self._got.flatten(0, 1)]
        self._rounds, self._wrong = torch.zeros(2, dtype=torch.int64, device=place)

    def __call__(self) -> None:
        for index, out in enumerate(self._outputs):
            self._calls[index % len(self._calls)](out=out)
        self._wrong += (self._got != self._expected).any(-1).sum()
        self._rounds += 1
        self._got.fill_(-1)  # NaN in every type, so an output that is not written counts as wrong

    def tally(self) -> tuple[int, int]:
        """The calls so far, and how many of them had a wrong bit. It waits for the device."""
        return int(self._rounds) * self.size, int(self._wrong)


def _cut(problem: Problem, rows: str) -> tuple[int, list[int]] | None:
    """How the offsets cut the operand whose rows are this axis."""
    return (int(problem.grouping == "k"), group_ends(problem)) if problem.grouping in (rows, "k") else None


def _words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(_WORDS[math.gcd(tensor.nbytes, 8)])
