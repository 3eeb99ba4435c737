"""Cast contenders of mxgen, and torchao's casts under torch.compile."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import mxgen
from mxgen import reference
from mxgen.bench.operands import Entry, normal, operand, rotation, sample, spread
from mxgen.bench.suites import CastContender, Shape
from mxgen.formats import E2M1, E4M3, WHOLE
from mxgen.ops.qtensor import FORMATS, TORCH_DTYPES, QTensor, to_numpy

CHECKED_GROUPS = 4
GLOBAL_SCALE = 6 / 2688  # for values of up to six standard deviations
EPSILON = 1e-6


def enter(cast: CastContender, shape: Shape, place: torch.device) -> Entry:
    format, sizes = FORMATS[cast.format], (shape.m, shape.k)
    swizzled = cast.swizzled and format.can_swizzle
    if cast.kind == "to bf16":
        stored: list[Any] = rotation(operand(cast.format, sizes, place, 0, swizzled))
        return Entry([partial(mxgen.dequantize, q) for (q,) in stored], partial(_check_decoded, stored[0][0]))

    inputs: list[Any] = rotation(*(normal(sizes, place, seed) for seed in range(1 + (cast.kind == "after SwiGLU"))))
    if shape.groups:
        return _enter_weights(cast, shape.groups, [x for (x,) in inputs])
    global_scale = torch.tensor(GLOBAL_SCALE, device=place) if format.scale == E4M3 else None
    if not cast.ours:
        return Entry([partial(_torchao(cast), x, global_scale) for (x,) in inputs])

    layout = "swizzled" if swizzled else "plain"
    options: dict[str, Any] = {"global_scale": global_scale, "scale_layout": layout}
    if cast.kind == "column-wise":
        inputs = [(x.T,) for (x,) in inputs]
    elif cast.kind == "after RMSNorm":
        weight = normal((shape.k,), place, 1)
        inputs, options = [(x, weight) for (x,) in inputs], options | {"eps": EPSILON}
    name = {"both ways": "quantize_both", "after RMSNorm": "rmsnorm_quantize", "after SwiGLU": "swiglu_quantize"}
    function = getattr(mxgen, name.get(cast.kind, "quantize"))
    calls = [partial(function, *arguments, cast.format, **options) for arguments in inputs]
    return Entry(calls, partial(_check, cast, calls[0], *inputs[0]))


def _enter_weights(cast: CastContender, count: int, weights: list[torch.Tensor]) -> Entry:
    """Each call casts `count` matrices one by one, as converting a model does: with plain, derived scales."""
    importance = normal(weights[0].shape[1:], weights[0].device, 1, torch.float32).exp() if cast.scale_search else None
    quantize = partial(mxgen.quantize, format=cast.format, scale_search=cast.scale_search, importance=importance)

    def cast_all(first: int) -> None:
        for index in range(first, first + count):
            quantize(weights[index % len(weights)])

    calls = [partial(cast_all, first) for first in range(len(weights))]
    return Entry(calls, lambda: _check_bytes(quantize(weights[0]), weights[0], importance))


def _torchao(cast: CastContender) -> Callable[[torch.Tensor, torch.Tensor | None], object]:
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    format, by_columns = FORMATS[cast.format], cast.kind == "column-wise"
    dtype = torch.float4_e2m1fn_x2 if format.element == E2M1 else TORCH_DTYPES[format.element]
    group = format.group_k

    def run(x: torch.Tensor, global_scale: torch.Tensor | None) -> object:
        x = x.t().contiguous() if by_columns else x
        if global_scale is None:
            return to_mx(x, dtype, group, is_swizzled_scales=True)
        scale, data = nvfp4_quantize(x, group, global_scale)
        return to_blocked(scale.view(x.shape[0], -1)), data

    return torch.compile(run, fullgraph=True, dynamic=False)


def _check(
    cast: CastContender, call: Callable[[], Any], x: torch.Tensor, other: torch.Tensor | None = None
) -> str | None:
    result = call()
    if cast.kind == "both ways":
        return _check_bytes(result[0], x) or _check_bytes(result[1], x.T)
    if other is None:
        return _check_bytes(result, x)
    rows = spread(x.shape[0], CHECKED_GROUPS)
    values = x[rows].double()
    if cast.kind == "after SwiGLU":
        values = torch.nn.functional.silu(values) * other[rows].double()
    else:
        values = values * torch.rsqrt(values.square().mean(-1, keepdim=True) + EPSILON) * other.double()
    return _check_close(result, rows, values.cpu().numpy())


def _check_bytes(q: QTensor, x: torch.Tensor, importance: torch.Tensor | None = None) -> str | None:
    """A few groups of rows must equal the reference's byte for byte. With `importance`, it searches for scales."""
    format = FORMATS[q.format]
    height = format.group_rows or x.shape[0]
    groups = spread(x.shape[0], CHECKED_GROUPS) if height == 1 else [(x.shape[0] - 1) // height]
    rows = [row for group in groups for row in range(group * height, min((group + 1) * height, x.shape[0]))]
    if format.group_rows == WHOLE:  # the row with the largest magnitude gives a few rows the scale of them all
        rows = sorted({*spread(height, CHECKED_GROUPS), int(x.abs().amax(-1).argmax())})
    global_scale = None if q.global_scale is None else to_numpy(q.global_scale)
    got = sample(q, rows)
    search: dict[str, Any] = {} if importance is None else {"scale_search": True, "importance": to_numpy(importance)}
    expected = reference.quantize(x[rows].float().cpu().numpy(), format, global_scale=global_scale, **search)
    for part in ("data", "scale"):
        if wrong := np.count_nonzero(getattr(got, part) != getattr(expected, part)):
            return f"{wrong} {part} entries in {len(rows)} rows differ from the reference's"
    return None


def _check_close(q: QTensor, rows: list[int], values: np.ndarray) -> str | None:
    """A fused cast works in fp32, so a value next to a rounding boundary may take either code: at most 1 in 100."""
    got = sample(q, rows)
    expected = reference.dequantize(reference.quantize(values, q.format, global_scale=got.global_scale))
    # An fp32 scale may differ in its last bits, and every value of its group with it.
    wrong = np.count_nonzero(~np.isclose(reference.dequantize(got), expected, rtol=2.0**-12, atol=0))
    return f"{wrong} of {expected.size} values differ from the reference's" if wrong > expected.size / 100 else None


def _check_decoded(q: QTensor) -> str | None:
    rows = spread(q.shape[0], CHECKED_GROUPS)
    expected = torch.from_numpy(reference.dequantize(sample(q, rows))).bfloat16()
    wrong = int(torch.count_nonzero(mxgen.dequantize(q)[rows].cpu() != expected))
    return f"{wrong} values in {len(rows)} rows differ from the reference's" if wrong else None
