"""The command line: what it writes, and that errors come as one message with no traceback and no stray file."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import typer

import mxgen
from mxgen import resources
from mxgen.cli import main
from mxgen.cli.app import app
from mxgen.codegen.render import _environment, render
from mxgen.compiler import Binary, nvrtc
from mxgen.formats import ELEMENTS, SCALES, WIDE
from mxgen.ops import cast
from mxgen.runtime import driver
from mxgen.spec.keys import json_schema

SMALL = "op: dequantize\nformat: mxfp8\n"
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder with an empty cache. An uncaught exception fails the test."""
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("MXGEN_CACHE_DIR", str(tmp_path / "cache"))

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(arguments))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


def in_a_child(code, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=environment)


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file() and path.suffix != ".yaml")


def test_build_caches_all_that_inspect_lists_and_a_second_build_compiles_nothing(cli, monkeypatch):
    Path("cast.yaml").write_text("op: quantize\nformat: mxfp8\nin_dtype: bf16\ntarget: [sm_80, sm_100]\n")
    built = cli("build", "cast.yaml", "--target", "9.0", "--verbose")
    assert (built.status, built.err, files()) == (0, "", ["generated/cast.sm_90.cu"])
    names = cli("inspect", "cast.yaml", "--target", "sm90", "--names").out.split()
    assert len(names) > 1
    for name in names:
        assert re.search(rf"^cast +sm_90 +{name} +[1-9]\d* +\d+ +0$", built.out, re.MULTILINE)
        assert re.search(rf"^{name} +sm_90a", cli("cache").out, re.MULTILINE)

    os.utime(files()[0], (1, 1))
    monkeypatch.setenv("MXGEN_NO_COMPILE", "1")
    assert cli("build", "cast.yaml", "--target", "sm_90a", "--verbose").out == built.out
    _, summary, _ = cli("build", "cast.yaml", "--target", "sm_90").out.splitlines()
    figures = zip(*(map(int, line.split()[3:]) for line in built.out.splitlines()[1:-1]), strict=True)
    assert summary.split() == ["cast", "sm_90", str(len(names)), *(str(max(column)) for column in figures)]
    assert os.stat(files()[0]).st_mtime == 1

    assert cli("cache", "clear").out.startswith(f"Removed {len(names)} kernels")
    refused = cli("build", "cast.yaml")
    assert refused.status == 1 and "MXGEN_NO_COMPILE" in refused.err and files() == ["generated/cast.sm_90.cu"]


def test_a_changed_template_recompiles_whatever_its_date(cli, tmp_path, monkeypatch, request):
    Path("small.yaml").write_text(SMALL)
    base = Path(shutil.copytree(resources.TEMPLATES, tmp_path / "templates"), "base.cu.j2")
    monkeypatch.setattr(resources, "TEMPLATES", base.parent)

    def forget():
        render.cache_clear()
        _environment.cache_clear()

    request.addfinalizer(forget)
    for entries in (2, 4):
        forget()
        assert cli("build", "small.yaml").status == 0
        assert len(list(tmp_path.glob("cache/kernels/*"))) == entries
        before = base.stat()
        base.write_text(base.read_text().replace("int THREADS = ", "int THREADS = 0 + "))
        os.utime(base, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_one_bad_spec_does_not_stop_the_others(cli):
    Path("a.yaml").write_text("format: mxfp9\n")
    Path("b.yaml").write_text("format: mxfp8\ntile: [100, 100, 100]\n")
    Path("c.yaml").write_text(SMALL + "target: [80, 90]\n")
    result = cli("build", "*.yaml", "missing.yaml", "--out", "deep/out")
    assert result.status == 1 and files() == ["deep/out/c.sm_80.cu", "deep/out/c.sm_90.cu"]
    starts = ["error: missing.yaml: no such file", "error: a.yaml:1: format: got 'mxfp9'", "error: b.yaml:2: tile: got"]
    assert [line[: len(start)] for line, start in zip(result.err.splitlines(), starts, strict=True)] == starts


def test_build_warns_of_a_tile_that_copies_the_weights(cli):
    Path("tiled.yaml").write_text("a: bf16\nb: mxfp4\ntile: [128, 128, 64]")
    result = cli("build", "tiled.yaml", "--target", "sm_90", "--source-only")
    assert result.status == 0 and result.err.startswith("warning: With tile [128, 128, 64], every call copies")


def test_build_replaces_only_what_it_generated(cli):
    Path("small.yaml").write_text(SMALL)
    out, mine = Path("small.sm_90.cu"), Path("mine.cu")
    command = ("build", "small.yaml", "--out", ".", "--target", "90", "--source-only")
    assert cli(*command).status == 0
    text = out.read_text()
    out.write_text(text + "// an edit\n")
    assert cli(*command).status == 0 and out.read_text() == text

    out.write_text("my own kernel")
    assert "not a file that mxgen generated" in cli(*command).err and out.read_text() == "my own kernel"
    out.unlink()
    mine.write_text(text + "// an edit\n")
    out.symlink_to(mine)
    assert cli(*command).status == 1 and out.is_symlink() and mine.read_text().endswith("an edit\n")


def test_several_targets(cli):
    assert cli("build", "dequantize_mxfp4", "--target", "80,8.6", "--target", "sm80", "--source-only").status == 0
    assert files() == [f"generated/dequantize_mxfp4.sm_{n}.cu" for n in (80, 86)]
    assert cli("build", "dequantize_mxfp4", "--target", "all", "--source-only").status == 0 and len(files()) == 10


def test_a_specs_text_never_reaches_the_source(cli):
    Path("clean.yaml").write_text(SMALL)
    Path("{{7*7}}\n#error.yaml").write_text(f"# {{% include 'x' %}} */\n{SMALL}")
    assert cli("build", ".", "--target", "90", "--source-only").status == 0
    odd, clean = (Path(name).read_text() for name in files())
    assert odd.replace("__7_7____error", "clean") == clean


def test_a_full_disk_leaves_no_half_written_file(cli):
    Path("small.yaml").write_text(SMALL)
    limited = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)); import mxgen.__main__"
    result = in_a_child(limited, "build", "small.yaml", PYTHONDONTWRITEBYTECODE="1")
    assert result.returncode == 1 and files() == []
    assert [line.partition(":")[0] for line in result.stderr.splitlines()] == ["warning", "error", "error"]
    assert "did not keep 2 of 2 kernels: it cannot be written (File too large)" in result.stderr


SMALL_OPS = {
    "dequantize": SMALL,
    "quantize": "op: quantize\nformat: mxfp8\nin_dtype: bf16",
    "gemm": "format: bf16\ntile: [64, 64, 64]",
    "grouped_gemm": "op: grouped_gemm\nformat: bf16\ntile: [64, 64, 64]",
}


@pytest.mark.parametrize("op", SMALL_OPS)
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("MXGEN_CACHE_DIR", "op.yaml/cache", r"cannot be written \(Not a directory\)\. Set MXGEN_CACHE_DIR"),
        ("MXGEN_CACHE_LIMIT_MB", "0", "limit of 0 MiB left no room.*Raise MXGEN_CACHE_LIMIT_MB"),
    ],
)
def test_a_build_that_is_not_kept_fails(cli, monkeypatch, op, variable, value, message):
    monkeypatch.setattr(nvrtc, "to_binary", lambda source, arch: Binary(arch, b"", ""))
    monkeypatch.setenv(variable, value)
    Path("op.yaml").write_text(SMALL_OPS[op])
    result = cli("build", "op.yaml", "--target", "sm_80")
    assert result.status == 1 and re.search(rf"error: the cache in .* did not keep (\d+) of \1 .*{message}", result.err)
    assert cli("build", "op.yaml", "--target", "sm_80", "--source-only").status == 0


def test_a_build_that_is_kept_in_part_fails(cli, monkeypatch):
    monkeypatch.setattr(nvrtc, "to_binary", lambda source, arch: Binary(arch, bytes(2**20), ""))
    command = ("build", "dequantize_mxfp4", "--target", "90", "--jobs", "1")
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "1.9")
    result = cli(*command)
    assert result.status == 1 and "did not keep 1 of 2 kernels" in result.err and "; 1 kernel in" in result.out
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "4")
    assert cli(*command).status == 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("build", "dequantize_mxfp4", "--target", "sm_70"), 2, "--target: got 'sm_70', expected one of sm_80"),
        (("inspect", "dequantize_mxfp4", "--target", "sm_75"), 2, "--target: got 'sm_75', expected one of sm_80"),
        (("build", "dequantize_mxfp4", "--out", os.devnull), 2, "--out: got /dev/null, expected a folder"),
        (("inspect", "dequantize_mxfp4", "--kernel", "nope"), 2, "--kernel: got 'nope', expected one of dequantize"),
        (("inspect", "dequantize_mxfp4", "--ptx", "--sass"), 2, "expected at most one"),
        (("inspect", "weight_mxfp4", "--launches"), 2, "--launches: expected it with a --shape"),
        (("inspect", "weight_mxfp4", "--shape", "16x16"), 2, "--shape: got '16x16', expected positive sizes as MxNxK"),
        (("inspect", "weight_mxfp4", "--shape", "1x64x64", "--kernel", "gemv"), 2, "did you mean '*gemv*'"),
        (("build", "quantize_mxfp4", "--shape", "1x64x64"), 2, "as MxK for spec quantize_mxfp4"),
        (("tune", "weight_mxfp4", "--shape", "16x16"), 2, "--shape: got '16x16'"),
        (("tune", "--suite", "nope"), 2, "--suite: got 'nope'"),
        (("build", "."), 1, ".: this folder has no .yaml or .yml file"),
        (("inspect", "mx_fp8_bf61"), 1, "did you mean 'mx_fp8_bf16'"),
        (("check", "nope.yaml"), 1, "nope.yaml: no such file"),
        (("specs", "nope.yaml"), 1, "nope.yaml: no such file"),
        (("bench", "--from", "nope.json"), 1, "nope.json: cannot be read"),
        pytest.param(("check",), 1, "no kernel was run", marks=no_gpu),
    ],
)
def test_errors_are_one_line(cli, arguments, status, message):
    result = cli(*arguments)
    assert (result.status, result.out, files()) == (status, "", [])
    assert result.err.startswith("error: ") and message in result.err and result.err.count("\n") == 1


def test_help_texts_are_whole(cli):
    listing = " ".join(cli("--help").out.split())
    for name, command in typer.main.get_command(app).commands.items():
        assert " ".join([name, *command.help.partition("\n\n")[0].split()]) in listing
        own = "".join(cli(name, "--help").out.split())
        assert [each.name for each in command.params if "".join((each.help or "?!").split()) not in own] == []


def test_specs_lists_each_shipped_spec_on_a_line(cli):
    lines = cli("specs").out.splitlines()[1:]
    assert [line.split()[0] for line in lines] == sorted(path.stem for path in resources.SPECS.iterdir())
    assert len({line.split(None, 1)[1] for line in lines}) == len(lines)
    Path("mine.yaml").write_text("a: bf16\nb: {format: nvfp4, scale_layout: swizzled}\nepilogue: gelu")
    assert cli("specs", ".").out.splitlines()[1:] == ["mine  gemm  bf16 by swizzled nvfp4, then gelu, to bf16"]


def test_schema_prints_json(cli):
    assert json.loads(cli("schema").out) == json_schema()


def test_inspect_prints_source_ptx_and_machine_code(cli):
    command = ("inspect", "dequantize_mxfp4", "--target", "sm_120")
    assert cli(*command).out == mxgen.load("dequantize_mxfp4").source("sm_120")
    assert cli("inspect", "quantize_mxfp8").out == mxgen.load("quantize_mxfp8").source()
    assert ".target sm_120a" in cli(*command, "--ptx").out
    if mxgen.compiler.nvdisasm.find_nvdisasm() is None:
        pytest.skip("needs nvdisasm")
    assert "STG" in cli(*command, "--sass").out


def test_inspect_and_build_take_one_call(cli):
    op, call = mxgen.load("weight_mxfp4"), ("weight_mxfp4", "--shape", "1x4096x4096", "--target", "sm_80")
    (name,) = cli("inspect", *call, "--names").out.split()
    assert name.startswith("gemv_") and cli("inspect", *call).out == op.source("sm_80", name)
    assert cli("inspect", *call, "--launches").out == f"{op.launches((1, 4096, 4096), 'sm_80')}\n"

    assert cli("build", *call).status == 0 and files() == ["generated/weight_mxfp4.1x4096x4096.sm_80.cu"]
    assert Path(files()[0]).read_text().endswith(op.source("sm_80", shape="1x4096x4096"))
    assert [line.split()[0] for line in cli("cache").out.splitlines()[1:-1]] == [name]


def test_inspect_takes_a_pattern_of_kernels(cli):
    command = ("inspect", "weight_mxfp4", "--target", "sm_80", "--names")
    every, some = cli(*command).out.split(), cli(*command, "--kernel", "gemv_*_[24]x*").out.split()
    assert 1 < len(some) < len(every) and some == [name for name in every if re.match("gemv_.*_[24]x", name)]


def test_inspect_says_what_an_epilogue_fuses(cli):
    command = ("inspect", "mx_fp8_geglu_mxfp8", "--target", "sm_80")
    line, _, source = cli(*command).out.partition("\n\n")
    assert line.endswith("the matmul fuses the bias, the expression and the cast; no pass follows.")
    assert source == mxgen.load("mx_fp8_geglu_mxfp8").source("sm_80")
    assert "finish_geglu_to_mxfp8_swizzled" in cli(*command, "--names").out.split()


def test_check_passes_right_kernels(cli, device):
    result = cli("check", "dequantize_mxfp4", "swiglu_mxfp8", "fp8_row_bf16")
    assert result.status == 0 and "3 of 3 specs matched" in result.out, result.out


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(path.stem for path in resources.SPECS.iterdir()))
def test_check_passes_every_shipped_spec_on_the_gpu(name, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["check", name])
    assert stop.value.code == 0, capsys.readouterr()


@pytest.mark.gpu
def test_a_cache_built_with_no_gpu_serves_every_m(cli):
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    built = in_a_child("import mxgen.__main__", "build", "weight_mxfp4", "--target", target, CUDA_VISIBLE_DEVICES="")
    assert built.returncode == 0, built.stderr
    serve = """if True:
        import torch, mxgen
        codes = torch.full((4096, 2048), 0x22, dtype=torch.uint8, device="cuda")  # pairs of ones
        w = mxgen.QTensor(codes, torch.full((4096, 128), 127, dtype=torch.uint8, device="cuda"), "mxfp4")
        x = torch.ones(16384, 4096, dtype=torch.bfloat16, device="cuda")
        for m in (*range(1, 300, 7), *range(300, 16384, 997), 16384):
            assert (mxgen.gemm(x[:m], w) == 4096).all(), m
    """
    served = in_a_child(serve, MXGEN_NO_COMPILE="1")
    assert served.returncode == 0, served.stderr


def test_check_fails_a_kernel_that_computes_something_else(cli, device, monkeypatch):
    real = cast.dequantize
    monkeypatch.setattr(cast, "dequantize", lambda q, dtype: real(q, dtype=dtype).roll(1, -1))
    result = cli("check", "dequantize_mxfp4")
    assert result.status == 1 and "FAILED  dequantize_mxfp4: shape (128, 256): value[0, " in result.out


def test_doctor(cli, monkeypatch):
    healthy = cli("doctor")
    assert healthy.status == 0 and re.search(r"ok +NVRTC +1[23]\.", healthy.out) and re.search("ok +cache", healthy.out)

    def missing(*_):
        raise mxgen.CompileError("NVRTC could not be loaded")

    monkeypatch.setattr(nvrtc, "to_binary", missing)
    monkeypatch.setattr(driver, "describe", lambda: (13020, [("Tesla T4", (7, 5), 40)]))
    monkeypatch.setenv("MXGEN_CACHE_DIR", os.devnull)
    sick = cli("doctor")
    assert sick.status == 1
    for line in ("PROBLEM +NVRTC", r"CUDA 13\.2", "PROBLEM +GPU 0 +Tesla T4 is sm_75", "cannot be written"):
        assert re.search(line, sick.out)


def test_a_chip_that_only_nvrtc_knows_is_usable_and_gets_its_own_build(cli, monkeypatch, tmp_path):
    if 88 not in nvrtc.supported_archs():
        pytest.skip("needs NVRTC 13")
    monkeypatch.setattr(driver, "describe", lambda: (13020, [("Newcomer", (8, 8), 12)]))
    assert re.search("ok +GPU 0 +Newcomer, sm_88.*\nnote +GPU 0 .*portable", cli("doctor").out)
    built = cli("build", "dequantize_mxfp4", "--out", str(tmp_path))
    assert built.status == 0 and re.search("dequantize_mxfp4 +sm_88", built.out)


def test_doctor_changes_nothing_and_counts_only_sound_kernels(cli, tmp_path, monkeypatch):
    assert re.search("ok +cache .* 0 kernels", cli("doctor").out) and not (tmp_path / "cache").exists()
    assert cli("build", "dequantize_mxfp4", "--target", "90").status == 0
    first, second = tmp_path.glob("cache/kernels/*")
    first.write_bytes(b"damaged")
    assert re.search("ok +cache .* 1 kernel that", cli("doctor").out)
    second.chmod(0o666)
    assert re.search("note +cache .* 0 kernels .* can be written by anyone", cli("doctor").out)
    second.unlink()
    monkeypatch.setenv("MXGEN_NO_COMPILE", "1")
    assert re.search("PROBLEM +cache .* 0 kernels .* MXGEN_NO_COMPILE is set", cli("doctor").out)
    monkeypatch.setenv("MXGEN_CACHE_LIMIT_MB", "0")
    assert "cannot be written (MXGEN_CACHE_LIMIT_MB is 0)" in cli("doctor").out


def test_200_specs_take_at_most_ten_times_as_long_as_20(cli):
    """Each has two kernels of its own. NVRTC, whose time is the same for each kernel, is left out."""
    code = (
        "from mxgen.compiler import Binary, nvrtc; "
        "nvrtc.to_binary = lambda source, arch: Binary(arch, source.encode(), ''); import mxgen.__main__"
    )
    recipes = itertools.product(ELEMENTS, (16, 32, 64, 128, "row"), list(SCALES)[:3], WIDE)
    texts = [
        f"op: dequantize\ndtype: {d}\ngroup_size: {g}\nscale_format: {s}\nout_dtype: {o}" for d, g, s, o in recipes
    ]

    def seconds(folder, chosen):
        Path(folder).mkdir()
        for index, text in enumerate(chosen):
            Path(folder, f"{index}.yaml").write_text(text)
        began = os.times()
        result = in_a_child(code, "build", folder, "--target", "sm_90", MXGEN_CACHE_DIR=f"{folder}/cache")
        assert f"{len(chosen)} source files in generated; {2 * len(chosen)} kernels" in result.stdout, result.stderr
        return os.times().children_user - began.children_user

    assert seconds("many", texts[:200]) < 10 * seconds("few", texts[:200:10])
