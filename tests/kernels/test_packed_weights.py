"""Packed weights one step away from the usual call: each keeps a kernel that suits it, and stays right."""

import pytest

from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import choose
from mxgen.targets import TARGETS, Machine

HOPPER = Machine.typical(TARGETS["sm_90"])


def problem_for(a, w, m, n=8192, k=8192, **options):
    return example_problem(get_format(a), get_format(w), m, n, k, **options)


@pytest.mark.parametrize("w", ["mxfp4", "fp8_row", "mxfp6_e2m3", "int4_g128"])
def test_a_batch_invariant_call_of_few_rows_fills_the_chip(w):
    for m in (1, 32, 64, 128):
        problem = problem_for("bf16", w, m, batch_invariant=True)
        config = choose(problem, HOPPER)
        assert config.work_items(problem) >= 128 and config.m <= max(m, 16), config
