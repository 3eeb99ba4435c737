"""`mxgen export`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from mxgen.cli.common import SHAPE_HELP, SpecArgument, TargetOption, as_options, count, finish, progress_bar, read_specs
from mxgen.cli.generated import check_replaceable, make_folder, write_generated
from mxgen.errors import ArgumentError
from mxgen.export.call import ExportedCall
from mxgen.export.files import MARK, c_name, file_texts, nvcc_flags
from mxgen.export.plans import plans_for
from mxgen.formats import WIDE, Number
from mxgen.op import planning_machine
from mxgen.plan.calls import call_sizes

MAX_M = 2**20  # each is planned


def export(
    spec: SpecArgument,
    shape: Annotated[str, typer.Option(metavar="SIZES", help=f"{SHAPE_HELP} Every smaller M is served too.")],
    out: Annotated[Path, typer.Option(help="The folder for the two files.")] = Path(),
    target: TargetOption = None,
    sms: Annotated[
        int | None, typer.Option(min=1, max=1024, help="The GPU's SMs. Default: those of the one present, or typical.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="For the files and the C functions. Default: the spec's.")] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=TYPE", help="The type of the bias or of an epilogue's input, such as bias=fp32."),
    ] = None,
    eps: Annotated[float | None, typer.Option(help="RMSNorm's epsilon. Default: 1e-6.")] = None,
) -> None:
    """Write a matmul or a cast as a C header and a CUDA source file, which need only CUDA."""
    specs, errors = read_specs([spec])
    finish(errors)
    if len(specs) != 1:
        raise ArgumentError(f"SPEC: got {count(len(specs), 'spec')} in {spec}, expected one")
    machine = planning_machine(specs[0], target)
    with as_options("shape", "name", "dtype", "eps"):
        sizes = call_sizes(specs[0], shape)
        call = ExportedCall(specs[0], replace(machine, sms=sms or machine.sms), sizes, _types(dtype or ()), eps)
        name = c_name(call, name)
        if call.max_m > MAX_M:
            raise ArgumentError(f"shape: got {call.max_m} rows, expected at most {MAX_M}")
    make_folder(out)
    for suffix in ("h", "cu"):  # so that neither is written without the other
        check_replaceable(out / f"{name}.{suffix}", MARK)
    with progress_bar() as progress:
        task = progress.add_task("Planning", total=call.max_m)
        plans = plans_for(call.program, range(1, call.max_m + 1), lambda done: progress.advance(task, done))
    for file, text in file_texts(name, call, plans).items():
        write_generated(out / file, text, MARK)
    print(
        f"{out / name}.h and .cu: M up to {call.max_m} on {machine.target.name} with {call.machine.sms} SMs, "
        f"{count(len(plans.kernels), 'kernel')}, {plans.workspace_bytes} bytes of workspace"
    )
    for index, (given, _) in enumerate(call.spec.epilogue_inputs):
        print(f"input{index} is {given}")
    print(f"nvcc {' '.join(nvcc_flags(machine.target))} -c {out / name}.cu")


def _types(options: Sequence[str]) -> dict[str, Number]:
    types = {}
    for option in options:
        name, _, number = option.partition("=")
        if number not in WIDE or name in types:
            raise ArgumentError(f"dtype: got {option!r}, expected NAME={' or '.join(WIDE)}, once for each name")
        types[name] = WIDE[number]
    return types
