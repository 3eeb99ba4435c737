"""The ways in which operands reach Hopper's kernel: for each, its decodes and the configs that it offers.

A config with `stream_k` is also used without.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from mxgen.formats import E4M3, E8M0, FP32, PRESETS, Format
from mxgen.plan.gemm.config import MAY_SPLIT
from mxgen.plan.gemm.decode import Decode, Shift, Site, as_stored, scaling_sums, shifted, wide_type, widened
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.families.wgmma.main_loop import gains_by_free_order, mma_k, suits_mma_sync
from mxgen.plan.gemm.lookup import looked_up
from mxgen.plan.gemm.passes.align import PIECE_BYTES, needs_aligning
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes, Signature
from mxgen.plan.gemm.window import windowed
from mxgen.plan.k_order import BY_BYTES, BY_WORDS
from mxgen.targets import FP8_TYPES

MakeConfig = Callable[..., WgmmaConfig]
"""`WgmmaConfig`, with the family's name filled in."""


def _runs_as_fp8(format: Format) -> bool:
    """Whether the FP8 tensor cores take this as stored. Short one-byte-scaled groups are faster, and finer, as bf16."""
    shortest = 32 if format.scale == FP32 else 128
    return format.element in FP8_TYPES and (not format.scaled_along_k or format.group_k >= shortest)


def direct_decodes(problem: Problem) -> Decodes | None:
    """FP8 operands go to the tensor cores as stored."""
    formats = {name: operand.format for name, operand in problem.operands.items()}
    return (
        {name: as_stored(each) for name, each in formats.items()} if all(map(_runs_as_fp8, formats.values())) else None
    )


def _widening(problem: Problem, w_site: Site) -> Decodes | None:
    a, w = problem.a.format, problem.w.format
    wide = wide_type(a, w)
    if wide is None or direct_decodes(problem):
        return None
    return {"a": widened(a, wide, "pass"), "w": widened(w, wide, w_site, defers=w_site == "registers")}


def packed_decodes(problem: Problem) -> Decodes | None:
    """The weights stay as stored and are decoded in registers. Only quantised activations take a pass."""
    decodes = _widening(problem, "registers") if problem.w.format.scale else None
    if decodes is None or problem.batch_invariant:  # with a window, the order of the sums depends on the tile
        return decodes
    return {**decodes, "w": windowed(decodes["w"])}


def decoded_decodes(problem: Problem) -> Decodes | None:
    """A pass decodes the quantised operands to 16 bits."""
    return _widening(problem, "pass")


def shifted_decodes(problem: Problem) -> Decodes | None:
    """A pass moves block-scaled operands onto one scale a row, so that they run on the FP8 tensor cores."""
    formats = problem.a.format, problem.w.format
    a, w = (as_stored(each) if _runs_as_fp8(each) else shifted(each, problem.precision) for each in formats)
    return {"a": a, "w": w} if a and w and not direct_decodes(problem) else None


def reordered_decodes(problem: Problem) -> Decodes | None:
    """As packed, for 4-bit weights, with A in the order of K in which a word of codes decodes fastest."""
    decodes = packed_decodes(problem)
    if decodes is None or problem.grouping == "n" or decodes["a"].scaling == "accumulator":
        return None
    w = decodes["w"]
    groups_fit = w.format.group_k >= BY_WORDS.span if w.rounds else w.format in (PRESETS["mxfp4"], PRESETS["nvfp4"])
    if not (w.pairs_apart and w.scaling == "values" and groups_fit):
        return None
    return {name: replace(each, k_order=BY_WORDS) for name, each in decodes.items()}


def summed_decodes(problem: Problem) -> Decodes | None:
    """As reordered, for integers and tables, whose scale then follows each sum of 64 or 128 products."""
    decodes = reordered_decodes(problem) if problem.grouping == "batch" else None
    if not (decodes and (w := scaling_sums(problem.w.format, decodes["w"].to))):
        return None
    order = BY_BYTES if w.pair_table else BY_WORDS
    return {"a": replace(decodes["a"], k_order=order), "w": replace(w, k_order=order)}


def lookup_decodes(problem: Problem) -> Decodes | None:
    """FP4 weights stay as stored and become e4m3 in registers."""
    format, w = problem.a.format, looked_up(problem.w.format, problem.precision)
    a = as_stored(format) if _runs_as_fp8(format) else shifted(format, problem.precision)
    if not (a and w and w.k_order) or a.to != E4M3 or problem.grouping == "n":
        return None
    if a.marks_rows if isinstance(a, Shift) else format.group_k % w.k_order.span:
        return None
    return {"a": replace(a, k_order=w.k_order), "w": w}


def direct_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    k = 4 * mma_k(Signature.of(problem, decodes))
    # Scales for 128x128 blocks cost least on the right, where one serves a whole wgmma.
    swap = problem.a.format.group_rows > 1 and problem.w.format.group_rows == 1
    yield make(256, 128, k, cluster_n=2, swap_ab=swap, stream_k=True)
    yield make(128, 256, k, cluster_m=2, swap_ab=swap, stream_k=True)
    if problem.gated and problem.quantized and problem.a.format.scaled_along_k:  # a group may need the widest tile
        yield make(128, 256, k, cluster_m=2, one_product=True)
    yield make(192, 128, k, cluster_n=2, swap_ab=swap, stream_k=True)
    yield make(128, 192, k, cluster_m=2, swap_ab=swap)
    yield make(128, 128, k, swap_ab=swap, split_k=MAY_SPLIT, stream_k=True)
    yield make(128, 128, k, cluster_m=2, ping_pong=True)
    if decodes["w"].site != "pass":
        yield make(128, 96, k, cluster_n=2)
        yield make(128, 64, k, cluster_n=2)
        yield make(64, 128, k, split_k=MAY_SPLIT, stream_k=True)
        yield make(64, 64, 2 * k, split_k=MAY_SPLIT)
        yield make(32, 64, 2 * k, swap_ab=True, split_k=MAY_SPLIT)
        yield make(16, 64, 2 * k, swap_ab=True, split_k=MAY_SPLIT, stream_k=True)
    if wide:
        sizes = (64, 128, 192, 256)
        for m, n, (down, across) in itertools.product(sizes, sizes, ((1, 1), (2, 1), (1, 2))):
            yield make(m, n, k, cluster_m=down, cluster_n=across, swap_ab=swap, stream_k=True)
        for m, n in itertools.product((8, 32), (64, 128)):
            yield make(m, n, 2 * k, swap_ab=True, split_k=MAY_SPLIT, stream_k=True)


def _overlapping(make: MakeConfig, problem: Problem, decodes: Decodes, k: int) -> Iterator[WgmmaConfig]:
    if decodes["w"].site == "pass" and problem.grouping == "batch" and problem.groups == 1:
        yield make(128, 256, k, cluster_m=2, stream_k=True, overlap=True)


def decoded_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    if wide or problem.w.format.scale is None:
        yield from direct_configs(make, problem, decodes, wide)
    else:
        yield make(128, 256, 64, cluster_m=2, stream_k=True)
        # Promoted, this one is slow. As an explicit tile, it means the family that reads the weights as stored.
        if decodes["a"].scaling != "accumulator" and problem.tile is None:
            yield make(128, 192, 64, cluster_m=2)
        yield make(128, 128, 64, cluster_m=2, ping_pong=True)
    yield from _overlapping(make, problem, decodes, 64)


def shifted_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    yield from (config.unsplit for config in direct_configs(make, problem, decodes, wide))
    # Narrower codes take longer to shift, and so do scales that are not powers of two.
    if all(
        each.format.element.bits == 8 and (each.site != "pass" or each.format.scale == E8M0)
        for each in decodes.values()
    ):
        yield from _overlapping(make, problem, decodes, 128)


def reads_in_pieces(problem: Problem, w: Decode) -> bool:
    """Whether weights that TMA cannot read are spared a copy. Only `wgmma_packed` has kernels for that."""
    packed = w.site == "registers" and not w.k_order
    return packed and needs_aligning(problem.w) and problem.w.rows_start_on(PIECE_BYTES)


def packed_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    def config(m: int, n: int, k: int, **options: int) -> WgmmaConfig:
        return make(m, n, k, stream_k=True, **options)

    deep = 512 if problem.w.format.element.bits < 8 else 256
    signature = Signature.of(problem, decodes)
    mma_sync, in_order = gains_by_free_order(signature), suits_mma_sync(signature)
    if reads_in_pieces(problem, decodes["w"]) and not problem.steered:  # they are rare, and each tile is another kernel
        yield from (config(256, 128, 64, cluster_n=2), config(128, 128, 128), config(64, 64, 256, k_slices=2))
        yield config(16, 64, deep, k_slices=4, mma_sync=mma_sync)
        if problem.batch_invariant:
            yield from (make(64, 64, 256), make(16, 64, 256, mma_sync=in_order))
        return
    yield config(256, 128, 64, cluster_n=2, split_k=MAY_SPLIT)
    yield config(192, 128, 64, cluster_n=2)
    yield config(128, 128, 128, split_k=MAY_SPLIT)
    yield config(96, 128, 128)
    yield config(64, 256, 128)
    yield config(64, 64, 256, k_slices=2, split_k=MAY_SPLIT)
    yield config(32, 64, 256, k_slices=4, split_k=MAY_SPLIT)
    if mma_sync:
        yield config(32, 128, 256, k_slices=2, mma_sync=True)
        yield config(8, 128, 256, k_slices=4, mma_sync=True)
    yield config(16, 128, deep // 2, k_slices=4 if mma_sync else 2, mma_sync=mma_sync)
    yield config(16, 64, deep, k_slices=4, mma_sync=mma_sync, split_k=MAY_SPLIT)
    yield config(8, 64, deep, k_slices=4, mma_sync=mma_sync, split_k=MAY_SPLIT)
    if problem.batch_invariant:  # nothing may divide K, so only narrow tiles give every SM work
        yield from (make(128, 64, 128), make(64, 64, 256), make(32, 64, 256))
        yield from (make(16, 64, 256, mma_sync=in_order), make(16, 128, 256, mma_sync=in_order))
        if in_order:
            yield from (make(8, 64, deep, mma_sync=True), make(16, 256, deep // 2, mma_sync=True))
    if wide:
        for m, n, k, cluster in itertools.product((64, 128, 256), (128, 256), (64, 128), (1, 2)):
            yield config(m, n, k, cluster_n=cluster, split_k=MAY_SPLIT)
        for m, (n, slices) in itertools.product((8, 16, 32, 64), ((64, 4), (128, 2))):
            yield config(m, n, deep * slices // 4, k_slices=slices, split_k=MAY_SPLIT)


def _deep(problem: Problem) -> int:
    """The most K for 256 rows of W. More scales would not fit in the registers of the warp that gathers them."""
    format = problem.w.format
    if format.rounds_with_scale:
        return 256 if format.group_k >= 128 and format.scale != FP32 and not format.zero_point else 128
    return 8 * format.group_k


def reordered_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    """A dense matmul pays for the pass over A, which it earns back only while decoding sets the pace."""
    deep = _deep(problem)
    if problem.grouping == "m":
        yield from (make(144, 256, 128), make(144, 192, 128), make(56, 256, deep), make(16, 256, deep))
        yield make(16, 128, 2 * deep, k_slices=2)
    else:
        yield from (make(32, 64, 256, k_slices=2), make(32, 256, deep), make(64, 256, 128))
        if decodes["w"].rounds:  # their longer decode sets the pace at more rows
            yield from (make(64, 64, 256, k_slices=2), make(64, 128, 256, stream_k=True), make(128, 128, 128))
    if wide:
        yield from _around(make)


def summed_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    """Beyond these rows, scaling the sums costs more than scaling the values."""
    yield from (make(m, 64, 512, k_slices=4, stream_k=True) for m in (16, 32))
    yield from (make(m, 256, _deep(problem)) for m in (16, 32))
    if decodes["w"].pair_table:
        yield from (make(64, 64, 256, k_slices=2), make(64, 128, 128, stream_k=True), make(64, 256, 128))
    if wide:
        yield from (config for config in _around(make) if config.m <= 64)


def lookup_configs(make: MakeConfig, problem: Problem, decodes: Decodes, wide: bool) -> Iterator[WgmmaConfig]:
    deep = _deep(problem)
    if problem.grouping == "m":
        yield from (make(144, 256, 128), make(144, 192, 128), make(144, 128, 256), make(48, 256, deep))
        yield from (make(16, 128, k, k_slices=2) for k in sorted({256, 2 * deep}))
    else:
        yield make(256, 128, 128, cluster_n=2, stream_k=True)
        yield make(128, 128, 256, stream_k=True)
        yield make(128, 64, 256, k_slices=2)
        yield make(32, 256, deep)
        yield from (make(m, 64, 512, k_slices=2, split_k=MAY_SPLIT) for m in (16, 32, 64))
    if wide:
        yield from _around(make)


def _around(make: MakeConfig) -> Iterator[WgmmaConfig]:
    shapes = ((64, 256, 2), (64, 512, 4), (128, 128, 1), (128, 256, 1), (128, 512, 2), (256, 128, 1), (256, 256, 1))
    for m, (n, k, slices) in itertools.product((16, 32, 64, 128, 256), shapes):
        yield make(m, n, k, k_slices=slices, split_k=MAY_SPLIT, stream_k=True)
