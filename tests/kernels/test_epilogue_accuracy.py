"""The kernels' functions against the error bound, and the bound against wrong kernels."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import mxgen
from mxgen import reference
from mxgen.epilogue import PRESETS, parse
from mxgen.epilogue.expression import FUNCTIONS
from mxgen.formats import BF16, FP32
from mxgen.reference.codes import nearest
from mxgen.reference.epilogue import evaluate
from mxgen.reference.intervals import Interval, carry
from tests.support.multiplying import gaussian, placed, stored, values

TINY, HUGE = 2.0**-149, FP32.max
EDGES = [0, TINY, 2.0**-127, 2.0**-126, 1e-20, 0.7518, 1, 1.2785, 7, 8, 10.05, 87.3, 88.72, 88.73, 104, 2.0**127, HUGE]
SPECIAL = np.float32([*EDGES, np.inf, *(-x for x in EDGES), -np.inf, np.nan])


def sweep():
    """Every binade, and closely where the functions bend, overflow and flush."""
    random = np.random.default_rng(0)
    binades = np.ldexp(random.uniform(1, 2, 277), np.arange(-150, 127))
    parts = SPECIAL, binades, -binades, random.uniform(-12, 12, 1000), random.uniform(-110, 110, 400)
    return np.concatenate(parts).astype(np.float32)


def check_exact_products(device, epilogue, y, inputs=None, **options):
    """The operands are zeros, so the product is exactly the bias `y`, and the bound is the functions' alone."""
    inputs = inputs or {}
    rows = max((len(each) for each in inputs.values()), default=1)
    a, w = stored("bf16", np.zeros((rows, 16))), stored("bf16", np.zeros((len(y), 16)))
    tensors = {name: torch.from_numpy(each).to(device) for name, each in inputs.items()}
    operands, options = (placed(a, device), placed(w, device)), options | {"epilogue": epilogue}
    got = mxgen.gemm(*operands, bias=torch.from_numpy(y).to(device), out_dtype=torch.float32, inputs=tensors, **options)
    assert reference.check_matmul(values(got), a, w, y, out=FP32, inputs=inputs, **options) is None


def check_sweep(device, epilogue):
    y, inputs = sweep(), {"r": SPECIAL[:, None]} if epilogue.endswith(("r", "r)")) else {}
    if parse(epilogue, inputs).gated:
        gate, up = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
        y = np.concatenate([y, gate, np.random.default_rng(1).permutation(y), up])
    check_exact_products(device, epilogue, y[:600] if inputs else y, inputs)


EXPRESSIONS = [*PRESETS, "sigmoid(y)", "tanh(y)", "exp(y)", "abs(-y)", "1 / y"]
EXPRESSIONS += ["y + r", "y - r", "y * r", "y / r", "min(y, r)", "max(y, r)", "clamp(y, -1, r)"]


@pytest.mark.parametrize("epilogue", EXPRESSIONS)
def test_every_function_is_within_the_bound(device, epilogue):
    check_sweep(device, epilogue)


@pytest.mark.parametrize("epilogue", ["geglu", "tanh(y) / exp(y) + gelu_tanh(y)"])
def test_every_target_is_within_the_bound(every_device, epilogue):
    check_sweep(every_device, epilogue)


@pytest.mark.parametrize("epilogue", EXPRESSIONS)
def test_the_cpu_is_within_the_bound(epilogue):
    check_sweep("cpu", epilogue)


def expressions():
    def grow(inner):
        calls = [
            st.tuples(*[inner] * count).map(lambda arguments, name=name: f"{name}({', '.join(arguments)})")
            for name, count in FUNCTIONS.items()
        ]
        operators = st.tuples(inner, st.sampled_from("+-*/"), inner).map(lambda parts: f"({' '.join(parts)})")
        return st.one_of(operators, st.one_of(*calls), inner.map("-{}".format))

    leaves = st.sampled_from(["y", "y", "y", "R", "0", "-0.0", "1", "-2.5", "1e-38", "3e38"])
    texts = st.recursive(leaves, grow, max_leaves=6)
    return texts.filter(lambda text: "y" in text and text.count("(") + text.count("-") <= 32)


def inputs_of(text):
    return {"R": SPECIAL[::3, None].copy()} if "R" in text else {}


@settings(max_examples=150, deadline=None, derandomize=True)
@given(expressions(), st.integers(0, 99))
def test_an_interval_holds_the_result_of_each_of_its_values(text, seed):
    random, inputs = np.random.default_rng(seed), inputs_of(text)
    pool = np.concatenate([SPECIAL[:-1], random.uniform(-4, 4, 30).astype(np.float32)]).astype(np.float64)
    low, inner, high = np.sort(random.choice(pool, (3, 300)), axis=0)
    expression = parse(text, inputs)
    limits = carry(expression, Interval(low, high, np.zeros(300, bool)), inputs, interleaved=False)
    for y in (low, inner, high):
        assert limits.holds(evaluate(expression, {"y": y}, inputs)).all()


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=expressions().filter(lambda text: text.count("(") >= 3))
def test_random_expressions_in_a_kernel(device, text):
    check_exact_products(device, text, np.concatenate([SPECIAL, sweep()[::9]]), inputs_of(text))


@pytest.mark.parametrize("out", [FP32, BF16], ids=lambda number: number.name)
@pytest.mark.parametrize("mistake", ["gelu for gelu_tanh", "bias twice", "bias last", "swapped", "interleaved"])
def test_the_bound_catches_a_mistake(out, mistake):
    a, w = gaussian("mxfp8", 24, 128), reference.quantize(np.random.default_rng(0).normal(0, 0.1, (64, 128)), "mxfp8")
    bias, apply = np.linspace(-0.05, 0.05, 64, dtype=np.float32), reference.apply_epilogue
    y = reference.matmul(a, w, bias)
    epilogue, wrong = {
        "gelu for gelu_tanh": ("gelu_tanh", apply(y, "gelu")),
        "bias twice": ("silu", apply(y + bias, "silu")),
        "bias last": ("gelu", apply(y - bias, "gelu") + bias),
        "swapped": ("swiglu", apply(y, "silu(up) * gate")),
        "interleaved": ("swiglu", apply(y, "swiglu", interleaved=True)),
    }[mistake]
    exact, options = apply(y, epilogue), {"out": out, "epilogue": epilogue}
    assert reference.check_matmul(nearest(exact, out), a, w, bias, **options) is None
    assert np.all(abs(nearest(exact, out) - exact) <= reference.error_bound(a, w, bias, **options))
    assert "elements are wrong" in reference.check_matmul(nearest(wrong, out), a, w, bias, **options)


@pytest.mark.parametrize("epilogue", ["gelu", "gelu_tanh", "silu", "sigmoid(y)", "tanh(y)", "exp(y)", "1 / y"])
def test_the_bound_of_a_function_is_a_few_ulp(epilogue):
    y = np.linspace(-1.5, 6, 100, dtype=np.float32)
    a, w = stored("bf16", np.zeros((1, 16))), stored("bf16", np.zeros((100, 16)))
    bound = reference.error_bound(a, w, y, out=FP32, epilogue=epilogue)
    assert np.all(bound <= 2.0**-17 * abs(reference.apply_epilogue(y, epilogue)))


@pytest.mark.parametrize(
    ("epilogue", "y", "right", "wrong"),
    [
        ("relu", np.nan, [np.nan], [0]),
        ("silu", -np.inf, [np.nan], [0, -np.inf]),
        ("gelu", np.inf, [np.inf], [np.nan, HUGE]),
        ("exp(y)", 89, [np.inf], [HUGE, np.nan]),
        ("exp(y)", 88.72284, [np.inf, HUGE], [np.nan, 3e38]),
        ("exp(y)", -90, [0, 8.194e-40], [-TINY, 1e-39]),
        ("y / 0", -1, [-np.inf], [np.inf, 0, np.nan]),
        ("0 / y", 0, [np.nan], [0, np.inf]),
        ("1 / exp(y)", -200, [np.inf], [-np.inf, 0]),
        ("y * 3e38 - y * 3e38", 2, [np.nan], [0]),
    ],
)
def test_what_is_not_finite(epilogue, y, right, wrong):
    zeros = stored("bf16", np.zeros((1, 16)))
    options = {"out": FP32, "epilogue": epilogue}
    passed = [reference.check_matmul([[x]], zeros, zeros, np.float32([y]), **options) is None for x in right + wrong]
    assert passed == [True] * len(right) + [False] * len(wrong)


def test_bad_arguments():
    a, w = gaussian("mxfp8", 3, 32), gaussian("mxfp8", 5, 32)
    for options, message in [
        ({"epilogue": "swiglu"}, "expected an even N"),
        ({"epilogue": "relu", "interleaved": True}, "interleaved: got True"),
        ({"inputs": {"r": 1}}, "only with an epilogue"),
        ({"epilogue": "y + r", "inputs": {"r": np.ones(3)}}, r"inputs\['r'\]: got shape \(3,\)"),
    ]:
        with pytest.raises(mxgen.ArgumentError, match=message):
            reference.error_bound(a, w, out=FP32, **options)
