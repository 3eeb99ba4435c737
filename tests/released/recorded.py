"""Reading what release 0.1.0 wrote. write.py says how it did."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

FILES = Path(__file__).with_name("files")


def read_json(name):
    return json.loads((FILES / name).read_text(encoding="utf-8"))


@functools.cache
def _outputs():
    return load_file(FILES / "outputs.safetensors")


def assert_as_released(case, tensors):
    """`tensors` are exactly those that the release computed for `case`."""
    prefix = f"{case}/"
    expected = {key.removeprefix(prefix): tensor for key, tensor in _outputs().items() if key.startswith(prefix)}
    assert expected
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
