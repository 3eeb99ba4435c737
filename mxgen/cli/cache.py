"""`mxgen cache`."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from mxgen import compiler
from mxgen.cli.common import count, print_table, report
from mxgen.compiler.cache import KERNELS
from mxgen.compiler.store import NAMES, size_limit


class Action(enum.StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(help="What to do.")] = Action.LIST,
) -> None:
    """List the cached kernels, or clear the cache."""
    stores = [compiler.Store(name) for name in NAMES]
    if action == Action.CLEAR:
        removed = {store.name: store.clear() for store in stores}
        print(f"Removed {count(removed['kernels'], 'kernel')} from {compiler.cache_dir()}")
        return
    rows = [(" ".join(b.entries), b.arch, b.registers, b.spill_bytes, len(b.cubin)) for b in compiler.cached_binaries()]
    print_table(("kernel", "target", "registers", "spill bytes", "cubin bytes"), sorted(rows))
    used = sum(status.st_size for store in stores for _, status in store.entries())
    print(f"{count(len(rows), 'kernel')} in {compiler.cache_dir()}, {used / 2**20:.1f} of {size_limit() / 2**20:g} MiB")
    if refusal := KERNELS.why_refused():
        report(f"kernels that this user cannot use are left out: {refusal}", kind="warning")
