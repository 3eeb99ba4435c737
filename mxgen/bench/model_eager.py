"""Random-weight models of transformers, run eagerly as most people run them, in bf16 and with MXFP4 weights."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from mxgen.nn import convert

_LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 96}
_TINY_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}

# Llama 3 8B, and a quarter of the layers of Qwen3-30B-A3B.
MODELS: dict[str, dict[str, int]] = {
    "llama": _LLAMA | {"num_attention_heads": 32, "vocab_size": 128256},
    "qwen3_moe": _EXPERTS | {"hidden_size": 2048, "num_hidden_layers": 12, "head_dim": 128, "vocab_size": 151936},
}
BATCHES = (1, 32)
PROMPT_TOKENS, NEW_TOKENS, LORA_TOKENS, ROUNDS = 32, 32, 2048, 7


def _models(kind: str, place: torch.device, tiny: bool) -> dict[str, Any]:
    import transformers

    few_experts = {"num_experts": 8, "moe_intermediate_size": 32} if kind == "qwen3_moe" else {}
    config = transformers.AutoConfig.for_model(
        kind, **MODELS[kind] | (_TINY | _TINY_HEADS | few_experts if tiny else {})
    )
    torch.manual_seed(0)
    with place:
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    skip = ["lm_head", "gate"] if kind == "qwen3_moe" else "lm_head"  # as `from_pretrained` does
    return {"bf16": dense, "mxfp4": convert(copy.deepcopy(dense), "mxfp4", skip=skip)}


def _raced(calls: Mapping[str, Callable[[], object]], place: torch.device) -> dict[str, Any]:
    """By the wall clock, since the host's time is part of it. The calls take turns, and the first round only warms."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + (ROUNDS if place.type == "cuda" else 1)):
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            torch.get_device_module(place).synchronize()
            times[name].append(time.perf_counter() - start)
    seconds = {name: statistics.median(each[1:]) for name, each in times.items()}
    return {"seconds_each": seconds, "speedup": seconds["bf16"] / seconds["mxfp4"]}


def generation(kind: str, place: torch.device, tiny: bool) -> dict[str, Any]:
    """Greedy `generate` at each batch size."""
    models, count, results = _models(kind, place, tiny), 2 if tiny else NEW_TOKENS, {}
    for batch in BATCHES:
        prompt = torch.randint(3, 96, (batch, count if tiny else PROMPT_TOKENS), device=place)
        options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": count, "max_new_tokens": count}
        options |= {"input_ids": prompt, "do_sample": False, "pad_token_id": 0}
        calls = {name: lambda model=model, options=options: model.generate(**options) for name, model in models.items()}
        results[f"{kind}, batch {batch}"] = _raced(calls, place)
    return results


def lora_step(place: torch.device, tiny: bool) -> dict[str, Any]:
    """Forward, backward and AdamW for the Llama, with adapters of rank 16 on every linear layer of its blocks."""
    import peft

    tokens = torch.randint(3, 96, (1, 8 if tiny else LORA_TOKENS), device=place)
    steps, held = {}, {}
    for name, model in _models("llama", place, tiny).items():
        tuned = peft.get_peft_model(model.train(), peft.LoraConfig(r=16, target_modules="all-linear"))
        optimiser = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad])
        held[name] = sum(each.nbytes for each in tuned.parameters())

        def step(tuned: Any = tuned, optimiser: torch.optim.Optimizer = optimiser) -> None:
            tuned(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        steps[name] = step
    result = _raced(steps, place)
    if place.type == "cuda":
        result["peak_bytes"] = {name: held[name] + _bytes_added(step) for name, step in steps.items()}
    return result


def _bytes_added(call: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before
