"""The matmul for a few rows. Its inner steps have code of their own, which the other tests' short K never reaches."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.formats import get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import candidates, choose, plan_gemm
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import (
    HAS_GPU,
    assert_exact,
    assert_within_bound,
    check_gaussian,
    check_integers,
    integers,
    multiply,
    placed,
    stored,
)
from tests.support.watching import expecting_tile, running

HOPPER = Machine.typical(TARGETS["sm_90"])


def offered(a, w, m=1, wide=False, machine=HOPPER, k=4096):
    problem = example_problem(get_format(a), get_format(w), m, 4096, k)
    return [config for config in candidates(problem, machine, wide=wide) if config.family == "gemv"]


def gemv_configs(a, w, **options):
    configs = offered(a, w, **options)
    assert configs, f"gemv does not serve {a} by {w}"
    return configs


def in_each_config(device, a, w, **options):
    for config in gemv_configs(a.format, w.format):
        with running(config):
            got = multiply(device, a, w, **options)
        print(config)  # shown if the caller's check fails
        yield got


@pytest.mark.parametrize("target", TARGETS)
def test_it_serves_one_token_and_is_not_offered_for_many(target):
    machine = Machine.typical(TARGETS[target])
    problem = example_problem(get_format("bf16"), get_format("mxfp4"), 1, 5120, 5120)
    assert candidates(problem, machine)[0].family == "gemv"
    assert offered("bf16", "mxfp4", m=9, machine=machine) == []


@pytest.mark.parametrize(("a", "w"), [("bf16", "mxfp4"), ("fp16", "nvfp4"), ("mxfp8", "mxfp8")])
def test_it_is_right_on_every_target(every_device, a, w):
    config = gemv_configs(a, w)[0]
    with running(config):
        check_integers(every_device, a, w, 3, 41, 2 * config.k + 1122, layout="swizzled")
        check_gaussian(every_device, a, w, 1, 32, config.k)


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
@pytest.mark.parametrize("w", ["mxfp4", "nvfp4", "e3m4_e8m0_32"])
def test_nothing_spills(target, w):
    machine = Machine.typical(TARGETS[target])
    problem = example_problem(get_format("bf16"), get_format(w), 1, 4096, 4096)
    for config in offered("bf16", w, machine=machine):
        (kernel,) = plan_gemm(problem, machine, config).kernels
        binary = compile_source(render(kernel), machine.target.arch)
        assert (binary.spill_bytes, binary.notes) == (0, []), kernel.name


@pytest.mark.parametrize(
    ("a", "w", "layout"),
    [
        ("bf16", "mxfp4", "plain"),
        ("bf16", "nvfp4", "swizzled"),
        ("mxfp8", "mxfp8_e5m2", "swizzled"),
        ("fp16", "nvfp4", "plain"),
        ("bf16", "e2m1_e8m0_16", "plain"),
        ("bf16", "e4m3_e8m0_128", "swizzled"),
    ],
)
def test_each_config(hopper, a, w, layout):
    """Warps take several inner steps, one meets the end of K, and the last tile is cut short both ways."""
    for config in gemv_configs(a, w, wide=HAS_GPU)[:: 1 if HAS_GPU or w == "mxfp4" else 3]:
        with running(config):
            check_integers(hopper, a, w, 5, 165 if HAS_GPU else 41, 2 * config.k + 1122, layout=layout)
            check_gaussian(hopper, a, w, 3, 32, config.k, layout=layout)


@pytest.mark.parametrize("strides", [{"pad": 16}, {"pad": 3}, {"transposed": True}])
def test_strided_operands(hopper, strides):
    with running(gemv_configs("bf16", "mxfp4", m=2)[0]):
        check_integers(hopper, "bf16", "mxfp4", 2, 64, 2048, dtype=torch.bfloat16, strides=strides)


@pytest.mark.parametrize(
    ("a", "w", "m", "k"),
    [
        ("bf16", "nvfp4", 1, 8208),
        ("bf16", "nvfp4", 16, 8200),
        ("fp8_row", "fp8_row", 16, 8200),
        ("bf16", "mxfp6_e2m3", 1, 8192),
        ("bf16", "int8_row", 1, 8192),
        ("fp16", "mxfp4", 1, 8192),
    ],
)
def test_it_is_the_whole_call(a, w, m, k):
    problem = example_problem(get_format(a), get_format(w), m, 8192, k)
    assert choose(problem, HOPPER).family == "gemv" and len(plan_gemm(problem, HOPPER).launches) == 1


@pytest.mark.parametrize(("a", "w", "m"), [("bf16", "nvfp4", 3), ("fp8_row", "fp8_row", 19)])
def test_rows_that_do_not_start_on_16_bytes(hopper, a, w, m):
    """Those on 8 or 4 bytes are read in place, also if they end inside a word. Others are copied."""
    config = next(config for config in gemv_configs(a, w, m=m, k=4104) if config.tall == (m > 8))
    per_byte = 8 // get_format(w).element.bits
    for past, pad in ((8, 0), (4, 0), (35, 1), (35, 0)):
        with running(config):
            check_integers(hopper, a, w, m, config.n + 5, config.k + past * per_byte, strides={"pad": pad})


def test_fp16_keeps_all_its_bits_under_every_e8m0_scale_code(hopper):
    random = np.random.default_rng(0)
    values = np.zeros((4, 1024))
    values[0, 3], values[1, 900], values[2, 77], values[3, 500] = 2047 / 1024, -1023 * 2.0**-24, np.inf, -65504
    a, w = stored("fp16", values), stored("mxfp4", random.choice([-1.5, -0.5, 1, 1.5], (256, 1024)))
    w = replace(w, scale=np.arange(256, dtype=np.uint8)[:, None].repeat(32, axis=1))
    with running(gemv_configs("fp16", "mxfp4", m=4)[0]):
        got = multiply(hopper, a, w)
    assert_within_bound(got, a, w)
    assert_exact(got[:, 30:230], reference.matmul(a, w)[:, 30:230])


def test_scales_that_many_rows_share(hopper):
    a, w = integers("bf16", 2, 2048), integers("e2m1_e8m0_128x128", 290, 2048)
    for got in in_each_config(hopper, a, w):
        assert_exact(got, reference.matmul(a, w))


def test_a_stack_of_matrices(hopper):
    a, w = integers("bf16", 3, 2, 1024), integers("nvfp4", 3, 32, 1024, seed=1)
    for got in in_each_config(hopper, a, w):
        assert_exact(got, reference.matmul(a, w))


@pytest.mark.parametrize("power", [-60, 0, 60])
def test_every_e8m0_scale_code(hopper, power):
    """Codes up to 128 take a shorter way. Only some tiles of the second weights have a larger one."""
    a = stored("bf16", np.random.default_rng(0).integers(-3, 4, (2, 1024)) * 2.0**power)
    for codes in (np.arange(256), np.arange(256) // 32 + 124):
        w = replace(integers("mxfp4", 256, 1024), scale=codes.astype(np.uint8)[:, None].repeat(32, axis=1))
        with running(gemv_configs("bf16", "mxfp4")[0]):
            assert_within_bound(multiply(hopper, a, w), a, w)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp8", "mxfp6_e3m2"])
def test_every_element_code_at_every_place_of_a_lane(hopper, name):
    element = get_format(name).element
    values = reference.decode(np.arange(2**element.bits, dtype=np.uint8), element)
    values = values[np.isfinite(values)]
    w = stored(name, values[np.add.outer(np.arange(max(32, len(values))), np.arange(1024)) % len(values)])
    picked = np.arange(32) * 33
    with running(gemv_configs("bf16", name, m=4)[0]):
        assert_exact(multiply(hopper, stored("bf16", np.eye(1024)[picked]), w), reference.dequantize(w).T[picked])


def test_inf_and_nan_stay_in_their_rows(hopper):
    """mma also multiplies parts of K that do not belong together, and those sums must be dropped whole."""
    values = np.ones((4, 2048))
    values[1, 700], values[2, 5] = np.inf, np.nan
    codes = np.zeros((32, 2048))
    codes[:, 700] = 1
    a, w = stored("bf16", values), stored("mxfp4", codes)
    for got in in_each_config(hopper, a, w):
        assert_exact(got, np.repeat([[1.0], [np.inf], [np.nan], [1.0]], 32, axis=1))


def test_an_explicit_tile_is_obeyed_at_any_number_of_rows(hopper):
    a, w = integers("bf16", 11, 1024), integers("mxfp4", 16, 1024)
    with expecting_tile((4, 16, 1024), "gemv"):
        got = mxgen.gemm(placed(a, hopper), placed(w, hopper), out_dtype=torch.float32, tile=(4, 16, 1024))
    assert_exact(got, reference.matmul(a, w))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_any_tile_that_a_search_may_offer_can_be_asked_for(target):
    """A refusal suggests those."""
    machine = Machine.typical(TARGETS[target])
    problem = example_problem(get_format("bf16"), get_format("mxfp8"), 4, 4096, 4096)
    for tile in {config.tile for config in candidates(problem, machine, wide=True)}:
        assert candidates(replace(problem, tile=tile), machine)[0].tile == tile
