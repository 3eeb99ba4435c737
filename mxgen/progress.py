"""A progress bar for loops that turn out to be long."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

Item = TypeVar("Item")

PATIENCE_SECONDS = 2.0


def tracked(items: Collection[Item], description: str) -> Iterator[Item]:
    """The bar goes to standard error, if that is a terminal, and is gone at the end."""
    console, began = Console(stderr=True), time.monotonic()
    bar = Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task(description, total=len(items))
    try:
        for item in items:
            yield item
            bar.advance(task)
            if time.monotonic() - began >= PATIENCE_SECONDS:
                bar.start()
    finally:
        if bar.live.is_started:
            bar.stop()
