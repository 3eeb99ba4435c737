"""A program: the launches that serve one call, with symbolic addresses.

One mapping of arguments gives both a kernel's `Params` struct and the bytes that the host packs, so the two
cannot drift.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from mxgen.errors import ArgumentError
from mxgen.formats import round_up
from mxgen.plan.shared_memory import NO_SHARED_MEMORY, SharedMemory
from mxgen.targets import Machine, Target

WORKSPACE = "workspace"
SCRATCH_ALIGN = 128
INT_MAX = 2**31 - 1
MAX_GRID = 65535  # along y and z


@dataclass(frozen=True)
class Buffer:
    """Memory that the caller supplies: `nbytes` are reachable from an address that is a multiple of `align`."""

    name: str
    nbytes: int
    align: int = 16


@dataclass(frozen=True)
class Pointer:
    """An address inside a buffer, or null. `ctype` is what the kernel sees it point to."""

    buffer: Buffer | None = None
    offset: int = 0
    ctype: str = "const u8"

    def __bool__(self) -> bool:
        return self.buffer is not None

    def __add__(self, offset: int) -> Pointer:
        return replace(self, offset=self.offset + offset)

    @property
    def reach(self) -> int:
        """The bytes from here to the end of the buffer."""
        return self.buffer.nbytes - self.offset if self.buffer else 0

    def grown(self, nbytes: int) -> Pointer:
        """The same place in a buffer that is so much longer."""
        if self.buffer is None:
            return self
        return Pointer(
            Buffer(self.buffer.name, self.buffer.nbytes + nbytes, self.buffer.align), self.offset, self.ctype
        )

    def to(self, ctype: str) -> Pointer:
        return replace(self, ctype=ctype)

    def aligned(self, align: int, *strides: int) -> bool:
        """Whether this address, moved by any number of the byte `strides`, is a multiple of `align`."""
        return self.buffer is not None and not any(n % align for n in (self.buffer.align, self.offset, *strides))


NULL = Pointer()


@dataclass(frozen=True)
class Long:
    """A 64-bit integer argument. A plain `int` is passed in 32 bits and a `float` as fp32."""

    value: int


class Constant(int):
    """An `int` argument that is compiled in, as a static member of `Params`. The kernel's name ends with it."""


class DerivedConstant(Constant):
    """One that the others and the plan decide, so that the name goes without it."""


@dataclass(frozen=True)
class TensorMap:
    """A tiled TMA descriptor. Axes run innermost first; `strides` are bytes, for every axis but the first.

    `dtype` is u8, u16, u32, or u4_padded or u6_padded for the types that put 16 elements in a 16-byte slot.
    Reads out of bounds give zeros. A null `base` makes a descriptor that the kernel must not use.
    """

    base: Pointer
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle: int = 0  # bytes: 0, 32, 64 or 128

    @property
    def span(self) -> int:
        """The bytes from the first element to the end of the last."""
        bits = int(self.dtype.removeprefix("u").removesuffix("_padded"))
        outer = sum((size - 1) * stride for size, stride in zip(self.shape[1:], self.strides, strict=True))
        return outer + self.shape[0] * bits // 8


Argument = int | float | Long | Pointer | TensorMap


@dataclass(frozen=True)
class Param:
    name: str
    ctype: str
    offset: int


@dataclass(frozen=True)
class Kernel:
    """Everything that decides a kernel's source. Its template sees `plan`, `target` and the kernel itself."""

    name: str
    template: str
    target: Target
    plan: Hashable
    params: tuple[Param, ...]
    params_bytes: int
    threads: int
    shared: SharedMemory = NO_SHARED_MEMORY
    cluster: int = 1  # blocks along x
    dependent_launch: bool = False  # it may start before the kernel ahead of it ends, and lets the next one do so
    constants: tuple[tuple[str, int], ...] = ()

    @property
    def shared_bytes(self) -> int:
        return self.shared.nbytes


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    args: tuple[Argument, ...]

    def bound(self) -> Iterator[tuple[Param, Argument]]:
        return zip(self.kernel.params, self.args, strict=True)

    def constant_bytes(self) -> bytearray:
        """The `Params` struct with its numbers filled in, and its pointers and tensor maps zero."""
        packed = bytearray(self.kernel.params_bytes)
        for param, value in self.bound():
            if isinstance(value, Long):
                struct.pack_into("<q", packed, param.offset, value.value)
            elif isinstance(value, int | float):
                struct.pack_into("<f" if isinstance(value, float) else "<i", packed, param.offset, value)
        return packed


def _describe(name: str, value: Argument) -> tuple[str, int]:
    """An argument's C type and size."""
    if isinstance(value, TensorMap):
        return "TensorMap", 128
    if isinstance(value, Pointer):
        return f"{value.ctype}*", 8
    if isinstance(value, Long):
        return "i64", 8
    if isinstance(value, float):
        return "float", 4
    if abs(value) > INT_MAX:
        raise ArgumentError(f"{name}: got {value}, expected at most {INT_MAX}")
    return "int", 4


@dataclass
class Program:
    """Launches in stream order, and the bytes of the `workspace` buffer that they need. Planners append to it."""

    machine: Machine
    launches: list[Launch] = field(default_factory=list)
    workspace_bytes: int = 0

    def scratch(self, nbytes: int) -> Pointer:
        """Uninitialised memory that lasts for the call. It has an address even if it is empty."""
        offset = round_up(self.workspace_bytes, SCRATCH_ALIGN)
        self.workspace_bytes = offset + max(nbytes, 1)
        return Pointer(Buffer(WORKSPACE, self.workspace_bytes, SCRATCH_ALIGN), offset)

    def launch(
        self,
        name: str,
        template: str,
        plan: Hashable,
        args: Mapping[str, Argument],
        *,
        grid: int | tuple[int, int, int],
        threads: int,
        shared: SharedMemory = NO_SHARED_MEMORY,
        cluster: int = 1,
    ) -> None:
        """Appends a launch. `name` is a C identifier that differs whenever `plan` does."""
        constants = {key: value for key, value in args.items() if isinstance(value, Constant)}
        name += "".join(f"_{key}{value}" for key, value in constants.items() if not isinstance(value, DerivedConstant))
        passed = (item for item in args.items() if item[0] not in constants)
        ordered = sorted(passed, key=lambda item: not isinstance(item[1], TensorMap))
        params, end, widest = [], 0, 4
        for key, value in ordered:
            ctype, size = _describe(key, value)
            align = min(size, 64)
            params.append(Param(key, ctype, round_up(end, align)))
            end, widest = params[-1].offset + size, max(widest, align)
        target, nbytes = self.machine.target, round_up(end, widest)
        early = target.dependent_launch and self.machine.dependent_launch
        fixed = tuple((key, int(value)) for key, value in constants.items())
        kernel = Kernel(name, template, target, plan, tuple(params), nbytes, threads, shared, cluster, early, fixed)
        blocks = grid if isinstance(grid, tuple) else (grid, 1, 1)
        self.launches.append(Launch(kernel, blocks, tuple(value for _, value in ordered)))

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(launch.kernel for launch in self.launches))

    def pointers(self) -> Iterator[tuple[Buffer, str]]:
        """The buffer and the C type of each that is not null, the bases of tensor maps included."""
        for launch in self.launches:
            for value in launch.args:
                pointer = value.base if isinstance(value, TensorMap) else value
                if isinstance(pointer, Pointer) and pointer.buffer:
                    yield pointer.buffer, pointer.ctype

    @property
    def buffers(self) -> dict[str, Buffer]:
        """By name, each with the most bytes and the widest alignment that any launch counts on."""
        used: dict[str, Buffer] = {}
        for new, _ in self.pointers():
            old = used.get(new.name, new)
            nbytes = self.workspace_bytes if new.name == WORKSPACE else max(old.nbytes, new.nbytes)
            used[new.name] = Buffer(new.name, nbytes, max(old.align, new.align))
        return used
