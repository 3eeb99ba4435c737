"""Environment variables that turn something on or off."""

import os


def switch(variable: str, *, default: bool = False) -> bool:
    """`default` where it is unset or empty. 0, false, no and off turn it off, in any case, and all else turns it on."""
    value = os.environ.get(variable, "").strip().lower()
    return value not in ("0", "false", "no", "off") if value else default
