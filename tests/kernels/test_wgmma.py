"""What is particular to the Hopper matmul: unusual tiles and formats, its resources, and its machine code."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.formats import BF16, E4M3, FP32, get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.families.wgmma.family import WGMMA_FAMILIES
from mxgen.plan.gemm.select import SPARE_BYTES, candidates, plan_gemm, possible_configs
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import (
    HAS_GPU,
    RECIPES,
    UNUSUAL_RECIPES,
    assert_exact,
    check_integers,
    configs,
    gaussian,
    integers,
    multiply,
    placed,
    same_bits,
)
from tests.support.posing import posing_as
from tests.support.watching import expecting_tile, running

HOPPER = Machine.typical(TARGETS["sm_90"])


def problem_for(a, w, **options):
    return example_problem(get_format(a), get_format(w), 512, 512, 4096, **options)


def matmul_kernel(problem, config):
    return next(kernel for kernel in plan_gemm(problem, HOPPER, config).kernels if kernel.name.startswith("gemm"))


@pytest.mark.parametrize(
    ("a", "w", "tile", "dtype"),
    [
        ("fp8_row", "e5m2_fp32_row", (192, 80, 128), torch.float8_e5m2),  # three warpgroups, chunks of 16
        ("fp8_1x128", "fp8_128x128", (64, 224, 128), torch.bfloat16),  # parts that straddle blocks of scales
        ("fp8_1x128", "fp8_128x128", (128, 192, 128), torch.bfloat16),  # every other tile starts inside a block
        ("e4m3_fp32_64", "fp8_128x128", (128, 256, 128), torch.float32),  # paired products, in two slices
        ("e4m3_fp32_32", "e4m3_e8m0_128", (256, 48, 128), torch.float16),  # four warpgroups
        ("fp8_row", "fp8_row", (256, 128, 256), torch.bfloat16),  # no room to buffer the whole output
        ("bf16", "fp8_128x128", (192, 128, 64), torch.float32),  # too wide for the family that offers it
        ("bf16", "mxfp6_e3m2", (24, 192, 64), torch.float16),  # chunks of 8
        ("fp16", "nvfp4", (200, 64, 128), torch.float8_e4m3fn),
        ("bf16", "e2m1_e4m3_128x128", (40, 128, 64), torch.float32),  # a tile shorter than a group
        ("bf16", "e2m1_fp32_16", (8, 64, 1024), torch.float32),  # more scales in a row than lanes in a warp
    ],
)
def test_unusual_tiles(hopper, a, w, tile, dtype):
    with expecting_tile(tile, "wgmma"):
        check_integers(hopper, a, w, 203, 272, 1168, tile=tile, dtype=dtype)


@pytest.mark.parametrize("k", [128, 256, 640, 896])
def test_producer_warps_keep_their_turns_from_tile_to_tile(hopper, k):
    """Three warps load in turn, and tiles have fewer or more stages than the pipeline. Some blocks have no rows."""
    with running(WgmmaConfig("wgmma", 128, 128, 128, cluster_m=2)):
        check_integers(hopper, "fp8_1x128", "fp8_128x128", 260, 400, k)


@pytest.mark.parametrize("k", [0, 128, 544, 1408])
def test_ping_pong(hopper, k):
    """Tiles have no stages, or fewer or more than the pipeline. One cluster has an odd number of tiles."""
    config = WgmmaConfig("wgmma", 128, 128, 128, cluster_m=2, ping_pong=True)
    with posing_as(replace(HOPPER, sms=4), on_gpu=hopper.type == "cuda"), running(config):
        check_integers(hopper, "fp8_row", "fp8_row", 130, 840, k, dtype=torch.bfloat16, precision="fast_accum")


@pytest.mark.parametrize("w", ["nvfp4", "e2m1_e8m0_16", "e2m1_e8m0_64", "e2m1_e8m0_128", "e2m1_e4m3_128x128"])
def test_each_warp_finds_its_scales_for_mma_sync(hopper, w):
    """A warpgroup's share of K holds many groups, one, or half of one."""
    for n, k in ((64, 512), (128, 256)):
        with running(WgmmaConfig("wgmma_packed", 16, n, k, k_slices=4, mma_sync=True)):
            check_integers(hopper, "bf16", w, 21, 200, 1120)


@pytest.mark.parametrize("a", ["fp8_1x128", "fp8_row", "mxfp8"])
def test_no_config_for_few_rows_drops_the_scales_of_a(hopper, a):
    narrow = [t for t in configs(hopper, a, "mxfp4", 8, 4096, 4096) if t.m <= 32 and t.split_k == 1 and not t.stream_k]
    assert any(config.family.startswith("wgmma") for config in narrow)
    for config in narrow:
        with running(config):
            check_integers(hopper, a, "mxfp4", 8, 72, 416)


# The main loops whose threads read a stage themselves.
READING_LOOPS = {
    "mma_sync": ("mxfp4", WgmmaConfig("wgmma_packed", 16, 128, 256, k_slices=4, mma_sync=True)),
    "in_place": ("mxfp4", WgmmaConfig("wgmma_packed", 16, 64, 512, k_slices=4)),
    "promoted": ("e4m3_fp32_32", WgmmaConfig("wgmma_packed", 128, 128, 128, cluster_n=2)),
}


@pytest.mark.parametrize("loop", READING_LOOPS)
def test_stages_that_threads_read_are_filled_again(hopper, loop):
    w, config = READING_LOOPS[loop]
    plan = matmul_kernel(problem_for("bf16", w, out=FP32), config).plan
    assert plan.loop.kind == loop
    with running(config):
        check_integers(hopper, "bf16", w, 16, 64, (plan.stages + 1) * config.k)


def test_k_slices_are_reduced_tile_after_tile(hopper):
    """A tile has one stage, so the pipeline does not keep one warpgroup from running a tile ahead of another."""
    config = WgmmaConfig("wgmma_packed", 16, 64, 512, k_slices=4)
    with posing_as(replace(HOPPER, sms=1), on_gpu=hopper.type == "cuda"), running(config):
        check_integers(hopper, "bf16", "mxfp4", 16, 3 * config.n, config.k)


def shared_iterations(launches):
    return next(value for param, value in launches[-1].bound() if param.name == "shared_iterations")


STREAMING = [
    ("bf16", "mxfp4", WgmmaConfig("wgmma_packed", 16, 64, 512, k_slices=4, stream_k=True)),
    ("bf16", "mxfp4", WgmmaConfig("wgmma_packed", 32, 128, 256, k_slices=2, mma_sync=True, stream_k=True)),
    ("bf16", "nvfp4", WgmmaConfig("wgmma_packed", 64, 256, 128, stream_k=True)),
    ("fp8_row", "fp8_row", WgmmaConfig("wgmma", 16, 64, 256, swap_ab=True, stream_k=True)),
    ("fp8_1x128", "fp8_128x128", WgmmaConfig("wgmma", 256, 128, 128, cluster_n=2, stream_k=True)),
]


@pytest.mark.parametrize(("a", "w", "config"), STREAMING)
@pytest.mark.parametrize(
    ("rows", "columns", "clusters"),
    [(1, 1, 4), (1, 3, 4), (1, 5, 3), (2, 2, 3)],
    ids=["one tile for all", "runs across tiles", "after whole tiles", "two rows of tiles"],
)
def test_blocks_share_the_last_tiles(hopper, a, w, config, rows, columns, clusters):
    m, n, k = (rows - 1) * config.m + 11, columns * config.n * config.cluster_n - 8, 10 * config.k + 32
    machine = replace(HOPPER, sms=clusters * config.cluster)
    with posing_as(machine, on_gpu=hopper.type == "cuda"), running(config) as launches:
        check_integers(hopper, a, w, m, n, k, dtype=torch.bfloat16)
    assert shared_iterations(launches)


@pytest.mark.parametrize(("a", "w", "config"), STREAMING[::3])
def test_blocks_share_the_tiles_of_a_stack(hopper, a, w, config):
    """Each matrix is one tile. The first three are taken whole, and the last two shared."""
    qa, qw = integers(a, 5, 11, 6 * config.k), integers(w, 5, 56, 6 * config.k, seed=1)
    with posing_as(replace(HOPPER, sms=3), on_gpu=hopper.type == "cuda"), running(config) as launches:
        got = multiply(hopper, qa, qw)
    assert shared_iterations(launches) == 2 * 6
    assert_exact(got, reference.matmul(qa, qw))


def test_a_call_never_takes_the_partials_of_the_last_one(hopper):
    """torch gives each call the workspace of the one before."""
    a, w, config = STREAMING[0]
    weights, inputs = integers(w, 64, 4096), [integers(a, 5, 4096, seed=seed) for seed in range(3)]
    operands, qw = [placed(x, hopper) for x in inputs], placed(weights, hopper)
    with running(config) as launches:
        results = [mxgen.gemm(operands[i % 3], qw, out_dtype=torch.float32) for i in range(300 if HAS_GPU else 3)]
    assert shared_iterations(launches)
    exact = np.concatenate([reference.matmul(x, weights) for x in inputs])
    assert_exact(torch.cat(results), np.tile(exact, (len(results) // 3, 1)))


@pytest.mark.parametrize(("a", "w"), [("fp8_128x128", "fp8_1x128"), ("bf16", "nvfp4")])
def test_every_batch_invariant_config_gives_the_same_bits(hopper, a, w):
    operands = placed(gaussian(a, 70, 672), hopper), placed(gaussian(w, 136, 672, seed=1), hopper)
    results = []
    for config in next(possible_configs(problem_for(a, w, out=FP32, batch_invariant=True), HOPPER)):
        assert config.family.startswith("wgmma")
        with running(config):
            results.append(mxgen.gemm(*operands, out_dtype=torch.float32, batch_invariant=True))
    assert len(results) > 2 and all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize(("a", "w"), RECIPES)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_no_candidate_takes_more_workspace_than_its_operands_in_bf16(a, w, precision):
    for m, n, k in ((4096, 8192, 8192), (2048, 28672, 4096), (1100, 2000, 1024), (300, 512, 16384), (3, 4096, 4096)):
        problem = example_problem(get_format(a), get_format(w), m, n, k, precision=precision)
        for config in candidates(problem, HOPPER):
            marks = 2 * (m + n) * (config.family == "wgmma_shifted")
            spare = SPARE_BYTES if config.stream_k or getattr(config, "overlap", False) else marks
            assert plan_gemm(problem, HOPPER, config).workspace_bytes <= 2 * (m + n) * k + spare, (m, n, k, config)


def test_a_tile_whose_wgmma_cannot_be_assembled_is_refused():
    with pytest.raises(mxgen.ArgumentError, match="registers that a thread starts with"):
        plan_gemm(problem_for("bf16", "bf16", tile=(192, 208, 64)), HOPPER)


def test_every_offered_kernel_fits_as_it_is_built():
    """A split kernel writes fp32 whatever the call's output is, and so has a layout of its own."""
    families, others = set(), [("bf16", "e2m1_e8m0_128"), ("bf16", "nf4")]
    for (a, w), out in itertools.product([*RECIPES, *UNUSUAL_RECIPES, *others], (BF16, E4M3)):
        problem = problem_for(a, w, out=out)
        for config in next(possible_configs(problem, HOPPER, wide=True)):
            if config.family.startswith("wgmma"):
                families.add(config.family)
                for splits in {1, config.split_k}:
                    kernel = matmul_kernel(problem, replace(config, split_k=splits))
                    assert kernel.plan.misfit is None, kernel.name
                    assert kernel.shared_bytes <= HOPPER.target.shared_bytes, kernel.name
    assert families == {family.name for family in WGMMA_FAMILIES}


@pytest.mark.parametrize(
    ("a", "w", "config"),
    [
        ("bf16", "mxfp4", WgmmaConfig("wgmma_packed", 16, 64, 512, k_slices=4)),
        ("fp8_1x128", "fp8_128x128", WgmmaConfig("wgmma", 256, 128, 128, cluster_n=2)),
        ("fp16", "mxfp4", WgmmaConfig("wgmma_decoded", 128, 256, 64, cluster_m=2)),
        ("bf16", "e4m3_fp32_32", WgmmaConfig("wgmma_packed", 128, 128, 128, cluster_n=2)),
    ],
)
def test_kernels_that_trade_registers_start_with_enough(a, w, config):
    """A warpgroup that asks for more registers than its block holds waits for ever."""
    kernel = matmul_kernel(problem_for(a, w), config)
    binary, (producer, consumer) = compile_source(render(kernel), HOPPER.target.arch), kernel.plan.registers
    assert producer < consumer
    assert 128 * (producer + consumer * kernel.plan.consumers.count) <= binary.registers * kernel.threads <= 65536
    assert (binary.spill_bytes, binary.stack_bytes, binary.notes) == (0, 0, [])
