"""`mxgen export`: its launcher gives the driver what the Python op does, and its files compile and link."""

import os
import pickle
import random
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from mxgen.codegen import render
from mxgen.export import files, plans
from mxgen.export.formulas import Formula, fit
from mxgen.ops.dispatch import substituted
from mxgen.targets import TARGETS, Machine
from tests.integration import test_cli
from tests.ops.test_calls import CPU, Recorder
from tests.support.exporting import cuda_headers, exported_call, needs_nvcc, python_call

cli = test_cli.cli

MOCK = Path(__file__).parents[1] / "support/mock_driver"
INVALID_VALUE = 1
RESIDUAL = {"a": "bf16", "b": "mxfp4", "epilogue": "silu(y) * r + skip", "inputs": {"r": "row", "skip": "matrix"}}
TO_NVFP4 = {"format": "nvfp4", "epilogue": "swiglu", "out_format": "nvfp4"}
STEERED = {"format": "fp8_row", "n": 512, "k": 2048, "schedule": {"split_k": 2, "stages": 3}}
RMSNORM = {"op": "quantize", "format": "nvfp4", "scale_layout": "swizzled", "prologue": "rmsnorm"}

# By name: the spec, the shape, the target, the values of M that are planned and compared, and further options.
EXPORTS = {
    "residual": (RESIDUAL, "4096x4096x4096", "sm_90", (1, 2, 17, 18, 20, 64, 385, 390, 650, 700, 4096), {"r": "fp32"}),
    "fp8": ("fp8_tensor_e5m2_fp8", "2500x2304x8192", "sm_90", (3, 130, 140, 150, 2500), {"bias": "fp32"}),
    "overlapped": ("weight_mxfp4", "8192x8192x4096", "sm_90", (7900, 8000, 8192), {}),
    "shifted": ("mx_fp4_bf16", "2000x4096x1024", "sm_90", (1900, 1999, 2000), {}),
    "to_nvfp4": (TO_NVFP4, "300x256x528", "sm_120", (1, 300), {}),
    "fp6": ("mx_fp6_bf16", "2000x256x512", "sm_100", (1, 129, 300, 2000), {}),
    "steered": (STEERED, "99x512x2048", "sm_90", (1, 98, 99), {}),
    "stack": ("fp8_row_bf16", "3x70x136x200", "sm_80", (1, 69, 70), {}),
    "grouped": ("grouped_weight_mxfp4_swiglu_oai", "4x100x512x256", "sm_90", (1, 7, 399), {}),
    "rmsnorm": (RMSNORM, "300x1024", "sm_90", (*range(1, 20), 127, 128, 129, 256, 300), {}),
    "zero_points": ({"a": "bf16", "b": "int4_g128_zp"}, "40x256x512", "sm_90", (1, 40), {}),
    "dequantize": ("dequantize_mxfp4", "40x96", "sm_89", range(1, 41), {}),
}


def without_its_body(kernel):
    """The real `Params`, for a host compiler."""
    head, name = render(kernel).partition("constexpr int THREADS")[0], kernel.name
    registered = f'const int registered = mock_register((const void*){name}, "{name}", sizeof(Params));'
    return f'{head}extern "C" __global__ void {name}(const Params) {{}}\n{registered}\n}}\n'


def real_program(call, m):
    with substituted(CPU, recorder := Recorder(call.machine)):
        given, run = python_call(call, m, lambda shape, dtype: torch.empty(shape, dtype=dtype))
        tensors = given | run()
    return recorder.programs[-1], {name: tensor.nbytes for name, tensor in tensors.items()}


class Exports:
    """All in one library, with kernels that do nothing, on the mock driver."""

    def __init__(self, folder, exports):
        self.folder, self.calls, self.plans = folder, {}, {}
        for name, (spec, shape, target, rows, types) in exports.items():
            options = {"eps": 1e-5} if spec is RMSNORM else {}
            call = self.calls[name] = exported_call(spec, shape, Machine.typical(TARGETS[target]), types, **options)
            self.plans[name] = plans.plans_for(call.program, rows)
            with mock.patch.object(files, "render", without_its_body):
                for file, text in files.file_texts(name, call, self.plans[name]).items():
                    (folder / file).write_text(text)
        sources = "".join(f'#include "{name}.cu"\n' for name in exports)
        (folder / "all.cpp").write_text(f'#include "{MOCK}/cudart.cpp"\n{sources}')
        shared = ["g++", "-std=c++17", "-shared", "-fPIC", "-w"]
        driver = [MOCK / "libcuda.cpp", "-Wl,-soname,libcuda.so.1", "-ldl", "-o", "libcuda.so.1"]
        for arguments in (driver, ["-I", cuda_headers(), "all.cpp", "libcuda.so.1", "-o", "all.so"]):
            subprocess.run([*shared, *arguments], cwd=folder, check=True)

    def run(self, jobs):
        """For each (name, m, program, options): the status and launches of the export, and those of the program."""
        named = [(name, [each.name for each in self.calls[name].tensors], *rest) for name, *rest in jobs]
        (path := self.folder / "jobs").write_bytes(pickle.dumps(named))
        variables = {"LD_LIBRARY_PATH": str(self.folder), "MOCK_LOG": str(self.folder / "launches")}
        command = [sys.executable, "-m", "tests.support.mock_driver.exported", self.folder / "all.so", path]
        subprocess.run(command, cwd=MOCK.parents[2], env=os.environ | variables, check=True)
        return pickle.loads(path.read_bytes())


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return Exports(tmp_path_factory.mktemp("exports"), EXPORTS)


def value_at(function, m):
    if isinstance(function, Formula):
        return function.slope * m + function.rise * ((m + function.lead) // function.period) + function.constant
    piece = [each for each in function if each.first_m <= m][-1]
    return piece.value + piece.slope * (m - piece.first_m)


@needs_nvcc
def test_the_driver_gets_the_same_bytes_as_from_python(exports):
    jobs = []
    for name, (_, _, _, rows, _) in EXPORTS.items():
        for m in rows:
            program, nbytes = real_program(exports.calls[name], m)
            assert {buffer: value_at(size, m) for buffer, size in exports.plans[name].nbytes.items()} == nbytes
            assert program.workspace_bytes <= exports.plans[name].workspace_bytes
            jobs.append((name, m, program, {}))
    jobs += [(*job[:3], {"variables": {"MOCK_VERSION": "13020"}}) for job in jobs if job[0] == "fp6"]
    for (name, m, program, _), (from_c, from_python) in zip(jobs, exports.run(jobs), strict=True):
        assert from_c == from_python and len(from_c[1]) == len(program.launches), f"{name} at M = {m}"

    kernels = " ".join(kernel.name for each in exports.plans.values() for kernel in each.kernels)
    meant = ("gemv", "cluster", "stream_k", "overlap", "partials", "staged_input", "tcgen05", "clear_amax", "shift")
    assert [part for part in meant if part not in kernels] == []


@needs_nvcc
def test_a_wrong_call_launches_nothing_and_a_failure_is_returned(exports):
    wrong = [
        *((m, {}) for m in (0, -1, 4097)),
        (20, {"workspace_bytes": exports.plans["residual"].workspace_bytes - 1}),
        *((20, {"moved": {buffer: (None, 0)}}) for buffer in ("a", "w_scale", "input1", "out", "workspace")),
        *((20, {"moved": {buffer: (buffer, offset)}}) for buffer, offset in (("w", 16), ("out", 8), ("workspace", 64))),
        (20, {"moved": {"out": ("input1", 0)}}),
        (20, {"moved": {"out": ("a", 20 * 8192 - 16)}}),
        (20, {"moved": {"bias": ("workspace", 128)}}),
    ]
    right = [{"bias": (None, 0)}, {"out": ("a", 20 * 8192)}, {"input1": ("a", 0)}]
    jobs = [*wrong, *((20, {"moved": moved}) for moved in right), (20, {"variables": {"MOCK_LAUNCH_STATUS": "2"}})]
    *results, failed = (from_c for from_c, _ in exports.run([("residual", m, None, options) for m, options in jobs]))
    assert results[: len(wrong)] == [(INVALID_VALUE, [])] * len(wrong)
    assert all(status == 0 and launches for status, launches in results[len(wrong) :]) and failed == (2, [])


@pytest.mark.parametrize(
    ("function", "is_formula"),
    [
        (lambda m: 2**40 - 3 * m, True),
        (lambda m: 512 * -(-m // 128), True),
        (lambda m: m % 96, True),
        (lambda m: -(-3 * m // 4), True),
        (lambda m: min(132, 8 * -(-m // 16)), False),
        (lambda m: random.Random(m).randrange(3), False),
    ],
)
def test_a_fit_gives_every_value(function, is_formula):
    for rows in (range(1, 700), [m for m in range(65, 700) if m % 64], range(64, 700, 64), (5, 9), (3,)):
        found = fit(rows, values := [function(m) for m in rows])
        assert [value_at(found, m) for m in rows] == values
        assert isinstance(found, Formula) == is_formula or len(rows) < 20


def test_other_processes_give_the_same_files_and_warnings(cli, monkeypatch):
    Path("copy.yaml").write_text("a: bf16\nb: mxfp4\ntile: [128, 128, 64]\nn: 8192\nk: 8192\n")
    command = ("export", "copy.yaml", "--shape", "5x8192x8192", "--target", "sm_90")
    alone = cli(*command, "--out", "one")
    warned = alone.err.splitlines()
    assert alone.status == 0 and "copies all 8192 by 8192 weights" in warned[0] and len(set(warned)) == len(warned)
    monkeypatch.setattr(plans, "BATCH", 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert cli(*command, "--out", "several").err == alone.err
    assert all(Path("one", file).read_text() == Path("several", file).read_text() for file in ("copy.h", "copy.cu"))


def test_only_the_specs_name_reaches_the_files(cli):
    text = "a: bf16\nb: mxfp4\nepilogue: -(y + secret) * max(stolen, 0.5)\ninputs: {stolen: column, secret: scalar}\n"
    Path("4-bit.v2.yaml").write_text(text)
    result = cli("export", "4-bit.v2.yaml", "--shape", "1x64x64", "--sms", "7", "--dtype", "secret=fp32")
    assert "input0 is secret\ninput1 is stolen\n" in result.out
    header, source = (Path(f"spec_4_bit_v2.{suffix}").read_text() for suffix in ("h", "cu"))
    assert "// out = -(y + input0) * max(input1, 0.5), where y = a @ w.T + bias\n" in header and "for 7 SMs" in header
    assert "// fp32 (1). Bytes: 4. Aligned to 4.\n    const void* input0;" in header
    assert not re.search("secret|stolen", header + source)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("weight_mxfp4", "--shape", "8x64"), 2, "--shape: got '8x64'"),
        (("quantize_mxfp4", "--shape", "2000000x64"), 2, "--shape: got 2000000 rows, expected at most"),
        (("weight_mxfp4", "--shape", "8x64x64", "--name", "a b"), 2, "--name: got 'a b'"),
        (("weight_mxfp4", "--shape", "8x64x64", "--dtype", "bias=e4m3"), 2, "--dtype: got 'bias=e4m3'"),
        (("weight_mxfp4", "--shape", "8x64x64", "--dtype", "skip=fp32"), 2, "--dtype: got one for 'skip'"),
        (("quantize_mxfp4", "--shape", "8x64", "--eps", "1e-5"), 2, "--eps: got 1e-05"),
        (("rmsnorm_mxfp8", "--shape", "8x64", "--eps", "nan"), 2, "--eps: got nan"),
        (("moe_mxfp4", "--shape", "8x4x2x64x64"), 1, "cannot be exported"),
        (("weight_mxfp4", "--shape", "8x64x64", "--name", "mine"), 1, "mine.cu: not a file that mxgen generated"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(cli, arguments, status, message):
    Path("mine.cu").write_text("my own")
    result = cli("export", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (status, "", 1) and message in result.err
    assert test_cli.files() == ["mine.cu"] and Path("mine.cu").read_text() == "my own"
