"""Casts from bf16, fp16 and fp32 to block-scaled formats, and back."""

from mxgen.ops.cast.dequantize_call import dequantize
from mxgen.ops.cast.quantize_functions import (
    GlobalScale,
    Seed,
    quantize,
    quantize_both,
    rmsnorm_quantize,
    swiglu_quantize,
)
from mxgen.ops.swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "GlobalScale",
    "Seed",
    "dequantize",
    "quantize",
    "quantize_both",
    "rmsnorm_quantize",
    "swiglu_quantize",
    "swizzle_scales",
    "unswizzle_scales",
]
