"""`warm`, which readies a model's eager calls."""

import contextlib
from unittest import mock

import pytest
import torch

import mxgen
from mxgen.errors import ArgumentTypeError, CompileError, MxgenWarning
from mxgen.ops.dispatch import PREPARED
from mxgen.ops.resizing import AnyRows
from mxgen.runtime import gpu
from tests.support.multiplying import same_bits
from tests.support.pretrained import saved
from tests.support.tiny_models import causal_model, mlp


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
