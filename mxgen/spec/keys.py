"""The keys that each op takes. The parser accepts no others, and the schema is made from the same tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mxgen import epilogue
from mxgen.formats import (
    ALL_ELEMENTS,
    GROUPS,
    OUTPUTS,
    PRECISIONS,
    PRESETS,
    SCALE_LAYOUTS,
    SCALE_ROUNDINGS,
    SCALES,
    TABLE_SIZE,
    UNSCALED,
    WIDE,
)
from mxgen.targets import TARGETS

VERSION = 1
MAX_NAME = 100
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"
GROUPINGS = ("m", "n", "k")
PROLOGUES = ("none", "rmsnorm", "swiglu")
MAX_SIZE = 2**30
MAX_TILE = 999_999
MAX_CLUSTER = 16
FAMILY_NAMES = (
    *("wgmma", "wgmma_packed", "wgmma_decoded", "wgmma_shifted", "wgmma_reordered", "wgmma_summed", "wgmma_lookup"),
    *("tcgen05", "mma_scaled", "mma", "gemv"),
)

Values = dict[str, Any]
"""A piece of JSON Schema. It has the plain spelling of each value; the parser takes others too."""


@dataclass(frozen=True)
class Key:
    meaning: str
    values: Values


def _one_of(values: Iterable[object]) -> Values:
    return {"enum": list(values)}


def _either(*values: Values) -> Values:
    return {"anyOf": list(values)}


def _one_or_more(values: Values) -> Values:
    return _either(values, {"type": "array", "items": values, "minItems": 1})


def _integers(count: int, most: int) -> Values:
    return {"type": "array", "items": _range(1, most), "minItems": count, "maxItems": count}


def _range(least: int, most: int) -> Values:
    return {"type": "integer", "minimum": least, "maximum": most}


def _by_target(values: Values) -> Values:
    return _either(values, {"type": "object", "propertyNames": _one_of(TARGETS), "additionalProperties": values})


def mapping_of(keys: Mapping[str, Key]) -> Values:
    properties = {name: {"description": key.meaning, **key.values} for name, key in keys.items()}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _formats(names: Iterable[str]) -> Values:
    """These names, or `element_scale_group`."""
    parts = "_".join(f"({'|'.join(table)})" for table in (ALL_ELEMENTS, SCALES, GROUPS))
    return _either(_one_of(names), {"type": "string", "pattern": f"^({parts}|({'|'.join(PRESETS)}))(_zp)?$"})


_FLAG = {"type": "boolean"}
_VALUES = {"type": "array", "items": {"type": "number"}, "minItems": TABLE_SIZE, "maxItems": TABLE_SIZE}
_TABLE = mapping_of({"table": Key("The value of each 4-bit code.", _VALUES | {"uniqueItems": True})}) | {
    "required": ["table"]
}
_FORMAT = _formats([*PRESETS, *UNSCALED])
_GROUP_SIZES = [int(name) if name.isdigit() else name for name in GROUPS]
_GROUP_SIZES_AS_LISTS = [list(extent) for extent in GROUPS.values() if extent[0] > 1]

OPERAND_KEYS = {
    "format": Key("A named format, in place of dtype, scale_format and group_size.", _FORMAT),
    "dtype": Key("The type of the elements.", _either(_one_of([*ALL_ELEMENTS, *UNSCALED]), _TABLE)),
    "scale_format": Key("The type of the scales.", _one_of(SCALES)),
    "group_size": Key("The elements that share one scale.", _one_of([*_GROUP_SIZES, *_GROUP_SIZES_AS_LISTS])),
    "zero_point": Key("Each scale of an integer format has a uint8 zero point beside it.", _FLAG),
    "scale_layout": Key("How the scales lie in memory.", _one_of(SCALE_LAYOUTS)),
}

FAMILY_FREE_KEYS = {
    "family": Key("The way of running the matmul.", _one_of(FAMILY_NAMES)),
    "cluster": Key(
        "Blocks that share operands: along M and N, or in all.",
        _either(_integers(2, MAX_CLUSTER), _range(1, MAX_CLUSTER)),
    ),
    "split_k": Key("Blocks among which each tile's K is divided. A pass adds their sums.", _range(1, 64)),
    "stages": Key("K tiles that the pipeline holds in shared memory.", _range(2, 16)),
}
SCHEDULE_KEYS = FAMILY_FREE_KEYS | {
    "k_slices": Key("Groups of warps in a block that share each K tile.", _range(1, 16)),
    "n_slices": Key("In gemv, groups of warps that share the tile's N.", _range(1, 16)),
    "stream_k": Key("All blocks take equal runs of the last wave's tiles.", _FLAG),
    "swap_ab": Key("W is wgmma's 64-row operand.", _FLAG),
    "ping_pong": Key("Two consumers take tiles in turn.", _FLAG),
    "mma_sync": Key("The consumers multiply with mma.sync.", _FLAG),
    "one_product": Key("A promoted tile keeps one product in flight.", _FLAG),
    "overlap": Key("The matmul converts the later rows of its operands itself.", _FLAG),
    "decode_a": Key("In mma, a pass decodes A first.", _FLAG),
    "decode_w": Key("In mma, a pass decodes W first.", _FLAG),
}
"""Beside `family` and `cluster`, they are the fields of the families' configs."""

_AUTO = _one_of(["auto"])
_PINS = mapping_of({name: replace(key, values=_either(key.values, _AUTO)) for name, key in SCHEDULE_KEYS.items()})
_PINS["dependencies"] = {name: ["family"] for name in SCHEDULE_KEYS if name not in FAMILY_FREE_KEYS}
_OPERAND = _either(_FORMAT, mapping_of(OPERAND_KEYS))
_PRODUCT_KEYS = {
    "a": Key("The activations: a format, or keys that replace those at the top.", _OPERAND),
    "b": Key("The weights: a format, or keys that replace those at the top.", _OPERAND),
    "precision": Key("How much accuracy may be traded for speed.", _one_of(PRECISIONS)),
    "epilogue": Key(
        "A preset, or an expression such as gelu(y) + skip.", _either(_one_of(epilogue.PRESETS), {"type": "string"})
    ),
    "interleaved": Key("Gate and up are the even and odd columns, and not the halves.", _FLAG),
}

_MATMUL_KEYS = _PRODUCT_KEYS | {
    "out_dtype": Key("The type of the result.", _one_of(OUTPUTS)),
    "tile": Key("M, N and K of one block's tile.", _by_target(_either(_AUTO, _integers(3, MAX_TILE)))),
    "schedule": Key("Pins what the tile does not.", _by_target(_either(_AUTO, _PINS))),
    "n": Key("The rows of W, as a compile-time constant. The op refuses others.", _range(1, MAX_SIZE)),
    "k": Key("K, as a compile-time constant. The op refuses others.", _range(1, MAX_SIZE)),
    "batch_invariant": Key("A row gets the same bits in any batch.", _FLAG),
    "inputs": Key(
        "The kind of each tensor that the epilogue names.",
        {"type": "object", "additionalProperties": _one_of(epilogue.INPUT_KINDS), "maxProperties": epilogue.MAX_INPUTS},
    ),
    "out_format": Key("A format with scales for the result, in place of out_dtype.", _formats(PRESETS)),
    "out_scale_layout": Key("How the scales of out_format lie in memory.", _one_of(SCALE_LAYOUTS)),
}

_CAST_KEYS = {
    "format": replace(OPERAND_KEYS["format"], values=_formats(PRESETS)),
    "dtype": replace(OPERAND_KEYS["dtype"], values=_either(_one_of(ALL_ELEMENTS), _TABLE)),
}

OP_KEYS = {
    "gemm": _MATMUL_KEYS,
    "grouped_gemm": _MATMUL_KEYS | {"grouping": Key("The axis that the offsets cut.", _one_of(GROUPINGS))},
    "quantize": _CAST_KEYS
    | {
        "in_dtype": Key("The types that the cast takes.", _one_or_more(_one_of(WIDE))),
        "scale_rounding": Key("How e8m0 scales are rounded.", _one_of(SCALE_ROUNDINGS)),
        "scale_search": Key("Each group gets the scale with the least squared error among a few.", _FLAG),
        "prologue": Key("What runs before the cast, in the same kernel.", _one_of(PROLOGUES)),
    },
    "dequantize": _CAST_KEYS | {"out_dtype": Key("The type of the result.", _one_of(WIDE))},
    "moe": _PRODUCT_KEYS | {"out_dtype": Key("The type of the tokens and of the result.", _one_of(UNSCALED))},
}

COMMON_KEYS = {
    "version": Key("The version of these keys.", _one_of([VERSION])),
    "name": Key("Names the generated files.", {"type": "string", "pattern": f"^{NAME}$", "maxLength": MAX_NAME}),
    "op": Key("The operation.", _one_of(OP_KEYS)),
    "target": Key("The GPUs that mxgen build builds for.", _either(_one_of(["all"]), _one_or_more(_one_of(TARGETS)))),
    **OPERAND_KEYS,
}

DEFAULT_OP = "gemm"
KEYS = tuple(dict.fromkeys(key for keys in (COMMON_KEYS, *OP_KEYS.values()) for key in keys))


def json_schema() -> dict[str, Any]:
    """For editors. Rules that tie one key's value to another's are the parser's alone."""

    def rule(op: str) -> Values:
        is_this_op = {"properties": {"op": {"const": op}}, "required": [] if op == DEFAULT_OP else ["op"]}
        return {"if": is_this_op, "then": mapping_of(COMMON_KEYS | OP_KEYS[op])}

    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "mxgen spec",
        "type": "object",
        "properties": mapping_of(COMMON_KEYS)["properties"],
        "allOf": [rule(op) for op in OP_KEYS],
    }
