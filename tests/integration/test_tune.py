"""The tuning file, and the search with a stand-in clock."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from mxgen import resources
from mxgen.bench import contenders, timer
from mxgen.bench.suites import SUITES, MatmulContender, Shape
from mxgen.bench.suites.standard import FP8_BLOCK
from mxgen.bench.supervisor import Watch
from mxgen.cli import main
from mxgen.epilogue import parse
from mxgen.errors import MxgenWarning
from mxgen.formats import get_format
from mxgen.ops.gemm import call as matmul_call
from mxgen.plan.calls import example_matmul
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import candidates, choose
from mxgen.plan.moe.examples import example_layer
from mxgen.plan.moe.select import choose_ways, stored_problems
from mxgen.plan.ranges import range_end
from mxgen.spec import load_spec
from mxgen.targets import TARGETS, Machine, machine_for
from mxgen.tune import search
from mxgen.tune.pinning import spec_lines
from mxgen.tune.saving import add_choices
from mxgen.tune.tasks import Outcome, Task, by_key, parse_shape, shortlist, spec_tasks, suite_tasks

HOPPER = Machine.typical(TARGETS["sm_90"])
TASK = Task(MatmulContender("bf16", "mxfp4"), Shape(16, 1024, 2048))
KEY = tuned.key_for(TASK.problem, HOPPER)
ONE, ANOTHER = WgmmaConfig("wgmma", 16, 64, 128), WgmmaConfig("wgmma", 16, 128, 128, split_k=2, swap_ab=True)


@pytest.fixture(autouse=True)
def user_file(tmp_path, monkeypatch):
    monkeypatch.setenv("MXGEN_TUNING_FILE", str(tmp_path / "mxgen" / "tuning.json"))
    tuned.reload()
    yield tuned.user_file()
    tuned.reload()


def with_rows(m):
    return Task(TASK.matmul, replace(TASK.shape, m=m))


def test_a_choice_serves_its_own_calls_only(user_file):
    add_choices(user_file, {KEY: ONE})
    assert [tuned.lookup(with_rows(m).problem, HOPPER) for m in (8, 9, 16, 17)] == [None, ONE, ONE, None]
    for machine in (replace(HOPPER, sms=114), replace(HOPPER, portable=True), Machine(TARGETS["sm_89"], HOPPER.sms)):
        assert tuned.lookup(TASK.problem, machine) is None
    for change in ({"batch_invariant": True}, {"tile": (16, 64, 128)}, {"precision": "fast"}, {"groups": 2}):
        assert tuned.lookup(replace(TASK.problem, **change), HOPPER) is None


def test_rows_are_bucketed_more_finely_past_64():
    keys = [tuned.key_for(with_rows(m).problem, HOPPER) for m in (1, 3, 129, 256, 257, 384, 385, 513, 769)]
    assert [int(key.partition("m<=")[2]) for key in keys] == [1, 4, 192, 256, 384, 384, 512, 768, 1024]


def test_an_h100_has_choices_of_its_own_and_one_build_serves_both_cards(user_file):
    h100, h200 = (machine_for(HOPPER.target, HOPPER.sms, name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200"))
    key, config = next(iter(tuned.read(tuned.shipped_file("H100")).items()))
    problem = tuned.problem_for(key, h100)
    assert choose(problem, h100) == config != choose(problem, h200)
    assert config in tuned.at_any_size(problem, h200)
    assert tuned.choices_for(h100.card).keys() >= tuned.choices_for(h200.card).keys()
    add_choices(user_file, {key: ONE})
    assert tuned.lookup(problem, h100) == ONE


@pytest.mark.parametrize(("precision", "on_h100"), [("exact", False), ("fast", True)])
def test_the_cost_model_avoids_ping_pong_on_an_h100_in_16_bits_only(precision, on_h100):
    mxfp8 = get_format("mxfp8")
    problem = example_problem(mxfp8, mxfp8, 2048, 4096, 4096, precision=precision)
    assert choose(problem, HOPPER).ping_pong
    assert choose(problem, replace(HOPPER, card="H100")).ping_pong == on_h100


def test_the_users_choice_comes_before_the_shipped_one(user_file, tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "SHIPPED_FILE", tmp_path / "shipped.json")
    add_choices(tuned.SHIPPED_FILE, {KEY: ONE})
    assert tuned.lookup(TASK.problem, HOPPER) == ONE
    add_choices(user_file, {KEY: ANOTHER})
    assert tuned.lookup(TASK.problem, HOPPER) == ANOTHER
    user_file.unlink()
    assert tuned.lookup(TASK.problem, HOPPER) == ANOTHER  # the files are read once


def test_the_planner_takes_a_choice_only_if_it_is_legal(user_file):
    first, *_, last = candidates(TASK.problem, HOPPER)
    add_choices(user_file, {KEY: last})
    assert choose(TASK.problem, HOPPER) == last
    add_choices(user_file, {KEY: replace(last, m=7)})
    assert choose(TASK.problem, HOPPER) == first


def test_a_choice_measured_at_the_start_of_a_range_serves_it(user_file):
    start, end = with_rows(129).problem, with_rows(192).problem
    lower = set(candidates(start, HOPPER, wide=True)) - set(candidates(end, HOPPER, wide=True))
    assert any(each.stream_k for each in lower) and any(each.split_k > 1 for each in lower)
    for config in {each.stream_k: each for each in sorted(lower, key=str)}.values():
        add_choices(user_file, {tuned.key_for(start, HOPPER): config})
        assert choose(start, HOPPER) == choose(end, HOPPER) == config


def test_the_search_tries_what_a_call_would_take():
    for m in (130, 1030):
        problem = with_rows(m).problem
        configs = shortlist(problem, HOPPER, wide=True, limit=None)
        assert configs[0] == choose(problem, HOPPER)
        assert set(configs) == set(candidates(with_rows(range_end(m)).problem, HOPPER, wide=True))


def test_writers_at_the_same_moment_lose_nothing(user_file):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: add_choices(user_file, {str(index): replace(ONE, m=index)}), range(24)))
    assert tuned.read(user_file) == {str(index): replace(ONE, m=index) for index in range(24)}


def holding(version=2, **fields):
    return json.dumps({"version": version, "choices": {KEY: {"family": "mma", "m": 16, "n": 64, "k": 128} | fields}})


def test_a_file_of_version_1_is_rewritten_whole(user_file):
    user_file.parent.mkdir()
    user_file.write_text(holding(1, family="wgmma_packed", k_ways=4, splits=3, variant="mma", streams=False))
    add_choices(user_file, {"another": ONE})
    migrated = WgmmaConfig("wgmma_packed", 16, 64, 128, k_slices=4, split_k=3, mma_sync=True)
    assert json.loads(user_file.read_text())["version"] == 2
    assert tuned.read(user_file) == {KEY: migrated, "another": ONE}


@pytest.mark.parametrize(
    "text",
    [
        *("", holding()[:-9], "[]", '{"version": 1}', holding(3)),
        *(holding(m="16"), holding(colour=1), holding(family="f"), holding(stream_k=True), holding(1, variant="v")),
    ],
)
def test_a_bad_file_is_reported_once_and_left_alone(user_file, text, capsys):
    user_file.parent.mkdir()
    user_file.write_text(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [tuned.lookup(TASK.problem, HOPPER) for _ in range(2)] == [None, None]
    assert [(w.category, str(user_file) in str(w.message)) for w in caught] == [(MxgenWarning, True)]
    with pytest.raises(tuned.TuningFileError):
        add_choices(user_file, {KEY: ONE})
    status, _, error = command(capsys, "--suite", "packed")
    assert status == 1 and "--file" in error and user_file.read_text() == text


@pytest.mark.parametrize("card", ["", "H100"])
def test_shipped_choices_are_among_the_kernels_that_build_compiles(card):
    tasks = by_key(suite_tasks([*SUITES.values(), replace(SUITES["packed_fp8"], tuned=True)]), HOPPER)
    in_layers = dict(choices_in_layers(replace(HOPPER, card=card)))
    for key, config in tuned.read(tuned.shipped_file(card)).items():
        assert config == in_layers[key] if key in in_layers else config in candidates(tasks[key].problem, HOPPER), key
    assert tasks[tuned.key_for(Task(TASK.matmul, Shape(17, 8192, 8192)).problem, HOPPER)].shape.m == 32


def choices_in_layers(machine):
    """The key and the config of each matmul in the benchmark's layers of experts."""
    for pair in SUITES["moe"].comparisons:
        for shape in pair.shapes if pair.ours.repacked else ():
            model, cast = shape.experts, None if pair.ours.a == "bf16" else get_format(pair.ours.a)
            layer = example_layer(
                get_format(pair.ours.w),
                *(shape.m, model.count, model.top, model.hidden, model.inner),
                expression=parse(model.epilogue),
                interleaved=model.interleaved,
                activation=cast,
                precision=pair.ours.precision,
                w_layout="repacked",
            )
            if not shape.skewed:
                keys = [tuned.key_for(problem, machine) for problem in stored_problems(layer, machine)]
                yield from zip(keys, (way.config for way in choose_ways(layer, machine)), strict=True)


def test_a_shortlist_starts_with_the_cost_models_choice():
    default = candidates(TASK.problem, HOPPER)
    assert shortlist(TASK.problem, HOPPER, wide=False, limit=None) == default
    assert set(shortlist(TASK.problem, HOPPER, wide=True, limit=None)) >= set(default)
    first, _ = shortlist(TASK.problem, HOPPER, wide=True, limit=2)
    assert first == default[0]


def test_a_spec_gives_the_key_that_its_calls_look_up(device, user_file, monkeypatch):
    spec = load_spec({"name": "trial", "op": "grouped_gemm", "format": "mxfp8", "out_dtype": "fp32"})
    (task,) = spec_tasks(spec, [parse_shape("3x8x32x128")])
    asked = []
    monkeypatch.setattr(tuned, "lookup", lambda problem, machine: asked.append(tuned.key_for(problem, machine)))
    machine = contenders.machine_of(device)
    with matmul_call.forced(None):
        assert contenders.enter(task.matmul, task.shape, device).check() is None
    assert asked == [tuned.key_for(task.problem, machine)]


@pytest.mark.parametrize(("second_time", "racy", "winner"), [(9.0, False, 1), (9.95, False, 0), (9.0, True, 0)])
def test_the_fastest_right_config_wins_by_a_margin(device, monkeypatch, second_time, racy, winner):
    task = Task(TASK.matmul, Shape(8, 64, 512))
    first, second, *_ = candidates(task.problem, contenders.machine_of(device))
    silent, times = replace(first, k=2 * first.k), {first: 10.0, second: second_time}
    load = matmul_call.load
    monkeypatch.setattr(
        matmul_call, "load", lambda *a: (lambda *_: None) if matmul_call._forced == silent else load(*a)
    )
    monkeypatch.setattr(timer, "capture", lambda calls, seconds: None)
    monkeypatch.setattr(timer, "race", lambda replays, seconds: {config: times.get(config, 1.0) for config in replays})
    soaked = []

    def soak(case, calls, weights, watch):
        soaked.append(case.config)
        return calls, "1 call was wrong" if racy and case.config == second else None

    monkeypatch.setattr(search, "soak", soak)
    outcome = search.search(task, "key", [first, silent, second], device, 0, Watch())
    assert outcome.winner == soaked[-1] == (first, second)[winner]
    assert outcome.times == ({first: 10.0} if racy else times)
    assert list(outcome.failures) == [silent, second][: 1 + racy] and "not written" in outcome.failures[silent]


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_a_real_search_soaks_its_winner(device, monkeypatch):
    task, made = Task(FP8_BLOCK, Shape(100, 1024, 2048)), []
    soak = search.soak
    monkeypatch.setattr(search, "soak", lambda *arguments: made.append(soak(*arguments)) or made[-1])
    configs = shortlist(task.problem, contenders.machine_of(device), wide=False, limit=2)
    outcome = search.search(task, "key", configs, device, 0.01, Watch())
    assert outcome.winner in configs and not outcome.failures
    assert [(calls >= search.MAX_SOAK_CALLS, fault) for calls, fault in made] == [(True, None)]


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["tune", *arguments])
    return stop.value.code, *capsys.readouterr()


def test_the_command_stores_winners_and_fails_on_a_wrong_config(user_file, capsys, monkeypatch):
    outcome = Outcome(TASK, KEY, ONE, ANOTHER, {ONE: 12.0, ANOTHER: 10.0}, {replace(ONE, n=256): "wrong result"})
    monkeypatch.setattr("mxgen.cli.tune.supervise", lambda job: [outcome])
    status, out, error = command(capsys, "mx_fp8_bf16", "--shape", "16x1024x2048")
    assert tuned.read(user_file) == {KEY: ANOTHER} and "1.20x" in out
    assert status == 1 and "16x256x128: wrong result" in error


@pytest.mark.parametrize(("name", "shape"), [("fp8_block_bf16", "300x1024x4096"), ("weight_mxfp4", "4x1024x8192")])
def test_any_winner_as_spec_lines_pins_that_config(name, shape, user_file, capsys, monkeypatch, tmp_path):
    (task,) = spec_tasks(load_spec(name), [parse_shape(shape)])
    configs = shortlist(task.problem, HOPPER, wide=True, limit=None)
    kinds = {(each.family, *each.options): each for each in configs}
    for config in kinds.values():
        lines = spec_lines(task.problem, HOPPER, config)
        (tmp_path / "pinned.yaml").write_text(f"{(resources.SPECS / f'{name}.yaml').read_text()}{lines}")
        pinned = example_matmul(load_spec(tmp_path / "pinned.yaml"), HOPPER.target, *map(int, shape.split("x")))
        assert candidates(pinned, HOPPER) == [config], lines

    outcome = Outcome(task, KEY, config, config, {config: 1.0}, {}, lines)
    monkeypatch.setattr("mxgen.cli.tune.supervise", lambda job: [outcome])
    assert f"\n{lines}\n" in command(capsys, name, "--shape", shape, "--spec-lines")[1]
    assert "schedule" not in command(capsys, name, "--shape", shape)[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "expected a spec and at least one --shape"),
        (["mx_fp8_bf16"], "at least one --shape"),
        (["mx_fp8_bf16", "--shape", "16x0x8"], "got '16x0x8', expected MxNxK"),
        (["mx_fp8_bf16", "--shape", "2x16x64x64"], "expected MxNxK for mx_fp8_bf16"),
        (["--suite", "casts"], "a suite with matmuls"),
    ],
)
def test_bad_arguments_get_one_message(capsys, arguments, message):
    status, _, error = command(capsys, *arguments)
    assert status == 2 and message in error


def test_a_choice_also_serves_torchs_layout_of_scales_unless_that_has_its_own(user_file):
    task = Task(FP8_BLOCK, Shape(300, 640, 1024))
    plain, own = (WgmmaConfig("wgmma", m, 128, 128) for m in (64, 128))
    choices = {tuned.key_for(Task(replace(FP8_BLOCK, by="gemm"), task.shape).problem, HOPPER): plain}
    for stored, expected in ((choices, plain), (choices | {tuned.key_for(task.problem, HOPPER): own}, own)):
        add_choices(user_file, stored)
        assert tuned.lookup(task.problem, HOPPER) == expected
