"""The epilogue of a soaked call: its inputs, and the bits that it must give.

An activation's last bits are the GPU's own, but every kernel gives the same ones for the same product. So the passes
that follow a matmul, which have no pipeline to race in, make them from the exact product.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from mxgen.errors import DeviceError
from mxgen.formats import FP32, round_up
from mxgen.ops.dispatch import Runner, device_for, pointer_to
from mxgen.ops.storage import TORCH_DTYPES
from mxgen.plan.gemm.passes.finish import add_later_passes
from mxgen.plan.gemm.problem import Input, Output, Problem
from mxgen.plan.program import NULL, Pointer, Program


def input_tensors(problem: Problem, shape: tuple[int, ...], place: torch.device, seed: int) -> list[Tensor]:
    """Small integers, laid out as `problem` says, for a result of `shape`."""
    random = torch.Generator(place).manual_seed(seed)

    def made(given: Input) -> Tensor:
        view, size = given.view, given.number.bits // 8
        count = (view.pointer.offset + view.pointer.reach) // size
        storage = torch.randint(-4, 5, (count,), generator=random, device=place, dtype=TORCH_DTYPES[given.number])
        sizes = {"scalar": (), "row": (*shape[:-1], 1), "column": shape[-1:], "matrix": shape}[given.kind]
        strides = (view.batch_stride, view.row_stride, 1)[3 - len(sizes) :]
        return storage.as_strided(sizes, strides, view.pointer.offset // size)

    return [made(given) for given in problem.inputs]


def call_options(problem: Problem, place: torch.device) -> dict[str, Any]:
    """The keywords of `gemm` for all but the inputs."""
    options: dict[str, Any] = {}
    if problem.expression is not None:
        options |= {"epilogue": problem.expression.text, "interleaved": problem.interleaved}
    if result := problem.quantized:
        options |= {"out_format": result.matrix.format.name, "out_scale_layout": result.matrix.scale_layout}
        if result.matrix.global_scale.pointer and not result.derive:
            options["out_global_scale"] = torch.full((), 2.0, device=place)
    return options


def expected_bytes(problem: Problem, product: Tensor, inputs: list[Tensor], options: dict[str, Any]) -> list[Tensor]:
    """Those of each plane of the result."""
    place = product.device
    if (device := device_for(place)) is None:
        raise DeviceError(f"soaking an epilogue needs a GPU, got {place}")
    stride = round_up(problem.n, 4)
    given = {"values": torch.nn.functional.pad(product, (0, stride - problem.n))}
    given |= {f"input{index}": tensor for index, tensor in enumerate(inputs)}
    scales = {"out_global": options.get("out_global_scale"), "out_divisor": options.get("out_scale")}
    given |= {name: tensor for name, tensor in scales.items() if tensor is not None}

    # The groups cover the whole product, so the passes need no offsets. Each input gets a buffer of its own.
    own = (
        replace(each, view=replace(each.view, pointer=pointer_to(f"input{index}", inputs[index])))
        for index, each in enumerate(problem.inputs)
    )
    whole = replace(problem, grouping="batch", groups=problem.out_matrices, offsets=NULL, inputs=tuple(own))
    whole = replace(whole, out_divisor=pointer_to("out_divisor", given.get("out_divisor")))
    program, values = Program(device.machine), Output(FP32, pointer_to("values", given["values"]), stride)
    add_later_passes(program, whole, "bias", 1, values)

    planes: list[Pointer] = [problem.out.data]
    if result := problem.quantized:
        planes = [view.pointer for view in result.matrix.planes().values()][: 3 if result.derive else 2]
    buffers = [plane.buffer for plane in planes if plane.buffer]
    made = {buffer.name: torch.empty(buffer.nbytes, dtype=torch.uint8, device=place) for buffer in buffers}
    Runner(device, place, program, [*given, *made])(*(each.data_ptr() for each in (given | made).values()))
    return list(made.values())
