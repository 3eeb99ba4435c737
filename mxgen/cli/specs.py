"""`mxgen specs` and `mxgen schema`."""

from __future__ import annotations

import json

from mxgen import resources
from mxgen.cli.common import SpecsOrShipped, finish, print_table, read_specs
from mxgen.spec.keys import json_schema


def specs(specs: SpecsOrShipped = None) -> None:
    """List the shipped specs, or your own, with a line for each."""
    found, errors = read_specs(specs or [str(resources.SPECS)])
    print_table(("spec", "op", "computes"), [(spec.name, spec.op, spec.summary) for spec in found])
    finish(errors)


def schema() -> None:
    """Print a JSON Schema of specs, for editors."""
    print(json.dumps(json_schema(), indent=2))
