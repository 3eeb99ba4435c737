"""Ranges of M, and planning all of one at once."""

import gc
import random
import weakref
from itertools import pairwise

import pytest

from mxgen.epilogue import parse
from mxgen.errors import ArgumentError
from mxgen.formats import PRESETS, ceil_div, get_format
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import choose, copies_weights, few_rows, plan_gemm
from mxgen.plan.program import Long, Program
from mxgen.plan.ranges import range_end, range_of, ranges_up_to
from mxgen.plan.varying import RangePlan
from mxgen.targets import TARGETS, Machine

HOPPER = Machine.typical(TARGETS["sm_90"])


def test_ranges_cover_every_m_once_and_lie_within_the_tuned_buckets():
    ranges = list(ranges_up_to(2**20))
    assert ranges[0].start == 1 and all(first.stop == second.start for first, second in pairwise(ranges))
    for rows in ranges:
        assert {(range_of(m), range_end(m)) for m in (rows[0], rows[len(rows) // 2], rows[-1])} == {(rows, rows[-1])}
        assert tuned._bucket(rows[0]) == tuned._bucket(rows[-1])


def passing(function):
    """Plans one launch, with `function` of M as its argument."""

    def program_at(m):
        program = Program(HOPPER)
        program.launch("probe", "", None, {"value": Long(function(m))}, grid=ceil_div(m, 4), threads=32)
        return program

    return program_at


@pytest.mark.parametrize(
    ("function", "served"),
    [
        (lambda m: (100 - m) * m // 3 % 7 + -m + abs(12 - m) + 99 // m + 50 % m, range(9, 21)),
        (lambda m: min(m, 15), range(9, 16)),
        (lambda m: 5 if m % 4 else 6, [12, 16, 20]),
        (lambda m: 1 << m.bit_length(), range(9, 16)),
        (lambda m: 36 // (m - 13), [m for m in range(9, 21) if m != 13]),
        (lambda m: [3, 5, 7][m // 8], range(9, 16)),
        (lambda m: round((m // 2) / 3 + (m // 2) * 0.5 + 1.5 * (m // 2) + 12 / (m // 2)), [12, 13]),
        (lambda m: len(f"{m // 2}"), [12, 13]),
    ],
)
def test_a_plan_serves_those_for_which_every_decision_is_the_same(function, served):
    plan = RangePlan.of(passing(function), range(9, 21), 12)
    assert plan.served == list(served)
    assert [plan.at(m) for m in served] == [passing(function)(m) for m in served]


def test_what_would_fail_for_one_m_fails_for_it():
    with pytest.raises(ZeroDivisionError):
        RangePlan.of(passing(lambda m: 1 // (m - 12)), range(9, 21), 12)
    with pytest.raises(TypeError, match="unhashable"):
        RangePlan.of(passing(hash), range(9, 21), 12)


def drawn(rng):
    """The arguments of `example_problem`, but M."""
    a, w = (get_format(rng.choice([*PRESETS, *["bf16"] * 6, "fp16"])) for _ in range(2))
    options = {"precision": rng.choice(["exact", "fast", "fp8"]), "batch_invariant": rng.random() < 0.1}
    options |= {"n": rng.choice([64, 200, 4096, 14336]), "k": rng.choice([128, 416, 1000, 8192])}
    options |= rng.choice([{}, {}, {"grouping": "m", "groups": rng.choice([2, 128])}])
    residual = {"expression": parse("y + s * t", ("s", "t")), "input_kinds": ("matrix", "row")}
    options |= rng.choice([{}, {}, {"expression": parse("swiglu", ())}, residual])
    options |= rng.choice([{}, {}, {"out_format": get_format(rng.choice(["mxfp8", "nvfp4", "fp8_row", "fp8_tensor"]))}])
    return {"a": a, "w": w, "a_layout": "swizzled" if a.can_swizzle and rng.random() < 0.3 else "plain", **options}


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
def test_few_plans_serve_a_range_each_as_its_own_would(target):
    rng, machine, tried = random.Random(target), Machine.typical(TARGETS[target]), 0
    while tried < (120 if target == "sm_90" else 30):
        options, m = drawn(rng), int(2 ** rng.uniform(3.2, 14))
        if not (problem := example_problem(m=m, **options)).resizable:
            continue
        try:
            config = choose(problem, machine)
        except ArgumentError:
            continue
        rows, tried = range_of(m), tried + 1
        assert choose(example_problem(m=rows[0], **options), machine) == config

        def program_at(m, problem=problem, config=config):
            return plan_gemm(problem.with_rows(m), machine, config)

        left = set(rows)
        for _ in range(16):
            if left:
                plan = RangePlan.of(program_at, rows, min(left))
                left -= set(plan.served)
                assert plan.at(each := rng.choice(plan.served)) == program_at(each), options
        assert not left, options


@pytest.mark.parametrize("groups", [17, 160])
def test_weights_are_not_copied_at_few_rows_when_the_range_goes_on_past_them(groups):
    machine, formats = Machine.typical(TARGETS["sm_100"]), map(get_format, ("mxfp6_e2m3", "mxfp4"))
    problem = example_problem(*formats, 256 * groups, 1024, 416, precision="fast", grouping="m", groups=groups)
    assert problem.m == few_rows(problem, machine) < range_end(problem.m)
    assert not copies_weights(problem, machine, choose(problem, machine))


@pytest.mark.filterwarnings("ignore::mxgen.MxgenWarning")
def test_nothing_is_kept_of_a_call_with_a_tile():
    problem = example_problem(get_format("bf16"), get_format("mxfp4"), 1234, 256, 256, tile=(128, 128, 64))
    choose(problem, HOPPER)
    kept = weakref.ref(problem)
    del problem
    gc.collect()
    assert kept() is None
