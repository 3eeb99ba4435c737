"""The soak: that it reaches every kernel, that its answers are exact, and that it sees a single wrong call."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from mxgen import reference, resources
from mxgen.bench.supervisor import Watch
from mxgen.cli import main
from mxgen.epilogue import parse
from mxgen.formats import BF16, E4M3, FP16, FP32, SCALE_LAYOUTS, get_format
from mxgen.ops.dispatch import device_for
from mxgen.ops.gemm import call as matmul_call
from mxgen.ops.qtensor import to_reference
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.examples import accumulating, example_problem, with_column_major_scales
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.gemm.select import choose
from mxgen.plan.gemm.stream_k import StreamK
from mxgen.plan.moe.examples import every_way, example_layer, resized_layer
from mxgen.plan.moe.select import choose_ways
from mxgen.plan.variants import large_layer
from mxgen.soak import exact, layers, replay, rounds
from mxgen.soak.rounds import Round, Weights
from mxgen.soak.selection import EXPERTS, Case, Soaked, cases_for, gradient_cases, layer_cases_for, share_calls
from mxgen.spec import find_specs, load_spec
from mxgen.targets import TARGETS, Machine
from mxgen.tune.saving import add_choices
from mxgen.verify import first_use as proving
from tests.emulator import emulated
from tests.support.listing import SOAKED_TARGETS, assert_shipped_kernels_fit, listed_kernels
from tests.support.multiplying import RECIPES, UNUSUAL_RECIPES, values

HOPPER = Machine.typical(TARGETS["sm_90"])
SHIPPED = [spec for spec in find_specs([str(resources.SPECS)])[0] if spec.is_matmul]
CPU = torch.device("cpu")
KINDS = ("row", "matrix")


def problem_of(a, w, m=5, n=136, k=384, **options):
    return example_problem(get_format(a), get_format(w), m, n, k, **options)


@functools.cache
def shipped_cases(machine):
    return cases_for(SHIPPED, machine, all_tuned=False)


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "CALLS", 4)


@pytest.mark.parametrize("target", SOAKED_TARGETS)
def test_every_kernel_of_the_shipped_specs_fits_and_has_a_case(target):
    machine = Machine.typical(TARGETS[target])
    assert_shipped_kernels_fit(machine.target)
    wanted = {kernel for spec in SHIPPED for kernel in listed_kernels(spec, machine.target)}
    soaked = set()
    for each in {machine, replace(machine, portable=machine.target.narrow_convert)}:  # Blackwell has stand-ins too
        soaked |= {kernel for case in shipped_cases(each) for kernel in case.kernels(each)}
    moving_scales = [f"cast/{name}.cu.j2" for name in ("swizzle", "join_scales", "repack")]  # no pipeline to race
    assert {kernel.name for kernel in wanted - soaked if kernel.template not in moving_scales} == set()


def test_each_case_does_what_its_config_is_for():
    cases = shipped_cases(HOPPER)
    for case in cases:
        problem, config = case.problem, case.config
        assert case.cycles(HOPPER) and problem.w.batch * problem.n * problem.k >= 4096 * 14336, case
        assert config.split_k > 1 or config.work_items(problem) * config.cluster > HOPPER.sms, case
        assert not config.stream_k or StreamK.of(problem, HOPPER, config).shared_iterations, case
    assert 10**6 <= sum(share_calls(cases, HOPPER, 10**6)) <= 10**6 + len(cases)


@pytest.mark.parametrize("card", ["", "H100"])
def test_every_tuned_choice_has_a_case_at_its_own_size(card):
    cases = cases_for([], replace(HOPPER, card=card), all_tuned=True)
    soaked = {(tuned.key_for(case.problem, HOPPER), case.config) for case in cases}
    assert soaked == set((tuned.read(tuned.SHIPPED_FILE) | tuned.read(tuned.shipped_file(card))).items())
    assert cases_for([], replace(HOPPER, sms=114), all_tuned=True) == []


def test_weight_gradients_have_groups_that_end_inside_stages():
    cases = gradient_cases(HOPPER)
    assert {case.config.family for case in cases} == {"wgmma", "wgmma_decoded", "wgmma_shifted"}
    assert any(end % 64 for end in exact.group_ends(cases[0].problem)[:-1])


def test_a_users_choice_is_soaked_even_if_only_fewer_rows_take_it(tmp_path, monkeypatch):
    monkeypatch.setenv("MXGEN_TUNING_FILE", str(tmp_path / "tuning.json"))
    monkeypatch.setattr(tuned, "SHIPPED_FILE", tmp_path / "none.json")
    short, tall, other = (problem_of("fp8_row", "fp8_row", m, 4096, 4096) for m in (1100, 1536, 16))
    split = WgmmaConfig("wgmma", 128, 128, 128, split_k=2)
    try:
        choices = {tuned.key_for(short, HOPPER): split, tuned.key_for(other, HOPPER): replace(split, m=7)}
        add_choices(tuned.user_file(), choices)
        assert choose(short, HOPPER) == split != choose(tall, HOPPER)
        assert cases_for([], HOPPER, all_tuned=True) == [Case(tall, split)]
    finally:
        tuned.reload()


def test_a_kernel_that_fails_its_first_check_does_not_pass_through_its_stand_in(monkeypatch):
    monkeypatch.setattr(proving, "rig_for", lambda device: "a rig")
    monkeypatch.setattr(proving, "_passes", lambda *_: False)
    problem = problem_of("mxfp8", "mxfp8")
    with emulated("sm_100") as place:
        case = Case(problem, choose(problem, device_for(place).machine))
        calls, fault = replay.soak(case, 10, Weights(place), Watch())
    assert calls == 0 and "not soaked" in fault


@pytest.mark.parametrize("name", sorted({name for recipe in RECIPES + UNUSUAL_RECIPES for name in recipe}))
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_an_operand_holds_the_values_that_it_claims(name, seed):
    matrix = problem_of(name, name, 130, k=301, a_layout=SCALE_LAYOUTS[get_format(name).can_swizzle and seed == 2]).a
    known = exact.make_operand(matrix, CPU, seed, stacked=False)
    np.testing.assert_array_equal(reference.dequantize(to_reference(known.stored)), values(known.values()))
    assert {0, 1, -2} <= set(np.unique(values(known.values()))) or matrix.format.group_rows == 0


@pytest.mark.parametrize("name", ["int4_g32_zp", "int8_row_zp", "mxint8", "nf4"])
def test_so_does_an_operand_of_integers_or_a_table(name):
    known = exact.make_operand(problem_of(name, name, 130, k=301).a, CPU, 2, stacked=False)
    np.testing.assert_array_equal(reference.dequantize(to_reference(known.stored)), values(known.values()))


def test_sums_over_a_long_k_still_fit_14_bits():
    problem = problem_of("fp8_row", "fp8_row", 32, 32, 2**20)
    a, w = (exact.make_operand(x, CPU, seed, stacked=False) for x, seed in ((problem.a, 2), (problem.w, 3)))
    assert 100 < exact.exact_product(problem, a, w).abs().max() < 2**13


def unaligned(problem):
    return replace(problem, w=replace(problem.w, data=problem.w.data + 2))


@pytest.mark.parametrize(
    "problem",
    [
        problem_of("bf16", "mxfp4", 16),
        problem_of("mxfp4", "mxfp4", 264, 72, 256, a_layout="swizzled", w_layout="swizzled"),
        problem_of("mxfp8", "mxfp6_e3m2", 264, 72, 256, precision="fast", out=FP16),
        problem_of("fp8_tensor", "fp8_tensor", 3, 7, 1026, precision="fast_accum", out=E4M3),
        with_column_major_scales(problem_of("fp8_1x128", "fp8_128x128", out=FP32)),
        unaligned(problem_of("fp16", "nvfp4")),
        replace(problem_of("bf16", "mxfp8", 20, grouping="m", groups=3), constants="nk"),
        problem_of("mxfp8", "mxfp8", 40, grouping="m", groups=3, a_layout="swizzled", w_layout="swizzled"),
        problem_of("fp8_row", "fp8_row", grouping="n", groups=3),
        problem_of("mxfp8", "mxfp8", k=640, grouping="k", groups=3, a_layout="swizzled", w_layout="swizzled"),
        problem_of("bf16", "mxfp4", 20, grouping="m", groups=3, expression=parse("swiglu_oai"), interleaved=True),
        problem_of("fp8_row", "fp8_row", expression=parse("geglu"), out_format=get_format("nvfp4")),
        accumulating(problem_of("fp8_row", "mxfp8", expression=parse("y * r + c", "rc"), input_kinds=KINDS), 1),
        problem_of("bf16", "mxfp4", 20, 137, expression=parse("silu(y) * r + c", "rc"), input_kinds=KINDS),
    ],
    ids=lambda problem: f"{problem.a.format.name}-{problem.w.format.name}-{problem.grouping}",
)
def test_a_round_of_sound_kernels_is_clean_and_runs_the_planned_ones(device, problem, monkeypatch):
    planned, plan = [], matmul_call.plan_gemm
    monkeypatch.setattr(matmul_call, "plan_gemm", lambda *a, **k: planned.append(plan(*a, **k)) or planned[-1])
    machine = device_for(device).machine
    case, round = Case(problem, choose(problem, machine)), Round(problem, Weights(device))
    with matmul_call.forced(case.config):
        round()
    assert round.tally() == (round.size, 0)
    assert {tuple(program.kernels) for program in planned} == {tuple(case.kernels(machine))}


def spoiling(monkeypatch, spoil):
    """The third call of every round goes wrong."""
    gemm, calls = rounds.mxgen.gemm, []

    def spoilt(a, w, *, out, **options):
        calls.append(out.data_ptr())
        if len(calls) > 2 and out.data_ptr() == calls[2]:
            spoil(lambda: gemm(a, w, out=out, **options), out)
        else:
            gemm(a, w, out=out, **options)

    monkeypatch.setattr(rounds.mxgen, "gemm", spoilt)


def flip_one_bit(call, out):
    call()
    out.view(torch.int16)[-1, -1:].bitwise_xor_(1)


@pytest.mark.parametrize("spoil", [flip_one_bit, lambda call, out: None], ids=["one bit", "nothing written"])
def test_a_round_counts_each_wrong_call(monkeypatch, spoil):
    spoiling(monkeypatch, spoil)
    round = Round(problem_of("bf16", "mxfp4", out=BF16), Weights(CPU))
    round()
    round()
    assert round.tally() == (8, 2)


@pytest.mark.gpu
def test_graphs_show_a_wrong_call_alone_and_beside_a_stream(device, monkeypatch):
    spoiling(monkeypatch, flip_one_bit)
    problem = problem_of("bf16", "mxfp4", 16, 28672, 4096)
    case = Case(problem, choose(problem, device_for(device).machine))
    calls, fault = replay.soak(case, 600, Weights(device), Watch())
    wrong_alone, alone, wrong_beside, beside = map(int, re.findall(r"\d+", fault))
    assert calls == alone + beside and min(alone, beside) >= 300
    assert alone % wrong_alone == 0 and alone // wrong_alone == beside // wrong_beside


@pytest.mark.gpu
@pytest.mark.timeout(240)
def test_the_serving_kernels_pass_their_soak(device):
    outcomes = list(replay.run([load_spec("weight_mxfp4")], False, 20_000, Watch()))
    assert [f"{each.case}: {each.fault}" for each in outcomes if each.fault] == []
    assert sum(each.calls for each in outcomes) >= 20_000


@pytest.mark.parametrize("name", ["moe_mxfp4", "moe_mxfp4_fp8"])
def test_every_config_of_a_layer_has_a_case(name):
    cases = layer_cases_for([spec := load_spec(name)], HOPPER)
    soaked = [choose_ways(case.layer, HOPPER, case.configs) for case in cases]
    possible = list(every_way(resized_layer(large_layer(spec), 1, *EXPERTS), HOPPER))
    for matmul in (0, 1):
        assert {ways[matmul].config for ways in soaked} == {ways[matmul].config for ways in possible}
    assert {case.kernels(HOPPER)[0].template for case in cases} == {"moe/dispatch.cu.j2", "moe/dispatch_few.cu.j2"}


def test_a_round_of_layers_counts_only_the_wrong_call(device, monkeypatch):
    monkeypatch.setattr(layers, "TURNS", 1)
    layer = example_layer(get_format("mxfp4"), 5, 3, 2, 128, 128, expression=parse("swiglu"))
    round = layers.LayerRound(layer, (None, None), device)
    round()
    assert round.tally() == (4, 0)
    round._expected[2][-1, -1] ^= 1
    round()
    assert round.tally() == (8, 1)


@pytest.mark.gpu
@pytest.mark.timeout(240)
def test_a_layers_kernels_pass_their_soak(device):
    outcomes = list(replay.run([load_spec("moe_mxfp4_fp8")], False, 5_000, Watch()))
    assert [f"{each.case}: {each.fault}" for each in outcomes if each.fault] == []
    assert sum(each.calls for each in outcomes) >= 5_000


def command(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main(["check", *arguments])
    return stop.value.code, *capsys.readouterr()


@pytest.mark.parametrize("fault", [None, "3 of 9 calls were wrong alone"])
def test_the_command_names_each_case_that_fails(capsys, monkeypatch, fault):
    first, second, *_ = cases_for([load_spec("weight_mxfp4")], HOPPER, all_tuned=False)
    outcomes = [Soaked(first, ("one", "two"), 10, None), Soaked(second, ("two",), 20, fault)]
    monkeypatch.setattr("mxgen.cli.check.supervise", lambda job: outcomes)
    status, out, _ = command(capsys, "--soak", "weight_mxfp4")
    assert "30 calls of 2 kernels in" in out
    assert (status, f"FAILED  {second}: {fault}" in out) == ((1, True) if fault else (0, False))


@pytest.mark.parametrize(
    ("arguments", "message"), [(["--calls", "5"], "without --soak"), (["--soak", "quantize_mxfp4"], "of a matmul")]
)
def test_bad_arguments_get_one_message(capsys, arguments, message):
    status, _, error = command(capsys, *arguments)
    assert status == 2 and message in error


def test_a_wrong_scale_of_a_quantised_result_counts(device, monkeypatch):
    round = Round(
        problem_of("bf16", "mxfp4", expression=parse("swiglu"), out_format=get_format("mxfp8")), Weights(device)
    )
    call = round._call

    def spoilt(index):
        q = call(index)
        q.scale.view(torch.uint8)[-1, -1] += index == 1
        return q

    monkeypatch.setattr(round, "_call", spoilt)
    round()
    assert round.tally() == (round.size, 1)
