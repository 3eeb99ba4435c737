"""Writes the integer checkpoints in this folder with GPTQModel 7.7, AutoAWQ 0.2.9 and bitsandbytes 0.51.

Each has a `decoded.npz` with what its library makes of the weights. These libraries want other versions of torch and
transformers than the tests do, so run this where they are installed: `python -m tests.models.files.write`.
"""

import importlib.machinery
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from tests.support.tiny_models import causal_model, save_byte_model

HERE = Path(__file__).parent
GPTQ = {
    "gptq_symmetric": {"bits": 4, "group_size": 32, "sym": True},
    "gptq_mixed": {"bits": 4, "group_size": 32, "sym": False, "dynamic": {"+:.*o_proj": {"bits": 8, "group_size": 64}}},
}
ROWS = slice(0, None, 5)  # of each weight, to keep the files small


def keep(name, decoded):
    np.savez_compressed(
        HERE / name / "decoded.npz", **{key: each[ROWS].float().numpy() for key, each in decoded.items()}
    )


def write_gptq(name, options):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    dense, written = save_byte_model(tempfile.mkdtemp()), Path(tempfile.mkdtemp())
    model = GPTQModel.load(dense, QuantizeConfig(desc_act=False, device="cpu", offload_to_disk=False, **options))
    tokens = torch.randint(3, 256, (16, 64)).tolist()
    model.quantize([{"input_ids": each, "attention_mask": [1] * len(each)} for each in tokens], backend=BACKEND.TORCH)
    model.save(written)
    (HERE / name).mkdir(exist_ok=True)
    shutil.copy(written / "model.safetensors", HERE / name)
    config = json.loads((written / "config.json").read_text())
    del config["quantization_config"]["meta"]  # paths and addresses
    (HERE / name / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    layers = GPTQModel.load(
        str(written), backend=BACKEND.TORCH, device="cpu", dtype=torch.float16
    ).model.named_modules()
    keep(name, {key: each.dequantize_weight().T for key, each in layers if hasattr(each, "qweight")})


def write_awq():
    # The package's own __init__ imports models that transformers 5 no longer has.
    package = sys.modules["awq"] = types.ModuleType("awq")
    package.__path__ = importlib.machinery.PathFinder.find_spec("awq").submodule_search_locations
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    model, decoded = causal_model(initializer_range=0.1).half(), {}
    for name, layer in list(model.model.named_modules(prefix="model")):
        if isinstance(layer, torch.nn.Linear):
            low, high = layer.weight.data.float().unflatten(1, (-1, 32)).aminmax(dim=-1)
            scales = ((high - low) / 14).half()
            zeros = (-low / scales).ceil()
            packed = WQLinear_GEMM.from_linear(layer, 4, 32, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
            model.set_submodule(name, packed)
            decoded[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, 32).T
    model.config.quantization_config = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    model.config.quantization_config |= {"version": "gemm", "modules_to_not_convert": None}
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float16
    model.config.save_pretrained(HERE / "awq")
    save_file({key: each.contiguous() for key, each in model.state_dict().items()}, HERE / "awq/model.safetensors")
    keep("awq", decoded)


def write_nf4():
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    x = torch.randn(16, 256).bfloat16().float()
    codes, state = quantize_4bit(x, blocksize=64, quant_type="nf4")
    parts = {"x": x, "codes": codes, "absmax": state.absmax, "decoded": dequantize_4bit(codes, state)}
    np.savez_compressed(HERE / "nf4.npz", **{key: each.numpy() for key, each in parts.items()})


if __name__ == "__main__":
    transformers.set_seed(0)
    write_nf4()
    write_awq()
    for each in GPTQ.items():
        write_gptq(*each)
