"""Which kernels a call ran, on a GPU or in the emulator. A right result does not show that."""

import contextlib
from dataclasses import asdict
from unittest import mock

from mxgen.ops.dispatch import PREPARED
from mxgen.ops.gemm.call import forced
from mxgen.runtime.gpu import Gpu
from tests.emulator import Emulator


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

    def one_by_one(device, plan, buffers):
        launcher_at = prepare_range(device, plan, buffers)
        return lambda m: watched(lambda *_: launcher_at(m))(device, plan.at(m))

    prepare_range = Gpu.prepare_range
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Gpu, "prepare_range", one_by_one))
        for kind in (Gpu, Emulator):
            stack.enter_context(mock.patch.object(kind, "prepare", watched(kind.prepare)))
        PREPARED.clear()
        stack.callback(PREPARED.clear)
        yield launches


@contextlib.contextmanager
def expecting(family=None, **fields):
    """Fails unless a matmul kernel runs, and all that do have this family's template and these fields of `Config`.

    Yields the list of `watching`. A kernel that only computes marked rows again does not count.
    """
    with watching() as launches:
        yield launches
    kernels = [launch.kernel for launch in launches]
    matmuls = [kernel for kernel in kernels if kernel.name.startswith(("gemm_", "gemv_"))]
    assert matmuls, f"no matmul ran, only {[kernel.name for kernel in kernels]}"
    for kernel in matmuls:
        if family:
            template = f"gemm/{family.partition('_')[0]}/kernel.cu.j2"
            assert kernel.template == template, f"{kernel.name} ran, expected {family}"
        found = {name: getattr(kernel.plan.config, name) for name in fields}
        assert found == fields, f"{kernel.name} ran, expected {fields}"


def expecting_tile(tile, family=None):
    return expecting(family, **dict(zip("mnk", tile, strict=True)))


@contextlib.contextmanager
def running(config):
    """Makes matmuls use `config`, and fails unless they do. Yields the list of `watching`."""
    fields = asdict(config)
    del fields["split_k"]  # it shows as a second kernel
    fields.pop("overlap", None)  # a call with nothing to overlap drops it
    for passes in ("decode_a", "decode_w"):  # they come before the kernel
        fields.pop(passes, None)
    with forced(config), expecting(**fields) as launches:
        yield launches
    split = any("to_partials" in launch.kernel.name for launch in launches)
    assert split == (config.split_k > 1), f"K was {'split' if split else 'not split'} under {config}"
