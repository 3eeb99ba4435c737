"""Joins the commands, and turns errors into one message and an exit status."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

import mxgen
from mxgen.cli.bench import bench
from mxgen.cli.build import build
from mxgen.cli.cache import cache
from mxgen.cli.check import check
from mxgen.cli.common import report
from mxgen.cli.doctor import doctor
from mxgen.cli.export import export
from mxgen.cli.inspect import inspect
from mxgen.cli.specs import schema, specs
from mxgen.cli.tune import tune
from mxgen.errors import MxgenError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (build, inspect, check, bench, tune, export, specs, schema, cache, doctor):
    summary = str(command.__doc__).partition("\n\n")[0]
    app.command(short_help=summary)(command)  # left to itself, the list of commands cuts it to one line


def _print_version(asked: bool) -> None:
    if asked:
        print(f"mxgen {mxgen.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Generated CUDA kernels for block-scaled FP8, FP6 and FP4 matmul and casts."""


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: report(message, kind="warning")
        try:
            app(arguments, prog_name="mxgen")  # leaves by SystemExit
        except (MxgenError, OSError) as error:
            report(error)
            if str(error).startswith("--"):  # a message starts with the name of what was wrong
                raise SystemExit(2) from None
    raise SystemExit(1)
