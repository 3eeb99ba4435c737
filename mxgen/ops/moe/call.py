"""The operator behind `moe`, and what it prepares."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mxgen.errors import ArgumentError, ArgumentTypeError, checked_flag
from mxgen.formats import checked_precision
from mxgen.ops.arguments import check_tensor
from mxgen.ops.dispatch import device_for
from mxgen.ops.moe.checks import Moe, checked_moe
from mxgen.ops.moe.cpu import run_on_cpu
from mxgen.ops.operators import is_traced
from mxgen.ops.prepared import Operator, Options, Prepared, Tensors

_REQUIRED = ("x", "w_in", "w_out", "expert_ids", "expert_weights")


class MoeOperator(Operator):
    def described(self, tensors: Tensors, options: Options) -> Moe:
        """The call, after all its checks."""
        self._check_types(tensors, options)
        place = tensors[0].device
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is not None and tensor.device != place:
                raise ArgumentError(f"{name}: got a tensor on {tensor.device}, expected {place}, as x")
        return checked_moe(dict(zip((*self.tensor_names, *self.option_names), (*tensors, *options), strict=True)))

    def _check_types(self, tensors: Tensors, options: Options) -> None:
        for name, tensor in zip(self.tensor_names, tensors, strict=True):
            if tensor is not None or name in _REQUIRED:
                check_tensor(name, tensor)
                if not is_dynamo_compiling() and (tensor.layout != torch.strided or tensor.is_nested):
                    raise ArgumentError(f"{name}: got a sparse or nested tensor, expected a dense one")
        *_, epilogue, interleaved, _, precision = options
        if epilogue is not None and not isinstance(epilogue, str):
            raise ArgumentTypeError(f"epilogue: got {type(epilogue).__name__}, expected a string such as 'swiglu'")
        checked_flag("interleaved", interleaved)
        checked_precision(precision)

    def check(self, tensors: Tensors, options: Options) -> None:
        if is_traced():
            self._check_types(tensors, options)
        else:
            self.described(tensors, options)

    def fake(self, tensors: Tensors, options: Options) -> Tensor:
        x = self.described(tensors, options).x
        return x.new_empty(x.shape)

    def prepare(self, tensors: Tensors, options: Options) -> Prepared:
        call = self.described(tensors, options)
        device = device_for(call.x.device)
        if call.is_empty:
            return lambda tensors, _: tensors[0].new_zeros(tensors[0].shape)
        if device is None:
            return lambda tensors, _: run_on_cpu(self.described(tensors, options))
        raise ArgumentError(f"x: got a tensor on {call.x.device}, expected a CPU tensor")


MOE = MoeOperator(
    "moe(Tensor x, Tensor w_in, Tensor? w_in_scale, Tensor? w_in_global, Tensor w_out, Tensor? w_out_scale, "
    "Tensor? w_out_global, Tensor expert_ids, Tensor expert_weights, Tensor? bias_in, Tensor? bias_out, "
    "str? w_in_format, str w_in_layout, SymInt w_in_k, str? w_out_format, str w_out_layout, SymInt w_out_k, "
    "str? epilogue, bool interleaved, str? activation, str precision) -> Tensor"
)
