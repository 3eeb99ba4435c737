"""`python -m tests.mock_driver.cases NAME` runs one check. It needs the mock first on the library path."""

import gc
import itertools
import json
import multiprocessing
import os
import struct
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import driver as cuda

from mxgen.compiler import Binary
from mxgen.errors import DeviceError
from mxgen.formats import BF16, E4M3, FP32, get_format
from mxgen.plan.gemm.catalogue import example_problem
from mxgen.plan.gemm.select import candidates, plan_gemm
from mxgen.plan.program import NULL, WORKSPACE, Buffer, Long, Pointer, Program, TensorMap
from mxgen.runtime import driver, gpu
from mxgen.targets import TARGETS, Machine

OUT_OF_MEMORY, NO_DEVICE = "2", "100"
CLUSTER, EARLY_START = [4, 2, 1, 1], [6, 1, 0, 0]
X, Y = 0x7F00_0000_0000, 0x7F11_0000_0000
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def launches():
    """Those since the last call."""
    log = Path(os.environ["MOCK_LOG"])
    lines = log.read_text().splitlines()
    log.unlink()
    return [json.loads(line) for line in lines]


def prepared(index=0):
    """A launcher for one kernel with every kind of argument."""
    device = gpu.open_gpu(index)
    x, y = Pointer(Buffer("x", 2**34)), Pointer(Buffer("y", 64))
    args = {
        "count": -3,
        "to": y + 8,
        "map": TensorMap(x + 32, "u16", (100, 7, 2), (208, 2**33), (64, 8, 1), 128),
        "factor": 1.5,
        "stride": Long(-(2**40)),
        "nothing": NULL,
        "no_map": TensorMap(NULL, "u8", (0, 1, 1), (0, 0), (128, 8, 1)),
    }
    program = Program(device.machine)
    program.launch("probe", "", None, args, grid=(6, 3, 2), threads=384, shared_bytes=200_000, cluster=2)
    return device.prepare(program, ("x", "y"))


def params(x, y):
    """What `prepared` must pass: two maps, in the mock's own layout, and then the rest as a C struct."""
    map = struct.pack("<12Q32x", x + 32, 1, 3, 3, 100, 7, 2, 208, 2**33, 64, 8, 1)
    return (map + bytes(128) + struct.pack("<i4xQf4xqQ24x", -3, y + 8, 1.5, -(2**40), 0)).hex()


def assert_refused(call, *words):
    try:
        call()
    except DeviceError as error:
        assert all(word in str(error) for word in words) and "\n" not in str(error), error
    else:
        raise AssertionError("nothing was raised")


def current_context():
    return int(cuda.cuCtxGetCurrent()[1])


def in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


@case
def the_driver_gets_the_launch_as_planned():
    assert driver.describe() == (13000, [("Mock 0", (9, 0), 132), ("Mock 1", (9, 0), 132)])
    launch = prepared()
    gc.collect()
    calls = [(0, X, Y), (2**45, X, Y + 4), (0, X + 2**33, Y), (0, X, Y)]
    for stream, *addresses in calls:
        launch(stream, addresses)
    fixed = {"name": "probe", "gpu": 0, "grid": [6, 3, 2], "block": [384, 1, 1], "shared_bytes": 200_000}
    fixed["attributes"] = [CLUSTER, EARLY_START]
    assert launches() == [fixed | {"stream": stream, "params": params(x, y)} for stream, x, y in calls]


@case
def kernels_that_cannot_wait_do_not_start_early():
    device = gpu.Gpu(0, Machine(TARGETS["sm_89"], 4))
    program = Program(device.machine)
    program.launch("probe", "", None, {"count": 1}, grid=1, threads=32)
    device.prepare(program, ())(0, ())
    assert [(launch["attributes"], launch["params"]) for launch in launches()] == [([], "01000000")]


@case
def matmul_plans_obey_the_rules_of_the_driver():
    buffers = ("a", "a_scale", "w", "w_scale", "out", WORKSPACE)
    recipes = [("fp8_1x128", "fp8_128x128"), ("mxfp4", "mxfp4"), ("bf16", "mxfp6_e2m3"), ("mxfp8", "mxfp4")]
    sizes = [(1, 1, 0, BF16), (1, 24, 8192, E4M3), (300, 1, 100, BF16), (70_000, 70_000, 4096, FP32)]
    for target, names, (m, n, k, out) in itertools.product(("sm_90", "sm_100", "sm_120"), recipes, sizes):
        device = gpu.Gpu(0, Machine.typical(TARGETS[target]))
        problem = example_problem(*map(get_format, names), m, n, k, out=out)
        for tiling in candidates(problem, device.machine):
            program = plan_gemm(problem, device.machine, tiling)
            device.prepare(program, buffers)(0, [X] * len(buffers))
            assert [launch["name"] for launch in launches()] == [each.kernel.name for each in program.launches]


@case
def no_driver():
    for _ in range(2):
        assert_refused(prepared, "no NVIDIA driver", "Install driver 580")


@case
def an_old_driver():
    os.environ["MOCK_VERSION"] = "12080"
    assert_refused(prepared, "CUDA 12.8", "CUDA 13.0", "Install driver 580")


@case
def no_visible_gpu():
    os.environ["MOCK_INIT_STATUS"] = NO_DEVICE
    assert_refused(prepared, "CUDA_VISIBLE_DEVICES")


@case
def an_unsupported_gpu():
    os.environ["MOCK_CAPABILITY"] = "75"
    assert_refused(prepared, "Mock 0", "sm_75", "sm_80", "Use another GPU")


@case
def running_out_of_memory_passes():
    os.environ["MOCK_LOAD_STATUS"] = OUT_OF_MEMORY
    assert_refused(prepared, "loading probe", "empty_cache")
    del os.environ["MOCK_LOAD_STATUS"]
    launch = prepared()
    os.environ["MOCK_LAUNCH_STATUS"] = OUT_OF_MEMORY
    assert_refused(lambda: launch(0, (X, Y)), "launching probe", "empty_cache")
    del os.environ["MOCK_LAUNCH_STATUS"]
    launch(0, (X, Y))
    assert [each["params"] for each in launches()] == [params(X, Y)] and current_context() == 0


@case
def loading_during_a_capture():
    os.environ["MOCK_CAPTURING"] = "1"
    prepared()(0, (X, Y))
    strict = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert len(launches()) == 1 and cuda.cuThreadExchangeStreamCaptureMode(strict)[1] == strict


@case
def a_gpu_that_is_not_the_current_one():
    first = cuda.cuDevicePrimaryCtxRetain(driver.handle(0))[1]
    cuda.cuCtxPushCurrent(first)
    for index in (1, 0, 1):
        prepared(index)(0, (X, Y))
        assert [launch["gpu"] for launch in launches()] == [index] and current_context() == int(first)


@case
def new_threads_share_a_launcher():
    launch, streams = prepared(), range(1, 401)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda stream: launch(stream, (X + 256 * stream, Y + stream)), streams))
    seen = sorted((each["stream"], each["params"]) for each in launches())
    assert seen == [(stream, params(X + 256 * stream, Y + stream)) for stream in streams]


@case
def a_thread_may_outlive_the_main_one():
    def serve():
        threading.main_thread().join()
        try:
            prepared()(0, (X, Y))
            assert len(launches()) == 1
        except Exception:
            traceback.print_exc()
            os._exit(1)

    threading.Thread(target=serve).start()


@case
def a_fork_works_before_first_use_and_says_why_not_after():
    in_a_fork(lambda: prepared()(0, (X, Y)))
    prepared()(0, (X, Y))
    assert [each["params"] for each in launches()] == [params(X, Y)] * 2
    in_a_fork(lambda: assert_refused(lambda: prepared()(0, (X, Y)), "fork", "spawn"))


if __name__ == "__main__":
    # The mock's images are no more than the size of the arguments.
    gpu.render = lambda kernel: str(kernel.params_bytes)
    gpu.compile_source = lambda source, arch: Binary(arch, source.encode(), "")
    CASES[sys.argv[1]]()
