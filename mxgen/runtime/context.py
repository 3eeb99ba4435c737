"""Which context work goes to, and how many SMs it has there.

As in the CUDA runtime, and so in torch, the current context serves if it is on the right GPU. Otherwise that GPU's
primary context does. Stream 0 belongs to whichever context is current, so the choice decides what a launch waits for.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import byref, c_int, c_void_p

from cuda.bindings import driver as cuda

from mxgen.runtime import driver
from mxgen.runtime.driver import checked, failure
from mxgen.runtime.libcuda import library, library_holding_gil, pointer

WHOLE_GPU = 0
"""In place of the SMs of a green context."""

FIRST_GREEN_DRIVER = 12040


class Contexts:
    """Those of one GPU."""

    def __init__(self, index: int) -> None:
        self.device = driver.handle(index)
        self.primary = int(checked(cuda.cuDevicePrimaryCtxRetain(self.device), f"opening GPU {index}"))
        self._may_be_green = driver.start() >= FIRST_GREEN_DRIVER

    def enter(self) -> bool:
        """Makes one of them current. If that took a switch, it returns True, and `leave` must follow."""
        found = c_int(-1)
        library_holding_gil().cuCtxGetDevice(byref(found))  # it fails in a thread with no context
        if found.value == int(self.device):
            return False
        if status := library().cuCtxPushCurrent_v2(pointer(self.primary)):
            raise failure(status, "switching GPU")
        return True

    def leave(self) -> None:
        library().cuCtxPopCurrent_v2(byref(c_void_p()))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        switched = self.enter()
        try:
            yield
        finally:
            if switched:
                self.leave()

    def green_sms(self, stream: int) -> int:
        """The SMs of the stream's green context, or `WHOLE_GPU`. One of the contexts must be current."""
        green, doing = c_void_p(), "counting a stream's SMs"
        if self._may_be_green and (status := library_holding_gil().cuStreamGetGreenCtx(pointer(stream), byref(green))):
            raise failure(status, doing)
        if not green:
            return WHOLE_GPU
        resource = cuda.cuGreenCtxGetDevResource(green.value, cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
        return int(checked(resource, doing).sm.smCount)
