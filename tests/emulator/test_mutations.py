"""Real matmul kernels pass in the emulator, and fail once one thing in their source is broken."""

import re

import pytest
import torch

from mxgen import reference
from mxgen.formats import FP32
from mxgen.ops.gemm import gemm
from mxgen.ops.qtensor import to_reference
from tests.emulator import EmulationError, emulated
from tests.emulator.mutating import Mutant
from tests.emulator.operands import operand

SWAP_NIBBLES = r'"r"((\1 >> 4 & 0x0F0F0F0F) | (\1 << 4 & 0xF0F0F0F0))'
WRONG_NUMBER = "wrong number"
UNFENCED = "race .* no fence.proxy.async orders the write"

# The target, the format, a pattern in the source, what replaces it, and what must come of that.
MUTATIONS = {
    "swapped nibble": ("sm_120", "mxfp4", r'"r"\((b0)\)', SWAP_NIBBLES, WRONG_NUMBER),
    "wrong scale lane": ("sm_120", "mxfp4", r'"r"\(a_scales\)', '"r"(__shfl_xor_sync(~0u, a_scales, 1))', WRONG_NUMBER),
    "wrong scale byte": ("sm_100", "mxfp4", r'"r"\(instruction\)', '"r"(instruction ^ 2 << 29)', WRONG_NUMBER),
    "wrong wgmma swizzle": ("sm_90", "fp8_row", r'"l"\(right\)', '"l"(right ^ 3ull << 62)', WRONG_NUMBER),
    "wrong tcgen05 swizzle": ("sm_100", "mxfp4", r'"l"\(w\)', '"l"(w ^ 3ull << 62)', WRONG_NUMBER),
    "missing arrival": ("sm_90", "fp8_row", r"mbarrier\.arrive\.shared::cta\.b64 _, \[%0\];", "", "deadlock"),
    "missing commit": ("sm_100", "mxfp4", r"tcgen05\.commit[^;]*;", "", "deadlock|never committed"),
    "missing wgmma wait": ("sm_90", "fp8_row", r"wgmma\.wait_group[^;]*;", "", "wgmma was never awaited"),
    "unfenced output": ("sm_90", "fp8_row", r"fence_async_proxy\(\);", "", UNFENCED),
    "unfenced scales": ("sm_100", "mxfp4", r"fence_async_proxy\(\);", "", UNFENCED),
    "unfenced barriers": ("sm_90", "fp8_row", r"(barrier_publish\(\) \{[^}]*)fence\.proxy[^;]*;", r"\1", UNFENCED),
    "missing copy wait": ("sm_80", "mxfp4", r"cp\.async\.wait_group[^;]*;", "", WRONG_NUMBER),
    "missing block barrier": ("sm_80", "mxfp4", r"__syncthreads\(\);", ";", "race .* no barrier"),
    "read past the end": ("sm_80", "mxfp4", r'"l"\(from\)', '"l"((const u8*)from + 16)', "out of bounds"),
}


def outcome(target, format, source_of=None):
    a, w = operand(format, 72, 256, 1), operand(format, 40, 256, 2)
    try:
        with emulated(target, render=source_of):
            got = gemm(a, w, out_dtype=torch.float32)
    except EmulationError as error:
        return str(error)
    mismatch = reference.check_matmul(got.numpy(), to_reference(a), to_reference(w), out=FP32)
    return mismatch and f"{WRONG_NUMBER}: {mismatch}"


@pytest.mark.parametrize(("target", "format"), sorted({mutation[:2] for mutation in MUTATIONS.values()}))
def test_the_unchanged_kernel_passes(target, format):
    assert outcome(target, format) is None


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_mutation_is_caught(name):
    target, format, pattern, replacement, expected = MUTATIONS[name]
    mutant = Mutant(pattern, replacement)
    with mutant.applied():
        result = outcome(target, format, mutant)
    assert re.search(expected, result or "it passed"), result
