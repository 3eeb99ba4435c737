"""Runs a few lines of CUDA in the emulator, to test the emulator itself."""

import functools

import numpy as np

from mxgen.plan.program import Buffer, Pointer, Program
from mxgen.plan.shared_memory import Region, SharedMemory
from mxgen.targets import TARGETS, Machine
from tests.emulator import Emulator

AWAIT = 'asm volatile("griddepcontrol.wait;");'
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


def source(body, kernel):
    return _SOURCE.format(fields=" ".join(f"{param.ctype} {param.name};" for param in kernel.params), body=body)


def program_for(arrays, target, *, threads=32, grid=1, maps=None, shared_bytes=0, **options):
    program = Program(Machine(TARGETS[target], 1))
    args = {name: pointer(name, array) for name, array in arrays.items()} | (maps or {}) | {"unused": 0}
    shared = SharedMemory.of([Region("all", shared_bytes, "anything")])
    program.launch("snippet", "", None, args, grid=grid, threads=threads, shared=shared, **options)
    return program


def run(body, arrays=None, *, target="sm_80", **options):
    """Runs `body`, in which `p.name` points to each array, `t` is the thread and `base` the first shared address."""
    arrays = arrays or {}
    program = program_for(arrays, target, **options)
    launch = Emulator(program.machine, functools.partial(source, body)).prepare(program, list(arrays))
    launch(0, [array.ctypes.data for array in arrays.values()])


def elementwise(statements, inputs):
    """The body, arrays and geometry that run each PTX statement on each row of three words in `inputs`.

    A statement reads %1, %2 and %3, and writes %0, or else the 16-bit register `h` or the 8-bit register `b`.
    It may read `h1`, the low half of %1, and `b1`, its low byte. Row i of the array `out` holds statement i's results.
    """
    body = f"{AWAIT} const u32 i = blockIdx.x * 32 + t, x = p.in[3 * i], y = p.in[3 * i + 1], z = p.in[3 * i + 2];"
    for index, statement in enumerate(statements):
        before = ".reg .b16 h, h1; .reg .b8 b, b1, b2; cvt.u16.u32 h1, %1; mov.b16 {b1, b2}, h1;"
        after = "cvt.u32.u16 %0, h;" if " h," in statement else "cvt.u32.u8 %0, b;" if " b," in statement else ""
        operands = f'"=r"(p.out[{index * len(inputs)} + i]) : "r"(x), "r"(y), "r"(z)'
        body += f'\nasm("{{ {before} {statement}; {after} }}" : {operands});'
    arrays = {"in": np.ascontiguousarray(inputs, np.uint32), "out": np.zeros((len(statements), len(inputs)), np.uint32)}
    return body, arrays, {"grid": len(inputs) // 32}
