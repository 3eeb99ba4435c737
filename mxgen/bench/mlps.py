"""Gated MLP blocks: with fused epilogues, step by step, and as their two bare matmuls."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import mxgen
from mxgen import reference
from mxgen.bench.checks import result_differs
from mxgen.bench.matmuls import CHECKED_COLUMNS, CHECKED_ROWS
from mxgen.bench.operands import WIDE_DTYPES, Entry, Matrix, layer_weight, normal, operand, rotation, sample, spread
from mxgen.bench.suites import MlpContender, Shape
from mxgen.formats import FP32


class Block(NamedTuple):
    x: Matrix
    w_gate_up: Matrix
    w_down: Matrix
    last: Matrix  # the residual; for the bare matmuls, the second one's input


def enter(mlp: MlpContender, shape: Shape, place: torch.device) -> Entry:
    hidden, inner = shape.n, shape.k
    x, residual = operand(mlp.a, (shape.m, hidden), place, 0), normal((shape.m, hidden), place, 3)
    w_gate_up = layer_weight(mlp.w, (2 * inner, hidden), place, 1)
    block = Block(x, w_gate_up, layer_weight(mlp.w, (hidden, inner), place, 2), residual)
    if mlp.kind == "bare":
        block = block._replace(last=_unfused(mlp, block)[0])
    run = {"fused": _fused, "unfused": _unfused, "bare": _bare}[mlp.kind]
    calls = [partial(run, mlp, Block(*copies)) for copies in rotation(*block)]
    return Entry(calls, lambda: _check(mlp, block, *calls[0]()))


def _fused(mlp: MlpContender, block: Block) -> tuple[Matrix, torch.Tensor]:
    h = mxgen.gemm(block.x, block.w_gate_up, epilogue="swiglu", out_format=None if mlp.a in WIDE_DTYPES else mlp.a)
    assert isinstance(block.last, torch.Tensor)
    return h, mxgen.gemm(h, block.w_down, epilogue="y + skip", inputs={"skip": block.last})


def _unfused(mlp: MlpContender, block: Block) -> tuple[Matrix, torch.Tensor]:
    gate, up = mxgen.gemm(block.x, block.w_gate_up).chunk(2, -1)
    h: Matrix = F.silu(gate) * up if mlp.a in WIDE_DTYPES else mxgen.swiglu_quantize(gate, up, mlp.a)
    return h, mxgen.gemm(h, block.w_down) + block.last


def _bare(_: MlpContender, block: Block) -> tuple[Matrix, torch.Tensor]:
    return mxgen.gemm(block.x, block.w_gate_up), mxgen.gemm(block.last, block.w_down)


def _check(mlp: MlpContender, block: Block, first: Matrix, second: torch.Tensor) -> str | None:
    """Each matmul is repeated to fp32 with no epilogue, and torch does the rest. Only rounding may set them apart."""
    h = block.last if mlp.kind == "bare" else first
    products = []
    for a, w in ((block.x, block.w_gate_up), (h, block.w_down)):
        products.append(product := mxgen.gemm(a, w, out_dtype=torch.float32))
        rows, columns = spread(a.shape[0], CHECKED_ROWS), spread(w.shape[0], CHECKED_COLUMNS)
        got = product[rows][:, columns].cpu().numpy()
        if mismatch := reference.check_matmul(got, sample(a, rows), sample(w, columns), out=FP32):
            return f"in rows {rows} and columns {columns}, {mismatch}"
    if mlp.kind != "bare":
        gate, up = products[0].chunk(2, -1)
        products = [F.silu(gate) * up, products[1] + block.last]
    mismatch = result_differs("the first matmul's result", first, products[0])
    return mismatch or result_differs("the second matmul's result", second, products[1])
