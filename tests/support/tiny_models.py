"""Small models for the tests of layers, checkpoints and examples."""

import pytest
import torch

import mxgen


def mlp(seed=0, dtype=torch.bfloat16):
    """Its sizes are ragged for groups of 128."""
    torch.manual_seed(seed)
    layers = torch.nn.Linear(160, 192), torch.nn.GELU(), torch.nn.Linear(192, 48, bias=False)
    return torch.nn.Sequential(*layers).to(dtype)


def causal_model(kind="llama", seed=0, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 160, "num_hidden_layers": 1, "vocab_size": 256, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | options)
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save_byte_model(folder):
    """A tiny Llama whose tokens are bytes."""
    causal_model(initializer_range=0.1).save_pretrained(folder)
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    names = ["input_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_input_names=names).save_pretrained(folder)
    return folder


def values(q):
    return mxgen.dequantize(q, dtype=torch.float32)


def distance(got, expected):
    return ((got.double() - expected.double()).norm() / expected.double().norm()).item()
