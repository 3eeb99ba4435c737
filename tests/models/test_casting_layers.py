"""A layer that casts its input, and multiplies it, in one program."""

import pytest
import torch

import mxgen
from mxgen.errors import ArgumentError
from mxgen.plan.gemm.families.wgmma.config import WgmmaConfig
from mxgen.plan.variants import spec_kernels
from mxgen.targets import TARGETS
from tests.support.multiplying import same_bits
from tests.support.watching import running, watching


def layer_on(device, activation, weight="mxfp4"):
    torch.manual_seed(0)
    return mxgen.nn.Linear(256, 128, True, device, torch.bfloat16, weight=weight, activation=activation)


def in_two_calls(layer, x, global_scale=None):
    a = mxgen.quantize(x.reshape(-1, x.shape[-1]), layer.activation, global_scale=global_scale)
    y = mxgen.gemm(a, layer._qtensor("weight"), bias=layer.bias, out_dtype=x.dtype)
    return y.view(*x.shape[:-1], layer.out_features)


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


@pytest.mark.parametrize(
    ("activation", "dtype", "k"),
    [
        ("fp8_row", torch.bfloat16, 256),
        ("fp8_row", torch.float16, 96),
        ("fp8_row", torch.bfloat16, 2880),
        ("fp8_tensor", torch.bfloat16, 352),
        ("fp8_1x128", torch.bfloat16, 352),
    ],
)
@torch.no_grad()
def test_its_cast_writes_k_in_the_order_of_fp4_weights(hopper, activation, dtype, k):
    torch.manual_seed(0)
    layer = mxgen.nn.Linear(k, 128, True, hopper, dtype, weight="mxfp4", activation=activation)
    built = spec_kernels(mxgen.load(f"specs/quantize_{activation}.yaml").spec, TARGETS["sm_90"])
    with running(WgmmaConfig("wgmma_lookup", 16, 128, 256, k_slices=2)) as launches:
        for rows in (19, 19, 21):
            x = torch.randn(rows, k, dtype=dtype, device=hopper)
            x[1] = 0
            x[2, -1] = torch.inf if rows == 21 else 100
            launches.clear()
            got, kernels = layer(x), [each.kernel for each in launches]
            assert same_bits(got, in_two_calls(layer, x))
    *casts, matmul = kernels
    assert "by_blocks" in matmul.name and "by_blocks" in casts[-1].name and set(casts) <= set(built)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["fp8_row", "fp8_1x128"])
@pytest.mark.parametrize(("m", "n", "k"), [(16, 8192, 8192), (300, 5760, 2880), (1000, 4096, 14336)])
@torch.no_grad()
def test_large_calls_back_to_back_give_the_same_bits(activation, m, n, k):
    layer = mxgen.nn.Linear(k, n, False, "cuda", torch.bfloat16, weight="mxfp4", activation=activation)
    inputs = torch.randn(7, m, k, dtype=torch.bfloat16, device="cuda")
    expected = [in_two_calls(layer, x) for x in inputs]
    for _ in range(10):
        results = [layer(x) for _ in range(10) for x in inputs]
        assert all(map(torch.equal, results, expected * 10))
