"""DDP, FSDP2 and tensor parallelism in two gloo processes on loopback, against one process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import distributed_worker as worker


def test_two_processes_equal_one(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command, root = [sys.executable, "-m", worker.__name__], Path(__file__).parents[2]
    ranks = [subprocess.Popen([*command, str(rank), tmp_path], env=environment, cwd=root) for rank in range(2)]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in range(2):
        results = torch.load(tmp_path / f"{rank}.pt")
        assert len(results) == len(worker.CASES)
        for (case, name), got in results.items():
            if isinstance(got, str):
                pytest.fail(f"{case}, {name}: {got}")
            torch.testing.assert_close(got, alone(case, name), msg=f"{case}, {name}: {{}}".format, rtol=1e-4, atol=1e-6)


def alone(case, name):
    if case == "tensor_parallel":
        return worker.through(*worker.weights(name))
    if name == "nvfp4 training":  # each rank takes its global scales from its own half of the batch
        halves = [worker.gradients(worker.build(name), half) for half in worker.BATCH.chunk(2)]
        return [(first + second) / 2 for first, second in zip(*halves, strict=True)]
    return worker.gradients(worker.build(name), worker.BATCH)
