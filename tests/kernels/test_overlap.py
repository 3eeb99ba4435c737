"""Matmuls whose spare warps convert the operands' later rows while the first tiles are multiplied."""

from dataclasses import replace

import pytest
import torch

import mxgen
from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma import overlap
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import candidates
from mxgen.targets import TARGETS, Machine
from tests.support.fusing import EXACT, check_integers_fused
from tests.support.multiplying import check_integers, same_bits
from tests.support.posing import posing_as
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])
DECODING = WgmmaConfig("wgmma_decoded", 128, 256, 64, cluster_m=2, overlap=True)
SHIFTING = WgmmaConfig("wgmma_shifted", 128, 256, 128, cluster_m=2, overlap=True)


def problem_for(a, w, m, n, k):
    return example_problem(get_format(a), get_format(w), m, n, k)


def overlapped(launches):
    return any(getattr(launch.kernel.plan, "overlapped", None) for launch in launches)


CONVERTING = {
    "decoding": ("bf16", "nvfp4", DECODING, {"layout": "swizzled"}),
    "decoding, stream-K": ("bf16", "mxfp6_e2m3", replace(DECODING, stream_k=True), {}),
    "shifting, stream-K": ("mxfp8", "mxfp8", replace(SHIFTING, stream_k=True), {"precision": "fast"}),
    "shifting": ("mxfp4", "mxfp4", SHIFTING, {"precision": "fp8"}),
}


@pytest.mark.parametrize(("a", "w", "config", "options"), CONVERTING.values(), ids=CONVERTING)
@pytest.mark.parametrize(("m", "n", "k"), [(2200, 300, 96), (20, 1100, 2208)], ids=["later bands", "long rows"])
def test_later_rows(hopper, a, w, config, options, m, n, k):
    machine = replace(HOPPER, sms=6)
    first = overlap.first_rows(problem_for(a, w, m, n, k), machine, config)
    assert first["w"] < n and (first["a"] < m or k > 96)
    with posing_as(machine, on_gpu=hopper.type == "cuda") as place, running(config) as launches:
        check_integers(place, a, w, m, n, k, dtype=torch.bfloat16, **options)
    assert overlapped(launches)


@pytest.mark.parametrize("name", ["residual", "residual to nvfp4"])
@pytest.mark.parametrize("kernel", ["decoding, stream-K", "shifting"])
def test_epilogues(hopper, kernel, name):
    a, w, config, options = CONVERTING[kernel]
    with posing_as(replace(HOPPER, sms=6), on_gpu=hopper.type == "cuda") as place, running(config) as launches:
        check_integers_fused(place, a, w, 20, 1104, 512, EXACT[name], **options)
    assert overlapped(launches)


@pytest.mark.parametrize(
    ("shape", "offered"),
    [((8192, 8192, 8192), True), ((512, 65536, 8192), False), ((8192, 8192, 512), False), ((8192, 8192, 8200), False)],
)
def test_it_is_offered_only_where_two_warps_keep_pace(shape, offered):
    assert any(config.overlap for config in candidates(problem_for("bf16", "mxfp8", *shape), HOPPER)) == offered


@pytest.mark.gpu
@pytest.mark.parametrize(("config", "precision"), [(DECODING, "exact"), (SHIFTING, "fast")])
@pytest.mark.parametrize("k", [256, 4096])
def test_a_call_never_reads_the_rows_that_the_last_one_converted(hopper, config, precision, k):
    """torch gives each call the workspace of the one before. With a short K, tiles always wait for their rows."""
    if hopper.type != "cuda":
        pytest.skip("needs a Hopper GPU")
    pairs = [
        [mxgen.quantize(torch.randn(rows, k, device=hopper) * 3**index, "mxfp8") for rows in (4200, 6000)]
        for index in range(3)
    ]
    with running(replace(config, overlap=False)):
        expected = [mxgen.gemm(*pair, precision=precision) for pair in pairs]
    with running(config) as launches:
        for _ in range(20):
            results = [mxgen.gemm(*pair, precision=precision) for pair in pairs]
            assert all(map(same_bits, results, expected))
    assert overlapped(launches)
