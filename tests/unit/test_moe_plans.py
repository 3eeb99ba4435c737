"""What a layer of experts launches at real sizes, by planning alone; and its reference's limits."""

from dataclasses import replace

import numpy as np
import pytest

from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.epilogue import parse
from mxgen.errors import ArgumentError
from mxgen.formats import get_format
from mxgen.plan.gemm.config import Config
from mxgen.plan.moe.examples import example_layer, moe_kernels
from mxgen.plan.moe.select import plan_moe
from mxgen.reference.moe import moe_limits
from mxgen.targets import TARGETS, Machine
from tests.conftest import DISTINCT_TARGETS
from tests.support.multiplying import stored
from tests.support.routing import exact_layer, random_layer

SHAPES = {"qwen": (128, 8, 2048, 768), "gpt-oss": (128, 4, 2880, 2880), "mixtral": (8, 2, 4096, 14336)}
RECIPES = [("mxfp4", None), ("mxfp4", "fp8_row"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4"), ("fp8_128x128", "fp8_1x128")]


def layer_of(weight, activation, tokens, shape):
    activation = activation and get_format(activation)
    return example_layer(get_format(weight), tokens, *SHAPES[shape], expression=parse("swiglu"), activation=activation)


@pytest.mark.parametrize("target", DISTINCT_TARGETS)
@pytest.mark.parametrize(("weight", "activation"), RECIPES)
def test_real_layers_keep_to_five_listed_launches_and_to_their_scratch(target, weight, activation):
    machine = Machine.typical(TARGETS[target])
    listed = moe_kernels(layer_of(weight, activation, 64, "qwen"), machine)
    for shape in SHAPES:
        for tokens in (1, 32768):
            program = plan_moe(layer_of(weight, activation, tokens, shape), machine)
            _, top, hidden, inner = SHAPES[shape]
            assert program.workspace_bytes <= 2 * tokens * top * (2 * hidden + inner) + 32 * 2**20
            assert len(program.launches) <= 5
            assert shape != "qwen" or [kernel.name for kernel in program.kernels if kernel not in listed] == []


def test_a_cast_that_fits_in_the_first_matmul_takes_no_launch():
    program = plan_moe(layer_of("mxfp4", "mxfp4", 4096, "qwen"), Machine.typical(TARGETS["sm_120"]))
    assert len(program.launches) == 4


def test_a_config_that_cannot_serve_is_refused():
    with pytest.raises(ArgumentError, match=r"config: got tcgen05.*second matmul"):
        plan_moe(
            layer_of("mxfp4", None, 1, "qwen"),
            Machine.typical(TARGETS["sm_90"]),
            (None, Config("tcgen05", 128, 128, 128)),
        )


@pytest.mark.parametrize(("target", "activation"), [("sm_90", "fp8_row"), ("sm_100", "nvfp4")])
def test_a_layers_own_kernels_do_not_spill(target, activation):
    kernels = moe_kernels(layer_of("nvfp4", activation, 1, "qwen"), Machine.typical(TARGETS[target]))
    own = [kernel for kernel in kernels if kernel.template.startswith("moe/")]
    assert {kernel.name: compile_source(render(kernel), kernel.target.arch).spill_bytes for kernel in own} == {
        kernel.name: 0 for kernel in own
    }


@pytest.mark.parametrize("activation", [None, "fp8_row", "fp8_tensor", "mxfp8", "mxfp4", "nvfp4", "e2m1_fp32_64"])
@pytest.mark.parametrize("precision", ["exact", "fp8"])
def test_the_reference_lies_within_its_own_limits(activation, precision):
    call = random_layer("mxfp4", activation, precision=precision)
    assert reference.check_moe(reference.apply_moe(call), call) is None


@pytest.mark.parametrize("activation", [None, "fp8_row", "mxfp4", "nvfp4"])
def test_the_limits_show_a_wrong_expert_and_a_wrong_weight(activation):
    call = random_layer("bf16", activation)
    call = replace(call, w_out=stored("bf16", np.broadcast_to(np.eye(128), (3, 128, 128))))
    for wrong in ({"expert_ids": call.expert_ids[:, ::-1]}, {"expert_weights": call.expert_weights * 1.05}):
        assert "elements are wrong" in reference.check_moe(reference.apply_moe(replace(call, **wrong)), call)


def test_a_token_with_no_expert_must_be_zero():
    call = exact_layer("mxfp4")
    limits = moe_limits(replace(call, expert_ids=call.expert_ids + 4))
    assert not (limits.low.any() or limits.high.any() or limits.nan.any())


def test_the_exact_layer_has_varied_outputs():
    assert len(np.unique(reference.apply_moe(exact_layer("mxfp4", "fp8_row")))) > 300
