"""Calls that are one step away from a usual one, each beside that neighbour."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from mxgen.bench.suites.contenders import CastContender, Elsewhere, MatmulContender
from mxgen.bench.suites.shapes import Shape
from mxgen.bench.suites.standard import TORCH_BF16
from mxgen.bench.suites.suite import Comparison, Suite

_SIZE = 8192
_PACKED = MatmulContender("bf16", "mxfp4")
_FP8_WEIGHTS = MatmulContender("bf16", "fp8_row")
_FP8 = MatmulContender("fp8_row", "fp8_row")
_MXFP4, _NVFP4, _MXFP8 = (MatmulContender(format, format) for format in ("mxfp4", "nvfp4", "mxfp8"))
_WEIGHT_GRADIENTS = (Shape(2048, 4096, 2048, groups=8, grouping="k"),)


def _at(*rows: int) -> tuple[Shape, ...]:
    return tuple(Shape(m, _SIZE, _SIZE) for m in rows)


def _resized(ours: MatmulContender | CastContender, usual: Shape, **change: Any) -> Comparison:
    return Comparison(ours, Elsewhere(ours, usual), (replace(usual, **change),))


NEIGHBOURS = Suite(
    "neighbours",
    "Calls beside their usual neighbours",
    (
        # Another option or format.
        Comparison(replace(_PACKED, batch_invariant=True), _PACKED, _at(1)),
        Comparison(replace(_PACKED, a="fp16", out="fp16"), _PACKED, _at(1, 256, 4096)),
        Comparison(replace(_PACKED, w="mxfp6_e2m3"), _FP8_WEIGHTS, _at(1)),
        Comparison(replace(_PACKED, w="fp8_128x128"), _FP8_WEIGHTS, _at(256)),
        # Sizes that are not round.
        *(_resized(replace(_PACKED, w="nvfp4"), shape, k=_SIZE + 16) for shape in _at(1, 256)),
        _resized(_FP8, *_at(16), k=_SIZE + 8),
        _resized(CastContender("mxfp8"), Shape(_SIZE, 0, _SIZE), k=_SIZE + 8),
        Comparison(_PACKED, TORCH_BF16, (Shape(256, 5760, 2880),)),
        # One row, 1% of them and all that FP8 cannot hold. Exact NVFP4 decodes every row to bf16.
        *(
            Comparison(replace(_MXFP4, wide_rows=count), neighbour, _at(4096))
            for count in (1, 41, 4096)
            for neighbour in (_MXFP4, _NVFP4, TORCH_BF16)
        ),
        # Experts that get no rows.
        *(_resized(_PACKED, Shape(1, 1536, 2048, groups=8), empty=experts - 8) for experts in (128, 512)),
        _resized(_PACKED, Shape(256, 1536, 2048, groups=4), empty=124),
        *(Comparison(ours, TORCH_BF16, _WEIGHT_GRADIENTS) for ours in (_FP8, _MXFP8)),
    ),
    tuned=False,
    listed=("",),
)
