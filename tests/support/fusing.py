"""Calls with epilogues, and what they must give."""

from dataclasses import dataclass, field

import numpy as np
import torch

import mxgen
from mxgen import reference
from mxgen.epilogue import parse
from mxgen.formats import E4M3, get_format
from mxgen.ops.dispatch import device_for
from mxgen.ops.storage import NUMBERS
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import candidates, fusion
from tests.support.multiplying import (
    Guarded,
    assert_exact,
    integer_bias,
    integers,
    offsets,
    placed,
    placed_in_groups,
    relaid,
    values,
)


@dataclass(frozen=True)
class Fused:
    """An epilogue whose steps are all exact on small integers. `inputs` gives each one's kind and dtype."""

    epilogue: str | None = None
    inputs: dict = field(default_factory=dict)
    interleaved: bool = False
    out_format: str | None = None
    scale_layout: str = "plain"
    derives: bool = False  # a global scale, for a format that has one
    dtype: torch.dtype = torch.bfloat16
    in_place: str | None = None  # the input that is also the output

    @property
    def gated(self):
        return self.epilogue is not None and parse(self.epilogue, self.inputs).gated


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GATE = "max(gate, -2) - 2 * up"
EXACT = {
    "activation": Fused("relu(y)"),
    "inputs": Fused("y * r + c - s", {"r": ("row", FP32), "c": ("column", FP16), "s": ("scalar", BF16)}, dtype=FP32),
    "residual": Fused("y + x", {"x": ("matrix", BF16)}),
    "two matrices": Fused("y * z - x", {"x": ("matrix", FP32), "z": ("matrix", FP16)}),
    "in place": Fused("y + c", {"c": ("matrix", FP32)}, dtype=FP32, in_place="c"),
    "halves": Fused(GATE),
    "interleaved": Fused(f"({GATE}) * c + x", {"c": ("column", BF16), "x": ("matrix", BF16)}, interleaved=True),
    "halves to fp8": Fused(GATE, out_format="fp8_1x128"),
    "interleaved to mxfp4": Fused(GATE, interleaved=True, out_format="mxfp4", scale_layout="swizzled"),
    "residual to nvfp4": Fused("y + x * r", {"x": ("matrix", BF16), "r": ("row", BF16)}, out_format="nvfp4"),
    "to mxfp6": Fused(out_format="mxfp6_e2m3"),
    "halves to fp8 by row": Fused(GATE, out_format="fp8_row"),
}


def make_inputs(fused, shape, seed=0):
    """Small integers, on the CPU."""
    random = torch.Generator().manual_seed(seed)
    shapes = {"scalar": (), "row": (*shape[:-1], 1), "column": shape[-1:], "matrix": shape}
    return {
        name: torch.randint(-4, 5, shapes[kind], generator=random).to(dtype)
        for name, (kind, dtype) in fused.inputs.items()
    }


def assert_cast_of(q, exact, fused, rows=slice(None)):
    """`q` has the bytes that the reference's cast gives for these values, padding included."""
    format = get_format(fused.out_format)
    given = np.float32(0.75) if format.scale == E4M3 and not fused.derives else None
    expected = reference.quantize(exact.astype(np.float32), format, global_scale=given)
    assert (q.format, q.scale_layout, tuple(q.shape)) == (format.name, fused.scale_layout, exact.shape)
    got_scale = q.scale.cpu().view(torch.float32 if format.scale.bits == 32 else torch.uint8).numpy()
    if fused.scale_layout == "swizzled" and rows == slice(None):
        np.testing.assert_array_equal(got_scale, reference.swizzle_scales(expected.scale).reshape(got_scale.shape))
    else:
        if fused.scale_layout == "swizzled":
            got_scale = reference.unswizzle_scales(got_scale, *expected.scale.shape[-2:])
        np.testing.assert_array_equal(got_scale[rows], expected.scale[rows])
    np.testing.assert_array_equal(q.data.cpu().view(torch.uint8).numpy()[rows], expected.data[rows])
    if format.scale == E4M3:
        np.testing.assert_array_equal(q.global_scale.cpu().numpy(), expected.global_scale)


def check_fused(device, a, w, fused, *, layout="plain", ends=None, pad=0, has_bias=True, **options):
    """Multiplies reference operands with a bias, in groups of rows if there are `ends`, and compares every bit."""
    n = w.shape[-2]
    bias = integer_bias(n) if ends is None else integer_bias(len(ends), n)
    bias *= has_bias
    if ends is None:
        product = reference.matmul(a, w, values(bias))
    else:
        product, each = np.zeros((a.shape[0], n)), reference.dequantize(a) @ reference.dequantize(w).mT
        for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
            product[start:end] = each[group, start:end] + values(bias[group])
    shape = (*product.shape[:-1], n // 2 if fused.gated else n)
    inputs, exact = make_inputs(fused, shape), product
    if fused.epilogue:
        given = {name: values(tensor) for name, tensor in inputs.items()}
        exact = reference.apply_epilogue(product, fused.epilogue, given, interleaved=fused.interleaved)
    covered = slice(None) if ends is None or ends[-1] == a.shape[0] else slice(ends[-1])

    inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
    inputs = {name: relaid(tensor, pad=pad) if pad and tensor.dim() else tensor for name, tensor in inputs.items()}
    options |= {
        "bias": bias.to(device) if has_bias else None,
        "epilogue": fused.epilogue,
        "interleaved": fused.interleaved,
    }
    if fused.out_format:
        has_global = get_format(fused.out_format).scale == E4M3 and not fused.derives
        options |= {"out_format": fused.out_format, "out_scale_layout": fused.scale_layout}
        options["out_global_scale"] = 0.75 if has_global else None
    else:
        guarded = Guarded(shape, fused.dtype, device, pad=pad)
        options["out"], untouched = guarded.out, np.full(shape, np.nan)
        if fused.in_place:
            untouched = values(guarded.out.copy_(inputs[fused.in_place]))
            inputs[fused.in_place] = guarded.out
    if ends is None:
        result = mxgen.gemm(placed(a, device, layout), placed(w, device, layout), inputs=inputs, **options)
    else:
        operands = placed_in_groups(a, device, layout, ends, 0), placed(w, device, layout)
        result = mxgen.grouped_gemm(*operands, offsets(ends, device), inputs=inputs, **options)

    if fused.out_format:
        cast = np.zeros(shape)
        cast[covered] = exact[covered]
        assert_cast_of(result, cast, fused, covered)
    else:
        untouched[covered] = exact[covered]
        assert_exact(guarded.values(), untouched, fused.dtype)


def check_integers_fused(device, a_name, w_name, m, n, k, fused, **options):
    """`n` counts the columns of the output."""
    stack = (len(options["ends"]),) if options.get("ends") else ()
    w = integers(w_name, *stack, n * (2 if fused.gated else 1), k, seed=1)
    check_fused(device, integers(a_name, m, k), w, fused, **options)


def fusing_configs(device, a_name, w_name, m, n, k, fused):
    """The candidates whose kernel does the whole epilogue, best first."""
    problem = example_problem(
        get_format(a_name),
        get_format(w_name),
        m,
        n,
        k,
        out=NUMBERS[fused.dtype],
        expression=fused.epilogue and parse(fused.epilogue, fused.inputs),
        interleaved=fused.interleaved,
        input_kinds=[kind for kind, _ in fused.inputs.values()],
        out_format=fused.out_format and get_format(fused.out_format),
        out_scale_layout=fused.scale_layout,
    )
    machine = device_for(device).machine
    return [config for config in candidates(problem, machine) if fusion(problem, machine, config)[0] == "all"]
