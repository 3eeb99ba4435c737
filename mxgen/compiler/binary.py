"""A compiled kernel, and what ptxas said about it."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Binary:
    """`log` is the compiler's whole output. Where the source has several functions, each figure is the largest."""

    arch: str
    cubin: bytes = field(repr=False)
    log: str = field(repr=False)

    def _largest(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def entries(self) -> list[str]:
        return re.findall(r"Compiling entry function '(\w+)'", self.log)

    @property
    def registers(self) -> int:
        return self._largest(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._largest(r"(\d+) bytes spill (?:stores|loads)")

    @property
    def stack_bytes(self) -> int:
        return self._largest(r"(\d+) bytes stack frame")

    @property
    def notes(self) -> list[str]:
        """What ptxas says beyond its figures, such as serialised wgmma or an ignored setmaxnreg."""
        return re.findall(r"^ptxas (?:warning|.*(?:\(C\d+\)|Performance Loss)).*", self.log, re.MULTILINE)

    def to_bytes(self) -> bytes:
        return json.dumps({"arch": self.arch, "log": self.log}).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> Binary:
        header, _, cubin = data.partition(b"\n")
        return cls(cubin=cubin, **json.loads(header))
