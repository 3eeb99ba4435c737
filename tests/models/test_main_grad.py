"""Training layers that add their weight gradient into `weight.main_grad`."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import mxgen
from mxgen.nn import TrainingLinear, convert_for_training
from mxgen.nn.training import RECIPES
from tests.support.tiny_models import mlp


def pair(recipe="mxfp8", device="cpu"):
    """A model with the option, whose buffers are views of one tensor of ones, and a model without it."""
    model = convert_for_training(mlp(dtype=torch.float32).to(device), recipe, main_grad=True)
    weights = [layer.weight for layer in model[::2]]
    sizes = [weight.numel() for weight in weights]
    for weight, part in zip(weights, torch.ones(sum(sizes), device=device).split(sizes), strict=True):
        weight.main_grad = part.view_as(weight)
    plain = convert_for_training(mlp(dtype=torch.float32).to(device), recipe)
    for layer in plain[::2]:
        layer.weight.grad = torch.ones_like(layer.weight)
    return model, plain


def train(run, device="cpu", steps=3, pipelined=True):
    """In a pipeline, every forward pass comes before the first backward pass."""
    torch.manual_seed(1)
    inputs = torch.randn(steps, 20, 160, device=device, requires_grad=True)
    losses = (run(x).square().sum() for x in inputs)
    for loss in list(losses) if pipelined else losses:
        loss.backward()
    return inputs.grad


def check(model, plain, run=None, **options):
    torch.testing.assert_close(train(run or model, **options), train(plain, **options))
    for ours, theirs in zip(model[::2], plain[::2], strict=True):
        assert ours.weight.grad is None
        torch.testing.assert_close(ours.weight.main_grad, theirs.weight.grad)
    torch.testing.assert_close(model[0].bias.grad, plain[0].bias.grad)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_buffer_holds_the_sum_of_several_steps(recipe):
    check(*pair(recipe))


def test_on_generated_kernels(device):
    check(*pair("fp8_block", device), device=device, steps=2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_adds_each_gradient_once(reentrant):
    model, plain = pair("nvfp4")
    check(model, plain, lambda x: checkpoint(model, x, use_reentrant=reentrant))


def test_compiling():
    torch.compiler.reset()
    model, plain = pair()
    check(model, plain, torch.compile(model, fullgraph=True, backend="aot_eager"), pipelined=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_bf16_weight_that_is_used_twice_and_alone_needs_a_gradient(compiled):
    torch.compiler.reset()
    layer = TrainingLinear(32, 32, bias=False, dtype=torch.bfloat16, main_grad=True)
    layer.weight.main_grad = torch.full((32, 32), 4096.0)

    def twice(x):
        return layer(x) + layer(2 * x)

    run = torch.compile(twice, fullgraph=True, backend="aot_eager") if compiled else twice
    run(torch.ones(1, 32, dtype=torch.bfloat16)).sum().backward()
    assert layer.weight.grad is None and (layer.weight.main_grad == 4099).all()


@pytest.mark.parametrize(
    "buffer",
    [
        None,
        torch.zeros(8, 32).half(),
        torch.zeros(32, 8),
        torch.zeros(8, 32, device="meta"),
        torch.zeros(8, 32).requires_grad_(),
    ],
)
def test_a_buffer_must_fit_only_where_it_is_needed(buffer):
    layer, x = TrainingLinear(32, 8, main_grad=True), torch.ones(4, 32)
    layer.weight.main_grad = buffer
    with pytest.raises(mxgen.ArgumentError, match=r"weight.main_grad: got .* expected .* \(8, 32\)"):
        layer(x)
    with torch.no_grad():
        layer(x)
    layer.weight.requires_grad_(False)
    layer(x).sum().backward()


def test_without_the_option_a_buffer_is_left_alone():
    layer = TrainingLinear(32, 8)
    del layer.main_grad  # as in a pickle from 0.1.0
    layer = pickle.loads(pickle.dumps(layer))
    layer.weight.main_grad = torch.zeros(8, 32)
    layer(torch.ones(4, 32)).sum().backward()
    assert layer.weight.grad.all() and not layer.weight.main_grad.any()
