"""Random calls and their floors, neighbours, first calls, DeepGEMM, and how they are reported."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import mxgen
from mxgen.bench import contenders, floors, plots, results, runner, tables, timer
from mxgen.bench.groups import group_ends
from mxgen.bench.operands import operand
from mxgen.bench.recorder import Recorder
from mxgen.bench.results import Results, Timing
from mxgen.bench.suites import (
    SUITES,
    CastContender,
    Comparison,
    Floor,
    MatmulContender,
    MoeContender,
    MoeShape,
    NewM,
    Shape,
    Suite,
)
from mxgen.bench.suites.cliffs import cliffs
from mxgen.bench.suites.standard import MOE_BF16, QWEN3
from mxgen.bench.supervisor import Watch
from mxgen.cli import bench as bench_command
from mxgen.formats import PRECISIONS, PRESETS
from mxgen.ops import dispatch
from mxgen.plan.gemm.decode import shifted
from mxgen.targets import TARGETS, Machine
from tests.support.benching import command, made_up, tiny, tiny_suite

CPU = torch.device("cpu")
PACKED = MatmulContender("bf16", "mxfp4")
RATES = {  # 2 TB/s, and 500 and 1000 TFLOP/s
    floors.MEMORY: Timing(1.0, 2 * 10**6),
    floors.WIDE_CORES: Timing(1.0, 500 * 10**6),
    floors.FP8_CORES: Timing(1.0, 1000 * 10**6),
}


def rows_of(suite):
    return [row for shape in suite.heats() for row in runner.run_heat(suite, shape, CPU, 0, Watch(), RATES)]


def test_a_call_depends_only_on_its_seed_and_its_number():
    assert cliffs(7, [5]).comparisons == cliffs(7, range(9)).comparisons[5:6]
    assert not set(cliffs(7, range(9)).heats()) & set(cliffs(8, range(9)).heats())


def test_the_default_calls_cover_every_format_and_option():
    text = "\n".join(f"{pair.work} at {pair.shapes[0]}" for pair in SUITES["cliffs"].comparisons)
    options = "batch_invariant", "bias", "epilogue swiglu", "y + skip", "interleaved", "repacked", "with the cast"
    kinds = "gemm fp16 by", "A swizzled", "W swizzled", "to fp32", "along K", "in a stack", "uneven", "empty", "moe "
    expected = *PRESETS, *(f", {precision}" for precision in PRECISIONS[1:]), *options, *kinds, "column-wise"
    assert [words for words in expected if words not in text] == []


def test_calls_that_differ_are_described_differently():
    described = {}
    for pair in cliffs(1, range(2000)).comparisons:
        (shape,) = pair.shapes
        assert described.setdefault(pair.work.partition(": ")[2], pair.ours) == pair.ours
        assert isinstance(shape, MoeShape) or floors.demands(pair.ours, shape)[floors.MEMORY] > 10**7


@pytest.mark.parametrize(
    ("contender", "shape", "unit", "amount", "rate"),
    [
        (PACKED, Shape(1, 1024, 2048), "TB/s", 2 * 2048 + 1024 * (1024 + 64) + 2 * 1024, 2),
        (PACKED, Shape(1, 1024, 2048, 4, empty=60), "TB/s", 4 * (2 * 2048 + 1024 * (1024 + 64) + 2 * 1024), 2),
        (PACKED, Shape(1, 1024, 2048, 4, grouping="stack"), "TB/s", 4 * 2 * (2048 + 1024) + 1024 * (1024 + 64), 2),
        (replace(PACKED, epilogue="swiglu", out="fp32"), Shape(1, 64, 32), "TB/s", 2 * 32 + 64 * 17 + 4 * 32, 2),
        (CastContender("mxfp8"), Shape(1000, 0, 3200), "TB/s", 1000 * (3 * 3200 + 100), 2),
        (MOE_BF16, MoeShape(QWEN3, 1), "TB/s", 8 * 3 * 2048 * 768 * 17 // 32 + 4 * 2048, 2),
        (MatmulContender("mxfp8", "mxfp8"), Shape(4096, 4096, 4096), "TFLOP/s", 2**37, 500),
        (MatmulContender("mxfp8", "mxfp8", "fast"), Shape(4096, 4096, 4096), "TFLOP/s", 2**37, 1000),
        (MatmulContender("bf16", "fp8_row", "fp8"), Shape(4096, 4096, 4096), "TFLOP/s", 2**37, 500),
        (MoeContender("fp8_row", "mxfp4"), MoeShape(QWEN3, 4096), "TFLOP/s", 6 * 4096 * 8 * 2048 * 768, 1000),
    ],
)
def test_a_floor_is_the_longer_of_bytes_and_arithmetic(contender, shape, unit, amount, rate):
    found, timing = floors.floor(contender, shape, RATES)
    assert (found, timing.amount) == (unit, amount)
    assert timing.microseconds == pytest.approx(amount / rate / 1e6, abs=1e-3)


def test_a_rate_that_could_not_be_measured_leaves_a_gap():
    _, timing = floors.floor(PACKED, Shape(1, 64, 64), RATES | {floors.MEMORY: Timing(error="out of memory")})
    assert timing == Timing(error="no rate for the memory: out of memory")


def test_cliffs_run_from_the_command_to_the_list(device, stand_in_clock, monkeypatch, capsys, tmp_path):
    """The child process and the card's name are stood in for too."""
    monkeypatch.setattr(bench_command, "supervise", lambda job: job(Watch()))
    monkeypatch.setattr(bench_command, "cliffs", lambda *draw: tiny_suite(cliffs(*draw)))
    monkeypatch.setattr(contenders, "current_gpu", lambda: device)
    monkeypatch.setattr(contenders, "compile_kernel", lambda kernel: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda place: "Test card")
    probes = {resource: (tiny(shape), heat) for resource, (shape, heat) in floors.PROBES.items()}
    monkeypatch.setattr(floors, "PROBES", probes)
    status, out, _ = command(capsys, "cliffs", "--seed", 3, "--call", 4, "--json", tmp_path / "run.json")
    (row,) = results.load(tmp_path / "run.json").rows
    assert status == 0 and row.work == cliffs(3, [4]).comparisons[0].work and row.ratio
    assert f"| {1 / row.ratio:.2f}x" in out and row.work in out and f"floor, at {row.theirs.rate:.2f} {row.unit}" in out
    assert command(capsys, "--from", tmp_path / "run.json")[1] == out


def test_a_list_has_failures_first_and_then_the_worst():
    found = made_up("cliffs")
    timings = Timing(30.0), Timing(error="wrong result"), Timing(90.0), Timing(10.0)
    found.rows = [replace(row, ours=ours) for row, ours in zip(found.rows, timings, strict=False)]
    text = tables.suite_report(found, "cliffs")
    lines = [line.split("|") for line in text.splitlines() if line.startswith("|")][2:]
    assert [line[1].strip() for line in lines] == ["-", "4.50x", "1.50x", "0.50x"]
    assert "call 1:" in lines[0][3] and text.endswith("wrong result")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mx", "--seed", 0], "only when cliffs is run"),
        (["--from", "run.json", "--count", 3], "only when cliffs is run"),
        (["cliffs", "--count", 3, "--call", 1], "one of the two"),
    ],
)
def test_options_of_the_draw_that_would_be_ignored_are_refused(capsys, arguments, message):
    status, _, error = command(capsys, *arguments)
    assert status and message in error


@pytest.mark.parametrize(
    ("options", "shape", "wrong"),
    [
        ({"bias": True}, Shape(8, 32, 64), {"bias": None}),
        ({"epilogue": "swiglu", "interleaved": True}, Shape(8, 32, 64), {"interleaved": False}),
        ({"epilogue": "y + skip"}, Shape(8, 32, 64, 2, grouping="stack"), {"epilogue": "y - skip"}),
        ({"epilogue": "gelu", "out_format": "mxfp8"}, Shape(8, 32, 64), {"epilogue": "relu2"}),
    ],
)
def test_a_wrong_option_fails_its_check(monkeypatch, options, shape, wrong):
    gemm = mxgen.gemm
    monkeypatch.setattr(mxgen, "gemm", lambda *operands, **given: gemm(*operands, **given | wrong))
    assert "elements are wrong" in contenders.enter(replace(PACKED, **options), shape, CPU).check()


@pytest.mark.parametrize(
    "shape", [Shape(8, 32, 64, 3, uneven=True, empty=3), Shape(8, 32, 64, 3, grouping="k")], ids=str
)
def test_wrong_offsets_fail_their_check(monkeypatch, shape):
    def grouped_gemm(a, w, offs, original=mxgen.grouped_gemm, **options):
        return original(a, w, torch.full_like(offs, offs[-1]), **options)

    monkeypatch.setattr(mxgen, "grouped_gemm", grouped_gemm)
    assert "elements are wrong" in contenders.enter(PACKED, shape, CPU).check()


def test_each_turn_fills_other_groups():
    sizes = np.diff(group_ends(PACKED, Shape(5, 32, 64, 4, empty=12, uneven=True)), prepend=0)
    assert (sizes.sum(1) == 20).all() and ((sizes > 0).sum(0) == 1).all() and len(np.unique(sizes)) > 2


def test_wide_rows_spread_further_than_a_shift_holds():
    scales = operand("mxfp4", (100, 256), CPU, 0, wide_rows=7).scale.view(torch.uint8)
    assert int((scales.amax(1) - scales.amin(1) > shifted(PRESETS["mxfp4"], "exact").spread).sum()) == 7


@pytest.mark.parametrize("name", ["neighbours", "host"])
def test_every_listed_row_gets_both_times(stand_in_clock, name):
    suite = tiny_suite(SUITES[name])
    rows = rows_of(replace(suite, comparisons=[pair for pair in suite.comparisons if pair.table in suite.listed]))
    assert rows and [row for row in rows if not row.ratio] == []
    assert all(row.ours.amount == row.theirs.amount for row in rows)  # so a ratio is that of the times


@pytest.mark.parametrize(("function", "warm", "shape"), [("gemm", PACKED, Shape(24, 32, 64)), ("moe", MOE_BF16, None)])
def test_a_new_m_was_never_called_before(monkeypatch, function, warm, shape):
    called, timed = [], []

    def time_each(calls):
        for call in calls:
            call()
            timed.append(called[-1])
        return [1.0] * (len(calls) - 1) + [1.0 + len(calls)]

    monkeypatch.setattr(mxgen, function, lambda x, *rest, **options: called.append(len(x)))
    monkeypatch.setattr(timer, "time_each", time_each)
    shape = shape or replace(tiny(MoeShape(QWEN3, 1)), m=24)
    statistics = "after warm", "median", "mean"
    times = [contenders.enter(NewM(warm, statistic), shape, CPU).own_clock() for statistic in statistics]
    assert times == [1, 1, 2] and len(timed) == 17 and all(called.count(m) == 1 for m in timed) and 24 not in timed


def test_a_new_m_that_loads_a_kernel_does_not_count(monkeypatch):
    kernels, gemm = [], mxgen.gemm
    monkeypatch.setattr(mxgen, "gemm", lambda x, w, **options: gemm(x.half() if len(x) == 8 else x, w))

    def time_each(calls):
        """A microsecond, and a second for each kernel that is new."""
        times = []
        for call in calls:
            before = len(kernels)
            call()
            times.append(1 + 1e6 * (len(kernels) - before))
        assert max(times) > 1
        return times

    monkeypatch.setattr(timer, "time_each", time_each)
    with dispatch.substituted(CPU, Recorder(Machine.typical(TARGETS["sm_90"]), kernels.append)):
        assert contenders.enter(NewM(PACKED, "mean"), Shape(9, 128, 256), CPU).own_clock() == 1


def test_a_rehearsal_reaches_the_kernels_of_the_checks(monkeypatch):
    names, machine = [], Machine.typical(TARGETS["sm_90"])
    monkeypatch.setattr(contenders, "compile_kernel", lambda kernel: names.append(kernel.name))
    suite = Suite("trial", "", (Comparison(MOE_BF16, Floor(), (tiny(MoeShape(QWEN3, 1)),)),))
    monkeypatch.setattr(floors, "PROBES", {floors.MEMORY: (Shape(8, 0, 64), floors.PROBES[floors.MEMORY][1])})
    with dispatch.substituted(CPU, Recorder(machine, names.append)):
        runner.compile_suites([suite], CPU)
    assert "read_memory" in names and any(name.startswith("dequantize") for name in names)


def imitation_of_deepgemm(factor):
    """It takes the layouts that DeepGEMM needs, and multiplies the product by `factor`."""

    def grouped(a, b, d, group_of_row, compiled_dims):
        assert a[1].stride(0) == 1 and b[1].is_contiguous() and group_of_row.dtype == torch.int32
        x = a[0].double() * a[1].repeat_interleave(128, -1)
        w = b[0].double() * b[1].repeat_interleave(128, -1).repeat_interleave(128, -2)
        d.copy_(factor * (x @ w.mT)[group_of_row, torch.arange(len(x))])

    def dense(a, b, d, compiled_dims):
        grouped(a, (b[0][None], b[1][None]), d, torch.zeros(len(d), dtype=torch.int32), compiled_dims)

    return SimpleNamespace(fp8_gemm_nt=dense, m_grouped_fp8_gemm_nt_contiguous=grouped)


@pytest.mark.parametrize(
    ("module", "m", "errors"),
    [
        (imitation_of_deepgemm(1), 128, [None, None]),
        (imitation_of_deepgemm(1), 64, [None, "multiple of 128 rows"]),
        (imitation_of_deepgemm(1.25), 128, ["wrong result"] * 2),
        (None, 128, ["deep_gemm"] * 2),
    ],
)
def test_deepgemm_is_timed_only_if_it_gives_our_product(stand_in_clock, monkeypatch, module, m, errors):
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    pair = replace(SUITES["deepgemm"].comparisons[0], shapes=(Shape(m, 128, 256), Shape(m, 128, 256, 2)))
    for row, error in zip(rows_of(Suite("trial", "", (pair,))), errors, strict=True):
        assert row.ours.microseconds and (error in row.theirs.error if error else row.ratio == 2)


def test_the_headline_shows_a_loss_within_a_winning_mean(tmp_path):
    pytest.importorskip("matplotlib")
    found = Results("Test card", {}, [row for suite in plots.HEADLINE_SUITES for row in made_up(suite).rows])
    lost = "4096x32768x512", "gpt-oss-120b, 16 tokens, skewed"
    found.rows = [replace(row, ours=Timing(40.0)) if row.shape in lost else row for row in found.rows]
    *shapes, mean = plots.headline_bars(found, "deepgemm")
    assert len(shapes) == 8 and [bar.label for bar in shapes if bar.mean < 1] == [lost[0]]
    assert mean[1:] == ("DeepGEMM", pytest.approx(2**0.75), 0.5, 2)
    assert [bar.worst for bar in plots.headline_bars(found, "moe")] == [0.5] * 5 + [2] * 2
    assert plots.write_plots(found, tmp_path) == [tmp_path / "headline.png"]
