"""What the plug-in for vLLM runs at each step. It needs no vLLM; tests/vllm has the tests that do."""

import subprocess
import sys

import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.formats import BF16, get_format
from mxgen.integrations.vllm.forward import ExpertsForward, LinearForward, hold
from mxgen.integrations.vllm.shard import Shard
from mxgen.ops.qtensor import to_reference
from tests.support.tiny_models import distance, values

ALL = slice(None)


def held(layer, name, weight, activation, columns=ALL):
    """Loads `columns` of `weight` into `layer`, as the plug-in's methods do."""
    with weight.device:
        shard = Shard(get_format(weight.format), tuple(weight[..., columns].shape))
    shard.put(name, (ALL,) * (weight.ndim - 1), weight.to("cpu"), ALL, columns)
    found, tensors = hold(shard.finish(activation, "exact"), name)
    for key, tensor in tensors.items():
        layer.register_parameter(key, torch.nn.Parameter(tensor, requires_grad=False))
    return found


def linear(format, activation, place, calibrated=True):
    """The second of two ranks, whose columns start inside a group. Returns a step, its check and its inputs."""
    torch.manual_seed(0)
    layer, weight = torch.nn.Module(), mxgen.quantize(torch.randn(128, 272), format).to(place)
    calibrated, bias = calibrated and activation == "nvfp4", torch.randn(128, device=place).bfloat16()
    layer.params_dtype = torch.bfloat16
    layer.input_global_scale = torch.tensor([0.004], device=place) if calibrated else None
    stored = held(layer, "weight", weight, activation, slice(128, 272))
    forward = LinearForward(stored, activation, calibrated=calibrated, padding=(8, 0))

    def check(got, x):
        a = torch.nn.functional.pad(x, (8, 0)).cpu()
        if activation is not None:
            outer = 0.004 if calibrated else "per_matrix" if activation == "nvfp4" else None
            a = values(mxgen.quantize(a[:, None], activation, global_scale=outer))[:, 0]
        assert distance(got.cpu(), a.float() @ values(weight.to("cpu"))[:, 128:].T + bias.cpu()) < 2**-8

    return lambda x: forward.run(layer, x, bias), check, lambda n: [torch.randn(n, 136, device=place).bfloat16()]


def uncalibrated(format, activation, place):
    return linear(format, activation, place, calibrated=False)


def experts(format, activation, place):
    """A rank that has the experts 3 and 1 of four. vLLM gives -1 to the tokens that pad a batch."""
    torch.manual_seed(0)
    layer, shapes = torch.nn.Module(), {"w13": (2, 256, 128), "w2": (2, 128, 128)}
    stacks = {name: mxgen.quantize(torch.randn(shape) / 8, format) for name, shape in shapes.items()}
    biases = {name: torch.randn(shape[:2]).bfloat16() for name, shape in shapes.items()}
    layer.w13_bias, layer.w2_bias = (bias.to(place) for bias in biases.values())
    layer.local_ids = torch.tensor([-1, 1, -1, 0, -1], dtype=torch.int32, device=place)
    stored = [held(layer, f"{name}_weight", stack.to(place), activation) for name, stack in stacks.items()]
    forward = ExpertsForward(*stored, activation=activation, has_bias=True, is_split=True)

    def check(got, x, weights, ids):
        local = torch.where(ids == 3, 0, torch.where(ids == 1, 1, -1)).cpu()
        got, x, weights, *added = (each.float().cpu().numpy() for each in (got, x, weights, *biases.values()))
        stored = map(to_reference, stacks.values())
        call = reference.MoeCall(x, *stored, local.numpy(), weights, BF16, *added, activation=activation)
        assert reference.check_moe(got, call) is None

    def inputs(n):
        ids = torch.randint(-1, 4, (n, 2), dtype=torch.int32)
        ids[0, 0] = 3
        return [each.to(place) for each in (torch.randn(n, 128).bfloat16(), torch.rand(n, 2), ids)]

    return lambda *given: forward.run(layer, *given), check, inputs


CASES = [
    (linear, "mxfp4", None),
    (linear, "nvfp4", "nvfp4"),
    (experts, "mxfp4", None),
    (uncalibrated, "nvfp4", "nvfp4"),
    (linear, "mxfp4", "fp8_row"),
    (linear, "fp8_tensor", "fp8_row"),
    (linear, "fp8_128x128", "fp8_1x128"),
    (linear, "mxfp8", "mxfp8"),
    (experts, "fp8_128x128", "fp8_1x128"),
    (experts, "nvfp4", "nvfp4"),
]


def check_compiled(step, check, inputs, backend):
    """As vLLM compiles: once, for any number of tokens, with no call before."""
    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, backend=backend, dynamic=False)
    with torch.inference_mode():
        for tokens in (40, 3):
            given = inputs(tokens)
            for tensor in given:
                torch._dynamo.mark_dynamic(tensor, 0)
            with torch.compiler.set_stance("default" if tokens == 40 else "fail_on_recompile"):
                got = compiled(*given)
            assert torch.equal(got, step(*given))
            check(got, *given)


@pytest.mark.parametrize(("make", "format", "activation"), CASES[:4])
def test_a_step_compiles_whole(make, format, activation):
    check_compiled(*make(format, activation, torch.device("cpu")), "aot_eager")


@pytest.mark.parametrize("tokens", [1, 5])
def test_rows_that_pad_a_batch_change_no_token(device, tokens):
    """vLLM fills a batch up to the size of a CUDA graph, and attention leaves those rows of its output unwritten."""
    step, check, inputs = uncalibrated("nvfp4", "nvfp4", device)
    [x] = inputs(tokens)
    check(step(x), x)
    padded = torch.nn.functional.pad(x, (0, 0, 0, 2), value=1e30)
    padded[-1] = torch.nan
    check(step(padded)[:tokens], x)


@pytest.mark.parametrize("activation", [None, "fp8_row"])
def test_rows_of_an_fp8_cache_are_widened(activation):
    """Latent attention with FP8 prefill hands them to `kv_b_proj` as they are, if its weight is bytes."""
    step, _, inputs = linear("mxfp4", activation, torch.device("cpu"))
    x = inputs(3)[0].to(torch.float8_e4m3fn)
    assert torch.equal(step(x), step(x.bfloat16()))


def test_kernels_take_what_is_repacked_at_load(hopper):
    layer = torch.nn.Module()
    stack = mxgen.quantize(torch.randn(2, 32, 128), "mxfp4").to(hopper)
    assert held(layer, "w2_weight", stack, None).of(layer).scale_layout == "repacked"
    step, check, inputs = experts("mxfp4", None, hopper)
    given = inputs(3)
    check(step(*given), *given)


@pytest.mark.gpu
@pytest.mark.timeout(180)
@pytest.mark.parametrize(("make", "format", "activation"), CASES)
def test_a_step_compiles_with_inductor(device, make, format, activation):
    check_compiled(*make(format, activation, device), "inductor")


@pytest.mark.gpu
@pytest.mark.timeout(180)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("make", "format", "activation"), CASES)
def test_graphs_of_several_sizes_share_a_pool(device, make, format, activation, compiled):
    """As vLLM captures: the largest first, each after one call."""
    step, check, inputs = make(format, activation, device)
    torch._dynamo.reset()
    step, pool, graphs = torch.compile(step, fullgraph=True, disable=not compiled), torch.cuda.graph_pool_handle(), []
    with torch.inference_mode():
        for tokens in (300, 16, 1):
            given, graph = inputs(tokens), torch.cuda.CUDAGraph()
            step(*given)
            with torch.cuda.graph(graph, pool=pool):
                graphs.append((graph, given, step(*given)))
        for graph, given, got in 2 * graphs[::-1]:
            for tensor, new in zip(given, inputs(len(got)), strict=True):
                tensor.copy_(new)
            graph.replay()
            check(got, *given)


def test_the_entry_point_imports_nothing_until_it_is_called():
    code = "import sys, mxgen.integrations.vllm; assert not {'torch', 'vllm', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
