"""Changes one part of a generated kernel, so that a cast's output streams past the caches, and checks the result."""

import os
import re
import tempfile
from pathlib import Path

import torch

from mxgen import cli
from mxgen.resources import TEMPLATES

PART = "cast/dequantize.cu.j2"
SHIPPED = r"(reinterpret_cast<uint4\*>\(to\))\[(.*?)\] = (.*);"
MINE = r"__stcs(\1 + \2, \3);"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, PART)  # the same path as the shipped one has
        own.parent.mkdir()
        own.write_text(re.sub(SHIPPED, MINE, (TEMPLATES / PART).read_text()))

        os.environ["MXGEN_TEMPLATES"] = folder  # before the first kernel is rendered
        cli.main(["check", "dequantize_mxfp4", *([] if torch.cuda.is_available() else ["--emulate"])])


if __name__ == "__main__":
    main()
