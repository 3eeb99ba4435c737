"""One small ragged call for each kernel family, checked, to run under compute-sanitizer:

    export PYTORCH_NO_CUDA_MEMORY_CACHING=1
    compute-sanitizer --tool memcheck --report-api-errors no python -m tests.gpu.sanitizer_cases [WORD...]

Without torch's caching every tensor is an allocation of its own, so the tool sees its true bounds. The API errors
left out are those of cuda-bindings asking the driver for functions that it may not have. Words select cases by name.
With no GPU the cases run in the emulator.
"""

import contextlib
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import mxgen
from mxgen import reference
from mxgen.ops.dispatch import device_for
from mxgen.ops.gemm.call import forced
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from tests.support.multiplying import (
    HAS_GPU,
    assert_exact,
    check_integers,
    configs,
    gaussian,
    integers,
    offsets,
    one_config_per_family,
    placed,
    placed_in_groups,
    same_bits,
    stored,
)


def matmul(a, w, config, k, place, m=131):
    with forced(config):
        check_integers(place, a, w, m, 139, k)


def alternating(place):
    """More tiles than two for each cluster of an H100, and more stages than the ring holds."""
    config = WgmmaConfig("wgmma", 128, 128, 128, cluster_m=2, ping_pong=True)
    with forced(config if device_for(place).machine.target.wgmma else None):
        check_integers(place, "fp8_row", "fp8_row", 3, 18000 if HAS_GPU else 600, 416, precision="fast_accum")


def overlapping(family, k, precision, place):
    """The matmul converts the rows past its first round of tiles."""
    config = WgmmaConfig(family, 128, 256, k, cluster_m=2, overlap=True)
    with forced(config if device_for(place).machine.target.wgmma else None):
        check_integers(place, "mxfp8", "mxfp8", 3, 18000 if HAS_GPU else 1100, 160, precision=precision)


def wide_rows(config, place):
    """Rows that the FP8 tensor cores cannot hold are done again by a second kernel."""
    a, w = stored("mxfp4", np.ones((131, 64)), [1, 2.0**15]), stored("mxfp4", np.ones((139, 64)))
    with forced(config):
        assert_exact(mxgen.gemm(placed(a, place), placed(w, place), out_dtype=torch.float32), reference.matmul(a, w))


def grouped(config, place):
    ends, a, w = [0, 3, 140], integers("mxfp4", 140, 160), integers("mxfp4", 3, 72, 160)
    sides = placed_in_groups(a, place, "swizzled", ends, 0), placed(w, place, "swizzled")
    with forced(config):
        got = mxgen.grouped_gemm(*sides, offsets(ends, place), out_dtype=torch.float32)
        mxgen.grouped_gemm(*sides, offsets([200, -1, 2**30], place), out_dtype=torch.float32)
    exact = reference.matmul(a, w)
    assert_exact(got, np.concatenate([exact[1, :3], exact[2, 3:]]))


CASTS = {
    "rows": lambda x: [mxgen.quantize(x, "mxfp8", scale_layout="swizzled")],
    "columns": lambda x: [mxgen.quantize(x.T, "mxfp4")],
    "both": lambda x: mxgen.quantize_both(x, "nvfp4"),
    "blocks": lambda x: [mxgen.quantize(x, "fp8_128x128")],
    "whole rows": lambda x: [mxgen.quantize(x, "fp8_row")],
    "whole tensor": lambda x: [mxgen.quantize(x, "fp8_tensor")],
    "unaligned": lambda x: [mxgen.quantize(x[:, 1:-3], "mxfp6_e2m3")],
    "groups": lambda x: [mxgen.quantize(x, "mxfp8", scale_layout="swizzled", offs=offsets([3, 132], x.device))],
}
PROLOGUES = {
    "rmsnorm": lambda x: mxgen.rmsnorm_quantize(x, x[0], "mxfp8"),
    "rmsnorm, no edge": lambda x: mxgen.rmsnorm_quantize(wide := x.repeat(1, 16)[:, :2560], wide[0], "mxfp8"),
    "swiglu": lambda x: mxgen.swiglu_quantize(x, x, "mxfp8"),
}


def cast(function, place):
    x = placed(gaussian("bf16", 132, 168), "cpu")
    for got, expected in zip(function(x.to(place)), function(x), strict=True):
        assert same_bits(got.data.cpu(), expected.data)
        if got.scale_layout != "grouped":
            assert same_bits(mxgen.dequantize(got).cpu(), mxgen.dequantize(expected))


def prologue(function, place):
    assert mxgen.dequantize(function(placed(gaussian("bf16", 132, 168), place))).isfinite().all()


def swizzle(place):
    plain = (torch.arange(130 * 5) % 251).to(place, torch.uint8).view(130, 5)
    assert torch.equal(mxgen.unswizzle_scales(mxgen.swizzle_scales(plain), 130, 5), plain)


def cases(place):
    """By name, functions that take the device."""
    found = {}
    for a, w in (("fp8_1x128", "fp8_128x128"), ("mxfp4", "mxfp4"), ("fp8_row", "mxfp4"), ("fp16", "bf16")):
        for config in one_config_per_family(place, a, w):
            found[f"{config.family} {config.label} {a}"] = partial(matmul, a, w, config, 416)
    for config in one_config_per_family(place, "mxfp4", "mxfp4"):
        found[f"{config.family} wide rows"] = partial(wide_rows, config)
    for config in one_config_per_family(place, "mxfp4", "mxfp4", layout="swizzled", grouping="m", groups=3):
        found[f"{config.family} {config.label} grouped"] = partial(grouped, config)
    split = next(config for config in configs(place, "fp8_row", "fp8_row", 16, 64, 8192) if config.split_k > 1)
    found["split, unaligned"] = partial(matmul, "fp8_row", "fp8_row", replace(split, split_k=2), 1027)
    for a, w in (("fp8_row", "fp8_row"), ("bf16", "mxfp4")):
        if streaming := [config for config in configs(place, a, w, 16, 64, 8192) if config.stream_k]:
            found[f"stream {w}"] = partial(matmul, a, w, streaming[0], 2080, m=13)
    found["alternating"] = alternating
    found["overlapped decode"] = partial(overlapping, "wgmma_decoded", 64, "exact")
    found["overlapped shift"] = partial(overlapping, "wgmma_shifted", 128, "fast")
    found["few rows"] = partial(matmul, "bf16", "mxfp4", None, 4500, m=3)
    found |= {f"cast {name}": partial(cast, function) for name, function in CASTS.items()}
    found |= {f"cast {name}": partial(prologue, function) for name, function in PROLOGUES.items()}
    return found | {"cast swizzle": swizzle}


def main(words):
    from tests.emulator import emulated

    with contextlib.nullcontext(torch.device("cuda", 0)) if HAS_GPU else emulated("sm_90") as place:
        for name, case in cases(place).items():
            if not words or any(word in name for word in words):
                print(name, flush=True)
                case(place)


if __name__ == "__main__":
    main(sys.argv[1:])
