"""DeepGEMM's matmul of 1x128 by 128x128 FP8, dense or in groups of rows."""

from __future__ import annotations

from collections.abc import Callable

import torch

from mxgen.bench.suites import Shape
from mxgen.errors import ArgumentError
from mxgen.ops.qtensor import QTensor

GROUP_ALIGNMENT = 128


def bind(a: QTensor, w: QTensor, shape: Shape) -> Callable[..., torch.Tensor]:
    """A's scales are made column-major here, outside the call, which spares DeepGEMM a kernel."""
    import deep_gemm

    if shape.groups and shape != Shape(shape.m - shape.m % GROUP_ALIGNMENT, shape.n, shape.k, shape.groups):
        raise ArgumentError(f"shape: got {shape}, expected equal groups of a multiple of {GROUP_ALIGNMENT} rows")
    operands = (a.data, a.scale.T.contiguous().T), (w.data, w.scale)
    group_of_row = torch.arange(shape.rows, dtype=torch.int32, device=a.device) // shape.m

    def call(out: torch.Tensor | None = None) -> torch.Tensor:
        if out is None:
            out = torch.empty(shape.rows, shape.n, dtype=torch.bfloat16, device=a.device)
        if shape.groups:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(*operands, out, group_of_row, compiled_dims="nk")
        else:
            deep_gemm.fp8_gemm_nt(*operands, out, compiled_dims="nk")
        return out

    return call
