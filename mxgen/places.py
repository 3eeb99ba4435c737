"""Where the user's own files are."""

import contextlib
import os
from pathlib import Path


def _pinned(variable: str, path: Path) -> Path:
    """A relative one is made absolute in the environment, so it stays put after `os.chdir`, for child processes too."""
    if not path.is_absolute():
        with contextlib.suppress(OSError):  # the working directory is gone, and with it whatever was inside
            path = path.absolute()
            os.environ[variable] = str(path)
    return path


def _chosen(variable: str) -> Path | None:
    return _pinned(variable, Path(os.path.expanduser(text))) if (text := os.environ.get(variable)) else None


def _place(variable: str, base_variable: str, base: str, inside: str) -> Path:
    default = Path(os.environ.get(base_variable) or os.path.expanduser(base), inside)
    return _chosen(variable) or _pinned(variable, default)


def cache_dir() -> Path:
    """MXGEN_CACHE_DIR, else mxgen's folder in the user's cache folder. It may not exist yet."""
    return _place("MXGEN_CACHE_DIR", "XDG_CACHE_HOME", "~/.cache", "mxgen")


def emulator_dir() -> Path:
    """MXGEN_EMULATOR_CACHE, else the emulator's folder in the user's cache folder. It may not exist yet."""
    return _place("MXGEN_EMULATOR_CACHE", "XDG_CACHE_HOME", "~/.cache", "mxgen-emulator")


def tuning_file() -> Path:
    """MXGEN_TUNING_FILE, else tuning.json in the user's configuration folder."""
    return _place("MXGEN_TUNING_FILE", "XDG_CONFIG_HOME", "~/.config", "mxgen/tuning.json")


def own_templates() -> Path | None:
    """MXGEN_TEMPLATES, which has no default."""
    return _chosen("MXGEN_TEMPLATES")


# The first use of any may come after a chdir.
cache_dir()
emulator_dir()
tuning_file()
own_templates()
