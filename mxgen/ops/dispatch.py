"""From tensors to launches: which device serves a tensor, and the table of calls already prepared."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from mxgen.errors import ArgumentError
from mxgen.plan.program import NULL, WORKSPACE, Buffer, Pointer, Program
from mxgen.runtime.device import Device

MAX_PREPARED = 4096

PREPARED: dict[Hashable, Any] = {}
"""Warm calls by signature: whatever decides the checks and the plan, and no addresses. Read it directly."""

_substitutes: dict[torch.device, Device] = {}
_lock = threading.Lock()


def remember(signature: Hashable, call: Any) -> None:
    """Adds to `PREPARED`, dropping the oldest entry when it is full."""
    with _lock:
        if len(PREPARED) >= MAX_PREPARED:
            del PREPARED[next(iter(PREPARED))]
        PREPARED[signature] = call


def device_for(place: torch.device) -> Device | None:
    """What runs kernels for tensors on `place`. None means the numpy reference."""
    if place in _substitutes:
        return _substitutes[place]
    if place.type == "cpu":
        return None
    if place.type != "cuda":
        raise ArgumentError(f"device: got {place}, expected a CUDA or CPU tensor")
    from mxgen.runtime.gpu import open_gpu

    return open_gpu(place.index)


@contextlib.contextmanager
def substituted(place: torch.device, device: Device) -> Iterator[None]:
    """Runs kernels for tensors on `place` with `device` for a while: an emulator, or a GPU posing as another."""
    before = dict(_substitutes)
    _substitutes[place] = device
    PREPARED.clear()
    try:
        yield
    finally:
        _substitutes.clear()
        _substitutes.update(before)
        PREPARED.clear()


def span_of(tensor: torch.Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def pointer_to(name: str, tensor: torch.Tensor | None) -> Pointer:
    """A tensor's first element as the buffer `name`. The call's signature must hold `data_ptr() % 32`."""
    if tensor is None or tensor.numel() == 0:
        return NULL
    low_bits = tensor.data_ptr() | 32
    return Pointer(Buffer(name, span_of(tensor), low_bits & -low_bits))


class Runner:
    """A loaded program. Call it with the addresses of `buffers`, in order; it runs on torch's current stream."""

    __slots__ = ("_index", "_launch", "_place", "_stream", "_workspace_bytes")

    def __init__(self, device: Device, place: torch.device, program: Program, buffers: Sequence[str]) -> None:
        self._launch = device.prepare(program, (*buffers, WORKSPACE))
        self._workspace_bytes = program.workspace_bytes
        self._place, self._index = place, place.index
        self._stream = torch._C._cuda_getCurrentRawStream if place.type == "cuda" else lambda _: 0

    def __call__(self, *addresses: int) -> None:
        if self._workspace_bytes:
            # Freed on return, which is safe: torch's allocator reuses it only for later work on this stream.
            workspace = torch.empty_strided((self._workspace_bytes,), (1,), dtype=torch.uint8, device=self._place)
            addresses = (*addresses, workspace.data_ptr())
        self._launch(self._stream(self._index), addresses)
