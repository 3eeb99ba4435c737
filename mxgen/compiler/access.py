"""Who may read what is in the cache, whose entries are trusted, and what would let this user have the rest."""

from __future__ import annotations

import os
import shlex
import stat
from collections.abc import Sequence
from pathlib import Path

ROOT = 0


def is_trusted(status: os.stat_result) -> bool:
    """A cubin is code that we run, so it must be this user's or root's, and not open to all."""
    return status.st_uid in (os.geteuid(), ROOT) and not status.st_mode & stat.S_IWOTH


def folder_mode() -> int:
    """Every user trusts root's entries, so every user may read them. Those of anyone else serve only their owner."""
    return 0o755 if os.geteuid() == ROOT else 0o700


def entry_mode() -> int:
    return folder_mode() & 0o666


def make_folder(folder: Path, mode: int = 0o777) -> None:
    """Makes it and its missing parents. No umask closes them further than `folder_mode`. One that is there stays."""
    if folder.is_dir():
        return
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(mode, exist_ok=True)
    if folder_mode() & ~(made := stat.S_IMODE(folder.stat().st_mode)):
        folder.chmod(made | folder_mode())


def _may(path: Path, how: int) -> bool:
    return os.access(path, how, effective_ids=True)


def why_refused(path: Path, top: Path, stores: Sequence[Path]) -> str | None:
    """Why permissions keep this user from `path`, and what would cure that for all the `stores` in the cache `top`."""
    me = os.geteuid()
    closed = next((parent for parent in path.parents if os.path.isdir(parent) and not _may(parent, os.X_OK)), None)
    if closed in top.parents:
        return (
            f"{closed} is closed to user {me}. Move the cache to a folder that this user can reach, and set "
            "MXGEN_CACHE_DIR to that."
        )
    culprit = closed or path
    try:
        status = culprit.stat()
    except OSError:
        return None
    is_foreign = status.st_uid not in (me, ROOT)
    if stat.S_ISREG(status.st_mode) and not is_trusted(status):
        fault = (
            f"belongs to user {status.st_uid}, not to user {me} or root" if is_foreign else "can be written by anyone"
        )
    elif closed or not _may(path, os.R_OK):
        fault = f"is closed to user {me}"
    else:
        return None
    # The cache's folder may hold what is not mxgen's, so only the stores change all the way down.
    folders = shlex.join(map(str, stores))
    commands = [shlex.join(["chmod", "a+x", str(top)])] * (closed == top)
    commands += [f"chown -R {me} {folders}"] * is_foreign
    commands += [f"chmod -R a+rX,go-w {folders}"]
    runner = "" if status.st_uid == me else " as root"
    return f"{culprit} {fault}. If you trust the cache's contents, run{runner}: {' && '.join(commands)}"
