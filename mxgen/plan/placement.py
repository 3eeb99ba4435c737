"""Where the planes of an operand lie in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxgen.formats import Format, repacked_size, round_up, swizzled_size
from mxgen.operand import PLANES, Operand
from mxgen.plan.k_order import KOrder
from mxgen.plan.program import NULL, Argument, Buffer, Long, Pointer


@dataclass(frozen=True)
class View:
    """A plane in memory. Strides count bytes of data, and entries of the other planes. One of 0 repeats a value.

    Rows of data are contiguous, and swizzled scales have only a batch stride.
    """

    pointer: Pointer = NULL
    batch_stride: int = 0
    row_stride: int = 0
    column_stride: int = 0

    def __add__(self, offset: int) -> View:
        return replace(self, pointer=self.pointer + offset)

    def resized(self, old: int, new: int, entry_bytes: int) -> View:
        """Of a single matrix, with `new` rows for its `old`."""
        if not self.row_stride:
            return self
        pointer = self.pointer.grown((new - old) * self.row_stride * entry_bytes)
        return View(pointer, 0, self.row_stride, self.column_stride)


ABSENT = View()
DATA_ALIGN = 32  # the most that any kernel asks of an operand, and what every new tensor has


@dataclass(frozen=True)
class PlacedOperand(Operand[View]):
    """An operand as planners see it: with one leading axis, and a null pointer for each plane that it lacks."""

    scale: View = ABSENT
    global_scale: View = ABSENT
    zero_point: View = ABSENT
    k_order: KOrder | None = None  # of the data; scales always count along K
    tops: View = ABSENT  # of a repacked weight, a byte a row: the largest scale code in use. Only a hint for speed

    @classmethod
    def dense(
        cls, name: str, format: Format, rows: int, k: int, *, batch: int = 1, scale_layout: str = "plain"
    ) -> PlacedOperand:
        """Contiguous planes in the buffers of `name`, with no global scale."""
        shape, row_bytes = (batch, rows, k), format.element.bytes_for(k)
        data = View(Pointer(Buffer(name, batch * rows * row_bytes, DATA_ALIGN)), rows * row_bytes, row_bytes)
        if format.scale is None:
            return cls(format, shape, data)
        scale_rows, columns = format.scale_shape(rows, k)
        plain = scale_layout == "plain"
        tiled_size = repacked_size if scale_layout == "repacked" else swizzled_size
        entries = scale_rows * columns if plain else tiled_size(scale_rows, columns)
        pointer = Pointer(Buffer(name + PLANES["scale"], format.scale.bytes_for(batch * entries)))
        scale = View(pointer, entries * (batch > 1), *((columns, 1) if plain else ()))
        zeros = replace(scale, pointer=Pointer(Buffer(name + PLANES["zero_point"], batch * entries)))
        zero_point = zeros if format.zero_point else ABSENT
        return cls(format, shape, data, scale, scale_layout=scale_layout, zero_point=zero_point).with_tops_apart()

    def with_tops_apart(self) -> PlacedOperand:
        """To planners, repacked scales are ordinary swizzled ones, and `tops` that lie behind those of each matrix."""
        if self.scale_layout != "repacked":
            return self
        tops = View(self.scale.pointer + swizzled_size(self.rows, self.scale_columns), self.scale.batch_stride, 1)
        return replace(self, scale_layout="swizzled", tops=tops)

    @property
    def _has_column_major_scales(self) -> bool:
        scale = self.scale
        return scale.row_stride == 1 and scale.column_stride >= max(self.rows, 2) and not scale.batch_stride

    @property
    def resizable(self) -> bool:
        """Whether it is one matrix, and nothing but the number of its rows would differ in a taller one."""
        planes = (ABSENT if self._has_column_major_scales else self.scale, self.global_scale, self.zero_point)
        by_row = [view for view in planes if view.row_stride]
        row_major = all(view.column_stride <= view.row_stride and not view.batch_stride for view in by_row)
        return self.batch == 1 and self.format.group_rows <= 1 and row_major and not self.tops.pointer

    def with_rows(self, rows: int) -> PlacedOperand:
        """For one that is `resizable`."""
        old, number, scale = self.rows, self.format.scale, self.scale
        if self.swizzled:
            more = swizzled_size(rows, self.scale_columns) - swizzled_size(old, self.scale_columns)
            scale = replace(scale, pointer=scale.pointer.grown(more))
        elif number and self._has_column_major_scales:
            pointer = scale.pointer.grown((rows - old) * number.bytes_for(self.scale_columns))
            scale = View(pointer, 0, 1, scale.column_stride + rows - old)
        elif number and self.format.group_rows:
            scale = scale.resized(old, rows, number.bytes_for(1))
        return replace(
            self,
            shape=(1, rows, self.k),
            data=self.data.resized(old, rows, 1),
            scale=scale,
            global_scale=self.global_scale.resized(old, rows, 4),
            zero_point=self.zero_point.resized(old, rows, 1),
        )

    def zero_point_args(self) -> dict[str, Argument]:
        """For a kernel that reads them. Empty if the format has none."""
        view = self.zero_point
        if not self.format.zero_point:
            return {}
        return {
            "zero": view.pointer.to("const u8"),
            "zero_batch_stride": Long(view.batch_stride),
            "zero_row_stride": Long(view.row_stride),
            "zero_column_stride": Long(view.column_stride * self.format.scaled_along_k),
        }

    @property
    def batch(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return self.format.element.bytes_for(round_up(self.k, self.k_order.span if self.k_order else 1))

    @property
    def nbytes(self) -> int:
        """Of the codes, with no gaps."""
        return self.batch * self.rows * self.row_bytes

    def rows_start_on(self, nbytes: int) -> bool:
        data = self.data
        return data.pointer.aligned(nbytes, data.row_stride * (self.rows > 1), data.batch_stride * (self.batch > 1))

    @property
    def aligned(self) -> bool:
        """Whether every row starts on 16 bytes, as TMA and cp.async need."""
        return self.rows_start_on(16)
