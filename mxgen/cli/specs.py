"""`mxgen specs` and `mxgen schema`."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from mxgen import resources
from mxgen.cli.common import SPEC_HELP, finish, print_table, read_specs
from mxgen.spec.keys import json_schema


def specs(
    specs: Annotated[
        list[str] | None, typer.Argument(metavar="SPEC", help=f"{SPEC_HELP} Default: all shipped specs.")
    ] = None,
) -> None:
    """List the shipped specs, or your own, with a line for each."""
    found, errors = read_specs(specs or [str(resources.SPECS)])
    print_table(("spec", "op", "computes"), [(spec.name, spec.op, spec.summary) for spec in found])
    finish(errors)


def schema() -> None:
    """Print a JSON Schema of specs, for editors."""
    print(json.dumps(json_schema(), indent=2))
