"""Activation checkpointing gives the gradients of a run without it, random layers included."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from mxgen.nn import TrainingLinear
from mxgen.nn.training import RECIPES

each_kind = pytest.mark.parametrize("reentrant", [True, False])


def block(recipe, device="cpu"):
    torch.manual_seed(0)
    layers = [TrainingLinear(32, 32, device=device, recipe=recipe) for _ in range(2)]
    return torch.nn.Sequential(layers[0], torch.nn.Dropout(), layers[1], torch.nn.Dropout())


def step(model, run):
    """The output, the gradients and the next random number."""
    torch.manual_seed(1)
    x = torch.randn(16, 32, device=model[0].weight.device, requires_grad=True)
    model.zero_grad()
    y = run(x)
    y.square().sum().backward()
    return y.detach(), x.grad, [p.grad for p in model.parameters() if p.requires_grad], torch.rand(1, device=x.device)


def check_checkpointing(model, run, reentrant, **options):
    got = step(model, lambda x: checkpoint(run, x, use_reentrant=reentrant, **options))
    torch.testing.assert_close(got, step(model, run), rtol=0, atol=0)


@each_kind
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("state", ["training", "eval", "frozen"])
def test_checkpointing_changes_nothing(recipe, reentrant, state):
    model = block(recipe)
    for layer in model[::2]:
        layer.train(state != "eval").weight.requires_grad_(state != "frozen")
    check_checkpointing(model, model, reentrant)


@each_kind
def test_on_generated_kernels(device, reentrant):
    model = block("nvfp4", device)
    check_checkpointing(model, model, reentrant)


@each_kind
def test_a_block_without_dropout_needs_no_saved_generator(reentrant):
    model = block("nvfp4")[::2]
    check_checkpointing(model, model, reentrant, preserve_rng_state=False)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_forward_pass_draws_no_random_number(recipe, mode):
    layer, before = block(recipe)[0], torch.get_rng_state()
    with mode():
        layer(torch.ones(16, 32))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_layer_draws_its_seed_in_the_backward_pass(backend):
    torch.compiler.reset()
    model = block("nvfp4")
    eager = copy.deepcopy(model)
    model[0].compile(fullgraph=True, backend=backend)
    got = step(model, lambda x: checkpoint(model, x, use_reentrant=True))
    torch.testing.assert_close(got, step(eager, eager))


def test_checkpointing_inside_a_compiled_function():
    torch.compiler.reset()
    model = block("nvfp4")[::2]
    run = torch.compile(lambda x: checkpoint(model, x, use_reentrant=False), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(model, run), step(model, model), rtol=0, atol=0)
