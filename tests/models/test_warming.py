"""A layer's eager calls: casting and multiplying in one program, and `warm`."""

import contextlib
from unittest import mock

import pytest
import torch

import mxgen
from mxgen.errors import ArgumentError, ArgumentTypeError, CompileError, MxgenWarning
from mxgen.ops.dispatch import PREPARED
from mxgen.ops.resizing import AnyRows
from mxgen.runtime import gpu
from tests.support.multiplying import same_bits
from tests.support.pretrained import saved
from tests.support.tiny_models import causal_model, mlp
from tests.support.watching import watching


def layer_on(device, activation, weight="mxfp4"):
    torch.manual_seed(0)
    return mxgen.nn.Linear(256, 128, True, device, torch.bfloat16, weight=weight, activation=activation)


def in_two_calls(layer, x, global_scale=None):
    a = mxgen.quantize(x.reshape(-1, 256), layer.activation, global_scale=global_scale)
    return mxgen.gemm(a, layer._qtensor("weight"), bias=layer.bias, out_dtype=x.dtype).view(*x.shape[:-1], 128)


@pytest.mark.parametrize("activation", ["fp8_row", "fp8_tensor", "fp8_128x128", "nvfp4", "int4_g32_zp"])
@torch.no_grad()
def test_a_layer_that_casts_gives_the_bits_of_the_two_calls(device, activation):
    layer = layer_on(device, activation, "int4_g32_zp" if activation.startswith("int") else "mxfp4")
    for rows in [(1,), (1,), (2, 2), (2, 2), (3,), (), (1, 19), (0,)]:
        x = torch.randn(*rows, 256, dtype=torch.bfloat16, device=device)
        assert same_bits(layer(x), in_two_calls(layer, x))
    strided = torch.randn(3, 512, dtype=torch.bfloat16, device=device)[:, ::2]
    assert all(same_bits(layer(strided), in_two_calls(layer, strided)) for _ in range(2))
    with pytest.raises(ArgumentError, match=r"input: got shape \(4, 128\)"):
        layer(x.new_zeros(4, 128))


@torch.no_grad()
def test_it_takes_one_program_and_follows_the_layers_settings(device):
    layer, x = layer_on(device, "nvfp4", "nvfp4"), torch.randn(3, 256, dtype=torch.bfloat16, device=device)
    with watching() as launches:
        layer(x)
        launches.clear()
        derived = layer(x)
    assert {launch.kernel.template.partition("/")[0] for launch in launches} == {"cast", "gemm"}
    buffers = {arg.buffer.name for each in launches for arg in each.args if getattr(arg, "buffer", None)}
    assert "workspace" in buffers and not buffers & {"q", "q_scale", "a", "a_scale"}
    for value in (0.5, 0.003):
        layer.load_state_dict({"input_global_scale": torch.tensor(value)}, strict=False)
        assert all(same_bits(layer(x), in_two_calls(layer, x, value)) for _ in range(2))
        assert not same_bits(layer(x), derived)
    layer.activation = "mxfp8"
    layer._parameters["input_global_scale"] = None
    assert all(same_bits(layer(x), in_two_calls(layer, x)) for _ in range(2))


def test_warm_leaves_layers_off_the_gpu_alone():
    model = mxgen.nn.convert(mlp())
    PREPARED.clear()
    mxgen.nn.warm(model)
    mxgen.nn.warm(model.to("meta"))
    assert not PREPARED
    with pytest.raises(ArgumentTypeError, match="model"):
        mxgen.nn.warm("a name")


@contextlib.contextmanager
def with_no_stall():
    compiling = mock.patch.object(gpu, "compile_source", side_effect=AssertionError("it compiled"))
    with compiling, mock.patch.object(AnyRows, "_plan", side_effect=AssertionError("it planned")):
        yield


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("activation", [None, "fp8_row"])
@torch.no_grad()
def test_after_warm_no_prompt_compiles_or_plans(device, activation):
    models = [mxgen.nn.convert(causal_model().to(device), "mxfp4", activation, skip="lm_head") for _ in range(2)]
    prompts = [torch.randint(256, shape, device=device) for shape in [(1, 1), (1, 7), (3, 33), (32, 1), (5, 900)]]
    mxgen.nn.warm(models[0])
    with with_no_stall():
        got = [models[0](prompt).logits for prompt in prompts]
    for prompt, logits in zip(prompts, got, strict=True):
        PREPARED.clear()
        assert same_bits(models[1](prompt).logits, logits)


def test_from_pretrained_warms_unless_told_not_to(tmp_path):
    saved(tmp_path)
    with mock.patch("mxgen.nn.warm") as warm:
        model = mxgen.from_pretrained(tmp_path, weight="mxfp4")
        mxgen.from_pretrained(tmp_path, weight="mxfp4", warm=False)
    warm.assert_called_once_with(model)


def test_a_model_loads_though_a_kernel_cannot_be_readied(tmp_path):
    saved(tmp_path)
    refusing = mock.patch("mxgen.nn.warm", side_effect=CompileError("MXGEN_NO_COMPILE is set"))
    with refusing, pytest.warns(MxgenWarning, match="warm=False.*MXGEN_NO_COMPILE"):
        assert isinstance(mxgen.from_pretrained(tmp_path, weight="mxfp4"), torch.nn.Module)
