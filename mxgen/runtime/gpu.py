"""One GPU, or a green context's share of it, and the kernels loaded there."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver as cuda

from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.errors import MxgenWarning
from mxgen.plan.program import Kernel, Program
from mxgen.plan.varying import RangePlan
from mxgen.runtime import driver
from mxgen.runtime.context import WHOLE_GPU, Contexts
from mxgen.runtime.device import Launcher
from mxgen.runtime.driver import checked
from mxgen.runtime.launcher import Handles, ProgramLauncher
from mxgen.runtime.machine import target_of
from mxgen.targets import Machine, machine_for


class Gpu:
    """Its programs run only on streams that have `green_sms`.

    With `machine`, it poses as that one: plans are made for it, their source is compiled for the real chip, and they
    run on any stream.
    """

    def __init__(self, index: int, machine: Machine | None = None, green_sms: int = WHOLE_GPU) -> None:
        self.index = index
        self.name, capability, sms = driver.properties(index)
        target = target_of(capability, f"GPU {index} ({self.name})")
        self.arch = target.arch
        self.machine = machine or machine_for(target, green_sms or sms, self.name)
        self._green_sms = None if machine else green_sms
        self._contexts = Contexts(index)
        self._handles: dict[Kernel, Handles] = {}
        self._shares: dict[int, Gpu] = {green_sms: self}
        self._lock = threading.Lock()

    def serving(self, stream: int) -> Gpu:
        """This GPU with the SMs that `stream` has."""
        with self._contexts.entered():
            sms = self._contexts.green_sms(stream)
        return self._shares.get(sms) or self._shares.setdefault(sms, Gpu(self.index, green_sms=sms))

    @contextlib.contextmanager
    def _loading(self) -> Iterator[None]:
        """Makes the primary context current, and allows loading even while a CUDA graph is being captured."""
        doing = "switching GPU"
        checked(cuda.cuCtxPushCurrent(self._contexts.primary), doing)
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        mode = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed), doing)
        try:
            yield
        finally:
            cuda.cuThreadExchangeStreamCaptureMode(mode)
            cuda.cuCtxPopCurrent()

    def _compile(self, kernel: Kernel) -> bytes:
        return compile_source(render(kernel), self.arch).cubin

    def _load(self, kernel: Kernel, cubin: bytes) -> Handles:
        doing = f"loading {kernel.name}"
        library = checked(cuda.cuLibraryLoadData(cubin, [], [], 0, [], [], 0), doing)
        handle = checked(cuda.cuLibraryGetKernel(library, kernel.name.encode()), doing)
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(cuda.cuKernelSetAttribute(limit, kernel.shared_bytes, handle, self._contexts.device), doing)
        return Handles(int(checked(cuda.cuKernelGetFunction(handle), doing)), int(handle))

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles, on all cores, those that are not loaded yet."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._handles]
        if missing:
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                # Pools refuse work once the main thread has ended, which a server's threads may outlive.
                each = pool.map if threading.main_thread().is_alive() else map
                cubins = list(each(self._compile, missing))
            with self._lock, self._loading():
                for kernel, cubin in zip(missing, cubins, strict=True):
                    if kernel not in self._handles:
                        self._handles[kernel] = self._load(kernel, cubin)

    def prepare(self, program: Program, buffers: Sequence[str]) -> Launcher:
        return self._launcher(program, buffers).launch

    def prepare_range(self, plan: RangePlan, buffers: Sequence[str]) -> Callable[[int], Launcher]:
        """`prepare` as a function of M, which takes microseconds."""
        return self._launcher(plan.at(plan.served[0]), buffers).resizing(plan)

    def _launcher(self, program: Program, buffers: Sequence[str]) -> ProgramLauncher:
        self.load(program.kernels)
        launches = [(launch, self._handles[launch.kernel]) for launch in program.launches]
        return ProgramLauncher(self._contexts, self._green_sms, launches, buffers)


@functools.cache
def open_gpu(index: int) -> Gpu:
    gpu = Gpu(index)
    if not gpu.machine.target.known:
        warnings.warn(
            f"mxgen does not know {gpu.machine.target.name} ({gpu.name}), so it uses its portable kernels, which are "
            "slower than a chip's own. It checks them against the reference at first use, unless MXGEN_PORTABLE=1.",
            MxgenWarning,
            stacklevel=2,
        )
    return gpu
