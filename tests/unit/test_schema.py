"""The JSON Schema and the parser agree."""

import contextlib
import re
from pathlib import Path

import pytest
import yaml

from mxgen import SpecError, resources
from mxgen.spec import load_spec
from mxgen.spec.keys import COMMON_KEYS, OP_KEYS, json_schema

jsonschema = pytest.importorskip("jsonschema")

ROOT = Path(__file__).parents[2]
VALIDATOR = jsonschema.Draft7Validator(json_schema())


def test_it_is_a_schema():
    VALIDATOR.check_schema(json_schema())


def test_it_takes_every_shipped_spec_and_every_example():
    texts = [path.read_text(encoding="utf-8") for path in (*resources.SPECS.iterdir(), *ROOT.glob("examples/*.yaml"))]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        texts += re.findall(r"(?ms)^```yaml\n(.*?)^```", page.read_text(encoding="utf-8"))
    assert len(texts) > 40
    for document in (document for text in texts for document in yaml.safe_load_all(text)):
        VALIDATOR.validate(document)


@pytest.mark.parametrize(
    "wrong",
    [
        {"formt": "mxfp8"},
        {"format": "mxfp9"},
        {"op": "conv"},
        {"grouping": "m"},
        {"op": "quantize", "tile": [128, 128, 128]},
        {"op": "dequantize", "out_dtype": "e4m3"},
        {"op": "moe", "out_dtype": "fp32"},
        {"a": {"precision": "fast"}},
        {"tile": [128, 128]},
        {"tile": {"sm_75": [128, 128, 128]}},
        {"target": ["sm_90", "sm_75"]},
        {"name": "../up"},
        {"epilogue": "y + c", "inputs": {"c": "vector"}},
        {"out_format": "bf16"},
        {"n": 0},
        {"tile": [10**6, 128, 128]},
        {"schedule": {"cluster": 17}},
        {"schedule": {"cluster": [17, 1]}},
        {"schedule": {"stages": 1}},
        {"schedule": {"sm_90": {"stream_k": True}}},
    ],
    ids=str,
)
def test_both_refuse(wrong):
    document = {"format": "mxfp8"} | wrong
    assert not VALIDATOR.is_valid(document)
    with pytest.raises(SpecError):
        load_spec(document)


def offered(values):
    """What an editor would complete."""
    yield from values.get("enum", [True, False] if values.get("type") == "boolean" else ())
    for each in values.get("anyOf", ()):
        yield from offered(each)
    for name, each in values.get("properties", {}).items():
        needed = {key: next(offered(values["properties"][key])) for key in values.get("dependencies", {}).get(name, ())}
        yield from (needed | {name: value} for value in offered(each))


# Some values need others beside them.
SETTINGS = (
    {},
    {"dtype": "e4m3", "scale_format": "e8m0", "group_size": 32},
    {"format": "mxfp8", "epilogue": "swiglu", "out_format": "mxfp8"},
    {"format": "mxfp8", "epilogue": "swiglu"},
    {"a": "bf16", "b": "mxfp8"},
    {"format": "int4_g32"},
    {"format": "int4_g32", "a": "bf16"},
)


def parses(document):
    with contextlib.suppress(SpecError):
        return load_spec(document)


@pytest.mark.parametrize("op", OP_KEYS)
def test_the_parser_takes_every_value_that_is_offered(op):
    refused = [
        (name, value)
        for name, key in (COMMON_KEYS | OP_KEYS[op]).items()
        for value in offered(key.values)
        if not any(parses({"op": op} | setting | {name: value}) for setting in SETTINGS)
    ]
    # A moe casts a itself, and not to every format.
    uncast = [*(names := ("int4_g128", "int4_g32", "nf4")), *({"format": name} for name in names)]
    uncast += [{"dtype": "int4"}, {"dtype": "nf4"}, {"zero_point": True}, {"scale_layout": "swizzled"}]
    assert refused == [("a", value) for value in uncast] * (op == "moe")
