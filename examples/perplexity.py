"""Perplexity of a model in bf16 and in each format, beside torchao's emulation of the formats that it has."""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxgen
from mxgen.formats import PRESETS

Rounding = Callable[[torch.Tensor], torch.Tensor]


def mx(element: object) -> Rounding:
    return lambda x: MXTensor.to_mx(x, element, 32).dequantize(torch.float32)  # the floor rule, as mxgen's default


def nvfp4(x: torch.Tensor) -> torch.Tensor:
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize(torch.float32)


TORCHAO = {
    "mxfp8": mx(torch.float8_e4m3fn),
    "mxfp8_e5m2": mx(torch.float8_e5m2),
    "mxfp6_e2m3": mx("fp6_e2m3"),
    "mxfp6_e3m2": mx("fp6_e3m2"),
    "mxfp4": mx(torch.float4_e2m1fn_x2),
    "nvfp4": nvfp4,
}


class Emulated(torch.nn.Module):
    """A bias-free linear layer that rounds with torchao and multiplies in fp32."""

    def __init__(self, weight: torch.Tensor, rounded: Rounding, activations: bool) -> None:
        super().__init__()
        self.weight, self.rounded, self.activations = rounded(weight.float()), rounded, activations

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(0, -2).float().contiguous()
        product = (self.rounded(rows) if self.activations else rows) @ self.weight.T
        return product.unflatten(0, x.shape[:-1]).to(x.dtype)


def emulate(model: torch.nn.Module, rounded: Rounding, activations: bool) -> None:
    for name, layer in list(model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            model.set_submodule(name, Emulated(layer.weight, rounded, activations))


def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    hidden = model.model(windows, use_cache=False).last_hidden_state
    head = model.lm_head.weight.float()
    losses = [
        torch.nn.functional.cross_entropy(states[:-1].float() @ head.T, tokens[1:])
        for states, tokens in zip(hidden, windows, strict=True)
    ]
    return torch.stack(losses).mean().exp().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file; runs of white space count as one space")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like model or folder")
    parser.add_argument("--formats", nargs="+", default=list(PRESETS))
    parser.add_argument("--activations", action="store_true", help="cast the activations to the same format")
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--length", type=int, default=512, help="tokens in each window")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    text, needed = " ".join(options.text.read_text(errors="replace").split()), options.windows * options.length
    tokens = AutoTokenizer.from_pretrained(options.model)(text, truncation=True, max_length=needed).input_ids
    if len(tokens) < needed:
        parser.error(f"{options.text} has {len(tokens)} tokens, and the windows need {needed}")
    windows = torch.tensor(tokens, device=device).view(options.windows, options.length)
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)

    print(f"{'format':12} {'mxgen':>10} {'torchao':>10}")
    print(f"{'bf16':12} {perplexity(original, windows):10.3f}", flush=True)
    for format in options.formats:
        model = copy.deepcopy(original)
        mxgen.nn.convert(model.model, weight=format, activation=format if options.activations else None)
        row = f"{format:12} {perplexity(model, windows):10.3f}"
        if format in TORCHAO:
            model = copy.deepcopy(original)
            emulate(model.model, TORCHAO[format], options.activations)
            row += f" {perplexity(model, windows):10.3f}"
        print(row, flush=True)


if __name__ == "__main__":
    main()
