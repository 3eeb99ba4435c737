"""`mxgen check --emulate`, and a folder of the user's templates, which every command and the cache follow."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

import mxgen
from mxgen import resources
from mxgen.codegen.render import EDITED, edited_kernels, own_folder, render
from mxgen.emulator import build
from mxgen.verify import spec_check
from tests.integration import test_cli

cli = test_cli.cli

ROOT = Path(__file__).parents[2]
PART, SCALING = "cast/dequantize.cu.j2", "values[i] *= scale;"
CHECK = ("check", "dequantize_mxfp4", "--emulate", "--target", "sm_90")


@pytest.fixture
def edit(tmp_path, monkeypatch):
    """Writes a template of the user's, from the shipped one with `old` replaced, as if before a new process."""

    def forget():
        own_folder.cache_clear()
        render.cache_clear()
        edited_kernels.clear()

    def write(old, new, part=PART, name=None, folder="mine"):
        text, path = (resources.TEMPLATES / part).read_text(), tmp_path / folder / (name or part)
        assert old in text
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace(old, new))
        monkeypatch.setenv("MXGEN_TEMPLATES", str(tmp_path / folder))
        forget()
        return path

    yield write
    forget()


def test_emulate_checks_the_targets_asked_for_or_else_the_specs_own(cli):
    Path("mine.yaml").write_text("op: dequantize\nformat: mxfp4\ntarget: [sm_80, sm_120]\n")
    for options, targets in (((), ["sm_80", "sm_120"]), (("--target", "9.0"), ["sm_90"])):
        result = cli("check", "mine.yaml", "--emulate", *options)
        assert (result.status, result.err) == (0, "")
        assert re.findall(r"1 of 1 spec matched the reference on (\w+), emulated", result.out) == targets


def test_emulate_takes_smaller_constants_than_a_real_layers(cli, monkeypatch):
    checked = []
    monkeypatch.setattr(spec_check, "run", lambda op, _: checked.append((op.spec.n, op.spec.k)) or [None])
    Path("large.yaml").write_text("a: bf16\nb: mxfp4\nn: 28672\nk: 2880\n")
    Path("small.yaml").write_text("a: bf16\nb: mxfp4\nk: 96\n")
    result = cli("check", "large.yaml", "small.yaml", "--emulate")
    assert checked == [(512, 2368), (None, 96)] and result.out.count("note") == 1
    assert "large: emulated with n = 512 and k = 2368," in result.out


@pytest.mark.parametrize(
    ("options", "message"),
    [(("--target", "sm_90"), "without --emulate"), (("--emulate", "--soak"), "at most one")],
)
def test_options_that_do_not_go_together(cli, options, message):
    result = cli("check", "dequantize_mxfp4", *options)
    assert result.status and not result.out and message in result.err


def test_emulate_says_once_that_it_needs_a_compiler(cli, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    for name in ("_compiler", "executable"):
        monkeypatch.setattr(build, name, getattr(build, name).__wrapped__)
    result = cli("check", "dequantize_mxfp4", "quantize_mxfp4", "--emulate")
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1) and "host C++ compiler" in result.err


def test_the_emulator_runs_nothing_from_a_folder_that_anyone_can_fill(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("MXGEN_EMULATOR_CACHE", str(tmp_path))
    with pytest.raises(mxgen.MxgenError, match=r"MXGEN_EMULATOR_CACHE: got .* not open to all"):
        build.library.__wrapped__("")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SCALING, "values[i] *= 2 * scale;", r"shape \(128, 256\): value\[0, \d+\]"),
        ("if (row >= p.rows) return;", "", r"dequantize_\w+, block .* out of bounds"),
        (SCALING, "values[i] *= scal;", r"g\+\+ failed[\s\S]*scal\b"),
    ],
    ids=["wrong values", "a fault", "not C++"],
)
def test_check_fails_a_bad_edit(cli, edit, old, new, message):
    edit(old, new)
    result = cli(*CHECK)
    assert result.status == 1 and re.search(f"FAILED  dequantize_mxfp4: {message}", result.out), result.out


def test_an_edit_reaches_the_source_and_the_cache_of_the_kernels_that_it_changes(cli, edit, tmp_path):
    command = ("build", "dequantize_mxfp4", "--target", "sm_90")
    shipped, other = (mxgen.load(name).source("sm_90") for name in ("dequantize_mxfp4", "quantize_mxfp4"))
    assert cli(*command).status == 0
    edit(SCALING, "values[i] = scale * values[i];")
    assert cli(*command).status == 0 and len(list(tmp_path.glob("cache/kernels/*"))) == 4
    mine = re.sub("(?m)^(?=// dequantize_)", EDITED, shipped).replace(SCALING, "values[i] = scale * values[i];")
    assert mxgen.load("dequantize_mxfp4").source("sm_90") == mine
    assert mxgen.load("quantize_mxfp4").source("sm_90") == other


def test_check_warns_of_an_edit_that_it_never_ran(cli, edit):
    edit("return tanhf(x);", "return x;", part="epilogue/expression.cu.j2")
    result = cli(*CHECK)
    assert result.status == 0 and re.fullmatch("warning: .* changed none of the kernels that ran\n", result.err)


def test_a_template_may_bring_in_a_new_one(edit):
    path = edit(SCALING, '{% include "cast/scaling.j2" %}')
    path.with_name("scaling.j2").write_text("values[i] *= scale;  // mine\n")
    path.with_name(".#dequantize.cu.j2").write_text("an editor's lock")
    assert "// mine" in mxgen.load("dequantize_mxfp4").source("sm_90")


@pytest.mark.parametrize(
    ("new", "name", "message"),
    [
        ("{% if %}", None, r"mine/cast/dequantize.cu.j2:\d+: Expected an expression"),
        ("{{ plan.octet }}", None, r"mine/cast/dequantize.cu.j2:\d+: UndefinedError: .* no attribute 'octet'"),
        ("{{ value() }}", None, r"\.j2:\d+: UndefinedError"),
        ("", "dequantize.cu.j2", r"MXGEN_TEMPLATES: got .* \(did you mean cast/dequantize.cu.j2\?\)"),
        ("", "cast/dequantise.cu.j2", r"MXGEN_TEMPLATES: got .* \(did you mean cast/dequantize.cu.j2\?\)"),
        ("", "notes.txt", "MXGEN_TEMPLATES: got .*mine, expected a folder with templates"),
    ],
)
def test_a_slip_in_the_folder_is_one_line(cli, edit, new, name, message):
    edit(SCALING, new, name=name)
    result = cli("inspect", "dequantize_mxfp4")
    assert (result.status, result.out) == (1, "") and re.fullmatch(f"error: .*{message}.*\n", result.err), result.err


def test_the_example_runs_its_edit(edit, capsys):
    edit("", "")  # so that the variable and what was rendered are put back
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(ROOT / "examples/own_template.py"), run_name="__main__")
    assert re.search("1 of 1 spec matched.*\nThe templates in .* changed 1 kernel", capsys.readouterr().out)
