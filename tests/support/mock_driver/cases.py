"""`python -m tests.support.mock_driver.cases NAME` runs one check. It needs the mock first on the library path."""

import ctypes
import functools
import gc
import itertools
import json
import multiprocessing
import os
import struct
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cuda.bindings import driver as cuda

from mxgen.compiler import Binary
from mxgen.errors import DeviceError
from mxgen.formats import BF16, E4M3, FP32, get_format
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import candidates, plan_gemm
from mxgen.plan.program import NULL, WORKSPACE, Buffer, Long, Pointer, Program, TensorMap
from mxgen.plan.ranges import range_end, range_of
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.plan.varying import RangePlan
from mxgen.runtime import driver, gpu, machine
from mxgen.runtime.device import OtherSms
from mxgen.targets import TARGETS, Machine

OUT_OF_MEMORY, NO_DEVICE = "2", "100"
CLUSTER, EARLY_START = [4, 2, 1, 1], [6, 1, 0, 0]
X, Y = 0x7F00_0000_0000, 0x7F11_0000_0000
ALL_FLAGS = 2**64 - 1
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


def prepared(index=0, stream=0):
    """A launcher for one kernel with every kind of argument."""
    device = gpu.open_gpu(index).serving(stream)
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
    shared = SharedMemory.of([Region("all", 200_000, "nothing")])
    program.launch("probe", "", None, args, grid=(6, 3, 2), threads=384, shared=shared, cluster=2)
    return device.prepare(program, ("x", "y"))


def params(x, y):
    """What `prepared` must pass: two maps, in the mock's own layout, and then the rest as a C struct."""
    map = struct.pack("<13Q24x", x + 32, ALL_FLAGS, 1, 3, 3, 100, 7, 2, 208, 2**33, 64, 8, 1)
    return (map + bytes(128) + struct.pack("<i4xQf4xqQ24x", -3, y + 8, 1.5, -(2**40), 0)).hex()


def assert_refused(call, *words, error=DeviceError):
    try:
        call()
    except error as raised:
        assert all(word in str(raised) for word in words) and "\n" not in str(raised), raised
    else:
        raise AssertionError("nothing was raised")


def current_context():
    return int(cuda.cuCtxGetCurrent()[1])


def green_context(index, sms):
    """Its handle, which the mock also takes for a stream of it."""
    make = ctypes.CDLL("libcuda.so.1").mock_green_context
    make.restype = ctypes.c_void_p
    driver.start()
    return make(index, sms)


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
    fixed = {"name": "probe", "gpu": 0, "green_sms": 0, "grid": [6, 3, 2], "block": [384, 1, 1]}
    fixed |= {"shared_bytes": 200_000, "attributes": [CLUSTER, EARLY_START]}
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
        for config in candidates(problem, device.machine):
            program = plan_gemm(problem, device.machine, config)
            device.prepare(program, buffers)(0, [X] * len(buffers))
            assert [launch["name"] for launch in launches()] == [each.kernel.name for each in program.launches]


def sent(launch, buffers, stream=0):
    launch(stream, [X + 2**36 * index for index in range(len(buffers))])
    return launches()


@case
def a_launcher_for_a_range_sends_what_each_ms_own_would():
    os.environ["MOCK_VERSION"] = "13010"  # for the maps that are small at only some M
    buffers = ("a", "a_scale", "w", "w_scale", "out", WORKSPACE)
    recipes = [("bf16", "mxfp4"), ("fp8_1x128", "fp8_128x128"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp8")]
    for target, names, m in itertools.product(("sm_80", "sm_90", "sm_100"), recipes, (20, 130, 5000)):
        device = gpu.Gpu(0, Machine.typical(TARGETS[target]))
        problem = example_problem(*map(get_format, names), m, 400, 832)
        for config in candidates(problem.with_rows(range_end(m)), device.machine)[::3]:
            planner = functools.partial(plan_gemm, machine=device.machine, config=config)
            plan = RangePlan.of(lambda rows: planner(problem.with_rows(rows)), range_of(m), m)  # noqa: B023
            launcher_at = device.prepare_range(plan, buffers)
            for rows in (plan.served[-1], m, m, plan.served[0], plan.served[-1]):
                own = device.prepare(planner(problem.with_rows(rows)), buffers)
                assert sent(launcher_at(rows), buffers) == sent(own, buffers), (target, names, config, rows)


@case
def threads_share_a_launcher_for_a_range():
    def program_at(m):
        program = Program(device.machine)
        args = {"m": m, "to": Pointer(Buffer("x", 2**20)) + 16 * m, "size": Long(m * 2**33)}
        args["map"] = TensorMap(args["to"], "u16", (64, m), (128,), (64, 8))
        program.launch("probe", "", None, args, grid=(m, 1, 2 * m), threads=32)
        return program

    device, rows = gpu.open_gpu(0), range(1, 201)
    expected = [each for m in rows for each in sent(device.prepare(program_at(m), "x"), "x", m)]
    launcher_at = device.prepare_range(RangePlan.of(program_at, rows, 1), "x")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda m: launcher_at(m)(m, [X]), rows))
    assert sorted(launches(), key=lambda each: each["stream"]) == expected


@case
def no_driver():
    for _ in range(2):
        assert_refused(prepared, "no NVIDIA driver", "Install driver 5")


@case
def an_old_driver():
    major = driver.CUDA_MAJOR
    os.environ["MOCK_VERSION"] = f"{major - 1}080"
    assert_refused(prepared, f"CUDA {major - 1}.8", f"CUDA {major}.0", "Install driver 5")


@case
def a_cuda_12_driver_serves_cuda_12_bindings():
    os.environ["MOCK_VERSION"], driver.CUDA_MAJOR = "12020", 12
    prepared()(7, (X, Y))
    assert [each["params"] for each in launches()] == [params(X, Y)]


@case
def no_visible_gpu():
    os.environ["MOCK_INIT_STATUS"] = NO_DEVICE
    assert_refused(prepared, "CUDA_VISIBLE_DEVICES")


@case
def an_unsupported_gpu():
    os.environ["MOCK_CAPABILITY"] = "75"
    assert_refused(prepared, "Mock 0", "sm_75", "sm_80", "Use another GPU")


@case
def orin_and_thor_are_targets():
    warnings.simplefilter("error")
    for index, (capability, arch) in enumerate((("87", "sm_87"), ("110", "sm_110a"))):
        os.environ["MOCK_CAPABILITY"] = capability
        assert (gpu.open_gpu(index).arch, gpu.open_gpu(index).machine.target) == (arch, TARGETS[f"sm_{capability}"])


@case
def a_chip_that_only_nvrtc_knows_takes_the_portable_path():
    os.environ["MOCK_CAPABILITY"], known = "135", machine.supported_archs()
    assert_refused(prepared, "Mock 0", "sm_135", "Install a later NVRTC")
    machine.supported_archs = lambda: known | {135}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        devices = [gpu.open_gpu(0).serving(stream) for stream in (0, 0, green_context(0, 16))]
    assert ["sm_135" in str(each.message) and "portable" in str(each.message) for each in caught] == [True]
    problem = example_problem(get_format("mxfp4"), get_format("mxfp4"), 512, 512, 512)
    assert {(device.arch, device.machine.target.known) for device in devices} == {("sm_135", False)}
    assert {config.family for config in candidates(problem, devices[0].machine)} == {"mma"}


@case
def a_current_green_context_gets_the_launch():
    whole, green = prepared(), green_context(0, 16)
    cuda.cuCtxPushCurrent(green)
    assert gpu.open_gpu(0).serving(0).machine.sms == 16
    prepared()(0, (X, Y))
    assert [launch["green_sms"] for launch in launches()] == [16] and current_context() == green
    assert_refused(lambda: whole(0, (X, Y)), "16 SMs", error=OtherSms)
    whole(5, (X, Y))  # a stream of the primary context
    prepared(1)(0, (X, Y))
    assert [(each["gpu"], each["green_sms"]) for each in launches()] == [(0, 0), (1, 0)] and current_context() == green


@case
def a_green_stream_has_its_own_sms():
    few, more = green_context(0, 16), green_context(0, 64)
    cuda.cuCtxPushCurrent(cuda.cuDevicePrimaryCtxRetain(driver.handle(0))[1])
    assert [gpu.open_gpu(0).serving(stream).machine.sms for stream in (few, more, 0, 5)] == [16, 64, 132, 132]
    launch = prepared(stream=few)
    for other in (more, 0, 5):
        assert_refused(lambda: launch(other, (X, Y)), "expected 16", error=OtherSms)  # noqa: B023
    launch(few, (X, Y))
    assert [each["green_sms"] for each in launches()] == [16]


@case
def dependent_launch_can_be_switched_off():
    os.environ["MXGEN_DEPENDENT_LAUNCH"] = "0"
    prepared()(0, (X, Y))
    assert [launch["attributes"] for launch in launches()] == [[CLUSTER]]


def map_flags(target, rows):
    """The second word of a map of `rows` KiB, when it is made and after it has moved."""
    device = gpu.Gpu(0, Machine.typical(TARGETS[target]))
    program, map = Program(device.machine), TensorMap(Pointer(Buffer("x", 2**20)), "u16", (512, rows), (1024,), (64, 8))
    program.launch("probe", "", None, {"map": map}, grid=1, threads=32)
    launch = device.prepare(program, ("x",))
    launch(0, [X])
    launch(0, [Y])
    return [struct.unpack_from("<Q", bytes.fromhex(each["params"]), 8)[0] for each in launches()]


@case
def small_maps_are_mended_for_blackwell_on_older_drivers():
    os.environ["MOCK_VERSION"] = "13010"
    assert map_flags("sm_100", 127) == map_flags("sm_110", 1) == [ALL_FLAGS - 2**21] * 2
    assert map_flags("sm_100", 128) == map_flags("sm_90", 127) == [ALL_FLAGS] * 2


@case
def a_later_driver_makes_its_own_maps_right():
    os.environ["MOCK_VERSION"] = "13020"
    assert map_flags("sm_100", 127) == [ALL_FLAGS] * 2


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


def use_mock_images():
    """They are no more than the size of the arguments."""
    gpu.render = lambda kernel: str(kernel.params_bytes)
    gpu.compile_source = lambda source, arch: Binary(arch, source.encode(), "")


if __name__ == "__main__":
    use_mock_images()
    CASES[sys.argv[1]]()
