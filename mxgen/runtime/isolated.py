"""Runs a program in a child process, where a kernel that crashes or hangs cannot harm the caller's CUDA context.

The child imports no torch, and the parent makes no CUDA call that a graph capture could notice.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from cuda.bindings import driver as cuda

from mxgen.errors import DeviceError
from mxgen.plan.program import WORKSPACE, Program
from mxgen.runtime import driver
from mxgen.runtime.driver import checked
from mxgen.runtime.gpu import Gpu

START_SECONDS = 120.0  # to start Python, open the GPU and compile
RUN_SECONDS = 10.0

_READY = b"\0mxgen: ready\0"
_TIMED_OUT = 124

Memory = dict[str, np.ndarray]
"""Bytes, by the name of their buffer."""


class NotStarted(DeviceError):
    """The child did not get as far as the first launch, which says nothing about the kernels."""


class Rig(Protocol):
    """Where the child runs a program. It travels there by pickle."""

    def describe(self) -> str:
        """The device and its driver."""
        ...

    def load(self, program: Program, memory: Memory) -> Callable[[], None]:
        """Does all but launch. The result launches, waits, and updates `memory`."""
        ...


@dataclass(frozen=True)
class GpuRig:
    index: int
    name: str

    def describe(self) -> str:
        return f"{self.name}, driver for CUDA {driver.start()} ({_driver_build()})"

    def load(self, program: Program, memory: Memory) -> Callable[[], None]:
        gpu, doing = Gpu(self.index), "trying a kernel"
        if gpu.name != self.name:
            raise DeviceError(f"GPU {self.index} is now {gpu.name}, expected {self.name}")
        checked(cuda.cuCtxSetCurrent(checked(cuda.cuDevicePrimaryCtxRetain(driver.handle(self.index)), doing)), doing)
        launch = gpu.prepare(program, (*memory, WORKSPACE))
        sizes = [array.nbytes for array in memory.values()] + [max(program.workspace_bytes, 1)]
        addresses = [int(checked(cuda.cuMemAlloc(size), doing)) for size in sizes]
        for array, address in zip(memory.values(), addresses, strict=False):
            checked(cuda.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes), doing)
        checked(cuda.cuCtxSynchronize(), doing)

        def run() -> None:
            launch(0, addresses)
            checked(cuda.cuCtxSynchronize(), doing)
            for array, address in zip(memory.values(), addresses, strict=False):
                checked(cuda.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes), doing)

        return run


def _driver_build() -> str:
    """Many drivers share one CUDA version. Linux says which this is."""
    try:
        with open("/sys/module/nvidia/version") as file:
            return file.read().strip()
    except OSError:
        return "unknown build"


def _last_line(text: bytes) -> str:
    return "".join(text.decode(errors="replace").strip().splitlines()[-1:])


def run_isolated(rig: Rig, program: Program, contents: Mapping[str, bytes]) -> Memory:
    """The buffers after `program` has run on `contents`. Raises DeviceError if it crashes or hangs."""
    try:
        child = subprocess.run(
            [sys.executable or "python3", "-P", "-c", f"from {__name__} import serve; serve()"],
            input=pickle.dumps((rig, program, dict(contents), RUN_SECONDS)),
            capture_output=True,
            timeout=START_SECONDS + RUN_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        status, output, errors = child.returncode, child.stdout, child.stderr
    except subprocess.TimeoutExpired as late:
        status, output, errors = _TIMED_OUT, late.stdout or b"", b""
    except OSError as error:
        raise NotStarted(f"no child process started: {error}") from None
    _, ready, reply = output.partition(_READY)
    if not ready:
        reason = "time ran out" if status == _TIMED_OUT else _last_line(errors) or f"exit status {status}"
        raise NotStarted(f"the child process stopped before the launch: {reason}")
    if status == _TIMED_OUT:
        raise DeviceError(f"it did not end within {RUN_SECONDS:g} s")
    if status:
        raise DeviceError(f"it crashed: {_last_line(errors) or f'exit status {status}'}")
    memory: Memory = pickle.loads(reply)
    return memory


def serve() -> None:
    """The child's side. It keeps the time itself, so that it ends even if its parent has gone."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # whatever else prints stays out of the reply
        rig, program, contents, seconds = pickle.load(sys.stdin.buffer)
        memory = {name: np.frombuffer(data, np.uint8).copy() for name, data in contents.items()}
        run = rig.load(program, memory)
        replies.write(_READY)
        replies.flush()
        watchdog = threading.Timer(seconds, os._exit, [_TIMED_OUT])
        watchdog.daemon = True
        watchdog.start()
        run()
        watchdog.cancel()
        pickle.dump(memory, replies)
