"""The executor, inside the real Lightning Thunder."""

import importlib
import importlib.util
import sys

import pytest
import torch
import torch.nn.functional as F

import mxgen
from mxgen import reference
from tests.support.multiplying import assert_exact, integer_bias, integers, torch_arguments, values

pytestmark = pytest.mark.skipif(importlib.util.find_spec("thunder") is None, reason="needs the thunder extra")


def jit(function):
    executor = importlib.import_module("mxgen.thunder").executor
    return sys.modules["thunder"].jit(function, executors=[executor])


@pytest.mark.parametrize(
    ("a", "w"), [("fp8_row", "fp8_row"), ("fp8_1x128", "fp8_128x128"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4")]
)
def test_scaled_mm_is_claimed_and_right(device, a, w):
    qa, qw, bias = integers(a, 19, 160), integers(w, 48, 160, seed=1), integer_bias(48)
    mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b, *swizzles = torch_arguments(qa, qw, device)

    def layer(mat_a, mat_b, scale_a, scale_b, bias):
        product = F.scaled_mm(
            mat_a, mat_b, scale_a, recipe_a, scale_b, recipe_b, *swizzles, bias=bias, output_dtype=torch.float32
        )
        return 2 * product

    jitted = jit(layer)
    got = jitted(mat_a, mat_b, scale_a, scale_b, bias.to(device))
    assert "mxgen_scaled_mm" in str(sys.modules["thunder"].last_traces(jitted)[-1])
    assert_exact(got, 2 * reference.matmul(qa, qw, values(bias)))


def test_the_result_has_the_dtype_that_the_trace_expects():
    mat_a, mat_b, scale_a, recipe, scale_b, *_ = torch_arguments(*[integers("fp8_tensor", 16, 32)] * 2, "cpu")
    jitted = jit(lambda a, b, x, y: F.scaled_mm(a, b, x, recipe, y, recipe, output_dtype=None))
    assert jitted(mat_a, mat_b, scale_a, scale_b).dtype == torch.bfloat16


def test_a_wrong_scale_is_named():
    mat_a, mat_b, scale_a, recipe, scale_b, *_ = torch_arguments(*[integers("fp8_row", 16, 32)] * 2, "cpu")
    with pytest.raises(mxgen.ArgumentError, match="scale_a"):
        jit(lambda a, b, x, y: F.scaled_mm(a, b, x, recipe, y, recipe))(mat_a, mat_b, scale_a[:3], scale_b)


def test_torch_is_left_as_it_was():
    importlib.import_module("mxgen.thunder")
    assert getattr(getattr(torch.Tensor, "align_as", None), "__module__", None) != "mxgen.thunder"
