"""The call that is exported: its tensors, and its program at any M."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from mxgen.epilogue import Expression
from mxgen.errors import ArgumentError, SpecError
from mxgen.formats import BF16, E4M3, FP32, WHOLE, Element, Number
from mxgen.operand import PLANES
from mxgen.plan.calls import Sizes, blaming, plan_call, quantize_call, whole_matmul_call
from mxgen.plan.cast.quantize import plan_quantize
from mxgen.plan.gemm.examples import example_input
from mxgen.plan.gemm.problem import Bias, Problem
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.spec import OperandSpec, Spec
from mxgen.targets import Machine

Shape = tuple[int | str, ...]

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


@dataclass(frozen=True)
class Tensor:
    """One that the caller supplies, in the buffer `name`. It is contiguous."""

    name: str
    holds: str  # for people
    written: bool = False
    optional: bool = False
    one_float: bool = False  # so no kernel needs it to be aligned any further


@dataclass(frozen=True)
class ExportedCall:
    spec: Spec
    machine: Machine
    sizes: Sizes
    types: Mapping[str, Number] = field(default_factory=dict)  # of the bias and the epilogue's inputs, by their names
    eps: float | None = None  # of RMSNorm

    def __post_init__(self) -> None:
        spec = self.spec
        if spec.op == "moe" or spec.grouping in ("n", "k") or (spec.grouping == "m" and spec.a.swizzled):
            raise SpecError(
                f"{spec.origin}: cannot be exported: expected a gemm, a cast, or a grouped_gemm along m whose a has "
                "plain scales or none"
            )
        typed = ("bias", *dict(spec.epilogue_inputs)) if spec.is_matmul else ()
        if unknown := sorted(self.types.keys() - set(typed)):
            expected = f"one of {', '.join(typed)}" if typed else "none: the spec gives a cast's types"
            raise ArgumentError(f"dtype: got one for {unknown[0]!r}, expected {expected}")
        if self.eps is not None and not (spec.prologue == "rmsnorm" and 0 <= self.eps <= FP32.max):
            raise ArgumentError(f"eps: got {self.eps}, expected a number from 0 up, and a spec with prologue: rmsnorm")

    @property
    def groups(self) -> int:
        return self.sizes.get("G", 1)

    @property
    def max_m(self) -> int:
        """With offsets, M counts the rows of all groups."""
        return self.sizes["M"] * (self.groups if self.spec.grouping == "m" else 1)

    def program(self, m: int) -> Program:
        spec, sizes = self.spec, self.sizes | {"M": m}
        with blaming(spec):
            if spec.is_matmul:
                return plan_gemm(self._matmul(m), self.machine)
            if self.eps is not None:
                return plan_quantize(replace(quantize_call(spec, sizes), eps=self.eps), self.machine)
            return plan_call(spec, self.machine, sizes)

    def _type_of(self, name: str) -> Number:
        own = self.spec.out
        return self.types.get(name, own if own.bits > 8 and self.spec.quantized is None else BF16)

    def _matmul(self, m: int) -> Problem:
        """With a bias, and with a divisor for FP8 output. Kernels take a null pointer for either."""
        spec, n, bias = self.spec, self.sizes["N"], self._type_of("bias")
        problem = whole_matmul_call(spec, self.machine.target, m, n, self.sizes["K"], self.groups)
        inputs = (
            example_input(problem, index, kind, self._type_of(name))
            for index, (name, kind) in enumerate(spec.epilogue_inputs)
        )
        biases = Pointer(Buffer("bias", bias.bytes_for(self._biases * n)))
        problem = replace(problem, inputs=tuple(inputs), bias=Bias(biases, bias, n * (self._biases > 1)))
        return replace(problem, out_divisor=Pointer(Buffer("out_scale", 4))) if spec.out.bits == 8 else problem

    @property
    def _biases(self) -> int:
        return self.groups if self.spec.grouping == "m" else 1

    @property
    def tensors(self) -> list[Tensor]:
        spec, shape = self.spec, ("m", self.sizes["K"])
        if spec.is_matmul:
            return list(self._matmul_tensors())
        if spec.op == "dequantize":
            return [*_planes("q", spec.a, shape), Tensor("out", _of(spec.out, shape), written=True)]
        others = {"rmsnorm": shape[1:], "swiglu": shape}
        other = [Tensor("other", _of(spec.inputs[0], others[spec.prologue]))] if spec.prologue else []
        return [Tensor("x", _of(spec.inputs[0], shape)), *other, *_planes("q", spec.a, shape, written=True)]

    def _matmul_tensors(self) -> Iterator[Tensor]:
        spec, n, k = self.spec, self.sizes["N"], self.sizes["K"]
        stack = (self.groups,) * (self.groups > 1)
        rows: Shape = ("m",) if spec.grouping == "m" else (*stack, "m")
        columns = n // 2 if spec.gated else n
        yield from _planes("a", spec.a, (*rows, k))
        yield from _planes("w", spec.b, (*stack, n, k))
        if spec.grouping == "m":
            yield Tensor("offs", f"int32 ({self.groups}): the row at which each group ends")
        yield Tensor("bias", _of(self._type_of("bias"), (*stack, n) if self._biases > 1 else (n,)), optional=True)
        shapes: dict[str, Shape] = {"scalar": (1,), "row": rows, "column": (columns,), "matrix": (*rows, columns)}
        for index, (name, kind) in enumerate(spec.epilogue_inputs):
            number = self._type_of(name)
            yield Tensor(f"input{index}", _of(number, shapes[kind]), one_float=(kind, number) == ("scalar", FP32))
        if spec.out.bits == 8:
            yield Tensor("out_scale", "one fp32 that divides the result", optional=True, one_float=True)
        if spec.quantized:
            yield from _planes("out", spec.quantized, (*rows, columns), written=True)
        else:
            yield Tensor("out", _of(spec.out, (*rows, columns)), written=True)

    @property
    def summary(self) -> str:
        """What it computes. It holds none of the spec's text."""
        spec = self.spec
        if spec.op == "dequantize":
            return "out = the values of q"
        if spec.op == "quantize":
            eps = quantize_call(spec, self.sizes).eps if self.eps is None else self.eps
            values = {None: "x", "rmsnorm": f"rmsnorm(x, eps = {eps:g}) * other", "swiglu": "silu(x) * other"}
            return f"q = {values[spec.prologue]}, cast to {spec.a.format.name}"
        product = "a @ w.T + bias" + ", each group of rows by its own matrix" * (spec.grouping == "m")
        if (expression := spec.expression) is None:
            return f"out = {product}"
        parts = "even and odd columns" if spec.interleaved else "halves"
        given = f"gate and up are the {parts} of" if expression.gated else "y ="
        return f"out = {_spelled(expression, len(expression.steps) - 1)}, where {given} {product}"


def _of(number: Element, shape: Shape) -> str:
    return f"{number.name} ({', '.join(map(str, shape))})"


def _planes(name: str, operand: OperandSpec, shape: Shape, *, written: bool = False) -> Iterator[Tensor]:
    format = operand.format
    yield Tensor(name, _of(format.element, shape), written)
    if format.scale is not None:
        tensor_wise = format.group_rows == WHOLE
        block = f"{format.group_rows}x{format.group_k} block" if format.group_k else "row"
        holds = f"{format.scale.name}, one for each {'matrix' if tensor_wise else block}, {operand.scale_layout}"
        yield Tensor(name + PLANES["scale"], holds, written, one_float=tensor_wise and format.scale == FP32)
    if format.zero_point:
        yield Tensor(name + PLANES["zero_point"], "uint8, a zero point for each scale", written)
    if format.scale == E4M3:
        yield Tensor(name + PLANES["global_scale"], "one fp32, the global scale", written, one_float=True)


def _spelled(expression: Expression, index: int, nested: bool = False) -> str:
    """A step, with the inputs by their buffers' names."""
    step = expression.steps[index]
    arguments = [_spelled(expression, each, step.op in (*_INFIX, "negate")) for each in step.arguments]
    if step.op in _INFIX:
        text = f" {_INFIX[step.op]} ".join(arguments)
        return f"({text})" if nested else text
    if arguments:
        return f"-{arguments[0]}" if step.op == "negate" else f"{step.op}({', '.join(arguments)})"
    return {"number": f"{step.value:.7g}", "input": f"input{step.index}"}.get(step.op, step.op)
