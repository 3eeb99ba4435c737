"""What a kernel family must say about itself."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, TypeVar

from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.cost import Cost
from mxgen.plan.gemm.problem import Problem
from mxgen.plan.gemm.signature import Decodes
from mxgen.plan.program import Program
from mxgen.targets import Machine

OwnConfig = TypeVar("OwnConfig", bound=Config)


class Family(Protocol[OwnConfig]):
    """One way of running matmuls. Split-K is done around it, in `select`."""

    @property
    def name(self) -> str: ...

    @property
    def config_type(self) -> type[OwnConfig]: ...

    @property
    def orders_output(self) -> bool:
        """Whether some of its configs can write `Problem.out_order`."""
        ...

    def serves(self, problem: Problem, machine: Machine) -> bool:
        """Whether it can run these formats, this precision and this grouping here. Sizes do not count."""
        ...

    def configs(self, problem: Problem, machine: Machine, wide: bool) -> Iterable[OwnConfig]:
        """The few configs that cover all sizes, or with `wide` all that are worth a search. Some may not fit.

        Sizes do not count. One whose `split_k` is `MAY_SPLIT` stands for any number of splits, or none.
        """
        ...

    def decodes(self, problem: Problem, machine: Machine, config: OwnConfig) -> Decodes:
        """How each operand reaches the tensor cores. An A that comes as its `in_kernel` says takes no pass."""
        ...

    def misfit(self, problem: Problem, machine: Machine, config: OwnConfig) -> str | None:
        """Why this config, whose tile may be a user's, cannot be built."""
        ...

    def cost(self, problem: Problem, machine: Machine, config: OwnConfig) -> Cost | None:
        """None if the config is not meant for these sizes."""
        ...

    def emit(self, program: Program, problem: Problem, config: OwnConfig) -> None:
        """Appends the launches. With split-K, `problem.out` holds partials: one fp32 matrix for each split."""
        ...
