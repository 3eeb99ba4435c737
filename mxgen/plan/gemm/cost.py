"""One estimate of a matmul's time, for every format and kernel family. Only the order that it gives matters."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.targets import Machine

# Fitted to races of configs on an H200, mostly on random shapes. Rates are bytes an SM clock.
DRAM_PER_SM = 20.0  # all SMs together reach this times their number
L2_PER_SM = 74.0  # likewise
ONE_SM = 105.0  # what one SM can draw when the others are idle
PARTIALS_PER_SM = 52.0  # of stream-K's partials, from block to block
FIXUP_CYCLES = 2250.0  # for stream-K to bring a tile's partials together
LAUNCH_CYCLES = 2300.0
CLUSTER_CYCLES = 300.0


@dataclass(frozen=True)
class Cost:
    """What the cost model needs to know of a family with one config."""

    iteration_cycles: float  # for which one block's K tile keeps its SM busy
    tile_cycles: float  # spent once for each output tile, on the epilogue and on refilling the pipeline
    a_bits: float  # for each element of A as the matmul kernel reads it
    w_bits: float
    blocks_per_sm: int = 1
    rows: int = 0  # of A that a typical tile loads, if tiles follow their groups' sizes
    start_cycles: float = 4900  # spent once, from the launch to the first product
    traffic: float = 1.0  # from L2, for each byte of the operands
    passes: int = 0  # other launches
    pass_bytes: int = 0  # that they read and write
    workspace_bytes: int = 0  # that they fill
    copies_weights: bool = False  # ruled out at small M, where only bytes read count


def cycles(problem: Problem, machine: Machine, config: Config, cost: Cost) -> float:
    def per_group(axis: str, size: int) -> int:
        return math.ceil(size / problem.busy_groups) if problem.grouping == axis else size

    blocks = config.work_items(problem, typical=True) * config.cluster
    waves = ceil_div(blocks, machine.sms)
    iterations = ceil_div(ceil_div(per_group("k", problem.k), config.k), config.split_k)
    dram = DRAM_PER_SM * machine.sms

    a_bytes = (
        min(config.m, per_group("m", problem.m), cost.rows or config.m) * config.k * cost.a_bits / 8 * cost.traffic
    )
    w_bytes = min(config.n, per_group("n", problem.n)) * config.k * cost.w_bits / 8 * cost.traffic
    fetched = a_bytes / config.cluster_n + w_bytes / config.cluster_m
    from_l2 = fetched * iterations * blocks / (L2_PER_SM * machine.sms)
    busiest, fixup = waves * iterations, 0.0
    if config.stream_k:
        stream = StreamK.of(problem, machine, config)
        busiest = stream.whole_tiles // stream.clusters * iterations + stream.cluster_iterations
        partials = ceil_div(iterations, stream.cluster_iterations) + 1
        fixup = FIXUP_CYCLES + partials * 4 * config.m * config.n / PARTIALS_PER_SM
        if problem.m > config.m * config.cluster_m:  # blocks at different depths miss L2 about one time in 16
            fixup += stream.shared_iterations * config.cluster * (a_bytes + w_bytes) / (16 * dram)
    in_sm = busiest * max(cost.iteration_cycles, (a_bytes + w_bytes) / ONE_SM)
    w_rows = min(problem.w.batch, problem.busy_groups) * problem.n
    stored = problem.k * (problem.a.batch * problem.m * cost.a_bits + w_rows * cost.w_bits) / 8

    # The slowest resource sets the pace, and the others slow it more the closer they come.
    main_loop = (in_sm**4 + from_l2**4 + (stored / dram) ** 4) ** 0.25
    total = cost.start_cycles + main_loop + fixup + ceil_div(waves, cost.blocks_per_sm) * cost.tile_cycles
    total += CLUSTER_CYCLES * (config.cluster > 1)
    total += cost.passes * LAUNCH_CYCLES + cost.pass_bytes / dram
    return total
