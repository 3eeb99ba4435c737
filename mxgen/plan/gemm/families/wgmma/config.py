"""The choices that a Hopper matmul leaves open."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.plan.gemm.config import Config


@dataclass(frozen=True, kw_only=True)
class WgmmaConfig(Config):
    cluster_m: int = 1
    cluster_n: int = 1
    k_slices: int = 1
    stream_k: bool = False
    swap_ab: bool = False  # W is the left operand, as it always is when it decodes in registers
    ping_pong: bool = False  # two consumers take tiles in turn, and one multiplies while the other stores
    mma_sync: bool = False  # the consumers multiply with mma.sync
    one_product: bool = False  # promotion keeps one wide product in flight, even where two narrow ones would fit
    overlap: bool = False  # the kernel converts the operands' later rows itself, while it multiplies the first
