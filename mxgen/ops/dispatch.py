"""From tensors to launches: which device serves a tensor, and the table of calls already prepared."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from mxgen.errors import ArgumentError
from mxgen.forking import delaying_forks
from mxgen.plan.program import NULL, WORKSPACE, Buffer, Pointer, Program
from mxgen.runtime.device import Device, Launcher, OtherSms

MAX_PREPARED = 4096

PREPARED: dict[Hashable, Any] = {}
"""Warm calls by key: whatever decides the checks and the plan, and no addresses. `Operator.call` fills it."""

_substitutes: dict[torch.device, Device] = {}
_lock = threading.Lock()


def remember(key: Hashable, call: Any) -> None:
    """Adds to `PREPARED`, dropping the oldest entry when it is full."""
    with delaying_forks(), _lock:
        if len(PREPARED) >= MAX_PREPARED:
            del PREPARED[next(iter(PREPARED))]
        PREPARED[key] = call


def device_for(place: torch.device) -> Device | None:
    """What runs kernels for tensors on `place`, with the SMs of the current stream. None means the numpy reference."""
    if place in _substitutes:
        return _substitutes[place]
    if place.type == "cpu":
        return None
    if place.type != "cuda":
        raise ArgumentError(f"device: got {place}, expected a CUDA or CPU tensor")
    from mxgen.runtime.gpu import open_gpu

    return open_gpu(place.index).serving(torch._C._cuda_getCurrentRawStream(place.index))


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
    """A tensor's first element as the buffer `name`. The call's key holds `data_ptr() % 32`."""
    if tensor is None or tensor.numel() == 0:
        return NULL
    low_bits = tensor.data_ptr() | 32
    return Pointer(Buffer(name, span_of(tensor), low_bits & -low_bits))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


def allocator(place: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """`torch.empty` in half the time, for tensors of which kernels write all that is read.

    It takes the entry points of Inductor's generated code, which reach torch's allocator with no dispatcher between.
    So dispatch modes do not see the tensor being made, and deterministic mode does not fill it.
    """
    direct: Any = torch._C._dynamo.guards
    shape, strides, index = tuple(shape), contiguous_strides(shape), place.index
    if place.type == "cpu":
        return functools.partial(direct._empty_strided_cpu, shape, strides, dtype)
    on_current_gpu, current_gpu = direct._empty_strided_cuda, torch._C._cuda_getDevice

    def allocate() -> torch.Tensor:
        if current_gpu() == index:
            return on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=place)

    return allocate


_Loaded = tuple[Launcher, Callable[[], torch.Tensor] | None]
"""A launcher, and what allocates its workspace."""


class Runner:
    """A loaded program. Call it with the addresses of `buffers`, in order; it runs on torch's current stream.

    A program that depends on the number of SMs needs `replan`, for streams that have another number.
    """

    __slots__ = ("_buffers", "_by_device", "_index", "_last", "_place", "_replan", "_stream")

    def __init__(
        self,
        device: Device,
        place: torch.device,
        program: Program,
        buffers: Sequence[str],
        replan: Callable[[Device], Program] | None = None,
    ) -> None:
        self._place, self._index, self._buffers = place, place.index, (*buffers, WORKSPACE)
        self._stream = torch._C._cuda_getCurrentRawStream if place.type == "cuda" else lambda _: 0
        self._replan = replan or (lambda _: program)
        self._last = self._load(device, program)
        self._by_device = {device: self._last}

    def _load(self, device: Device, program: Program) -> _Loaded:
        size = program.workspace_bytes
        workspace = allocator(self._place, (size,), torch.uint8) if size else None
        return device.prepare(program, self._buffers), workspace

    def __call__(self, *addresses: int) -> None:
        self.run(addresses)

    def run(self, addresses: Sequence[int], loaded: _Loaded | None = None) -> None:
        """The same, for a caller that already holds the addresses in a list."""
        launch, allocate = loaded or self._last
        try:
            if allocate is None:
                launch(self._stream(self._index), addresses)
            else:
                # Freed on return, which is safe: torch's allocator reuses it only for later work on this stream.
                workspace = allocate()
                launch(self._stream(self._index), (*addresses, workspace.data_ptr()))
        except OtherSms:
            device = device_for(self._place)
            if loaded or device is None:
                raise
            if device not in self._by_device:
                self._by_device[device] = self._load(device, self._replan(device))
            self._last = loaded = self._by_device[device]
            self.run(addresses, loaded)
