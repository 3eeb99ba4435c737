"""Fixtures that choose where kernels run, and settings for the whole run."""

import os

# Before numpy and torch load: parallelism comes from xdist.
for _name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_name] = "1"

import gc  # noqa: E402
import shutil  # noqa: E402
import tempfile  # noqa: E402

import pytest  # noqa: E402

from mxgen.targets import TARGETS, Machine  # noqa: E402

# The other targets get the same source as one of these.
DISTINCT_TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120")
GPU_TIMEOUT_SECONDS = 60


def _has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")
    if hasattr(config, "workerinput"):
        return  # an xdist worker inherits the environment
    folder = tempfile.mkdtemp(prefix="mxgen-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    os.environ["MXGEN_CACHE_DIR"] = os.environ.get("MXGEN_CACHE_DIR") or os.path.join(folder, "cache")
    os.environ["MXGEN_TUNING_FILE"] = os.path.join(folder, "tuning.json")  # never the developer's own


def pytest_collection_modifyitems(items):
    has_gpu = _has_gpu()
    for item in items:
        needs_gpu = item.get_closest_marker("gpu") is not None
        if needs_gpu and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif has_gpu and (needs_gpu or {"device", "every_device"} & set(item.fixturenames)):
            # A signal cannot interrupt a wait for a hung kernel. The thread method ends the process.
            own = item.get_closest_marker("timeout")
            seconds = own.args[0] if own and own.args else GPU_TIMEOUT_SECONDS
            item.add_marker(pytest.mark.timeout(seconds, method="thread"), append=False)


def pytest_collection_finish():
    gc.freeze()  # spares each later pass the imported libraries and the tests


@pytest.fixture
def device():
    """The torch.device on which generated kernels run: the GPU, or else the CPU with sm_90 emulated."""
    import torch

    from tests.emulator import emulated

    if _has_gpu():
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        with emulated("sm_90") as place:
            yield place


@pytest.fixture(params=DISTINCT_TARGETS)
def every_device(request):
    """Like `device`, once for each target. A GPU runs its own source and that of sm_8x; the rest is emulated."""
    import torch

    from tests.support.posing import posing_as

    target = TARGETS[request.param]
    capability = torch.cuda.get_device_capability() if _has_gpu() else (0, 0)
    if capability == target.capability:
        yield torch.device("cuda", torch.cuda.current_device())
    else:
        on_gpu = capability > target.capability and not target.tma
        sms = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count if on_gpu else 4
        with posing_as(Machine(target, sms), on_gpu=on_gpu) as place:
            yield place


@pytest.fixture
def hopper(device):
    """Like `device`, but emulated unless the GPU runs Hopper's own kernels."""
    from mxgen.ops.dispatch import device_for
    from tests.emulator import emulated

    machine = device_for(device).machine
    if machine.target.wgmma and not machine.portable:
        yield device
    else:
        with emulated("sm_90") as place:
            yield place
