"""Adds choices to a tuning file."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Mapping
from pathlib import Path

from mxgen.compiler.atomic import write_atomically
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.config import Config


def add_choices(path: Path, choices: Mapping[str, Config]) -> None:
    """Keeps what the file holds, also from other writers at the same moment. A file it cannot read is left alone."""
    path = Path(os.path.realpath(path))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # The file itself is replaced, so the lock needs one that stays. Readers take no lock.
        with open(path.with_name(f".{path.name}.lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            write_atomically(path, tuned.dumps(tuned.read(path) | dict(choices)).encode())
    except OSError as error:
        raise tuned.TuningFileError(f"{path}: cannot be written: {error.strerror}") from None
    tuned.reload()
