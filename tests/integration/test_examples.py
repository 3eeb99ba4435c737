"""Every example runs, and so does the whole-model benchmark."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mxgen.bench import models
from mxgen.bench.model_training import VARIANTS
from tests.support.tiny_models import save_byte_model

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_byte_model(tmp_path_factory.mktemp("model"))


def test_real_layer_saves_and_reuses_its_layer(run, model, tmp_path):
    first = run("real_layer.py", "--model", model, "--save", tmp_path / "layer.safetensors")
    assert "within its error bound" in first and ("CPU path" in first) != torch.cuda.is_available()
    assert run("real_layer.py", "--layer", tmp_path / "layer.safetensors") == first


def test_generate(run, model):
    assert re.search(
        r"in mxfp4.*\nOnce.", run("generate.py", "--model", model, "--weight", "mxfp4", "--prompt", "Once")
    )


def test_lora_learns(run, model, tmp_path):
    pytest.importorskip("peft")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run("lora.py", "--model", model, "--save", tmp_path))]
    assert losses[-1] < losses[0] - 0.5 and (tmp_path / "adapter_model.safetensors").exists()


def test_own_format(run):
    printed = run("own_format.py")
    assert "within the reference's error bound" in printed and "weight=e2m3_e4m3_16" in printed


def test_own_epilogue(run):
    assert "within the reference's error bound" in run("own_epilogue.py")


@pytest.mark.parametrize("options", [[], ["--activations"]])
def test_perplexity_is_within_one_percent_of_torchao(run, model, options):
    pytest.importorskip("torchao")
    printed = run("perplexity.py", ROOT / "LICENSE", "--model", model, "--formats", "mxfp8", "mxfp4", *options)
    rows = {line.split()[0]: [float(figure) for figure in line.split()[1:]] for line in printed.splitlines()[1:]}
    for format in ("mxfp8", "mxfp4"):
        assert rows[format][0] == pytest.approx(rows[format][2], rel=0.01) and rows[format][0] != rows["bf16"][0]


def test_search_and_calibration_lower_the_kl_divergence(run, model):
    pytest.importorskip("torchao")
    options = "--formats", "nvfp4", "fp8_row", "--search", "--calibration", ROOT / "README.md", "--no-torchao"
    printed = run("perplexity.py", ROOT / "LICENSE", "--model", model, "--length", 128, *options)
    kl = {name: float(figure) for name, _, figure in map(str.split, printed.splitlines()[1:])}
    assert kl["nvfp4"] > max(kl["nvfp4+search"], kl["nvfp4+calibration"]) > kl["fp8_row"] > kl["bf16"] == 0
    assert len(kl) == 5 and kl["nvfp4+search"] != kl["nvfp4+calibration"]


def test_the_benchmark_in_its_tiny_mode(tmp_path):
    pytest.importorskip("matplotlib")
    files = ["--json", tmp_path / "models.json", "--plot", tmp_path / "loss.png"]
    command = [sys.executable, "-m", "mxgen.bench.models", "--tiny", *files]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    results = json.loads((tmp_path / "models.json").read_text())
    assert results["decode"]["memory_ratio"] == 4.25 / 16
    assert list(results["linear"]["speedup"]) == list(results["training"]) == list(VARIANTS)
    for run in results["training"].values():
        assert run["final_loss"] == pytest.approx(results["training"]["bf16"]["final_loss"], rel=0.02)
        assert run["final_loss"] < run["losses"][0] - 0.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmarks_eager_parts_in_their_tiny_mode():
    pytest.importorskip("peft")
    results = [*models.generate(tiny=True).values(), models.lora(tiny=True)]
    assert len(results) == 5 and all(list(each["seconds_each"]) == ["bf16", "mxfp4"] for each in results)
