"""The checked-in sources are what the templates give today, and compile cleanly."""

import re
from pathlib import Path

import pytest

from mxgen.cli.generated import file_name, file_text
from mxgen.compiler import compile_source
from mxgen.spec import find_specs
from mxgen.targets import TARGETS

ROOT = Path(__file__).parents[2]
FILES = {
    file_name(spec, target): (spec, target)
    for spec in find_specs([str(ROOT / "specs")])[0]
    for target in spec.targets or [TARGETS["sm_90"]]
}
REMEDY = "run: mxgen build specs --source-only"


def test_there_is_one_file_for_each_spec_and_target():
    assert {path.name for path in ROOT.glob("generated/*")} == set(FILES), REMEDY


@pytest.mark.parametrize("name", FILES)
def test_the_file_is_current(name, monkeypatch):
    monkeypatch.delenv("MXGEN_PORTABLE", raising=False)
    is_current = (ROOT / "generated" / name).read_text(encoding="utf-8") == file_text(*FILES[name])
    assert is_current, REMEDY


@pytest.mark.parametrize("name", FILES)
def test_the_file_compiles_alone_with_no_spills(name):
    text = (ROOT / "generated" / name).read_text(encoding="utf-8")
    assert not re.search(r"^\s*#\s*(include|if)", text, re.MULTILINE)
    binary = compile_source(text, FILES[name][1].arch)
    assert sorted(binary.entries) == sorted(re.findall(r"^//   (\w+)$", text.partition("\n\n")[0], re.MULTILINE))
    assert (binary.spill_bytes, binary.notes) == (0, [])
