"""Runs a few lines of CUDA in the emulator, to test the emulator itself."""

import numpy as np

from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.targets import TARGETS, Machine
from tests.emulator import Emulator

_SOURCE = """namespace snippet_source {{
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
struct alignas(64) TensorMap {{ u64 opaque[16]; }};
struct Params {{ {fields} }};
extern __shared__ __align__(1024) u8 shared[];
extern "C" __global__ void snippet(const __grid_constant__ Params p) {{
    const u32 t = threadIdx.x, base = __cvta_generic_to_shared(shared);
    {body}
}}
}}
"""
_CTYPES = {"uint8": "u8", "uint16": "u16", "uint32": "u32", "float32": "float"}


def pointer(name, array):
    return Pointer(Buffer(name, array.nbytes), ctype=_CTYPES[array.dtype.name])


def run(body, *, target="sm_80", threads=32, grid=1, cluster=1, shared_bytes=0, extra=None, **arrays):
    """Runs `body`, in which `p.name` points to each array, `t` is the thread and `base` the first shared address."""
    machine = Machine(TARGETS[target], 1)
    program = Program(machine)
    args = {name: pointer(name, array) for name, array in arrays.items()} | (extra or {"unused": 0})
    program.launch("snippet", "", None, args, grid=grid, threads=threads, shared_bytes=shared_bytes, cluster=cluster)

    def render(kernel):
        return _SOURCE.format(fields=" ".join(f"{p.ctype} {p.name};" for p in kernel.params), body=body)

    Emulator(machine, render).prepare(program, list(arrays))(0, [array.ctypes.data for array in arrays.values()])


def zeros(shape, dtype=np.uint32):
    return np.zeros(shape, dtype)
