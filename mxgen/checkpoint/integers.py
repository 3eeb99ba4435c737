"""INT4 and INT8 weights as compressed-tensors, GPTQ and AWQ store them: in int32 words, with the low bits first."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, NoReturn

import torch

from mxgen.checkpoint.schemes import Schemes
from mxgen.errors import ArgumentError
from mxgen.formats import Format, IntegerType
from mxgen.ops.qtensor import QTensor
from mxgen.ops.storage import NUMBERS, WIDE_DTYPES

Tensors = Mapping[str, torch.Tensor]

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight neighbouring rows in their word
_PARTS = {
    "weight_packed": ("weight_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    "weight": ("weight_scale", "weight_zero_point", "weight_g_idx"),
    "qweight": ("scales", "qzeros", "g_idx"),
}


class Unpacked(NamedTuple):
    """Codes as mxgen holds them, and for each group its scale and perhaps the level that stands for zero."""

    data: torch.Tensor
    scale: torch.Tensor
    zero_point: torch.Tensor | None
    k: int


def integer_formats(schemes: Schemes) -> list[Format]:
    weights = (rule.weight for rule in schemes.rules)
    return [each for each in weights if isinstance(each, Format) and isinstance(each.element, IntegerType)]


def integer_layers(stored: Tensors, schemes: Schemes) -> Iterator[tuple[str, list[str]]]:
    """The start of each such layer's names, and the ends: first the codes', then the scales'. It takes a config."""
    for key in stored if integer_formats(schemes) else ():
        prefix = "".join(key.rpartition(".")[:2])
        if (codes := key.removeprefix(prefix)) in _PARTS and prefix + _PARTS[codes][0] in stored:
            if stored[key].dtype == (torch.int8 if codes == "weight" else torch.int32):
                yield prefix, [codes, *(part for part in _PARTS[codes] if prefix + part in stored)]
        elif key.endswith("act.scales"):
            raise ArgumentError(f"{key}: got scales that AWQ applies after an activation, expected none at run time")


def read_integers(stored: Tensors, name: str, ends: list[str], schemes: Schemes) -> QTensor:
    """Tensors show neither the bits nor the groups for sure, so the weight must fit a format of the config's."""
    parts = {end: stored[name.removesuffix("weight") + end] for end in ends}
    stated = schemes.rule_for(name.removesuffix(".weight")).weight
    # Rules may go by a module's class, or by a name that was changed on saving.
    for format in sorted(integer_formats(schemes), key=lambda each: each != stated):
        read = _awq if schemes.packing == "awq" else _gptq if ends[0] == "qweight" else _compressed_tensors
        if (found := read(parts, format, schemes.packing)) is not None and _fits(found, format):
            _check_order(name, parts, format, found.k)
            format = replace(format, scale=NUMBERS[found.scale.dtype], zero_point=found.zero_point is not None)
            return QTensor(found.data, found.scale.contiguous(), format, k=found.k, zero_point=found.zero_point)
    _refuse(name, parts, stated)


def _fits(found: Unpacked, format: Format) -> bool:
    shape = format.scale_shape(found.data.shape[0], found.k)
    if found.zero_point is None:
        zero_point_fits = not format.zero_point
    else:
        zero_point_fits = found.zero_point.shape == shape and format.takes_zero_point
    return zero_point_fits and found.scale.dtype in WIDE_DTYPES and found.scale.shape == shape


def _refuse(name: str, parts: Tensors, stated: Format | str | None) -> NoReturn:
    got = ", ".join(f"{end} of {part.dtype} {tuple(part.shape)}" for end, part in parts.items())
    expected = "a dense weight" if stated is None else stated if isinstance(stated, str) else _described(stated)
    raise ArgumentError(f"{name}: got {got}, expected {expected} as the config says, in one of mxgen's formats")


def _described(format: Format) -> str:
    return f"{format.element.name} with a scale{' and a zero point' * format.zero_point} for each {format.group}"


def _check_order(name: str, parts: Tensors, format: Format, k: int) -> None:
    groups = parts.get("g_idx", parts.get("weight_g_idx"))
    if groups is not None and not torch.equal(groups.long(), torch.arange(k) // (format.group_k or k)):
        raise ArgumentError(
            f"{name}: got a g_idx that reorders the groups, as desc_act or actorder='group' gives, "
            "expected groups of neighbouring columns"
        )


def _compressed_tensors(parts: Tensors, format: Format, _: str | None) -> Unpacked | None:
    bits, scale, zeros = format.element.bits, parts["weight_scale"], parts.get("weight_zero_point")
    scale = scale.reshape(1, 1) if scale.numel() == 1 else scale
    if (codes := parts.get("weight")) is not None:  # signed, one to a byte
        if bits != 8 or codes.dim() != 2 or (zeros is not None and zeros.dtype != torch.int8):
            return None
        zeros = None if zeros is None else zeros.view(torch.uint8) ^ 0x80
        return Unpacked(codes, scale, _unless_middle(zeros, format), codes.shape[1])
    words, shape = parts["weight_packed"], parts.get("weight_shape")
    if words.dim() != 2 or shape is None or shape.shape != (2,):
        return None
    rows, k = shape.tolist()
    if words.shape != (rows, -(-k * bits // 32)) or (
        zeros is not None and (zeros.dtype, zeros.dim()) != (words.dtype, 2)
    ):
        return None
    zeros = None if zeros is None else _levels(zeros.T, bits)[:, :rows].T
    return Unpacked(_codes(words, format)[:, : format.element.bytes_for(k)], scale, _unless_middle(zeros, format), k)


def _gptq(parts: Tensors, format: Format, packing: str | None) -> Unpacked | None:
    """Words run along K for codes, and along N for zero points."""
    bits, words, zeros = format.element.bits, parts["qweight"], parts.get("qzeros")
    if packing is None or words.dim() != 2 or zeros is None or (zeros.dtype, zeros.dim()) != (words.dtype, 2):
        return None
    if packing == "gptq":  # its first version takes one from each zero point, a word at a time
        zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
    zeros = _unless_middle(_levels(zeros, bits).T, format)
    return Unpacked(_codes(words.T, format), parts["scales"].t(), zeros, words.shape[0] * 32 // bits)


def _awq(parts: Tensors, format: Format, _: str | None) -> Unpacked | None:
    """Words run along N."""
    words, zeros = parts.get("qweight"), parts.get("qzeros")
    if (
        words is None
        or zeros is None
        or (words.dim(), zeros.dim(), zeros.dtype) != (2, 2, words.dtype)
        or len(words) % 2
    ):
        return None
    levels, zeros = (_levels(each, 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1) for each in (words, zeros))
    data = (levels[0::2] | levels[1::2] << 4).T.contiguous()
    return Unpacked(data, parts["scales"].t(), _unless_middle(zeros.T, format), len(words))


def _levels(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The unsigned fields of each row of words, one to a byte."""
    data = _viewed(words, torch.uint8)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def _codes(words: torch.Tensor, format: Format) -> torch.Tensor:
    assert isinstance(format.element, IntegerType)
    data = _viewed(words, torch.uint8)
    return data ^ flipped if (flipped := format.element.flipped_bits) else data


def _unless_middle(zeros: torch.Tensor | None, format: Format) -> torch.Tensor | None:
    """Symmetric weights may come with zero points that say nothing."""
    assert isinstance(format.element, IntegerType)
    if zeros is None or (not format.zero_point and (zeros == format.element.middle).all()):
        return None
    return zeros.contiguous()


def compressed_tensors_words(weight: QTensor, format: Format) -> dict[str, torch.Tensor]:
    """The other way: the codes, the shape and any zero points of a matrix, as compressed-tensors packs them."""
    parts = {"weight_packed": _words(_codes(weight.data, format)), "weight_shape": torch.tensor(weight.shape)}
    if weight.zero_point is not None:
        levels = torch.nn.functional.pad(weight.zero_point.T, (0, weight.shape[0] % 2))
        data = levels if format.element.bits == 8 else levels[:, 0::2] | levels[:, 1::2] << 4
        parts["weight_zero_point"] = _words(data[:, : format.element.bytes_for(weight.shape[0])]).T
    return parts


def _words(data: torch.Tensor) -> torch.Tensor:
    return _viewed(torch.nn.functional.pad(data, (0, -data.shape[1] % 4)), torch.int32)


def _viewed(matrix: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The bytes of each row in another type. A single row or column counts as contiguous whatever its strides."""
    return matrix.contiguous().view(-1).view(dtype).view(len(matrix), -1)
