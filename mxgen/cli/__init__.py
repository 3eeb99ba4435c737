"""The `mxgen` command."""

from mxgen.cli.app import main

__all__ = ["main"]
