"""The matmul kernel families. With `batch_invariant`, the first that serves a call is the one used."""

from typing import Any

from mxgen.plan.gemm.families.gemv import GEMV
from mxgen.plan.gemm.families.interface import Family
from mxgen.plan.gemm.families.mma.family import MMA, MMA_SCALED
from mxgen.plan.gemm.families.tcgen05 import TCGEN05
from mxgen.plan.gemm.families.wgmma.family import WGMMA_FAMILIES

NATIVE: list[Family[Any]] = [*WGMMA_FAMILIES, TCGEN05, MMA_SCALED]
PORTABLE: list[Family[Any]] = [MMA]
FEW_ROWS: list[Family[Any]] = [GEMV]  # they run anywhere, beside families that take any number of rows

FAMILIES = {family.name: family for family in NATIVE + PORTABLE + FEW_ROWS}
