"""From tensors to launches: which device serves a tensor, and the table of calls already prepared."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch

from mxgen.errors import ArgumentError
from mxgen.plan.program import NULL, WORKSPACE, Buffer, Pointer, Program
from mxgen.runtime.device import Device, Launcher, OtherSms

MAX_PREPARED = 4096
KEPT_WORKSPACE_BYTES = 4 << 20  # calls that need no more are short, and would wait for the allocator

Tensors = tuple[Any, ...]
"""A call's tensor arguments in the order of its operator's schema, with None for those left out."""

Prepared = Callable[[Tensors, list[int]], Any]
"""Makes a call's result from its tensors and the addresses of those that are not None. It keeps no tensor."""


class _PreparedCalls(OrderedDict[Hashable, Any]):
    def __init__(self) -> None:
        super().__init__()
        self.any_rows: OrderedDict[Hashable, Any] = OrderedDict()  # by keys without M, which no new M pushes out

    def forget_sizes(self) -> None:
        super().clear()

    def clear(self) -> None:
        self.forget_sizes()
        self.any_rows.clear()


PREPARED = _PreparedCalls()
"""Warm calls by key: whatever decides the checks and the plan, and no addresses. `Operator.call` fills it."""

_substitutes: dict[torch.device, Device] = {}


def signature(tensor: torch.Tensor | None) -> tuple[object, ...] | None:
    """A tensor's part of a key. Warm calls spell it out, to save the time of a call."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 31


def remember(key: Hashable, call: Any, table: OrderedDict[Hashable, Any] = PREPARED) -> None:
    """Drops the oldest entry when the table is full. Each step is atomic, so threads need no lock."""
    table[key] = call
    if len(table) > MAX_PREPARED:
        table.popitem(last=False)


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
    if tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def pointer_to(name: str, tensor: torch.Tensor | None) -> Pointer:
    """A tensor's first element as the buffer `name`. The call's key holds `data_ptr() % 32`."""
    if tensor is None or tensor.numel() == 0:
        return NULL
    low_bits = tensor.data_ptr() | 32
    return Pointer(Buffer(name, span_of(tensor), low_bits & -low_bits))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides: tuple[int, ...] = ()
    stride = 1
    for size in shape[::-1]:
        strides, stride = (stride, *strides), stride * (size or 1)
    return strides


def allocator(place: torch.device, shape: Sequence[int], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
    """`torch.empty` in half the time, for tensors of which kernels write all that is read."""
    return functools.partial(_empty_strided_on(place), tuple(shape), contiguous_strides(shape), dtype)


@functools.cache
def _empty_strided_on(place: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """It takes the entry points of Inductor's generated code, which reach torch's allocator with no dispatcher between.

    So dispatch modes do not see the tensor being made, and deterministic mode does not fill it.
    """
    direct: Any = torch._C._dynamo.guards
    if place.type == "cpu":
        return direct._empty_strided_cpu
    on_current_gpu, current_gpu, index = direct._empty_strided_cuda, torch._C._cuda_getDevice, place.index

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if current_gpu() == index:
            return on_current_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=place)

    return empty


class _KeptWorkspaces(threading.local):
    """For each GPU's default stream, which no graph can capture. Its kernels run in turn, so one thread's may share."""

    def __init__(self) -> None:
        self.by_gpu: dict[int, tuple[int, torch.Tensor]] = {}

    def make(self, place: torch.device) -> tuple[int, torch.Tensor]:
        workspace = allocator(place, (KEPT_WORKSPACE_BYTES,), torch.uint8)()
        return self.by_gpu.setdefault(place.index, (workspace.data_ptr(), workspace))


_KEPT = _KeptWorkspaces()

Loaded = tuple[Launcher, int]
"""A launcher, and the bytes of its workspace."""


class Runner:
    """A loaded program. Call it with the addresses of `buffers`, in order; it runs on torch's current stream.

    A program that depends on the number of SMs needs `replan`, for streams that have another number.
    """

    __slots__ = ("_by_device", "_index", "_last", "_place", "_replan", "_stream", "buffers", "device")

    def __init__(
        self,
        device: Device,
        place: torch.device,
        program: Program,
        buffers: Sequence[str],
        replan: Callable[[Device], Program] | None = None,
    ) -> None:
        self._place, self._index, self.buffers, self.device = place, place.index, (*buffers, WORKSPACE), device
        self._stream = torch._C._cuda_getCurrentRawStream if place.type == "cuda" else lambda _: None
        self._replan = replan or (lambda _: program)
        self._last = self._load(device, program)
        self._by_device = {device: self._last}

    def sibling(self, loaded: Loaded, replan: Callable[[Device], Program]) -> Runner:
        """For another program with the same buffers, which the same device has already prepared."""
        new = Runner.__new__(Runner)
        new._place, new._index, new.buffers, new.device = self._place, self._index, self.buffers, self.device
        new._stream, new._replan, new._last, new._by_device = self._stream, replan, loaded, {self.device: loaded}
        return new

    def _load(self, device: Device, program: Program) -> Loaded:
        return device.prepare(program, self.buffers), program.workspace_bytes

    def __call__(self, *addresses: int) -> None:
        self.run(addresses)

    def run(self, addresses: Sequence[int], loaded: Loaded | None = None) -> None:
        """The same, for a caller that already holds the addresses in a list."""
        launch, nbytes = loaded or self._last
        stream = self._stream(self._index)  # None on the CPU
        try:
            if not nbytes:
                launch(stream or 0, addresses)
            elif stream == 0 and nbytes <= KEPT_WORKSPACE_BYTES:
                launch(0, (*addresses, (_KEPT.by_gpu.get(self._index) or _KEPT.make(self._place))[0]))
            else:
                # Freed on return, which is safe: torch's allocator reuses it only for later work on this stream.
                workspace = _empty_strided_on(self._place)((nbytes,), (1,), torch.uint8)
                launch(stream or 0, (*addresses, workspace.data_ptr()))
        except OtherSms:
            device = device_for(self._place)
            if loaded or device is None:
                raise
            if device not in self._by_device:
                self._by_device[device] = self._load(device, self._replan(device))
            self._last = loaded = self._by_device[device]
            self.run(addresses, loaded)


def launching(runner: Runner, allocate: Callable[[], torch.Tensor]) -> Prepared:
    """Allocates the result and launches. `runner` takes the addresses of the call's tensors, and then the result's."""

    def run(_: Tensors, addresses: list[int]) -> torch.Tensor:
        result = allocate()
        addresses.append(result.data_ptr())
        runner.run(addresses)
        return result

    return run


def launching_several(runner: Runner, allocators: list[Callable[[], torch.Tensor]]) -> Prepared:
    """`launching` for a list of results."""

    def run(_: Tensors, addresses: list[int]) -> list[torch.Tensor]:
        results = []
        for allocate in allocators:
            results.append(result := allocate())
            addresses.append(result.data_ptr())
        runner.run(addresses)
        return results

    return run
