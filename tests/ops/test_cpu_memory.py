"""A call on CPU tensors holds at most three times its inputs and outputs, plus 256 MiB, as Linux counts it."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.nn.functional import ScalingType

import mxgen
from mxgen.formats import FP32, get_format
from mxgen.ops.qtensor import scale_shape

MIB = 1 << 20
PROCESS = Path("/proc/self")
SIDE = 6144
COUNT = SIDE * SIDE  # one float64 for each of these elements is more than 256 MiB

pytestmark = pytest.mark.skipif(not (PROCESS / "clear_refs").exists(), reason="needs Linux's peak resident size")


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype)


def codes(name, *shape, layout="plain"):
    format = get_format(name)
    data = ones(*shape[:-1], format.element.bytes_for(shape[-1]), dtype=torch.uint8)
    scales = scale_shape(format, shape, layout)
    scale = ones(*scales, dtype=torch.float32 if format.scale == FP32 else torch.uint8)
    return mxgen.QTensor(data, scale, name, scale_layout=layout, k=shape[-1])


def ends(*offsets):
    return torch.tensor(offsets, dtype=torch.int32)


def scaled_mm():
    a, w, rows = codes("fp8_row", 1, SIDE), codes("fp8_row", 2 * SIDE, SIDE), ScalingType.RowWise
    return partial(mxgen.scaled_mm, a.data, w.data.T, a.scale, rows, w.scale.T, rows)


def named():
    a, w = (codes("mxfp4", rows, SIDE, layout="swizzled") for rows in (1, SIDE))
    return partial(mxgen.f4f4bf16, a.data, w.data, a.scale, w.scale)


quantize, gemm, grouped_gemm = mxgen.quantize, mxgen.gemm, mxgen.grouped_gemm
CALLS = {
    "cast": lambda: partial(quantize, ones(SIDE, SIDE), "mxfp4", scale_layout="swizzled"),
    "cast_a_transposed_tensor": lambda: partial(quantize, ones(SIDE, SIDE).T, "fp8_tensor"),
    "cast_one_long_row": lambda: partial(quantize, ones(COUNT), "fp8_row"),
    "cast_a_tall_matrix": lambda: partial(quantize, ones(COUNT // 3, 3), "fp8_128x128"),
    "cast_large_matrices": lambda: partial(quantize, ones(2, SIDE // 2, SIDE), "nvfp4", global_scale="per_matrix"),
    "cast_tiny_matrices": lambda: partial(quantize, ones(MIB, 1, 2), "fp8_128x128"),
    "cast_with_offsets": lambda: partial(quantize, ones(SIDE, SIDE), "mxfp8", scale_layout="swizzled", offs=ends(7)),
    "cast_for_training": lambda: partial(mxgen.quantize_both, ones(SIDE // 2, SIDE), "nvfp4", seed=1, hadamard=5),
    "rmsnorm_of_one_long_row": lambda: partial(mxgen.rmsnorm_quantize, ones(COUNT), ones(COUNT), "mxfp8"),
    "swiglu": lambda: partial(mxgen.swiglu_quantize, *ones(SIDE // 2, 2 * SIDE).chunk(2, -1), "mxfp8"),
    "dequantize": lambda: partial(mxgen.dequantize, codes("nvfp4", 2 * SIDE, SIDE, layout="swizzled")),
    "dequantize_one_long_row": lambda: partial(mxgen.dequantize, codes("mxfp6_e2m3", 2 * COUNT)),
    "swizzle_one_long_row": lambda: partial(mxgen.swizzle_scales, ones(1, 2 * MIB, dtype=torch.uint8)),
    "unswizzle": lambda: partial(mxgen.unswizzle_scales, ones(256 * MIB, dtype=torch.uint8), 128, 2 * MIB - 1),
    "one_row_by_a_weight": lambda: partial(gemm, ones(1, SIDE), codes("mxfp4", SIDE, SIDE)),
    "tall_by_one_row": lambda: partial(gemm, codes("e2m1_fp32_128x128", COUNT // 4, 4), ones(1, 4)),
    "huge_k": lambda: partial(gemm, codes("mxfp4", 1, COUNT), codes("nvfp4", 1, COUNT)),
    "huge_output": lambda: partial(gemm, ones(4096, 2), ones(4096, 2), bias=ones(4096), out_dtype=torch.float32),
    "a_k_that_fills_no_byte": lambda: partial(
        gemm, ones(128 * MIB, 1), codes("mxfp4", 1, 1), out_dtype=torch.float8_e4m3fn
    ),
    "batch_invariant": lambda: partial(gemm, ones(2, SIDE), codes("mxfp4", SIDE, SIDE), batch_invariant=True),
    "huge_quantised_output": lambda: partial(gemm, ones(9216, 2), ones(9216, 2), out_format="mxfp4"),
    "batched": lambda: partial(gemm, ones(2, 1, SIDE), codes("mxfp4", 2, SIDE, SIDE)),
    "grouped_m": lambda: partial(grouped_gemm, ones(2, SIDE), codes("mxfp4", 2, SIDE, SIDE), ends(0, 2)),
    "grouped_n": lambda: partial(grouped_gemm, ones(2, 1, SIDE), codes("mxfp4", SIDE, SIDE), ends(5, SIDE)),
    "grouped_k": lambda: partial(grouped_gemm, *[codes("mxfp4", 2, COUNT // 2)] * 2, ends(32, COUNT // 2)),
    "many_experts": lambda: partial(grouped_gemm, ones(512, 256), codes("mxfp4", 512, 512, 256), ends(*range(512))),
    "scaled_mm": scaled_mm,
    "named": named,
}


def size_of(value):
    if isinstance(value, mxgen.QTensor):
        return size_of((value.data, value.scale, value.global_scale))
    if isinstance(value, tuple):
        return sum(map(size_of, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", (PROCESS / "status").read_text())[1])


def measure(name):
    """The most bytes that the call held, its inputs among them, and the bytes of its inputs and outputs."""
    call = CALLS[name]()
    inputs = size_of((*call.args, *call.keywords.values()))
    (PROCESS / "clear_refs").write_text("5")  # the peak starts again from the present size
    before = resident("VmRSS")
    result = call()
    return resident("VmHWM") - before + inputs, inputs + size_of(result)


@pytest.fixture(scope="module")
def child():
    """A fresh process, which has no large store of freed memory in which a call could hide."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize("name", CALLS)
def test_peak_memory(child, name):
    held, tensors = child.submit(measure, name).result()
    assert held <= 3 * tensors + 256 * MIB, f"{held // MIB} MiB held for {tensors // MIB} MiB of inputs and outputs"
