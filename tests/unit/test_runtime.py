"""What mxgen sends to the CUDA driver, and what it says when the machine is at fault. The driver is a mock."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mock_driver.cases import CASES

TESTS = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def mock_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1"]
    subprocess.run(["g++", *flags, TESTS / "support" / "mock_driver" / "libcuda.cpp", "-ldl"], check=True)
    return folder


def run_case(name, libraries, scratch, module="cases"):
    path = os.pathsep.join(filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": path, "MOCK_LOG": str(scratch / "launches"), "MXGEN_PORTABLE": "0"}
    command = [sys.executable, "-m", f"tests.support.mock_driver.{module}", name]
    done = subprocess.run(command, cwd=TESTS.parent, env=environment, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", [name for name in CASES if name != "no_driver"])
def test_with_a_mock_driver(name, mock_folder, tmp_path):
    run_case(name, mock_folder, tmp_path)


def test_warmed_layers_with_a_mock_driver(mock_folder, tmp_path):
    run_case("", mock_folder, tmp_path, "warming")


def test_without_a_driver(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # fails to load, and hides a real one
    run_case("no_driver", tmp_path, tmp_path)
