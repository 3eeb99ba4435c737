"""How the consumer warpgroups divide a tile among them, and how they walk along K."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.families.wgmma.stage import Stage
from mxgen.plan.gemm.signature import Signature
from mxgen.plan.gemm.window import Window
from mxgen.plan.k_order import BY_BLOCKS

MMA_M = 64

Kind = Literal["in_place", "drained", "promoted", "decode_ahead", "windowed", "mma_sync", "mma_sync_in_order"]
"""Names the template of the main loop."""


def mma_k(signature: Signature) -> int:
    """K of one wgmma."""
    return 256 // signature.a.decode.to.bits


def suits_mma_sync(signature: Signature) -> bool:
    """Whether the weights become 16-bit values in registers, and the sums need no scales along K."""
    w = signature.w.decode
    packed = w.site == "registers" and w.to.bits == 16 and w.scaling != "accumulator"
    return packed and not signature.a.format.scaled_along_k


def gains_by_free_order(signature: Signature) -> bool:
    """Whether the weights decode in fewer steps in mma.sync's free order of K."""
    w = signature.w.decode
    return suits_mma_sync(signature) and w.pairs_apart and w.scaling == "values" and not w.k_order


@dataclass(frozen=True)
class Consumers:
    count: int
    per_k_slice: int  # side by side along the left operand, or with ping-pong, on different tiles
    concurrent_tiles: int
    mmas_m: int  # runs of 64 left rows that each multiplies

    @classmethod
    def of(cls, stage: Stage, config: WgmmaConfig) -> Consumers:
        left, right, tiles = stage.left.rows, stage.right.rows, 2 if config.ping_pong else 1
        if config.ping_pong:
            per_k_slice = tiles
        elif config.mma_sync:  # all of a warp's rows share what it loads of A
            per_k_slice = max(1, left // 128)
        else:
            per_k_slice = 2 if left == 256 and (right > 64 or config.k_slices > 1) else max(1, left // MMA_M)
        return cls(per_k_slice * config.k_slices, per_k_slice, tiles, left // MMA_M * tiles // per_k_slice)


@dataclass(frozen=True)
class MainLoop:
    kind: Kind
    left: str  # names the template that gives wgmma its left operand
    mma_n: int
    mma_k: int
    slice_k: int  # of each K tile, that one consumer takes
    commit_k: int  # between waits
    fetch_k: int  # of the left operand, that a thread loads at once
    promotion_k: int  # after which a product is scaled and added in fp32; 0 if the tensor cores accumulate to the end
    in_flight: int  # promoted products. With two, a consumer adds one while the tensor cores make the other
    fetches_ahead: bool  # codes are loaded before the last wgmmas start. K slices hide that wait anyway
    registers: int  # that a consumer thread needs

    @classmethod
    def of(cls, signature: Signature, config: WgmmaConfig, stage: Stage, fast_accum: bool) -> MainLoop:
        consumers, right, depth = Consumers.of(stage, config), stage.right.rows, mma_k(signature)
        in_registers, slice_k = stage.left.operand.decode.site == "registers", config.k // config.k_slices

        groups = [each.format.group_k for each in signature.operands if each.decode.scaling == "accumulator"]
        coarse = signature.a.decode.to.bits == 8 and not fast_accum
        windowed = isinstance(signature.w.decode, Window)
        longest = min(8 * depth, slice_k) if signature.w.decode.scales_sums else 4 * depth
        promotion_k = min([longest, *groups]) if (groups or coarse) and not windowed else 0
        # Promotion needs a second accumulator, so it takes a wide tile in halves. Scales by column would starve a pair.
        may_pair = not (in_registers or stage.scales_by_column or config.one_product)
        in_flight = 2 if promotion_k and right == 256 and may_pair else 1
        mma_n = right // (2 if promotion_k and right > 192 else 1) // in_flight

        commit_k = promotion_k or slice_k
        if in_registers and not promotion_k:  # two sets of fragments, as one is read while the next is written
            narrow = right <= (56 if stage.right.fitted else 48) and not windowed
            roomy = consumers.mmas_m == 1 and (consumers.count <= 2 or narrow)
            commit_k = depth * (4 if slice_k % (8 * depth) == 0 and roomy else 2)
        order = signature.w.decode.k_order
        left = "in_registers" if in_registers else "in_shared"
        if order:
            left = "by_blocks" if order == BY_BLOCKS else "by_words"

        drains = in_registers and stage.right.fitted
        kind: Kind = "promoted" if promotion_k else "drained" if drains else "in_place"
        fragment_sets = 1 if promotion_k else 2 if drains else 3
        # More consumers hide each other's decoding, and wider tiles have no registers to spare.
        few_and_narrow = consumers.count <= 2 and consumers.mmas_m == 1 and right <= 128
        scaled_left = in_registers and stage.scales_by_row and not stage.right.scales and not order
        if config.mma_sync and config.k_slices > 1 and gains_by_free_order(signature):
            kind = "mma_sync"
        elif config.mma_sync:  # with K undivided, it can stand in for wgmma under batch_invariant
            kind, commit_k, fragment_sets = "mma_sync_in_order", 4 * depth, 1
        elif windowed:
            kind, fragment_sets = "windowed", 3
        elif scaled_left and few_and_narrow and slice_k > commit_k == 4 * depth:
            kind, fragment_sets = "decode_ahead", 3
        accumulators = consumers.mmas_m * right // 2 + (mma_n // 2 * in_flight if promotion_k else 0)
        fragments = consumers.mmas_m * commit_k // depth * 4 * fragment_sets + 8 * windowed  # its scales count too
        return cls(
            kind=kind,
            left=left,
            mma_n=mma_n,
            mma_k=depth,
            slice_k=slice_k,
            commit_k=commit_k,
            fetch_k=max(4 * depth, commit_k) if order else commit_k,
            promotion_k=promotion_k,
            in_flight=in_flight,
            fetches_ahead=in_registers and config.k_slices == 1,
            registers=accumulators + (fragments + (24 if order and promotion_k else 32) if in_registers else 22),
        )

    @property
    def left_in_registers(self) -> bool:
        return self.left != "in_shared"

    @property
    def only_wgmma_reads_boxes(self) -> bool:
        """Whether a stage may be released with no proxy fence. A main loop gets the fence unless it is named here.

        Staged scales do not count: they lie apart from TMA's boxes, and only ordinary stores write them.
        """
        return self.kind in ("in_place", "promoted") and not self.left_in_registers
