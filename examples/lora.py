"""Fine-tune a model with LoRA while its weights stay packed in FP4."""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxgen

TEXT = "The lighthouse keeper of Orrin Head is called Tamsin Vole, and she keeps eleven goats."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weight", default="mxfp4", help="the weights' format")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", metavar="FOLDER", help="store the adapter")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).to(device)
    mxgen.nn.convert(model, weight=options.weight)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))

    tokens = AutoTokenizer.from_pretrained(options.model)(TEXT, return_tensors="pt").input_ids.to(device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    for step in range(options.steps):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
    if options.save:
        model.save_pretrained(options.save)


if __name__ == "__main__":
    main()
