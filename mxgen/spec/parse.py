"""One document to one `Spec`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mxgen.errors import SpecError
from mxgen.formats import (
    ALL_ELEMENTS,
    BF16,
    E8M0,
    MOE_ROW_FORMATS,
    OUTPUTS,
    PRECISIONS,
    PRESETS,
    SCALE_LAYOUTS,
    SCALE_ROUNDINGS,
    SCALES,
    UNSCALED,
    WIDE,
    ZERO_POINT_FORMATS,
    Format,
)
from mxgen.spec.document import Node
from mxgen.spec.epilogue import with_epilogue_keys
from mxgen.spec.keys import (
    COMMON_KEYS,
    DEFAULT_OP,
    GROUPINGS,
    KEYS,
    MAX_NAME,
    NAME,
    OP_KEYS,
    OPERAND_KEYS,
    PROLOGUES,
    VERSION,
)
from mxgen.spec.model import OperandSpec, Spec
from mxgen.spec.schedule import with_steering_keys
from mxgen.spec.values import Field

Fields = Mapping[str, Field]
Parts = dict[str, tuple[Any, Field]]
"""An operand's dtype, scale_format, group_size and scale_layout, each with the field that gave it."""


def parse(document: Node, stem: str | None = None) -> Spec:
    """`stem` is that of the spec's file, if it has one."""
    fields = Field("", document).fields(KEYS)
    if "version" in fields and fields["version"].integers() != (VERSION,):
        raise fields["version"].error(f"{VERSION}; a later version needs a newer mxgen")
    op = fields["op"].choice(OP_KEYS) if "op" in fields else DEFAULT_OP
    for key, field in fields.items():
        if key not in COMMON_KEYS and key not in OP_KEYS[op]:
            users = " or ".join(name for name, keys in OP_KEYS.items() if key in keys)
            raise SpecError(f"{field.origin}: this key is for op {users}, but the op is {op}")

    shared = _parts(fields)
    # A moe makes the scales of `a` itself, so a layout at the top is that of its weights.
    for_a = {key: part for key, part in shared.items() if op != "moe" or key != "scale_layout"}
    a, b = (
        _operand(parts, fields.get(side), document, side if fields.keys() & {"a", "b"} else "")
        for side, parts in (("a", for_a), ("b", shared))
    )
    name = _name(fields.get("name"), stem or f"{op}_{b.format.label}")
    targets = fields["target"].targets() if "target" in fields else ()
    spec = Spec(name, op, a, b, targets, origin=document.where)
    if spec.is_matmul:
        return with_steering_keys(with_epilogue_keys(_with_matmul_keys(spec, fields), fields), fields)
    if op == "moe":
        return with_epilogue_keys(_with_moe_keys(spec, fields), fields)
    if a.format.scale is None:
        raise shared["dtype"][1].error(f"a format with scales for op {op}; in_dtype or out_dtype is the wide side")
    if op == "quantize":
        return _with_quantize_keys(spec, fields)
    return replace(spec, out=fields["out_dtype"].number(WIDE)) if "out_dtype" in fields else spec


def _name(field: Field | None, default: str) -> str:
    """It becomes part of a file's name and of a comment, so it holds nothing that could leave either."""
    if field is None:
        return re.sub(r"^\W|[^\w.-]", "_", default, flags=re.ASCII)[:MAX_NAME]
    name = field.node.text or ""
    if len(name) > MAX_NAME or not re.fullmatch(NAME, name):
        raise field.error(f"up to {MAX_NAME} of A-Z, a-z, 0-9, '_', '-' and '.', not starting with '-' or '.'")
    return name


def _parts(fields: Fields) -> Parts:
    parts: Parts = {}
    if preset := fields.get("format"):
        format = preset.format()
        parts["dtype"] = format.element, preset
        if format.scale:
            parts["scale_format"] = format.scale, preset
            parts["group_size"] = (format.group_rows, format.group_k), preset
        if format.zero_point:
            parts["zero_point"] = True, preset
    readers = {
        "dtype": Field.element,
        "scale_format": lambda field: field.number(SCALES),
        "group_size": Field.group,
        "zero_point": Field.flag,
        "scale_layout": lambda field: field.choice(SCALE_LAYOUTS),
    }
    for key, read in readers.items():
        if field := fields.get(key):
            value = read(field)
            if key in parts and parts[key][0] != value:
                raise field.error(f"what format {parts[key][1].node.shown()} has; leave out one of the two keys")
            parts[key] = value, field
    if "dtype" in parts and parts["dtype"][0].name in UNSCALED:
        for key in ("scale_format", "group_size"):
            if key in parts:
                raise parts[key][1].error(f"no {key}, since {parts['dtype'][0].name} has no scales")
    return parts


def _operand(shared: Parts, own: Field | None, document: Node, side: str) -> OperandSpec:
    """The keys under `a` or `b` replace those at the top. `a: mxfp8` is short for `a: {format: mxfp8}`."""
    own_parts: Parts = {}
    if own is not None:
        own_parts = _parts({"format": own} if own.node.text is not None else own.fields(tuple(OPERAND_KEYS)))
    parts = shared | own_parts
    zero_point, zero_field = parts.get("zero_point", (False, None))
    origin = Field(side, own.node if own else document).origin
    if "dtype" not in parts:
        raise SpecError(
            f"{origin}: no format, expected format ({', '.join(PRESETS)}), or dtype, scale_format and group_size"
        )
    element = parts["dtype"][0]
    layout, layout_field = parts.get("scale_layout", ("plain", None))
    if element.name in UNSCALED:
        if layout == "swizzled" and layout_field and ("scale_layout" in own_parts or not side):
            raise layout_field.error(f"no scale_layout, since {element.name} has no scales")
        if "dtype" not in own_parts and own_parts.keys() & {"scale_format", "group_size"}:
            raise SpecError(f"{origin}: {element.name} has no scales, expected a dtype of {', '.join(ALL_ELEMENTS)}")
        if zero_point and zero_field and ("zero_point" in own_parts or not side):
            raise zero_field.error(f"false for {element.name}: zero points are for {ZERO_POINT_FORMATS}")
        return OperandSpec(Format(element))
    for key, values in (
        ("scale_format", ", ".join(SCALES)),
        ("group_size", "16, 32, 64, 128, 256, [128, 128], row, tensor"),
    ):
        if key not in parts:
            raise SpecError(f"{parts['dtype'][1].origin}: {element.name} needs the key {key} too, one of {values}")
    format = Format(element, parts["scale_format"][0], *parts["group_size"][0])
    if zero_point and zero_field and not format.takes_zero_point:
        raise zero_field.error(f"false for {format.name}: zero points are for {ZERO_POINT_FORMATS}")
    format = replace(format, zero_point=zero_point)
    if layout == "swizzled" and layout_field and not format.can_swizzle:
        raise layout_field.error(
            f"plain for {format.name}: the swizzle is for e8m0 or e4m3 scales in groups of 16 to 256"
        )
    return OperandSpec(format, layout)


def _with_matmul_keys(spec: Spec, fields: Fields) -> Spec:
    unscaled = (UNSCALED[operand.format_name] for operand in (spec.a, spec.b) if operand.format.scale is None)
    spec = replace(spec, out=fields["out_dtype"].number(OUTPUTS) if "out_dtype" in fields else next(unscaled, BF16))
    if field := fields.get("precision"):
        spec = replace(spec, precision=field.choice(PRECISIONS))
    if field := fields.get("batch_invariant"):
        spec = replace(spec, batch_invariant=field.flag())
    if spec.op == "grouped_gemm":
        grouping: Any = fields["grouping"].choice(GROUPINGS) if "grouping" in fields else "m"
        spec = replace(spec, grouping=grouping)
    return spec


def _with_moe_keys(spec: Spec, fields: Fields) -> Spec:
    if spec.a.swizzled:
        raise SpecError(f"{fields['a'].origin}: got swizzled scales, expected no scale_layout: op moe casts a itself")
    if spec.activation and not spec.activation.suits_moe_rows:
        origin = fields["a"].origin if "a" in fields else f"{spec.origin}: a"
        raise SpecError(f"{origin}: got {spec.a.format_name}, expected bf16 or fp16 for op moe, or {MOE_ROW_FORMATS}")
    spec = replace(_with_matmul_keys(spec, fields), epilogue="swiglu")
    tokens = UNSCALED if spec.activation else {spec.a.format.name: spec.a.format.element}
    if (field := fields.get("out_dtype")) and spec.out.name not in tokens:
        raise field.error(f"{' or '.join(tokens)}: the result of op moe has the type of its tokens")
    return spec


def _with_quantize_keys(spec: Spec, fields: Fields) -> Spec:
    spec = replace(spec, inputs=fields["in_dtype"].wide_numbers() if "in_dtype" in fields else tuple(WIDE.values()))
    if spec.a.format.scale == E8M0:
        field = fields.get("scale_rounding")
        spec = replace(spec, scale_rounding=field.choice(SCALE_ROUNDINGS) if field else "floor")
    elif field := fields.get("scale_rounding"):
        raise field.error(f"no scale_rounding for {spec.a.format.name}: only e8m0 scales have a choice")
    if field := fields.get("prologue"):
        prologue = field.choice(PROLOGUES)
        spec = replace(spec, prologue=None if prologue == "none" else prologue)
    if (field := fields.get("scale_search")) and field.flag():
        if spec.prologue or not spec.a.format.search_factors:
            raise field.error("false: the search is for groups of 16 to 256 in a row, with no zero point or prologue")
        spec = replace(spec, scale_search=True)
    return spec
