"""The checked-in sources are what `generated/update.sh` gives today, show every family once, and compile cleanly."""

import collections
import re
from pathlib import Path

import pytest

from mxgen import resources
from mxgen.cli.generated import file_name, file_text
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.op import Op
from mxgen.plan.calls import call_sizes
from mxgen.plan.gemm.families import FAMILIES
from mxgen.plan.variants import spec_kernels
from mxgen.runtime import driver
from mxgen.spec import find_specs
from mxgen.targets import TARGETS

FOLDER = Path(__file__).parents[2] / "generated"
SPECS = {spec.name: spec for spec in find_specs([str(resources.SPECS)])[0]}
BUILDS = re.findall(r"(?m)^build (\w+) --target (\w+) --shape (\w+) *(?:# (\w+))?", (FOLDER / "update.sh").read_text())
CALLS = [(SPECS[spec], TARGETS[target], call_sizes(SPECS[spec], shape)) for spec, target, shape, _ in BUILDS]
FILES = {file_name(*call): call for call in CALLS}
REMEDY = "run: generated/update.sh"


@pytest.fixture(autouse=True)
def as_in_the_script(monkeypatch):
    monkeypatch.delenv("MXGEN_PORTABLE", raising=False)
    monkeypatch.setattr(driver, "describe", lambda: (13000, []))


def text_of(name):
    return (FOLDER / name).read_text(encoding="utf-8")


def kernels_in(name):
    return re.findall(r"^//   (\w+)$", text_of(name).partition("\n\n")[0], re.MULTILINE)


def test_there_is_one_file_for_each_line_of_the_script():
    """Files with no shape in their names are from a plain `mxgen build`, and git ignores them."""
    assert {path.name for path in FOLDER.glob("*.[0-9]*x*.cu")} == set(FILES), REMEDY


@pytest.mark.parametrize("name", FILES)
def test_the_file_is_current(name):
    is_current = text_of(name) == file_text(*FILES[name])
    assert is_current, REMEDY


def test_each_family_is_where_the_script_says():
    claims = [(spec, target, shape, word) for spec, target, shape, word in BUILDS if word in FAMILIES]
    assert {family for *_, family in claims} == set(FAMILIES)
    for spec, target, shape, family in claims:
        assert Op(SPECS[spec]).launches(shape, target).choices[0].family == family


def test_no_kernel_is_there_twice():
    """So the files also link together."""
    names = collections.Counter(kernel for name in FILES for kernel in kernels_in(name))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("name", FILES)
def test_the_file_compiles_alone_with_no_spills(name):
    assert not re.search(r"^\s*#\s*(include|if)", text_of(name), re.MULTILINE)
    binary = compile_source(text_of(name), FILES[name][1].arch)
    assert (sorted(binary.entries), binary.spill_bytes, binary.notes) == (sorted(kernels_in(name)), 0, [])


@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
def test_the_large_call_of_every_shipped_spec_compiles_with_no_spills(spec):
    for target in spec.targets or [TARGETS["sm_90"]]:
        shown = {kernel for name, call in FILES.items() if call[1] == target for kernel in kernels_in(name)}
        for kernel in (each for each in spec_kernels(spec, target, main_only=True) if each.name not in shown):
            binary = compile_source(render(kernel), target.arch)
            assert (binary.entries, binary.spill_bytes, binary.notes) == ([kernel.name], 0, [])
