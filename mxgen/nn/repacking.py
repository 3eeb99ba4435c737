"""Which layers repack their weights, and when that is safe."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from mxgen.formats import get_format
from mxgen.nn.repacked_scales import RepackedScales, is_capturing, is_only_user
from mxgen.ops.dispatch import device_for
from mxgen.ops.qtensor import QTensor
from mxgen.plan.gemm.select import repacking_wins
from mxgen.switches import switch

# The format and K of weights that torch.compile has traced with stored scales. Its code serves every layer like the
# traced one, and a CUDA graph around that code takes their addresses without running a line of theirs.
COMPILED: set[tuple[str, int]] = set()


def note_compiled(format: str, k: int) -> None:
    """Runs while Dynamo traces, and leaves nothing in its graph."""
    COMPILED.add((format, k))


# What torch.compiler.assume_constant_result does, after taking seconds to import Dynamo.
note_compiled._dynamo_marked_constant = True  # type: ignore[attr-defined]


def should_repack(format: str, is_stack: bool, activation: str | None, precision: str, place: torch.device) -> bool:
    if place.type not in ("cpu", "cuda") or not switch("MXGEN_REPACK", default=True):
        return False
    device, a = device_for(place), get_format(activation or "bf16")
    return device is not None and repacking_wins(a, get_format(format), precision, device.machine, stacked=is_stack)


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
