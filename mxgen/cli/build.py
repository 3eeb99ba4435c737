"""`mxgen build`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from mxgen import compiler
from mxgen.cli.common import (
    SPEC_HELP,
    ShapeOption,
    as_options,
    count,
    finish,
    print_table,
    progress_bar,
    read_specs,
    read_targets,
    report,
)
from mxgen.cli.generated import file_name, file_text, make_folder, write_generated
from mxgen.codegen import render
from mxgen.errors import CompileError, MxgenError
from mxgen.op import default_target, select_kernels
from mxgen.plan.calls import Sizes, call_sizes
from mxgen.plan.program import Kernel
from mxgen.plan.variants import warn_of_copies
from mxgen.spec import Spec
from mxgen.targets import Target


class Built(NamedTuple):
    source: str
    binary: compiler.Binary


class Figures(NamedTuple):
    spec: str
    target: str
    kernel: str
    registers: int
    shared_bytes: int
    spill_bytes: int


Compiled = dict[Kernel, Future[Built]]


@dataclass(frozen=True)
class SpecBuild:
    """One spec on one target."""

    spec: Spec
    target: Target
    sizes: Sizes | None  # of the one call that is built
    kernels: list[Kernel]


def build(
    specs: Annotated[list[str], typer.Argument(metavar="SPEC", help=SPEC_HELP)],
    out: Annotated[Path, typer.Option(help="The folder for the CUDA source.")] = Path("generated"),
    target: Annotated[
        list[str] | None, typer.Option(metavar="SM", help="GPUs to build for, or all, in place of the specs' own.")
    ] = None,
    jobs: Annotated[int | None, typer.Option("--jobs", "-j", min=1, help="Kernels to compile at once.")] = None,
    source_only: Annotated[bool, typer.Option("--source-only", help="Write the source and compile nothing.")] = False,
    shape: ShapeOption = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print a line for every kernel.")] = False,
) -> None:
    """Compile and cache every kernel that the specs may launch, or those of one call, and write their source."""
    targets = read_targets(target)
    good, spec_errors = read_specs(specs)
    errors: list[MxgenError] = [*spec_errors]
    with as_options("shape"):
        sizes = {spec: None if shape is None else call_sizes(spec, shape) for spec in good}

    @contextlib.contextmanager
    def carrying_on() -> Iterator[None]:
        try:
            yield
        except MxgenError as error:
            report(error)
            errors.append(error)

    planned = []
    for spec in good:
        for each in targets or spec.targets or [default_target(spec)]:
            with carrying_on():
                kernels = [] if source_only else select_kernels(spec, each, shape=shape)
                if shape is None:
                    warn_of_copies(spec, each)
                planned.append(SpecBuild(spec, each, sizes[spec], kernels))
    if planned:
        make_folder(out)
    compiled = compile_all([kernel for spec_build in planned for kernel in spec_build.kernels], jobs)

    figures: list[list[Figures]] = []
    for spec_build in planned:
        with carrying_on():
            own, call = _figures(spec_build, compiled), (spec_build.spec, spec_build.target, spec_build.sizes)
            write_generated(out / file_name(*call), file_text(*call))
            figures.append(own)
    _print_figures(figures, verbose)
    built = {kernel: future.result() for kernel, future in compiled.items() if not future.exception()}
    for kernel, (_, binary) in built.items():
        for note in binary.notes:
            report(f"{kernel.name}: {note}", kind="warning")
    lost = [each for each in built.values() if not compiler.is_cached(each.source, each.binary.arch)]
    if figures:
        in_cache = "" if source_only else f"; {count(len(built) - len(lost), 'kernel')} in {compiler.cache_dir()}"
        print(f"{count(len(figures), 'source file')} in {out}{in_cache}")
    if lost:
        reason = compiler.why_not_cached(lost[0].source, lost[0].binary.arch)
        report(
            f"the cache in {compiler.cache_dir()} did not keep {len(lost)} of {count(len(built), 'kernel')}: {reason}"
        )
    finish(errors or lost)


def _print_figures(figures: list[list[Figures]], verbose: bool) -> None:
    """`figures` has a list for each spec and target."""
    if verbose:
        print_table([name.replace("_", " ") for name in Figures._fields], [row for rows in figures for row in rows])
        return
    header = ("spec", "target", "kernels", "most registers", "most shared bytes", "most spill bytes")
    columns = (zip(*rows, strict=True) for rows in figures if rows)
    print_table(header, [(spec[0], target[0], len(names), *map(max, rest)) for spec, target, names, *rest in columns])


def compile_all(kernels: list[Kernel], jobs: int | None = None) -> Compiled:
    """Compiles each distinct kernel once, in threads: NVRTC does not hold the interpreter's lock."""
    if not kernels:
        return {}
    compiler.nvrtc_version()  # with no NVRTC, one error and not one for each kernel
    pool = ThreadPoolExecutor(jobs or len(os.sched_getaffinity(0)))
    try:
        with progress_bar() as progress:
            compiled = {kernel: pool.submit(_compile, kernel) for kernel in dict.fromkeys(kernels)}
            for _ in progress.track(as_completed(compiled.values()), len(compiled), description="Compiling"):
                pass
    finally:
        pool.shutdown(cancel_futures=True)
    return compiled


def _compile(kernel: Kernel) -> Built:
    source = render(kernel)
    return Built(source, compiler.compile_source(source, kernel.target.arch))


def _figures(spec_build: SpecBuild, compiled: Compiled) -> list[Figures]:
    try:
        binaries = [compiled[kernel].result().binary for kernel in spec_build.kernels]
    except CompileError as error:
        raise CompileError(f"{spec_build.spec.origin}: {error}") from None
    return [
        Figures(
            spec_build.spec.name,
            spec_build.target.name,
            kernel.name,
            binary.registers,
            kernel.shared_bytes,
            binary.spill_bytes,
        )
        for kernel, binary in zip(spec_build.kernels, binaries, strict=True)
    ]
