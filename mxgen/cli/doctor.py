"""`mxgen doctor`."""

from __future__ import annotations

import importlib.util
import platform
from collections.abc import Iterator

import mxgen
from mxgen import compiler
from mxgen.cli.common import count, finish
from mxgen.compiler import cache, nvdisasm, nvrtc, store
from mxgen.errors import CompileError, DeviceError
from mxgen.runtime import driver
from mxgen.runtime.machine import target_of
from mxgen.targets import TARGETS

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"

Findings = Iterator[tuple[str, str, str]]
"""A verdict, a subject, and what was found with what to do about it."""


def _compiler() -> Findings:
    try:
        major, minor = compiler.nvrtc_version()
        nvrtc.to_binary('extern "C" __global__ void probe() {}', TARGETS["sm_90"].arch)
        yield OK, "NVRTC", f"{major}.{minor}"
    except CompileError as error:
        yield PROBLEM, "NVRTC", str(error)
    if cache.compiling_is_off():
        yield NOTE, "NVRTC", "MXGEN_NO_COMPILE is set: a kernel that is not in the cache is an error"
    if found := nvdisasm.find_nvdisasm():
        yield OK, "nvdisasm", found
    else:
        yield NOTE, "nvdisasm", "missing; for `mxgen inspect --sass`, run: pip install nvidia-cuda-nvdisasm"


def _gpus() -> Findings:
    try:
        version, gpus = driver.describe()
    except DeviceError as error:
        is_absent = error.__cause__ is not None  # its library did not load, as on any machine with no NVIDIA GPU
        yield NOTE if is_absent else PROBLEM, "driver", str(error)
        yield NOTE, "GPU", "none usable. `mxgen build` works, and CPU tensors run the numpy reference"
        return
    yield OK, "driver", f"CUDA {version // 1000}.{version % 1000 // 10}"
    for index, (name, capability, sms) in enumerate(gpus):
        try:
            target = target_of(capability, name)
            nvrtc.require_arch(target.arch)
        except (CompileError, DeviceError) as error:
            yield PROBLEM, f"GPU {index}", str(error)
        else:
            yield OK, f"GPU {index}", f"{name}, {target.name}, {sms} SMs"
            if not target.known:
                yield NOTE, f"GPU {index}", "mxgen does not know this chip, so it uses its portable kernels there"


def _torch(has_gpu: bool) -> Findings:
    if importlib.util.find_spec("torch") is None:
        yield PROBLEM, "torch", "missing, so kernels can be built but not called. Run: pip install 'torch>=2.10'"
        return
    import torch

    if torch.__version__ < "2.10":
        yield PROBLEM, "torch", f"{torch.__version__} is too old. Run: pip install --upgrade torch"
    elif has_gpu and not torch.cuda.is_available():
        yield PROBLEM, "torch", f"{torch.__version__} cannot use the GPU. Install a build for this driver's CUDA"
    else:
        yield OK, "torch", str(torch.__version__)


def _cache() -> Findings:
    usable = sum(1 for _ in compiler.cached_binaries())
    found = f"{compiler.cache_dir()}, {count(usable, 'kernel')} that this user can use"
    unwritable = cache.KERNELS.why_unwritable() or ("" if store.size_limit() else "MXGEN_CACHE_LIMIT_MB is 0")
    refusal = cache.KERNELS.why_refused()
    if refusal:
        is_replaced = not unwritable and not cache.compiling_is_off()
        yield NOTE if is_replaced else PROBLEM, "cache", f"{found}; others are refused. {refusal}"
    elif cache.compiling_is_off() and not usable:
        yield PROBLEM, "cache", f"{found}, and MXGEN_NO_COMPILE is set. Fill it with `mxgen build`"
    elif unwritable:
        yield NOTE, "cache", found
    else:
        yield OK, "cache", found
    if unwritable:
        advice = store.WRITABLE_ADVICE if store.size_limit() else "Raise that limit."
        yield NOTE, "cache", f"cannot be written ({unwritable}), so new kernels last for one process. {advice}"


def doctor() -> None:
    """Report on NVRTC, the driver, the GPUs, torch and the cache, and say what would fix a problem."""
    findings = [(OK, "mxgen", f"{mxgen.__version__} on Python {platform.python_version()}"), *_compiler(), *_gpus()]
    has_gpu = any(verdict == OK and subject.startswith("GPU") for verdict, subject, _ in findings)
    findings += [*_torch(has_gpu), *_cache()]
    for verdict, subject, text in findings:
        print(f"{verdict:8} {subject:9} {text}")
    finish(any(verdict == PROBLEM for verdict, _, _ in findings))
