"""Every command of docs/own-kernel.md, in order. With no GPU, one that needs it must say so."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from tests.integration import test_cli
from tests.integration.test_docs import ROOT, blocks
from tests.support.exporting import needs_nvcc

cli = test_cli.cli

PAGE = ROOT / "docs/own-kernel.md"
HAS_GPU = torch.cuda.is_available()
IN_C = b'#include "wide.h"\n#include "narrow.h"\n'
PRINTS = {
    "inspect": "wgmma",
    "build": "1 source file",
    "check": "1 of 1 spec matched",
    "tune": r"\d us, best of",
    "export": r"\.h and \.cu",
    "./layers": "cudaSuccess: out.0. has the bits 0x423c",  # 4096 times bf16's 0x3c3c
}


def commands(program):
    lines = (line for block in blocks(PAGE, "sh") for line in block.splitlines() if line)
    return [(shlex.split(line, comments=True), "on a GPU" in line) for line in lines if line.startswith(program)]


@pytest.fixture
def page(cli, monkeypatch):
    """Writes the page's files, which their first lines name."""
    monkeypatch.setenv("MXGEN_TUNING_FILE", str(Path("tuning.json").absolute()))
    for text in (block.lstrip() for language in ("yaml", "cpp") for block in blocks(PAGE, language)):
        Path(text.split()[1]).write_text(text)


def test_no_command_is_left_out():
    assert len(commands("")) == len(commands(("mxgen", "nvcc", "./layers")))


@pytest.mark.timeout(300)
def test_the_commands_before_the_export(cli, page):
    for (_, *arguments), needs_gpu in commands("mxgen"):
        if arguments[0] != "export":
            result = cli(*arguments)
            if needs_gpu and not HAS_GPU:
                assert result.status == 1 and re.search("no kernel was run|needs a GPU", result.err), result
            else:
                assert result.status == 0 and re.search(PRINTS[arguments[0]], result.out), result


@needs_nvcc
def test_two_exports_that_share_a_kernel_make_one_program(cli, page):
    for (_, *arguments), _ in commands("mxgen export"):
        assert re.search(PRINTS["export"], cli(*arguments).out)
    wide, narrow = (set(re.findall(r"namespace source = (\w+)", path.read_text())) for path in Path().glob("*.cu"))
    assert wide & narrow
    subprocess.run(["gcc", "-std=c99", "-pedantic", "-Werror", "-fsyntax-only", "-xc", "-"], input=IN_C, check=True)
    ((compiling, _),), ((running, _),) = commands("nvcc"), commands("./layers")
    built = subprocess.run(compiling, capture_output=True, text=True)
    assert (built.returncode, built.stdout + built.stderr) == (0, "")
    ran = subprocess.run(running, capture_output=True, text=True)
    on_hopper = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
    assert re.match(PRINTS["./layers"] if on_hopper else "cudaError", ran.stdout) and bool(ran.returncode) != on_hopper
