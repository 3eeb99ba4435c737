"""`mxgen inspect`."""

from __future__ import annotations

from typing import Annotated

import typer

from mxgen import compiler
from mxgen.cli.build import compile_all
from mxgen.cli.common import TargetOption, as_options, finish, read_specs
from mxgen.cli.fusion import fusion_comment
from mxgen.codegen import render
from mxgen.errors import ArgumentError
from mxgen.op import default_target, select_kernels
from mxgen.spec import get_target


def inspect(
    spec: Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, or the name of a shipped spec.")],
    target: TargetOption = None,
    kernel: Annotated[str | None, typer.Option(metavar="NAME", help="Only this kernel.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print machine code.")] = False,
    names: Annotated[bool, typer.Option("--names", help="Print only the kernels' names.")] = False,
) -> None:
    """Print the CUDA source, PTX or machine code of all the kernels that a spec may launch, or of one."""
    if ptx + sass + names > 1:
        raise ArgumentError("--ptx, --sass, --names: got several, expected at most one")
    specs, errors = read_specs([spec])
    if kernel is not None:  # of several specs, those that have it
        specs = [each for each in specs if kernel in (k.name for k in select_kernels(each, target))] or specs
    with as_options("kernel"):
        kernels = list(dict.fromkeys(found for each in specs for found in select_kernels(each, target, kernel)))
    compiled = compile_all(kernels) if sass else {}
    if not names and kernel is None:
        for each in (each for each in specs if each.has_epilogue):
            print(fusion_comment(each, default_target(each) if target is None else get_target(target)), end="\n\n")
    for index, found in enumerate(kernels):
        if names:
            print(found.name)
            continue
        text = compiler.disassemble(compiled[found].result().binary.cubin) if sass else render(found)
        print("\n\n" * (index > 0) + (compiler.to_ptx(text, found.target.arch) if ptx else text), end="")
    finish(errors)
