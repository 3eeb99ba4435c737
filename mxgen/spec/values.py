"""Keys and values as people spell them."""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from mxgen.errors import SpecError
from mxgen.formats import (
    ALL_ELEMENTS,
    BF16,
    E2M1,
    E4M3,
    E8M0,
    ELEMENTS,
    FP16,
    FP32,
    GROUPS,
    PRESETS,
    UNSCALED,
    WIDE,
    Element,
    Format,
    Number,
    all_formats,
    table_fault,
    table_of,
)
from mxgen.spec.document import Node
from mxgen.spec.keys import MAX_TILE
from mxgen.spec.model import Tile
from mxgen.targets import TARGETS, Target

T = TypeVar("T")

_LONGEST_WORD = 100  # longer than any key or value, so what is cut to it still matches none
_TARGET = re.compile(r"(?:sm|compute)?([0-9]{1,2})\.?([0-9])[af]?")


def _squash(text: str) -> str:
    """What is left when letter case, spaces, hyphens and underscores do not count."""
    return re.sub(r"[\s_-]+", "", text.lower())[:_LONGEST_WORD]


@functools.cache
def _by_word(names: tuple[str, ...]) -> dict[str, str]:
    return {_squash(name): name for name in names}


def _once(read: Callable[[Field], T]) -> Callable[[Field], T]:
    """For a reading whose time grows with the text. Aliases repeat its result, or its error, at no cost."""

    @functools.wraps(read)
    def remembered(field: Field) -> T:
        readings, key = field.node.readings, (read, field.key)
        if key not in readings:
            try:
                readings[key] = read(field), None
            except SpecError as error:
                readings[key] = None, str(error)
        result: T = readings[key][0]
        if message := readings[key][1]:
            raise SpecError(message)
        return result

    return remembered


def _suggestion(text: str | None, names: Iterable[str]) -> str:
    close = difflib.get_close_matches((text or "")[:60].lower(), list(names), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _number_spellings() -> dict[str, Number]:
    """Our names, and those of torch, ml_dtypes, PTX and CUTLASS. The `fnuz` types are different numbers."""
    spellings = {"bfloat16": BF16, "float16": FP16, "f16": FP16, "half": FP16, "float32": FP32, "f32": FP32}
    spellings |= {"bf16": BF16, "fp16": FP16, "fp32": FP32, "float": FP32, "ue8m0": E8M0, "ue4m3": E4M3}
    spellings |= {"fp4": E2M1, "float4e2m1fnx2": E2M1}
    for number in (*ELEMENTS.values(), E8M0):
        for prefix in ("", f"fp{number.bits}", f"f{number.bits}", f"float{number.bits}"):
            for suffix in ("", "fn" if number.signed else "fnu"):
                spellings[prefix + number.name + suffix] = number
    return spellings


_NUMBERS = _number_spellings()
_FORMATS = {_squash(name): format for name, format in all_formats().items()}
_GROUPS = GROUPS | {f"1x{k}": (rows, k) for rows, k in GROUPS.values() if rows == 1 and k}
_GROUPS |= {spelling: GROUPS[name] for name in ("row", "tensor") for spelling in (f"{name}wise", f"per{name}")}
_FLAGS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


@dataclass(frozen=True)
class Field:
    """A value under its key. Each method reads it as one type, or raises with the values that would work."""

    key: str
    node: Node

    @property
    def origin(self) -> str:
        return ": ".join(filter(None, (self.node.where, self.key)))

    def exact_origin(self, offset: int | None = None) -> str:
        """With the column: that of the value, or of the character that `offset` gives as in `Span.place`."""
        span = self.node.span
        return f"{span.place(self.single_spaced(), offset)}: {self.key}" if span else self.origin

    @_once
    def single_spaced(self) -> str:
        return " ".join((self.node.text or "").split())

    @property
    @_once
    def word(self) -> str:
        return _squash(self.node.text or "")

    def error(self, expected: str, near: Iterable[str] = (), *, exact: bool = False) -> SpecError:
        origin, hint = self.exact_origin() if exact else self.origin, _suggestion(self.node.text, near)
        return SpecError(f"{origin}: got {self.node.shown()}{hint}, expected {expected}")

    def _one_of(self, names: Iterable[str]) -> SpecError:
        return self.error(f"one of {', '.join(names)}", names)

    def fields(self, keys: tuple[str, ...]) -> dict[str, Field]:
        """A mapping's values under the `keys` that they spell. Its own come before those merged in with `<<`."""
        if self.node.pairs is None:
            raise self.error("lines of 'key: value', with a space after each colon")
        known = _by_word(keys)
        own: dict[str, Field] = {}
        merged: dict[str, Field] = {}
        for name, value in self.node.pairs:
            if name.text == "<<":
                for source in value.items or (value,):
                    merged = Field(self.key, source).fields(keys) | merged
                continue
            key = known.get(Field(self.key, name).word)
            if key is None:
                raise SpecError(
                    f"{Field(self.key, name).origin}: unknown key {name.shown()}"
                    f"{_suggestion(name.text, keys)}, expected one of {', '.join(keys)}"
                )
            field = Field(f"{self.key}.{key}".lstrip("."), value)
            if key in own:
                raise SpecError(f"{name.where}: {field.key}: repeated key, first given at {own[key].node.where}")
            own[key] = field
        return merged | own

    def several(self) -> list[Field]:
        """A list, one value, or values with commas or spaces between them."""
        if self.node.items:
            return [Field(self.key, item) for item in self.node.items]
        words = re.findall(r"(?:sm +)?[^\s,;]+", self.node.text or "", re.IGNORECASE)
        return [Field(self.key, Node(self.node.where, word)) for word in dict.fromkeys(words)] or [self]

    def choice(self, names: Iterable[T]) -> T:
        for name in names:
            if _squash(str(name)) == self.word:
                return name
        raise self._one_of([str(name) for name in names])

    def spelled(self, names: Iterable[str]) -> str | None:
        """The one of `names` that the value spells, in a place where a leading or trailing '-' would be a sign."""
        found = _by_word(tuple(names)).get(self.word)
        return found if found and re.fullmatch(r"\w(.*\w)?", self.single_spaced()) else None

    def flag(self) -> bool:
        if self.word not in _FLAGS:
            raise self.error("true or false")
        return _FLAGS[self.word]

    def number(self, allowed: Mapping[str, Number]) -> Number:
        found = _NUMBERS.get(self.word.removeprefix("torch."))
        if found is None or found.name not in allowed:
            raise self._one_of(allowed)
        return found

    @_once
    def element(self) -> Element:
        """A name, or `{table: [...]}`."""
        if self.node.pairs is None:
            found = ALL_ELEMENTS.get(self.word.removeprefix("torch.")) or _NUMBERS.get(self.word.removeprefix("torch."))
            names = [*ALL_ELEMENTS, *UNSCALED]
            if found is None or found.name not in names:
                raise self.error(f"one of {', '.join(names)}, or a table of 16 values", names)
            return found
        if (table := self.fields(("table",)).get("table")) is None or table.node.items is None:
            raise (table or self).error("a list of 16 numbers under the key table")
        values = [Field(table.key, item)._real() for item in table.node.items]
        if fault := table_fault(values):
            raise SpecError(f"{table.origin}: got {fault[0]}, expected {fault[1]}")
        return table_of(values)

    @_once
    def _real(self) -> float:
        try:
            return float(re.sub(r"(?i)^([-+]?)\.(?=nan$|inf$)", r"\1", self.node.text or ""))  # YAML puts a dot first
        except ValueError:
            raise self.error("a number") from None

    @_once
    def wide_numbers(self) -> tuple[Number, ...]:
        return tuple(dict.fromkeys(field.number(WIDE) for field in self.several()))

    def spelled_format(self) -> Format | None:
        unscaled = _NUMBERS.get(self.word.removeprefix("torch."))
        return _FORMATS.get(unscaled.name if unscaled else self.word)

    def format(self) -> Format:
        found = self.spelled_format()
        if found is None:
            others = "or in its place dtype, scale_format and group_size"
            raise self.error(f"one of {', '.join(PRESETS)}, bf16, fp16; {others}", PRESETS)
        return found

    @_once
    def _integer(self) -> int | None:
        match = re.fullmatch(r"\+?([0-9]{1,10})(?:\.0*)?", self.node.text or "")
        return int(match[1]) if match else None

    @_once
    def integers(self) -> tuple[int, ...]:
        """Up to three: `32`, `[128, 128]`, `128x256x128` or `128, 256, 128`. Empty for anything else."""
        items = self.node.items
        if items is None:
            words = re.split(r" ?[xX×*,] ?| ", " ".join((self.node.text or "").strip("()[]").split()), maxsplit=3)
            items = tuple(Node(self.node.where, word) for word in words)
        found = [Field(self.key, item)._integer() for item in items[:4]]
        return () if len(found) > 3 or None in found else tuple(number for number in found if number is not None)

    def integer(self, least: int, most: int) -> int:
        found = self._integer()
        if found is None or not least <= found <= most:
            raise self.error(f"an integer from {least} to {most}")
        return found

    def group(self) -> tuple[int, int]:
        found = _GROUPS.get(self.word if self.word.isalpha() else "x".join(map(str, self.integers())))
        if found is None:
            raise self._one_of([name.replace("128x128", "[128, 128]") for name in GROUPS])
        return found

    def tile(self) -> Tile | None:
        if self.word == "auto":
            return None
        sizes = self.integers()
        if len(sizes) != 3 or not all(0 < size <= MAX_TILE for size in sizes):
            raise self.error("auto, or M, N and K as three positive integers such as [128, 256, 128]")
        return sizes

    @property
    def is_target(self) -> bool:
        """Whether it is spelt as one. It may be unknown."""
        return _TARGET.fullmatch(self.word) is not None

    def target(self) -> Target:
        match = _TARGET.fullmatch(self.word)
        found = TARGETS.get(f"sm_{match[1]}{match[2]}") if match else None
        if found is None:
            raise self.error(f"one of {', '.join(TARGETS)}")
        return found

    @_once
    def targets(self) -> tuple[Target, ...]:
        if self.word == "all":
            return tuple(TARGETS.values())
        return tuple(dict.fromkeys(field.target() for field in self.several()))


def get_target(value: object) -> Target:
    """The target for `sm_90`, `sm90`, `sm_90a`, `90`, `9.0` or `(9, 0)`."""
    if isinstance(value, Target):
        return value
    text = ".".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return Field("target", Node("", text.strip())).target()


def get_targets(text: str) -> tuple[Target, ...]:
    """The targets for `all`, or for names with commas between them."""
    return Field("target", Node("", text)).targets()
