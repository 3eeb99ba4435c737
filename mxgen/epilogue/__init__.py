"""Epilogue expressions. One parse gives what the kernel, the reference and the error bound are all made from."""

from mxgen.epilogue.expression import INPUT_KINDS, PRESETS, Expression, InputKind, Step
from mxgen.epilogue.parse import MAX_INPUTS, parse

__all__ = ["INPUT_KINDS", "MAX_INPUTS", "PRESETS", "Expression", "InputKind", "Step", "parse"]
