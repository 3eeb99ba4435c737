"""A parsed expression, as a list of steps."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

InputKind = Literal["scalar", "row", "column", "matrix"]
"""One value; one for each row of the output; one for each of its columns; or one for each of its elements."""

INPUT_KINDS: tuple[InputKind, ...] = get_args(InputKind)

PRODUCT_NAMES = ("y", "gate", "up")

FUNCTIONS = {
    **dict.fromkeys(("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh", "exp", "abs"), 1),
    "min": 2,
    "max": 2,
    "clamp": 3,
}
"""With how many arguments each takes."""

PRESETS = {
    "relu": "relu(y)",
    "relu2": "relu(y) * relu(y)",
    "gelu": "gelu(y)",
    "gelu_tanh": "gelu_tanh(y)",
    "silu": "silu(y)",
    "swiglu": "silu(gate) * up",
    "geglu": "gelu(gate) * up",
    "swiglu_oai": "min(gate, 7) * sigmoid(1.702 * min(gate, 7)) * (clamp(up, -7, 7) + 1)",
}


@dataclass(frozen=True)
class Step:
    """One fp32 value.

    | op                                        | is                                     |
    | one of PRODUCT_NAMES                      | that part of the product               |
    | input                                     | the input with this `index`            |
    | number                                    | `value`, which fp32 holds              |
    | add, subtract, multiply, divide, negate   | that, of the earlier steps `arguments` |
    | one of FUNCTIONS                          | likewise                               |
    """

    op: str
    arguments: tuple[int, ...] = ()
    index: int = 0
    value: float = 0.0


@dataclass(frozen=True)
class Expression:
    """The last step is the result, and no step repeats. Inputs are numbered in the order of their first use."""

    steps: tuple[Step, ...]
    inputs: tuple[str, ...] = ()
    text: str = field(default="", compare=False, repr=False)  # that parses to it

    @property
    def gated(self) -> bool:
        """Whether it takes two columns of the product for each one of the output."""
        return any(step.op in ("gate", "up") for step in self.steps)
