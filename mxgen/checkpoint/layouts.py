"""Which stored tensors make up one quantised weight, and in what format, in each family of checkpoints."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from mxgen.checkpoint.quantization_config import QuantizationConfig
from mxgen.checkpoint.stamp import read_stamp
from mxgen.errors import ArgumentError, MxgenError
from mxgen.formats import E2M3, E4M3, E8M0, FP32, PRESETS, Format, Number
from mxgen.ops.qtensor import NUMBERS, QTensor

Tensors = Mapping[str, torch.Tensor]
Reader = Callable[[], QTensor | torch.Tensor]


@dataclass(frozen=True)
class CheckpointLayout:
    """The suffixes that a family adds to a weight's name. A weight has this layout when all of them are there."""

    data: str
    scale: str
    global_scale: str | None = None
    divides: bool = False  # the global scale is stored as a divisor
    blocks: bool = False  # the data has an axis for the groups: (..., N, groups, bytes)
    square: bool = False  # scales are for 128x128 blocks, in whatever dtype
    fp6: Number | None = None  # the element, if the family has only one of six bits

    @property
    def suffixes(self) -> list[str]:
        return [suffix for suffix in (self.data, self.scale, self.global_scale) if suffix is not None]


LAYOUTS = (
    CheckpointLayout("_blocks", "_scales", blocks=True),  # gpt-oss on Hugging Face
    CheckpointLayout(".blocks", ".scales", blocks=True),  # gpt-oss's original files
    CheckpointLayout("_packed", "_scale", "_global_scale", divides=True),  # compressed-tensors NVFP4
    CheckpointLayout("_packed", "_scale", fp6=E2M3),  # compressed-tensors MXFP4 and MXFP6
    CheckpointLayout("", "_scale", "_scale_2"),  # ModelOpt NVFP4
    CheckpointLayout("", "_scale_inv", square=True),  # DeepSeek: a multiplier, despite the name
    CheckpointLayout("", "_scale"),  # FP8 and MXFP8 from compressed-tensors and ModelOpt
)

_FOREIGN = ("qweight", "qzeros", "g_idx", "pre_quant_scale", "SCB", "W_q")
_FP8_PRESETS = ("fp8_128x128", "fp8_row", "fp8_1x128", "mxfp8")
_STACKS = ("gate_up_proj", "down_proj")
_PART = re.compile(rf"((?:.*\.)?(?:weight|{'|'.join(_STACKS)}))_(?:data|format|packed|scale|global_scale)(?:_[^.]*)?")


def find_entries(stored: Tensors, config: QuantizationConfig) -> dict[str, Reader]:
    """What the checkpoint holds, by the names that a model uses. Nothing is read until a reader is called."""
    entries: dict[str, Reader] = {}
    unclaimed = dict.fromkeys(stored)

    def claim(name: str, keys: list[str], reader: Callable[..., Any], *arguments: object) -> None:
        if all(key in unclaimed for key in keys):
            entries[name] = functools.partial(reader, stored, name, *arguments)
            for key in keys:
                del unclaimed[key]

    for key in stored:
        if key.endswith("_format"):
            name = key.removesuffix("_format")
            extra = [f"{name}_global_scale"] if f"{name}_global_scale" in stored else []
            claim(name, [key, f"{name}_data", f"{name}_scale", *extra], _read_own)
    for layout in LAYOUTS:
        for name in _weight_names(unclaimed, layout):
            claim(name, [name + suffix for suffix in layout.suffixes], _read_weight, layout, config)
    for key in list(unclaimed):
        layer, dot, last = key.rpartition(".")
        if last == "input_global_scale" or (last == "input_scale" and f"{layer}{dot}weight" in entries):
            claim(f"{layer}{dot}input_global_scale", [key], _read_input_scale, key)
    for key in unclaimed:
        layer, dot, last = key.rpartition(".")
        weight = f"{layer}{dot}weight"
        if last in _FOREIGN or (last.startswith("weight_") and weight in entries):
            # A zero point or the like changes what the weight means, so the weight itself is what cannot be read.
            entries[weight] = functools.partial(_refuse, weight, f"the extra tensor {key}")
        elif part := _PART.fullmatch(key):
            entries[part[1]] = functools.partial(_refuse, part[1], f"{key} without the weight's other parts")
        else:
            entries.setdefault(key, functools.partial(_read_plain, stored, key))
    return entries


def has_published_weights(stored: Tensors) -> bool:
    """Whether some weight is in one of `LAYOUTS`, and so was written by another library's quantiser."""
    return any(
        all(name + suffix in stored for suffix in layout.suffixes)
        for layout in LAYOUTS
        for name in _weight_names(stored, layout)
    )


def _weight_names(keys: Iterable[str], layout: CheckpointLayout) -> list[str]:
    """The weights that have a scale in this layout."""
    names = (key.removesuffix(layout.scale) for key in keys if key.endswith(layout.scale))
    return [name for name in names if layout.blocks or name.endswith(("weight", "_proj"))]


def _refuse(name: str, what: str) -> NoReturn:
    raise ArgumentError(
        f"{name}: got an unknown layout ({what}), expected gpt-oss MXFP4, ModelOpt NVFP4, compressed-tensors "
        "FP8, MXFP8, MXFP6, MXFP4 or NVFP4, DeepSeek FP8, or mxgen's own, with all shards present"
    )


def _require(stored: Tensors, name: str, key: str, reason: str) -> None:
    if key not in stored:
        raise ArgumentError(f"{name}: got no {key} in the checkpoint, expected it since {reason}")


def _sibling(name: str, last: str) -> str:
    return "".join((*name.rpartition(".")[:2], last))


def _read_plain(stored: Tensors, name: str) -> torch.Tensor:
    tensor = stored[name]
    weight_like = name.endswith(("weight", *_STACKS, "_blocks", ".blocks", "_scales", ".scales"))
    narrow, floating = tensor.element_size() == 1, tensor.is_floating_point()
    if (weight_like and (narrow or not floating)) or (narrow and floating and tensor.dim() > 1):
        _refuse(name, f"{tensor.dtype} with no scales or data to go with it")
    return tensor


def _read_input_scale(stored: Tensors, name: str, key: str) -> torch.Tensor:
    scale = stored[key]
    if scale.dtype == torch.int32:
        return scale.view(torch.float32)  # mxgen's own: the bits of a multiplier
    return 1 / scale.float() if key == name else scale.float()


def _read_own(stored: Tensors, name: str) -> QTensor:
    format, k, has_global, has_input_scale = read_stamp(f"{name}_format", stored[f"{name}_format"])
    if has_global:
        _require(stored, name, f"{name}_global_scale", f"this {format} weight was saved with one")
    if has_input_scale:
        _require(stored, name, _sibling(name, "input_global_scale"), "this layer was saved with one")
    scale, outer = stored[f"{name}_scale"], stored.get(f"{name}_global_scale")
    scale = scale.view(torch.float32) if scale.dtype == torch.int32 else scale
    return _wrap(name, stored[f"{name}_data"], scale, format, None if outer is None else outer.view(torch.float32), k)


def _read_weight(stored: Tensors, name: str, layout: CheckpointLayout, config: QuantizationConfig) -> QTensor:
    data, scale = stored[name + layout.data], stored[name + layout.scale]
    described = f"{data.dtype} {tuple(data.shape)} with scales of {scale.dtype} {tuple(scale.shape)}"
    if layout.blocks and data.dim() > 2:
        data = data.flatten(-2)
    if layout.square and scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    if layout.square or scale.dtype in (torch.bfloat16, torch.float16):
        scale = scale.float()  # exact
    format = _format_of(data, scale) if data.dim() >= 2 else None
    if format is None or (format.scale == E4M3) != (layout.global_scale is not None):
        _refuse(name, described)
    if format.element.bits == 6:
        format = replace(format, element=_fp6_element(name, layout, config))
    config.check(name, format, data.shape[-1] * 8 // format.element.bits)
    outer = None
    if layout.global_scale is not None:
        outer = stored[name + layout.global_scale].float()
        outer = 1 / outer if layout.divides else outer
        if config.calibrated and name.rpartition(".")[2] == "weight":
            calibrated = _sibling(name, "input_global_scale" if layout.divides else "input_scale")
            _require(stored, name, calibrated, "config.json says that the inputs are calibrated")
    return _wrap(name, data, scale, format, outer)


def _fp6_element(name: str, layout: CheckpointLayout, config: QuantizationConfig) -> Number:
    """e2m3 and e3m2 have the same dtypes and shapes, so something else must say which it is."""
    if len(config.fp6) > 1:
        raise ArgumentError(
            f"{name}: got FP6 codes and a config.json with both e2m3 and e3m2 weights, expected fp6='e2m3' or "
            "fp6='e3m2', with names= choosing the layers that have it"
        )
    element = next(iter(config.fp6), layout.fp6)
    if element is None:
        raise ArgumentError(
            f"{name}: got FP6 codes that could be e2m3 or e3m2, expected a config.json beside them that says which, "
            "or fp6='e2m3' or fp6='e3m2'"
        )
    return element


def _format_of(data: torch.Tensor, scale: torch.Tensor) -> Any:
    """The format that has these dtypes and gives this shape of scales, or None. e2m3 stands for any FP6."""
    scale_type: Number | None = E8M0 if scale.dtype == torch.uint8 else NUMBERS.get(scale.dtype)
    *stack, rows, row_bytes = data.shape
    if data.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        if scale_type == FP32 and scale.dim() < 2 and scale.numel() == 1:
            return Format(NUMBERS[data.dtype], FP32)
        groups = [PRESETS[name] for name in _FP8_PRESETS]
        candidates = [Format(NUMBERS[data.dtype], like.scale, like.group_rows, like.group_k) for like in groups]
    elif data.dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        packed = [PRESETS[name] for name in ("mxfp4", "nvfp4", "mxfp6_e2m3")]
        candidates = [format for format in packed if row_bytes % format.element.bytes_for(format.group_k) == 0]
    else:
        return None
    for format in candidates:
        shape = (*stack, *format.scale_shape(rows, row_bytes * 8 // format.element.bits))
        if format.scale == scale_type and tuple(scale.shape) == shape:
            return format
    return None


def _wrap(
    name: str, data: torch.Tensor, scale: torch.Tensor, format: Any, outer: torch.Tensor | None, k: int | None = None
) -> QTensor:
    try:
        return QTensor(data, scale, format, global_scale=outer, k=k)
    except MxgenError as error:
        raise ArgumentError(f"{name}: {error}") from error
