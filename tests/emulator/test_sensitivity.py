"""The ordinary tests notice faults that need particular inputs: each fails once its subject is broken.

Every case here names a test and arguments with which the suite also runs it, unchanged.
"""

import inspect
import re

import pytest

from mxgen import codegen
from mxgen.plan.cast import quantize
from tests.emulator import EmulationError, emulated
from tests.emulator.mutating import Mutant
from tests.kernels import test_cast_kernels, test_overlap, test_redo, test_wgmma
from tests.support.casting import poisoned_outputs  # noqa: F401

FAILURES = (EmulationError, AssertionError, pytest.fail.Exception)
WRONG_NUMBERS = "Arrays are not equal"
UNORDERED = "race at offset [0-9]+ of {}: no barrier or flag orders"
UNFENCED = "race at offset [0-9]+ of {}: no fence.proxy.async orders the {} by .* before the asynchronous {}"


def later_rows(case):
    return lambda place: test_overlap.test_later_rows(place, *test_overlap.CONVERTING[case], 20, 1100, 2208)


def stage_release(loop):
    return (
        r"(void release\(const Consumer& me, int stage\) \{\s*)fence_async_proxy\(\);",
        r"\1",
        lambda place: test_wgmma.test_stages_that_threads_read_are_filled_again(place, loop),
        UNFENCED.format("shared memory", "read", "write"),
    )


# A pattern in the kernels' source, what replaces it, the test that must fail, and what it must report.
MUTATIONS = {
    **{f"no fence at a stage's release, {loop}": stage_release(loop) for loop in test_wgmma.READING_LOOPS},
    "stream-K writes a stack to matrix 0": (
        r"tile\.out_batch = (tile\.group\.index = quotient\(number)",
        r"tile.out_batch = 0; \1",
        lambda place: test_wgmma.test_blocks_share_the_tiles_of_a_stack(place, *test_wgmma.STREAMING[0]),
        WRONG_NUMBERS,
    ),
    "stream-K's flag is never awaited": (
        r"while \(load_acquire_u64\(flag\) != raised\(flag\)\) \{\}",
        "",
        test_wgmma.test_a_call_never_takes_the_partials_of_the_last_one,
        UNORDERED.format("workspace"),
    ),
    "stream-K's flag is never lowered": (
        r"\*flag = 0;",
        "",
        test_wgmma.test_a_call_never_takes_the_partials_of_the_last_one,
        UNORDERED.format("workspace"),
    ),
    "no first barrier in reduce_k_slices": (
        r"sync_threads\([^;]*\);([^;]*if \(me\.k_slice > 0\) \{)",
        r"\1",
        test_wgmma.test_k_slices_are_reduced_tile_after_tile,
        UNORDERED.format("shared memory"),
    ),
    "the search for marked tiles skips every other 32": (
        r"scheduler\.first \+= 32",
        "scheduler.first += 64",
        test_redo.test_marked_tiles_are_found_among_groups,
        WRONG_NUMBERS,
    ),
    "no global proxy fence": (
        r"fence_async_proxy_global\(\);",
        "",
        later_rows("decoding"),
        UNFENCED.format("workspace", "write", "read"),
    ),
    "produce_terms does not await its rows": (
        r"(?s)(void produce_terms\((?:(?!\n\}).)*?)await_rows\(p, tile\);",
        r"\1",
        later_rows("shifting"),
        UNORDERED.format("workspace"),
    ),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_kernel_fails_its_test(monkeypatch, name):
    pattern, replacement, test, report = MUTATIONS[name]
    mutant = Mutant(pattern, replacement)
    monkeypatch.setattr(codegen, "render", mutant)
    with mutant.applied(), emulated("sm_90") as place, pytest.raises(FAILURES, match=report):
        test(place)


def test_a_tall_grid_that_rounds_down_fails_its_test(monkeypatch):
    source, count = re.subn(r"ceil_div\(height, layers\)", "height // layers", inspect.getsource(quantize._grid))
    assert count, "the grid is no longer computed that way"
    mutant = {}
    exec(source, vars(quantize), mutant)
    monkeypatch.setattr(quantize, "_grid", mutant["_grid"])
    with emulated("sm_90") as place, pytest.raises(FAILURES, match="differ, first at"):
        test_cast_kernels.test_a_tall_grid_continues_along_z(place, monkeypatch, "mxfp8")
