"""Block-scaled FP8 beside DeepGEMM."""

from __future__ import annotations

from dataclasses import replace

from mxgen.bench.suites.shapes import Shape
from mxgen.bench.suites.standard import FP8_BLOCK, LARGE
from mxgen.bench.suites.suite import Comparison, Suite

_SHAPES = (
    *LARGE,
    Shape(4096, 24576, 1536),
    Shape(4096, 32768, 512),
    Shape(4096, 4096, 7168, groups=8),
    Shape(256, 4096, 7168, groups=32),
)

DEEPGEMM = Suite(
    "deepgemm",
    "1x128 by 128x128 FP8",
    (Comparison(replace(FP8_BLOCK, by="gemm"), replace(FP8_BLOCK, by="deepgemm"), _SHAPES),),
    tuned=False,
)
