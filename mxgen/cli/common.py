"""What the commands share: reading specs, and printing."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from mxgen.errors import ArgumentError, SpecError
from mxgen.spec import Spec, find_specs, get_target, get_targets
from mxgen.targets import Target

SPEC_HELP = "Spec files, folders of them, patterns, or names of shipped specs."
SHAPE_HELP = (
    "The sizes of one call: MxNxK for a matmul, GxMxNxK for G matrices or groups, MxK for a cast, "
    "and MxGxTxHxI for a layer of G experts of which each token takes T."
)

SpecArgument = Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, or the name of a shipped spec.")]
SpecsOrShipped = Annotated[
    list[str] | None, typer.Argument(metavar="SPEC", help=f"{SPEC_HELP} Default: all shipped specs.")
]
ShapeOption = Annotated[str | None, typer.Option("--shape", metavar="SIZES", help=SHAPE_HELP)]


@contextlib.contextmanager
def as_options(*names: str) -> Iterator[None]:
    """Makes an error about one of these arguments an error about the option of that name."""
    try:
        yield
    except ArgumentError as error:
        if str(error).partition(":")[0] in names:
            raise ArgumentError(f"--{error}") from None
        raise


def _checked_target(text: str | None) -> str | None:
    with as_options("target"):
        return None if text is None else get_target(text).name


TargetOption = Annotated[
    str | None, typer.Option("--target", metavar="SM", callback=_checked_target, help="The GPU, such as sm_90.")
]


def read_targets(options: Sequence[str] | None) -> tuple[Target, ...]:
    """Those of a `--target` that may be repeated."""
    with as_options("target"):
        return get_targets(",".join(options)) if options else ()


def report(problem: object, *, kind: str = "error") -> None:
    if isinstance(problem, OSError) and problem.strerror:
        problem = f"{problem.filename}: {problem.strerror}" if problem.filename else problem.strerror
    print(f"{kind}: {problem}", file=sys.stderr)


def read_specs(arguments: Iterable[str]) -> tuple[list[Spec], list[SpecError]]:
    """The good specs, and the errors of the others, which are already printed."""
    specs, errors = find_specs(arguments)
    for error in errors:
        report(error)
    return specs, errors


def finish(failed: object) -> None:
    if failed:
        raise typer.Exit(1)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """One line a row at any width, so that it can be searched. Numbers stand to the right."""
    if not rows:
        return
    widths = [max(len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)]
    sides = [">" if isinstance(cell, int) else "<" for cell in rows[0]]
    for row in (header, *rows):
        cells = (f"{cell!s:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True))
        print("  ".join(cells).rstrip())


def progress_bar() -> Progress:
    """On a terminal only."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
