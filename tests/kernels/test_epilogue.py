"""Epilogues in every family: each step happens exactly once, on finished accumulators, fused or in a pass."""

from dataclasses import replace

import pytest

from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.targets import TARGETS, Machine
from tests.support.fusing import EXACT, check_integers_fused, fusing_configs
from tests.support.multiplying import HAS_GPU
from tests.support.posing import posing_as
from tests.support.watching import running

each_epilogue = pytest.mark.parametrize("fused", EXACT.values(), ids=EXACT)


@each_epilogue
def test_the_reference_path(fused):
    check_integers_fused("cpu", "mxfp8", "fp8_128x128", 37, 301, 160, fused)
    check_integers_fused("cpu", "bf16", "mxfp4", 37, 40, 160, fused, ends=[5, 5, 30])


@each_epilogue
def test_every_target(every_device, fused):
    check_integers_fused(every_device, "mxfp8", "mxfp8", 37, 171, 160, fused, layout="swizzled")


def fused_kernel(launches):
    """The matmul kernel, which must have left nothing to a pass."""
    kernels = [launch.kernel for launch in launches]
    assert not [kernel.name for kernel in kernels if kernel.name.startswith(("finish", "quantize"))]
    return next(kernel for kernel in kernels if kernel.name.startswith(("gemm", "gemv")))


# Between them, Hopper's main loops, both sides for W, multicast and not, and each way of dividing K.
HOPPER_KERNELS = {
    "promoted": ("fp8_1x128", "fp8_128x128", WgmmaConfig("wgmma", 128, 256, 128, cluster_m=2, stream_k=True)),
    "by column": ("fp8_1x128", "fp8_1x128", WgmmaConfig("wgmma", 64, 256, 128)),
    "in place": ("bf16", "mxfp4", WgmmaConfig("wgmma_decoded", 128, 256, 64, cluster_m=2)),
    "packed": ("bf16", "nvfp4", WgmmaConfig("wgmma_packed", 64, 256, 128, stream_k=True)),
    "packed, promoted": ("bf16", "fp8_128x128", WgmmaConfig("wgmma_packed", 16, 256, 128, k_slices=2)),
    "mma.sync": ("bf16", "mxfp4", WgmmaConfig("wgmma_packed", 32, 128, 256, k_slices=2, mma_sync=True)),
}
FUSABLE = {name: fused for name, fused in EXACT.items() if fused.out_format != "fp8_row"}


@pytest.mark.parametrize("fused", FUSABLE.values(), ids=FUSABLE)
@pytest.mark.parametrize(("a", "w", "config"), HOPPER_KERNELS.values(), ids=HOPPER_KERNELS)
def test_hopper_fuses(hopper, a, w, config, fused):
    """Blocks take several tiles, and the last are cut short both ways."""
    if config.n < 256 and fused.out_format == "fp8_1x128":
        fused = replace(fused, out_format="e4m3_fp32_64")  # a tile must hold whole groups
    n = 384 if w == "fp8_128x128" and fused.gated else 328
    machine = Machine(TARGETS["sm_90"], 2 * config.cluster)
    with posing_as(machine, on_gpu=hopper.type == "cuda"), running(config) as launches:
        check_integers_fused(hopper, a, w, 21 if config.m < 128 else 75, n, 4 * config.k + 32, fused)
    assert bool(fused_kernel(launches).plan.staged_input) == stages(fused)


def stages(fused):
    return not fused.out_format and ("matrix", fused.dtype) in fused.inputs.values()


@pytest.mark.parametrize("fused", FUSABLE.values(), ids=FUSABLE)
@pytest.mark.parametrize(("w", "layout"), [("mxfp4", "plain"), ("nvfp4", "swizzled")])
def test_the_few_rows_kernel_fuses(hopper, w, layout, fused):
    configs = [c for c in fusing_configs(hopper, "bf16", w, 3, 4096, 4096, fused) if c.family == "gemv"]
    assert configs
    for config in configs[: None if HAS_GPU else 1]:
        with running(config) as launches:
            check_integers_fused(
                hopper, "bf16", w, 3, 160 if layout == "swizzled" else 149, config.k + 96, fused, layout=layout
            )
        fused_kernel(launches)
