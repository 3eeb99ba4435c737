"""vLLM's tensor and expert parallelism, in two processes that talk by gloo."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.vllm.checkpoints import weight_only, write

BY_EXPERTS = ("--enable-expert-parallel",)

# A model, a layout, flags, and sizes other than the usual ones, which already cut groups of 32 and of 128.
CASES = {
    "mxfp4": ("llama", "compressed mxfp4", (), {}),
    "nvfp4 with a cut group and a packed head": ("llama", "modelopt with head", (), {"intermediate_size": 336}),
    "fp6": ("llama", "quark mxfp6", (), {}),
    "blocks": ("llama", "fp8 blocks", (), {}),
    "tensors": ("mistral", "fp8 tensors", (), {}),
    "fused on disk": ("phi3", "compressed blocks", (), {}),
    "dense": ("llama", "dense nvfp4", (), {}),
    "experts in nvfp4": ("qwen3_moe", "compressed nvfp4", (), {}),
    "experts in blocks": ("qwen3_moe", "fp8 blocks", (), {}),
    "experts of one block": ("qwen3_moe", "fp8 blocks", (), {"moe_intermediate_size": 128}),
    "experts by row": ("qwen3_moe", "compressed rows", (), {}),
    "dense experts": ("qwen3_moe", "dense mxfp4", (), {}),
    "shared experts": ("deepseek_v3", "fp8 blocks", (), {}),
    "gpt-oss": ("gpt_oss", "gpt-oss", (), {}),
    "gpt-oss of one group": ("gpt_oss", "gpt-oss", (), {"intermediate_size": 32}),
    "dense gpt-oss": ("gpt_oss", "dense mxfp4", (), {"intermediate_size": 128}),
    "expert parallel": ("qwen3_moe", "modelopt nvfp4", BY_EXPERTS, {}),
    "expert parallel, uneven": ("qwen3_moe", "dense mxfp4", BY_EXPERTS, {"num_experts": 5}),
    "expert parallel, filtered": ("qwen3_moe", "compressed nvfp4", (*BY_EXPERTS, "--enable-ep-weight-filter"), {}),
    "expert parallel, shared experts": ("deepseek_v3", "fp8 blocks", BY_EXPERTS, {}),
    "expert parallel, gpt-oss": ("gpt_oss", "gpt-oss", BY_EXPERTS, {}),
    "expert parallel, dense gpt-oss": ("gpt_oss", "dense nvfp4", BY_EXPERTS, {}),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("cases"), {}
    for number, (case, (kind, layout, flags, sizes)) in enumerate(CASES.items()):
        folder = root / f"{number:02}"
        found[case] = folder, write(folder, kind, layout, **sizes)
        (folder / "case").write_text(json.dumps([flags, weight_only(layout)]))
    command = [sys.executable, "-m", "tests.vllm.rank"]
    ranks = [subprocess.Popen([*command, str(rank), root], cwd=Path(__file__).parents[2]) for rank in range(2)]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return found


@pytest.mark.timeout(900)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_the_dequantised_twin(results, case):
    folder, written = results[case]
    whole = sum(q.data.numel() for q in written.weights.values())
    for rank in range(2):
        logits, codes = torch.load(folder / f"{rank}.pt")
        written.assert_logits(logits)
        assert codes < whole or "of one" in case
