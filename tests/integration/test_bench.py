"""The benchmark at tiny shapes. Without a GPU the clock is a stand-in, and all else is real."""

import os
import sys
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.bench import compile_time, contenders, moe_layers, plots, read_rate, results, runner, tables, timer
from mxgen.bench.operands import operand, rotation, sample
from mxgen.bench.recorder import Recorder
from mxgen.bench.results import Results, Row, Timing
from mxgen.bench.suites import (
    SUITES,
    CastContender,
    Comparison,
    LinearContender,
    MatmulContender,
    MlpContender,
    MoeShape,
    NewM,
    Shape,
    Suite,
)
from mxgen.bench.suites.standard import FP8_ROW, GPT_OSS, MOE_BF16, MOE_FP8_FAST, QWEN3, TORCH_BF16
from mxgen.bench.supervisor import Watch
from mxgen.ops import dispatch
from mxgen.ops.qtensor import to_reference
from mxgen.targets import TARGETS, Machine
from tests.support.benching import command, made_up, tiny, tiny_suite

CPU = torch.device("cpu")


OURS = list(
    dict.fromkeys(
        (pair.ours, shape)
        for suite in SUITES.values()
        for pair in tiny_suite(suite).comparisons
        for shape in pair.shapes
    )
)


def heat(*comparisons):
    return runner.run_heat(Suite("trial", "", comparisons), comparisons[0].shapes[0], CPU, 0, Watch())


@pytest.mark.parametrize(("contender", "shape"), OURS, ids=lambda value: getattr(value, "name", str(value)))
def test_each_of_our_contenders_passes_its_check(contender, shape):
    entry = contenders.enter(contender, shape, CPU)
    assert entry.check() is None
    if not isinstance(contender, NewM | LinearContender):  # only the host's clock times those
        assert len(entry.calls) == (moe_layers.ROUTINGS if isinstance(shape, MoeShape) else 4 if shape.empty else 2)


@pytest.mark.parametrize(
    ("format", "swizzled"),
    [("nvfp4", True), ("mxfp6_e2m3", True), ("mxfp4", False), ("fp8_128x128", False), ("fp8_tensor", False)],
)
def test_sampled_rows_have_the_values_of_the_whole(format, swizzled):
    q, rows = operand(format, (2, 260, 160), CPU, 0, swizzled), [0, 33, 127, 128, 259]
    assert (reference.dequantize(sample(q, rows, 1)) == reference.dequantize(to_reference(q))[1, rows]).all()


def test_rotated_copies_share_no_memory():
    (a, w), (a_copy, w_copy) = rotation(operand("bf16", (4, 64), CPU, 0), operand("mxfp4", (4, 64), CPU, 1))
    assert len({t.data_ptr() for t in (a, w.data, w.scale, a_copy, w_copy.data, w_copy.scale)}) == 6
    assert torch.equal(a, a_copy) and torch.equal(w.data, w_copy.data)


@pytest.mark.parametrize("groups", [0, 3])
def test_torch_is_asked_for_the_same_product(groups):
    shape = Shape(16, 32, 64, groups)
    theirs = contenders.enter(TORCH_BF16, shape, CPU).calls[1]()
    torch.testing.assert_close(theirs, contenders.enter(MatmulContender("bf16", "bf16"), shape, CPU).calls[1]())


def test_a_heat_gives_a_row_for_each_comparison_and_survives_a_missing_peer(stand_in_clock, monkeypatch):
    monkeypatch.setitem(sys.modules, "humming", None)
    ours, shapes = MatmulContender("bf16", "mxfp4"), (Shape(4, 32, 64),)
    beside_torch, beside_humming = heat(
        Comparison(ours, TORCH_BF16, shapes), Comparison(ours, replace(ours, by="humming"), shapes)
    )
    assert beside_torch.ratio == 2 and beside_torch.ours.amount == 2 * 4 * 32 * 64
    assert beside_humming.ours == beside_torch.ours and beside_humming.ratio is None
    assert "humming" in beside_humming.theirs.error


def test_a_peer_that_refuses_the_call_does_not_spoil_the_host_times(monkeypatch):
    monkeypatch.setattr(timer, "time_host", lambda calls, seconds: {key: call().numel() for key, call in calls.items()})
    monkeypatch.setattr(torch, "mm", lambda a, b: 1 / 0)
    shape = Shape(4, 32, 64)
    suite = Suite("trial", "", (Comparison(MatmulContender("bf16", "mxfp4"), TORCH_BF16, (shape,)),), clock="host")
    (row,) = runner.run_heat(suite, shape, CPU, 0, Watch())
    assert row.ours.microseconds == 4 * 32 and "ZeroDivisionError" in row.theirs.error


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda out: out.mul_(1.25), "wrong result"), (lambda out: out[2, 5].fill_(torch.nan), "NaN")],
)
def test_a_wrong_matmul_is_not_timed(stand_in_clock, monkeypatch, spoil, message):
    gemm = mxgen.gemm
    monkeypatch.setattr(mxgen, "gemm", lambda *arguments, **options: spoil(gemm(*arguments, **options)))
    (row,) = heat(Comparison(MatmulContender("bf16", "mxfp4"), TORCH_BF16, (Shape(8, 32, 64),)))
    assert row.ours.microseconds is None and message in row.ours.error and row.theirs.microseconds


@pytest.mark.parametrize("formats", [("fp8_1x128", "fp8_128x128"), ("bf16", "mxfp4")])
def test_a_fused_block_passes_its_check_on_generated_kernels(device, formats):
    assert contenders.enter(MlpContender(*formats), Shape(4, 128, 128), device).check() is None


@pytest.mark.parametrize(
    ("right", "wrong", "which"), [("swiglu", "geglu", "first"), ("y + skip", "y - skip", "second")]
)
def test_a_wrong_epilogue_fails_its_check(monkeypatch, right, wrong, which):
    def gemm(*operands, epilogue=None, original=mxgen.gemm, **options):
        return original(*operands, epilogue=wrong if epilogue == right else epilogue, **options)

    monkeypatch.setattr(mxgen, "gemm", gemm)
    assert which in contenders.enter(MlpContender("fp8_1x128", "fp8_128x128"), Shape(8, 128, 128), CPU).check()


@pytest.mark.parametrize("contender", [MOE_BF16, MOE_FP8_FAST], ids=lambda contender: contender.a)
@pytest.mark.parametrize("wrong", [{"bias_out": None}, {"interleaved": False}, {"epilogue": "swiglu"}], ids=str)
def test_a_wrong_layer_of_experts_fails_its_check(monkeypatch, contender, wrong):
    moe = mxgen.moe
    monkeypatch.setattr(mxgen, "moe", lambda *tensors, **options: moe(*tensors, **options | wrong))
    assert "off by more than" in contenders.enter(contender, tiny(MoeShape(GPT_OSS, 1)), CPU).check()


def test_a_layer_of_experts_passes_its_check_on_generated_kernels(device):
    assert contenders.enter(MOE_FP8_FAST, tiny(MoeShape(GPT_OSS, 1)), device).check() is None


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("tokens", [1, 4, 16, 256])
def test_no_expert_is_used_again_before_many_others_were(tokens, skewed):
    inputs = moe_layers.routings(MoeShape(QWEN3, tokens, skewed), CPU)
    assert all(len(set(chosen)) == 8 for each in inputs for chosen in each.expert_ids.tolist())
    used = [set(each.expert_ids.flatten().tolist()) for each in inputs]
    assert len(used) >= 4 and set().union(*used) <= set(range(128))
    for before, after in zip(used, [*used[1:], used[0]], strict=True):
        assert before.isdisjoint(after) or len(before) > 48
    assert tokens > 1 or sorted(expert for each in used for expert in each) == list(range(128))


def test_skewed_routing_has_popular_experts():
    uniform, skewed = (
        moe_layers.routings(MoeShape(QWEN3, 1024, skewed), CPU)[0].expert_ids.flatten().bincount().max()
        for skewed in (False, True)
    )
    assert uniform < 2 * 64 and skewed > 10 * 64  # an even share is 64 rows


@pytest.mark.parametrize(("suite", "function"), [("moe", "moe"), ("packed_fp8", "gemm")])
def test_weights_are_repacked_where_the_name_says_so(monkeypatch, suite, function):
    monkeypatch.setattr(mxgen, function, lambda a, w, *tensors, **options: w.scale_layout)
    for pair in SUITES[suite].comparisons:
        layouts = {call() for call in contenders.enter(pair.ours, tiny(pair.shapes[0]), CPU).calls}
        assert layouts == {"repacked" if "repacked" in pair.ours.name else "plain"}


def test_a_rehearsal_leaves_no_unwritten_weights_behind():
    shape = tiny(MoeShape(QWEN3, 1))
    with dispatch.substituted(CPU, Recorder(Machine.typical(TARGETS["sm_90"]), lambda kernel: None)):
        rehearsed = moe_layers.weights_of(shape.experts, "mxfp4", CPU)
    real = moe_layers.weights_of(shape.experts, "mxfp4", CPU)
    assert real is not rehearsed and real is moe_layers.weights_of(shape.experts, "mxfp4", CPU)


def test_each_table_of_a_suite_has_its_own_means():
    found = made_up("moe")
    found.rows = [replace(row, ours=Timing(40.0)) if "DeepSeek" in row.shape else row for row in found.rows]
    reports = tables.suite_report(found, "moe").split("\n#### ")[1:]
    means = [{cell.strip() for cell in report.strip().splitlines()[-1].split("|")[2:-1]} for report in reports]
    assert means == [{"2.00x"}, {"2.00x"}, {"0.50x"}]


def test_a_block_is_reported_by_its_time_over_that_of_its_matmuls():
    text = tables.report(made_up("epilogues", ours=22.0))
    assert text.count("22.0 / 20.0 (1.10x)") == 12 and "time over" in text and "mean" not in text


def test_a_wrong_cast_fails_its_check(monkeypatch):
    monkeypatch.setattr(mxgen, "quantize", partial(mxgen.quantize, scale_rounding="ceil"))
    assert "differ" in contenders.enter(CastContender("mxfp8"), Shape(8, 0, 64), CPU).check()


def test_a_cast_counts_its_input_its_codes_and_its_scales():
    assert CastContender("nvfp4").amount(Shape(128, 0, 256)) == 128 * (512 + 128 + 16)
    assert CastContender("mxfp8", "both ways").amount(Shape(128, 0, 128)) == 128 * (256 + 2 * (128 + 4))


def test_a_rehearsal_compiles_each_kernel_once(monkeypatch):
    compiled = []
    monkeypatch.setattr(contenders, "render", lambda kernel: kernel.name)
    monkeypatch.setattr(contenders, "compile_source", lambda name, arch: compiled.append(name))

    def rehearse():
        contenders.enter(MatmulContender("bf16", "mxfp4"), Shape(4, 128, 256), CPU).calls[0]()

    count = contenders.compile_ahead(CPU, [(Machine.typical(TARGETS["sm_90"]), rehearse)] * 2)
    assert count == len(compiled) == len(set(compiled)) >= 2  # the cast and the matmul


def test_the_read_kernel_reads_every_part_and_no_further(device):
    gpu, words = dispatch.device_for(device), 4 * 2500
    run = dispatch.Runner(gpu, device, read_rate.plan_read(4 * words, gpu.machine), ("x", "found"))
    for place in (0, 1025, 2050, 4095, 4096, words - 1, words):
        x, found = torch.zeros(words + 4, dtype=torch.int32), torch.zeros(1, dtype=torch.int32, device=device)
        x[place] = read_rate.NEEDLE
        x = x.to(device)
        run(x.data_ptr(), found.data_ptr())
        assert found.item() == (place < words)


def test_each_contender_takes_each_place_in_turn():
    assert "".join(timer.turns("abc", 3)) == "abcbcacab"


@pytest.mark.gpu
def test_the_timer_gives_time_per_call():
    x = torch.randn(2, 2**22, device="cuda")
    once = [row.sin for row in x]
    times = timer.time_calls({"once": once, "thrice": [lambda f=f: (f(), f(), f()) for f in once]}, 0.02)
    assert 0 < times["once"] < times["thrice"]
    host = timer.time_host({"idle": lambda: None, "asleep": partial(time.sleep, 1e-4)}, 0)
    assert host["idle"] < 100 <= host["asleep"]


@pytest.mark.gpu
def test_a_heat_on_the_gpu():
    shape = Shape(16, 256, 256)
    suite = Suite("trial", "", (Comparison(FP8_ROW, TORCH_BF16, (shape,)),))
    (row,) = runner.run_heat(suite, shape, contenders.current_gpu(), 0.01, Watch())
    assert (row.ours.error, row.theirs.error) == (None, None) and row.ratio > 0


def test_no_two_comparisons_of_a_table_share_a_cell():
    for suite in SUITES.values():
        cells = [(pair.table, pair.work, pair.peer.name, str(s)) for pair in suite.comparisons for s in pair.shapes]
        assert len(set(cells)) == len(cells)


@pytest.mark.parametrize(
    ("first", "second", "mean"),
    [
        ((5, 20), (20, 20), "2.00x"),
        ((5, 20), (40, 20), "1.41x"),
        ((5, 20), (20, None), "4.00x"),  # the peer refuses a shape
        ((5, 20), (None, 20), "-"),  # a failure of ours must not raise the mean
    ],
)
def test_a_table_ends_with_the_geometric_mean(first, second, mean):
    rows = [
        Row("packed", "w", "p", str(m), m, "", *(Timing(t, error=None if t else "refused") for t in times))
        for m, times in enumerate((first, second))
    ]
    text = tables.report(Results("card", {}, rows))
    line = next(line for line in text.splitlines() if line.startswith("| w "))
    assert line.split("|")[-2].strip() == mean
    assert ("refused" in text) == (None in second)


def test_compile_times_stand_alone():
    rows = compile_time.compile_rows(SUITES["compile"], Machine.typical(TARGETS["sm_90"]))
    assert len(rows) == 4 and all(row.ours.microseconds for row in rows)
    text = tables.suite_report(Results("card", {}, rows), "compile")
    assert "| load from the cache |" in text and "peer" not in text and "mean" not in text


def test_saved_runs_merge_into_tables_and_plots(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    runs, arguments = [made_up("mx"), made_up("sweep"), made_up("mx", ours=5.0)], []
    for index, run in enumerate(runs):
        results.save(run, tmp_path / f"{index}.json")
        arguments += ["--from", tmp_path / f"{index}.json"]
    status, out, _ = command(capsys, *arguments, "--json", tmp_path / "all.json", "--plot", tmp_path / "plots")
    assert status == 0 and "Test card" in out and "4.00x" in out and "257x8192x8192" in out
    assert results.load(tmp_path / "all.json").rows == runs[2].rows + runs[1].rows
    assert sorted(os.listdir(tmp_path / "plots")) == ["headline.png", "sweep.png"]
    assert plots.write_plots(made_up("host"), tmp_path) == []


def test_bad_input_gets_one_message(tmp_path, capsys):
    results.save(made_up("mx"), tmp_path / "a.json")
    results.save(made_up("mx", card="Another card"), tmp_path / "b.json")
    (tmp_path / "cut.json").write_text('{"version": 1, "ro')
    for arguments, message in [
        (["lage"], "got 'lage', expected all, mx"),
        (["--from", tmp_path / "none.json"], "none.json: cannot be read"),
        (["--from", tmp_path / "cut.json"], "cut.json: expected results"),
        (["--from", tmp_path / "a.json", "--from", tmp_path / "b.json"], "expected one card"),
        (["--warm", "--json", tmp_path / "c.json"], "measures nothing"),
    ]:
        status, _, error = command(capsys, *arguments)
        assert status == (2 if "--warm" in arguments else 1) and message in error


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_measuring_without_a_gpu_says_so(tmp_path, capsys):
    status, _, error = command(capsys, "mx", "--json", tmp_path / "out.json")
    assert status == 1 and "needs a GPU" in error and not os.listdir(tmp_path)
