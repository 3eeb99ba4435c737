"""The table in docs/gpus.md: what each format runs on, read from the kernels that the planners give.

`python -m mxgen.support` prints it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from mxgen.codegen import render
from mxgen.formats import BF16, PRESETS, Format, Number, get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import plan_gemm, possible_configs
from mxgen.plan.program import Kernel
from mxgen.plan.variants import quantize_kernels
from mxgen.targets import TARGETS, Machine, Target

EMULATED = "compiled and emulated"
EVIDENCE = {"sm_90": "run on hardware"} | dict.fromkeys(
    ("sm_80", "sm_86", "sm_87", "sm_89"), "same source run on Hopper"
)

_FLOAT_PRESETS = {name: format for name, format in PRESETS.items() if isinstance(format.element, Number)}
MATMULS = [
    *((name, name) for name, format in _FLOAT_PRESETS.items() if format.group_rows <= 1),
    ("fp8_1x128", "fp8_128x128"),
    ("mxfp8", "mxfp4"),
    *(("bf16", name) for name in ("mxfp8", "mxfp4", "nvfp4")),
]
CASTS = list({format.element: format for format in _FLOAT_PRESETS.values()}.values())

_SIZE = 4096
_PRODUCT = re.compile(r'[" ](mma\.sync|wgmma|tcgen05\.mma)\.(?:\S*kind::(\w+)|\S*?\.f32\.(\w+))')


def matmul_instructions(a: Format, w: Format, target: Target) -> dict[str, Kernel]:
    """The tensor-core instructions of the chip's own exact kernels, each with a kernel that uses it."""
    problem, machine = example_problem(a, w, _SIZE, _SIZE, _SIZE), Machine.typical(target)
    routes = {(each.family, *each.options): each for each in next(possible_configs(problem, machine))}
    found = {}
    for config in routes.values():
        for kernel in plan_gemm(problem, machine, config).kernels:
            if product := _PRODUCT.search(render(kernel)):
                found[f"{product[1]} {product[2] or product[3]}"] = kernel
                break  # a later kernel only redoes a few rows
    return dict(sorted(found.items()))


def cast_instructions(format: Format, target: Target) -> dict[str, Kernel]:
    """How a cast rounds to the format's elements, with a kernel that does."""
    machine = Machine.typical(target)
    *_, kernel = quantize_kernels(
        format, source=BF16, scale_layout="plain", scale_rounding=None, prologue=None, machine=machine, main_only=True
    )
    in_hardware = f"cvt.rn.satfinite.{format.element.name}x2.f32" in render(kernel)
    return {"cvt" if in_hardware else "software": kernel}


def rows_for(target: Target) -> dict[str, dict[str, Kernel]]:
    rows = {
        a if a == w else f"{a} by {w}": matmul_instructions(get_format(a), get_format(w), target) for a, w in MATMULS
    }
    return rows | {f"cast to {format.element.name}": cast_instructions(format, target) for format in CASTS}


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |\n"


def support_table() -> str:
    """Markdown. Targets that agree in every row share a column."""
    columns: dict[tuple[str, ...], list[str]] = {}
    for target in TARGETS.values():
        rows = rows_for(target)
        cells = (f"**{EVIDENCE.get(target.name, EMULATED)}**", *(", ".join(row) for row in rows.values()))
        columns.setdefault(cells, []).append(target.name)
    head = _line(["", *(", ".join(names) for names in columns.values())]) + _line(["---"] * (len(columns) + 1))
    return head + "".join(map(_line, zip(["**Checked by**", *rows], *columns, strict=True)))


if __name__ == "__main__":
    print(support_table(), end="")
