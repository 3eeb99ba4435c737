"""The parser of epilogues: what it accepts, and where it points when it does not."""

import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mxgen import ArgumentError, ArgumentTypeError
from mxgen.epilogue import PRESETS, Step, parse


def refusal(text, inputs=()):
    with warnings.catch_warnings(), pytest.raises(ArgumentError) as caught:
        warnings.simplefilter("error")
        parse(text, inputs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("gelu(y) + skp", "skp", "unknown name 'skp' (did you mean 'skip'?)"),
        ("swigl", "swigl", "did you mean 'swiglu'"),
        ("1 + gleu(y)", "gleu", "unknown function 'gleu' (did you mean 'gelu'?)"),
        ("y + min(y)", "min(y)", "1 arguments for min"),
        ("y * relu", "relu", "a call such as relu(...)"),
        ("swiglu + skip", "swiglu", "written out: silu(gate) * up"),
        ("y + * 2", "*", "bad syntax"),
        ("2 * (y + 1", "(", "bad syntax"),
        ("1 + y ** 2", "y ** 2", "+ - * /"),
        ("1 + y // 2", "y // 2", "+ - * /"),
        ("1 + y.real", "y.real", "+ - * /"),
        ("1 + math.exp(y)", "math.exp(y)", "+ - * /"),
        ("clamp(y, min=0)", "=", "the character '='"),
        ("y[0]", "[", "the character '['"),
        ("1 + (y if y else 2)", "y if y else 2", "+ - * /"),
        ("y + 1if y else 2", "if", "+ - * /"),
        ("y.1if", "if", "+ - * /"),
        ("y and skip", "y and skip", "+ - * /"),
        ("y + True", "True", "numbers"),
        ("y + -False", "False", "numbers"),
        ("y + 2j", "2j", "numbers"),
        ("max(*y, 1)", "*y", "numbers"),
        ("y * 1e39", "1e39", "fp32's range"),
        ("y * -" + "9" * 400, "-" + "9" * 400, "fp32's range"),
        ("y × 2", "×", "the character '×'"),
        ("ｙ + 1", "ｙ", "the character"),
        ("y + \0", "?", "the character"),
        ("y * gate", "gate", "either y, or gate and up"),
        ("skip + 1", "skip + 1", "no use of the product"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_fault_is_pointed_at(text, place, words):
    message, shown, pointer = refusal(text, ["skip"]).split("\n")
    start = pointer.index("^")
    assert shown[start : len(pointer)] == place and f"at column {start - 1}," in message and words in message


@pytest.mark.parametrize(
    "text",
    ["-" * 499 + "y", "y" + "+y" * 249, "(" * 249 + "y" + ")" * 249, "-(" * 166 + "y" + ")" * 166, "(" * 500, ""],
    ids=lambda text: text[:6],
)
def test_deep_nesting_is_an_ordinary_error(text):
    assert "^" in refusal(text)


def test_the_limits():
    assert parse("+" * 499 + "y") == parse("(" * 100 + "y" + ")" * 100) == parse(" " * 999 + "y\n")
    assert "501 characters, expected at most 500" in refusal("+" * 500 + "y")
    assert parse("abs(" * 32 + "y" + ")" * 32) and parse("y" + "+1" * 32)
    for text in ("abs(" * 33 + "y" + ")" * 33, "(y" + "+1" * 16 + ") * (y" + "+2" * 16 + ")"):
        assert "operation number 33" in refusal(text)
    assert parse("y+a+b+c+d+e+f", "abcdef") and "got 7, expected at most 6" in refusal("y+a+b+c+d+e+f+g", "abcdefg")


def test_inputs():
    assert parse("y * b + a * b", ["a", "b"]).inputs == ("b", "a")
    assert parse("y+1-gain*2+w1in", ["gain", "w1in"]).inputs == ("gain", "w1in")
    assert "inputs: got b, expected only names that 'y + a' uses" in refusal("y + a", ["a", "b"])
    for name in ("y", "gelu", "swiglu", "if", "é", "a b", "", 3):
        assert f"inputs: got the name {name!r}" in refusal("y", [name])
    with pytest.raises(ArgumentTypeError):
        parse(None)


def test_steps_do_not_repeat():
    assert parse("relu2").steps == (Step("y"), Step("relu", (0,)), Step("multiply", (1, 1)))
    assert [str(step.value) for step in parse("y * 0.0 * -0.0").steps if step.op == "number"] == ["0.0", "-0.0"]
    assert all(parse(name) == parse(text) for name, text in PRESETS.items())


@given(st.lists(st.sampled_from([*"y()+-*/,.1e_ ", "min", "gate", "if", "or", "not", "0x", "lambda"]), max_size=12))
def test_any_text_parses_or_is_refused(words):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            parse("".join(words))
        except ArgumentError as error:
            assert "^" in str(error)
    assert not warned
