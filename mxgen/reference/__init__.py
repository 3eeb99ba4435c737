"""What every kernel must compute, in numpy. It is also the path that CPU tensors take."""

from mxgen.reference.bound import check_matmul, error_bound
from mxgen.reference.codes import decode, encode, pack, unpack
from mxgen.reference.epilogue import apply_epilogue
from mxgen.reference.moe import MoeCall, apply_moe, check_moe
from mxgen.reference.quantized import Quantized, dequantize, matmul
from mxgen.reference.quantizing import quantize
from mxgen.reference.swizzle import swizzle_scales, unswizzle_scales
from mxgen.reference.transforms import hadamard_transform, rmsnorm, swiglu

__all__ = [
    "MoeCall",
    "Quantized",
    "apply_epilogue",
    "apply_moe",
    "check_matmul",
    "check_moe",
    "decode",
    "dequantize",
    "encode",
    "error_bound",
    "hadamard_transform",
    "matmul",
    "pack",
    "quantize",
    "rmsnorm",
    "swiglu",
    "swizzle_scales",
    "unpack",
    "unswizzle_scales",
]
