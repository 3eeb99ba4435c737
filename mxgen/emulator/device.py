"""The emulator as a device: it runs programs on the memory of CPU tensors."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from mxgen import codegen
from mxgen.emulator import build, tensor_map
from mxgen.emulator.child import child
from mxgen.errors import EmulationError
from mxgen.plan.program import WORKSPACE, Kernel, Launch, Pointer, Program, TensorMap
from mxgen.runtime.device import Launcher
from mxgen.targets import Machine, Target

# Each buffer lies in the middle of its own empty region of the child's addresses. See native/memory.cpp.
_REGION_BITS = 36
_FIRST_REGION = 512 + 16
_POISON = b"\xff"

Render = Callable[[Kernel], str]


class Emulator:
    """A `mxgen.runtime.device.Device`. `render` gives a kernel's source, in place of `codegen.render`."""

    def __init__(self, machine: Machine, render: Render | None = None) -> None:
        self.machine = machine
        self._render = render or codegen.render

    def prepare(self, program: Program, buffers: Sequence[str]) -> Launcher:
        for launch in program.launches:
            _check_geometry(launch, self.machine.target)
        libraries = {kernel: build.library(self._source(kernel)) for kernel in program.kernels}
        used = program.buffers
        # As the last run left it, which is how torch's allocator or a CUDA graph hands it back.
        workspace: bytes | None = None

        def run(stream: int, addresses: Sequence[int]) -> None:
            nonlocal workspace
            host = dict(zip(buffers, addresses, strict=False))  # a program may have no workspace
            placed, before = {}, {}
            for region, (name, buffer) in enumerate(used.items(), _FIRST_REGION):
                scratch = name == WORKSPACE
                if name not in host:
                    raise EmulationError(f"{name}: a kernel takes its address, and the call gave none")
                if not scratch and host[name] % buffer.align:
                    raise EmulationError(f"{name}: got address {host[name]:#x}, expected a multiple of {buffer.align}")
                # Aligned no better than the plan may assume.
                low_bits = max(buffer.align, 16) + (0 if scratch else host[name] % 16)
                placed[name] = (2 * region + 1 << _REGION_BITS - 1) + low_bits
                if scratch:
                    before[name] = workspace or _POISON * buffer.nbytes
                else:
                    before[name] = _view(host[name], buffer.nbytes).tobytes()
            after = self._run(program, libraries, placed, before)
            workspace = after.get(WORKSPACE)
            for name in after.keys() - {WORKSPACE}:
                if after[name] != before[name]:  # buffers may overlap, so only changed bytes go back
                    old, new = (np.frombuffer(data[name], np.uint8) for data in (before, after))
                    np.copyto(_view(host[name], new.size), new, where=old != new)

        return run

    def _source(self, kernel: Kernel) -> str:
        checks = [f"sizeof(Params) == {kernel.params_bytes}"] if kernel.params else []
        checks += [f"__builtin_offsetof(Params, {param.name}) == {param.offset}" for param in kernel.params]
        layout = f'static_assert({" && ".join(checks or ["true"])}, "the host packs Params differently");'
        return f"{self._render(kernel)}namespace {kernel.name}_source {{ {layout} }}\n"

    def _run(
        self,
        program: Program,
        libraries: Mapping[Kernel, Path],
        placed: Mapping[str, int],
        contents: Mapping[str, bytes],
    ) -> dict[str, bytes]:
        major, minor = self.machine.target.capability
        params = [_params(launch, placed) for launch in program.launches]
        writable = {buffer.name for buffer, ctype in program.pointers() if not ctype.startswith("const ")}
        with child() as process:
            for name, address in placed.items():
                process.ask(
                    "put", address, len(contents[name]), int(name not in writable), name, payload=contents[name]
                )
            for launch, packed in zip(program.launches, params, strict=True):
                kernel = launch.kernel
                geometry = (*launch.grid, kernel.threads, kernel.shared_bytes, kernel.cluster, 10 * major + minor)
                process.ask("launch", *geometry, len(packed), kernel.name, libraries[kernel], payload=packed)
            return {name: process.ask("take", placed[name], reply_bytes=len(contents[name])) for name in placed}


def _view(address: int, nbytes: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


def _params(launch: Launch, placed: Mapping[str, int]) -> bytes:
    packed = launch.constant_bytes()
    for param, value in launch.bound():
        if isinstance(value, Pointer) and value.buffer:
            struct.pack_into("<Q", packed, param.offset, placed[value.buffer.name] + value.offset)
        elif isinstance(value, TensorMap) and value.base.buffer:
            encoded = tensor_map.encode(param.name, value, placed[value.base.buffer.name] + value.base.offset)
            packed[param.offset : param.offset + len(encoded)] = encoded
    return bytes(packed)


def _check_geometry(launch: Launch, target: Target) -> None:
    kernel, (x, y, z) = launch.kernel, launch.grid
    limits = {
        "threads": (kernel.threads, 1, 1024),
        "shared bytes": (kernel.shared_bytes, 0, target.shared_bytes),
        "parameter bytes": (kernel.params_bytes, 0, 4096),
        "cluster": (kernel.cluster, 1, 8 if target.clusters else 1),
        "grid x": (x, 1, 2**31 - 1),
        "grid y": (y, 1, 65535),
        "grid z": (z, 1, 65535),
        "blocks beyond whole clusters": (x % kernel.cluster, 0, 0),
    }
    for what, (value, low, high) in limits.items():
        if not low <= value <= high:
            raise EmulationError(f"{kernel.name}: {what}: got {value}, expected {low} to {high}")
