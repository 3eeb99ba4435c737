"""Keeps parsed templates on disk. Parsing takes ten times as long as rendering, and would be most of a cached load."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import jinja2
from jinja2.bccache import Bucket

from mxgen.compiler import Store


class ParsedTemplates(jinja2.BytecodeCache):
    """Entries are keyed by a template's text and by how it is parsed, never by its path or its age."""

    def __init__(self, syntax: Mapping[str, object]) -> None:
        self._store = Store("templates")
        self._parser = (sys.implementation.cache_tag, jinja2.__version__, dict(syntax))

    def get_cache_key(self, name: str, filename: str | None = None) -> str:
        return name

    def _key(self, bucket: Bucket) -> str:
        return repr((self._parser, bucket.key, bucket.checksum))

    def load_bytecode(self, bucket: Bucket) -> None:
        if stored := self._store.get(self._key(bucket)):
            bucket.bytecode_from_string(stored)

    def dump_bytecode(self, bucket: Bucket) -> None:
        self._store.put(self._key(bucket), bucket.bytecode_to_string())
