"""YAML bytes or Python values to a tree of plain text that remembers its lines.

The tree is built from the parser's events, so no YAML tag ever constructs an object, `9.0` and `"9.0"` are the same,
and the limits stop the reading at the first value past them.
"""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import yaml

from mxgen.errors import SpecError
from mxgen.formats import Format, Number
from mxgen.targets import Target

MAX_BYTES = 128 * 1024
MAX_DEPTH = 8
MAX_VALUES = 20_000  # in one file, keys included, counting an alias as all that it stands for
MAX_INTEGER_BITS = 512  # writing out a longer one takes time that grows with the square of its length
MAX_SEARCHED = 1000  # characters of a scalar, for the place of a fault in it

_VISIBLE = re.compile(r"\S")
_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map"))}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200c\u200d\u200e\u200f\u2060\u00ad\x1a"))
_QUOTES = str.maketrans("“”„‘’", '"""\'\'')


@dataclass(frozen=True)
class Span:
    """Where a value stands among the `lines` of its file. Lines and columns count from 0."""

    file: str
    lines: Sequence[str]
    start: tuple[int, int]
    end: tuple[int, int]

    def place(self, text: str, offset: int | None) -> str:
        """`file:line:column` of the start, or of what follows `offset` characters of `text` that are not white space.

        YAML may fold and indent a scalar, but keeps its other characters unless they are escaped.
        """
        line, column = self.start
        if offset is not None and len(places := list(islice(self._characters(), MAX_SEARCHED))) < MAX_SEARCHED:
            wanted = "".join(text.split())
            found = "".join(self.lines[row][at] for row, at in places).rfind(wanted)
            if found >= 0:
                line, column = places[found + min(offset, len(wanted) - 1)]
                column += offset >= len(wanted)
        return f"{self.file}:{line + 1}:{column + 1}"

    def _characters(self) -> Iterator[tuple[int, int]]:
        for row in range(self.start[0], min(self.end[0] + 1, self.start[0] + MAX_SEARCHED, len(self.lines))):
            first = self.start[1] if row == self.start[0] else 0
            last = self.end[1] if row == self.end[0] else len(self.lines[row])
            yield from ((row, each.start()) for each in _VISIBLE.finditer(self.lines[row], first, last))


@dataclass(frozen=True)
class Node:
    """A scalar (`text`), a list (`items`) or a mapping (`pairs`). `where` is `file:line`.

    An alias is the very node that it stands for, so what is kept in `readings` is worked out once for all of them.
    """

    where: str
    text: str | None = None
    items: tuple[Node, ...] | None = None
    pairs: tuple[tuple[Node, Node], ...] | None = None
    readings: dict[object, Any] = field(default_factory=dict, compare=False, repr=False)
    span: Span | None = field(default=None, compare=False, repr=False)

    def shown(self) -> str:
        """A short form that is safe to print."""
        if self.items is not None:
            more = ", ..." if len(self.items) > 4 else ""
            return f"[{', '.join('[...]' if item.items else item.shown() for item in self.items[:4])}{more}]"
        if self.text is None:
            return "a mapping"
        if re.fullmatch(r"[0-9]{1,12}", self.text):
            return self.text
        return repr(self.text[:60] + "..." * (len(self.text) > 60)) if self.text else "nothing"


class _Budget:
    def __init__(self) -> None:
        self.values = 0

    def spend(self, where: str, depth: int, values: int = 1) -> None:
        self.values += values
        if depth > MAX_DEPTH:
            raise SpecError(f"{where}: nested too deeply, expected at most {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            raise SpecError(f"{where}: too many values with aliases expanded, expected at most {MAX_VALUES}")


def from_python(value: Mapping[str, object]) -> Node:
    budget = _Budget()
    scalars: dict[int, tuple[object, Node]] = {}  # holding each value keeps its id from being used again

    def convert(value: Any, depth: int) -> Node:
        budget.spend("spec", depth)
        if isinstance(value, Mapping):
            return Node("spec", pairs=tuple((convert(k, depth + 1), convert(v, depth + 1)) for k, v in value.items()))
        if isinstance(value, list | tuple):
            return Node("spec", items=tuple(convert(item, depth + 1) for item in value))
        if id(value) not in scalars:
            scalars[id(value)] = value, Node("spec", _text_of(value))
        return scalars[id(value)][1]

    return convert(value, 0)


def _text_of(value: object) -> str:
    if isinstance(value, Format | Number | Target):
        return value.name
    if isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
        raise SpecError(f"spec: got an integer of {value.bit_length()} bits, expected at most {MAX_INTEGER_BITS}")
    return "" if value is None else str(value).strip()


def _decode(data: bytes) -> str:
    """Text as its author saw it. Every key and value is ASCII, so a byte that fails to decode can only be harmless
    (in a comment) or reported (anywhere else)."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    # One character at a time, since normalising a whole text sorts each run of accents in quadratic time.
    plain = {ord(character): unicodedata.normalize("NFKC", character) for character in set(text)}
    text = text.translate(plain | _INVISIBLE | _QUOTES)
    return re.sub(r"(?<!\r)\r++\n", "\n", text).replace("\r", "\n")


class _Composer:
    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.lines = re.split("[\n\u2028\u2029]", text)  # as YAML counts them
        self.events: Iterator[Any] = yaml.parse(text, Loader=_PARSER)
        self.budget = _Budget()
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its values and its height
        self.deepest = 0

    def documents(self) -> Iterator[Node]:
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self.node(next(self.events), 0)
                if node.text != "":
                    yield node

    def node(self, event: Any, depth: int) -> Node:
        where = f"{self.file}:{event.start_mark.line + 1}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise SpecError(f"{where}: the alias *{event.anchor!s:.60} has no finished anchor before it")
            node, values, height = self.anchors[event.anchor]
            self.budget.spend(where, depth + height, values)
            self.deepest = max(self.deepest, depth + height)
            return node
        if event.tag not in _PLAIN_TAGS:
            raise SpecError(f"{where}: got the YAML tag {event.tag[:80]!r}, expected plain values: a spec is only data")
        before, outer_deepest, self.deepest = self.budget.values, self.deepest, depth
        self.budget.spend(where, depth)
        start, end = ((mark.line, mark.column) for mark in (event.start_mark, event.end_mark))
        span = Span(self.file, self.lines, start, end)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value.lower() in ("~", "null")
            node = Node(where, "" if is_null else event.value.strip(), span=span)
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            if isinstance(event, yaml.SequenceStartEvent):
                node = Node(where, items=tuple(children), span=span)
            else:
                node = Node(where, pairs=tuple(zip(children[::2], children[1::2], strict=True)), span=span)
        if event.anchor:
            self.anchors[event.anchor] = node, self.budget.values - before, self.deepest - depth
        self.deepest = max(self.deepest, outer_deepest)
        return node


def from_yaml(data: bytes, file: str) -> Iterator[Node]:
    """The documents that are not empty. Those before a syntax error still arrive."""
    if len(data) > MAX_BYTES:
        raise SpecError(f"{file}: too large, expected at most {MAX_BYTES // 1024} KiB")
    text = _decode(data)
    if control := re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufffe\uffff]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise SpecError(f"{file}:{line}: got the control character {control[0]!r}, expected YAML text")
    try:
        yield from _Composer(file, text.expandtabs()).documents()
    except yaml.MarkedYAMLError as error:
        raise SpecError(_syntax_message(error, file, text)) from None


def _syntax_message(error: Any, file: str, text: str) -> str:
    lines = text.split("\n")
    line = min(error.problem_mark.line, len(lines) - 1)
    started = error.context_mark.line if error.context_mark else line
    context = f" {error.context} from line {started + 1}" if started != line else ""
    for number in (line, line - 1, started):
        if 0 <= number < len(lines) and re.match(r"\s*\w+(:[^\s:]| *=)", lines[number]):
            return f"{file}:{number + 1}: got {lines[number].strip()[:60]!r}, expected 'key: value', with the space"
    tabs = "; indent with spaces, not tabs" if re.search(r"^ *\t", "\n".join(lines[: line + 1]), re.MULTILINE) else ""
    quoted = f" at {lines[line].strip()[:60]!r}" if lines[line].strip() else ""
    return f"{file}:{line + 1}: not valid YAML{quoted}: {error.problem}{context}{tabs}"
