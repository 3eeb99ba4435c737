"""Quantise a Hugging Face model and generate text with it."""

import argparse

import torch
from transformers import AutoTokenizer

import mxgen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weight", default="nvfp4", help="the weights' format")
    parser.add_argument("--activation", help="the activations' format; by default they stay in bf16")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=24)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = mxgen.from_pretrained(
        options.model, weight=options.weight, activation=options.activation, dtype=torch.bfloat16, device_map=device
    )
    print(f"{model.get_memory_footprint() / 1e6:.1f} MB in {options.weight}, on {device}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)[0]))


if __name__ == "__main__":
    main()
