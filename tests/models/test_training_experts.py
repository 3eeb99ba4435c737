"""Stacked experts in the training recipes."""

import copy
import warnings

import pytest
import torch

import mxgen
from mxgen.nn import convert, convert_for_training, to_dense
from tests.support.tiny_models import causal_model, distance

# One matmul's noise is 3.8%, or up to 17% in NVFP4. A gradient of the first stack has passed through three.
NOISE = {"mxfp8": 0.09, "fp8_block": 0.09, "nvfp4": 0.35}


def experts(kind="mixtral"):
    module = causal_model(kind, num_local_experts=4).model.layers[0].mlp.experts.float()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return module


def step(module, absent=False):
    """The output and every gradient. Expert 2 gets no token."""
    device, random = module.down_proj.device, torch.Generator().manual_seed(1)
    x, grad, weights = (torch.randn(70, n, generator=random).to(device).requires_grad_() for n in (64, 64, 2))
    ids = torch.tensor([[0, 3], [3, 1]] * 35, device=device)
    if absent:
        ids = torch.cat([ids, torch.tensor([[-1, 4]] * 70, device=device)], 1)
    y = module(x, ids, weights.repeat(1, 2) if absent else weights)
    return y.detach(), *torch.autograd.grad(y, (x, weights, *module.parameters()), grad.detach(), allow_unused=True)


@pytest.mark.parametrize(("recipe", "noise"), NOISE.items())
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_results_differ_from_fp32_by_the_formats_noise(kind, recipe, noise):
    got, expected = step(convert_for_training(experts(kind), recipe)), step(experts(kind))
    assert noise / 4 < distance(got[0], expected[0])
    assert all(distance(*pair) < noise for pair in zip(got, expected, strict=True))
    assert not any(gradient[2].any() for gradient in got[3:])


def test_an_id_that_names_no_expert_adds_nothing():
    module = convert_for_training(experts("gpt_oss"))
    torch.testing.assert_close(step(module, absent=True), step(module))


@pytest.mark.parametrize(
    ("recipe", "noise"),
    [pytest.param(*each, marks=() if each[0] == "nvfp4" else pytest.mark.gpu) for each in NOISE.items()],
)
def test_generated_kernels_stay_within_that_noise(device, recipe, noise):
    got = step(convert_for_training(experts("gpt_oss").to(device), recipe), absent=True)
    assert all(distance(a.cpu(), b) < noise for a, b in zip(got, step(experts("gpt_oss")), strict=True))


def test_main_grad_gets_the_stacks_gradients():
    expected = step(convert_for_training(experts("gpt_oss")))
    module = convert_for_training(experts("gpt_oss"), main_grad=True)
    for stack in (module.gate_up_proj, module.down_proj):
        stack.main_grad = torch.zeros_like(stack)
    step(module)
    for parameter, got, wanted in zip(module.parameters(), step(module)[3:], expected[3:], strict=True):
        assert (got is None) == (parameter.dim() == 3)
        torch.testing.assert_close(parameter.main_grad / 2 if got is None else got, wanted)


def test_compiles_to_one_graph_with_gradients():
    torch.compiler.reset()
    module = convert_for_training(experts())
    torch.testing.assert_close(step(torch.compile(module, fullgraph=True, backend="aot_eager")), step(module))


def test_lora_trains_beside_the_recipe():
    peft, tokens = pytest.importorskip("peft"), torch.arange(8)[None]
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(convert_for_training(causal_model("mixtral", num_local_experts=4), skip="gate"), config)
    tuned(tokens, labels=tokens).loss.backward()
    assert [bool(p.grad.any()) for p in tuned.parameters() if p.requires_grad] == [True, True]


def test_a_trained_model_packs_or_goes_back():
    dense, tokens = causal_model("mixtral", num_local_experts=4), torch.arange(8)[None]
    with warnings.catch_warnings():
        warnings.simplefilter("error", mxgen.MxgenWarning)
        model = convert_for_training(copy.deepcopy(dense), skip="gate")
    model(tokens, labels=tokens).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())
    assert torch.equal(to_dense(copy.deepcopy(model))(tokens).logits, dense(tokens).logits)
    assert torch.equal(convert(model, skip="gate")(tokens).logits, convert(dense, skip="gate")(tokens).logits)
