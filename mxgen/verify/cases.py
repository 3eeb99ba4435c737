"""Small programs with known answers, for kernels that must prove themselves. They run without torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mxgen import reference
from mxgen.formats import E4M3, Format, Number
from mxgen.plan.cast.problem import Cast, Result, Source
from mxgen.plan.cast.quantize import plan_quantize
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import resized
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.reference import Quantized
from mxgen.targets import Machine
from mxgen.verify.samples import first_difference, varied_values

CAST_ROWS, CAST_K = 130, 272

Judge = Callable[[Mapping[str, np.ndarray]], str | None]
"""Takes the buffers after a run, and describes the first wrong value if there is one."""


@dataclass(frozen=True)
class Trial:
    """`setup` gives the buffers' contents and a judge. It is not called when the verdict is known."""

    program: Program
    setup: Callable[[], tuple[dict[str, bytes], Judge]]


def _values(seed: int, rows: int, k: int) -> np.ndarray:
    return varied_values(np.random.default_rng(seed), (rows, k)).astype(np.float32)


def _quantized(values: np.ndarray, format: Format, scale_rounding: str | None = None) -> Quantized:
    global_scale = np.float32(1) if format.scale == E4M3 else None
    return reference.quantize(values, format, scale_rounding=scale_rounding, global_scale=global_scale)


def _stored(name: str, q: Quantized, scale_layout: str) -> dict[str, bytes]:
    if q.scale is None:
        return {name: q.data.tobytes()}
    scale = reference.swizzle_scales(q.scale) if scale_layout == "swizzled" else q.scale
    return {name: q.data.tobytes(), f"{name}_scale": scale.tobytes()}


def _bytes_of(values: np.ndarray, number: Number) -> bytes:
    return reference.pack(reference.encode(values, number), number).tobytes()


def _values_in(data: np.ndarray, number: Number, rows: int, columns: int) -> np.ndarray:
    return reference.decode(reference.unpack(data.reshape(rows, -1), number, columns), number)


def _poisoned(expected: Mapping[str, bytes]) -> tuple[dict[str, bytes], Judge]:
    """Outputs that start with every bit wrong, and a judge that wants every bit right."""
    wanted = {name: np.frombuffer(data, np.uint8) for name, data in expected.items()}

    def judge(memory: Mapping[str, np.ndarray]) -> str | None:
        return next(filter(None, (first_difference(name, memory[name], right) for name, right in wanted.items())), None)

    return {name: (~right).tobytes() for name, right in wanted.items()}, judge


def gemm_trial(problem: Problem, machine: Machine, config: Config) -> Trial:
    """The kernel that `config` gives for `problem`, on six ragged tiles. One block takes all if it is persistent."""
    m, n, k = config.m + 9, 2 * config.n + 24, 4 * config.k + 64
    a, w, out = problem.a, problem.w, problem.out.number
    small = resized(replace(problem, groups=1, tile=None), m, n, k)

    def setup() -> tuple[dict[str, bytes], Judge]:
        qa, qw = _quantized(_values(0, m, k), a.format), _quantized(_values(1, n, k), w.format)
        contents = _stored("a", qa, a.scale_layout) | _stored("w", qw, w.scale_layout)
        contents["out"] = b"\xff" * out.bytes_for(m * n)
        contents["offsets"] = np.int32({"m": m, "n": n}.get(problem.grouping, k)).tobytes()

        def judge(memory: Mapping[str, np.ndarray]) -> str | None:
            got = _values_in(memory["out"], out, m, n)
            return reference.check_matmul(got, qa, qw, out=out, precision=problem.precision)

        return contents, judge

    return Trial(plan_gemm(small, replace(machine, sms=1), replace(config, split_k=min(config.split_k, 2))), setup)


def quantize_trial(cast: Cast, machine: Machine) -> Trial:
    """The plain row-wise cast between the same formats: all variants of it use the same conversions."""
    source, format, scale_layout = cast.x.number, cast.result.matrix.format, cast.result.matrix.scale_layout
    x = Source(source, Pointer(Buffer("x", source.bytes_for(CAST_ROWS * CAST_K))), CAST_ROWS, CAST_K, CAST_K)
    matrix = PlacedOperand.dense("q", format, CAST_ROWS, CAST_K, scale_layout=scale_layout)
    result = Result(replace(matrix, global_scale=View(Pointer(Buffer("global", 4)))))

    def setup() -> tuple[dict[str, bytes], Judge]:
        # Rounding to a coarser type first makes many ties.
        values = _values(0, CAST_ROWS, CAST_K) * 16
        values[::2] = reference.decode(reference.encode(values[::2], E4M3), E4M3)
        data = _bytes_of(values, source)
        values = _values_in(np.frombuffer(data, np.uint8), source, CAST_ROWS, CAST_K).astype(np.float32)
        outputs, judge = _poisoned(_stored("q", _quantized(values, format, cast.scale_rounding), scale_layout))
        return outputs | {"x": data, "global": np.float32(1).tobytes()}, judge

    return Trial(plan_quantize(Cast(x, result, scale_rounding=cast.scale_rounding), machine), setup)
