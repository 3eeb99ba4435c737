"""`python -m tests.support.mock_driver.warming` runs the checks that need torch, each in a fork, to import it once."""

import gc
import os
from unittest import mock

import torch
from torch.distributed.tensor import Replicate, distribute_tensor

import mxgen
from mxgen.integrations.vllm.forward import ExpertsForward, LinearForward
from mxgen.integrations.vllm.warming import warm_experts, warm_linear
from mxgen.ops import choices, resizing
from mxgen.ops.dispatch import PREPARED, substituted
from mxgen.ops.prepared import Operator
from mxgen.ops.resizing import AnyRows
from mxgen.plan.gemm import tuned
from mxgen.plan.gemm.select import candidates, choose
from mxgen.runtime import gpu
from tests.integration.test_vllm_forward import held
from tests.support.mock_driver.cases import in_a_fork, launches, use_mock_images
from tests.support.tiny_models import causal_model

SHAPES = [(1, 1), (1, 2), (2, 7), (33, 1), (1, 128), (3, 333), (512, 32)]
CASES = []


def case(function):
    CASES.append(function)
    return function


def plan_few_rows():
    """For the checks of which calls are warmed, and not of how far."""
    resizing.MANY = resizing.MOST_ROWS = 24


def warmed(build, convert, shapes=SHAPES):
    """Tensors are the CPU's, since the mock reads none. Afterwards compiling and planning both fail."""
    model = mxgen.nn.convert(build(), **convert)
    with substituted(torch.device("cpu"), gpu.Gpu(0)), torch.no_grad():
        mxgen.nn.warm(model)
        launches()
        gpu.compile_source, plan, AnyRows._plan = None, AnyRows._plan, None
        for shape in shapes:
            model(torch.zeros(shape, dtype=torch.int64))
            yield [each["name"] for each in launches()]
        AnyRows._plan = plan
        if shapes is SHAPES:
            model(torch.zeros(999, 20, dtype=torch.int64))


@case
def a_warmed_model_compiles_and_plans_nothing():
    options = {"activation": "fp8_row", "skip": "lm_head", "fuse_mlp": True}
    assert all(sum(name.startswith("gem") for name in names) == 6 for names in warmed(causal_model, options))


@case
def a_second_warm_weighs_no_config_until_a_measured_choice_changes():
    def warm():
        """How many calls it weighs, and the kernels of all that it has planned."""
        with substituted(torch.device("cpu"), gpu.Gpu(0)), mock.patch.object(choices, "choose", wraps=choose) as weigh:
            mxgen.nn.warm(layer)
            planned = [each for each in dict.fromkeys(PREPARED.any_rows.values()) if each._pieces]
            return weigh.call_count, [each.plan_ahead() for each in planned]

    os.environ["MXGEN_CACHE_DIR"] = os.environ["MOCK_LOG"] + ".cache"
    plan_few_rows()
    layer = mxgen.nn.Linear(256, 256, False, None, torch.bfloat16, weight="mxfp4", activation="fp8_row")
    (first, kernels), (second, again) = warm(), warm()
    assert first - second == 10 and kernels == again and len(kernels) == 1
    with mock.patch.object(tuned, "lookup", lambda problem, machine: candidates(problem, machine)[-1]):
        count, tuned_kernels = warm()
        assert count == first and tuned_kernels != kernels
    with mock.patch.object(choices, "_code_digest", lambda: "another release"):
        assert warm() == (first, kernels)


@case
def warmed_experts_compile_and_plan_nothing():
    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
    found = warmed(lambda: causal_model("qwen3_moe", **sizes), {"skip": ["lm_head", "gate", "self_attn"]})
    assert all(names[-1] == "moe_combine_bf16" for names in found)


@case
def warmed_experts_take_fp32_weights_and_a_count_for_each_layer():
    plan_few_rows()
    sizes = {"num_experts": 4, "moe_topk": [2], "intermediate_size": 64}
    skip = {"skip": ["lm_head", "gate", "self_attn", "shared_mlp"]}

    def with_fp32_weights():
        model = causal_model("hunyuan_v1_moe", **sizes)
        model.model.layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: (*given[:2], given[2].float()))
        return model

    assert all(names[-1] == "moe_combine_bf16" for names in warmed(with_fp32_weights, skip, SHAPES[:3]))


@case
def warming_runs_no_hook_and_passes_over_sharded_layers():
    plan_few_rows()
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "mlp_only_layers": [0]}
    model = causal_model("qwen3_moe", num_hidden_layers=2, **sizes)
    mxgen.nn.convert(model, skip=["gate", "self_attn"], fuse_mlp=True)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    mesh, called = torch.distributed.init_device_mesh("cpu", (1,)), []
    for name, whole in list(model.lm_head.named_parameters()):
        model.lm_head._parameters[name] = torch.nn.Parameter(distribute_tensor(whole, mesh, [Replicate()]), False)
    for module in model.modules():
        module.register_forward_pre_hook(lambda hooked, _: called.append(hooked))
    with substituted(torch.device("cpu"), gpu.Gpu(0)):
        mxgen.nn.warm(model)
    assert launches() and not called


@case
def the_layers_of_vllm_are_warmed():
    plan_few_rows()
    layer, dtype = torch.nn.Module(), torch.bfloat16
    weight = held(layer, "weight", mxgen.quantize(torch.randn(128, 128), "nvfp4"), "nvfp4")
    stacks = [held(layer, f"w{n}", mxgen.quantize(torch.randn(2, n, 128), "mxfp4"), None) for n in (256, 128)]
    linear, experts = LinearForward(weight, "nvfp4", padding=(8, 0)), ExpertsForward(*stacks)
    with substituted(torch.device("cpu"), gpu.Gpu(0)):
        warm_linear(linear, layer, dtype, None)
        warm_experts(experts, layer, dtype, 2)
        gpu.compile_source = AnyRows._plan = Operator._first_call = None
        for m in (1, 5, 23):
            x = torch.zeros(m, 128, dtype=dtype)
            linear.run(layer, x[:, 8:], None)
            experts.run(layer, x, torch.zeros(m, 2), torch.zeros(m, 2, dtype=torch.int32))


if __name__ == "__main__":
    use_mock_images()
    causal_model()  # imports what the models share
    gc.freeze()
    for each in CASES:
        in_a_fork(each)
