"""Which stored tensors make up one quantised weight, and in what format, in each family of checkpoints."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from mxgen.checkpoint.integers import integer_layers, read_integers
from mxgen.checkpoint.quantization_config import QuantizationConfig
from mxgen.checkpoint.schemes import Layers, Rule, Schemes, supported
from mxgen.checkpoint.shards import Files, Loaded
from mxgen.checkpoint.stamp import read_stamp
from mxgen.errors import ArgumentError, MxgenError
from mxgen.formats import BF16, E2M3, E4M3, E8M0, FP16, FP32, PRESETS, Format, Number, get_format
from mxgen.ops.qtensor import DTYPES, FORMATS, NUMBERS, QTensor

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Reader:
    """Reads one entry from the stored tensors `keys`."""

    read: Callable[[], QTensor | torch.Tensor]
    keys: Sequence[str]
    rows_first: bool = False  # a weight is (..., N, K) even where the dense model has it transposed
    linear: bool = False  # the same for a matrix, which a model may yet stack with others

    def __call__(self) -> QTensor | torch.Tensor:
        return self.read()


@dataclass(frozen=True)
class CheckpointLayout:
    """The suffixes that a family adds to a weight's name. A weight has this layout when all of them are there."""

    data: str
    scale: str
    global_scale: str | None = None
    divides: bool = False  # the global scale is stored as a divisor
    blocks: bool = False  # the data has an axis for the groups: (..., N, groups, bytes)
    fine_grained: bool = False  # e8m0 scales serve for any group, and int8 data holds FP4 codes
    beside: bool = False  # the suffixes follow the layer's name, and a dot, in place of "weight"
    fp6: Number | None = None  # the element, if the family has only one of six bits

    def keys(self, name: str) -> list[str]:
        """Of the data, the scales and any global scale of the weight `name`."""
        stem = name.removesuffix("weight") if self.beside else name
        return [stem + suffix for suffix in (self.data, self.scale, self.global_scale) if suffix is not None]


LAYOUTS = (
    CheckpointLayout("_blocks", "_scales", blocks=True),  # gpt-oss on Hugging Face
    CheckpointLayout(".blocks", ".scales", blocks=True),  # gpt-oss's original files
    CheckpointLayout("_packed", "_scale", "_global_scale", divides=True),  # compressed-tensors NVFP4
    CheckpointLayout("_packed", "_scale", fp6=E2M3),  # compressed-tensors MXFP4 and MXFP6
    CheckpointLayout("", "_scale", "_scale_2"),  # ModelOpt NVFP4
    CheckpointLayout("", "_scale_inv", fine_grained=True),  # DeepSeek, Qwen, MiniMax: a multiplier, despite the name
    CheckpointLayout("", "_scale"),  # compressed-tensors, ModelOpt and Quark
    CheckpointLayout("weight", "scale", fine_grained=True, beside=True),  # DeepSeek-V4
    CheckpointLayout("weight", "qscale_weight", fine_grained=True, beside=True),  # Mistral
)

_FOREIGN = ("qweight", "qzeros", "g_idx", "pre_quant_scale", "input_rotation", "input_prescale", "SCB", "W_q")
_INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")  # multipliers
_FP8_PRESETS = ("fp8_128x128", "fp8_row", "fp8_1x128", "mxfp8", "fp8_tensor")
_STACKS = ("gate_up_proj", "down_proj")
_SAVED_PARTS = ("weight", "_packed", "_shape", "weight_scale", "_global_scale", "_zero_point", "_blocks", "_scales")
_PART = re.compile(rf"((?:.*\.)?(?:weight|{'|'.join(_STACKS)}))_(?:data|format|packed|scale|global_scale)(?:_[^.]*)?")


def find_entries(stored: Files | Loaded, config: QuantizationConfig) -> dict[str, Reader]:
    """What the checkpoint holds, by the names that a model uses. Nothing is read until a reader is called."""
    entries: dict[str, Reader] = {}
    unclaimed = dict.fromkeys(stored)

    def claim(name: str, keys: list[str], reader: Callable[..., Any], *arguments: object, **facts: bool) -> None:
        if all(key in unclaimed for key in keys):
            entries[name] = Reader(functools.partial(reader, stored, name, *arguments), keys, **facts)
            for key in keys:
                del unclaimed[key]

    def refuse(name: str, key: str, what: str) -> None:
        entries[name] = Reader(functools.partial(_refuse, name, what), [key])

    for key in stored:
        if key.endswith("_format"):
            name = key.removesuffix("_format")
            extra = [name + part for part in ("_global_scale", "_zero_point") if name + part in stored]
            claim(name, [key, f"{name}_data", f"{name}_scale", *extra], read_own, rows_first=True)
            if name in unclaimed and name in entries:  # the placeholder that stops other loaders
                del unclaimed[name]
                entries[name] = replace(entries[name], keys=[*entries[name].keys, name])
    for prefix, ends in integer_layers(stored, config.schemes):
        claim(f"{prefix}weight", [prefix + end for end in ends], read_integers, ends, config.schemes, linear=True)
    for layout in LAYOUTS:
        for name in _weight_names(stored, layout):
            claim(name, layout.keys(name), _read_weight, layout, config, rows_first=layout.blocks)
    for key in list(unclaimed):
        layer, dot, last = key.rpartition(".")
        if last == "input_global_scale" or (last in _INPUT_SCALES and f"{layer}{dot}weight" in entries):
            claim(f"{layer}{dot}input_global_scale", [key], _read_input_scale, key, config)
            if last == "activation_scale":  # 0.1.0 gave it under this name
                unclaimed[key] = None
    for key in unclaimed:
        layer, dot, last = key.rpartition(".")
        weight = f"{layer}{dot}weight"
        if last in _FOREIGN or (last.startswith("weight_") and weight in entries):
            # A zero point or the like changes what the weight means, so the weight itself is what cannot be read.
            refuse(weight, key, f"the extra tensor {key}")
        elif last == "qscale_weight":
            refuse(weight, key, f"{key} without codes to go with it")
        elif part := _PART.fullmatch(key):
            refuse(part[1], key, f"{key} without the weight's other parts")
        else:
            entries.setdefault(key, Reader(functools.partial(_read_plain, stored, key), [key]))
    return entries


def read_in_place(state: dict[str, Any], prefix: str, formats: Iterable[str]) -> None:
    """Turns what `save_pretrained` wrote for the module at `prefix`, read as plain tensors, into QTensors.

    `formats` are those of the module's weights. They stand in for the config that integers need.
    """
    stored = {key: value for key, value in state.items() if key.startswith(prefix) and key.endswith(_SAVED_PARTS)}
    codes = [key for key, value in stored.items() if getattr(value, "dtype", None) in (torch.float8_e4m3fn, torch.int8)]
    if any(key.endswith("weight") for key in codes) or any(key.endswith(("_packed", "_blocks")) for key in stored):
        schemes = Schemes(tuple(Rule(Layers(), FORMATS[format]) for format in formats))
        entries = find_entries(Loaded(stored), QuantizationConfig(schemes))
        for key in stored:
            del state[key]
        state.update({name: read() for name, read in entries.items()})


def _weight_names(stored: Files | Loaded, layout: CheckpointLayout) -> list[str]:
    """The weights that have all the parts of this layout."""
    ending = "weight" if layout.beside else ""
    names = (key.removesuffix(layout.scale) + ending for key in stored if key.endswith(layout.scale))
    whole = [name for name in names if all(key in stored for key in layout.keys(name))]
    if layout.beside:  # a norm, too, may have both a weight and a scale
        return [name for name in whole if name.rpartition(".")[2] == "weight" and stored.holds_codes(name)]
    return [name for name in whole if layout.blocks or name.endswith(("weight", "_proj"))]


def _refuse(name: str, what: str) -> NoReturn:
    raise ArgumentError(
        f"{name}: got an unknown layout ({what}), expected FP8, MXFP8, MXFP6, MXFP4 or NVFP4 as gpt-oss, "
        "compressed-tensors, ModelOpt, Quark, DeepSeek, Mistral or mxgen store them, or integers that a config of "
        "compressed-tensors, GPTQ or AWQ describes, with all shards present"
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


def _read_input_scale(stored: Tensors, name: str, key: str, config: QuantizationConfig) -> torch.Tensor:
    scale = stored[key]
    if scale.dtype == torch.int32:
        return scale.view(torch.float32)  # mxgen's own: the bits of a multiplier
    return config.multiplier(key, scale.float()) if key == name else scale.float()


def read_own(stored: Tensors, name: str) -> QTensor:
    format, k, has_global, has_input_scale = read_stamp(f"{name}_format", stored[f"{name}_format"])
    if has_global:
        _require(stored, name, f"{name}_global_scale", f"this {format} weight was saved with one")
    if has_input_scale:
        _require(stored, name, _sibling(name, "input_global_scale"), "this layer was saved with one")
    scale, outer = stored[f"{name}_scale"], stored.get(f"{name}_global_scale")
    if (found := get_format(format, name)).zero_point:
        _require(stored, name, f"{name}_zero_point", f"{format} has one")
    if found.scale is not None and scale.dtype in (torch.int16, torch.int32) and found.scale.bits == 8 * scale.itemsize:
        scale = scale.view(DTYPES[found.scale.name])
    outer = None if outer is None else outer.view(torch.float32)
    return _wrap(name, stored[f"{name}_data"], scale, format, outer, k=k, zero_point=stored.get(f"{name}_zero_point"))


def _read_weight(stored: Tensors, name: str, layout: CheckpointLayout, config: QuantizationConfig) -> QTensor:
    data, scale = (stored[key] for key in layout.keys(name)[:2])
    described = f"{data.dtype} {tuple(data.shape)} with scales of {scale.dtype} {tuple(scale.shape)}"
    if layout.blocks and data.dim() > 2:
        data = data.flatten(-2)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    fitting = [format for format in _candidates(data, scale, layout) if _fits(format, data, scale)]
    if not fitting:
        _refuse(name, described)
    format = _stated_format(name, fitting, config, described)
    if format is None:
        format = fitting[0]
        if _is_ambiguous(format, data, scale):
            raise ArgumentError(f"{name}: got {described}, expected a config.json that says what each scale covers")
    if format.element.bits == 6:
        format = replace(format, element=_fp6_element(name, layout, config))
    if format.scale == FP32:
        scale = scale.float()  # exact
    config.check(name, format, data.shape[-1] * 8 // format.element.bits)
    outer = None
    if layout.global_scale is not None:
        outer = stored[name + layout.global_scale].float()
        outer = config.multiplier(name + layout.global_scale, outer) if layout.divides else outer
        if config.calibrated and name.rpartition(".")[2] == "weight":
            calibrated = _sibling(name, "input_global_scale" if layout.divides else "input_scale")
            _require(stored, name, calibrated, "config.json says that the inputs are calibrated")
    return _wrap(name, data, scale, format, outer)


def _fp6_element(name: str, layout: CheckpointLayout, config: QuantizationConfig) -> Number:
    """e2m3 and e3m2 have the same dtypes and shapes, so something else must say which it is."""
    if len(config.fp6) > 1:
        stated = config.schemes.rule_for(name.removesuffix(".weight")).weight
        if isinstance(stated, Format) and stated.element in config.fp6:
            return stated.element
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


def _candidates(data: torch.Tensor, scale: torch.Tensor, layout: CheckpointLayout) -> list[Format]:
    """The formats that this family stores in these dtypes. e2m3 stands for any FP6."""
    if data.dim() < 2:
        return []
    if data.dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        formats = [replace(PRESETS[name], element=NUMBERS[data.dtype]) for name in _FP8_PRESETS]
    elif data.dtype in (torch.uint8, torch.float4_e2m1fn_x2) or (data.dtype == torch.int8 and layout.fine_grained):
        packed = [PRESETS[name] for name in (("mxfp4",) if layout.fine_grained else ("mxfp4", "nvfp4", "mxfp6_e2m3"))]
        formats = [format for format in packed if data.shape[-1] % format.element.bytes_for(format.group_k) == 0]
    else:
        return []
    stored_type = NUMBERS.get(scale.dtype)
    widens = stored_type in (BF16, FP16) or (layout.fine_grained and stored_type == E8M0)
    return [
        format
        for format in formats
        if (format.scale == stored_type or (format.scale == FP32 and widens))
        and (format.scale == E4M3) == (layout.global_scale is not None)
    ]


def _fits(format: Format, data: torch.Tensor, scale: torch.Tensor) -> bool:
    """Whether the scales have a shape in which some family stores those of `format`."""
    *stack, rows, row_bytes = data.shape
    down, across = format.scale_shape(rows, row_bytes * 8 // format.element.bits)
    shapes: list[tuple[int, ...]] = [(*stack, down, across)]
    if format.group == "tensor":
        shapes += [(), (1,)]
    elif format.group == "row" and not stack and rows > 1:  # ModelOpt stores stacks with K first
        shapes.append((down,))
    elif format.group == "128x128" and not stack:
        shapes.append((down, 1, across, 1))
    return tuple(scale.shape) in shapes


def _is_ambiguous(format: Format, data: torch.Tensor, scale: torch.Tensor) -> bool:
    """A square matrix's vector of scales may be by column, and ragged blocks may be whole ones of another size."""
    rows, k = data.shape[-2:]
    if format.group == "row":
        return scale.dim() == 1 and rows == k
    return format.group == "128x128" and scale.dim() > data.dim() and bool(rows % 128 or k % 128)


def _stated_format(name: str, fitting: list[Format], config: QuantizationConfig, described: str) -> Format | None:
    """Which of `fitting` the config gives this weight, or None if it gives it no format."""
    rule = config.schemes.rule_for(name.removesuffix(".weight"))
    if rule.weight is None or rule.assumed:
        return None
    expected = supported(name, "weights", rule.weight)
    # Rules may go by a module's class, or by a name that was changed on saving, and tensors show neither.
    for stated in (expected, *(other.weight for other in config.schemes.rules)):
        for format in fitting:
            if isinstance(stated, Format) and _storage(stated) == _storage(format):
                return format
    raise ArgumentError(f"{name}: got {described}, expected {expected.name} as the config says")


def _storage(format: Format) -> tuple[object, ...]:
    """All but the element's kind, which the data's dtype or `_fp6_element` tells."""
    return format.element.bits, format.scale, format.group


def _wrap(
    name: str, data: torch.Tensor, scale: torch.Tensor, format: Any, outer: torch.Tensor | None, **others: Any
) -> QTensor:
    try:
        return QTensor(data, scale, format, global_scale=outer, **others)
    except MxgenError as error:
        raise ArgumentError(f"{name}: {error}") from error
