"""`mxgen inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from mxgen import compiler
from mxgen.cli.build import compile_all
from mxgen.cli.common import ShapeOption, SpecArgument, TargetOption, as_options, finish, read_specs
from mxgen.cli.fusion import fusion_comment
from mxgen.codegen import render
from mxgen.errors import ArgumentError
from mxgen.op import Op, matching, planning_machine, select_kernels
from mxgen.plan.calls import call_sizes
from mxgen.plan.program import Kernel


def inspect(
    spec: SpecArgument,
    shape: ShapeOption = None,
    target: TargetOption = None,
    kernel: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Only kernels with this name, or that match, as '*gemv*'.")
    ] = None,
    launches: Annotated[
        bool, typer.Option("--launches", help="With --shape: print the call's launches, and why they were chosen.")
    ] = False,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print machine code.")] = False,
    names: Annotated[bool, typer.Option("--names", help="Print only the kernels' names.")] = False,
) -> None:
    """Print a spec's kernels as CUDA source, PTX or machine code: all, or those of one call."""
    if launches + ptx + sass + names > 1:
        raise ArgumentError("--launches, --ptx, --sass, --names: got several, expected at most one")
    if launches and (shape is None or kernel is not None):
        raise ArgumentError("--launches: expected it with a --shape, such as 16x4096x4096, and with no --kernel")
    specs, errors = read_specs([spec])
    finish(not specs)
    with as_options("shape", "kernel"):
        if launches and shape is not None:
            print("\n\n".join(str(Op(each).launches(shape, target)) for each in specs))
        else:
            found = (one for each in specs for one in select_kernels(each, target, shape=shape))
            kernels = matching(list(dict.fromkeys(found)), kernel)
            for each in (each for each in specs if each.has_epilogue and not names and kernel is None):
                sizes = None if shape is None else call_sizes(each, shape)
                print(fusion_comment(each, planning_machine(each, target), sizes), end="\n\n")
            _print(kernels, ptx=ptx, sass=sass, names=names)
    finish(errors)


def _print(kernels: list[Kernel], *, ptx: bool, sass: bool, names: bool) -> None:
    compiled = compile_all(kernels) if sass else {}
    for index, kernel in enumerate(kernels):
        if names:
            print(kernel.name)
            continue
        text = compiler.disassemble(compiled[kernel].result().binary.cubin) if sass else render(kernel)
        print("\n\n" * (index > 0) + (compiler.to_ptx(text, kernel.target.arch) if ptx else text), end="")
