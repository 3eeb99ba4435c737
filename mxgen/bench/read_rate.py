"""A kernel that only reads, to find how fast the card's memory can be read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from mxgen.bench.operands import Entry, normal, rotation
from mxgen.bench.suites import Shape
from mxgen.errors import DeviceError
from mxgen.formats import ceil_div
from mxgen.ops import dispatch
from mxgen.plan.program import Buffer, Long, Pointer, Program
from mxgen.targets import Machine

THREADS = 256
NEEDLE = 0x7FFF7FFF  # two bf16 NaNs


@dataclass(frozen=True)
class ReadConfig:
    loads: int = 4  # of 16 bytes, all in flight at once in each thread


def plan_read(nbytes: int, machine: Machine) -> Program:
    """Reads the whole 16-byte chunks of the buffer `x`, and sets `found` if a thread's words XOR to `NEEDLE`."""
    program, config, chunks = Program(machine), ReadConfig(), nbytes // 16
    arguments: dict[str, Any] = {
        "x": Pointer(Buffer("x", nbytes), ctype="const uint4"),
        "found": Pointer(Buffer("found", 4), ctype="u32"),
        "chunks": Long(chunks),
        "needle": NEEDLE,
    }
    grid = ceil_div(chunks, THREADS * config.loads)
    program.launch("read_memory", "bench/read.cu.j2", config, arguments, grid=grid, threads=THREADS)
    return program


def enter(shape: Shape, place: torch.device) -> Entry:
    device = dispatch.device_for(place)
    if device is None:
        raise DeviceError(f"the read rate needs a GPU, got {place}")
    inputs: list[Any] = rotation(normal((shape.m, shape.k), place, 0))
    found = torch.zeros(1, dtype=torch.int32, device=place)
    run = dispatch.Runner(device, place, plan_read(inputs[0][0].nbytes, device.machine), ("x", "found"))

    def read(x: torch.Tensor) -> None:
        run(x.data_ptr(), found.data_ptr())

    return Entry([partial(read, x) for (x,) in inputs])
