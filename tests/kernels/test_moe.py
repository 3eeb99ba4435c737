"""A whole layer of experts on generated kernels, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.epilogue import parse
from mxgen.formats import FP16, get_format
from mxgen.ops.dispatch import device_for
from mxgen.ops.moe.call import forced
from mxgen.plan.moe.examples import every_way, example_layer
from mxgen.plan.moe.kernels import FEW_PAIRS
from tests.emulator import emulated
from tests.support.multiplying import relaid, same_bits, values
from tests.support.routing import arguments, assert_layer_exact, choices, exact_layer, random_layer
from tests.support.watching import watching

FEW_AND_MANY = pytest.mark.parametrize("tokens", [9, 301])


def templates(launches):
    return [
        launch.kernel.template.split("/")[0].replace("moe", launch.kernel.name.split("_")[1]) for launch in launches
    ]


@pytest.mark.parametrize(("weight", "activation"), [("mxfp4", None), ("fp8_row", "fp8_row"), ("nvfp4", "nvfp4")])
def test_every_target_is_exact_in_at_most_five_launches(every_device, weight, activation):
    with watching() as launches:
        assert_layer_exact(exact_layer(weight, activation), every_device)
    assert templates(launches) in (["dispatch", "gemm", *middle, "gemm", "combine"] for middle in ([], ["hidden"]))
    assert activation or len(launches) == 4


@pytest.mark.parametrize(
    ("weight", "activation", "precision"),
    [
        ("bf16", None, "exact"),
        ("fp16", "fp8_tensor", "exact"),
        ("mxfp4", "fp8_row", "fast"),
        ("mxfp4", "mxfp4", "exact"),
        ("mxfp4", "mxfp8", "fast"),
        ("nvfp4", "nvfp4", "fp8"),
        ("mxfp6_e3m2", "mxfp6_e2m3", "exact"),
        ("fp8_128x128", "fp8_128x128", "exact"),
        ("fp8_tensor", "mxfp8_e5m2", "exact"),
        ("fp8_row", "mxfp8", "fast"),
    ],
)
def test_formats(device, weight, activation, precision):
    call = exact_layer(weight, activation, tokens=140, hidden=256, precision=precision)
    with watching() as launches:
        if precision == "fp8":  # it may round the activations once more
            assert reference.check_moe(values(mxgen.moe(**arguments(call, device))), call) is None
        else:
            assert_layer_exact(call, device)
    assert len(launches) <= 5


@pytest.mark.parametrize("activation", [None, "fp8_1x128"])
def test_every_family_reads_the_rows_that_are_written_for_it(hopper, activation):
    """Rows end inside a span of any order of K. Where the first matmul can write the second's rows, it does."""
    call = exact_layer("mxfp4", activation, tokens=40, hidden=160, inner=192)
    options = {"expression": parse(call.epilogue), "activation": activation and get_format(activation)}
    layer, configs = example_layer(get_format("mxfp4"), 40, 3, 2, 160, 192, **options), {}
    for first, second in every_way(layer, device_for(hopper).machine):
        if first.config.family == second.config.family:
            configs.setdefault(first.config.family, (first.config, second.config))
    assert configs
    for pair in configs.values():
        with forced(*pair):
            assert_layer_exact(call, hopper)


@pytest.mark.parametrize(
    ("weight", "activation", "hidden", "inner"),
    [
        ("mxfp4", None, 200, 72),
        ("mxfp4", "mxfp4", 45, 19),
        ("bf16", None, 3, 1),
        ("fp8_128x128", "fp8_1x128", 144, 160),
    ],
)
def test_ragged_widths(device, weight, activation, hidden, inner):
    with watching() as launches:
        assert_layer_exact(exact_layer(weight, activation, hidden=hidden, inner=inner), device)
    assert len(launches) <= 5


@pytest.mark.parametrize(("hidden", "inner"), [(8208, 16), (16, 4112)])
def test_rows_that_take_several_chunks(device, hidden, inner):
    call = exact_layer("fp8_row", "fp8_row", tokens=2, experts=2, hidden=hidden, inner=inner)
    x = np.where(np.arange(hidden) < hidden - 16, call.x / 2, call.x)  # the last chunk decides the scale
    assert_layer_exact(replace(call, x=x), device)


@pytest.mark.parametrize("options", [{"interleaved": True}, {"gated": False}, {"number": FP16}], ids=str)
def test_other_gates_and_fp16(device, options):
    assert_layer_exact(exact_layer("nvfp4", **options), device)


@pytest.mark.parametrize(("interleaved", "inner"), [(True, 144), (False, 128)])
def test_the_pass_applies_a_gate_that_the_matmul_cannot(interleaved, inner):
    with emulated("sm_100") as place, watching() as launches:
        assert_layer_exact(exact_layer("mxfp8", "mxfp8", tokens=40, inner=inner, interleaved=interleaved), place)
    assert ["tcgen05" in launch.kernel.name for launch in launches] == [False, True, False, True, False]


def test_weights_with_swizzled_and_repacked_scales(device):
    call = exact_layer("mxfp4")
    given = arguments(call, device, "swizzled")
    assert_layer_exact(call, device, w_in=given["w_in"], w_out=given["w_out"].repack())


@FEW_AND_MANY
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_no_id_but_an_experts_own_adds_anything(device, tokens, dtype):
    call, limits = exact_layer("mxfp4", tokens=tokens, top=3), torch.iinfo(dtype)
    strange = [3, -1, -3, 2**16, limits.max, limits.min, limits.min + 1] + [2**32, 2**32 + 1, 1 - 2**32] * (
        limits.bits > 32
    )
    ids, weights = call.expert_ids.copy(), call.expert_weights.copy()
    ids.flat[1 : 2 * len(strange) : 2], ids[-1] = strange, 3
    weights[(ids < 0) | (ids > 2)] = np.nan
    call = replace(call, expert_ids=ids, expert_weights=weights)
    got = assert_layer_exact(call, device, expert_ids=torch.tensor(ids, dtype=dtype, device=device))
    assert got.isfinite().all() and not got[-1].any()


@FEW_AND_MANY
@pytest.mark.parametrize("expert", [2, -1], ids=["one expert", "none"])
def test_all_pairs_choose_alike(device, tokens, expert):
    call = exact_layer("fp8_row", "fp8_row", tokens=tokens)
    assert_layer_exact(replace(call, expert_ids=np.full_like(call.expert_ids, expert)), device)


@pytest.mark.parametrize(
    ("tokens", "top", "experts"),
    [(1, 1, 1), (1, 8, 512), (33, 8, 1100), (1, FEW_PAIRS, 5), (7, 700, 5), (1500, 3, 5)],
)
def test_numbers_of_tokens_choices_and_experts(device, tokens, top, experts):
    call = exact_layer("mxfp4", tokens=tokens, top=top, experts=experts, hidden=32, inner=32)
    ids = np.where(np.arange(tokens * top).reshape(tokens, top) % max(1, tokens * top // 100), -1, call.expert_ids)
    ids[-1, -1] = experts - 1
    assert_layer_exact(replace(call, expert_ids=ids), device)


@FEW_AND_MANY
@pytest.mark.parametrize("strides", [{"pad": 3}, {"offset": 1}, {"transposed": True}], ids=str)
def test_any_strides_take_no_copy(device, tokens, strides):
    call = exact_layer("mxfp4", tokens=tokens)
    given = arguments(call, device) | {"expert_ids": torch.tensor(call.expert_ids, dtype=torch.int32, device=device)}
    moved = {name: relaid(given[name], **strides) for name in ("x", "expert_ids", "expert_weights")}
    assert_layer_exact(call, device, **moved)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_routing_weights(device, dtype):
    call = exact_layer("mxfp4")
    weights = torch.tensor(call.expert_weights).to(dtype)
    assert_layer_exact(replace(call, expert_weights=values(weights)), device, expert_weights=weights.to(device))


@FEW_AND_MANY
def test_a_warm_call_follows_new_routing(device, tokens):
    call = exact_layer("fp8_row", "fp8_row", tokens=tokens)
    for seed in range(3):
        ids, weights = choices(tokens, 2, 3 * 3**seed, seed)  # ever fewer rows, so stale ones stay behind
        assert_layer_exact(replace(call, expert_ids=ids, expert_weights=weights), device)


@pytest.mark.parametrize(
    ("weight", "activation", "noise"), [("mxfp4", None, 0.004), ("fp8_row", "fp8_row", 0.02), ("nvfp4", "nvfp4", 0.08)]
)
def test_random_values_lie_within_the_bound_and_repeat(device, weight, activation, noise):
    call = random_layer(weight, activation, tokens=20)
    given, expected = arguments(call, device), reference.apply_moe(call)
    got = mxgen.moe(**given)
    assert reference.check_moe(values(got), call) is None
    # Rounding hidden values to 16 bits moves a few of their codes by a step.
    assert np.linalg.norm(values(got) - expected) <= noise * np.linalg.norm(expected)
    assert same_bits(got, mxgen.moe(**given))


@pytest.mark.parametrize(("weight", "activation"), [("mxfp4", None), ("fp8_row", "fp8_tensor"), ("nvfp4", "nvfp4")])
def test_a_token_that_is_not_finite_spoils_no_other(device, weight, activation):
    call = exact_layer(weight, activation)
    x = call.x.astype(np.float64)
    x[3, 5], x[4] = np.nan, 1e30
    got = values(mxgen.moe(**arguments(replace(call, x=x, expert_ids=call.expert_ids % 3), device)))
    expected = reference.apply_moe(replace(call, expert_ids=call.expert_ids % 3))
    assert np.isnan(got[3]).all()
    np.testing.assert_array_equal(np.delete(got, [3, 4], 0), np.delete(expected, [3, 4], 0))
