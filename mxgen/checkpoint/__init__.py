"""Reading quantised checkpoints as they are stored."""

from mxgen.checkpoint.loading import load_checkpoint

__all__ = ["load_checkpoint"]
