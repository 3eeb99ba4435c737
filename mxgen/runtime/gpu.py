"""One GPU: its context, and the kernels loaded on it."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cuda

from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.errors import DeviceError
from mxgen.plan.program import Kernel, Program
from mxgen.runtime import driver
from mxgen.runtime.device import Launcher
from mxgen.runtime.driver import checked
from mxgen.runtime.launcher import ProgramLauncher
from mxgen.targets import TARGETS, Machine


def portable_is_forced() -> bool:
    return os.environ.get("MXGEN_PORTABLE", "0") not in ("", "0")


class Gpu:
    """With `machine`, it poses as that one: plans are made for it, and their source is compiled for the real chip."""

    def __init__(self, index: int, machine: Machine | None = None) -> None:
        self.index = index
        self.name, (major, minor), sms = driver.properties(index)
        target = TARGETS.get(f"sm_{major}{minor}")
        if target is None:
            raise DeviceError(
                f"GPU {index} ({self.name}) is sm_{major}{minor}, and mxgen runs on {', '.join(TARGETS)}. "
                "Use another GPU, or CPU tensors."
            )
        self.arch = target.arch
        self.machine = machine or Machine(target, sms, portable_is_forced())
        self._context = checked(cuda.cuDevicePrimaryCtxRetain(driver.handle(index)), f"opening GPU {index}")
        self._functions: dict[Kernel, int] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Makes this GPU current, and allows loading even while a CUDA graph is being captured."""
        doing = "switching GPU"
        checked(cuda.cuCtxPushCurrent(self._context), doing)
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed), doing)
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    def _compile(self, kernel: Kernel) -> bytes:
        return compile_source(render(kernel), self.arch).cubin

    def _load(self, kernel: Kernel, cubin: bytes) -> int:
        doing = f"loading {kernel.name}"
        module = checked(cuda.cuModuleLoadData(cubin), doing)
        function = checked(cuda.cuModuleGetFunction(module, kernel.name.encode()), doing)
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuFuncSetAttribute(function, limit, kernel.shared_bytes), doing)
        return int(function)

    def prepare(self, program: Program, buffers: Sequence[str]) -> Launcher:
        missing = [kernel for kernel in program.kernels if kernel not in self._functions]
        if missing:
            with ThreadPoolExecutor(len(missing)) as pool:
                # Pools refuse work once the main thread has ended, which a server's threads may outlive.
                each = pool.map if threading.main_thread().is_alive() else map
                cubins = list(each(self._compile, missing))
            with self._lock, self._loading():
                for kernel, cubin in zip(missing, cubins, strict=True):
                    if kernel not in self._functions:
                        self._functions[kernel] = self._load(kernel, cubin)
        launches = [(launch, self._functions[launch.kernel]) for launch in program.launches]
        return ProgramLauncher(int(self._context), launches, buffers).launch


@functools.cache
def open_gpu(index: int) -> Gpu:
    return Gpu(index)
