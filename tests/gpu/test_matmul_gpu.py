"""What only a real GPU can show: streams, graphs, threads, races, memory, and agreement with torch."""

import gc
import subprocess
import sys
import textwrap
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import mxgen
from mxgen import reference
from mxgen.formats import get_format
from mxgen.ops import dispatch
from mxgen.ops.gemm.call import forced
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import choose
from tests.support.multiplying import (
    RECIPES,
    assert_exact,
    assert_within_bound,
    configs,
    gaussian,
    integer_bias,
    integers,
    offsets,
    one_config_per_family,
    placed,
    same_bits,
    torch_arguments,
    values,
)

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 50_000_000


def cast(name, *shape, device, seed=0):
    x = torch.randn(shape, dtype=torch.bfloat16, device=device, generator=torch.Generator(device).manual_seed(seed))
    return x if name == "bf16" else mxgen.quantize(x, name)


def needs_memory(device, gib):
    if torch.cuda.mem_get_info(device)[0] < gib * 2**30:
        pytest.skip(f"needs {gib} GiB of free GPU memory")


@pytest.mark.parametrize(("a", "w"), [*RECIPES[:5], ("e5m2_fp32_tensor", "fp8_tensor")])
def test_scaled_mm_agrees_with_torch(device, a, w):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch runs these recipes on Hopper")
    bias = integer_bias(384).to(device) if get_format(w).group_k == 0 else None
    exact = torch_arguments(integers(a, 256, 1024), integers(w, 384, 1024, seed=1), device)
    assert torch.equal(mxgen.scaled_mm(*exact, bias), F.scaled_mm(*exact, bias))
    qa, qw = gaussian(a, 256, 512), gaussian(w, 384, 512, seed=1)
    ours, theirs = (function(*torch_arguments(qa, qw, device)) for function in (mxgen.scaled_mm, F.scaled_mm))
    assert_within_bound(ours, qa, qw, dtype=torch.bfloat16)
    errors = [np.linalg.norm(values(result) - reference.matmul(qa, qw)) for result in (ours, theirs)]
    assert errors[0] <= 1.05 * errors[1]


def test_a_side_stream_waits_for_its_producer(device):
    w, source = cast("mxfp4", 256, 256, device=device), cast("bf16", 16, 256, device=device, seed=1)
    expected, x = mxgen.gemm(mxgen.quantize(source, "mxfp8"), w), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        got = mxgen.gemm(mxgen.quantize(x.copy_(source), "mxfp8"), w)
    torch.cuda.synchronize()
    assert same_bits(got, expected)


@pytest.mark.parametrize(("name", "m"), [("fp8_row", 16), ("mxfp8", 16), ("mxfp4", 1024)])
def test_a_graph_follows_new_inputs_and_new_weights(device, name, m):
    x, w = cast("bf16", m, 2048, device=device), cast(name, 256, 2048, device=device, seed=1)

    def layer():
        return mxgen.gemm(mxgen.quantize(x, name), w)

    dispatch.PREPARED.clear()  # so that checking, planning and loading happen during the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = layer()
    for seed in (2, 3):
        new = cast(name, 256, 2048, device=device, seed=seed)
        w.data.copy_(new.data)
        w.scale.copy_(new.scale)
        x.normal_()
        expected = layer()
        graph.replay()
        assert same_bits(got, expected)


def test_a_graph_follows_new_offsets(device):
    x, w = cast("bf16", 64, 256, device=device), cast("mxfp4", 4, 128, 256, device=device)
    offs = offsets([16, 32, 48, 64], device)
    first, graph = mxgen.grouped_gemm(x, w, offs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = mxgen.grouped_gemm(x, w, offs)
    offs.copy_(offsets([0, 3, 60, 64], device))
    graph.replay()
    assert same_bits(got, mxgen.grouped_gemm(x, w, offs))
    assert not same_bits(got, first)


def test_each_call_sees_the_result_of_the_one_before(device):
    """Launches may overlap the end of the one before them."""
    shift = placed(reference.quantize(np.roll(np.eye(1024, dtype=np.float32), 1, 0), get_format("mxfp4")), device)
    for m in (16, 2048):
        start = x = cast("bf16", m, 1024, device=device)
        for _ in range(200):
            x = mxgen.gemm(x, shift)
        assert torch.equal(x, start.roll(200, 1))


def test_threads_share_a_prepared_call(device):
    w, wrong = cast("mxfp4", 256, 512, device=device), []
    inputs = [cast("bf16", 16, 512, device=device, seed=seed) for seed in range(8)]
    expected = [mxgen.gemm(x, w) for x in inputs]
    torch.cuda.synchronize()
    dispatch.PREPARED.clear()

    def work(x, result):
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong.append(sum(not same_bits(got, result) for got in [mxgen.gemm(x, w) for _ in range(200)]))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [0] * 8


def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    a, w, other = integers("bf16", 5, 64), integers("mxfp4", 40, 64), torch.device("cuda", 1)
    with torch.cuda.device(0):
        assert_exact(mxgen.gemm(placed(a, other), placed(w, other)), reference.matmul(a, w), torch.bfloat16)
        assert torch.cuda.current_device() == 0


PRELUDE = """
import os, threading, torch, mxgen, mxgen.ops.gemm
def first_call():
    data, scale = (torch.full((8, n), v, dtype=torch.uint8, device="cuda") for n, v in ((32, 0x22), (2, 127)))
    y = mxgen.gemm(torch.ones(4, 64, dtype=torch.bfloat16, device="cuda"), mxgen.QTensor(data, scale, "mxfp4"))
    print(y.unique().tolist(), flush=True)
"""
FIRST_CALLS = {
    "thread": "threading.Thread(target=first_call).start()",
    "backward": """
        x = torch.ones(1, device="cuda", requires_grad=True)
        x.register_hook(lambda _: first_call())
        (2 * x).backward()
    """,
    "fork": """
        if os.fork() == 0:
            first_call()
            os._exit(0)
        os.wait()
    """,
}


@pytest.mark.timeout(120)
@pytest.mark.parametrize("origin", FIRST_CALLS)
def test_the_first_call_of_a_process(origin):
    script = PRELUDE + textwrap.dedent(FIRST_CALLS[origin])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout.strip() == "[64.0]", done.stderr


@pytest.mark.parametrize(
    ("a", "w", "m"),
    [
        ("bf16", "mxfp4", 64),
        ("bf16", "nvfp4", 1),
        ("fp8_1x128", "fp8_128x128", 640),
        ("fp8_row", "mxfp4", 64),
        ("mxfp4", "mxfp4", 640),
        ("fp16", "bf16", 64),
    ],
)
def test_a_thousand_repeats_beside_a_busy_stream(device, a, w, m):
    # Repeating 128 rows of weights keeps the reference cheap.
    qa, few = integers(a, m, 8192), integers(w, 128, 8192, seed=1)
    qw = replace(few, data=np.tile(few.data, (32, 1)), scale=None if few.scale is None else np.tile(few.scale, (32, 1)))
    expected = torch.from_numpy(reference.matmul(qa, few)).to(device, torch.float32).repeat(1, 32)
    operands, noise, side = (
        (placed(qa, device), placed(qw, device)),
        torch.ones(2**24, device=device),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    best = {(config.family, config.stream_k): config for config in reversed(configs(device, a, w, m, 4096, 8192))}
    for config in best.values():
        wrong = torch.zeros((), dtype=torch.bool, device=device)
        with forced(config):
            for _ in range(1000):
                with torch.cuda.stream(side):
                    noise.neg_()
                wrong |= (mxgen.gemm(*operands, out_dtype=torch.float32) != expected).any()
        assert not wrong, config
    torch.cuda.synchronize()


def rows_of(x, rows):
    return x[rows] if isinstance(x, torch.Tensor) else mxgen.QTensor(x.data[rows], x.scale[rows], x.format)


def test_outputs_past_two_to_the_31(device):
    needs_memory(device, 8)
    out = torch.empty(32800, 65536, dtype=torch.bfloat16, device=device)
    for a, w in (("fp8_row", "fp8_row"), ("mxfp4", "mxfp4"), ("fp16", "bf16")):
        qa, qw = placed(integers(a, 32800, 64), device), placed(integers(w, 65536, 64, seed=1), device)
        last = mxgen.gemm(rows_of(qa, slice(-40, None)), qw, out_dtype=out.dtype)
        for config in one_config_per_family(device, a, w, dtype=out.dtype):
            out[-40:] = torch.nan
            with forced(config):
                mxgen.gemm(qa, qw, out=out)
            assert torch.equal(out[-40:], last), config
    del out
    torch.cuda.empty_cache()


def test_epilogues_past_two_to_the_31(device):
    """The residual and the MXFP8 result are also past 2^32 bytes. A scale for each row takes a pass."""
    needs_memory(device, 24)
    a, w = placed(integers("fp8_row", 65600, 64), device), placed(integers("fp8_row", 65536, 64, seed=1), device)
    half = rows_of(a, slice(32800))
    skip = torch.empty(32800, 65536, dtype=torch.bfloat16, device=device).random_(-4, 5)
    last = mxgen.gemm(rows_of(half, slice(-40, None)), w, epilogue="y + skip", inputs={"skip": skip[-40:]})
    assert torch.equal(mxgen.gemm(half, w, epilogue="y + skip", inputs={"skip": skip})[-40:], last)
    del skip
    for rows, epilogue, name in ((a, "relu(y)", "mxfp8"), (a, "gate * up", "fp8_1x128"), (half, "relu(y)", "fp8_row")):
        whole, last = (
            mxgen.gemm(x, w, epilogue=epilogue, out_format=name) for x in (rows, rows_of(rows, slice(-40, None)))
        )
        assert torch.equal(mxgen.dequantize(rows_of(whole, slice(-40, None))), mxgen.dequantize(last)), name
        del whole
    torch.cuda.empty_cache()


@pytest.mark.parametrize("name", ["fp8_row", "mxfp8"])
def test_operands_past_two_to_the_31(device, name):
    needs_memory(device, 12)
    few, small = (integers(name, rows, 65536, seed=rows) for rows in (32, 16))
    part, other = placed(few, device), placed(small, device)
    data = torch.zeros(32800, 65536, dtype=torch.uint8, device=device)
    data[-32:] = part.data.view(torch.uint8)
    tall = mxgen.QTensor(data, part.scale.view(torch.uint8).repeat(1025, 1).view(part.scale.dtype), name)
    exact = reference.matmul(few, small)
    assert_exact(mxgen.gemm(tall, other, out_dtype=torch.float32)[-32:], exact)
    assert_exact(mxgen.gemm(other, tall, out_dtype=torch.float32)[:, -32:], exact.T)
    del data, tall
    torch.cuda.empty_cache()


def workspace_bytes(a, w):
    out = mxgen.gemm(a, w)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    mxgen.gemm(a, w, out=out)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


@pytest.mark.parametrize(
    ("a", "w"), [("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("bf16", "nvfp4"), ("fp8_row", "fp8_row")]
)
def test_workspace_limits(device, a, w):
    n = k = 8192
    weights = cast(w, n, k, device=device)
    assert workspace_bytes(cast(a, 4096, k, device=device), weights) <= 2 * (4096 + n) * k + (32 << 20)
    for m in (1, 64, 256):
        problem = example_problem(get_format(a), get_format(w), m, n, k)
        machine = dispatch.device_for(device).machine
        config = choose(problem, machine)
        partials = 4 * (machine.sms * config.m * config.n if config.stream_k else config.split_k * m * n)
        assert workspace_bytes(cast(a, m, k, device=device), weights) <= weights.data.numel() // 4 + partials


def test_running_out_of_memory_leaves_everything_working(device):
    x, w = cast("bf16", 1, 64, device=device), cast("mxfp4", 65536, 64, device=device)
    expected = mxgen.gemm(x, w)
    with pytest.raises(torch.OutOfMemoryError):
        mxgen.gemm(x.expand(2**24, 64), w)
    assert same_bits(mxgen.gemm(x, w), expected)


def test_only_short_calls_on_the_default_stream_keep_their_workspace(device):
    x, w = cast("bf16", 32, 4096, device=device), cast("mxfp4", 1024, 4096, device=device)

    def allocations():
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        result = mxgen.gemm(x, w)
        torch.cuda.synchronize()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before, result

    with forced(next(each for each in configs(device, "bf16", "mxfp4", 32, 1024, 4096) if each.split_k > 1)):
        _, expected = allocations()
        kept = allocations()
        with torch.cuda.stream(torch.cuda.Stream()):
            own = allocations()
    assert (kept[0], own[0]) == (1, 2) and same_bits(kept[1], expected) and same_bits(own[1], expected)


def test_memory_stays_bounded_over_100000_calls(device, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_PREPARED", 256)
    dispatch.PREPARED.clear()
    x, w = cast("bf16", 4096, 256, device=device), cast("mxfp4", 256, 256, device=device)
    config = configs(device, "bf16", "mxfp4", 16, 256, 256)[0]  # one tile, so that no later shape loads a kernel

    def run(calls):
        """A new shape every 50 calls, and a new address on each."""
        for call in calls:
            start = call % 2048
            mxgen.gemm(x[start : start + 1 + call // 50], w, tile=(config.m, config.n, config.k))
        torch.cuda.synchronize()
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated()

    blocks, allocated = run(range(30_000))
    later_blocks, later_allocated = run(range(30_000, 100_000))
    assert len(dispatch.PREPARED) == 256
    assert later_allocated == allocated
    assert later_blocks - blocks < 20_000  # an object for each call, or a kept plan for each shape, would be far more
