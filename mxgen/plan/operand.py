"""Where a stored matrix, or a stack of them, lies in memory."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import Format, ceil_div, swizzled_size
from mxgen.plan.program import NULL, Buffer, Pointer


@dataclass(frozen=True)
class Matrix:
    """`batch` matrices of `rows` by `k` elements, each row contiguous. A stride of 0 repeats a value.

    The value of an element is code x scale x global scale.
    """

    format: Format
    batch: int
    rows: int
    k: int
    data: Pointer
    row_stride: int  # bytes
    batch_stride: int  # bytes
    scale: Pointer = NULL
    swizzled: bool = False
    scale_strides: tuple[int, int, int] = (0, 0, 0)  # entries, for batch, row and column; swizzled: batch only
    global_scale: Pointer = NULL  # fp32
    global_strides: tuple[int, int] = (0, 0)  # entries, for batch and row

    @property
    def row_bytes(self) -> int:
        return self.format.element.bytes_for(self.k)

    @property
    def nbytes(self) -> int:
        """Of the codes, with no gaps."""
        return self.batch * self.rows * self.row_bytes

    @property
    def aligned(self) -> bool:
        """Whether every row starts on 16 bytes, as TMA and cp.async need."""
        return self.data.aligned(16, self.row_stride * (self.rows > 1), self.batch_stride * (self.batch > 1))

    @classmethod
    def dense(cls, name: str, format: Format, rows: int, k: int, *, batch: int = 1, swizzled: bool = False) -> Matrix:
        """Contiguous data in the buffer `name`, and its scales in `name_scale`."""
        row_bytes = format.element.bytes_for(k)
        data = Pointer(Buffer(name, batch * rows * row_bytes))
        if format.scale is None:
            return cls(format, batch, rows, k, data, row_bytes, rows * row_bytes)
        scale_rows, columns = format.scale_shape(rows, k)
        entries = swizzled_size(scale_rows, columns) if swizzled else scale_rows * columns
        scale = Pointer(Buffer(f"{name}_scale", format.scale.bytes_for(batch * entries)))
        strides = (entries * (batch > 1), 0, 0) if swizzled else (entries * (batch > 1), columns, 1)
        return cls(format, batch, rows, k, data, row_bytes, rows * row_bytes, scale, swizzled, strides)

    @property
    def scale_columns(self) -> int:
        return ceil_div(self.k, self.format.group_k) if self.format.group_k else 1
