"""One estimate of a matmul's time, for every format and kernel family. Only the order that it gives matters."""

from __future__ import annotations

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import Cost, Tiling
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.scheduler import Stream
from mxgen.targets import Machine

# Fitted to races of tilings on an H200, mostly on random shapes. Rates are bytes an SM clock.
DRAM_PER_SM = 20.0  # all SMs together reach this times their number
L2_PER_SM = 74.0  # likewise
ONE_SM = 105.0  # what one SM can draw when the others are idle
HANDED_PER_SM = 52.0  # of sums that pass from block to block
HANDING_CYCLES = 2250.0
LAUNCH_CYCLES = 2300.0
CLUSTER_CYCLES = 300.0


def cycles(problem: Problem, machine: Machine, tiling: Tiling, cost: Cost) -> float:
    def per_group(axis: str, size: int) -> int:
        return ceil_div(size, problem.groups) if problem.grouping == axis else size

    blocks = tiling.work_items(problem, typical=True) * tiling.cluster
    rounds = ceil_div(blocks, machine.sms)
    steps = ceil_div(ceil_div(per_group("k", problem.k), tiling.k), tiling.splits)

    a_bytes = min(tiling.m, per_group("m", problem.m)) * tiling.k * cost.a_bits / 8 * cost.traffic
    w_bytes = min(tiling.n, per_group("n", problem.n)) * tiling.k * cost.w_bits / 8 * cost.traffic
    from_l2 = (a_bytes / tiling.cluster_n + w_bytes / tiling.cluster_m) * steps * blocks / (L2_PER_SM * machine.sms)
    busiest, handing = rounds * steps, 0.0
    if tiling.streams:
        stream = Stream.of(problem, machine, tiling)
        busiest = stream.whole_tiles // stream.clusters * steps + stream.run
        handing = HANDING_CYCLES + (ceil_div(steps, stream.run) + 1) * 4 * tiling.m * tiling.n / HANDED_PER_SM
        if problem.m > tiling.m * tiling.cluster_m:  # blocks at different depths miss L2 about one time in 16
            handing += stream.shared_steps * tiling.cluster * (a_bytes + w_bytes) / (16 * DRAM_PER_SM * machine.sms)
    in_sm = busiest * max(cost.step_cycles, (a_bytes + w_bytes) / ONE_SM)
    stored = problem.k * (problem.a.batch * problem.m * cost.a_bits + problem.w.batch * problem.n * cost.w_bits) / 8
    from_dram = stored / (DRAM_PER_SM * machine.sms)

    # The slowest resource sets the pace, and the others slow it more the closer they come.
    main_loop = (in_sm**4 + from_l2**4 + from_dram**4) ** 0.25
    total = cost.start_cycles + main_loop + handing + ceil_div(rounds, cost.blocks_per_sm) * cost.tile_cycles
    total += CLUSTER_CYCLES * (tiling.cluster > 1)
    total += cost.passes * LAUNCH_CYCLES + cost.pass_bytes / (DRAM_PER_SM * machine.sms)
    if tiling.splits > 1:
        total += LAUNCH_CYCLES + 8 * tiling.splits * problem.m * problem.n / (DRAM_PER_SM * machine.sms)
    return total
