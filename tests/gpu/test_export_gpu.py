"""A C++ program of several exports gives the Python op's bits, in its kernel time. Run with -s to see the times."""

import itertools
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mxgen.cli import main
from mxgen.export.files import nvcc_flags
from mxgen.ops.dispatch import device_for
from tests.support.exporting import exported_call, needs_nvcc, python_call

pytestmark = [pytest.mark.gpu, needs_nvcc, pytest.mark.timeout(400)]

PROGRAM = Path(__file__).parents[1] / "support/run_exports.cpp"
CALLS, REPLAYS = 50, 21
ROWS = (1, 7, 16, 100, 700, 2048)
SHAPES = {
    "weight_mxfp4": "2048x4096x4096",
    "weight_mxfp4_swiglu": "2048x4096x4096",
    "fp8_block_residual": "2048x4096x4096",
    "mx_fp8_geglu_mxfp8": "2048x4096x2048",
    "grouped_fp8_row": "8x256x2048x2048",
    "quantize_nvfp4": "2048x4096",
    "rmsnorm_mxfp8": "2048x4096",
    "dequantize_mxfp4": "2048x4096",
}


def machine():
    return device_for(torch.device("cuda", torch.cuda.current_device())).machine


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds the program, `run_exports`."""
    folder, target = tmp_path_factory.mktemp("exports"), machine().target
    for name, shape in SHAPES.items():
        with pytest.raises(SystemExit, match="0"):
            main(["export", name, "--shape", shape, "--target", target.name, "--out", str(folder)])
    includes = "".join(f'#include "{name}.h"\n' for name in SHAPES)
    (folder / "exports.inc").write_text(f"{includes}#define EXPORTS {' '.join(f'EXPORT({n})' for n in SHAPES)}\n")

    def nvcc(*arguments):
        subprocess.run(["nvcc", *nvcc_flags(target), *arguments], cwd=folder, check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: nvcc("-c", f"{name}.cu"), SHAPES))
    nvcc("-I.", PROGRAM, *(f"{name}.o" for name in SHAPES), "-o", "run_exports")
    return folder


def bytes_of(tensor):
    return tensor.reshape(-1).view(torch.uint8).cpu().numpy().tobytes()


def microseconds(run):
    """As the program times its launches."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / CALLS


@pytest.mark.parametrize("name", SHAPES)
def test_the_same_bits_in_the_same_time(folder, name):
    torch.manual_seed(0)
    call, ratios = exported_call(name, SHAPES[name], machine()), []
    for m in ROWS:
        given, run = python_call(call, m, lambda shape, dtype: torch.randn(shape, device="cuda").to(dtype))
        expected = {buffer: bytes_of(tensor) for buffer, tensor in run().items()}
        for buffer, tensor in given.items():
            (folder / buffer).write_bytes(bytes_of(tensor))
        files = [f"{len(expected[each.name])}>{each.name}" if each.written else each.name for each in call.tensors]
        exported = float(subprocess.check_output(["./run_exports", name, str(m), *files], cwd=folder))
        assert [buffer for buffer, right in expected.items() if (folder / buffer).read_bytes() != right] == [], m
        ratios.append(exported / (python := microseconds(run)))
        print(f"{name} at M = {m}: exported {exported:.2f} us, Python {python:.2f} us, ratio {ratios[-1]:.3f}")
    assert statistics.geometric_mean(ratios) <= 1.03
