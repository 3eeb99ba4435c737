"""`mxgen.moe` as a function: its CPU path, its checks, and tracing."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import mxgen
from mxgen.formats import FP16
from mxgen.ops.dispatch import device_for
from mxgen.ops.moe import call as moe_call
from mxgen.ops.moe.lowering import lowered
from mxgen.ops.operators import NoDerivativeError
from mxgen.plan.gemm.families.mma.family import MmaConfig
from tests.support.multiplying import relaid, same_bits, with_global
from tests.support.routing import arguments, assert_layer_exact, exact_layer
from tests.support.watching import watching

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("weight", "activation", "options"),
    [
        ("bf16", None, {"gated": False}),
        ("mxfp4", None, {"number": FP16, "interleaved": True}),
        ("mxfp4", "mxfp4", {"hidden": 45, "inner": 19}),
        ("nvfp4", "nvfp4", {}),
        ("fp8_128x128", "fp8_128x128", {}),
        ("fp8_row", "fp8_tensor", {"tokens": 1, "top": 1, "experts": 512, "hidden": 16, "inner": 16}),
        ("mxfp8", "mxfp8", {"gated": False, "epilogue": None, "bias_in": None, "bias_out": None}),
    ],
)
def test_cpu_tensors_give_the_references_bits(weight, activation, options):
    assert_layer_exact(exact_layer(weight, activation, **options), CPU, "swizzled")


@pytest.mark.parametrize("shape", [(), (3,), (3, 128, 1)], ids=["one", "per expert", "per row"])
def test_every_kind_of_global_scale(device, shape):
    call = exact_layer("nvfp4")
    assert_layer_exact(replace(call, w_out=with_global(call.w_out, shape)), device)


def test_weights_and_biases_that_must_be_copied_are_read_anew(device):
    call = exact_layer("bf16")
    given = arguments(call, device)
    moved = {name: relaid(given[name], transposed=True) for name in ("w_out", "bias_in")}
    assert_layer_exact(call, device, **moved)
    moved["w_out"].zero_()
    assert_layer_exact(replace(call, w_out=replace(call.w_out, data=call.w_out.data * 0)), device, **moved)


@pytest.mark.parametrize("empty", ["tokens", "top", "experts"])
def test_nothing_to_add_up_gives_zeros_and_launches_nothing(device, empty):
    given = arguments(exact_layer("bf16"), device)
    routing, none = ("expert_ids", "expert_weights"), np.s_[:, :0] if empty == "top" else np.s_[:0]
    names = {"tokens": ("x", *routing), "top": routing, "experts": ("w_in", "w_out", "bias_in", "bias_out")}[empty]
    given |= {name: given[name][none] for name in names}
    with watching() as launches:
        got = mxgen.moe(**given)
    assert (got.shape, got.dtype, launches) == (given["x"].shape, torch.bfloat16, []) and not got.any()


def test_a_warm_call_only_launches(device, monkeypatch):
    call, seen = exact_layer("mxfp4"), []
    monkeypatch.setattr(moe_call, "lowered", lambda checked: seen.append(1) or lowered(checked))
    given = arguments(call, device)
    assert same_bits(mxgen.moe(**given), mxgen.moe(**given)) and len(seen) == 1


def test_configs_can_be_forced(device):
    configs = MmaConfig("mma", 16, 128, 128), MmaConfig("mma", 64, 128, 128)
    with moe_call.forced(*configs), watching() as launches:
        assert_layer_exact(exact_layer("mxfp4"), device)
    assert [launch.kernel.plan.config.tile for launch in launches[1:3]] == [config.tile for config in configs]
    assert launches[0].kernel.target == device_for(device).machine.target


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", zeros(9, 128, dtype=torch.float32)),
        ("x", zeros(1, 9, 128)),
        ("x", None),
        ("w_in", zeros(256, 128)),
        ("w_in", zeros(3, 256, 64)),
        ("w_in", zeros(3, 255, 128)),
        ("w_in", zeros(3, 0, 128)),
        ("w_in", zeros(3, 256, 128, dtype=torch.float32)),
        ("w_in", zeros(1, 256, 128).expand(4097, -1, -1)),
        ("w_out", zeros(4, 128, 128)),
        ("w_out", zeros(3, 128, 256)),
        ("w_out", zeros(3, 128, 128, device="meta")),
        ("expert_ids", zeros(9, 2)),
        ("expert_ids", zeros(8, 2, dtype=torch.int32)),
        ("expert_ids", zeros(9, 1025, dtype=torch.int32)),
        ("expert_ids", [[0, 1]] * 9),
        ("expert_weights", zeros(9, 3)),
        ("expert_weights", zeros(9, 2, dtype=torch.float64)),
        ("bias_in", zeros(3, 128)),
        ("bias_out", zeros(128)),
        ("bias_out", zeros(3, 128, dtype=torch.int32)),
        ("epilogue", "silu(gate) * up * r"),
        ("epilogue", 3),
        ("interleaved", "yes"),
        ("activation", "bf16"),
        ("activation", "mxfp9"),
        ("precision", "loose"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(mxgen.MxgenError, match=rf"^{name}: "):
        mxgen.moe(**arguments(exact_layer("mxfp4"), CPU) | {name: value})


def test_it_compiles_into_one_graph_for_any_number_of_tokens(device):
    torch.compiler.reset()
    compiled = torch.compile(lambda given: mxgen.moe(**given), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 5):
        given = arguments(exact_layer("mxfp4", "mxfp8", tokens=tokens), device)
        assert same_bits(compiled(given), mxgen.moe(**given))


def test_a_gradient_is_refused_and_not_dropped():
    given = arguments(exact_layer("mxfp4"), CPU)
    given["expert_weights"].requires_grad_()
    with pytest.raises(NoDerivativeError):
        mxgen.moe(**given).sum().backward()
