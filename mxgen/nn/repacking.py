"""Which layers repack their weights, and when that is safe."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from mxgen.nn.repacked_scales import RepackedScales, is_capturing, is_only_user
from mxgen.ops.dispatch import device_for
from mxgen.ops.qtensor import QTensor
from mxgen.switches import switch

# The format and K of weights that torch.compile has traced with stored scales. Its code serves every layer like the
# traced one, and a CUDA graph around that code takes their addresses without running a line of theirs.
COMPILED: set[tuple[str, int]] = set()


def note_compiled(format: str, k: int) -> None:
    """Runs while Dynamo traces, and leaves nothing in its graph."""
    COMPILED.add((format, k))


# What torch.compiler.assume_constant_result does, after taking seconds to import Dynamo.
note_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def repacking_wins(format: str, is_stack: bool, activation: str | None, precision: str, place: torch.device) -> bool:
    """As measured on Hopper. No other GPU has been."""
    on_fp8 = activation in ("fp8_row", "fp8_1x128", "fp8_tensor") or (activation == "mxfp8" and precision != "exact")
    suits = (is_stack or on_fp8) if format == "mxfp4" else (format == "nvfp4" and on_fp8 and precision == "fp8")
    if not suits or place.type not in ("cpu", "cuda") or not switch("MXGEN_REPACK", default=True):
        return False
    device = device_for(place)
    return device is not None and device.machine.target.wgmma and not device.machine.portable


def repack_if_unshared(parameters: dict[str, Any], key: str, weight: Callable[[], QTensor]) -> None:
    """Replaces the scales `parameters[key]`, unless something else holds them, as FSDP, DDP and a tied layer do."""
    if type(parameters[key]) is not torch.nn.Parameter or not parameters[key].numel():
        return
    if is_capturing(parameters[key]) or not is_only_user(parameters[key]):
        return
    scales, old = RepackedScales.of(weight()), weakref.ref(parameters[key])
    parameters[key] = scales
    if (held := old()) is not None:
        parameters[key] = held
