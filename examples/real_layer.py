"""Cast a real layer's weight and activations to MXFP8, multiply them, and check the result against the reference."""

import argparse
import sys

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import mxgen
from mxgen import reference
from mxgen.formats import BF16

TEXT = (
    "A matrix of weights takes half the memory in eight bits that it takes in sixteen. Block scaling gives every "
    "run of thirty-two values its own power of two, so that a few large values do not cost the others their precision."
)


def capture(model_name: str) -> dict[str, torch.Tensor]:
    """The middle block's up projection, and what it is given when the model reads TEXT."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        sys.exit("This needs transformers: pip install 'mxgen[examples]', or pass a saved layer with --layer.")
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.bfloat16).model
    layer = model.layers[len(model.layers) // 2].mlp.up_proj
    captured = {"weight": layer.weight.detach()}
    layer.register_forward_pre_hook(lambda _, inputs: captured.update(activations=inputs[0][0]))
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(model_name)(TEXT, return_tensors="pt"))
    return captured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like model or folder")
    parser.add_argument("--save", metavar="FILE", help="store the captured layer")
    parser.add_argument("--layer", metavar="FILE", help="use a stored layer: no model, no network")
    options = parser.parse_args()

    layer = load_file(options.layer) if options.layer else capture(options.model)
    if options.save:
        save_file(layer, options.save)
    x, w = layer["activations"], layer["weight"]
    if torch.cuda.is_available():
        device = "cuda"
        print(f"Running generated kernels on {torch.cuda.get_device_name()}.")
    else:
        device = "cpu"
        print("No GPU found: running on the CPU path, which is the numpy reference.")

    qx, qw = (mxgen.quantize(t.to(device), "mxfp8", scale_layout="swizzled") for t in (x, w))
    y = mxgen.gemm(qx, qw).float().cpu()

    expected = [reference.quantize(t.float().numpy(), "mxfp8") for t in (x, w)]
    for got, want in zip((qx, qw), expected, strict=True):
        codes, scales = (part.view(torch.uint8).cpu().numpy() for part in (got.data, got.scale))
        if not (np.array_equal(codes, want.data) and np.array_equal(scales, reference.swizzle_scales(want.scale))):
            sys.exit("A cast differs from the reference.")
    if mismatch := reference.check_matmul(y.numpy(), *expected, out=BF16):
        sys.exit(f"The product differs from the reference: {mismatch}")

    unquantised = x.float() @ w.float().T
    print(f"Activations {tuple(x.shape)} times weight {tuple(w.shape)}, both in MXFP8.")
    print("The casts match the reference byte for byte, and every output is within its error bound.")
    print(f"Quantising moved the product by {(y - unquantised).norm() / unquantised.norm():.1%}.")


if __name__ == "__main__":
    main()
