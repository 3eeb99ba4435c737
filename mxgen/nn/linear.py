"""A linear layer whose weight stays packed."""

from __future__ import annotations

from typing import Any

import torch

from mxgen.checkpoint.layouts import read_in_place
from mxgen.checkpoint.stamp import read_stamp
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.formats import E4M3, FormatLike, checked_precision
from mxgen.nn.direct_use import public_weight
from mxgen.nn.options import activation_format, weight_format
from mxgen.nn.orientation import rows_first
from mxgen.nn.packed import PackedModule, PackedWeight, quantize_weight
from mxgen.nn.patches import change_class
from mxgen.nn.products import BoundProduct, Projection, bound_product, needs_only_launching, packed_product
from mxgen.nn.training import TrainingLinear
from mxgen.ops.operators import PLAIN_TYPES
from mxgen.ops.qtensor import FORMATS, QTensor, check_tensor


class Linear(PackedModule, torch.nn.Linear):
    """`torch.nn.Linear` with a frozen weight in the format `weight`. Gradients reach the input and the bias.

    With `activation`, each input is cast to that format first. Without it, bf16 and fp16 inputs are used as they
    are and fp32 ones are rounded to bf16. The output has the input's dtype, or autocast's.
    """

    _input_scale_bits: int | None = None  # as last loaded; reading the parameter would wait for its device
    _original_class: type[torch.nn.Module] = torch.nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        weight: FormatLike = "mxfp4",
        activation: FormatLike | None = None,
        precision: str = "exact",
    ) -> None:
        format = weight_format(weight)
        dense = torch.nn.Linear(in_features, out_features, bias, device, dtype)
        torch.nn.Module.__init__(self)
        self._hold(quantize_weight(dense.weight, format), dense.bias, activation, precision, dense.weight.dtype)

    @classmethod
    def from_qtensor(
        cls,
        weight: QTensor,
        bias: torch.Tensor | None = None,
        *,
        activation: FormatLike | None = None,
        precision: str = "exact",
    ) -> Linear:
        """A layer around an (N, K) weight, such as one from a checkpoint or one rank's slice."""
        if not isinstance(weight, QTensor):
            raise ArgumentTypeError(f"weight: got {type(weight).__name__}, expected a QTensor")
        if weight.ndim != 2:
            raise ArgumentError(f"weight: got shape {tuple(weight.shape)}, expected (N, K)")
        if bias is not None:
            check_tensor("bias", bias)
            if bias.shape != weight.shape[:1]:
                raise ArgumentError(f"bias: got shape {tuple(bias.shape)}, expected ({weight.shape[0]},)")
        layer = cls.__new__(cls)
        torch.nn.Module.__init__(layer)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        layer._hold(weight, bias, activation, precision, torch.bfloat16 if bias is None else bias.dtype)
        return layer

    @classmethod
    def take_over(cls, module: Any, weight: QTensor, activation: str | None, precision: str) -> None:
        """Turns a plain linear layer or a Conv1D into one of these, in place."""
        dtype = module.weight.dtype
        if type(module) is not TrainingLinear:
            module._original_class = type(module)
        change_class(module, cls)
        module._hold(weight, module.bias, activation, precision, dtype)

    def _hold(
        self,
        weight: QTensor,
        bias: torch.nn.Parameter | None,
        activation: FormatLike | None,
        precision: str,
        dtype: torch.dtype,
    ) -> None:
        self._start_packing(activation_format(activation), checked_precision(precision), dtype)
        self.out_features, self.in_features = weight.shape
        self._pack("weight", weight)
        self._parameters["bias"] = bias
        self._parameters["input_global_scale"] = None

    @property
    def weight(self) -> PackedWeight:  # type: ignore[override]
        """A QTensor that shares the layer's memory. Its global scale, if any, is (N, 1)."""
        return public_weight(self, "weight")

    @property
    def weight_format(self) -> torch.Tensor:
        """The state dict's entry of this name; torch.distributed.checkpoint looks each entry up on its module."""
        return self._stamp("weight")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        parameters = self._parameters
        bias, calibrated = parameters["bias"], parameters["input_global_scale"]
        if needs_only_launching(input, bias) and (weight := self._kept_view("weight")) is not None:
            # Eager decoding waits for the host. So the call is kept with the cached view, and goes when that does.
            settings = (
                input.dtype,
                self.activation,
                self.precision,
                bias is None or (id(bias), bias.data_ptr()),
                calibrated is None or (id(calibrated), calibrated.data_ptr()),
            )
            known = vars(weight).get("_product")
            if known is None or known[0] != settings:
                product = bound_product(self._projection(), self.activation, input.dtype, self.precision)
                known = vars(weight)["_product"] = settings, product
            if (input.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
                return BoundProduct.apply(input, bias, known[1], weight)
            return known[1](input)
        by = self._projection()
        return packed_product(input, by.weight, by.bias, self.activation, self.precision, by.input_scale)

    def _projection(self) -> Projection:
        bias, calibrated = self._parameters["bias"], self._parameters["input_global_scale"]
        return Projection(self._qtensor("weight"), bias, None if calibrated is None else calibrated.view(torch.float32))

    def _casts_input_as(self, other: Linear) -> bool:
        """Of two layers with one activation format: whether they are known to use the same global scale."""
        if self._parameters["input_global_scale"] is None and other._parameters["input_global_scale"] is None:
            return True
        return self._input_scale_bits is not None and self._input_scale_bits == other._input_scale_bits

    def reset_parameters(self) -> None:
        data = self.get_parameter("weight_data")
        fresh = torch.nn.Linear(self.in_features, self.out_features, self.bias is not None, data.device)
        self.load_state_dict(fresh.state_dict() | {"weight": rows_first(self, fresh.weight)}, strict=False)

    def extra_repr(self) -> str:
        formats = f"weight={self._packed['weight'][0]}, activation={self.activation}, precision={self.precision}"
        return f"{super().extra_repr()}, {formats}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Also takes a calibrated global scale for the activations, where their format has a global scale."""
        read_in_place(state_dict, prefix, [self._packed["weight"][0]])
        key = f"{prefix}input_global_scale"
        scale, stamp = state_dict.pop(key, None), state_dict.get(f"{prefix}weight_format")
        wanted = self.activation is not None and FORMATS[self.activation].scale == E4M3
        if wanted and scale is not None:
            if scale.numel() != 1:
                raise ArgumentError(f"{key}: got shape {tuple(scale.shape)}, expected one value")
            state_dict[key] = bits = (scale.float().view(torch.int32) if scale.is_floating_point() else scale).view(1)
            self._input_scale_bits = int(bits) if type(bits) in PLAIN_TYPES and not bits.is_meta else None
            if self._parameters["input_global_scale"] is None:
                room = torch.empty_like(bits, device=self.get_parameter("weight_data").device)
                self._parameters["input_global_scale"] = torch.nn.Parameter(room, requires_grad=False)
        elif wanted and stamp is not None and read_stamp(f"{prefix}weight_format", stamp).input_scale:
            missing_keys = rest[2]
            if self._parameters["input_global_scale"] is None:  # torch reports it otherwise
                missing_keys.append(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)
