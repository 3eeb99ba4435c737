"""One of two ranks. It serves each case in a folder, and saves the logits."""

import json
import sys
from pathlib import Path

import torch

from tests.vllm.serving import logits, served, start

if __name__ == "__main__":
    rank, root = int(sys.argv[1]), Path(sys.argv[2])
    start(rank, 2, root / "meeting")
    for folder in sorted(filter(Path.is_dir, root.iterdir())):
        flags, options = json.loads((folder / "case").read_text())
        with served(folder, "--tensor-parallel-size", "2", *flags, **options) as model:
            codes = sum(
                p.numel() for name, p in model.named_parameters() if p.dtype == torch.uint8 and "scale" not in name
            )
            torch.save((logits(model), codes), folder / f"{rank}.pt")
