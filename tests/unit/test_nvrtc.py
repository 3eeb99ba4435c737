"""Which NVRTC is loaded, and what is said when it is missing or too old."""

import ctypes
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import cuda.bindings
import pytest

from mxgen.cli import main
from mxgen.compiler import compile_source, libnvrtc, nvrtc
from mxgen.compiler.cache import cache_key
from mxgen.compiler.nvdisasm import find_nvdisasm
from mxgen.errors import CompileError
from mxgen.targets import TARGETS

EMPTY = 'extern "C" __global__ void empty() {}'
FOLDERS = {12: "nvidia/cuda_nvrtc/lib", 13: "nvidia/cu13/lib"}
FUNCTIONS = ["GetErrorString", "GetNumSupportedArchs", "GetSupportedArchs", "CreateProgram", "CompileProgram"]
FUNCTIONS += ["DestroyProgram", *(f"Get{x}{size}" for x in ("ProgramLog", "PTX", "CUBIN") for size in ("", "Size"))]


def fake_nvrtc(site, major, minor):
    """A library where pip would put it, which can only tell its version."""
    path = site / FOLDERS[major] / f"libnvrtc.so.{major}"
    path.parent.mkdir(parents=True)
    source = f'extern "C" int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}'
    source += "".join(f'extern "C" int nvrtc{name}() {{ return 1; }}' for name in FUNCTIONS)
    command = ["g++", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-o", path, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return path


def loaded_beside(bindings, site, first=""):
    """NVRTC's version, or the error, in a process that has this version of cuda-bindings and no torch."""
    code = f"""if True:
        import ctypes, sys, cuda.bindings, mxgen.compiler
        cuda.bindings.__version__ = {bindings!r}
        {first}
        try:
            print(mxgen.compiler.nvrtc_version())
        except mxgen.CompileError as error:
            print(error)
        assert "torch" not in sys.modules
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_loaded_nvrtc_is_the_installed_one_of_the_bindings_major_version():
    major, minor = nvrtc.nvrtc_version()
    package = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}[major]
    assert cuda.bindings.__version__.startswith(f"{major}.")
    assert metadata.version(package).startswith(f"{major}.{minor}.")
    assert f"release {major}.{minor}," in nvrtc.to_ptx(EMPTY, "sm_90a")


@pytest.mark.parametrize(("bindings", "other", "expected"), [("12.9.4", 13, "(12, 77)"), ("13.0.3", 12, "(13, 77)")])
def test_with_both_installed_the_bindings_decide_whatever_is_loaded(bindings, other, expected, tmp_path):
    paths = {major: fake_nvrtc(tmp_path, major, 77) for major in FOLDERS}
    assert loaded_beside(bindings, tmp_path) == expected
    assert loaded_beside(bindings, tmp_path, f"ctypes.CDLL({str(paths[other])!r}, ctypes.RTLD_GLOBAL)") == expected


def test_an_nvrtc_before_12_8_is_refused(tmp_path):
    fake_nvrtc(tmp_path, 12, 6)
    assert "got version 12.6, expected 12.8 or later" in loaded_beside("12.9.4", tmp_path)


def test_unknown_bindings_are_refused(tmp_path):
    assert "cuda-bindings: got version 11.8.7, expected 12 or 13" in loaded_beside("11.8.7", tmp_path)


@pytest.mark.parametrize(("major", "package"), [(12, "nvidia-cuda-nvrtc-cu12>="), (13, "nvidia-cuda-nvrtc>=")])
def test_the_other_major_version_never_stands_in(major, package, monkeypatch):
    asked = []

    def missing(name):
        asked.append(Path(name).name)
        raise OSError("no such file")

    monkeypatch.setattr(cuda.bindings, "__version__", f"{major}.9.4")
    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(CompileError, match=f"NVRTC could not be loaded.*no such file.*pip install '{package}"):
        libnvrtc.load.__wrapped__()
    assert len(asked) == 1 and f".so.{major}" in asked[0]


def test_the_options_follow_the_version_and_are_in_the_key(monkeypatch):
    for version, has_cache in (((12, 8), False), ((12, 9), True), ((13, 0), True)):
        monkeypatch.setattr(nvrtc, "nvrtc_version", lambda version=version: version)
        assert ("--no-cache" in nvrtc.options()) == ("--no-cache" in cache_key(EMPTY, "sm_80")) == has_cache


@pytest.mark.parametrize("compiler", [nvrtc.to_binary, nvrtc.to_ptx, compile_source])
@pytest.mark.parametrize(
    ("arch", "loaded", "needed"), [("sm_103a", 8, "12.9"), ("sm_121a", 8, "12.9"), ("sm_110a", 9, "13.0")]
)
def test_a_newer_target_names_both_versions(compiler, arch, loaded, needed, monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtc_version", lambda: (12, loaded))
    with pytest.raises(CompileError, match=f"^{arch} needs NVRTC {needed} or later, and this is NVRTC 12.{loaded}"):
        compiler(EMPTY, arch)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_compiles_if_it_is_supported_and_else_says_what_it_needs(name):
    arch = TARGETS[name].arch
    if int(name.removeprefix("sm_")) in nvrtc.supported_archs():
        assert nvrtc.to_binary(EMPTY, arch).entries == ["empty"]
    else:
        with pytest.raises(CompileError, match=f"^{arch} needs NVRTC"):
            nvrtc.to_binary(EMPTY, arch)


def test_build_goes_on_past_a_target_that_is_too_new(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(nvrtc._FIRST_WITH_ARCH, "sm_103a", (99, 0))
    monkeypatch.setenv("MXGEN_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(SystemExit) as stop:
        main(["build", "dequantize_mxfp4", "--target", "sm_103,sm_90", "--out", str(tmp_path / "out")])
    assert stop.value.code == 1 and capsys.readouterr().err.count("needs NVRTC 99.0") == 1
    assert [path.name for path in tmp_path.glob("out/*")] == ["dequantize_mxfp4.sm_90.cu"]


def test_nvdisasm_is_found_behind_a_cuda_12_wheel(tmp_path, monkeypatch):
    """Those wheels make `nvidia` an ordinary package, which hides its folders elsewhere on the path."""
    program = tmp_path / "second/nvidia/cu13/bin/nvdisasm"
    for path in (tmp_path / "first/nvidia/__init__.py", program):
        path.parent.mkdir(parents=True)
        path.touch()
    monkeypatch.syspath_prepend(tmp_path / "second")
    monkeypatch.syspath_prepend(tmp_path / "first")
    assert find_nvdisasm() == str(program)
