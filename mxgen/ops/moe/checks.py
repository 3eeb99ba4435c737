"""A checked call of `moe`. Nothing here reads memory, so the same code runs on the fake tensors of a traced call."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from mxgen.epilogue import Expression, parse
from mxgen.errors import ArgumentError, checked_flag
from mxgen.formats import MOE_ROW_FORMATS, Format, FormatLike, checked_precision, get_format
from mxgen.operand import Operand
from mxgen.ops.gemm.arguments import checked_operand
from mxgen.ops.gemm.call import Arguments
from mxgen.ops.gemm.checks import check_axes, check_dtype, has_shape
from mxgen.ops.storage import FORMATS, NUMBERS, WIDE_DTYPES, format_name
from mxgen.plan.moe.layer import MAX_EXPERTS, MAX_TOP, row_format


@dataclass(frozen=True)
class Moe:
    x: Tensor
    w_in: Operand[Tensor]
    w_out: Operand[Tensor]
    expert_ids: Tensor
    expert_weights: Tensor
    bias_in: Tensor | None
    bias_out: Tensor | None
    expression: Expression | None
    interleaved: bool
    activation: Format | None
    precision: str

    @property
    def experts(self) -> int:
        return self.w_in.shape[0]

    @property
    def row_format(self) -> Format:
        return row_format(self.activation, NUMBERS[self.x.dtype])

    @property
    def is_empty(self) -> bool:
        """Whether the sizes alone show that there is nothing to add up."""
        return not (self.x.numel() and self.expert_ids.numel() and self.experts)


def activation_name(activation: FormatLike) -> str:
    known = isinstance(activation, str) and activation in FORMATS
    if not known and get_format(activation, "activation").scale is None:
        raise ArgumentError(f"activation: got {activation!r}, expected a format with scales, or None for no cast")
    return format_name(activation)


def checked_moe(given: Arguments) -> Moe:
    x, ids, weights = given["x"], given["expert_ids"], given["expert_weights"]
    check_dtype("x", x.dtype, (torch.bfloat16, torch.float16))
    check_axes("x", x, 2)
    _check_routing(ids, weights, x.shape[0])
    expression = None if given["epilogue"] is None else parse(given["epilogue"], ())
    gated = expression is not None and expression.gated
    checked_flag("interleaved", given["interleaved"])
    if given["interleaved"] and not gated:
        raise ArgumentError("interleaved: got True, expected False unless the epilogue uses gate and up")
    w_in, w_out = _experts(given, x.shape[1], gated)
    activation = None if given["activation"] is None else FORMATS[activation_name(given["activation"])]
    if activation is not None and not activation.suits_moe_rows:
        raise ArgumentError(f"activation: got {activation.name!r}, expected {MOE_ROW_FORMATS}")
    return Moe(
        x,
        w_in,
        w_out,
        ids,
        weights,
        _bias("bias_in", given["bias_in"], w_in),
        _bias("bias_out", given["bias_out"], w_out),
        expression,
        given["interleaved"],
        activation,
        checked_precision(given["precision"]),
    )


def _check_routing(ids: Tensor, weights: Tensor, tokens: int) -> None:
    check_dtype("expert_ids", ids.dtype, (torch.int32, torch.int64))
    if ids.dim() != 2 or ids.shape[0] != tokens:
        raise ArgumentError(f"expert_ids: got shape {tuple(ids.shape)}, expected ({tokens}, top): a row for each of x")
    if ids.shape[1] > MAX_TOP:
        raise ArgumentError(f"expert_ids: got {ids.shape[1]} for each token, expected at most {MAX_TOP}")
    check_dtype("expert_weights", weights.dtype, WIDE_DTYPES)
    if not has_shape(weights, tuple(ids.shape)):
        raise ArgumentError(
            f"expert_weights: got shape {tuple(weights.shape)}, expected {tuple(ids.shape)}, as expert_ids"
        )


def _experts(given: Arguments, hidden: int, gated: bool) -> tuple[Operand[Tensor], Operand[Tensor]]:
    for name in ("w_in", "w_out"):
        check_axes(name, given[name], 3)
    w_in, w_out = checked_operand("w_in", given), checked_operand("w_out", given)
    experts, rows, k = w_in.shape
    if experts > MAX_EXPERTS:
        raise ArgumentError(f"w_in: got {experts} experts, expected at most {MAX_EXPERTS}")
    if k != hidden:
        raise ArgumentError(f"w_in: got shape {w_in.shape}, expected rows of {hidden} elements, as in x")
    if gated and rows % 2:
        raise ArgumentError(f"w_in: got {rows} rows, expected an even number: half for gate and half for up")
    if hidden and not rows:
        raise ArgumentError(f"w_in: got shape {w_in.shape}, expected at least one row for each expert")
    expected = (experts, hidden, rows // 2 if gated else rows)
    if w_out.shape != expected:
        raise ArgumentError(
            f"w_out: got shape {w_out.shape}, expected {expected} for w_in of shape {w_in.shape} "
            f"and an epilogue with {'a' if gated else 'no'} gate"
        )
    return w_in, w_out


def _bias(name: str, bias: Tensor | None, w: Operand[Tensor]) -> Tensor | None:
    if bias is not None:
        check_dtype(name, bias.dtype, WIDE_DTYPES)
        if not has_shape(bias, w.shape[:2]):
            raise ArgumentError(f"{name}: got shape {tuple(bias.shape)}, expected {w.shape[:2]}: a row for each expert")
    return bias
