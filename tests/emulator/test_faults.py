"""What would fault, hang or race on a GPU is reported, or spoils the result."""

import numpy as np
import pytest

from mxgen.plan.program import TensorMap
from tests.emulator import EmulationError
from tests.emulator.snippet import AWAIT, pointer, run

INIT = 'if (t == 0) asm("mbarrier.init.shared::cta.b64 [%0], 33;" :: "r"(base)); __syncthreads();'
ARRIVE = 'asm("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(base));'
WAIT = 'asm("{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra L; }" :: "r"(base));'
REMOTE = 'asm("{ .reg .b32 a; mapa.shared::cluster.u32 a, %0, 0; st.shared::cluster.u32 [a], 1; }" :: "r"(base));'


@pytest.mark.parametrize(
    ("body", "report"),
    [
        (AWAIT + "p.x[t + 1] = 0;", r"thread 31: out of bounds: 4 bytes at offset 128 of x, which has 128"),
        (AWAIT + "p.x[0] = p.x[-1000000];", "out of bounds: 4 bytes at offset -4000000 of x"),
        (AWAIT + "shared[64] = 0;", "out of bounds: 1 bytes at offset 64 of shared memory"),
        (AWAIT + "*(u32*)(u64)p.unused = 0;", "out of bounds: .* is in no buffer"),
        (AWAIT + "*(uint4*)shared = *(uint4*)(p.x + 2);", "misaligned: 16 bytes at offset 8 of x"),
        ("p.x[t] = 0;" + AWAIT, "touches x before griddepcontrol.wait"),
        (AWAIT + INIT + ARRIVE + WAIT, r"deadlock\n.*threads 0 to 31: waiting in mbarrier.* lacks 1 of 33 arrivals"),
        (AWAIT + "if (t) __syncthreads(); else __syncwarp();", r"deadlock\n.*__syncwarp\n.*1 to 31: .*__syncthreads"),
        (AWAIT + ARRIVE, "mbarrier at shared offset 0 is not initialised"),
        (AWAIT + "if (blockIdx.x)" + REMOTE, "used after that block has exited"),
        (AWAIT + 'asm("frobnicate.b32 %0;" :: "r"(t));', "unknown instruction frobnicate.b32"),
    ],
    ids=lambda value: "" if AWAIT in value else value[:24],
)
def test_faults_are_reported(body, report):
    with pytest.raises(EmulationError, match=report):
        run(body, {"x": np.zeros(32, np.uint32)}, target="sm_90", shared_bytes=64, grid=2, cluster=2)


@pytest.mark.parametrize(
    ("offset", "stride", "box", "rule"),
    [
        (8, 512, 128, "base that is a multiple of 16"),
        (0, 520, 128, "strides that are multiples of 16"),
        (0, 512, 272, "box sides from 1 to 256"),
        (0, 512, 256, "no longer than the swizzle span"),
    ],
)
def test_tensor_maps_follow_the_driver_s_rules(offset, stride, box, rule):
    x = np.zeros(2048, np.uint8)
    maps = {"map": TensorMap(pointer("x", x) + offset, "u8", (512, 2), (stride,), (box, 2), 128)}
    with pytest.raises(EmulationError, match=rule):
        run(AWAIT, {"x": x}, target="sm_90", maps=maps)


def test_a_copy_lands_only_when_it_is_awaited():
    x = np.array([7, 0, 0], np.uint32)
    body = """u32& word = *(u32*)shared; word = 1;
        asm("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(base), "l"(p.x));
        asm("cp.async.commit_group; cp.async.wait_group 1;");
        p.x[1] = word; asm("cp.async.wait_group 0;"); p.x[2] = word;"""
    run(body, {"x": x}, threads=1, shared_bytes=4)
    assert x.tolist() == [7, 0xFFFFFFFF, 7]


def test_an_mbarrier_can_await_copies():
    x = np.array([7, 0], np.uint32)
    copy = """asm("cp.async.ca.shared.global [%0+8], [%1], 4;" :: "r"(base), "l"(p.x));
              asm("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(base));"""
    body = f"{INIT} if (t == 0) {{ {copy} }} {ARRIVE} {WAIT} if (t == 1) p.x[1] = *(u32*)(shared + 8);"
    run(body, {"x": x}, shared_bytes=12)
    assert x.tolist() == [7, 7]


def test_overlapping_buffers_keep_each_other_s_writes():
    x = np.zeros(64, np.uint32)
    run("p.even[2 * t] = 1; p.odd[2 * t + 1] = 2;", {"even": x, "odd": x})
    assert x.tolist() == [1, 2] * 32
