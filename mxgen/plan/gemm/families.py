"""The matmul kernel families. With `batch_invariant`, the first that serves a call is the one used."""

from mxgen.plan.gemm.tiling import Family

NATIVE: list[Family] = []
PORTABLE: list[Family] = []

FAMILIES = {family.name: family for family in NATIVE + PORTABLE}
