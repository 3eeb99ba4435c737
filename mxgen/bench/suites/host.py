"""The suites that time the host."""

from __future__ import annotations

from dataclasses import replace

from mxgen.bench.suites.contenders import Elsewhere, LinearContender, MatmulContender, NewM
from mxgen.bench.suites.shapes import ExpertsShape, MoeShape, Shape
from mxgen.bench.suites.standard import FP8_BLOCK, FP8_ROW, FP8_TENSOR, MOE_BF16, TORCH_BF16, beside_torch
from mxgen.bench.suites.suite import Comparison, Suite

_SERVING = "Calls that a server makes"
_TINY = (Shape(16, 256, 256),)
_PACKED = MatmulContender("bf16", "mxfp4")
_SWIZZLED = MatmulContender("mxfp8", "mxfp8", swizzled=(True, True))
_UP_TO_M = (
    ("gemm", _PACKED, Shape(150, 4096, 4096)),
    ("moe", MOE_BF16, MoeShape(ExpertsShape("32 experts of 512x256, top 4", 32, 4, 512, 256), 150)),
)

HOST = Suite(
    "host",
    "Host time of an eager call",
    (
        *(beside_torch(recipe, _TINY) for recipe in (FP8_TENSOR, FP8_ROW, FP8_BLOCK)),
        Comparison(_PACKED, TORCH_BF16, _TINY),
        *(
            Comparison(ours, warm, (shape,), _SERVING, f"{function} {ours.name}")
            for function, warm, shape in _UP_TO_M
            for ours in (NewM(warm, "after warm"), NewM(warm, "median"), NewM(warm, "mean"))
        ),
        Comparison(
            _SWIZZLED,
            Elsewhere(_SWIZZLED, Shape(400, 256, 256)),
            (Shape(100, 256, 256, groups=4, grouping="stack"),),
            _SERVING,
            "mxfp8, swizzled scales",
        ),
        *(
            Comparison(layer, replace(layer, w="bf16", activation=None), _TINY, _SERVING)
            for layer in (LinearContender("mxfp4"), LinearContender("mxfp4", "fp8_row"))
        ),
    ),
    clock="host",
    tuned=False,
    listed=(_SERVING,),
)

COMPILE = Suite("compile", "Compiling and loading one kernel", (), clock="compiler", tuned=False)
