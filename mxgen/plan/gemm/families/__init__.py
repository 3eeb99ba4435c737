"""The matmul kernel families. With `batch_invariant`, the first that serves a call is the one used."""

from mxgen.plan.gemm.config import Family
from mxgen.plan.gemm.families import wgmma
from mxgen.plan.gemm.families.gemv import ThinFamily
from mxgen.plan.gemm.families.mma import MMA, MMA_SCALED
from mxgen.plan.gemm.families.tcgen05 import TCGEN05

NATIVE: list[Family] = [wgmma.Direct(), wgmma.Packed(), wgmma.Decoded(), wgmma.Shifted()]
NATIVE += [ThinFamily(), TCGEN05, MMA_SCALED]
PORTABLE: list[Family] = [MMA]

FAMILIES = {family.name: family for family in NATIVE + PORTABLE}
