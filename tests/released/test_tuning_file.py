"""Each choice in a tuning file from release 0.1.0 still decides its call. Only the launches show it."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.recorded import FILES, read_json

ROOT = Path(__file__).parents[2]
RELEASED = read_json("tuning_plans.json")


def planned(tuning_file):
    """In a new process, since a process reads its tuning file once."""
    environment = os.environ | {"MXGEN_TUNING_FILE": str(tuning_file)}
    command = [sys.executable, "-W", "always", "-m", "tests.released.plans"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode == 0 and "MxgenWarning" not in result.stderr, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    return planned(shutil.copy(FILES / "tuning.json", tmp_path_factory.mktemp("tuned")))


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    return planned(tmp_path_factory.mktemp("untuned") / "tuning.json")


def matmul(key, launches):
    """The first launch with the choice's tile in its kernel's name."""
    tile = RELEASED[key]["tile"]
    found = [launch for launch in launches if re.search(rf"(?<!\d){tile}(?!\d)", launch["kernel"])]
    assert found, f"no kernel has the tile {tile}: {launches}"
    return found[0]


def test_every_choice_is_tried():
    assert read_json("tuning.json")["choices"].keys() == RELEASED.keys()


@pytest.mark.parametrize("key", RELEASED)
def test_a_choice_gives_the_launches_that_it_gave(key, tuned, untuned):
    released, launch = RELEASED[key], matmul(key, tuned[key])
    assert tuned[key] != untuned[key]
    assert len(tuned[key]) == released["launches"]
    for name in ("cluster", "threads", "grid"):
        assert launch[name] == released[name], name


def test_choices_that_gave_different_kernels_still_do(tuned):
    """Some choices differ only in an option that leaves the geometry alone, such as ping-pong."""
    for one, other in itertools.combinations(RELEASED, 2):
        if RELEASED[one]["kernel"] != RELEASED[other]["kernel"]:
            assert matmul(one, tuned[one])["kernel"] != matmul(other, tuned[other])["kernel"], (one, other)
