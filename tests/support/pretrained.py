"""Folders of tiny transformers models, dense or in a publisher's layout."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import mxgen
from mxgen.nn.packed import PackedModule
from tests.support.tiny_models import values

transformers = pytest.importorskip("transformers", minversion="5.17")

from tests.models.test_architectures import ARCHITECTURES, COMMON  # noqa: E402

TOKENS = torch.arange(3, 15).view(2, 6)
WIDE = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 128, "num_hidden_layers": 1}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 4}


def saved(folder, kind="llama", **options):
    """Writes a dense model in bf16 to `folder`."""
    config = transformers.AutoConfig.for_model(kind, **COMMON | ARCHITECTURES.get(kind, [{}])[0] | options)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to("cuda" if model.device.type == "cuda" else "cpu"), use_cache=False).logits


def packed(model):
    """Each packed layer's weight format and activation format, by name."""
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, PackedModule))
    return {name: (next(iter(each._packed.values()))[0], each.activation) for name, each in layers}


def section(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def configure(folder, settings):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def rewrite(folder, change):
    """Calls `change` on the dict of the folder's tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def publish(folder, settings, format_of, parts):
    """Quantises the folder's layers in place, and returns a dense model with the values that they then have.

    `format_of(layer)` gives a format or None, and `parts(q)` a weight's tensors by the ends of their names.
    """
    weights = {}

    def decode(tensors):
        for name, tensor in tensors.items():
            if name.endswith(".weight") and tensor.dim() == 2 and (format := format_of(name.removesuffix(".weight"))):
                weights[name] = mxgen.quantize(tensor, format)
                tensors[name] = values(weights[name])

    def encode(tensors):
        for name, q in weights.items():
            del tensors[name]
            tensors |= {name.removesuffix("weight") + end: part.contiguous() for end, part in parts(q).items()}

    rewrite(folder, decode)
    twin = plain(folder, dtype=torch.float32, disable_mmap=True)
    rewrite(folder, encode)
    configure(folder, settings)
    return twin


def assert_same_values(model, twin):
    """Consumes `model`."""
    torch.testing.assert_close(mxgen.nn.to_dense(model).state_dict(), twin.state_dict(), rtol=0, atol=0)
