"""A matmul spec's keys for what follows the product."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from mxgen import epilogue
from mxgen.epilogue import INPUT_KINDS, MAX_INPUTS, InputKind
from mxgen.epilogue.parse import ExpressionError, InputNameError
from mxgen.errors import ArgumentError, SpecError
from mxgen.formats import FP32, PRESETS, SCALE_LAYOUTS
from mxgen.spec.model import OperandSpec, Spec
from mxgen.spec.values import Field


def with_epilogue_keys(spec: Spec, fields: Mapping[str, Field]) -> Spec:
    if field := fields.get("epilogue"):
        spec = _with_expression(spec, field, fields.get("inputs"))
    elif (field := fields.get("inputs")) and _declared(field):
        raise SpecError(f"{field.exact_origin()}: got inputs, expected them only with an epilogue")
    if (field := fields.get("interleaved")) and field.flag():
        if not spec.gated:
            raise field.error("false unless the epilogue uses gate and up", exact=True)
        spec = replace(spec, interleaved=True)
    return _with_result(spec, fields)


def _declared(field: Field) -> dict[str, tuple[InputKind, Field]]:
    """Each input's kind, and its name as a field."""
    pairs = field.node.pairs
    if pairs is None:
        if field.node.text == "":
            return {}
        raise field.error(f"a mapping from each name to one of {', '.join(INPUT_KINDS)}", exact=True)
    if len(pairs) > MAX_INPUTS:
        raise SpecError(f"{field.exact_origin()}: got {len(pairs)}, expected at most {MAX_INPUTS}")
    declared: dict[str, tuple[InputKind, Field]] = {}
    for key, value in pairs:
        name, kind = Field(field.key, key), Field(field.key, value)
        if key.text in declared:
            raise name.error("each name only once", exact=True)
        if kind.word not in INPUT_KINDS:
            raise kind.error(f"one of {', '.join(INPUT_KINDS)}", INPUT_KINDS, exact=True)
        declared[key.text or ""] = kind.choice(INPUT_KINDS), name
    return declared


def _with_expression(spec: Spec, field: Field, inputs: Field | None) -> Spec:
    if not field.node.text:
        raise field.error(f"one of {', '.join(epilogue.PRESETS)}, or an expression such as gelu(y) + skip", exact=True)
    text = field.spelled(epilogue.PRESETS) or field.single_spaced()
    declared = _declared(inputs) if inputs else {}
    try:
        expression = epilogue.parse(text, declared)
    except ExpressionError as error:
        raise SpecError(f"{field.exact_origin(error.offset)}: {error.unplaced}") from None
    except InputNameError as error:
        raise SpecError(declared[error.name][1].exact_origin() + str(error).removeprefix("inputs")) from None
    except ArgumentError as error:
        raise SpecError(field.exact_origin() + str(error).removeprefix("epilogue")) from None
    if expression.gated and spec.grouping == "n":
        raise SpecError(f"{field.exact_origin()}: got gate and up, expected y alone with grouping n")
    kinds = tuple((name, declared[name][0]) for name in expression.inputs)
    return replace(spec, epilogue=text, epilogue_inputs=kinds)


def _with_result(spec: Spec, fields: Mapping[str, Field]) -> Spec:
    field, layout_field = fields.get("out_format"), fields.get("out_scale_layout")
    layout = layout_field.choice(SCALE_LAYOUTS) if layout_field else "plain"
    if field is None:
        if layout_field and layout != "plain":
            raise layout_field.error("it only with out_format", exact=True)
        return spec
    format = field.spelled_format()
    if format is None or format.scale is None:
        others = "or another as element_scale_group; out_dtype takes the types with no scales"
        raise field.error(f"one of {', '.join(PRESETS)}, {others}", PRESETS, exact=True)
    if format.zero_point:
        raise field.error("a format with no zero points; op quantize makes those", exact=True)
    if "out_dtype" in fields:
        raise fields["out_dtype"].error("no out_dtype with out_format, which casts the fp32 values", exact=True)
    if layout_field and layout == "swizzled" and not format.can_swizzle:
        reason = "the swizzle is for e8m0 or e4m3 scales in groups of 16 to 256"
        raise layout_field.error(f"plain for {format.name}: {reason}", exact=True)
    return replace(spec, out=FP32, quantized=OperandSpec(format, layout))
