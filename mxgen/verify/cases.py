"""Small programs with known answers, for kernels that must prove themselves. They run without torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from mxgen import reference
from mxgen.formats import E4M3, FP32, Format, Number, round_up
from mxgen.operand import Operand
from mxgen.plan.cast.problem import Cast, Result, Source
from mxgen.plan.cast.quantize import plan_quantize
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import output_is_aligned, resized, with_output_rows, with_quantized_result
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.moe.examples import resized_layer
from mxgen.plan.moe.kernels import FEW_PAIRS
from mxgen.plan.moe.layer import Layer
from mxgen.plan.moe.select import Way, plan_ways
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.reference import Quantized
from mxgen.reference.bound import OutputBound
from mxgen.reference.quantized import scale_dtype
from mxgen.targets import Machine
from mxgen.verify.cast_limits import check_cast
from mxgen.verify.samples import first_difference, varied_values

CAST_ROWS, CAST_K = 130, 272
LAYER_EXPERTS, LAYER_TOP, LAYER_WIDTH = 3, 2, 256
OUT_GLOBAL_SCALE = 2.0**-6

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
    planes = Operand(q.format, q.shape, q.data, scale, zero_point=q.zero_point).buffers(name)
    return {buffer: plane.tobytes() for buffer, plane in planes.items()}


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


def _elements(data: np.ndarray, number: Number, view: View, shape: tuple[int, int]) -> np.ndarray:
    """The bytes of each element of one matrix in its buffer, as a view."""
    size = number.bytes_for(1)
    strides = size * view.row_stride, size, 1
    return np.lib.stride_tricks.as_strided(data[view.pointer.offset :], (*shape, size), strides)


def _blank(pointer: Pointer) -> np.ndarray:
    """A whole buffer of NaN."""
    return np.full(pointer.offset + pointer.reach, 0xFF, np.uint8)


def _epilogue_buffers(problem: Problem) -> tuple[dict[str, bytes], dict[str, np.ndarray]]:
    """The buffers of the output and of the expression's inputs, and the inputs' values by their names."""
    m, columns, q = problem.m, problem.out_columns, problem.quantized.matrix if problem.quantized else None
    outputs = [problem.out.data] if q is None else [q.data.pointer, q.scale.pointer]
    pointers = outputs + [each.view.pointer for each in problem.inputs]
    buffers = {pointer.buffer.name: _blank(pointer) for pointer in pointers if pointer.buffer}
    values, names = {}, problem.expression.inputs if problem.expression else ()
    for seed, (name, given) in enumerate(zip(names, problem.inputs, strict=True), start=2):
        assert given.view.pointer.buffer is not None
        shape = m if given.kind in ("row", "matrix") else 1, columns if given.kind in ("column", "matrix") else 1
        data = np.frombuffer(_bytes_of(_values(seed, *shape), given.number), np.uint8).reshape(*shape, -1)
        _elements(buffers[given.view.pointer.buffer.name], given.number, given.view, shape)[...] = data
        values[name] = _values_in(data, given.number, *shape)
    contents = {name: data.tobytes() for name, data in buffers.items()}
    if q is not None and q.global_scale.pointer:
        contents["out_global"] = np.float32(OUT_GLOBAL_SCALE).tobytes()
    return contents, values


def _quantized_in(memory: Mapping[str, np.ndarray], q: PlacedOperand) -> Quantized:
    rows, columns = q.format.scale_shape(q.rows, q.k)
    scale: np.ndarray = memory["out_scale"].reshape(q.batch, -1)
    if q.swizzled:
        scale = reference.unswizzle_scales(scale, rows, columns)
    scale = scale.view(scale_dtype(q.format.scale)).reshape(q.batch, rows, columns)
    global_scale = memory["out_global"].view(np.float32).reshape(()) if q.global_scale.pointer else None
    return Quantized(memory["out"].reshape(q.batch, q.rows, -1), scale, q.format, q.k, global_scale)


def _small_call(problem: Problem, config: Config) -> Problem:
    """The call on a few tiles. It keeps all that the kernels of an epilogue depend on: see `plan.variants`.

    Sizes that a spec compiles in are arguments here, as the reference would take too long at those.
    """
    m, n, k = config.m + 9, 2 * config.n + 24, 4 * config.k + 64
    single = replace(problem, groups=1, tile=None, constants="")
    if problem.expression is None and problem.quantized is None:
        return resized(single, m, n, k)
    if problem.quantized is not None:
        stack = problem.quantized.matrix.batch > problem.out_matrices
        q, derive = problem.quantized.matrix, problem.quantized.derive
        m = round_up(m, 1 + stack)
        single = with_quantized_result(single, q.format, q.scale_layout, derive=derive, stack=1 + stack)
    per_output = 2 if problem.gated else 1
    whole_groups = problem.gated and problem.w.format.group_rows > 1 and problem.out_columns % 128 == 0
    last_columns = 0 if whole_groups else 32 + problem.out_columns % 32
    n = per_output * (round_up(2 * config.n // per_output, 128) + last_columns)
    small = resized(single, m, n, k)
    return small if problem.quantized else with_output_rows(small, aligned=output_is_aligned(problem))


def gemm_trial(problem: Problem, machine: Machine, config: Config) -> Trial:
    """The kernel that `config` gives for `problem`, on a few ragged tiles. One block takes all if it is persistent."""
    small = _small_call(problem, config)
    m, n, k, a, w, out = small.m, small.n, small.k, small.a, small.w, small.out

    def setup() -> tuple[dict[str, bytes], Judge]:
        qa, qw = _quantized(_values(0, m, k), a.format), _quantized(_values(1, n, k), w.format)
        contents, inputs = _epilogue_buffers(small)
        contents |= _stored("a", qa, a.scale_layout) | _stored("w", qw, w.scale_layout)
        contents["offsets"] = np.int32({"m": m, "n": n}.get(problem.grouping, k)).tobytes()
        bound = OutputBound(qa, qw, None, small.precision, small.expression, inputs, small.interleaved)

        def judge(memory: Mapping[str, np.ndarray]) -> str | None:
            if small.quantized is not None:
                got = _quantized_in(memory, small.quantized.matrix)
                return check_cast(got, bound.limits(FP32).reshaped(got.shape), derived=small.quantized.derive)
            shape = m, small.out_columns
            data = _elements(memory["out"], out.number, View(out.data, 0, out.row_stride), shape)
            return bound.check(_values_in(data, out.number, *shape), out.number)

        return contents, judge

    return Trial(plan_gemm(small, replace(machine, sms=1), replace(config, split_k=min(config.split_k, 2))), setup)


def moe_trial(layer: Layer, machine: Machine, ways: tuple[Way, Way]) -> Trial:
    """The kernels of `layer`, on a small one. Each output takes one hidden value, which keeps its limits narrow."""
    tokens = 9 + FEW_PAIRS // LAYER_TOP * (layer.pairs > FEW_PAIRS)
    small = resized_layer(layer, tokens, LAYER_EXPERTS, LAYER_TOP, LAYER_WIDTH, LAYER_WIDTH)
    number = small.x.number

    def setup() -> tuple[dict[str, bytes], Judge]:
        random, x = np.random.default_rng(0), _bytes_of(_values(0, tokens, LAYER_WIDTH), number)
        ids = random.integers(-1, LAYER_EXPERTS + 1, (tokens, LAYER_TOP), np.int32)
        weights = random.random(ids.shape, np.float32)
        dense = _values(1, LAYER_EXPERTS * small.w_in.rows, LAYER_WIDTH).reshape(small.w_in.shape)
        sparse = np.stack([np.eye(LAYER_WIDTH)[random.permutation(LAYER_WIDTH)] for _ in range(LAYER_EXPERTS)])
        w_in, w_out = _quantized(dense, small.w_in.format), _quantized(sparse, small.w_out.format)
        contents = _stored("w_in", w_in, small.w_in.scale_layout) | _stored("w_out", w_out, small.w_out.scale_layout)
        contents |= {"x": x, "expert_ids": ids.tobytes(), "expert_weights": weights.tobytes()}
        call = reference.MoeCall(
            _values_in(np.frombuffer(x, np.uint8), number, tokens, LAYER_WIDTH),
            w_in,
            w_out,
            ids,
            weights,
            number,
            epilogue=small.expression.text if small.expression else None,
            interleaved=small.interleaved,
            activation=small.activation,
            precision=small.precision,
        )

        def judge(memory: Mapping[str, np.ndarray]) -> str | None:
            return reference.check_moe(_values_in(memory["out"], number, tokens, LAYER_WIDTH), call)

        return contents | {"out": _blank(small.out).tobytes()}, judge

    return Trial(plan_ways(small, replace(machine, sms=2), *ways), setup)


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
