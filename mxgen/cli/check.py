"""`mxgen check`."""

from __future__ import annotations

from typing import Annotated

import typer

from mxgen import resources
from mxgen.cli.common import SPEC_HELP, count, finish, read_specs
from mxgen.errors import MxgenError
from mxgen.op import Op


def check(
    specs: Annotated[
        list[str] | None, typer.Argument(metavar="SPEC", help=f"{SPEC_HELP} Default: all shipped specs.")
    ] = None,
) -> None:
    """Run the specs' kernels on the GPU and compare them with the numpy reference."""
    good, errors = read_specs(specs or [str(resources.SPECS)])
    finish(not good)
    from mxgen.cli import trials

    place, target = trials.find_device()
    failures = 0
    for spec in good:
        try:
            outcomes = list(trials.run(Op(spec), place))
        except MxgenError as error:
            outcomes = [str(error)]
        wrong = [outcome for outcome in outcomes if outcome is not None]
        failures += bool(wrong)
        print(f"FAILED  {spec.name}: {wrong[0]}" if wrong else f"ok      {spec.name}: {count(len(outcomes), 'call')}")
    print(f"{len(good) - failures} of {count(len(good), 'spec')} matched the reference on {target.name}")
    finish(errors or failures)
