"""The mma.sync families: the portable one, which serves every call on every GPU, and the block-scaled one."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from mxgen.plan.gemm.config import MAY_SPLIT, Config
from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.decode import Decode
from mxgen.plan.gemm.families.mma.kernel import CHEAP_WORK, MmaKernel, fragment_work, least_k, plan_kernel, shape_misfit
from mxgen.plan.gemm.families.mma.route import Route, portable_route, scaled_route
from mxgen.plan.gemm.passes.convert import convert, rewrites
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes, Signature
from mxgen.plan.program import Program
from mxgen.targets import Machine, Target

ROW_BYTES = 128  # of a tile's rows, where they fit: a whole cache line


@dataclass(frozen=True, kw_only=True)
class MmaConfig(Config):
    decode_a: bool = False  # a pass decodes it to 16 bits first, unless it has 16 already
    decode_w: bool = False


def _by_pass(decode: Decode, wanted: bool) -> Decode:
    return replace(decode, site="pass") if wanted and decode.site == "registers" else decode


@dataclass(frozen=True)
class MmaFamily:
    """cp.async brings the operands to shared memory as they are stored, and warps decode and multiply them."""

    name: str
    choose_route: Callable[[Problem, Target], Route | None]
    config_type = MmaConfig
    orders_output = False

    def serves(self, problem: Problem, machine: Machine) -> bool:
        return self.choose_route(problem, machine.target) is not None

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterator[MmaConfig]:
        def config(m: int, n: int, k: int, decoded: str = "") -> MmaConfig:
            split_k = 1 if "w" in decoded else MAY_SPLIT
            return MmaConfig(self.name, m, n, k, split_k=split_k, decode_a="a" in decoded, decode_w="w" in decoded)

        def tile(m: int, n: int, k: int, decoded: str = "") -> MmaConfig:
            return self._deepest(problem, machine, config(m, n, k, decoded))

        def fits(config: MmaConfig) -> bool:
            return not self.misfit(problem, machine, config)

        route = self._route(problem, machine)
        may_decode = _may_decode_first(problem, route)
        # Every warp of the narrowest tile reads all of A, and would decode it again.
        narrow = "a" if may_decode and fragment_work(route.a) > CHEAP_WORK else ""
        yield tile(16, 128, 8 * ROW_BYTES // (route.w.format.element.bits & ~3), narrow)
        yield tile(64, 128, 128)
        if not route.direct:
            oblong = tile(128, 256, 64 if route.w.format.group_k == 16 else 128)  # more scales would spill
            lean = self._kernel(problem, machine, oblong).lean and not route.w.rounds
            yield oblong if lean and fits(oblong) else tile(128, 128, 128)
        # With promotion, warps take smaller tiles, and decoding beforehand is slower than not.
        if route.direct or (may_decode and not route.promotion_k):
            square, oblong = (tile(128, n, 64 * 16 // route.bits, "aw" * may_decode) for n in (128, 256))
            paired = self._kernel(problem, machine, square).blocks_per_sm == 2
            yield square if paired or not fits(oblong) else oblong
        if wide:
            for m, n, k in itertools.product((16, 32, 64, 128, 256), (64, 128, 256), (64, 128, 256)):
                yield config(m, n, k)
                if may_decode and m >= 128:
                    yield config(m, n, k, "aw")

    def decodes(self, problem: Problem, machine: Machine, config: MmaConfig) -> Decodes:
        return self._route(problem, machine, config).decodes

    def misfit(self, problem: Problem, machine: Machine, config: MmaConfig) -> str | None:
        route = self._route(problem, machine, config).in_kernel
        return shape_misfit(route, config) or self._kernel(problem, machine, config).misfit

    def cost(self, problem: Problem, machine: Machine, config: MmaConfig) -> Cost:
        kernel, (m, n, k) = self._kernel(problem, machine, config), config.tile
        route, warps = kernel.route, kernel.threads // 32
        multiplies = m * n * k / (128 * route.mma_k) * (2 if route.multiply == "two_terms" else 1)
        others = sum(
            warps * panel.warp_rows * k * route.bits / 1024 * fragment_work(panel.operand.decode)
            for panel in kernel.panels
        )
        others += m * n * k / (16 * route.promotion_k) if route.promotion_k else 0
        passes = rewrites(problem, self.decodes(problem, machine, config), aligns=False)
        return Cost(
            iteration_cycles=1.9 * multiplies + 0.24 * others + 350 / kernel.blocks_per_sm**2,  # fitted on an H200
            tile_cycles=2500 + m * n * (1 / 8 + kernel.signature.epilogue.work / 128),
            a_bits=kernel.a.bits,
            w_bits=kernel.w.bits,
            blocks_per_sm=kernel.blocks_per_sm,
            passes=bool(passes),
            pass_bytes=sum(each.traffic for each in passes.values()),
            workspace_bytes=sum(each.workspace_bytes for each in passes.values()),
            copies_weights="w" in passes,
        )

    def emit(self, program: Program, problem: Problem, config: MmaConfig) -> None:
        kernel = self._kernel(problem, program.machine, config)
        problem = convert(program, problem, self.decodes(problem, program.machine, config)).problem
        signature, grid = kernel.signature, config.work_items(problem)
        args = signature.args(problem, config) | signature.a.data_args(problem.a) | signature.w.data_args(problem.w)
        program.launch(
            kernel.name, "gemm/mma/kernel.cu.j2", kernel, args, grid=grid, threads=kernel.threads, shared=kernel.shared
        )

    def _route(self, problem: Problem, machine: Machine, config: MmaConfig | None = None) -> Route:
        route = self.choose_route(problem, machine.target)
        assert route is not None, f"{self.name} does not serve these formats"
        if config is None:
            return route
        return replace(route, a=_by_pass(route.a, config.decode_a), w=_by_pass(route.w, config.decode_w))

    def _kernel(self, problem: Problem, machine: Machine, config: MmaConfig) -> MmaKernel:
        route = self._route(problem, machine, config)
        return plan_kernel(Signature.of(problem, route.decodes), route.in_kernel, config, machine.target)

    def _deepest(self, problem: Problem, machine: Machine, config: MmaConfig) -> MmaConfig:
        """`config`, with its K halved until three stages fit, or as far as the route allows."""
        least = least_k(self._route(problem, machine, config).in_kernel)
        while config.k > least and self._kernel(problem, machine, config).stages < 3:
            config = replace(config, k=config.k // 2)
        return replace(config, k=max(config.k, least))


MMA = MmaFamily("mma", portable_route)
MMA_SCALED = MmaFamily("mma_scaled", scaled_route)


def _may_decode_first(problem: Problem, route: Route) -> bool:
    """Decoded operands are added in another order, and a matrix that repeats would be decoded many times."""
    repeats = any(each.batch > 1 and not each.data.batch_stride for each in problem.operands.values())
    refused = problem.batch_invariant or problem.grouping == "k" or (repeats and problem.k > 0)
    return route.bits == 16 and not route.direct and not refused
