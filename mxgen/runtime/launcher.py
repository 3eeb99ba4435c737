"""The warm launch path. Each launch's arguments are packed once; a call rewrites only the addresses."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Sequence
from ctypes import byref, c_uint, c_uint64, c_void_p
from typing import NamedTuple

from mxgen.plan.program import Launch, Pointer, TensorMap
from mxgen.runtime import driver
from mxgen.runtime.context import Contexts
from mxgen.runtime.device import OtherSms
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

# Drivers for CUDA 13.1 and earlier set a bit in a small tensor's map with which Blackwell's TMA can fault.
LAST_DRIVER_WITH_MAP_FAULT = 13010
FIRST_CHIP_WITH_MAP_FAULT = (10, 0)
SMALL_MAP_BYTES = 128 << 10
MAP_FAULT_WORD, MAP_FAULT_BIT = 1, 21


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

    __slots__ = ("_faulty_word", "_replace", "address", "buffer", "map", "offset", "place")

    def __init__(self, map: TensorMap, buffer: int, place: int, target: Target) -> None:
        self.map, self.buffer, self.offset, self.place, self.address = map, buffer, map.base.offset, pointer(place), 0
        self._replace = library_holding_gil().cuTensorMapReplaceAddress
        at_risk = target.capability >= FIRST_CHIP_WITH_MAP_FAULT and driver.start() <= LAST_DRIVER_WITH_MAP_FAULT
        faulty = at_risk and map.span < SMALL_MAP_BYTES
        self._faulty_word = c_uint64.from_address(place + 8 * MAP_FAULT_WORD) if faulty else None

    def point_at(self, address: int) -> None:
        if self.address:
            status = self._replace(self.place, pointer(address))
        else:
            map, rank = self.map, len(self.map.shape)
            status = library().cuTensorMapEncodeTiled(
                self.place,
                _MAP_TYPES[map.dtype],
                rank,
                c_void_p(address),
                (c_uint64 * rank)(*map.shape),
                (c_uint64 * rank)(*map.strides),
                (c_uint * rank)(*map.box),
                (c_uint * rank)(*[1] * rank),
                0,  # no interleave
                _MAP_SWIZZLES[map.swizzle],
                _L2_PROMOTION_128B,
                0,  # zeros out of bounds
            )
        if status:
            raise failure(status, f"describing {self.map}")
        if self._faulty_word is not None:
            self._faulty_word.value &= ~(1 << MAP_FAULT_BIT)
        self.address = address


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

        self.pointers: list[tuple[int, int, int]] = []
        self.maps: list[_MapSlot] = []
        for param, value in launch.bound():
            if isinstance(value, Pointer) and value.buffer:
                self.pointers.append((param.offset // 8, buffers.index(value.buffer.name), value.offset))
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
        self._current = c_void_p()
        self._current_out = byref(self._current)
        self._get_context = library_holding_gil().cuCtxGetCurrent

    def _check_sms(self, stream: int) -> None:
        if (sms := self._contexts.green_sms(stream)) != self._green_sms:
            raise OtherSms(f"stream: got one with {sms or 'all'} SMs, expected {self._green_sms or 'all'}")

    def launch(self, stream: int, addresses: Sequence[int]) -> None:
        with self._lock:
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
                            slot.point_at(address)
                    step.config.stream = stream
                    if status := step.launch_anywhere() if unusual else step.launch_in_primary():
                        raise failure(status, f"launching {step.name}")
            finally:
                if switched:
                    self._contexts.leave()
