"""What a checkpoint's config says about each layer: its weight's format and its activations', or that it is dense.

Nothing here reads a tensor or a file.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mxgen.errors import ArgumentError
from mxgen.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    E8M0,
    FP32,
    GROUPS,
    INT4,
    INT8,
    PRESETS,
    WHOLE,
    Element,
    Format,
    Number,
    get_format,
)

Settings = Mapping[str, Any]
Stated = Format | str | None
"""A format, or the publisher's words for one that mxgen lacks, or None for values that are not quantised."""


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised."""

    weight: Format
    activation: Format | None
    calibrated: bool  # the checkpoint stores a scale for the layer's inputs


@dataclass(frozen=True)
class Layers:
    """The layers that have one of these names or classes, or whose name starts with a match of a pattern."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    classes: frozenset[str] = frozenset()
    nested: bool = False  # a name also stands for everything inside that module

    def include(self, layer: str, classes: Collection[str]) -> bool:
        if layer in self.names or not self.classes.isdisjoint(classes):
            return True
        if self.nested and any(layer[:end] in self.names for end, letter in enumerate(layer) if letter == "."):
            return True
        return any(pattern.match(layer) for pattern in self.patterns)


@dataclass(frozen=True)
class Rule:
    layers: Layers
    weight: Stated = None
    activation: Stated = None
    calibrated: bool = False
    assumed: bool = False  # the config is silent, and `weight` is only its family's default


@dataclass(frozen=True)
class Schemes:
    """A config as rules. The first that includes a layer holds for it, and a layer with none is dense."""

    rules: tuple[Rule, ...] = ()
    packing: str | None = None  # of integers under the name qweight: "gptq", "gptq_v2" or "awq"

    def rule_for(self, layer: str, classes: Collection[str] = ("Linear",)) -> Rule:
        return next((rule for rule in self.rules if rule.layers.include(layer, classes)), Rule(Layers()))

    def of(self, layer: str, classes: Collection[str] = ("Linear",)) -> Scheme | None:
        """The scheme of the module that the checkpoint calls `layer`, or None if it is dense.

        `classes` names the module's class and its bases. For experts, ask about one expert's layer, such as
        "model.layers.0.mlp.experts.0.up_proj". A scheme that mxgen cannot run raises.
        """
        rule = self.rule_for(layer, classes)
        if rule.weight is None:
            return None
        weight = supported(layer, "weights", rule.weight)
        activation = None if rule.activation is None else supported(layer, "activations", rule.activation)
        return Scheme(weight, activation, rule.calibrated)


def supported(name: str, what: str, stated: Format | str) -> Format:
    if isinstance(stated, str):
        raise ArgumentError(f"{name}: got {what} of {stated} according to the config, expected one of mxgen's formats")
    return stated


def read_schemes(section: Settings) -> Schemes:
    """From a `quantization_config`, as `quantization_config.find_section` gives it."""
    if not has_known_method(section):
        raise ArgumentError(f"quant_method: got {section.get('quant_method')!r}, expected one of {', '.join(_METHODS)}")
    try:
        check_untransformed(section)
        return Schemes(tuple(_METHODS[section["quant_method"]](section)), _packing(section))
    except ArgumentError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ArgumentError(
            f"quantization_config: got malformed settings ({error!r}), expected those of {section['quant_method']}"
        ) from error


def _packing(section: Settings) -> str | None:
    if (method := section["quant_method"]) not in ("gptq", "awq"):
        return None
    known = {"gptq": "gptq", "gptq_v2": "gptq_v2"} if method == "gptq" else {"gemm": "awq"}
    for key in ("checkpoint_format", "version", "format"):
        if section.get(key) and str(section[key]).lower() not in known and (method, key) != ("gptq", "version"):
            raise ArgumentError(f"{key}: got {section[key]!r}, expected {' or '.join(map(repr, known))}")
    if section.get("is_marlin_format") or section.get("backend") == "llm-awq" or section.get("rotation"):
        raise ArgumentError("quantization_config: got Marlin's or llm-awq's packing or a rotation, expected none")
    return known.get(str(section.get("checkpoint_format") or section.get("format")).lower(), method)


def check_untransformed(section: Settings, where: object = "quantization_config") -> None:
    """compressed-tensors and Quark can store weights that are right only for inputs which are rotated first."""
    steps = section.get("algo_config") or ()
    online = [key for step in steps for key in _ONLINE_ROTATIONS if isinstance(step, dict) and step.get(key)]
    for key in ["transform_config"] if section.get("transform_config") else online:
        raise ArgumentError(f"{where}: got a {key}, expected weights that need no transform at run time")


def has_known_method(section: Settings) -> bool:
    return isinstance(method := section.get("quant_method"), str) and method in _METHODS


_ONLINE_ROTATIONS = ("online_r1_rotation", "r3", "r4")
_LINEAR = Layers(classes=frozenset({"Linear"}))
_ROUTED_EXPERTS = Layers(patterns=(re.compile(r"(?:.*\.)?experts(?:\.|$)"),))


def _globs(entries: Iterable[str]) -> Layers:
    """ModelOpt's and Quark's lists, of modules' names and shell patterns."""
    names = frozenset(entries)
    patterns = [
        entry.removeprefix("re:") if entry.startswith("re:") else fnmatch.translate(entry)
        for entry in names
        if entry.startswith("re:") or not set(entry).isdisjoint("*?[")
    ]
    return Layers(names, tuple(map(re.compile, patterns)), nested=True)


def _not_converted(section: Settings) -> Layers:
    """transformers' list: each entry is a name's end, or a regular expression for its first components."""
    entries = section.get("modules_to_not_convert") or section.get("ignored_layers") or ()
    starts = "|".join(f"(?:{'.' * entry.startswith('*')}{entry})" for entry in (*entries, "lm_head"))
    ends = "|".join(map(re.escape, (*entries, "lm_head")))
    return Layers(patterns=(re.compile(rf"(?:{starts})(?:$|\.|(?<=\.))"), re.compile(rf".*(?:{ends})$")))


def _format(element: Element | None, scale: Number, group: object, words: object) -> Format | str:
    for extent in GROUPS.values():
        if element is not None and group in (extent, list(extent)):
            return Format(element, scale, *extent)
    return str(words)


def _integers(bits: object, group: object, symmetric: bool, words: object) -> Format | str:
    """A weight's scales turn out to have the type of their tensor."""
    format = _format({4: INT4, 8: INT8}.get(bits), FP32, group, words)  # type: ignore[call-overload]
    if isinstance(format, str) or symmetric:
        return format
    return replace(format, zero_point=True) if format.takes_zero_point else f"asymmetric {words}"


def _gptq(section: Settings) -> Iterable[Rule]:
    """AWQ's too. Of GPTQModel's `dynamic` patterns, the first that matches a layer holds for it."""

    def rule(layers: Layers, settings: Settings) -> Rule:
        bits, size = settings.get("bits", 4), settings.get("group_size", 128)
        symmetric = settings.get("sym", True) if section["quant_method"] == "gptq" else False
        return Rule(layers, _integers(bits, (1, max(size, WHOLE)), symmetric, f"int{bits} in groups of {size}"))

    for pattern, changes in (section.get("dynamic") or {}).items():
        layers = Layers(patterns=(re.compile(pattern.removeprefix("+:").removeprefix("-:")),))
        yield Rule(layers) if pattern.startswith("-:") else rule(layers, {**section, **changes})
    yield rule(_LINEAR, section)


def _fine_grained(section: Settings) -> Iterable[Rule]:
    """The FP8 and MXFP8 of DeepSeek, Qwen, Mistral and MiniMax."""
    block = section.get("weight_block_size") or ([1, 32] if section["quant_method"] == "mxfp8" else [WHOLE, WHOLE])
    weight = _format(E4M3, E8M0 if list(block) == [1, 32] else FP32, block, f"FP8 in blocks of {block}")
    calibrated = section.get("activation_scheme") == "static"
    activation = PRESETS["fp8_tensor"] if calibrated else weight
    if not calibrated and isinstance(weight, Format):
        activation = replace(weight, group_rows=1)
    yield Rule(_not_converted(section))
    if section.get("expert_dtype") == "fp4":
        yield Rule(_ROUTED_EXPERTS, PRESETS["mxfp4"], activation, calibrated)
    assumed = section["quant_method"] == "fp8" and "weight_block_size" not in section
    yield Rule(_LINEAR, weight, activation, calibrated, assumed)


def _gpt_oss(section: Settings) -> Iterable[Rule]:
    return Rule(_not_converted(section)), Rule(_ROUTED_EXPERTS, PRESETS["mxfp4"])


def _compressed_tensors(section: Settings) -> Iterable[Rule]:
    """Of the targets that include a layer, a name comes before a pattern, and a pattern before a class."""
    ignored = frozenset(section.get("ignore") or ())
    patterns = tuple(re.compile(entry[3:]) for entry in ignored if entry.startswith("re:"))
    yield Rule(Layers(ignored, patterns, ignored))
    by_name, by_pattern, by_class = [], {}, []
    for preset, group in (section.get("config_groups") or {}).items():
        if isinstance(group, list):
            targets, rule = frozenset(group), Rule(Layers(), f"the preset {preset}")
        else:
            targets, inputs = frozenset(group.get("targets") or ()), group.get("input_activations")
            calibrated = bool(inputs) and inputs.get("dynamic", False) in (False, "local")
            activation = _compressed_format(inputs) or _own_format(section.get("mxgen_activations", {}).get(preset))
            rule = Rule(Layers(), _compressed_format(group.get("weights")), activation, calibrated)
        by_name.append(replace(rule, layers=Layers(names=targets)))
        by_class.append(replace(rule, layers=Layers(classes=targets)))
        for target in targets:
            if target.startswith("re:"):
                by_pattern[target] = replace(rule, layers=Layers(patterns=(re.compile(target[3:]),)))
    yield from (*reversed(by_name), *(by_pattern[target] for target in sorted(by_pattern)), *reversed(by_class))


def _compressed_format(spec: Settings | None) -> Stated:
    if not spec:
        return None
    size, bits = spec.get("group_size"), spec.get("num_bits", 8)
    is_float = spec.get("type") == "float" and spec.get("symmetric", True)
    element = {8: E4M3, 6: E2M3, 4: E2M1}.get(bits) if is_float else None
    strategy = spec.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    groups = {"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "token": (1, WHOLE), "group": (1, size)}
    group = (groups | {"tensor_group": (1, size), "block": spec.get("block_structure")}).get(strategy)
    words = f"{spec.get('type', 'int')}{bits} by {strategy} {group or ''}".strip()
    if spec.get("type", "int") == "int" and strategy != "tensor_group":
        return _integers(bits, group, spec.get("symmetric", True), words)
    if strategy == "tensor_group" or (bits, size) == (4, 16):
        scale = E4M3
    else:
        scale = E8M0 if size == 32 and (bits < 8 or "uint8" in str(spec.get("scale_dtype"))) else FP32
    return _format(element, scale, group, words)


# The weights, the activations, and whether those are calibrated.
_MODELOPT_ALGORITHMS = {
    "FP8": ("fp8_tensor", "fp8_tensor", True),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8_row", "fp8_row", False),
    "FP8_PB_WO": ("fp8_128x128", None, False),
    "MXFP8": ("mxfp8", "mxfp8", False),
    "MXFP4": ("mxfp4", "mxfp4", False),
    "NVFP4": ("nvfp4", "nvfp4", True),
    "W4A16_MXFP4": ("mxfp4", None, False),
    "W4A16_NVFP4": ("nvfp4", None, False),
    "W4A8_MXFP4_FP8": ("mxfp4", "fp8_tensor", True),
    "W4A8_NVFP4_FP8": ("nvfp4", "fp8_tensor", True),
}


def _modelopt(section: Settings) -> Iterable[Rule]:
    yield Rule(_globs(section.get("ignore") or section.get("exclude_modules") or ()))
    if section.get("quant_algo") == "MIXED_PRECISION":
        layers: dict[tuple[str, int | None], list[str]] = {}
        for layer, settings in section["quantized_layers"].items():
            layers.setdefault((settings["quant_algo"], settings.get("group_size")), []).append(layer)
        yield from (_modelopt_rule(_globs(names), *algorithm) for algorithm, names in layers.items())
    elif section.get("quant_algo"):
        yield _modelopt_rule(_LINEAR, section["quant_algo"], section.get("group_size"))
    else:
        yield from _compressed_tensors(section)


def _modelopt_rule(layers: Layers, algorithm: str, group_size: int | None) -> Rule:
    if algorithm.upper() not in _MODELOPT_ALGORITHMS:
        return Rule(layers, algorithm)
    weight, activation, calibrated = _MODELOPT_ALGORITHMS[algorithm.upper()]
    if group_size and PRESETS[weight].group_k not in (WHOLE, group_size):
        return Rule(layers, f"{algorithm} in groups of {group_size}")
    return Rule(layers, PRESETS[weight], None if activation is None else PRESETS[activation], calibrated)


_QUARK_ELEMENTS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "fp6_e2m3": E2M3, "fp6_e3m2": E3M2, "fp4": E2M1}


def _quark(section: Settings) -> Iterable[Rule]:
    yield Rule(_globs(section.get("exclude") or ()))
    for pattern, settings in (section.get("layer_quant_config") or {}).items():
        yield _quark_rule(_globs([pattern]), settings)
    for name, settings in (section.get("layer_type_quant_config") or {}).items():
        yield _quark_rule(Layers(classes=frozenset({name})), settings)
    yield _quark_rule(_LINEAR, section.get("global_quant_config") or {})


def _quark_rule(layers: Layers, settings: Settings) -> Rule:
    weight, inputs = (_stages(settings.get(key)) for key in ("weight", "input_tensors"))
    calibrated = any(not stage.get("is_dynamic", True) for stage in inputs)
    return Rule(layers, _quark_format(weight, rows=(0,)), _quark_format(inputs, rows=(0, 1, -2)), calibrated)


def _stages(spec: Settings | list[Settings] | None) -> list[Settings]:
    return spec if isinstance(spec, list) else [spec] if spec else []


def _quark_format(stages: list[Settings], rows: tuple[int, ...]) -> Stated:
    """A second stage may quantise the first's scales. `rows` are the values of `ch_axis` that mean a scale a row."""
    if not stages:
        return None
    spec, *later = stages
    words = " then ".join(f"{stage.get('dtype')} {stage.get('qscheme')}" for stage in stages)
    scale = E8M0 if spec.get("scale_format") == "e8m0" or spec.get("dtype") == "mx" else FP32
    if later:
        if [(stage.get("dtype"), stage.get("is_scale_quant")) for stage in later] != [("fp8_e4m3", True)]:
            return words
        scale = E4M3
    axis = spec.get("ch_axis")
    group = {
        "per_tensor": (WHOLE, WHOLE),
        "per_channel": (1, WHOLE) if axis in rows else None,
        "per_group": (1, spec.get("group_size")) if axis in (-1, 1, None) else None,
        "per_block": spec.get("block_size"),
    }.get(spec.get("qscheme") or "per_group")
    element = _QUARK_ELEMENTS.get(spec.get("mx_element_dtype") or spec["dtype"])
    return _format(element, scale, group, f"{words} along axis {axis}")


def _mxgen(section: Settings) -> Iterable[Rule]:
    """What `save_pretrained` writes where no other layout will do."""
    for group in section.get("groups") or ():
        formats = _own_format(group["weight"]), _own_format(group["activation"])
        yield Rule(Layers(frozenset(group["layers"])), *formats, group["calibrated"])


def _own_format(name: str | None) -> Format | None:
    return None if name is None else get_format(name, "quantization_config")


_METHODS: dict[str, Callable[[Settings], Iterable[Rule]]] = {
    "awq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fine_grained,
    "gptq": _gptq,
    "mxfp8": _fine_grained,
    "mxfp4": _gpt_oss,
    "modelopt": _modelopt,
    "mxgen": _mxgen,
    "quark": _quark,
}
