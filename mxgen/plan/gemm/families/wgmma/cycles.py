"""How long the parts of a Hopper matmul take. The numbers are fitted to races on an H200."""

from __future__ import annotations

from mxgen.formats import ceil_div
from mxgen.plan.gemm.families.wgmma.kernel import WgmmaKernel
from mxgen.plan.gemm.problem import Problem
from mxgen.targets import Machine

MACS_PER_CYCLE = {8: 4096, 16: 2048}
DECODED_PER_CYCLE = {4: 20.0, 6: 12.0, 8: 25.0}  # weights that an SM decodes in registers, by their bits
# The same for FP4 with A in these orders, by four consumers.
REORDERED_PER_CYCLE = {"by_words": 36.7, "by_blocks": 52.4}
PIECES_PER_CYCLE = 20  # bytes of weights that come by cp.async, beside all other work
LONE_CONSUMER = 1.25  # decodes this much more slowly, with no other warp to hide its waits
PING_PONG_16_BIT = {"H100": 1.1}  # on 16-bit operands, ping-pong takes this much longer on these cards


def _decode_work(kernel: WgmmaKernel) -> float:
    """Beside FP4's."""
    decode = kernel.signature.w.decode
    is_table = decode.format.element.kind == "table"
    return (0.95 if is_table else 0.8) if decode.scales_sums else 1.5 if is_table else 1


def typical_rows(problem: Problem, kernel: WgmmaKernel) -> int:
    """Of A, that a tile multiplies."""
    config, right = kernel.config, kernel.stage.right
    if not right.fitted:
        return config.m
    tiles = config.work_items(problem, typical=True) // ceil_div(problem.n, config.n)
    return min(config.m, max(right.row_step, problem.m // tiles + right.row_step // 2))


def slowdown(machine: Machine, kernel: WgmmaKernel) -> float:
    """Of the main loop, beside an H200's."""
    in_16_bits = kernel.stage.left.operand.decode.to.bits == 16
    return PING_PONG_16_BIT.get(machine.card, 1) if kernel.config.ping_pong and in_16_bits else 1


def iteration_cycles(problem: Problem, kernel: WgmmaKernel) -> float:
    """For which one K tile keeps an SM busy."""
    w = kernel.stage.w
    return _consumer_cycles(problem, kernel) + w.in_pieces * w.nbytes / PIECES_PER_CYCLE


def _consumer_cycles(problem: Problem, kernel: WgmmaKernel) -> float:
    m, n, k = typical_rows(problem, kernel), kernel.config.n, kernel.config.k
    loop, left = kernel.loop, kernel.stage.left
    if loop.kind == "mma_sync":  # it decodes, then regroups and multiplies each row of A
        return k * (n / 36 * _decode_work(kernel) + m * (n + 90) / 2000)
    if loop.left in REORDERED_PER_CYCLE:
        multiplying = (
            max(m, 16) * n * k / MACS_PER_CYCLE[left.operand.decode.to.bits] * (1.37 if loop.promotion_k else 1)
        )
        decoding = n * k / REORDERED_PER_CYCLE[loop.left] * (1 + 0.085 * (4 - kernel.consumers.count))
        decoding *= _decode_work(kernel)
        decoding *= 1.27 if kernel.stage.gathered_scales else 1
        return 38 + (multiplying**1.6 + decoding**1.6) ** (1 / 1.6)
    # Narrow wgmmas wait for their left operand, and promotion needs a second consumer to hide behind.
    columns, paired = m if kernel.stage.right.fitted else loop.mma_n * loop.in_flight, loop.in_flight > 1
    width = max(columns, 16 if loop.left_in_registers else 64 + columns // 3)
    cycles = m * n * k / MACS_PER_CYCLE[left.operand.decode.to.bits] * width / columns
    if loop.promotion_k:
        cycles *= 1.05 if paired else {1: 1.4, 2: 1.09}.get(kernel.consumers.count, 1.04)
        if kernel.stage.scales:
            cycles *= 1.1 if columns < 128 else 1.05
        # Gathering a column of row-major scales takes shared memory's time, and paired products leave it none.
        stored = problem.operands[left.operand.name]
        gathers = left.scales and stored.format.group_rows == 1 and stored.scale.row_stride > 1
        if gathers and not loop.left_in_registers:
            cycles *= 1.13 if paired else 1.03
        if kernel.stage.scales_by_column and loop.mma_n > 64:
            cycles *= 1.4
    if loop.left_in_registers:
        decoding = n * k / DECODED_PER_CYCLE[left.bits] * _decode_work(kernel)
        decoding *= LONE_CONSUMER if kernel.consumers.count == 1 else 1
        cycles = (cycles**1.3 + decoding**1.3) ** (1 / 1.3)
    return cycles


def tile_cycles(problem: Problem, kernel: WgmmaKernel) -> float:
    """For which the tensor cores wait between tiles."""
    m, n, k = typical_rows(problem, kernel), kernel.config.n, kernel.config.k
    cycles = 700 + m * n / 20 + 5 * max(0, kernel.stage.right.rows - 128) * (not kernel.loop.left_in_registers)
    if kernel.loop.left in REORDERED_PER_CYCLE:  # the whole accumulator costs, however few rows a tile has
        cycles = 830 + kernel.config.m * n / 13
    if kernel.stages <= 3 and not kernel.loop.left_in_registers:  # the next tile's loads wait behind the stores
        cycles += 600
    cycles += m * n * (kernel.signature.epilogue.work / 128 + kernel.loads_matrices / 4)
    if kernel.config.ping_pong:  # it takes longer alone, but only what outlasts the other consumer's tile counts
        return max(100, 1.5 * cycles - iteration_cycles(problem, kernel) * problem.k / k)
    return cycles
