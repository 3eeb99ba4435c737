"""`vllm serve` itself, with its engine and two workers, each of which finds the plug-in by its entry point."""

import os
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pytest
import torch

from tests.vllm.checkpoints import TOKENS, write

FLAGS = (
    "--quantization mxgen --additional-config.mxgen.weight nvfp4 --tensor-parallel-size 2 --enable-expert-parallel "
    "--worker-cls tests.vllm.cpu_worker.Worker --skip-tokenizer-init --enforce-eager --max-model-len 64 "
    '--max-num-batched-tokens 64 --max-num-seqs 1 --kv-cache-memory-bytes 10000000 -cc {"custom_ops":["none"]}'
)


def wait_for(server, client):
    while server.poll() is None:
        try:
            return client.get("/health").raise_for_status()
        except httpx.TransportError:
            time.sleep(1)
    pytest.fail("the server has ended")


@pytest.mark.timeout(600)
def test_a_request_gets_the_twins_probabilities(tmp_path):
    written, socket = write(tmp_path / "model", "qwen3_moe", "dense nvfp4"), str(tmp_path / "socket")
    command = [Path(sys.executable).with_name("vllm"), "serve", tmp_path / "model", "--uds", socket, *FLAGS.split()]
    environment = os.environ | {"TRITON_INTERPRET": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    client = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://localhost", timeout=120)
    with client, subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment) as server:
        try:
            wait_for(server, client)
            request = {"prompt": TOKENS.tolist(), "max_tokens": 1, "prompt_logprobs": 0}
            answer = client.post("/v1/completions", json=request).raise_for_status().json()
        finally:
            server.terminate()
    got = [
        each[str(int(token))]["logprob"]
        for each, token in zip(answer["choices"][0]["prompt_logprobs"][1:], TOKENS[1:], strict=True)
    ]
    logits = written.twin(TOKENS[None]).logits[0, :-1]
    errors = torch.tensor(got) - logits.log_softmax(-1).gather(1, TOKENS[1:, None])[:, 0]
    assert errors.square().mean().sqrt() < 0.015 * logits.std()  # as in `assert_logits`
