"""A whole mixture-of-experts layer."""

from mxgen.ops.moe.functions import moe

__all__ = ["moe"]
