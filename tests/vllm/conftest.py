"""These tests need vLLM on the CPU, as tests/vllm/run sets it up."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("vllm") is None or os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    from tests.vllm.serving import start

    start(0, 1, tmp_path_factory.mktemp("ranks") / "meeting")
