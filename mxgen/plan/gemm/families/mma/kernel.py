"""The inside of one block of an mma.sync matmul: its warps and its shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from mxgen.formats import ceil_div
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.decode import Decode
from mxgen.plan.gemm.families.mma.panel import Panel, power_of_two_above
from mxgen.plan.gemm.families.mma.route import Route
from mxgen.plan.gemm.signature import Signature
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import Target

FRAGMENT = 16  # rows
MAX_ACCUMULATORS = 128  # registers of a thread
MAX_STAGES = 4
CHEAP_WORK = 2.0  # the `fragment_work` of one hardware conversion
RESERVED_BYTES = 1024  # that the driver keeps for each block


@dataclass(frozen=True)
class MmaKernel:
    """What gemm/mma/kernel is rendered from. W takes the instruction's 16-row side."""

    signature: Signature
    route: Route
    config: Config
    a: Panel
    w: Panel
    shared_limit: int

    @property
    def name(self) -> str:
        return f"gemm_{self.signature.label}_{self.route.label}_{self.config.label}"

    @property
    def panels(self) -> tuple[Panel, Panel]:
        return self.a, self.w

    @property
    def panels_with_scales(self) -> list[Panel]:
        return [panel for panel in self.panels if panel.scale_words]

    @property
    def promoted_panels(self) -> list[Panel]:
        """Those whose scales apply to each product."""
        return [panel for panel in self.panels if panel.operand.decode.scaling == "accumulator"]

    @property
    def threads(self) -> int:
        return 32 * self.a.warps * self.w.warps

    @property
    def accumulator_registers(self) -> int:
        return self.config.m * self.config.n // self.threads * (2 if self.route.promotion_k else 1)

    @property
    def unrolls_promotions(self) -> bool:
        """Unrolled, they overlap, which takes registers."""
        return self.accumulator_registers <= 64 or self.config.k <= self.route.promotion_k

    @property
    def store_lanes(self) -> int:
        """Threads set to each row of the output, to write one run each."""
        epilogue = self.signature.epilogue
        return power_of_two_above(ceil_div(self.config.n, epilogue.run * epilogue.columns_per_output))

    @property
    def stage_bytes(self) -> int:
        return self.a.nbytes + self.w.nbytes

    @property
    def staging_bytes(self) -> int:
        """The finished accumulators pass through the pipeline's memory, in rows padded by four values."""
        return 4 * self.config.m * (self.config.n + 4)

    @property
    def lean(self) -> bool:
        """Whether few registers go to anything but accumulators. Walking over groups and decoding A take many."""
        return self.signature.grouping == "batch" and fragment_work(self.route.a) <= CHEAP_WORK

    @property
    def blocks_per_sm(self) -> int:
        """Two blocks of eight warps leave a thread 128 registers, which a run of outputs to cast would not fit in."""
        few = self.accumulator_registers <= (32 if self.lean else 16) and not self.signature.epilogue.cast
        spare = self.threads <= 128 or few
        fits = max((self.config.stages or 3) * self.stage_bytes, self.staging_bytes) <= self._share(2)
        return 2 if spare and fits else 1

    @property
    def copy_phases(self) -> int:
        """Copies issued all at once hold up the multiplies behind them. A second block on the SM hides that."""
        alone = self.route.direct and not self.route.promotion_k and self.blocks_per_sm == 1
        return min(self.config.k // self.route.fragment_k, 4) if alone else 1

    @property
    def stages(self) -> int:
        return self.config.stages or max(2, min(MAX_STAGES, self._share(self.blocks_per_sm) // self.stage_bytes))

    @property
    def shared(self) -> SharedMemory:
        return SharedMemory.of(
            [Region("stages", self.stages * self.stage_bytes, f"{self.stages} stages of both operands, as stored")],
            [Region("staging", self.staging_bytes, "the tile's accumulators, on their way to the epilogue")],
        )

    def _share(self, blocks: int) -> int:
        return (self.shared_limit + RESERVED_BYTES) // blocks - RESERVED_BYTES

    @property
    def misfit(self) -> str | None:
        if (registers := self.accumulator_registers) > MAX_ACCUMULATORS:
            return f"its accumulator takes {registers} registers a thread, and the limit is {MAX_ACCUMULATORS}"
        if (nbytes := self.shared.nbytes) > self.shared_limit:
            return f"it takes {nbytes} bytes of shared memory, and the limit is {self.shared_limit}"
        if max(self.store_lanes, self.a.copy_lanes, self.w.copy_lanes * (1 + self.w.in_halves)) > self.threads:
            return f"its rows are too long for the {self.threads} threads that it divides among"
        epilogue, n = self.signature.epilogue, self.config.n
        if epilogue.cast and n & (n - 1):
            return "its N must be a power of two for a quantised output"
        return epilogue.misfit(n, self.signature.grouping)


def least_k(route: Route) -> int:
    """The shallowest tile: whole fragments and promotions, and rows of whole 16-byte copies."""
    widths = [each.format.element.bits for each in (route.a, route.w)]
    return max(route.fragment_k, route.promotion_k, *(128 // (bits & -bits) for bits in widths))


def shape_misfit(route: Route, config: Config) -> str | None:
    if min(config.m, config.n) < FRAGMENT or config.m % FRAGMENT or config.n % FRAGMENT:
        return f"M and N must be multiples of {FRAGMENT}"
    if config.k < least_k(route) or config.k & (config.k - 1):
        return f"K must be a power of two, at least {least_k(route)}"
    return None


def fragment_work(decode: Decode) -> float:
    """Roughly the instructions that bring one register of a fragment from shared memory."""
    if decode.site != "registers":
        return 1.0
    converts = 2.0 if decode.format.element.bits == 8 and decode.to.mantissa_bits > 7 else 6.0
    return converts + 2.5 * (decode.scaling == "values")


def plan_kernel(signature: Signature, route: Route, config: Config, target: Target) -> MmaKernel:
    """As many warps as the tile divides among, up to eight, arranged to load the fewest fragments."""
    m, n, k = config.tile
    shape = Config("", m, n, k, stages=config.stages)
    in_halves = signature.epilogue.gate == "halves"

    def merit(warps: tuple[int, int]) -> tuple[int, float]:
        return warps[0] * warps[1], -(m / warps[0] * fragment_work(route.a) + n / warps[1] * fragment_work(route.w))

    def arranged(most: int) -> MmaKernel:
        grids = [(down, across) for down in (1, 2, 4, 8) for across in (1, 2, 4, 8) if down * across <= most]
        down, across = max((g for g in grids if m % (FRAGMENT * g[0]) == n % (FRAGMENT * g[1]) == 0), key=merit)
        a, w = Panel(signature.a, route, m, k, down), Panel(signature.w, route, n, k, across, in_halves)
        return MmaKernel(signature, route, shape, a, w, target.shared_bytes)

    # Two blocks of four full warps are better still: one multiplies while the other waits at its barrier.
    half = arranged(4)
    full_warps = route.direct and not route.promotion_k and half.accumulator_registers == MAX_ACCUMULATORS
    return half if full_warps and half.blocks_per_sm == 2 else arranged(8)
