"""Epilogues in every family: each step happens exactly once, on finished accumulators, fused or in a pass."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import mxgen
from mxgen.formats import ELEMENTS
from mxgen.ops.gemm.call import forced
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.targets import TARGETS, Machine
from tests.emulator import emulated
from tests.support.fusing import EXACT, check_fused, check_integers_fused, fusing_configs
from tests.support.multiplying import HAS_GPU, configs, gaussian, placed, same_bits, stored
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
    with on_few_sms(hopper, 2 * config.cluster), running(config) as launches:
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


def on_few_sms(hopper, sms):
    return posing_as(Machine(TARGETS["sm_90"], sms), on_gpu=hopper.type == "cuda")


STAGING_KERNELS = {
    "ping-pong": ("fp8_row", "fp8_row", WgmmaConfig("wgmma", 128, 128, 128, cluster_m=2, ping_pong=True)),
    "three consumers": ("fp8_1x128", "fp8_128x128", WgmmaConfig("wgmma", 192, 128, 128, cluster_n=2)),
    "three chunks": ("bf16", "mxfp4", WgmmaConfig("wgmma_packed", 96, 128, 128)),
    "W on the left": ("fp8_row", "fp8_row", WgmmaConfig("wgmma", 16, 64, 256, swap_ab=True)),
}


@pytest.mark.parametrize("k", [0, 128, 640])
@pytest.mark.parametrize(("a", "w", "config"), STAGING_KERNELS.values(), ids=STAGING_KERNELS)
def test_a_residual_comes_through_the_buffers_tile_after_tile(hopper, a, w, config, k):
    precision = "fast_accum" if config.ping_pong else "exact"
    with on_few_sms(hopper, config.cluster), running(config) as launches:
        check_integers_fused(hopper, a, w, config.m + 9, 5 * config.n - 8, k, EXACT["residual"], precision=precision)
    assert fused_kernel(launches).plan.staged_input


@pytest.mark.parametrize("name", ["residual", "in place", "halves", "interleaved to mxfp4"])
@pytest.mark.parametrize("kernel", ["promoted", "mma.sync"])
def test_stream_k_finishes_each_tile_once(hopper, kernel, name):
    a, w, config = HOPPER_KERNELS[kernel]
    with on_few_sms(hopper, 4 * config.cluster), running(replace(config, stream_k=True)) as launches:
        check_integers_fused(hopper, a, w, 21, 128, 12 * config.k, EXACT[name], has_bias=False)
    fused_kernel(launches)
    assert next(value for param, value in launches[-1].bound() if param.name == "shared_iterations")


@each_epilogue
def test_split_k_finishes_in_its_reduction(device, fused):
    config = next(each for each in configs(device, "fp8_row", "fp8_row", 16, 64, 8192) if each.split_k > 1)
    with running(replace(config, split_k=3)) as launches:
        check_integers_fused(device, "fp8_row", "fp8_row", 5, 149, 1056, fused, pad=3)
    assert sum(launch.kernel.name.startswith("finish") for launch in launches) == 1


@each_epilogue
@pytest.mark.parametrize("portable", [False, True])
def test_groups_of_rows(hopper, portable, fused):
    """One group is empty, and the last rows belong to none."""
    with posing_as(Machine(TARGETS["sm_90"], 2, portable), on_gpu=hopper.type == "cuda"):
        check_integers_fused(hopper, "bf16", "mxfp4", 150, 136, 160, fused, ends=[3, 3, 140])


@each_epilogue
def test_rows_too_wide_for_fp8_are_finished_again_from_the_right_product(hopper, fused):
    """Some rows of each operand have blocks 2^20 apart, whose small products only the second kernel sees."""
    n = 2 * 136 if fused.gated else 136
    a_scales, w_scales, random = np.ones((70, 4)), np.ones((n, 4)), np.random.default_rng(0)
    a_scales[3, 0], w_scales[[5, -2], 1] = 2.0**-20, 2.0**-20
    a_values, w_values = random.integers(-2, 3, (70, 128)), random.integers(-2, 3, (n, 128))
    a_values[:, :64], w_values[:, :64] = 0, 0
    a_values[3, :2], w_values[:, :2], a_values[:, 32:34], w_values[[5, -2], 32:34] = 1, 1, 1, 1
    a_scales[:, 1] = np.where(np.arange(70) % 2, 2.0**20, 1)  # which brings the tiny products of W up to integers
    w_scales[:, 0] = np.where(np.arange(n) % 3, 1, 2.0**20)
    a_values[::2, 32:34], w_values[np.arange(n) % 3 > 0, :2] = 0, 0
    with running(WgmmaConfig("wgmma_shifted", 128, 256, 128, cluster_m=2)) as launches:
        check_fused(hopper, stored("mxfp4", a_values, a_scales), stored("mxfp4", w_values, w_scales), fused)
    (redo,) = (launch.kernel for launch in launches if launch.kernel.name.startswith("redo"))
    assert (redo.plan.signature.epilogue.expression is None) == (fused.epilogue is None or bool(fused.in_place))


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize(("scaling", "m"), [("e8m0_32", 3), ("e4m3_16", 40), ("fp32_64", 130), ("fp32_128x128", 130)])
def test_a_quantised_result_has_the_bytes_of_a_cast_of_the_same_values(device, element, scaling, m):
    """With NaN, Inf, zeros and tiny values among them, and a last group that is cut short inside a byte."""
    a, w = placed(gaussian("bf16", m, 160), device), placed(gaussian("mxfp4", 139, 160, seed=1), device)
    a = a if m < 100 else mxgen.quantize(a, "mxfp8")
    r, c = torch.logspace(-38, 30, m, device=device)[:, None], torch.ones(139, device=device)
    c[3], c[70], c[96:128] = torch.nan, torch.inf, 0
    call = partial(mxgen.gemm, a, w, epilogue="silu(y) * r * c", inputs={"r": r, "c": c})
    format, global_scale = f"{element}_{scaling}", 0.37 if scaling.startswith("e4m3") else None
    layout = "plain" if scaling.startswith("fp32") else "swizzled"
    with forced(configs(device, "bf16" if m < 100 else "mxfp8", "mxfp4", 4096 if m > 100 else m, 4096, 160)[0]):
        got = call(out_format=format, out_scale_layout=layout, out_global_scale=global_scale)
        expected = mxgen.quantize(call(out_dtype=torch.float32), format, scale_layout=layout, global_scale=global_scale)
    assert same_bits(got.data, expected.data) and same_bits(got.scale, expected.scale)


@pytest.mark.parametrize("m", [1, 32, 256, 4096])
@pytest.mark.parametrize(("a", "w"), [("bf16", "mxfp4"), ("fp8_1x128", "fp8_128x128"), ("mxfp4", "mxfp4")])
@pytest.mark.parametrize("name", ["activation", "residual", "halves", "halves to fp8", "interleaved to mxfp4"])
def test_hopper_has_a_kernel_that_fuses_at_every_size(name, a, w, m):
    with emulated("sm_90", 132) as place:
        assert fusing_configs(place, a, w, m, 28672, 4096, EXACT[name])
