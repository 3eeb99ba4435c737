"""What an epilogue expression gives: each step in float64, with fp32's range."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from mxgen.epilogue import Expression, parse
from mxgen.errors import ArgumentError

_erfc = np.vectorize(math.erfc, otypes=[np.float64])


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: 0.5 * x * _erfc(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "exp": np.exp,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "clamp": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}


def apply_epilogue(
    y: ArrayLike, epilogue: str, inputs: Mapping[str, ArrayLike] | None = None, *, interleaved: bool = False
) -> np.ndarray:
    """The expression or preset `epilogue` on the product `y`, before any rounding. `inputs` broadcast to the result."""
    expression, inputs = parse(epilogue, inputs or ()), inputs or {}
    checked_expression(expression, inputs, interleaved)
    parts = product_parts(np.asarray(y, np.float64), expression, interleaved)
    check_inputs(parts, inputs)
    return evaluate(expression, parts, inputs)


def checked_expression(
    epilogue: str | Expression | None, inputs: Mapping[str, ArrayLike], interleaved: bool
) -> Expression | None:
    if epilogue is None and inputs:
        raise ArgumentError(f"inputs: got {', '.join(map(str, inputs))}, expected them only with an epilogue")
    expression = epilogue if epilogue is None or isinstance(epilogue, Expression) else parse(epilogue, inputs)
    if interleaved and not (expression and expression.gated):
        raise ArgumentError("interleaved: got True, expected False unless the epilogue uses gate and up")
    return expression


def check_inputs(parts: Mapping[str, np.ndarray], inputs: Mapping[str, ArrayLike]) -> None:
    shape = next(iter(parts.values())).shape
    for name, value in inputs.items():
        try:
            np.broadcast_to(value, shape)
        except ValueError:
            message = f"inputs[{name!r}]: got shape {np.shape(value)}, expected one that broadcasts to {shape}"
            raise ArgumentError(message) from None


def product_parts(y: np.ndarray, expression: Expression, interleaved: bool) -> dict[str, np.ndarray]:
    """`y`, or its `gate` and `up`."""
    if not expression.gated:
        return {"y": y}
    if (n := y.shape[-1]) % 2:
        raise ArgumentError(f"epilogue: got gate and up with N = {n}, expected an even N")
    gate, up = (y[..., 0::2], y[..., 1::2]) if interleaved else (y[..., : n // 2], y[..., n // 2 :])
    return {"gate": gate, "up": up}


def evaluate(expression: Expression, parts: Mapping[str, np.ndarray], inputs: Mapping[str, ArrayLike]) -> np.ndarray:
    values: list[np.ndarray] = []
    with np.errstate(all="ignore"):
        for step in expression.steps:
            if step.arguments:
                value = OPERATIONS[step.op](*(values[index] for index in step.arguments))
            elif step.op == "input":
                value = np.asarray(inputs[expression.inputs[step.index]], np.float64)
            else:
                value = np.asarray(step.value) if step.op == "number" else parts[step.op]
            values.append(in_fp32_range(value))
    return values[-1]


def in_fp32_range(values: np.ndarray) -> np.ndarray:
    """What fp32 would round to Inf or to zero becomes that. All else keeps its float64 digits."""
    with np.errstate(all="ignore"):
        rounded = np.asarray(values).astype(np.float32)
    return np.where(np.isinf(rounded) | (rounded == 0), rounded, values)
