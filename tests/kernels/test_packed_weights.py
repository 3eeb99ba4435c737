"""Packed weights one step away from the usual call: each keeps a kernel that suits it, and stays right."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import get_format
from mxgen.plan.calls import layer_call
from mxgen.plan.gemm.examples import example_problem, with_operand_offset
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import choose, plan_gemm
from mxgen.plan.moe.select import plan_moe
from mxgen.plan.variants import spec_kernels
from mxgen.spec import load_spec
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import (
    HAS_GPU,
    assert_exact,
    assert_within_bound,
    check_integers,
    gaussian,
    integers,
    multiply,
    offsets,
    placed,
    relaid,
    same_bits,
    stored,
)
from tests.support.posing import posing_as
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])
packed = partial(WgmmaConfig, "wgmma_packed")


def problem_for(a, w, m, n=8192, k=8192, **options):
    return example_problem(get_format(a), get_format(w), m, n, k, **options)


def loop_of(problem, config=None):
    return next(k for k in plan_gemm(problem, HOPPER, config).kernels if k.name.startswith("gemm_")).plan.loop.kind


@pytest.mark.parametrize("w", ["mxfp4", "fp8_row", "mxfp6_e2m3", "int4_g128"])
def test_a_batch_invariant_call_of_few_rows_fills_the_chip(w):
    for m in (1, 32, 64, 128):
        problem = problem_for("bf16", w, m, batch_invariant=True)
        config = choose(problem, HOPPER)
        assert config.work_items(problem) >= 128 and config.m <= max(m, 16), config


def test_block_scaled_weights_decode_while_the_tensor_cores_work(hopper):
    """K goes round the ring of stages, and ends inside one."""
    config = packed(128, 128, 128)
    assert loop_of(problem_for("bf16", "fp8_128x128", 256)) == "decode_ahead"
    with running(config):
        check_integers(hopper, "bf16", "fp8_128x128", 19, 139, 6 * config.k + 48)


@pytest.mark.parametrize("w", ["mxfp4", "nvfp4", "mxfp8", "mxfp6_e3m2", "int4_g32", "int8_row"])
def test_mma_sync_with_k_undivided_gives_the_bits_of_wgmma(hopper, w):
    """`batch_invariant` rests on that. The sums are long, and round at every step."""
    n, k = (2048, 8192) if HAS_GPU else (70, 576)
    operands = placed(gaussian("bf16", 13, k), hopper), placed(gaussian(w, n, k, seed=1), hopper)
    results = []
    for config in (packed(64, 128, 128), packed(16, 64, 256, mma_sync=True), packed(8, 256, 128, mma_sync=True)):
        with running(config):
            results.append(mxgen.gemm(*operands, out_dtype=torch.float32))
    assert all(same_bits(results[0], each) for each in results[1:])
    assert loop_of(problem_for("bf16", w, 1, batch_invariant=True)) == "mma_sync_in_order"


def launched(problem):
    return [kernel.name for kernel in plan_gemm(problem, HOPPER).kernels]


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"grouping": "m", "groups": 128}])
def test_weights_whose_rows_start_on_4_bytes_are_not_copied(options):
    for w, k in (("nvfp4", 8208), ("mxfp4", 8200), ("fp8_128x128", 8200)):
        assert "align_rows" not in launched(problem_for("bf16", w, 256, k=k, **options))


@pytest.mark.parametrize("offset", [2, 4])
@pytest.mark.parametrize("card", ["", "H100"])
def test_a_build_has_the_tuned_kernels_for_unaligned_weights(card, offset):
    problem = with_operand_offset(problem_for("bf16", "nvfp4", 1, n=28672), offset)
    built = spec_kernels(load_spec("weight_nvfp4"), HOPPER.target)
    assert set(plan_gemm(problem, replace(HOPPER, card=card)).kernels) <= set(built)


def test_a_build_has_the_kernels_for_experts_with_one_unaligned_weight():
    spec = load_spec({"name": "experts", "op": "moe", "a": "bf16", "b": "nvfp4"})
    layer = layer_call(spec, {"M": 1024, "G": 8, "T": 2, "H": 4112, "I": 2048})
    assert set(plan_moe(layer, HOPPER).kernels) <= set(spec_kernels(spec, HOPPER.target))


@pytest.mark.parametrize(
    ("w", "tile"), [("mxfp4", (56, 256, 256)), ("mxfp4", (56, 256, 128)), ("mxfp8", (128, 192, 64))]
)
def test_these_explicit_tiles_read_the_weights_as_stored(w, tile):
    assert plan_gemm(problem_for("bf16", w, 16, tile=tile), HOPPER).workspace_bytes < 8192 * 8192


def test_other_unaligned_weights_are_copied_for_many_rows_unless_experts_may_be_idle():
    assert "align_rows" in launched(problem_for("bf16", "mxfp4", 256, k=8196))
    for groups, families in ((8, "wgmma"), (128, ("mma", "gemv"))):
        problem = problem_for("bf16", "mxfp4", 1024, k=8196, grouping="m", groups=groups)
        assert choose(problem, HOPPER).family.startswith(families)


@pytest.mark.parametrize("start", [4, 8])
@pytest.mark.parametrize(
    ("w", "config", "k"),
    [
        ("nvfp4", packed(256, 128, 64, cluster_n=2), 5 * 64 + 2),
        ("mxfp4", packed(16, 64, 512, k_slices=4, mma_sync=True), 3 * 512 + 70),
        ("mxfp6_e3m2", packed(64, 64, 256, k_slices=2), 5 * 256 + 44),
        ("int8_row", packed(128, 128, 128), 7 * 128 + 1),
        ("fp8_128x128", packed(16, 64, 256), 256),
    ],
)
def test_weights_are_read_in_pieces(hopper, w, config, k, start):
    """A row ends inside a piece, with poison after it. One block's producers take turns at all tiles."""
    a, q = integers("bf16", 11, k), integers(w, 2 * config.n + 9, k, seed=1)
    weight = placed(q, hopper)
    weight.data = relaid(weight.data, pad=(start - weight.data.shape[1]) % 16)
    with posing_as(replace(HOPPER, sms=config.cluster), on_gpu=hopper.type == "cuda"), running(config) as launches:
        got = mxgen.gemm(placed(a, hopper), weight, out_dtype=torch.float32)
    assert launches[-1].kernel.name.endswith("in_pieces")
    assert_exact(got, reference.matmul(a, q))


@pytest.mark.parametrize("interleaved", [False, True])
def test_gated_experts_are_read_in_pieces(hopper, interleaved):
    x, weight = placed(integers("bf16", 40, 328), hopper), placed(integers("mxfp4", 3, 144, 328, seed=1), hopper)
    results = []
    for pad in (0, 12):
        weight.data = relaid(weight.data, pad=pad)
        with running(packed(64, 64, 256, k_slices=2)) as launches:
            ends = offsets([7, 7, 40], hopper)
            results.append(mxgen.grouped_gemm(x, weight, ends, epilogue="gate * up", interleaved=interleaved))
        assert launches[-1].kernel.name.endswith("in_pieces") == (pad == 0)
    assert same_bits(*results) and results[0].any()


def test_long_rows_are_aligned_from_every_offset(hopper):
    """Each row starts one byte further into a word than the last, and a thread has several words of it."""
    with running(WgmmaConfig("wgmma", 16, 64, 256, swap_ab=True)) as launches:
        check_integers(hopper, "fp8_row", "fp8_row", 3, 17, 4209)
    copy = launches[1]
    assert copy.kernel.name == "align_rows" and copy.grid[0] == 9


def test_fp16_leaves_its_sums_in_the_tensor_cores_unless_batch_invariant():
    for w in ("mxfp4", "mxfp6_e3m2", "mxfp8", "mxint8"):
        assert loop_of(problem_for("fp16", w, 4096)) == "windowed"
        assert loop_of(problem_for("fp16", w, 4096, batch_invariant=True)) == "promoted"


@pytest.mark.parametrize(("name", "n"), [("mxfp4", 64), ("mxfp8", 128)])
def test_fp16_meets_every_e8m0_scale_code(hopper, name, n):
    """Each tile has one code, in one block of one row, between stages that lie in the window."""
    config = packed(8, n, 128, k_slices=128 // n)
    codes, element = np.arange(256) if HAS_GPU else np.r_[0, 100:134, 175, 176, 245, 255], get_format(name).element
    extremes = [2.0**element.tiny_exponent, -element.max]
    values = np.zeros((len(codes), n, 384))
    values[:, 37, 160:162], values[:, :, [5, 300]] = extremes, 1
    scales = np.full((len(codes), n, 12), 115, np.uint8)
    scales[:, 37, 5] = codes
    w = replace(stored(name, values.reshape(-1, 384)), scale=scales.reshape(-1, 12))
    rows = np.zeros((4, 384))
    rows[0, 160], rows[1, 161], rows[2, [5, 300]], rows[3, 161] = 2047 / 1024, 2047 / 2048, 2047, np.inf
    a = stored("fp16", rows)
    with running(config):
        got = multiply(hopper, a, w)
    assert_within_bound(got, a, w)
    normal = np.repeat(codes > 0, n)
    assert_exact(got[:, normal], reference.matmul(a, w)[:, normal])


def test_a_large_scale_stays_out_of_a_k_slice_past_the_end(hopper):
    """Folded into fp16 it would be Inf, and make NaN of the zeros there."""
    a, w = stored("fp16", np.ones((8, 192))), stored("e2m1_e8m0_128", np.full((64, 192), 4.0), 16.0)
    with running(packed(32, 64, 256, k_slices=4)):
        assert_exact(multiply(hopper, a, w), reference.matmul(a, w))
