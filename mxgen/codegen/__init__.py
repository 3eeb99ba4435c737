"""Kernel plans to CUDA source, as a pure function."""

from mxgen.codegen.render import render

__all__ = ["render"]
