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
      | struct[ ](?:alignas\(\d+\)[ ])?(?P<struct>\w+){_BODY}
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
    source = re.sub(r"[ ]+\n", "\n", source)
    needs: dict[str, set[str]] = defaultdict(set)
    for match in _DEFINITION.finditer(source):
        needs[match[str(match.lastgroup)]] |= _identifiers(match[0])

    used: set[str] = set()
    pending = _identifiers(_DEFINITION.sub("", source))
    while pending:
        used |= pending
        pending = set().union(*(needs.get(name, ()) for name in pending)) - used

    seen: set[str] = set()

    def keep(match: re.Match[str]) -> str:
        if match[str(match.lastgroup)] not in used or match[0] in seen:
            return ""
        seen.add(match[0])
        return match[0]

    source = re.sub(r"\n{3,}", "\n\n", _DEFINITION.sub(keep, source))
    source = re.sub(r"(?<!^namespace)\{\n\n(?=[ ])", "{\n", source)
    return re.sub(r"\n\n(?=[ ]*\}(?!  // namespace))", "\n", source).strip() + "\n"
