"""The training recipes."""

import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import BF16
from mxgen.nn import TrainingLinear, convert_for_training, training
from mxgen.ops.qtensor import to_reference
from tests.support.tiny_models import distance, mlp, values

each_recipe = pytest.mark.parametrize("recipe", ["mxfp8", "fp8_block", "nvfp4"])


def step(layer, tokens=(2, 35), seed=0):
    """The output and every gradient."""
    weight, inputs = layer.weight, torch.Generator().manual_seed(1)
    x, grad = (torch.randn(*tokens, size, generator=inputs).to(weight) for size in weight.shape[::-1])
    torch.manual_seed(seed)
    y = layer(x.requires_grad_())
    return y.detach(), *torch.autograd.grad(y, (x, weight, layer.bias), grad)


@pytest.fixture
def calls(monkeypatch):
    """Every cast and matmul that the layers make: its name, arguments, options and result."""
    made = []

    def watch(function):
        def watched(*arguments, **options):
            made.append((function.__name__, arguments, options, function(*arguments, **options)))
            return made[-1][-1]

        monkeypatch.setattr(training, function.__name__, watched)

    for function in (mxgen.quantize, mxgen.quantize_both, mxgen.gemm):
        watch(function)
    return made


# The noise of two operands with 3 mantissa bits is 3.8%; with 1 bit it is 14%, and 17% when one is stochastic.
@pytest.mark.parametrize(("recipe", "noise"), [("mxfp8", 0.045), ("fp8_block", 0.045), ("nvfp4", 0.2)])
@pytest.mark.parametrize("tokens", [(2, 35), (33,)])
def test_results_differ_from_fp32_by_the_formats_noise(recipe, noise, tokens):
    got = step(convert_for_training(mlp(dtype=torch.float32)[0], recipe), tokens)
    expected = step(mlp(dtype=torch.float32)[0], tokens)
    assert all(noise / 2 < distance(*pair) < noise for pair in zip(got[:3], expected[:3], strict=True))
    torch.testing.assert_close(got[3], expected[3])


@pytest.mark.parametrize(("recipe", "precision"), [("mxfp8", "fast"), ("fp8_block", "exact"), ("nvfp4", "exact")])
def test_three_casts_and_three_matmuls_on_generated_kernels(device, calls, recipe, precision):
    step(convert_for_training(mlp()[0].to(device), recipe, precision=precision))
    assert sorted(call[0] for call in calls) == ["gemm"] * 3 + ["quantize_both"] * 3
    for name, operands, options, result in calls:
        if name == "gemm":
            bias = options["bias"].detach().float().cpu().numpy() if "bias" in options else None
            got, (a, w) = result.detach().float().cpu().numpy(), map(to_reference, operands)
            assert options["precision"] == precision
            assert reference.check_matmul(got, a, w, bias, out=BF16, precision=precision) is None


def test_only_the_casts_that_a_gradient_needs_are_made(calls):
    layer, x = TrainingLinear(64, 32), torch.randn(4, 64)
    with torch.no_grad():
        layer(x)
    layer.requires_grad_(False)(x.requires_grad_()).sum().backward()
    names = [call[0] for call in calls]
    assert names == ["quantize", "quantize", "gemm", "quantize", "quantize_both", "gemm", "quantize", "gemm"]
    assert all(call[2]["scale_rounding"] == "rceil" for call in calls if call[0] != "gemm")


@pytest.mark.parametrize("recipe", ["fp8_block", "nvfp4"])
def test_both_directions_see_the_same_weight(calls, recipe):
    step(convert_for_training(mlp()[0], recipe))
    weight, transposed = calls[1][-1]
    assert torch.equal(values(weight), values(transposed).T)


def test_stochastic_rounding_repeats_with_the_seed_and_averages_out(calls):
    layer = convert_for_training(mlp(dtype=torch.float32)[0], "nvfp4")
    runs = torch.stack([step(layer, seed=seed)[1] for seed in range(32)])
    assert torch.equal(step(layer, seed=0)[1], runs[0])
    unrounded = calls[3][1][0] @ values(calls[1][-1][0])
    assert distance(runs.mean(0).flatten(0, 1), unrounded) < distance(runs[0].flatten(0, 1), unrounded) / 4


@each_recipe
def test_parameters_stay_and_autocast_is_followed(recipe):
    model = mlp(dtype=torch.float32)
    parameters = dict(model.named_parameters())
    convert_for_training(model, recipe, skip="2")
    assert type(model[0]) is TrainingLinear and type(model[2]) is torch.nn.Linear
    assert all(parameters[name] is p for name, p in model.state_dict(keep_vars=True).items())
    with torch.autocast("cpu", torch.bfloat16):
        y = model[0](torch.randn(5, 160)).relu_()
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and model[0].weight.grad.dtype == torch.float32


@each_recipe
def test_no_tokens_give_zero_gradients(recipe):
    assert not step(convert_for_training(mlp()[0], recipe), (0,))[2].any()


def test_bad_arguments():
    with pytest.raises(mxgen.ArgumentError, match="recipe: got 'mxfp4', expected one of mxfp8, fp8_block, nvfp4"):
        convert_for_training(mlp(), "mxfp4")
    with pytest.raises(mxgen.ArgumentError, match=r"input: got shape \(2, 80\), expected \(\.\.\., 160\)"):
        convert_for_training(mlp())(torch.zeros(2, 80))


@each_recipe
def test_compiles_to_one_graph(recipe):
    torch.compiler.reset()
    layer = convert_for_training(mlp()[0], recipe)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(step(compiled), step(layer), rtol=0, atol=0)


@pytest.mark.gpu
@each_recipe
def test_a_captured_step_follows_the_weight_and_draws_new_seeds(recipe):
    layer, graph = convert_for_training(mlp()[0].cuda(), recipe), torch.cuda.CUDAGraph()
    x = torch.randn(70, 160, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def run():
        y = layer(x)
        return y.detach(), *torch.autograd.grad(y, (x, layer.weight), y.detach())

    run()
    with torch.cuda.graph(graph):
        results = run()
    layer.weight.detach().mul_(-2)
    graph.replay()
    first = [result.clone() for result in results]
    graph.replay()
    same = [torch.equal(*pair) for pair in zip(first, results, strict=True)]
    assert same == [True, recipe != "nvfp4", recipe != "nvfp4"]
    assert torch.equal(results[0], run()[0])


def test_a_second_derivative_is_refused_rather_than_dropped():
    layer, x = TrainingLinear(32, 16), torch.randn(4, 32, requires_grad=True)
    with pytest.raises(mxgen.MxgenError, match="create_graph: got True"):
        torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
