"""Operands, guarded outputs and comparisons for the matmul tests."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch.nn.functional import ScalingType, SwizzleType

import mxgen
from mxgen import reference
from mxgen.formats import E2M1, FP32, get_format
from mxgen.ops.dispatch import device_for
from mxgen.ops.qtensor import NUMBERS, TORCH_DTYPES, QTensor, from_reference
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.select import candidates
from mxgen.reference.codes import nearest

HAS_GPU = torch.cuda.is_available()
POISON = 0xFF  # NaN in every output type, in FP8 codes and in one-byte scales
GUARD = 256
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def stored(name, values, scales=1.0, global_scale=None):
    """Exactly these element values under these scales."""
    format, values = get_format(name), np.asarray(values, np.float64)
    data = reference.pack(reference.encode(values, format.element), format.element)
    if format.scale is None:
        return reference.Quantized(data, None, format, values.shape[-1])
    scales = np.broadcast_to(scales, (*values.shape[:-2], *format.scale_shape(*values.shape[-2:])))
    scale = scales.astype(np.float32) if format.scale == FP32 else reference.encode(scales, format.scale)
    global_scale = None if global_scale is None else np.asarray(global_scale, np.float32)
    return reference.Quantized(data, scale, format, values.shape[-1], global_scale)


def integers(name, *shape, seed=0):
    """Small integers under powers of two that vary from block to block. Every kernel must multiply these exactly."""
    format, random = get_format(name), np.random.default_rng([seed, *shape])
    blocks = (*shape[:-2], *format.scale_shape(*shape[-2:]))
    exponents = random.integers(0, 3, blocks) + random.integers(-2, 3, (*blocks[:-1], 1))
    return stored(name, random.integers(-3, 4, shape), 2.0**exponents, 0.5 if name == "nvfp4" else None)


def gaussian(name, *shape, seed=0):
    """A cast of normal values whose size varies from row to row and along K."""
    format, random = get_format(name), np.random.default_rng([seed, *shape])
    exponents = random.integers(-2, 3, (*shape[:-1], shape[-1] // 16 + 1)).repeat(16, -1)[..., : shape[-1]]
    values = np.ldexp(random.standard_normal(shape), exponents).astype(np.float32)
    return stored(name, values) if format.scale is None else reference.quantize(values, format)


def with_global(q, shape, seed=0):
    return replace(q, global_scale=np.float32(2.0 ** np.random.default_rng(seed).integers(-1, 2, shape)))


def relaid(tensor, *, pad=0, offset=0, transposed=False):
    """The same values among poison: `pad` elements after each row, and `offset` before the first."""
    bits = tensor.view(_INTEGERS[tensor.element_size()])
    bits = bits.mT if transposed else bits
    shape = (*bits.shape[:-1], bits.shape[-1] + pad)
    storage = bits.new_zeros(offset + math.prod(shape)).bitwise_not_()
    view = storage[offset:].view(shape)[..., : bits.shape[-1]].copy_(bits)
    return (view.mT if transposed else view).view(tensor.dtype)


def placed(q, device, layout="plain", **strides):
    """`q` as gemm takes it. `layout` applies where the format has it, and `strides` are those of `relaid`."""
    if q.format.scale is None:
        bits = torch.from_numpy(np.frombuffer(q.data.tobytes(), np.int16).reshape(q.shape).copy())
        data = bits.to(device).view(TORCH_DTYPES[q.format.element])
        return relaid(data, **strides) if strides else data
    swizzled = layout == "swizzled" and q.format.can_swizzle
    result = from_reference(q, device, "swizzled" if swizzled else "plain")
    if strides:
        result.data = relaid(result.data, **strides)
        result.scale = relaid(result.scale, **({"offset": strides.get("offset", 0)} if swizzled else strides))
        if q.zero_point is not None:  # laid out unlike the scales
            result.zero_point = relaid(result.zero_point, pad=3, transposed=True)
    return result


def swizzled_by_group(q, ends, axis):
    """The scales of each group swizzled alone and laid end to end, with no room to spare."""
    cuts = [0, *(ends if axis == 0 else (-(-end // q.format.group_k) for end in ends))]
    parts = [q.scale[start:end] if axis == 0 else q.scale[:, start:end] for start, end in pairwise(cuts)]
    flat = np.concatenate([reference.swizzle_scales(part).ravel() for part in parts if part.size])
    return torch.from_numpy(flat).view(TORCH_DTYPES[q.format.scale])


def placed_in_groups(q, device, layout, ends, axis):
    """`placed`, for an operand that the offsets `ends` may cut along `axis`."""
    if layout == "plain" or not q.format.can_swizzle or len(q.shape) == 3:
        return placed(q, device, layout)
    plain = placed(q, device)
    scale = swizzled_by_group(q, ends, axis).to(device)
    result = QTensor._wrap(plain.data, scale, plain.format, plain.global_scale, "grouped", q.k)
    result.offs, result.offs_axis = offsets(ends, device), axis
    return result


def offsets(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


class Guarded:
    """A poisoned output with poison all around it, and `pad` elements of poison after each row."""

    def __init__(self, shape, dtype, device, *, pad=0, offset=0):
        self._wide, self._columns = (*shape[:-1], shape[-1] + pad), shape[-1]
        self._start = GUARD + offset * dtype.itemsize
        self._end = self._start + math.prod(self._wide) * dtype.itemsize
        self._bytes = torch.full((self._end + GUARD,), POISON, dtype=torch.uint8, device=device)
        self.out = self._inside(self._bytes, dtype)

    def _inside(self, storage, dtype):
        return storage[self._start : self._end].view(dtype).view(self._wide)[..., : self._columns]

    def values(self):
        """The output as float64, once nothing else is seen to have changed."""
        storage = self._bytes.cpu().clone()
        inside = self._inside(storage, self.out.dtype)
        found = values(inside)
        inside.view(torch.uint8).fill_(POISON)
        assert (storage == POISON).all(), "bytes outside the output were written"
        return found


def values(tensor):
    return tensor.detach().cpu().to(torch.float64, copy=True).numpy()


def same_bits(left, right):
    def bits(tensor):
        return tensor.view(_INTEGERS[tensor.element_size()])

    return left.dtype == right.dtype and torch.equal(bits(left), bits(right))


def integer_bias(*shape, dtype=torch.bfloat16):
    return (torch.arange(math.prod(shape)) * 7 % 17 - 8).to(dtype).view(shape)


def assert_exact(got, exact, dtype=torch.float32):
    """`got` is `exact` rounded once. NaN in `exact` stands for an output that must keep its poison."""
    got = values(got) if isinstance(got, torch.Tensor) else got
    np.testing.assert_array_equal(got, nearest(exact, NUMBERS[dtype]), strict=True)


def assert_within_bound(got, a, w, bias=None, *, dtype=torch.float32, precision="exact"):
    got = values(got) if isinstance(got, torch.Tensor) else got
    fault = reference.check_matmul(got, a, w, bias, out=NUMBERS[dtype], precision=precision)
    assert fault is None, fault


def multiply(device, a, w, *, layout="plain", dtype=torch.float32, bias=None, strides=None, **options):
    """gemm into a guarded output, whose rows get the padding and offset of the operands'."""
    strides = strides or {}
    spacing = {key: strides[key] for key in ("pad", "offset") if key in strides}
    guarded = Guarded((*a.shape[:-1], w.shape[-2]), dtype, device, **spacing)
    operands = placed(a, device, layout, **strides), placed(w, device, layout, **strides)
    mxgen.gemm(*operands, bias=None if bias is None else bias.to(device), out=guarded.out, **options)
    return guarded.values()


def check_integers(device, a_name, w_name, m, n, k, *, dtype=torch.float32, **options):
    a, w, bias = integers(a_name, m, k), integers(w_name, n, k, seed=1), integer_bias(n)
    got = multiply(device, a, w, dtype=dtype, bias=bias, **options)
    assert_exact(got, reference.matmul(a, w, values(bias)), dtype)


def check_gaussian(device, a_name, w_name, m, n, k, *, dtype=torch.float32, precision="exact", **options):
    a, w = gaussian(a_name, m, k), gaussian(w_name, n, k, seed=1)
    got = multiply(device, a, w, dtype=dtype, precision=precision, **options)
    assert_within_bound(got, a, w, dtype=dtype, precision=precision)


def configs(device, a_name, w_name, m, n, k, *, layout="plain", dtype=torch.float32, **options):
    """Every config that the planner would weigh for this call, best first."""
    a, w = get_format(a_name), get_format(w_name)
    swizzles = {f"{side}_layout": layout if f.can_swizzle else "plain" for side, f in (("a", a), ("w", w))}
    problem = example_problem(a, w, m, n, k, out=NUMBERS[dtype], **swizzles, **options)
    return candidates(problem, device_for(device).machine)


def one_config_per_family(device, a_name, w_name, **options):
    """The families that serve this recipe at any size, each with an unsplit config for each way of decoding."""
    found = {}
    for m in (16, 4096, 4):
        for config in configs(device, a_name, w_name, m, 4096, 4096, **options):
            found.setdefault((config.family, "mma_sync" in config.options), replace(config, split_k=1))
    return list(found.values())


_RECIPES = {
    "tensor": ScalingType.TensorWise,
    "row": ScalingType.RowWise,
    "16": ScalingType.BlockWise1x16,
    "32": ScalingType.BlockWise1x32,
    "128": ScalingType.BlockWise1x128,
    "128x128": ScalingType.BlockWise128x128,
}


def torch_arguments(a, w, device, layout="swizzled"):
    """The first eight arguments of F.scaled_mm, in the shapes and strides that it demands on CUDA."""
    sides = []
    for q, is_b in ((a, False), (w, True)):
        t, group = placed(q, device, layout), q.format.group
        data = t.data.view(torch.float4_e2m1fn_x2) if q.format.element == E2M1 else t.data
        scale, recipe = t.scale, _RECIPES[group]
        swizzle = SwizzleType.SWIZZLE_32_4_4 if t.scale_layout == "swizzled" else None
        if group == "row" and is_b:
            scale = scale.view(1, -1)
        elif group == "128":
            scale = scale.mT.contiguous().mT
        elif group == "128x128":
            scale = torch.nn.functional.pad(scale, (0, -scale.shape[-1] % 4), value=math.nan).mT
        if t.global_scale is not None:
            scale, recipe = [scale, t.global_scale], [recipe, ScalingType.TensorWise]
            swizzle = [swizzle or SwizzleType.NO_SWIZZLE, SwizzleType.NO_SWIZZLE]
        sides.append((data.mT if is_b else data, scale, recipe, swizzle))
    (mat_a, *scales_a, swizzle_a), (mat_b, *scales_b, swizzle_b) = sides
    return mat_a, mat_b, *scales_a, *scales_b, swizzle_a, swizzle_b


RECIPES = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_row", "fp8_row"),
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_128x128", "fp8_1x128"),
    ("fp8_1x128", "fp8_1x128"),
    ("mxfp8", "mxfp8"),
    ("mxfp8_e5m2", "mxfp8"),
    ("mxfp6_e2m3", "mxfp6_e3m2"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
    ("mxfp8", "mxfp4"),
    ("bf16", "mxfp4"),
    ("bf16", "nvfp4"),
    ("bf16", "mxfp8"),
    ("bf16", "fp8_128x128"),
    ("fp16", "mxfp4"),
    ("fp16", "nvfp4"),
]
UNUSUAL_RECIPES = [
    ("e5m2_fp32_row", "fp8_tensor"),
    ("fp8_128x128", "fp8_128x128"),
    ("fp8_row", "mxfp4"),
    ("fp8_1x128", "mxfp4"),
    ("e2m1_e8m0_16", "e2m1_e8m0_64"),
    ("e4m3_e8m0_128", "e4m3_e8m0_128x128"),
    ("e2m3_fp32_32", "e3m2_e4m3_row"),
    ("e4m3_e4m3_16", "e2m1_fp32_tensor"),
    ("e4m3_fp32_32", "e5m2_fp32_64"),
    ("nvfp4", "bf16"),
    ("bf16", "mxfp6_e3m2"),
    ("fp16", "fp8_row"),
    ("fp16", "mxfp8_e5m2"),
    ("fp16", "bf16"),
    ("bf16", "bf16"),
]
