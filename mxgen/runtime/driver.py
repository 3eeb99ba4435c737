"""The CUDA driver: starting it, asking what GPUs there are, and turning its statuses into errors."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings import driver as cuda

from mxgen.errors import DeviceError

CUDA_MAJOR = cuda.CUDA_VERSION // 1000  # of cuda-bindings and of NVRTC, whose cubins need a driver for it
_INSTALL_DRIVER = f"Install driver {525 if CUDA_MAJOR == 12 else 580} or later"

_ADVICE = {
    "CUDA_ERROR_OUT_OF_MEMORY": "The GPU is out of memory: free some, for example with torch.cuda.empty_cache().",
    "CUDA_ERROR_NO_DEVICE": "No GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES.",
    "CUDA_ERROR_NOT_INITIALIZED": "CUDA does not survive a fork after its first use: start workers with 'spawn'.",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "The driver's library and kernel module differ: reboot or reinstall it.",
}


def failure(status: int, doing: str) -> DeviceError:
    name = cuda.CUresult(status).name
    return DeviceError(f"the CUDA driver failed with {name} while {doing}. {_ADVICE.get(name, '')}".strip())


def checked(result: tuple[Any, ...], doing: str) -> Any:
    """The value of a cuda.bindings call, if it has one."""
    if int(result[0]):
        raise failure(int(result[0]), doing)
    return result[1] if len(result) > 1 else None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


@functools.cache
def start() -> int:
    """Starts the driver, and gives the CUDA version that it supports as 1000 major + 10 minor."""
    try:
        version = int(checked(cuda.cuDriverGetVersion(), "reading its version"))
    except (RuntimeError, OSError) as error:
        raise DeviceError(
            f"no NVIDIA driver was found. {_INSTALL_DRIVER}; `mxgen build` and CPU tensors work without one."
        ) from error
    if version < 1000 * CUDA_MAJOR:
        or_torch = ", or a CUDA 12 build of torch" * (version >= 12000)
        raise DeviceError(
            f"the NVIDIA driver supports CUDA {_dotted(version)}, but kernels from NVRTC {CUDA_MAJOR} need CUDA "
            f"{CUDA_MAJOR}.0. {_INSTALL_DRIVER}{or_torch}."
        )
    checked(cuda.cuInit(0), "starting")
    return version


def handle(index: int) -> Any:
    start()
    return checked(cuda.cuDeviceGet(index), f"opening GPU {index}")


def properties(index: int) -> tuple[str, tuple[int, int], int]:
    """A GPU's name, compute capability and number of SMs."""
    device, doing, attributes = handle(index), f"describing GPU {index}", cuda.CUdevice_attribute
    major, minor, sms = (
        checked(cuda.cuDeviceGetAttribute(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), device), doing)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    return checked(cuda.cuDeviceGetName(256, device), doing).split(b"\0")[0].decode(), (major, minor), sms


def describe() -> tuple[int, list[tuple[str, tuple[int, int], int]]]:
    """The driver's CUDA version and each GPU's properties."""
    version = start()
    return version, [properties(index) for index in range(checked(cuda.cuDeviceGetCount(), "counting GPUs"))]
