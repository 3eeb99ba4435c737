"""Matmuls: the public functions, and the checks and lowering that `mxgen.ops.compat` shares with them."""

from mxgen.ops.gemm.functions import gemm, grouped_gemm

__all__ = ["gemm", "grouped_gemm"]
