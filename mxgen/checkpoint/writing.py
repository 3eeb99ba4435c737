"""Weights and their config in the layouts that other programs read: compressed-tensors', and gpt-oss's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from mxgen.checkpoint.integers import compressed_tensors_words
from mxgen.formats import E4M3, E8M0, INT4, INT8, WHOLE
from mxgen.ops.qtensor import FORMATS, QTensor

_COMPRESSORS = {
    **dict.fromkeys(("fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128"), "float-quantized"),
    "mxfp8": "mxfp8-quantized",
    "mxfp6_e2m3": "mxfp6-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
_DYNAMIC_ACTIVATIONS = ("fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp6_e2m3", "mxfp4", "int8_row")


@dataclass(frozen=True)
class SavedScheme:
    """What the layers of one group in a config have in common."""

    weight: str
    activation: str | None
    calibrated: bool = False

    @property
    def compressor(self) -> str | None:
        """compressed-tensors' name for the way that it stores such weights, if it has one."""
        format = FORMATS[self.weight]
        if format.element not in (INT4, INT8) or not format.has_wide_scales or format.group_rows != 1:
            return _COMPRESSORS.get(self.weight)
        by_int8 = format.element == INT8 and self.activation == "int8_row" and not format.zero_point
        return "int-quantized" if by_int8 else "pack-quantized"


def fits_compressed_tensors(weight: QTensor) -> bool:
    """It has matrices with whole groups along K, and one global scale, in NVFP4 alone."""
    format, outer = FORMATS[weight.format], weight.global_scale
    ragged = format.grouped_along_rows and weight.k % format.group_k
    if SavedScheme(weight.format, None).compressor is None or weight.ndim != 2 or ragged:
        return False
    return outer is None or (format.scale == E4M3 and bool((outer == outer.flatten()[0]).all()))


def compressed_tensors_entries(
    layer: str, weight: QTensor, scheme: SavedScheme, input_scale: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    format = FORMATS[weight.format]
    scale = weight.scale.view(torch.uint8) if format.scale == E8M0 else weight.scale
    entries = {"weight": weight.data} if format.element.bits == 8 else {"weight_packed": weight.data.view(torch.uint8)}
    if scheme.compressor == "pack-quantized":
        entries = compressed_tensors_words(weight, format)
    entries["weight_scale"] = scale.reshape(1) if format.group == "tensor" else scale
    divisors = {key: 1 / outer for key, outer in _global_scales(layer, weight, input_scale).items()}
    return {f"{layer}.{name}": tensor for name, tensor in entries.items()} | divisors


def rounded_multipliers(layer: str, weight: QTensor, input_scale: torch.Tensor | None) -> dict[str, float]:
    """The global scales whose last bit no divisor gives back, by the divisor's name."""
    scales = _global_scales(layer, weight, input_scale)
    return {key: float(outer) for key, outer in scales.items() if outer.isfinite() and 1 / (1 / outer) != outer}


def _global_scales(layer: str, weight: QTensor, input_scale: torch.Tensor | None) -> dict[str, torch.Tensor]:
    scales = {"weight_global_scale": weight.global_scale, "input_global_scale": input_scale}
    return {f"{layer}.{name}": outer.flatten()[:1] for name, outer in scales.items() if outer is not None}


def compressed_tensors_config(
    groups: Mapping[SavedScheme, Iterable[str]], dense: Iterable[str], multipliers: Mapping[str, float]
) -> dict[str, Any]:
    """`groups` and `dense` name layers. What the layout cannot say goes under keys that only mxgen reads."""
    described, unstated = {}, {}
    for number, (scheme, layers) in enumerate(groups.items()):
        inputs, name = None, f"group_{number}"
        if scheme.activation in _DYNAMIC_ACTIVATIONS or (scheme.activation == "nvfp4" and scheme.calibrated):
            inputs = _arguments(scheme.activation, "token") | {"dynamic": "local" if scheme.calibrated else True}
        elif scheme.activation is not None:
            unstated[name] = scheme.activation
        described[name] = {
            "targets": sorted(layers) if len(groups) > 1 else ["Linear"],
            "weights": _arguments(scheme.weight, "channel") | {"dynamic": False},
            "input_activations": inputs,
            "format": scheme.compressor,
        }
    compressors = {group["format"] for group in described.values()}
    own = {"mxgen_activations": unstated, "mxgen_multipliers": multipliers}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": compressors.pop() if len(compressors) == 1 else "mixed-precision",
        "config_groups": described,
        "ignore": sorted(dense),
    } | {key: value for key, value in own.items() if value}


def _arguments(name: str, by_row: str) -> dict[str, Any]:
    format = FORMATS[name]
    arguments: dict[str, Any] = {"num_bits": format.element.bits, "symmetric": not format.zero_point}
    arguments["type"] = "int" if format.element in (INT4, INT8) else "float"
    if format.group_k == WHOLE:
        return arguments | {"strategy": by_row if format.group_rows else "tensor"}
    if format.group_rows > 1:
        return arguments | {"strategy": "block", "block_structure": [format.group_rows, format.group_k]}
    arguments |= {"strategy": "tensor_group" if format.scale == E4M3 else "group", "group_size": format.group_k}
    scale_dtype = {E8M0: "torch.uint8", E4M3: "torch.float8_e4m3fn"}.get(format.scale)  # type: ignore[arg-type]
    return arguments | ({"scale_dtype": scale_dtype} if scale_dtype else {})


def fits_gpt_oss(weight: QTensor) -> bool:
    return weight.format == "mxfp4" and weight.ndim == 3 and weight.k % 32 == 0 and weight.global_scale is None


def gpt_oss_entries(name: str, weight: QTensor) -> dict[str, torch.Tensor]:
    blocks = weight.data.view(torch.uint8).unflatten(-1, (-1, 16))
    return {f"{name}_blocks": blocks, f"{name}_scales": weight.scale.view(torch.uint8)}
