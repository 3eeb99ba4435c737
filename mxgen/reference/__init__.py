"""What every kernel must compute, in numpy. It is also the path that CPU tensors take."""

from mxgen.reference.bound import check_matmul, error_bound
from mxgen.reference.codes import decode, encode, pack, unpack
from mxgen.reference.quantized import Quantized, dequantize, matmul
from mxgen.reference.quantizing import quantize
from mxgen.reference.swizzle import swizzle_scales, unswizzle_scales

__all__ = [
    "Quantized",
    "check_matmul",
    "decode",
    "dequantize",
    "encode",
    "error_bound",
    "matmul",
    "pack",
    "quantize",
    "swizzle_scales",
    "unpack",
    "unswizzle_scales",
]
