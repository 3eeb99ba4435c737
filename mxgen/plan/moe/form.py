"""The form in which a layer's kernels write rows, so that the matmul which reads them needs no pass of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from mxgen.formats import BF16, E8M0, Format, Number, round_up
from mxgen.plan.cast.config import CastConfig, CastOutput, Rounding
from mxgen.plan.cast.problem import RUN
from mxgen.plan.gemm.decode import Decode, Shift, as_stored, widened
from mxgen.plan.gemm.epilogue import OutputCast
from mxgen.plan.gemm.passes.convert import Conversion
from mxgen.plan.gemm.signature import KernelOperand
from mxgen.plan.placement import PlacedOperand, View
from mxgen.plan.program import Program
from mxgen.targets import Target

LINE_BYTES = 128
WARP_K = 32 * RUN


class RunPiece(NamedTuple):
    """Words of a run that lie together in memory. Each is a word of the run, or bytes that a selector picks of two."""

    first: int  # the element of the run that it starts with
    words: tuple[tuple[int, int, int | None], ...]


def row_stride_for(row_bytes: int) -> int:
    """Long rows start on a line of L2."""
    return round_up(row_bytes, LINE_BYTES if row_bytes >= 8 * LINE_BYTES else 16)


def without_pass(format: Format) -> Decode:
    """It stands for every decode that leaves the rows as they are cast."""
    return as_stored(format) if isinstance(format.element, Number) else widened(format, BF16, "registers")


@dataclass(frozen=True)
class RowForm:
    """16-bit rows are cast to `decode.format`, and then go through whatever pass `decode` asks for."""

    source: Number
    decode: Decode
    rounding: Rounding

    @classmethod
    def of(cls, source: Number, decode: Decode, target: Target) -> RowForm:
        """What is left to the matmul kernel is dropped, so that all configs which read the same rows share a form."""
        if decode.in_kernel.format == decode.format:
            decode = replace(without_pass(decode.format), k_order=decode.k_order)
        return cls(source, decode, OutputCast(decode.format, "plain").rounding(target))

    @property
    def format(self) -> Format:
        return self.decode.format

    @property
    def written(self) -> Format:
        return self.decode.in_kernel.format

    @property
    def shifts(self) -> bool:
        return isinstance(self.decode, Shift)

    @property
    def widens(self) -> bool:
        return self.decode.site == "pass" and not self.shifts

    @property
    def can_be_written(self) -> bool:
        """Rows that a shift would mark need a further matmul."""
        return not (isinstance(self.decode, Shift) and self.decode.marks_rows)

    @property
    def cast(self) -> CastConfig:
        rule = "floor" if self.format.scale == E8M0 else None
        outputs = (CastOutput("rowwise", False),)
        return CastConfig(
            self.source, self.format, outputs, None, False, False, scale_rounding=rule, rounding=self.rounding
        )

    @property
    def measures_rows(self) -> bool:
        """Whether anything depends on the largest magnitude of a whole row."""
        by_row = self.format.scale is not None and not self.format.scaled_along_k
        return by_row or self.shifts or self.cast.has_global_scale

    @property
    def operand(self) -> KernelOperand:
        return KernelOperand("a", "m", self.decode, "plain", "")

    @property
    def conversion(self) -> Conversion:
        return Conversion((self.operand,), "batch")

    @property
    def staged(self) -> bool:
        """Whether a warp's runs meet in shared memory. They need not if each is 16 bytes, in its own place."""
        return self.written.element.bits != 8 or self.decode.k_order is not None

    @property
    def pieces(self) -> list[RunPiece]:
        bits, order = self.written.element.bits, self.decode.k_order
        if order is None:
            size = {16: 4, 4: 2}.get(bits, 1)
            words = [(word, word, None) for word in range(RUN * bits // 32)]
            return [RunPiece(0, tuple(words[start : start + size])) for start in range(0, len(words), size)]
        elements, per_word = sorted(range(RUN), key=order.place_of), 32 // bits
        together = max(n for n in (1, 2, 4, 8, 16) if order.place_of(elements[n - 1]) == n - 1 and n * bits <= 128)
        assert bits >= 8 and together >= per_word and order.span <= WARP_K, f"runs cannot be stored {order.name}"
        parts = [elements[start : start + together] for start in range(0, RUN, together)]
        return [
            RunPiece(part[0], tuple(_word(part[at : at + per_word], bits) for at in range(0, together, per_word)))
            for part in parts
        ]

    @property
    def label(self) -> str:
        steps = [self.source.name, self.format.label, self.written.label]
        order = self.decode.k_order
        return "_to_".join(steps[:1] + [b for a, b in pairwise(steps) if a != b]) + (f"_{order.name}" if order else "")

    @property
    def description(self) -> str:
        words = f"cast to {self.format.name}" if self.format.scale else f"as {self.source.name}"
        if self.shifts:
            words += ", then shifted to e4m3 under one scale a row"
        elif self.widens:
            words += f", then decoded to {self.decode.to.name}"
        return words + (f", with K in the order {self.decode.k_order.name}" if self.decode.k_order else "")

    def allocate(self, program: Program, rows: int, k: int, *, stride: int | None = None) -> PlacedOperand:
        """Scratch for rows in this form. `stride` may be left to it."""
        operand = PlacedOperand(self.written, (1, rows, k), View(), k_order=self.decode.k_order)
        stride = stride or row_stride_for(operand.row_bytes)
        operand = replace(operand, data=View(program.scratch(rows * stride), rows * stride, stride))
        if number := self.written.scale:
            columns = operand.scale_columns
            operand = replace(operand, scale=View(program.scratch(number.bytes_for(rows * columns)), 0, columns, 1))
        if self.cast.has_global_scale:
            operand = replace(operand, global_scale=View(program.scratch(4 * rows), 0, 1))
        return operand

    def row_bytes(self, k: int) -> int:
        return PlacedOperand(self.written, (1, 1, k), View(), k_order=self.decode.k_order).row_bytes


def _word(elements: list[int], bits: int) -> tuple[int, int, int | None]:
    """The word that holds these elements of a run."""
    places = [element * bits // 8 + byte for element in elements for byte in range(bits // 8)]
    low, high = places[0] // 4, places[-1] // 4
    assert all(place // 4 in (low, high) for place in places), "a word takes its bytes from at most two"
    selector = sum((place % 4 + 4 * (place // 4 != low)) << 4 * index for index, place in enumerate(places))
    return low, high, None if selector == 0x3210 else selector
