"""Generated CUDA kernels for block-scaled FP8, FP6 and FP4 matmul and casts.

Names are imported on first use, so `import mxgen` neither imports torch nor starts CUDA.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mxgen import forking, places  # noqa: F401  (a fork or a chdir may come before the first use)
from mxgen.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeviceError,
    MxgenError,
    MxgenWarning,
    SpecError,
)

if TYPE_CHECKING:
    from mxgen import nn as nn
    from mxgen import reference as reference
    from mxgen.checkpoint import load_checkpoint as load_checkpoint
    from mxgen.integrations.transformers.loading import from_pretrained as from_pretrained
    from mxgen.integrations.transformers.quantizer import MxgenConfig as MxgenConfig
    from mxgen.op import load as load
    from mxgen.ops.cast import dequantize as dequantize
    from mxgen.ops.cast import quantize as quantize
    from mxgen.ops.cast import quantize_both as quantize_both
    from mxgen.ops.cast import rmsnorm_quantize as rmsnorm_quantize
    from mxgen.ops.cast import swiglu_quantize as swiglu_quantize
    from mxgen.ops.cast import swizzle_scales as swizzle_scales
    from mxgen.ops.cast import unswizzle_scales as unswizzle_scales
    from mxgen.ops.compat.named import f4f4bf16 as f4f4bf16
    from mxgen.ops.compat.named import f4f4bf16_grouped_mm as f4f4bf16_grouped_mm
    from mxgen.ops.compat.named import mx_fp8_bf16 as mx_fp8_bf16
    from mxgen.ops.compat.scaled_mm import scaled_grouped_mm as scaled_grouped_mm
    from mxgen.ops.compat.scaled_mm import scaled_mm as scaled_mm
    from mxgen.ops.gemm import gemm as gemm
    from mxgen.ops.gemm import grouped_gemm as grouped_gemm
    from mxgen.ops.moe import moe as moe
    from mxgen.ops.qtensor import QTensor as QTensor

__version__ = "0.1.0"

_SUBMODULES = ("nn", "reference")

_EXPORTS = {
    "load": "mxgen.op",
    "load_checkpoint": "mxgen.checkpoint",
    "from_pretrained": "mxgen.integrations.transformers.loading",
    "QTensor": "mxgen.ops.qtensor",
    "quantize": "mxgen.ops.cast",
    "quantize_both": "mxgen.ops.cast",
    "rmsnorm_quantize": "mxgen.ops.cast",
    "swiglu_quantize": "mxgen.ops.cast",
    "dequantize": "mxgen.ops.cast",
    "swizzle_scales": "mxgen.ops.cast",
    "unswizzle_scales": "mxgen.ops.cast",
    "gemm": "mxgen.ops.gemm",
    "grouped_gemm": "mxgen.ops.gemm",
    "moe": "mxgen.ops.moe",
    "scaled_mm": "mxgen.ops.compat.scaled_mm",
    "scaled_grouped_mm": "mxgen.ops.compat.scaled_mm",
    "f4f4bf16": "mxgen.ops.compat.named",
    "f4f4bf16_grouped_mm": "mxgen.ops.compat.named",
    "mx_fp8_bf16": "mxgen.ops.compat.named",
}

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CompileError",
    "DeviceError",
    "MxgenError",
    "MxgenWarning",
    "SpecError",
]
__all__ += [*_SUBMODULES, *_EXPORTS]

# It needs transformers, which `from mxgen import *` must not.
_EXPORTS["MxgenConfig"] = "mxgen.integrations.transformers.quantizer"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_EXPORTS[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
