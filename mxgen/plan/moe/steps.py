"""A layer's two matmuls as `Problem`s, and the scratch memory that lies between its kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from mxgen.plan.cast.problem import Result
from mxgen.plan.gemm.problem import QUANTIZED, Output, Problem
from mxgen.plan.moe.form import RowForm, row_stride_for
from mxgen.plan.moe.kernels import Sorted
from mxgen.plan.moe.layer import Layer
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Program

Handover = Literal["direct", "values", "gate_and_up"]
"""What the first matmul writes: the second's operand as it is; or, for a pass to finish in place, 16-bit hidden values
or the gate and up that they come from."""


def can_hand_over(layer: Layer, handover: Handover, hidden: RowForm) -> bool:
    """Whether it is worth asking a family. An epilogue casts to dense rows, and sees only a few neighbours."""
    if handover != "direct":
        return handover == "values" or layer.gated
    if hidden.decode.site == "pass" or layer.inner != layer.w_out.k:
        return False
    return hidden.format.scale is None or not (hidden.measures_rows or hidden.row_bytes(layer.inner) % 16)


@dataclass(frozen=True)
class Steps:
    found: Sorted
    first: Problem
    second: Problem

    @classmethod
    def of(cls, program: Program, layer: Layer, inputs: RowForm, handover: Handover, hidden: RowForm) -> Steps:
        """Takes all the scratch. The outputs replace the inputs, which the first matmul has finished with."""
        found, pairs, number = Sorted.scratch(program, layer), layer.pairs, layer.x.number
        between = _hidden_rows(program, layer, handover, hidden)
        twin, stride = replace(program), row_stride_for(2 * layer.x.k)
        outputs = Output(number, twin.scratch(pairs * stride), stride // 2)
        rows = inputs.allocate(program, pairs, layer.w_in.k)
        program.workspace_bytes = max(program.workspace_bytes, twin.workspace_bytes)

        second = Problem(
            between,
            layer.w_out,
            outputs,
            layer.bias_out,
            grouping="m",
            groups=layer.experts,
            offsets=found.offsets,
            precision=layer.precision,
        )
        values = Output(number, between.data.pointer, between.data.row_stride // 2)
        first = replace(second, a=rows, w=layer.w_in, out=values, bias=layer.bias_in)
        if handover != "gate_and_up":
            first = replace(first, expression=layer.expression, interleaved=layer.interleaved)
        if handover == "direct" and hidden.format.scale:
            first = replace(first, out=QUANTIZED, quantized=Result(between))
        elif handover == "direct":
            first = replace(first, out=replace(values, k_order=between.k_order))
        return cls(found, first, second)


def _hidden_rows(program: Program, layer: Layer, handover: Handover, form: RowForm) -> PlacedOperand:
    row_bytes = form.row_bytes(layer.w_out.k)
    if handover == "direct" and form.format.scale:
        stride = row_bytes
    else:
        stride = row_stride_for(max(row_bytes, 2 * (layer.w_in.rows if handover == "gate_and_up" else layer.inner)))
    return form.allocate(program, layer.pairs, layer.w_out.k, stride=stride)
