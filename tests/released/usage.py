"""A program written against 0.1.0. The release ran it to write the fixtures, and the tests run it again.

It may use only what the release had. The pickled experts name `GatedExperts` by its path, so that must not move.
"""

import numpy as np
import torch

import mxgen

PRESETS = (
    *("fp8_tensor", "fp8_row", "fp8_1x128", "fp8_128x128"),
    *("mxfp8", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "nvfp4"),
)  # those of the release
K = 160  # ragged for groups of 64 and 128
TARGETS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121")  # those that the release knew


def normal(*shape, seed=0, dtype=torch.bfloat16):
    """From numpy's legacy generator, whose stream never changes."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).float().to(dtype)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def stored_tensors(result):
    """A tensor, or the parts of a QTensor, by name. One-byte types become bytes, which any safetensors can hold."""
    if isinstance(result, mxgen.QTensor):
        parts = {name: getattr(result, name) for name in ("data", "scale", "global_scale", "offs")}
    else:
        parts = {"output": result}
    parts = {name: part.detach().contiguous().clone() for name, part in parts.items() if part is not None}
    return {name: part.view(torch.uint8) if part.element_size() == 1 else part for name, part in parts.items()}


def describe_spec(spec):
    return {
        "name": spec.name,
        "op": spec.op,
        "operands": [[each.format.name, each.scale_layout, each.swizzled] for each in (spec.a, spec.b)],
        "targets": [target.name for target in spec.targets],
        "out": spec.out.name,
        "tiles": {target: list(tile) for target, tile in spec.tiles if target in TARGETS},
        "precision": spec.precision,
        "batch_invariant": spec.batch_invariant,
        "grouping": spec.grouping,
        "inputs": [number.name for number in spec.inputs],
        "scale_rounding": spec.scale_rounding,
        "prologue": spec.prologue,
    }


def _operand(described, *shape, seed):
    dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16}
    if described.format.name in dtypes:
        return normal(*shape, seed=seed, dtype=dtypes[described.format.name])
    return mxgen.quantize(normal(*shape, seed=seed), described.format, scale_layout=described.scale_layout)


def run_op(op):
    spec = op.spec
    if spec.op == "quantize":
        x = normal(2, K)
        more = {None: (), "rmsnorm": (normal(K, seed=1),), "swiglu": (normal(2, K, seed=1),)}[spec.prologue]
        return stored_tensors(op(x, *more))
    if spec.op == "dequantize":
        return stored_tensors(op(_operand(spec.a, 2, K, seed=0)))
    a_stack, w_stack, ends = {
        "batch": ((), (), ()),
        "m": ((), (2,), (offsets(1, 3),)),
        "n": ((2,), (), (offsets(1, 4),)),
        "k": ((), (), (offsets(128, K),)),
    }[spec.grouping]
    a, w = _operand(spec.a, *a_stack, 3, K, seed=0), _operand(spec.b, *w_stack, 4, K, seed=1)
    return stored_tensors(op(a, w, *ends, bias=normal(4, seed=2)))


def make_qtensors():
    x, stack = normal(3, K), normal(2, 2, 32)
    plain = mxgen.quantize(x, "mxfp4")
    return {
        **{format: mxgen.quantize(x, format) for format in (*PRESETS, "e2m1_e8m0_16")},
        "swizzled": mxgen.quantize(x, "nvfp4", scale_layout="swizzled"),
        "grouped_rows": mxgen.quantize(x, "mxfp8", scale_layout="swizzled", offs=offsets(1, 3)),
        "grouped_k": mxgen.quantize(x[:, :64], "mxfp4", scale_layout="swizzled", offs=offsets(32, 64), offs_axis=1),
        "global_per_matrix": mxgen.quantize(stack, "nvfp4", global_scale="per_matrix"),
        "global_per_row": mxgen.QTensor(plain.data, plain.scale, "mxfp4", global_scale=torch.full((3, 1), 0.5)),
        "odd_k": mxgen.quantize(x[:, :33], "mxfp4"),
        "slice": plain[1:, 32:96],
        "layer_weight": mxgen.nn.Linear.from_qtensor(plain).weight,
    }


def describe_qtensor(q):
    return [list(q.shape), q.format, q.scale_layout, q.k, q.offs_axis, str(q.data.dtype), str(q.scale.dtype)]


def run_qtensor(q):
    """Its values, and its product with a matrix."""
    results = {"values": mxgen.dequantize(q)}
    if q.scale_layout != "grouped":
        results["product"] = mxgen.gemm(q, normal(2, q.k, seed=1))
    elif q.offs_axis == 0:
        results["product"] = mxgen.grouped_gemm(q, normal(2, 2, q.k, seed=1), q.offs)
    else:
        results["product"] = mxgen.grouped_gemm(q, normal(2, q.k, seed=1), q.offs)
    return results


class GatedExperts(torch.nn.Module):
    """Two experts with the interface of transformers 5, so that no fixture depends on that library's classes."""

    def __init__(self, is_transposed, has_bias):
        super().__init__()
        self.is_transposed, self.has_bias = is_transposed, has_bias
        for name, (n, k) in {"gate_up_proj": (32, 16), "down_proj": (16, 16)}.items():
            shape = (2, k, n) if is_transposed else (2, n, k)
            setattr(self, name, torch.nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)))
            if has_bias:
                setattr(self, f"{name}_bias", torch.nn.Parameter(torch.zeros(2, n, dtype=torch.bfloat16)))

    def _apply_gate(self, gate_up):
        gate, up = gate_up.chunk(2, dim=-1)
        return gate.relu() * up


def _filled(layer, seed):
    for index, parameter in enumerate(layer.parameters()):
        if not parameter.is_meta:
            parameter.data = normal(*parameter.shape, seed=seed + index)
    return layer


def _linear(seed, bias=False, shape=(K, 2)):
    return _filled(torch.nn.Linear(*shape, bias, dtype=torch.bfloat16), seed)


def inference_model(seed):
    convert = mxgen.nn.convert
    layers = {format: convert(_linear(seed), format) for format in (*PRESETS, "e2m1_e8m0_16")}
    layers["activation"] = convert(_linear(seed, bias=True), "mxfp4", "mxfp8", precision="fast")
    layers["calibrated"] = convert(_linear(seed), "nvfp4", "nvfp4")
    q = layers["mxfp4"].weight
    scaled = mxgen.QTensor(q.data.clone(), q.scale.clone(), "mxfp4", global_scale=seed + 0.5)
    layers["global_scale"] = mxgen.nn.Linear.from_qtensor(scaled)
    return torch.nn.ModuleDict(layers)


def experts_model(seed):
    return torch.nn.ModuleDict(
        {
            "transposed": mxgen.nn.convert(_filled(GatedExperts(True, True), seed), "mxfp4"),
            "activation": mxgen.nn.convert(_filled(GatedExperts(False, False), seed), "nvfp4", "nvfp4"),
        }
    )


def training_model(seed):
    layers = {recipe: _linear(seed, bias=True, shape=(32, 4)) for recipe in ("mxfp8", "fp8_block", "nvfp4")}
    return torch.nn.ModuleDict({recipe: mxgen.nn.convert_for_training(each, recipe) for recipe, each in layers.items()})


MODELS = {"inference": inference_model, "experts": experts_model, "training": training_model}


def run_model(model):
    """Each layer's output, and a training layer's gradients."""
    results = {}
    for name, layer in model.items():
        if not isinstance(layer, torch.nn.Linear):
            results[name] = layer(normal(3, 16), torch.tensor([[0, 1], [1, 0], [1, 0]]), normal(3, 2, seed=1))
        elif not isinstance(layer, mxgen.nn.TrainingLinear):
            results[name] = layer(normal(3, K))
        else:
            x = normal(16, 32).requires_grad_()
            results[name] = y = layer(x)
            if layer.recipe != "nvfp4":  # its gradients round at random
                gradients = torch.autograd.grad(y, (x, layer.weight), normal(*y.shape, seed=1))
                results[f"{name}.grad_x"], results[f"{name}.grad_weight"] = gradients
    return {name: result.detach() for name, result in results.items()}


def call_every_function():
    """Reaches each operator of `torch.ops.mxgen`, with most of its options."""
    from torch.nn.functional import ScalingType, SwizzleType

    x, w, ends = normal(2, 32), normal(4, 32, seed=1), offsets(1, 2)
    stack = normal(2, 4, 32, seed=2)
    mx_a, mx_w = (mxgen.quantize(each, "mxfp8", scale_layout="swizzled", scale_rounding="rceil") for each in (x, w))
    nv_a, nv_w = (mxgen.quantize(each, "nvfp4", scale_layout="swizzled") for each in (x, w))
    nv_rows = mxgen.quantize(x, "nvfp4", scale_layout="swizzled", offs=ends, global_scale=0.25)
    nv_stack = mxgen.quantize(stack, "nvfp4", scale_layout="swizzled", global_scale="per_matrix")
    row_a, row_stack = mxgen.quantize(x, "fp8_row"), mxgen.quantize(stack, "fp8_row")
    mxgen.quantize_both(normal(16, 16), "nvfp4", seed=7, hadamard=0x1D47, square_blocks=True)
    mxgen.rmsnorm_quantize(x, normal(32), "mxfp4", eps=0.5)
    mxgen.swiglu_quantize(x, -x, "mxfp6_e2m3")
    mxgen.dequantize(nv_rows, dtype=torch.float32)
    mxgen.swizzle_scales(mxgen.unswizzle_scales(mx_a.scale, 2, 1))

    mxgen.gemm(x, nv_w, bias=normal(4), out_dtype=torch.float8_e4m3fn, out_scale=torch.tensor(0.5))
    mxgen.gemm(mx_a, mx_w, precision="fast", batch_invariant=True, tile=(128, 128, 128))
    mxgen.grouped_gemm(nv_rows, nv_stack, ends, bias=normal(2, 4))
    blocks, rows, swizzle = ScalingType.BlockWise1x32, ScalingType.RowWise, SwizzleType.SWIZZLE_32_4_4
    mxgen.scaled_mm(mx_a.data, mx_w.data.T, mx_a.scale, blocks, mx_w.scale, blocks, swizzle, swizzle)
    mxgen.scaled_grouped_mm(
        row_a.data, row_stack.data.mT, row_a.scale[:, 0], rows, row_stack.scale[..., 0], rows, offs=ends
    )
    mxgen.mx_fp8_bf16(mx_a.data, mx_w.data.T, mx_a.scale, mx_w.scale)
    mxgen.f4f4bf16(nv_a.data, nv_w.data, nv_a.scale, nv_w.scale, global_scale=nv_a.global_scale)
    mxgen.f4f4bf16_grouped_mm(
        nv_rows.data, nv_stack.data.mT, nv_rows.scale, nv_stack.scale, ends, global_scale=nv_stack.global_scale
    )
