"""Where launches go: the context and the SMs of torch's current stream, and whether they may start early."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch.cuda.green_contexts import GreenContext

import mxgen
from mxgen import reference
from mxgen.ops import dispatch
from mxgen.runtime.device import OtherSms
from mxgen.targets import TARGETS, Machine
from tests.emulator import Emulator
from tests.support.multiplying import assert_exact, check_integers, integers, placed, same_bits
from tests.support.posing import posing_as

BUSY_CYCLES = 200_000_000
GREEN_SMS = 16


class Share(Emulator):
    """Like a GPU, it launches only on a stream that has its SMs. `current` holds the share that the stream has."""

    def __init__(self, sms, current, grids):
        super().__init__(Machine(TARGETS["sm_90"], sms))
        self.current, self.grids, self.plans = current, grids, 0

    def prepare(self, program, buffers):
        launch = super().prepare(program, buffers)
        self.plans += 1

        def run(stream, addresses):
            if self.current[torch.device("cpu")] is not self:
                raise OtherSms
            self.grids.append(program.launches[-1].grid[0])
            launch(stream, addresses)

        return run


def test_a_warm_call_is_planned_once_for_each_number_of_sms():
    grids, cpu = [], torch.device("cpu")
    whole, part = (Share(sms, dispatch._substitutes, grids) for sms in (4, 2))
    a, w = integers("fp8_row", 64, 128), integers("fp8_row", 512, 128, seed=1)
    with dispatch.substituted(cpu, whole):
        for share in (whole, part, part, whole, part):
            dispatch._substitutes[cpu] = share
            got = mxgen.gemm(placed(a, cpu), placed(w, cpu), out_dtype=torch.float32, tile=(64, 128, 128))
            assert_exact(got, reference.matmul(a, w))
    assert (grids, whole.plans, part.plans) == ([4, 2, 2, 4, 2], 1, 1)


@contextlib.contextmanager
def as_current(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


@pytest.fixture(scope="session")
def green():
    torch.cuda.synchronize()
    return GreenContext.create(num_sms=GREEN_SMS, device_id=torch.cuda.current_device())


@pytest.fixture(params=["context", "stream"])
def enter_green(request, green):
    if request.param == "context":
        return lambda: as_current(green)
    stream = green.Stream()
    return lambda: torch.cuda.stream(stream)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("m", [1, 16, 512])
def test_a_green_context_waits_for_its_producer(device, enter_green, m, warm):
    source, w = placed(integers("bf16", m, 2048), device), placed(integers("mxfp4", 8192, 2048, seed=1), device)

    def layer(x):
        return mxgen.gemm(x, w, out_dtype=torch.float32), mxgen.quantize(x, "mxfp8").data

    expected = layer(source)
    if not warm:
        dispatch.PREPARED.clear()
    for _ in range(2):  # the first may compile, which outlasts any producer
        x = torch.zeros_like(source)
        torch.cuda.synchronize()
        with enter_green():
            torch.cuda._sleep(BUSY_CYCLES)
            got = layer(x.copy_(source))
            torch.cuda.current_stream().synchronize()
        assert all(map(same_bits, got, expected))
    assert all(map(same_bits, layer(source), expected))


@pytest.mark.gpu
def test_a_green_context_plans_for_its_own_sms(device, enter_green, monkeypatch):
    grids, whole = [], torch.cuda.get_device_properties(device).multi_processor_count
    gpu = type(dispatch.device_for(device))
    prepare = gpu.prepare

    def noting(self, program, buffers):
        launch = prepare(self, program, buffers)
        return lambda *arguments: (launch(*arguments), grids.append((self.machine.sms, program.launches[-1].grid[0])))

    monkeypatch.setattr(gpu, "prepare", noting)
    dispatch.PREPARED.clear()
    for enter in (contextlib.nullcontext, enter_green) * 2:
        with enter():
            check_integers(device, "fp8_row", "fp8_row", 1024, 8192, 256)
    dispatch.PREPARED.clear()
    assert [sms for sms, _ in grids] == [whole, GREEN_SMS] * 2
    if dispatch.device_for(device).machine.target.wgmma:
        assert all(sms // 2 < blocks <= sms for sms, blocks in grids)


@pytest.mark.gpu
def test_a_graph_captured_on_a_green_stream(device, green):
    a, w = integers("bf16", 16, 2048), integers("mxfp4", 1024, 2048, seed=1)
    x, weights, graph = torch.zeros_like(placed(a, device)), placed(w, device), torch.cuda.CUDAGraph()
    mxgen.gemm(x, weights, out_dtype=torch.float32)
    with torch.cuda.graph(graph, stream=green.Stream()):
        got = mxgen.gemm(x, weights, out_dtype=torch.float32)
    x.copy_(placed(a, device))
    graph.replay()
    assert_exact(got, reference.matmul(a, w))


@pytest.mark.parametrize("spec", ["mx_fp4_bf16", "quantize_nvfp4"])
def test_without_dependent_launch_no_kernel_admits_the_next(spec, monkeypatch):
    assert "griddepcontrol.launch_dependents" in mxgen.load(spec).source("sm_90")
    monkeypatch.setenv("MXGEN_DEPENDENT_LAUNCH", "0")
    assert "griddepcontrol.launch_dependents" not in mxgen.load(spec).source("sm_90")


def test_results_are_right_without_dependent_launch(device):
    machine = replace(dispatch.device_for(device).machine, dependent_launch=False)
    with posing_as(machine, on_gpu=device.type == "cuda") as place:
        check_integers(place, "mxfp4", "mxfp4", 300, 72, 256)
