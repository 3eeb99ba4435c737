"""Epilogues in every family: each step happens exactly once, on finished accumulators, fused or in a pass."""

import pytest

from tests.support.fusing import EXACT, check_integers_fused

each_epilogue = pytest.mark.parametrize("fused", EXACT.values(), ids=EXACT)


@each_epilogue
def test_the_reference_path(fused):
    check_integers_fused("cpu", "mxfp8", "fp8_128x128", 37, 301, 160, fused)
    check_integers_fused("cpu", "bf16", "mxfp4", 37, 40, 160, fused, ends=[5, 5, 30])


@each_epilogue
def test_every_target(every_device, fused):
    check_integers_fused(every_device, "mxfp8", "mxfp8", 37, 171, 160, fused, layout="swizzled")
