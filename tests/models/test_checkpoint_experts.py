"""Experts that are stored one by one, loaded into stacks."""

import pytest
import torch
from safetensors.torch import load_file

import mxgen
from mxgen.checkpoint.stacking import stack_in_place
from mxgen.nn import convert
from tests.models.test_checkpoint import TOKENS, nvfp4_ones, written
from tests.support.tiny_models import causal_model, distance, values

SIZES = {
    "qwen3_moe": {"num_experts": 11, "moe_intermediate_size": 128},  # as text, 10 sorts before 2
    "mixtral": {"num_local_experts": 3, "intermediate_size": 128},
}


def one_by_one(kind, format, folder):
    """Writes a quantised checkpoint, and returns the model that transformers loads from its dequantised twin."""
    pytest.importorskip("transformers", minversion="5")
    model = causal_model(kind, num_experts_per_tok=2, **SIZES[kind])
    model.save_pretrained(folder / "dense")
    dense = load_file(folder / "dense" / "model.safetensors")
    stored = dict(dense)
    for n, name in enumerate(name for name in stored.copy() if ".experts." in name):
        q = mxgen.quantize(dense[name] * (4 + n % 7), format)  # so that no two neighbours have one scale
        dense[name] = values(q).bfloat16()
        stored |= {name: q.data, f"{name}_scale": q.scale.view(()) if format == "fp8_tensor" else q.scale}
        if q.global_scale is not None:
            stored |= {f"{name}_scale_2": q.global_scale, name.replace("weight", "input_scale"): torch.tensor(0.01)}
    written(folder, stored)
    written(folder / "dense", dense)
    return type(model).from_pretrained(folder / "dense", dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("kind", "format", "stacked"),
    [
        ("qwen3_moe", "nvfp4", "nvfp4"),
        ("qwen3_moe", "fp8_128x128", "fp8_128x128"),
        ("mixtral", "fp8_tensor", "fp8_row"),
        ("mixtral", "mxfp4", "mxfp4"),
    ],
)
@pytest.mark.parametrize("on_reading", [False, True])
def test_stacks_are_those_that_transformers_makes(kind, format, stacked, on_reading, tmp_path):
    twin = one_by_one(kind, format, tmp_path)
    assert sum(".experts.2." in name and name.endswith("weight") for name in mxgen.load_checkpoint(tmp_path)) == 3
    state = mxgen.load_checkpoint(tmp_path, stack_experts=on_reading)
    model = convert(causal_model(kind, 1, num_experts_per_tok=2, **SIZES[kind]), stacked, skip=["self_attn", "lm_head"])
    model.load_state_dict({name.replace("block_sparse_moe", "mlp"): entry for name, entry in state.items()})
    for stack in ("gate_up_proj", "down_proj"):
        got, expected = (getattr(each.model.layers[0].mlp.experts, stack) for each in (model, twin))
        assert torch.equal(values(got).bfloat16(), expected)
    with torch.no_grad():
        assert distance(model(TOKENS).logits, twin(TOKENS).logits) < 0.02


def test_dense_and_ungated_experts_with_biases(tmp_path):
    tensors = {
        f"{block}.{n}.up_proj.{last}": torch.full(shape, float(n))
        for block in ("experts", "shared_experts")
        for n in range(2)
        for last, shape in (("weight", (3, 4)), ("bias", (3,)))
    }
    state = mxgen.load_checkpoint(written(tmp_path, tensors), stack_experts=True)
    assert torch.equal(state.pop("experts.up_proj"), torch.arange(2.0)[:, None, None].expand(2, 3, 4))
    assert state.pop("experts.up_proj_bias").tolist() == [[0] * 3, [1] * 3]
    assert set(state) == {name for name in tensors if name.startswith("shared")}


@pytest.mark.parametrize(
    ("layers", "extra", "message"),
    [
        (["0.w2", "2.w2"], {}, r"down_proj: got no experts\.1\.w2\.weight"),
        (["0.w1", "0.w2"], {}, r"gate_up_proj: got no experts\.0\.w3\.weight"),
        (["0.w2"], {"experts.1.w2.weight": torch.ones(64, 64)}, r"got experts of nvfp4 \(64, 64\), torch\.float32"),
        (["0.w2"], {"experts.down_proj": torch.ones(1, 64, 64)}, "got both this stack and its experts"),
        (["0.w2", "0.router"], {}, r"got experts with the layers \(router, w2\)"),
    ],
)
def test_experts_that_make_no_stack_are_named(layers, extra, message, tmp_path):
    tensors = {k: v for layer in layers for k, v in nvfp4_ones(f"experts.{layer}", 1.0, "modelopt").items()}
    with pytest.raises(mxgen.ArgumentError, match=message):
        mxgen.load_checkpoint(written(tmp_path, tensors | extra), stack_experts=True)


def test_swizzled_scales_are_not_stacked_as_plain_ones():
    state = {"0.w2.weight": mxgen.quantize(torch.randn(128, 128), "mxfp4", scale_layout="swizzled")}
    with pytest.raises(mxgen.ArgumentError, match="got swizzled scales"):
        stack_in_place(state, "")
