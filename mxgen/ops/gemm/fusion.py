"""The checked epilogue of a matmul call. Nothing here reads memory."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from mxgen.epilogue import MAX_INPUTS, Expression, InputKind
from mxgen.formats import Format

INPUT_SLOTS = tuple(f"input{index}" for index in range(MAX_INPUTS))
"""The operators' arguments for an epilogue's inputs, and their buffers."""


@dataclass(frozen=True)
class InputTensor:
    kind: InputKind
    tensor: Tensor  # it broadcasts against the result


@dataclass(frozen=True)
class CastRequest:
    """The result is a QTensor. If its format has a global scale and none is given, that is derived."""

    format: Format
    scale_layout: str
    global_scale: Tensor | None


@dataclass(frozen=True)
class Fusion:
    expression: Expression | None = None
    interleaved: bool = False
    inputs: Mapping[str, InputTensor] = field(default_factory=dict)  # by their buffers, in the expression's order
    cast: CastRequest | None = None

    @property
    def gated(self) -> bool:
        return self.expression is not None and self.expression.gated
