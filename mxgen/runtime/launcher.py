"""The warm launch path. Each launch's arguments are packed once; a call rewrites only the addresses.

A launcher for a range of M also rewrites the integers that vary, when M is not what it was in the last call.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_uint, c_uint64, c_void_p
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mxgen.plan.program import Launch, Long, Pointer, TensorMap
from mxgen.plan.varying import RangePlan, Varying
from mxgen.runtime import driver
from mxgen.runtime.context import Contexts
from mxgen.runtime.device import Launcher, OtherSms
from mxgen.runtime.driver import failure
from mxgen.runtime.libcuda import library, library_holding_gil, pointer
from mxgen.targets import Target

# Values of the driver's enumerations.
_MAP_TYPES = {"u8": 0, "u16": 1, "u32": 2, "u4_padded": 14, "u6_padded": 15}
_MAP_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_L2_PROMOTION_128B = 2
_CLUSTER_DIMENSION = 4
_PROGRAMMATIC_STREAM_SERIALIZATION = 6

_MAP_ALIGNMENT = 128  # of a CUtensorMap in host memory. Maps come first among the arguments
_MAP_BYTES = 128
_KNOWN_MAPS = 256

# Drivers for CUDA 13.1 and earlier set a bit in a small tensor's map with which Blackwell's TMA can fault.
LAST_DRIVER_WITH_MAP_FAULT = 13010
FIRST_CHIP_WITH_MAP_FAULT = (10, 0)
SMALL_MAP_BYTES = 128 << 10
MAP_FAULT_WORD, MAP_FAULT_BIT = 1, 21


_Cell = tuple[Any, Any, Any]
"""Where one of a launch's integers is kept, as a container and a key, and that integer."""


class Handles(NamedTuple):
    """A loaded kernel. The driver finds a context's function anew for each launch by `in_any_context`."""

    in_primary_context: int
    in_any_context: int


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_uint), ("padding", c_uint), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class _MapSlot:
    """A tensor map inside a launch's arguments, and the address that it describes now."""

    def __init__(self, map: TensorMap, buffer: int, place: int, target: Target) -> None:
        self.map, self.buffer, self.offset, self.place, self.address = map, buffer, map.base.offset, pointer(place), 0
        rank, self.span = len(map.shape), map.span
        self.shape, self.strides = (c_uint64 * rank)(*map.shape), (c_uint64 * rank)(*map.strides)
        self.box, element_strides = (c_uint * rank)(*map.box), (c_uint * rank)(*[1] * rank)
        self._replace = library_holding_gil().cuTensorMapReplaceAddress
        self._base, interleave, zeros_out_of_bounds = c_void_p(), 0, 0
        sizes = [byref(each) for each in (self.shape, self.strides, self.box, element_strides)]
        tensor = _MAP_TYPES[map.dtype], rank, self._base, *sizes
        options = interleave, _MAP_SWIZZLES[map.swizzle], _L2_PROMOTION_128B, zeros_out_of_bounds
        self._encode = functools.partial(library_holding_gil().cuTensorMapEncodeTiled, self.place, *tensor, *options)
        at_risk = target.capability >= FIRST_CHIP_WITH_MAP_FAULT and driver.start() <= LAST_DRIVER_WITH_MAP_FAULT
        self.bytes = memoryview((ctypes.c_char * _MAP_BYTES).from_address(place)).cast("B")
        self.known: dict[int, bytes] = {}  # by address: the layers that share a launcher take turns with their weights
        self._faulty_word = c_uint64.from_address(place + 8 * MAP_FAULT_WORD) if at_risk else None

    def cells(self, map: TensorMap) -> Iterator[_Cell]:
        yield from ((vars(self), "offset", map.base.offset), (vars(self), "span", map.span))
        for kept, values in ((self.shape, map.shape), (self.strides, map.strides), (self.box, map.box)):
            yield from ((kept, axis, value) for axis, value in enumerate(values))

    def point_at(self, address: int) -> None:
        if self.address:
            status = self._replace(self.place, pointer(address))
        else:
            self._base.value = address
            status = self._encode()
        if status:
            strides = tuple(self.strides)[:-1]
            map = replace(self.map, shape=tuple(self.shape), strides=strides, box=tuple(self.box))
            raise failure(status, f"describing {map}")
        if self._faulty_word is not None and self.span < SMALL_MAP_BYTES:
            self._faulty_word.value &= ~(1 << MAP_FAULT_BIT)
        if len(self.known) >= _KNOWN_MAPS:
            self.known.clear()
        self.address, self.known[address] = address, self.bytes.tobytes()


class _Step:
    """One launch, ready for cuLaunchKernelEx."""

    def __init__(self, launch: Launch, handles: Handles, buffers: Sequence[str]) -> None:
        kernel = launch.kernel
        self.name = kernel.name
        self._storage = (c_uint64 * ((kernel.params_bytes + _MAP_ALIGNMENT) // 8 + 1))()
        skip = -ctypes.addressof(self._storage) % _MAP_ALIGNMENT
        base = ctypes.addressof(self._storage) + skip
        ctypes.memmove(base, bytes(launch.constant_bytes()), kernel.params_bytes)
        self.words = memoryview(self._storage).cast("B")[skip:].cast("Q")

        self.pointers: list[list[int]] = []
        self.maps: list[_MapSlot] = []
        for param, value in launch.bound():
            if isinstance(value, Pointer) and value.buffer:
                self.pointers.append([param.offset // 8, buffers.index(value.buffer.name), value.offset])
            elif isinstance(value, TensorMap) and value.base.buffer:
                buffer = buffers.index(value.base.buffer.name)
                self.maps.append(_MapSlot(value, buffer, base + param.offset, kernel.target))

        wanted = [_Attribute(_CLUSTER_DIMENSION, 0, (kernel.cluster, 1, 1))] * (kernel.cluster > 1)
        wanted += [_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))] * kernel.dependent_launch
        self._attributes = (_Attribute * len(wanted))(*wanted)
        attributes = ctypes.addressof(self._attributes)
        self.config = _Config(launch.grid, (kernel.threads, 1, 1), kernel.shared_bytes, None, attributes, len(wanted))
        config, arguments = byref(self.config), byref((c_void_p * 1)(base))
        self.launch_in_primary, self.launch_anywhere = (
            functools.partial(library().cuLaunchKernelEx, config, pointer(each), arguments, None) for each in handles
        )

    def cells(self, launch: Launch) -> Iterator[tuple[_Cell, _MapSlot | None]]:
        """For all integers of a launch like its own, each with the tensor map that it is part of."""
        raw, pointers, maps = self.words.cast("B"), iter(self.pointers), iter(self.maps)
        yield from (((self.config.grid, axis, blocks), None) for axis, blocks in enumerate(launch.grid))
        for param, value in launch.bound():
            if isinstance(value, Pointer) and value.buffer:
                yield (next(pointers), 2, value.offset), None
            elif isinstance(value, TensorMap) and value.base.buffer:
                slot = next(maps)
                yield from ((cell, slot) for cell in slot.cells(value))
            elif isinstance(value, Long):
                yield (raw.cast("q"), param.offset // 8, value.value), None
            elif isinstance(value, Varying):
                yield (raw.cast("i"), param.offset // 4, value), None


class ProgramLauncher:
    """It raises `OtherSms` on a stream that does not have `green_sms`, unless that is None."""

    def __init__(
        self,
        contexts: Contexts,
        green_sms: int | None,
        launches: Sequence[tuple[Launch, Handles]],
        buffers: Sequence[str],
    ) -> None:
        self._contexts, self._green_sms = contexts, green_sms
        self._usual = -1 if green_sms else contexts.primary  # the context in which stream 0 needs no second look
        self._steps = [_Step(launch, handles, buffers) for launch, handles in launches]
        self._lock = threading.Lock()  # the driver has copied the arguments by the time a launch returns
        self._row = -1  # of the values that `resizing` keeps, if the arguments hold one
        self._current = c_void_p()
        self._current_out = byref(self._current)
        self._get_context = library_holding_gil().cuCtxGetCurrent

    def resizing(self, plan: RangePlan) -> Callable[[int], Launcher]:
        """Gives the launcher for each M that `plan` serves. This one was made from its program at any of them."""
        steps = zip(self._steps, plan.program.launches, strict=True)
        varying = [each for step, launch in steps for each in step.cells(launch) if isinstance(each[0][2], Varying)]
        self._places = [cell[:2] for cell, _ in varying]
        self._varying_maps = list(dict.fromkeys(slot for _, slot in varying if slot))
        self._values = np.array([cell[2].values for cell, _ in varying]).reshape(-1, len(plan.rows)).T.copy()
        return lambda m: functools.partial(self.launch, row=m - plan.rows.start)

    def _resize(self, row: int) -> None:
        self._row = -1
        for (container, key), value in zip(self._places, self._values[row].tolist(), strict=True):
            container[key] = value
        for slot in self._varying_maps:
            slot.address = 0
            slot.known.clear()
        self._row = row

    def _check_sms(self, stream: int) -> None:
        if (sms := self._contexts.green_sms(stream)) != self._green_sms:
            raise OtherSms(f"stream: got one with {sms or 'all'} SMs, expected {self._green_sms or 'all'}")

    def launch(self, stream: int, addresses: Sequence[int], row: int = -1) -> None:
        with self._lock:
            if row != self._row:
                self._resize(row)
            self._get_context(self._current_out)
            elsewhere = self._current.value != self._usual
            switched, unusual = elsewhere and self._contexts.enter(), elsewhere or stream
            try:
                if unusual and self._green_sms is not None:
                    self._check_sms(stream)
                for step in self._steps:
                    words = step.words
                    for word, buffer, offset in step.pointers:
                        words[word] = addresses[buffer] + offset
                    for slot in step.maps:
                        if (address := addresses[slot.buffer] + slot.offset) != slot.address:
                            if address in slot.known:
                                slot.address, slot.bytes[:] = address, slot.known[address]
                            else:
                                slot.point_at(address)
                    step.config.stream = stream
                    if status := step.launch_anywhere() if unusual else step.launch_in_primary():
                        raise failure(status, f"launching {step.name}")
            finally:
                if switched:
                    self._contexts.leave()
