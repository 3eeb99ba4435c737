"""What a checkpoint's config says that its tensors cannot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from mxgen.checkpoint.schemes import Schemes, check_untransformed, has_known_method, read_schemes
from mxgen.checkpoint.shards import read_json
from mxgen.errors import ArgumentError
from mxgen.formats import E2M1, E2M3, E3M2, Format, Number

FP6 = {number.name: number for number in (E2M3, E3M2)}


@dataclass(frozen=True)
class QuantizationConfig:
    """Each layer's scheme if the config's method is known, and what holds for all layers whatever the method."""

    schemes: Schemes = field(default_factory=Schemes)
    fp6: frozenset[Number] = frozenset()  # the FP6 elements that weights may have
    types: frozenset[str] = frozenset()  # the weights' types in the publisher's words, such as "fp4" or "int4"
    group_sizes: frozenset[int] = frozenset()
    calibrated: bool = False  # every scheme stores a scale for its inputs
    multipliers: Mapping[str, float] = field(default_factory=dict)  # what `save_pretrained` made some divisors from

    def multiplier(self, key: str, divisor: torch.Tensor) -> torch.Tensor:
        """For a global scale that is stored as `divisor`. Two divisions can change the last bit."""
        exact = torch.full_like(divisor, self.multipliers.get(key, torch.nan))
        return torch.where(1 / exact == divisor, exact, 1 / divisor)

    def check(self, name: str, format: Format, k: int) -> None:
        """Refuses a weight whose tensors fit `format` although the config describes something else."""
        if format.element == E2M1 and self.types & {"int4", "uint4"} and not self.types & {"fp4", "float4"}:
            raise ArgumentError(f"{name}: got 4-bit integers according to config.json, expected FP4")
        # With K = 192, groups of 96 and ragged groups of 128 both have two scales in a row.
        ragged = format.group_rows == 1 and 0 < format.group_k < k and k % format.group_k
        if ragged and self.group_sizes and format.group_k not in self.group_sizes:
            sizes = " or ".join(map(str, sorted(self.group_sizes)))
            raise ArgumentError(f"{name}: got groups of {sizes} according to config.json, expected {format.group_k}")


def find_section(folder: Path) -> dict[str, Any] | None:
    """The `quantization_config` of the checkpoint in `folder`, whichever file has it, or None for a dense one."""
    file, sections = _find_sections(folder)
    if len(sections) > 1:
        raise ArgumentError(f"{file}: got {len(sections)} different quantization_configs, expected one for the model")
    return sections[0] if sections else None


def read_config(folder: Path, fp6: str | None) -> QuantizationConfig:
    """`folder` need not hold a config. `fp6` is the caller's word on the FP6 element."""
    if fp6 not in (None, *FP6):
        raise ArgumentError(f"fp6: got {fp6!r}, expected 'e2m3', 'e3m2' or None")
    return config_from(*_find_sections(folder), fp6)


def config_from(file: Path, sections: list[dict[str, Any]], fp6: str | None = None) -> QuantizationConfig:
    """From `quantization_config`s that are already read. Errors name `file`."""
    for section in sections:
        _check_section(file, section)
    schemes = [scheme for section in sections for scheme in _schemes(section)]
    weights = [spec for scheme in schemes for spec in _weight_specs(scheme)]
    types = frozenset(map(_type_of, weights))
    elements = [name for name in FP6 if f"fp6_{name}" in types]
    if fp6 is not None and elements and fp6 not in elements:
        raise ArgumentError(f"fp6: got {fp6!r}, expected {elements[0]!r} as {file} says, or None")
    return QuantizationConfig(
        schemes=read_schemes(sections[0]) if len(sections) == 1 and has_known_method(sections[0]) else Schemes(),
        fp6=frozenset(FP6[name] for name in (elements if fp6 is None else [fp6])),
        types=types,
        group_sizes=frozenset(size for spec in weights if isinstance(size := spec.get("group_size"), int) and size > 0),
        calibrated=bool(schemes) and all(map(_is_calibrated, schemes)),
        multipliers=sections[0].get("mxgen_multipliers", {}) if sections else {},
    )


def _find_sections(folder: Path) -> tuple[Path, list[dict[str, Any]]]:
    for name, read in _FILES.items():
        found = list(read(folder / name)) if (folder / name).is_file() else []
        if found:
            return folder / name, [section for n, section in enumerate(found) if section not in found[:n]]
    return folder / "config.json", []


def _sections(file: Path, config: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for key, value in config.items():
        if key == "quantization_config" and value:
            if not isinstance(value, dict):
                raise ArgumentError(f"{file}: got the quantization_config {value!r}, expected a JSON object")
            if "quant_library" in value:  # some versions of ModelOpt
                value = {"quant_method": value["quant_library"]} | value
            # DeepSeek-V4 keeps this one setting outside.
            yield {"expert_dtype": config["expert_dtype"]} | value if "expert_dtype" in config else value
        elif isinstance(value, dict):  # a multimodal model has a config for each part
            yield from _sections(file, value)


def _transformers_sections(file: Path) -> Iterator[dict[str, Any]]:
    return _sections(file, read_json(file))


def _modelopt_sections(file: Path) -> Iterator[dict[str, Any]]:
    if isinstance(settings := read_json(file).get("quantization"), dict):
        yield settings | {"quant_method": "modelopt"}


def _mistral_sections(file: Path) -> Iterator[dict[str, Any]]:
    """Mistral's own settings, in the words of its checkpoints for transformers."""
    try:
        config = read_json(file)
    except ArgumentError:  # other programs use this file name too
        return
    yield from _sections(file, config)
    if isinstance(settings := config.get("quantization"), dict) and "qformat_weight" in settings:
        if (element := settings["qformat_weight"]) != "fp8_e4m3":
            raise ArgumentError(f"{file}: got the qformat_weight {element!r}, expected 'fp8_e4m3'")
        static = settings.get("qscheme_act") in ("TENSOR", None) and not settings.get("qdynamic_act")
        section: dict[str, Any] = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
        if settings.get("qscheme_weight") == "BLOCK":
            section["weight_block_size"] = [settings.get("block_size_out"), settings.get("block_size_in")]
        yield section


_FILES = {
    "config.json": _transformers_sections,
    "hf_quant_config.json": _modelopt_sections,
    "params.json": _mistral_sections,
}


def _check_section(file: Path, section: dict[str, Any]) -> None:
    check_untransformed(section, file)
    for block in (part.get(key) for part in _parts(section) for key in ("weight_block_size", "block_structure")):
        if block not in (None, [128, 128], [1, 128], [1, 32]):
            raise ArgumentError(f"{file}: got weights in blocks of {block}, expected [128, 128], [1, 128] or [1, 32]")


def _parts(settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`settings` and every object inside it, but for those about activations."""
    yield settings
    for key, value in settings.items():
        if isinstance(value, dict) and not key.endswith("_activations"):
            yield from _parts(value)


def _schemes(section: dict[str, Any]) -> Iterator[dict[str, Any]]:
    return (part for part in _parts(section) if _weight_specs(part))


def _weight_specs(scheme: dict[str, Any]) -> list[dict[str, Any]]:
    """compressed-tensors and ModelOpt say "weights". Quark says "weight", and may list several stages."""
    stages = scheme.get("weights") or scheme.get("weight")
    return [stage for stage in (stages if isinstance(stages, list) else [stages]) if isinstance(stage, dict)]


def _type_of(spec: dict[str, Any]) -> str:
    return str(spec.get("mx_element_dtype") or spec.get("dtype") or f"{spec.get('type')}{spec.get('num_bits')}")


def _is_calibrated(scheme: dict[str, Any]) -> bool:
    inputs = scheme.get("input_activations")
    return isinstance(inputs, dict) and inputs.get("dynamic") in (False, "local")  # local: only the groups' scales
