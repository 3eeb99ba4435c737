"""Text to an `Expression`. Python's parser reads it, and nothing evaluates it."""

from __future__ import annotations

import ast
import ctypes
import difflib
import functools
import keyword
import math
import re
from collections.abc import Iterable

from mxgen.epilogue.expression import FUNCTIONS, PRESETS, PRODUCT_NAMES, Expression, Step
from mxgen.errors import ArgumentError, ArgumentTypeError

MAX_CHARACTERS = 500
MAX_OPERATIONS = 32  # a kernel holds a copy of each for every output of a thread
MAX_INPUTS = 6

_OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
_ALLOWED = f"numbers, names, + - * /, brackets and the functions {', '.join(FUNCTIONS)}"
_NUMBER = r"0[xX][\da-fA-F_]+|0[bBoO][\d_]+|(?:\d[\d_]*\.?|\.\d)[\d_]*(?:[eE][+-]?[\d_]+)?[jJ]?"
_NUMBER_THEN_KEYWORD = re.compile(rf"(?:(?<![\w.])|(?=\.))(?:{_NUMBER})(and|else|for|if|in|is|not|or)")


class ExpressionError(ArgumentError):
    """A fault at one place. `offset` counts the characters before it, but for white space."""

    offset: int
    unplaced: str  # the message, for a caller that names the place itself


class InputNameError(ArgumentError):
    """A fault of the input `name`."""

    name: str


def _input_error(name: str, got: str, expected: str) -> InputNameError:
    error = InputNameError(f"inputs: got {got}, expected {expected}")
    error.name = name
    return error


def parse(text: str, inputs: Iterable[str] = ()) -> Expression:
    """`text` is a preset's name or an expression, which must use each of `inputs` and no other."""
    if not isinstance(text, str):
        raise ArgumentTypeError(f"epilogue: got {type(text).__name__}, expected a string such as 'gelu(y) + skip'")
    names = tuple(inputs)
    for name in names:
        is_name = isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        if not is_name or name in (*PRODUCT_NAMES, *FUNCTIONS, *PRESETS):
            expected = (
                "one of letters, digits and '_' that is not y, gate, up, a function, a preset or a Python keyword"
            )
            raise _input_error(name, f"the name {name!r:.60}", expected)
    if len(names) > MAX_INPUTS:
        raise ArgumentError(f"inputs: got {len(names)}, expected at most {MAX_INPUTS}")
    return _parsed(text, names)


@functools.lru_cache(maxsize=1024)
def _parsed(text: str, inputs: tuple[str, ...]) -> Expression:
    text = " ".join(text.split())
    if len(text) > MAX_CHARACTERS:
        raise ArgumentError(f"epilogue: got {len(text)} characters, expected at most {MAX_CHARACTERS}")
    return _Reader(PRESETS.get(text, text), inputs).read()


class _Reader:
    def __init__(self, text: str, given: tuple[str, ...]) -> None:
        self._text, self._given = text, given
        self._steps: dict[tuple[Step, float], int] = {}  # with the sign of its value, since 0.0 == -0.0
        self._used: list[str] = []
        self._products: set[str] = set()
        self._depth = 0

    def read(self) -> Expression:
        if stray := re.search(r"[^\w .,+\-*/()]", self._text, re.ASCII):
            raise self._error(*stray.span(), f"the character {stray[0]!r}", _ALLOWED)
        if joined := _NUMBER_THEN_KEYWORD.search(self._text):  # Python would warn of it
            raise self._error(*joined.span(1), repr(joined[1]), _ALLOWED)
        try:
            tree = ast.parse(self._text, mode="eval")
        except SyntaxError as error:
            at = error.offset - 1 if error.offset else len(self._text)
            raise self._error(at, at + 1, f"bad syntax ({error.msg})", f"a preset, or {_ALLOWED}") from None
        except (MemoryError, RecursionError):
            raise self._error(0, len(self._text), "too deep a nesting", f"at most {MAX_OPERATIONS} levels") from None
        self._visit(tree.body)
        if not self._products:
            raise self._error_at(tree.body, "no use of the product", "y, or gate and up")
        if unused := [name for name in self._given if name not in self._used]:
            raise _input_error(unused[0], f"{', '.join(unused):.200}", f"only names that {self._text!r} uses")
        return Expression(tuple(step for step, _ in self._steps), tuple(self._used), self._text)

    def _visit(self, node: ast.expr) -> int:
        """The index of the step that gives `node`."""
        while isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.UAdd):
            node = node.operand
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                return self._number(node, value)
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as n)) if type(n) is not bool:
                return self._number(node, -n)
            case ast.UnaryOp(op=ast.USub()):
                return self._operation(node, "negate", [node.operand])
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return self._operation(node, _OPERATORS[type(node.op)], [node.left, node.right])
            case ast.Name():
                return self._name(node)
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                if name not in FUNCTIONS:
                    got = f"the unknown function {name!r}{_suggestion(name, FUNCTIONS)}"
                    raise self._error_at(node.func, got, f"one of {', '.join(FUNCTIONS)}")
                if len(node.args) != FUNCTIONS[name]:
                    raise self._error_at(node, f"{len(node.args)} arguments for {name}", str(FUNCTIONS[name]))
                return self._operation(node, name, node.args)
        raise self._error_at(node, repr(self._text[node.col_offset : node.end_col_offset]), _ALLOWED)

    def _add(self, step: Step) -> int:
        return self._steps.setdefault((step, math.copysign(1, step.value)), len(self._steps))

    def _number(self, node: ast.expr, value: float) -> int:
        if abs(value) >= 2.0**128 or math.isinf(rounded := ctypes.c_float(value).value):
            raise self._error_at(node, "a number beyond fp32's range", "at most 3.4e38")
        return self._add(Step("number", value=rounded))

    def _operation(self, node: ast.expr, op: str, arguments: list[ast.expr]) -> int:
        self._depth += 1
        if self._depth > MAX_OPERATIONS:  # before the recursion can run out of stack
            raise self._error_at(node, f"operation number {MAX_OPERATIONS + 1}", f"at most {MAX_OPERATIONS}")
        index = self._add(Step(op, tuple([self._visit(argument) for argument in arguments])))
        self._depth -= 1
        if sum(bool(step.arguments) for step, _ in self._steps) > MAX_OPERATIONS:
            raise self._error_at(node, f"operation number {MAX_OPERATIONS + 1}", f"at most {MAX_OPERATIONS}")
        return index

    def _name(self, node: ast.Name) -> int:
        name = node.id
        if name in PRODUCT_NAMES:
            self._products.add(name)
            if "y" in self._products and len(self._products) > 1:
                raise self._error_at(node, "y together with gate or up", "either y, or gate and up")
            return self._add(Step(name))
        if name in FUNCTIONS and name != self._text:
            raise self._error_at(node, f"the function {name} with no arguments", f"a call such as {name}(...)")
        if name in PRESETS:
            raise self._error_at(node, f"the preset {name} inside an expression", f"it written out: {PRESETS[name]}")
        if name not in self._given:
            alone = name == self._text
            known = [*PRESETS] if alone else [*PRODUCT_NAMES, *self._given]
            expected = f"one of {', '.join(known)}" + (", or an expression" if alone else ", or a key of inputs")
            raise self._error_at(node, f"the unknown name {name!r}{_suggestion(name, known)}", expected)
        if name not in self._used:
            self._used.append(name)
        return self._add(Step("input", index=self._used.index(name)))

    def _error_at(self, node: ast.expr, got: str, expected: str) -> ArgumentError:
        return self._error(node.col_offset, node.end_col_offset or node.col_offset + 1, got, expected)

    def _error(self, start: int, end: int, got: str, expected: str) -> ArgumentError:
        shown = "".join(each if each.isprintable() else "?" for each in self._text)
        pointer = " " * start + "^" * (end - start)
        rest = f", expected {expected}\n  {shown}\n  {pointer}"
        error = ExpressionError(f"epilogue: got {got} at column {start + 1}{rest}")
        error.offset, error.unplaced = len(self._text[:start].replace(" ", "")), f"got {got}{rest}"
        return error


def _suggestion(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
