"""Packed weights one step away from the usual call: each keeps a kernel that suits it, and stays right."""

import pytest

from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import choose, plan_gemm
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import check_integers
from tests.support.watching import running

HOPPER = Machine.typical(TARGETS["sm_90"])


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
    config = WgmmaConfig("wgmma_packed", 128, 128, 128)
    assert loop_of(problem_for("bf16", "fp8_128x128", 256)) == "decode_ahead"
    with running(config):
        check_integers(hopper, "bf16", "fp8_128x128", 19, 139, 6 * config.k + 48)


def test_unaligned_weights_are_copied_for_many_rows_unless_they_are_a_stack():
    assert choose(problem_for("bf16", "nvfp4", 256, k=8208), HOPPER).family == "wgmma_packed"
    assert choose(problem_for("bf16", "nvfp4", 1024, k=8208, grouping="m", groups=8), HOPPER).family == "mma"


def test_long_rows_are_aligned_from_every_offset(hopper):
    """Each row starts one byte further into a word than the last, and a thread has several words of it."""
    with running(WgmmaConfig("wgmma", 16, 64, 256, swap_ab=True)) as launches:
        check_integers(hopper, "fp8_row", "fp8_row", 3, 17, 4209)
    copy = launches[1]
    assert copy.kernel.name == "align_rows" and copy.grid[0] == 9
