"""Which kernels a call ran, on a GPU or in the emulator. A right result does not show that."""

import contextlib
from dataclasses import asdict
from unittest import mock

from mxgen.ops.dispatch import PREPARED
from mxgen.ops.gemm.call import forced
from mxgen.runtime.gpu import Gpu
from tests.emulator import Emulator

_TEMPLATES = {"mma": "mma", "mma_scaled": "mma", "mma_thin": "gemv", "tcgen05": "tcgen05"}


@contextlib.contextmanager
def watching():
    """Yields a list, to which every launch is added as it runs."""
    launches = []

    def watched(prepare):
        def prepare_and_watch(device, program, *args, **kwargs):
            launcher = prepare(device, program, *args, **kwargs)

            def launch(*args):
                launches.extend(program.launches)
                return launcher(*args)

            return launch

        return prepare_and_watch

    with contextlib.ExitStack() as stack:
        for kind in (Gpu, Emulator):
            stack.enter_context(mock.patch.object(kind, "prepare", watched(kind.prepare)))
        PREPARED.clear()
        stack.callback(PREPARED.clear)
        yield launches


@contextlib.contextmanager
def expecting(family=None, **fields):
    """Fails unless a matmul kernel runs, and all that do have this family's template and these fields of `Tiling`.

    Yields the list of `watching`. A kernel that only computes marked rows again does not count.
    """
    with watching() as launches:
        yield launches
    kernels = [launch.kernel for launch in launches]
    matmuls = [k for k in kernels if hasattr(k.config, "tiling") and not getattr(k.config, "marked", None)]
    assert matmuls, f"no matmul ran, only {[kernel.name for kernel in kernels]}"
    for kernel in matmuls:
        if family:
            template = "wgmma" if family.startswith("wgmma") else _TEMPLATES[family]
            assert kernel.template == f"gemm/{template}/kernel.cu.j2", f"{kernel.name} ran, expected {family}"
        found = {name: getattr(kernel.config.tiling, name) for name in fields}
        assert found == fields, f"{kernel.name} ran, expected {fields}"


def expecting_tile(tile, family=None):
    return expecting(family, **dict(zip("mnk", tile, strict=True)))


@contextlib.contextmanager
def running(tiling):
    """Makes matmuls use `tiling`, and fails unless they do. Yields the list of `watching`."""
    fields = asdict(tiling)
    del fields["splits"]  # it shows as a second kernel
    del fields["overlaps"]  # a call with nothing to overlap drops it
    if tiling.family == "mma":
        del fields["variant"]  # it names passes that come before the kernel
    with forced(tiling), expecting(**fields) as launches:
        yield launches
    split = any(launch.kernel.template == "gemm/passes/reduce_split_k.cu.j2" for launch in launches)
    assert split == (tiling.splits > 1), f"K was {'split' if split else 'not split'} under {tiling}"
