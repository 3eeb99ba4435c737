"""A model's perplexity and KL divergence from bf16 in each format, beside the perplexity of torchao's emulation."""

import argparse
import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxgen
from mxgen.formats import PRESETS, get_format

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


def final_states(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    return model.model(windows, use_cache=False).last_hidden_state


def scores(
    head: torch.Tensor, found: torch.Tensor, expected: torch.Tensor, windows: torch.Tensor
) -> tuple[float, float]:
    """The perplexity, and the mean KL divergence in nats from the `expected` final states' predictions."""
    losses, divergences = [], []
    for states, original, tokens in zip(found, expected, windows, strict=True):
        log_q, log_p = ((each.float() @ head.T).log_softmax(-1) for each in (states, original))
        losses.append(torch.nn.functional.nll_loss(log_q[:-1], tokens[1:]))
        divergences.append((log_p.exp() * (log_p - log_q)).sum(-1).mean())
    return torch.stack(losses).mean().exp().item(), torch.stack(divergences).mean().item()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file; runs of white space count as one space")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Llama-like model or folder")
    parser.add_argument("--formats", nargs="+", default=list(PRESETS))
    parser.add_argument("--activations", action="store_true", help="cast the activations to the same format")
    parser.add_argument("--search", action="store_true", help="add a row with the scale search, where a format has one")
    parser.add_argument("--calibration", type=Path, help="add a row with the search calibrated on as much of this text")
    parser.add_argument("--no-torchao", action="store_true", help="leave out torchao's perplexity")
    parser.add_argument("--windows", type=int, default=2)
    parser.add_argument("--length", type=int, default=512, help="tokens in each window")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer, needed = AutoTokenizer.from_pretrained(options.model), options.windows * options.length

    def windows_of(path: Path) -> torch.Tensor:
        text = " ".join(path.read_text(errors="replace").split())
        tokens = tokenizer(text, truncation=True, max_length=needed).input_ids
        if len(tokens) < needed:
            parser.error(f"{path} has {len(tokens)} tokens, and the windows need {needed}")
        return torch.tensor(tokens, device=device).view(options.windows, options.length)

    windows, searches = windows_of(options.text), {}
    if options.search:
        searches["+search"] = {"scale_search": True}
    if options.calibration:
        searches["+calibration"] = {"scale_search": True, "calibration": windows_of(options.calibration).split(1)}
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    head, expected = original.lm_head.weight.float(), final_states(original, windows)

    def row(name: str, states: torch.Tensor) -> str:
        return "{:24} {:10.3f} {:10.4f}".format(name, *scores(head, states, expected, windows))

    print(f"{'format':24} {'perplexity':>10} {'KL':>10}" + f" {'torchao':>10}" * (not options.no_torchao))
    print(row("bf16", expected), flush=True)
    for format in options.formats:
        for suffix, search in ({"": {}} | (searches if get_format(format).search_factors else {})).items():
            model = copy.deepcopy(original)
            mxgen.nn.convert(model.model, weight=format, activation=format if options.activations else None, **search)
            line = row(format + suffix, final_states(model, windows))
            if format in TORCHAO and not search and not options.no_torchao:
                model = copy.deepcopy(original)
                emulate(model.model, TORCHAO[format], options.activations)
                line += f" {scores(head, final_states(model, windows), expected, windows)[0]:10.3f}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
