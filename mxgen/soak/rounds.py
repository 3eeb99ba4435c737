"""A round: calls back to back, each into an output of its own, and then one comparison of them all."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

import mxgen
from mxgen.bench.timer import copies_needed
from mxgen.ops.gemm.steered import steered_gemm
from mxgen.ops.qtensor import TORCH_DTYPES
from mxgen.plan.gemm.examples import accumulated_input
from mxgen.plan.gemm.problem import Problem
from mxgen.soak import epilogues
from mxgen.soak.exact import Known, exact_product, group_ends, make_operand

CALLS = 24  # if their outputs fit in the bytes below
OUTPUT_BYTES = 2**28
FP8_DIVISOR = 64.0  # brings the products into range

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
        options |= epilogues.call_options(problem, place)
        if dtype.itemsize == 1:
            options["out_scale"] = torch.full((), FP8_DIVISOR, device=place)
        multiply = partial(mxgen.gemm, **options)
        if ends := group_ends(problem):
            multiply = partial(mxgen.grouped_gemm, offs=torch.tensor(ends, dtype=torch.int32, device=place), **options)
        if problem.constants:
            n, k = (getattr(problem, axis) if axis in problem.constants else None for axis in "nk")
            multiply = partial(steered_gemm, **multiply.keywords, steering=(n, k, ""), grouped=bool(ends))

        self._calls, self._inputs, results = [], [], []
        stacked = problem.grouping == "n" or problem.a.batch > 1
        names = problem.expression.inputs if problem.expression else ()
        for index, w in enumerate(weights.sets_for(problem)):
            a = make_operand(problem.a, place, 2 * index, stacked=stacked, cut=_cut(problem, "m"))
            self._calls.append(partial(multiply, a.stored, w.stored))
            exact = exact_product(problem, a, w)
            shape = (*exact.shape[:-1], problem.out_columns)
            inputs = epilogues.input_tensors(problem, shape, place, index)
            self._inputs.append(dict(zip(names, inputs, strict=True)))
            if problem.expression or problem.quantized:
                results.append(epilogues.expected_bytes(problem, exact, inputs, options))
            elif dtype.itemsize == 1:
                results.append([(exact / FP8_DIVISOR).clamp(-problem.out.number.max, problem.out.number.max).to(dtype)])
            else:
                results.append([exact.to(dtype)])
        turns = max(1, min(CALLS, OUTPUT_BYTES // results[0][0].nbytes) // len(results))
        self.size = turns * len(results)
        self._expected = [torch.stack(list(map(_words, plane))) for plane in zip(*results, strict=True)]
        self._rounds, self._wrong = torch.zeros(2, dtype=torch.int64, device=place)

        self._got: torch.Tensor | None = None  # a quantised result is always new
        self._accumulated = names[accumulated_input(problem)] if problem.in_place else None
        if problem.quantized is None:
            self._got = self._expected[0].new_empty((turns, *self._expected[0].shape))
            self._outputs = [words.view(dtype).view(shape) for words in self._got.flatten(0, 1)]
            self._reset(self._got)

    def __call__(self) -> None:
        if self._got is None:
            results = [self._call(index) for index in range(self.size)]
            for index, q in enumerate(results):
                planes = [_words(plane) for plane in (q.data, q.scale, q.global_scale)[: len(self._expected)]]
                pairs = zip(planes, self._expected, strict=True)
                self._wrong += torch.stack([(got != sets[index % len(sets)]).any() for got, sets in pairs]).any()
                for plane in planes:
                    plane.fill_(-1)  # a later call gets this memory
        else:
            for index, out in enumerate(self._outputs):
                self._call(index, out=out)
            self._wrong += (self._got != self._expected[0]).any(-1).sum()
            self._reset(self._got)
        self._rounds += 1

    def _call(self, index: int, **output: torch.Tensor) -> Any:
        index %= len(self._calls)
        inputs = self._inputs[index] | ({self._accumulated: output["out"]} if self._accumulated else {})
        return self._calls[index](**output, **({"inputs": inputs} if inputs else {}))

    def _reset(self, got: torch.Tensor) -> None:
        if self._accumulated is None:
            got.fill_(-1)  # NaN in every type, so an output that is not written counts as wrong
            return
        for index, out in enumerate(self._outputs):
            out.copy_(self._inputs[index % len(self._calls)][self._accumulated])

    def tally(self) -> tuple[int, int]:
        """The calls so far, and how many of them had a wrong bit. It waits for the device."""
        return int(self._rounds) * self.size, int(self._wrong)


def _cut(problem: Problem, rows: str) -> tuple[int, list[int]] | None:
    """How the offsets cut the operand whose rows are this axis."""
    return (int(problem.grouping == "k"), group_ends(problem)) if problem.grouping in (rows, "k") else None


def _words(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().view(_WORDS[math.gcd(tensor.nbytes, 8)])
