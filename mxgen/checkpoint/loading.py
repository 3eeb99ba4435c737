"""From a path to QTensors and tensors."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from mxgen.checkpoint.fusing import fused_names, join
from mxgen.checkpoint.layouts import find_entries
from mxgen.checkpoint.quantization_config import read_config
from mxgen.checkpoint.shards import Files
from mxgen.checkpoint.stacking import expert_prefixes, stack_in_place
from mxgen.errors import ArgumentError, ArgumentTypeError
from mxgen.ops.qtensor import QTensor, checked_device
from mxgen.progress import tracked


def load_checkpoint(
    path: str | os.PathLike[str],
    *,
    names: str | Iterable[str] | None = None,
    device: torch.device | str = "cpu",
    fuse: Mapping[str, Sequence[str]] | None = None,
    fp6: str | None = None,
    stack_experts: bool = False,
) -> dict[str, QTensor | torch.Tensor]:
    """Reads a safetensors file, or a folder of shards, into what a converted model's `load_state_dict` takes.

    The parts of a quantised weight become one QTensor under the weight's own name, with its codes as stored. Every
    scale comes back as a multiplier, and so does a layer's calibrated `input_global_scale`.

    `names` holds patterns such as "model.layers.0.*", and nothing else is read. `fuse` joins sibling layers along
    their rows, as in {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}. `fp6` is "e2m3" or "e3m2", for FP6 weights
    whose element the checkpoint does not state. `stack_experts` turns experts that are stored one by one into
    the stacks of transformers 5, after `names` has chosen among them.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path: got {type(path).__name__}, expected the path of a file or a folder")
    path, place = Path(path).expanduser(), checked_device(device)
    with ExitStack() as stack:
        files, folder = Files(path, stack), path if path.is_dir() else path.parent
        entries = find_entries(files, read_config(folder, fp6))
        sources = fused_names(list(entries), {} if fuse is None else fuse)
        state = {
            name: join(name, [entries[part]() for part in sources[name]]).to(place)
            for name in tracked(_selected(list(sources), names), "Reading weights")
        }
    if stack_experts:
        for prefix in expert_prefixes(state):
            stack_in_place(state, prefix)
    return state


def _selected(available: list[str], patterns: str | Iterable[str] | None) -> list[str]:
    if patterns is None:
        return available
    selected: dict[str, None] = {}
    for pattern in [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns:
        if not isinstance(pattern, str):
            raise ArgumentTypeError(f"names: got {type(pattern).__name__}, expected a pattern or a list of them")
        found = fnmatch.filter(available, pattern)
        if not found:
            examples = ", ".join(available[:3])
            raise ArgumentError(f"names: got {pattern!r}, which matches nothing, expected names such as {examples}")
        selected |= dict.fromkeys(found)
    return list(selected)
