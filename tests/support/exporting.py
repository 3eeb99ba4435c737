"""The Python side of an export: the same call on tensors, by the names of the export's buffers."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import mxgen
from mxgen.export.call import ExportedCall
from mxgen.formats import BF16, WIDE
from mxgen.op import Op
from mxgen.operand import PLANES
from mxgen.ops.qtensor import TORCH_DTYPES
from mxgen.plan.calls import call_sizes

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def exported_call(spec, shape, machine, types=(), **options):
    spec = replace(mxgen.load(spec).spec, targets=())
    types = {name: WIDE[number] for name, number in dict(types).items()}
    return ExportedCall(spec, machine, call_sizes(spec, shape), types, **options)


def planes(name, value):
    if isinstance(value, torch.Tensor):
        return {name: value}
    return {name + suffix: tensor for plane, suffix in PLANES.items() if (tensor := getattr(value, plane)) is not None}


def python_call(call, m, make):
    """The inputs by their buffers, and a function that runs the op and gives its outputs likewise.

    `make(shape, dtype)` gives a tensor.
    """
    spec, op, k = call.spec, Op(call.spec), call.sizes["K"]

    def tensor(number, *shape):
        return make(shape, TORCH_DTYPES[number])

    def operand(stored, *shape):
        if stored.format.scale is None:
            return tensor(stored.format.element, *shape)
        return mxgen.quantize(tensor(BF16, *shape), stored.format, scale_layout=stored.scale_layout)

    if spec.op == "dequantize":
        q = operand(spec.a, m, k)
        return planes("q", q), lambda: planes("out", op(q))
    if spec.op == "quantize":
        shapes = {"x": (m, k)} | ({"other": (k,) if spec.prologue == "rmsnorm" else (m, k)} if spec.prologue else {})
        given = {name: tensor(spec.inputs[0], *shape) for name, shape in shapes.items()}
        return given, lambda: planes("q", op(*given.values(), **({} if call.eps is None else {"eps": call.eps})))

    n, grouped, stack = call.sizes["N"], spec.grouping == "m", (call.groups,) * (call.groups > 1)
    rows, columns = (m,) if grouped else (*stack, m), n // 2 if spec.gated else n
    a, w = operand(spec.a, *rows, k), operand(spec.b, *stack, n, k)
    default = spec.out if spec.out.bits > 8 and not spec.quantized else BF16
    shapes = {"scalar": (1,), "row": (*rows, 1), "column": (columns,), "matrix": (*rows, columns)}
    inputs = {name: tensor(call.types.get(name, default), *shapes[kind]) for name, kind in spec.epilogue_inputs}
    options = {"bias": tensor(call.types.get("bias", default), *stack[:grouped], n)}
    if spec.out.bits == 8:
        options["out_scale"] = torch.full((1,), 3.0, device=options["bias"].device)
    ends = [m * (group + 1) // call.groups for group in range(call.groups)]
    offs = {"offs": torch.tensor(ends, dtype=torch.int32, device=options["bias"].device)} if grouped else {}
    given = planes("a", a) | planes("w", w) | offs | options
    given |= {f"input{index}": value for index, value in enumerate(inputs.values())}
    return given, lambda: planes("out", op(a, w, *offs.values(), inputs=inputs or None, **options))


def cuda_headers():
    """The folder that nvcc takes them from."""
    steps = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", "-"], capture_output=True, text=True, input="").stderr
    return Path(re.search(r'INCLUDES="-I([^"]+)"', steps)[1])
