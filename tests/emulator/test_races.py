"""Accesses that the PTX memory model leaves unordered are reported, and the same pass once they are ordered."""

import numpy as np
import pytest

from tests.emulator import EmulationError
from tests.emulator.snippet import AWAIT, run

UNORDERED = "no barrier or flag orders"
UNFENCED = "no fence.proxy.async orders"

SYNC = "__syncthreads();"
CLUSTER_SYNC = 'asm("barrier.cluster.arrive; barrier.cluster.wait;");'
FENCE = 'asm("fence.proxy.async.shared::cta;");'
GLOBAL_FENCE = 'asm("fence.proxy.async.global;");'

# The first 16 bytes of shared memory and of x are contended. One mbarrier counts a copy, and one a single arrival.
SETUP = f"""{AWAIT} u32& word = *(u32*)shared; u32 r; const u32 copied = base + 128, arrived = base + 136;
    if (t == 0) {{
        asm("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%0+8], 1;" :: "r"(copied));
        asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 16;" :: "r"(copied)); {FENCE}
    }} {CLUSTER_SYNC}"""
READ, WRITE = "r = word;", "word = 1;"
ARRIVE = 'asm("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(arrived));'
COPY = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = """asm("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;" :: "l"(p.x), "r"(base));
    asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;");"""


def wait(barrier):
    loop = "{ .reg .pred p; L: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0; @!p bra L; }"
    return f'asm("{loop}" :: "r"({barrier}));'


LOAD = f'asm("{COPY} [%0], [%1], 16, [%2];" :: "r"(base), "l"(p.x), "r"(copied)); {wait("copied")}'


def by(thread, *statements, block=0):
    return f"if (t == {thread} && blockIdx.x == {block}) {{ {' '.join(statements)} }}"


def check(steps, report, **geometry):
    """Runs `steps`, which must pass if `report` is None."""

    def launch():
        arrays = {"x": np.zeros(8, np.uint32), "flag": np.zeros(1, np.uint32)}
        run(SETUP + " ".join(steps), arrays, target="sm_90", threads=96, shared_bytes=144, **geometry)

    if report is None:
        launch()
    else:
        with pytest.raises(EmulationError, match=f"race at offset .*: {report}"):
            launch()


def cases(table):
    return pytest.mark.parametrize(("steps", "report"), table.values(), ids=table)


BAR_SYNC = 'if (t < 64) asm("bar.sync 1, 64;");'


@cases(
    {
        "write, read": ([by(0, WRITE), by(32, READ)], UNORDERED),
        "read, write": ([by(0, READ), by(32, WRITE)], UNORDERED),
        "write, write": ([by(0, WRITE), by(32, WRITE)], UNORDERED),
        "read, read": ([by(0, READ), by(32, READ)], None),
        "bytes of one word": ([by(0, "shared[0] = 1;"), by(32, "shared[1] = 1;")], None),
        "block barrier": ([by(32, WRITE), SYNC, by(0, READ)], None),
        "after the barrier": ([SYNC, by(32, WRITE), by(0, READ)], UNORDERED),
        "lanes of one warp": ([by(0, WRITE), by(1, READ)], UNORDERED),
        "warp barrier": ([by(1, WRITE), "__syncwarp();", by(0, READ)], None),
        "another warp's barrier": ([by(0, WRITE), "__syncwarp();", by(32, READ)], UNORDERED),
        "a shuffle": ([by(1, WRITE), "__shfl_sync(~0u, t, 0);", by(0, READ)], UNORDERED),
        "named barrier": ([by(32, WRITE), BAR_SYNC, by(0, READ)], None),
        "outside the named barrier": ([by(64, WRITE), BAR_SYNC, by(0, READ)], UNORDERED),
        "mbarrier": ([by(32, WRITE, ARRIVE), by(0, wait("arrived"), READ)], None),
        "after the arrival": ([by(32, ARRIVE, WRITE), by(0, wait("arrived"), READ)], UNORDERED),
        "the first of two readers": ([by(0, READ), by(32, READ, ARRIVE), by(64, wait("arrived"), WRITE)], UNORDERED),
        "a copy that is awaited": ([by(0, LOAD), by(32, wait("copied"), READ)], None),
        "a copy that another thread awaited": ([by(0, LOAD), by(32, "__nanosleep(1);", READ)], UNORDERED),
        "atomics": (["atomicAdd(&word, 1);", SYNC, READ], None),
        "an atomic and a read": ([by(0, "atomicAdd(&word, 1);"), by(32, READ)], UNORDERED),
    }
)
def test_threads_of_one_block(steps, report):
    check(steps, report)


def signal(order):
    return f'asm("st.{order}.gpu.global.u32 [%0], 1;" :: "l"(p.flag));'


def poll(order):
    return f'do asm("ld.{order}.gpu.global.u32 %0, [%1];" : "=r"(r) : "l"(p.flag)); while (!r);'


def hand_over(before, after):
    """Block 0 writes x, and block 1 reads it."""
    return [by(5, "p.x[0] = 1;", *before), by(40, *after, "r = p.x[0];", block=1)]


@cases(
    {
        "nothing": (hand_over([], []), UNORDERED),
        "read, write": ([by(0, "r = p.x[0];"), by(0, "p.x[0] = 1;", block=1)], UNORDERED),
        "release, acquire": (hand_over([signal("release")], [poll("acquire")]), None),
        "no release": (hand_over([signal("relaxed")], [poll("acquire")]), UNORDERED),
        "no acquire": (hand_over([signal("release")], [poll("relaxed")]), UNORDERED),
        "fences": (hand_over(["__threadfence(); atomicAdd(p.flag, 1);"], [poll("relaxed"), "__threadfence();"]), None),
        "a flag already raised": (
            [by(5, signal("relaxed")), *hand_over([signal("release")], [poll("acquire")])],
            UNORDERED,
        ),
    }
)
def test_blocks_of_one_launch(steps, report):
    check(steps, report, grid=2)


MATRIX, ROW = "matrix.sync.aligned.m8n8.x1.shared.b16", "base + t % 8 * 16"
ACCESSES = {
    "load": (by(32, READ), LOAD),
    "store": (by(32, WRITE), LOAD),
    "ld.shared": (by(32, 'asm("ld.shared.u8 %0, [%1+15];" : "=r"(r) : "r"(base));'), LOAD),
    "ldmatrix": (f'if (t / 32 == 1) asm("ld{MATRIX} {{%0}}, [%1];" : "=r"(r) : "r"({ROW}));', LOAD),
    "store, then a bulk store": (by(32, WRITE), STORE),
    "stmatrix, then a bulk store": (f'if (t / 32 == 1) asm("st{MATRIX} [%0], {{%1}};" :: "r"({ROW}), "r"(t));', STORE),
}


@pytest.mark.parametrize(("access", "copy"), ACCESSES.values(), ids=ACCESSES)
def test_a_proxy_fence_must_come_between_an_access_and_a_copy(access, copy):
    for steps, report in [
        ([access, by(32, FENCE), SYNC, by(0, copy)], None),
        ([access, SYNC, by(0, FENCE, copy)], None),
        ([access, SYNC, by(64, FENCE), SYNC, by(0, copy)], None),
        ([access, SYNC, by(0, copy)], UNFENCED),
        ([by(32, FENCE), access, SYNC, by(0, copy)], UNFENCED),
        ([access, by(33, FENCE), by(64, FENCE), SYNC, by(0, copy)], UNFENCED),
        ([access, SYNC, by(32, FENCE), by(64, copy)], UNFENCED),
        ([access, by(32, GLOBAL_FENCE), SYNC, by(0, copy)], UNFENCED),
        ([access, by(32, FENCE), by(64, "__nanosleep(1);", copy)], UNORDERED),
    ]:
        check(steps, report)


def multicast(*steps):
    copy = f'asm("{COPY}.multicast::cluster [%0], [%1], 16, [%2], 3;" :: "r"(base), "l"(p.x), "r"(copied));'
    return [*steps, by(0, copy), wait("copied")]


@cases(
    {
        "the reader fences": (multicast(by(32, READ, FENCE, block=1), CLUSTER_SYNC), None),
        "nobody fences": (multicast(by(32, READ, block=1), CLUSTER_SYNC), UNFENCED),
        "a fence for the other block": (multicast(by(32, READ, block=1), CLUSTER_SYNC, by(0, FENCE)), UNFENCED),
        "a fence for all memory": (
            multicast(by(32, READ, block=1), CLUSTER_SYNC, by(0, 'asm("fence.proxy.async;");')),
            None,
        ),
    }
)
def test_a_multicast_into_another_block(steps, report):
    check(steps, report, grid=2, cluster=2)


def copy_of_written(before, after):
    """Block 0 writes x, and block 1 copies it."""
    return [by(5, "p.x[3] = 1;", *before, signal("release")), by(40, *after, LOAD, block=1)]


@cases(
    {
        "the reader fences": (copy_of_written([], [poll("acquire"), GLOBAL_FENCE]), None),
        "the writer fences": (copy_of_written([GLOBAL_FENCE], [poll("acquire")]), None),
        "nobody fences": (copy_of_written([], [poll("acquire")]), UNFENCED),
        "a fence before the acquire": (copy_of_written([], [GLOBAL_FENCE, poll("acquire")]), UNFENCED),
        "a fence for shared memory": (copy_of_written([], [poll("acquire"), FENCE]), UNFENCED),
        "no acquire": (copy_of_written([GLOBAL_FENCE], [GLOBAL_FENCE]), UNORDERED),
    }
)
def test_a_copy_of_global_memory_that_the_kernel_wrote(steps, report):
    check(steps, report, grid=2)
