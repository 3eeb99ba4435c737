"""One rank's share of a packed weight, while it is being loaded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from mxgen.checkpoint.rows import global_scale_by_row
from mxgen.errors import ArgumentError
from mxgen.formats import BF16, E4M3, FP16, FP32, Format, Number
from mxgen.nn.repacking import should_repack
from mxgen.ops.qtensor import FORMATS, QTensor


class Shard:
    """Every row has its own scales here, so it may come from any row of any stored weight. Unfilled places are zero."""

    def __init__(self, format: Format, shape: tuple[int, ...]) -> None:
        if not isinstance(format.element, Number) or format.scale in (BF16, FP16):
            raise ArgumentError(f"weight: got {format.name}, expected float elements under 8- or 32-bit scales in vLLM")
        *rows, self.k = shape
        self.format, self._by_row = format, replace(format, group_rows=1)
        codes = torch.zeros(*rows, format.element.bytes_for(self.k), dtype=torch.uint8)
        self.codes = torch.nn.Parameter(codes, requires_grad=False)
        vars(self.codes).update(dummy_weight_value=0x22)  # vLLM's random bytes would include NaN
        across = format.scale_shape(1, self.k)[1]
        self._scale = torch.zeros(*rows, across, dtype=torch.float32 if format.scale == FP32 else torch.uint8)
        self._global_scale = torch.ones(*rows, 1, dtype=torch.float32) if format.scale == E4M3 else None
        self.filled = torch.zeros(rows, dtype=torch.bool, device="cpu")

    def put(self, name: str, place: Any, weight: QTensor, rows: slice | torch.Tensor, columns: slice) -> None:
        """Copies `rows` and `columns` of the stored weight `name` to the start of the rows at `place`."""
        format = FORMATS[weight.format]
        if replace(format, group_rows=1) != self._by_row:
            raise ArgumentError(f"{name}.weight: got {format.name}, expected {self.format.name} as the config says")
        weight, count = weight[..., columns], weight.shape[-2]
        scale_rows = torch.arange(count, device="cpu")[rows] // (format.group_rows or count)
        pairs = [
            (self.codes.data, weight.data.view(torch.uint8)[..., rows, :]),
            (self._scale, weight.scale.view(self._scale.dtype)[..., scale_rows, :]),
        ]
        if self._global_scale is not None:
            pairs.append((self._global_scale, global_scale_by_row(weight)[..., rows, :]))
        for whole, part in pairs:
            whole[..., : part.shape[-1]][place] = part.to(whole.device)
        self.filled[place] = True

    def finish(self, activation: str | None, precision: str) -> QTensor:
        """The weight, with its scales as the fastest kernel takes them. It shares the codes."""
        format, scale = self._by_row, self._scale
        if (height := self.format.group_rows) > 1:
            blocks = scale[..., ::height, :]
            in_blocks = (blocks.repeat_interleave(height, -2)[..., : scale.shape[-2], :] == scale).all(-1)
            if in_blocks.cpu()[self.filled].all():
                format, scale = self.format, blocks.contiguous()
        weight = QTensor(self.codes.data, scale, format, global_scale=self._global_scale, k=self.k)
        repacks = should_repack(weight.format, weight.ndim > 2, activation, precision, weight.device)
        return weight.repack() if repacks else weight
