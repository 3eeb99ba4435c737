"""Where the groups of a grouped matmul end."""

from __future__ import annotations

import numpy as np

from mxgen.bench.suites import MatmulContender, Shape
from mxgen.bench.suites.contenders import k_step


def group_ends(matmul: MatmulContender, shape: Shape) -> list[np.ndarray]:
    """Offsets to use in turn. Where some groups are empty, each turn fills others, whose weights are not in L2."""
    sizes = np.full(shape.groups, shape.k if shape.grouping == "k" else shape.m)
    if shape.uneven:
        step = k_step(matmul.a, matmul.w) if shape.grouping == "k" else 1
        random = np.random.default_rng(0)
        spare = (sizes.sum() - step * shape.groups) // step
        sizes = step * (1 + random.multinomial(spare, random.dirichlet(np.ones(shape.groups))))
    count = shape.groups + shape.empty
    spacing, turns = count // shape.groups, []
    for first in range(spacing):
        dealt = np.zeros(count, int)
        dealt[first + spacing * np.arange(shape.groups)] = sizes
        turns.append(dealt.cumsum())
    return turns
