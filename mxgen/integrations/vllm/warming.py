"""Readies a layer's kernels once its weights are loaded, so that no batch size compiles any."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from mxgen.errors import MxgenError, MxgenWarning
from mxgen.integrations.vllm.forward import ExpertsForward, LinearForward
from mxgen.nn.warming import ROWS
from mxgen.ops.dispatch import device_for
from mxgen.ops.resizing import ready, recording
from mxgen.runtime.gpu import Gpu


def warm_linear(forward: LinearForward, layer: Any, dtype: torch.dtype, bias: torch.Tensor | None) -> None:
    weight = forward.weight.of(layer)
    x = torch.zeros(ROWS, weight.k - sum(forward.padding), dtype=dtype, device=weight.device)
    _warm(x, lambda: forward.run(layer, x, bias))


def warm_experts(forward: ExpertsForward, layer: Any, dtype: torch.dtype, top: int) -> None:
    """vLLM's routers give fp32 weights and int32 ids."""
    weight = forward.w_in.of(layer)
    x = torch.zeros(ROWS, weight.k, dtype=dtype, device=weight.device)
    weights, ids = (x.new_zeros(ROWS, top, dtype=each) for each in (torch.float32, torch.int32))
    _warm(x, lambda: forward.run(layer, x, weights, ids))


def _warm(x: torch.Tensor, step: Callable[[], object]) -> None:
    if not isinstance(device_for(x.device), Gpu):
        return
    try:
        with torch.no_grad(), recording() as calls:
            step()
        ready(calls)
    except MxgenError as error:  # as for a kernel that MXGEN_NO_COMPILE refuses, and that no step may ever need
        warnings.warn(f"A layer is loaded, but not all its kernels are ready. {error}", MxgenWarning, stacklevel=2)
