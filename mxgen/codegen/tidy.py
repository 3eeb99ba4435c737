"""Drops the definitions that a rendered kernel does not use, so templates can include whole libraries."""

from __future__ import annotations

import re
from collections import defaultdict

# A definition starts in the first column, owns the comment lines right above it, and ends either on its first line
# or at the next closing brace in the first column.
_BODY = r"(?:[^\n]*[;}](?:[ ]*//[^\n]*)?\n|(?s:.*?)\n\};?\n)"
_DEFINITION = re.compile(
    rf"""^(?://[^\n]*\n)*(?:template[ ]*<[^\n]*>\n)?(?:
        __device__[^\n(]*?(?P<function>\w+)\({_BODY}
      | struct[ ](?:alignas\([^\n]*\)[ ])?(?P<struct>\w+){_BODY}
      | constexpr[^\n=]*?(?P<constant>\w+)[ ]=[^;]*;[^\n]*\n
      | using[ ](?P<alias>\w+)[^\n]*\n
      | extern[ ]__shared__[^\n]*?(?P<array>\w+)\[\];\n
    )""",
    re.MULTILINE | re.VERBOSE,
)


def _identifiers(code: str) -> set[str]:
    return set(re.findall(r"[A-Za-z_]\w*", re.sub(r'"[^"\n]*"|//[^\n]*', "", code)))


def tidy(source: str) -> str:
    """`source` without unreachable or repeated top-level definitions, and with single blank lines."""
    source = "\n".join([line.rstrip(" ") for line in source.split("\n")])
    pieces: list[tuple[str, str]] = []  # each with the name that it defines, or none
    end = 0
    for match in _DEFINITION.finditer(source):
        pieces += [("", source[end : match.start()]), (match[str(match.lastgroup)], match[0])]
        end = match.end()
    pieces.append(("", source[end:]))
    texts: dict[str, list[str]] = defaultdict(list)
    for name, text in pieces:
        texts[name].append(text)

    used, pending = set[str](), {""}
    while pending:
        used |= pending
        pending = (_identifiers("".join(text for name in pending for text in texts[name])) & texts.keys()) - used

    kept, seen = [], set[str]()
    for name, text in pieces:
        if not name or (name in used and text not in seen):
            kept.append(text)
            seen.add(text)
    source = re.sub(r"\n{3,}", "\n\n", "".join(kept))
    source = re.sub(r"\{\n\n(?=[ ])", "{\n", source)
    return re.sub(r"\n\n(?=[ ]*\}(?!  // namespace))", "\n", source).strip() + "\n"
