"""The calls that can be timed, as data."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mxgen.bench.suites.shapes import MoeShape, Shape
from mxgen.epilogue import parse
from mxgen.formats import get_format

RESIDUAL = "skip"
"""The one input that an epilogue may name: a bf16 matrix."""

CastKind = Literal["row-wise", "column-wise", "both ways", "after RMSNorm", "after SwiGLU", "to bf16"]
CAST_KINDS: tuple[CastKind, ...] = get_args(CastKind)


@dataclass(frozen=True)
class MatmulContender:
    """`by` is mxgen's `gemm` or `scaled_mm`, or their grouped forms for a shape with groups, or a peer."""

    a: str
    w: str
    precision: str = "exact"
    by: Literal["gemm", "scaled_mm", "torch", "humming", "deepgemm"] = "gemm"
    swizzled: tuple[bool, bool] = (False, False)
    out: str = "bf16"
    casts_a: bool = False  # whether each call starts from bf16, so that the cast of A is in its time
    repacked: bool = False
    # The rest are only for `gemm`.
    batch_invariant: bool = False
    bias: bool = False
    epilogue: str | None = None
    interleaved: bool = False
    out_format: str | None = None
    wide_rows: int = 0  # rows of A whose scales spread further than FP8's range

    @property
    def ours(self) -> bool:
        return self.by in ("gemm", "scaled_mm")

    @property
    def name(self) -> str:
        if self.by in ("humming", "deepgemm"):
            return "Humming" if self.by == "humming" else "DeepGEMM"
        if self.by == "torch":
            return "torch bf16" if self.w == "bf16" else "torch, same recipe"
        operands = self.a if self.a == self.w else f"{self.a} by {self.w}"
        operands += ", row-major scales" * (self.by == "gemm" and self.a == "fp8_1x128")
        options = {
            "batch_invariant": self.batch_invariant,
            "bias": self.bias,
            f"epilogue {self.epilogue}": self.epilogue,
            "interleaved": self.interleaved,
            f"to {self.out_format}": self.out_format,
            f"{self.wide_rows} wide row{'s' * (self.wide_rows != 1)}": self.wide_rows,
        }
        chosen = (text for text, value in options.items() if value)
        return ", ".join([_label(operands, self.precision, self.repacked), *chosen])

    @property
    def inputs(self) -> tuple[str, ...]:
        return (RESIDUAL,) if RESIDUAL in (self.epilogue or "") else ()

    def width(self, shape: Shape) -> int:
        """Of the result."""
        return shape.n // 2 if self.epilogue and parse(self.epilogue, self.inputs).gated else shape.n

    def amount(self, shape: Shape) -> int:
        """Floating-point operations."""
        return 2 * shape.rows * shape.n * shape.k


@dataclass(frozen=True)
class CastContender:
    """A cast between bf16 and `format`."""

    format: str
    kind: CastKind = "row-wise"
    by: Literal["mxgen", "torchao"] = "mxgen"
    scale_search: bool = False  # with an importance
    swizzled: bool = True  # where the format allows it

    @property
    def ours(self) -> bool:
        return self.by == "mxgen"

    @property
    def name(self) -> str:
        return f"{self.format} {self.kind}{', searched' * self.scale_search}" if self.ours else "torchao, compiled"

    def amount(self, shape: Shape) -> int:
        """The fewest bytes that the cast can move."""
        wide = 2 * shape.rows * shape.k * (2 if self.kind == "after SwiGLU" else 1)
        stored = stored_bytes(self.format, shape.rows, shape.k)
        return wide + stored * (2 if self.kind == "both ways" else 1)


@dataclass(frozen=True)
class MlpContender:
    """A SwiGLU MLP with a residual. Its shape is that of the second matmul: M, the hidden size and the inner size."""

    a: str
    w: str
    kind: Literal["fused", "unfused", "bare"] = "fused"

    ours = True

    @property
    def name(self) -> str:
        return "bare matmuls" if self.kind == "bare" else f"{self.a} by {self.w}, {self.kind}"

    def amount(self, shape: Shape) -> int:
        """Floating-point operations of the two matmuls."""
        return 6 * shape.m * shape.n * shape.k


@dataclass(frozen=True)
class MoeContender:
    """A whole layer, from bf16 tokens and the router's choices to the weighted sum. Both matmuls take `a`."""

    a: str
    w: str
    precision: str = "exact"
    by: Literal["moe", "humming"] = "moe"
    repacked: bool = False

    @property
    def ours(self) -> bool:
        return self.by == "moe"

    @property
    def name(self) -> str:
        return _label(f"{self.a} by {self.w}", self.precision, self.repacked) if self.ours else "Humming"

    def amount(self, shape: MoeShape) -> int:
        """Floating-point operations of the two matmuls."""
        return 6 * shape.m * shape.experts.top * shape.experts.hidden * shape.experts.inner


@dataclass(frozen=True)
class Read:
    """Reads a bf16 matrix and writes nothing."""

    ours = False
    name = "read rate"

    def amount(self, shape: Shape) -> int:
        return 2 * shape.m * shape.k


@dataclass(frozen=True)
class LinearContender:
    """A linear layer: torch's if the weight is bf16, else mxgen's."""

    w: str
    activation: str | None = None

    @property
    def ours(self) -> bool:
        return self.w != "bf16"

    @property
    def name(self) -> str:
        activation = f", activation {self.activation}" if self.activation else ""
        return f"mxgen.nn.Linear, {self.w}{activation}" if self.ours else "torch.nn.Linear"

    def amount(self, shape: Shape) -> int:
        """Floating-point operations."""
        return 2 * shape.m * shape.n * shape.k


@dataclass(frozen=True)
class _Variant:
    """Another contender, called in another way. It counts as the same work, so ratios are those of times."""

    of: MatmulContender | CastContender | MoeContender

    ours = True

    def amount(self, shape: Any) -> int:
        return self.of.amount(shape)


@dataclass(frozen=True)
class Elsewhere(_Variant):
    """At a shape of its own, and not that of its comparison."""

    shape: Shape

    @property
    def name(self) -> str:
        return f"the same at {self.shape}"


@dataclass(frozen=True)
class NewM(_Variant):
    """The first call at each of many M below the shape's, with its kernels loaded.

    "after warm" is the median once the ranges of M are planned too, as `mxgen.nn.warm` leaves them.
    """

    statistic: Literal["after warm", "median", "mean"]

    @property
    def name(self) -> str:
        return f"{self.of.name}, a new M, {self.statistic}"


@dataclass(frozen=True)
class Floor:
    """The least time in which the card could do what its comparison's other side does. It is worked out, not run."""

    ours = False
    name = "floor"


Contender = (
    MatmulContender | CastContender | MlpContender | MoeContender | LinearContender | Read | Elsewhere | NewM | Floor
)


def _label(operands: str, precision: str, repacked: bool) -> str:
    return ", ".join([operands, *[precision] * (precision != "exact"), *["repacked"] * repacked])


def k_step(a: str, w: str) -> int:
    """Offsets along K must be multiples of this."""
    return math.lcm(16, *(get_format(name).group_k or 1 for name in (a, w)))


def stored_bytes(name: str, rows: int, k: int) -> int:
    format = get_format(name)
    scale_rows, columns = format.scale_shape(rows, k)
    return rows * format.element.bytes_for(k) + (format.scale.bytes_for(scale_rows * columns) if format.scale else 0)
