"""Puts a fault into the source of kernels."""

import contextlib
import re

from mxgen.codegen import render


class Mutant:
    """Stands in for `codegen.render`, and replaces each match of `pattern`."""

    def __init__(self, pattern, replacement):
        self._pattern, self._replacement, self._changes = pattern, replacement, 0

    def __call__(self, kernel):
        source, count = re.subn(self._pattern, self._replacement, render(kernel))
        self._changes += count
        return source

    @contextlib.contextmanager
    def applied(self):
        """Fails, whatever else happens, if no kernel was changed."""
        try:
            yield
        finally:
            assert self._changes, f"no kernel contains {self._pattern}"
