"""What is particular to the mma.sync families: each route, config and load path, and their machine code."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from mxgen import reference
from mxgen.codegen import render
from mxgen.compiler import compile_source, disassemble
from mxgen.errors import ArgumentError
from mxgen.formats import E8M0, FP32, PRESETS, all_formats, get_format
from mxgen.ops.gemm import gemm, grouped_gemm
from mxgen.ops.qtensor import TORCH_DTYPES, from_reference
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.mma.family import MMA, MMA_SCALED, MmaConfig
from mxgen.plan.gemm.select import candidates, plan_gemm
from mxgen.targets import TARGETS, Machine
from tests.emulator import emulated
from tests.support.posing import posing_as
from tests.support.watching import running

NARROW = MmaConfig("mma", 16, 32, 128)


def portable(target):
    """The portable kernels of `target`: on a Hopper GPU if there is one that can run them, else emulated."""
    on_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0) >= TARGETS[target].capability
    return posing_as(Machine(TARGETS[target], 4, portable=True), on_gpu=on_gpu)


def operand(name, *shape, seed=0):
    """Random codes under scales that all differ. FP8 codes are small integers, which even 13-bit sums keep."""
    format, random = get_format(name), np.random.default_rng([seed, *shape])
    element = format.element
    values = random.integers(-4, 5, shape) if element.bits == 8 else random.normal(0, 2, shape)
    data = reference.pack(reference.encode(values.astype(np.float32), element), element)
    if format.scale is None:
        return reference.Quantized(data, None, format, shape[-1])
    scales = (*shape[:-2], *format.scale_shape(*shape[-2:]))
    if format.scale == FP32:
        scale = random.uniform(0.25, 4, scales).astype(np.float32)
    else:
        scale = random.integers(*((123, 131) if format.scale == E8M0 else (0x28, 0x48)), scales).astype(np.uint8)
    return reference.Quantized(data, scale, format, shape[-1])


def tensor(q, place, layout="plain"):
    if q.format.scale is None:
        return torch.tensor(q.data.view(np.int16), device=place).view(TORCH_DTYPES[q.format.element])
    return from_reference(q, place, layout if q.format.can_swizzle else "plain")


def assert_product(got, a, w, bias=None, precision="exact"):
    assert reference.check_matmul(got.cpu().numpy(), a, w, bias, out=FP32, precision=precision) is None


def check(place, config, a, w, layout="plain", precision="exact"):
    bias = torch.linspace(0, 8, w.shape[-2])
    operands = tensor(a, place, layout), tensor(w, place, layout)
    with running(config):
        got = gemm(*operands, bias=bias.to(place), out_dtype=torch.float32, precision=precision)
    assert_product(got, a, w, bias.numpy(), precision)
    return got


@pytest.mark.parametrize(
    ("target", "a", "w", "layout", "k"),
    [
        ("sm_80", "bf16", "bf16", "plain", 328),
        ("sm_80", "mxfp8", "mxfp4", "swizzled", 416),
        ("sm_80", "mxfp6_e2m3", "mxfp8_e5m2", "plain", 320),
        ("sm_80", "fp16", "nvfp4", "plain", 320),
        ("sm_80", "fp16", "mxfp4", "plain", 384),
        ("sm_80", "fp16", "bf16", "plain", 200),
        ("sm_80", "e3m2_fp32_16", "e2m1_fp32_64", "plain", 320),
        ("sm_80", "bf16", "e4m3_e4m3_128", "swizzled", 656),
        ("sm_89", "fp8_1x128", "fp8_128x128", "plain", 400),
        ("sm_89", "e5m2_fp32_row", "fp8_tensor", "plain", 400),
        ("sm_89", "e4m3_fp32_32", "e5m2_e8m0_128", "plain", 1024),
        ("sm_90", "fp8_row", "e2m1_e8m0_16", "plain", 320),
    ],
)
def test_portable_routes(target, a, w, layout, k):
    with portable(target) as place:
        check(place, NARROW, operand(a, 19, k), operand(w, 139, k), layout)


@pytest.mark.parametrize(
    ("a", "w", "layout"),
    [
        ("mxfp8", "mxfp8_e5m2", "swizzled"),
        ("mxfp4", "mxfp4", "plain"),
        ("nvfp4", "nvfp4", "swizzled"),
        ("mxfp8", "mxfp4", "plain"),
        ("mxfp6_e2m3", "mxfp6_e3m2", "plain"),
        ("fp8_row", "fp8_tensor", "plain"),
        ("fp8_1x128", "e2m1_e8m0_64", "swizzled"),
    ],
)
def test_block_scaled_routes(a, w, layout):
    with emulated("sm_120") as place:
        check(place, MmaConfig("mma_scaled", 32, 64, 128), operand(a, 35, 320), operand(w, 139, 320), layout)


def test_fp8_sums_move_to_fp32_unless_told_not_to():
    row = np.ones((1, 4096), np.float32)
    row[0, 0] = 256
    format = PRESETS["fp8_tensor"]
    q = reference.Quantized(reference.encode(row, format.element), np.ones((1, 1), np.float32), format, 4096)
    with emulated("sm_89") as place:
        assert 69631 - 128 <= check(place, NARROW, q, q).item() <= 69631
        assert check(place, NARROW, q, q, precision="fast_accum").item() < 69000


@pytest.mark.parametrize(("target", "name"), [("sm_90", "mxfp4"), ("sm_120", "mxfp8")])
def test_default_configs_are_right_and_give_the_same_bits(target, name):
    a, w = operand(name, 133, 352), operand(name, 261, 352)
    format, machine = get_format(name), Machine(TARGETS[target], 4, portable=not TARGETS[target].scaled_mma)
    problem = example_problem(format, format, 4096, 4096, 4096)
    invariant = candidates(replace(problem, batch_invariant=True), machine)
    others = {replace(config, split_k=1) for config in candidates(problem, machine)} - set(invariant)
    assert invariant[0].family == (MMA if machine.portable else MMA_SCALED).name
    with portable(target) if machine.portable else emulated(target) as place:
        first, *rest = (check(place, config, a, w) for config in invariant)
        assert len(rest) >= 2 and all(torch.equal(first, other) for other in rest)
        for config in others:
            check(place, config, a, w)


@pytest.mark.parametrize(("k", "splits"), [(0, 1), (2, 1), (330, 1), (330, 3), (640, 2)])
def test_unaligned_rows_and_split_k(k, splits):
    with portable("sm_80") as place:
        check(place, replace(NARROW, split_k=splits), operand("fp16", 3, k), operand("mxfp4", 37, k))


def test_a_tile_that_is_no_power_of_two():
    with portable("sm_80") as place:
        check(place, MmaConfig("mma", 48, 96, 32), operand("bf16", 50, 160), operand("nvfp4", 100, 160))


def test_every_scale_code_is_exact():
    for name in ("mxfp4", "nvfp4"):
        w = operand(name, 256, 32)
        w.scale[:] = np.arange(256, dtype=np.uint8)[:, None]
        with portable("sm_80") as place:
            check(place, NARROW, operand("bf16", 2, 32), w)


def test_two_terms_keep_infinities():
    a, w = operand("fp16", 3, 32), operand("bf16", 5, 32)
    a.data.view(np.uint16)[0, :] = 0x3C00  # 1, which has no second term
    a.data.view(np.uint16)[1, 7] = 0xFC00
    w.data.view(np.uint16)[2, 4] = 0x7F80
    with portable("sm_80") as place:
        assert check(place, NARROW, a, w)[0, 2] == np.inf


def test_groups_along_k_may_start_off_16_bytes():
    ends = [48, 48, 352, 384]
    a, w = operand("nvfp4", 18, 384), operand("nvfp4", 35, 384)
    with portable("sm_90") as place, running(NARROW):
        offs = torch.tensor(ends, dtype=torch.int32, device=place)
        got = grouped_gemm(tensor(a, place), tensor(w, place), offs, out_dtype=torch.float32)
    for result, begin, end in zip(got, [0, *ends], ends, strict=False):
        cut = (
            replace(q, data=q.data[:, begin // 2 : end // 2], scale=q.scale[:, begin // 16 : end // 16], k=end - begin)
            for q in (a, w)
        )
        assert_product(result, *cut)


def test_every_format_has_configs_that_fit():
    formats = list(dict.fromkeys(all_formats().values()))
    partners = [get_format(name) for name in ("bf16", "fp16", "mxfp6_e2m3", "fp8_1x128")]
    machine, served = Machine(TARGETS["sm_120"], 4), set()
    for a, w in [(x, x) for x in formats] + [(partners[i % 4], x) for i, x in enumerate(formats)]:
        problem = example_problem(a, w, 1, 1, 256)
        for family in (MMA, MMA_SCALED):
            if family.serves(problem, machine):
                reasons = [family.misfit(problem, machine, t) for t in family.configs(problem, machine, False)]
                assert reasons[:2] == [None, None], (a.name, w.name)
                served.add(family)
    assert served == {MMA, MMA_SCALED}


@pytest.mark.parametrize(
    ("tile", "reason"),
    [((24, 128, 128), "multiples of 16"), ((64, 64, 96), "power of two"), ((256, 256, 128), "registers")],
)
def test_a_tile_that_cannot_be_built_is_refused(tile, reason):
    problem = example_problem(PRESETS["mxfp8"], PRESETS["mxfp8"], 64, 64, 64, tile=tile)
    with pytest.raises(ArgumentError, match=reason):
        plan_gemm(problem, Machine(TARGETS["sm_86"], 4))


@pytest.mark.parametrize(
    ("target", "a", "w", "opcode"),
    [
        ("sm_80", "mxfp8", "mxfp8", r"HMMA\.16816\.F32\.BF16"),
        ("sm_86", "fp16", "nvfp4", r"HMMA\.16816\.F32 "),
        ("sm_89", "fp8_1x128", "fp8_128x128", r"QMMA\.16832\.F32\.E4M3\.E4M3"),
        ("sm_90", "fp8_1x128", "fp8_1x128", r"HMMA\.16816\.F32 "),
        ("sm_100", "bf16", "mxfp6_e3m2", r"HMMA\.16816\.F32\.BF16"),
        ("sm_120", "mxfp8", "mxfp4", r"QMMA\.SF\.16832\.F32\.E2M1\.E4M3\.E8"),
        ("sm_120", "mxfp4", "mxfp4", r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.E8"),
        ("sm_120", "fp8_row", "fp8_row", r"QMMA\.SF\.16832\.F32\.E4M3\.E4M3\.E8"),
        ("sm_121", "nvfp4", "nvfp4", r"OMMA\.SF\.16864\.F32\.E2M1\.E2M1\.UE4M3\.4X"),
    ],
)
def test_the_largest_config_uses_the_tensor_cores_and_does_not_spill(target, a, w, opcode):
    machine = Machine(TARGETS[target], 100, portable=not TARGETS[target].scaled_mma)
    problem = example_problem(get_format(a), get_format(w), 8192, 8192, 8192)
    config = max(candidates(problem, machine), key=lambda t: (t.m * t.n, not t.options.keys() - {"split_k"}))
    kernel = plan_gemm(problem, machine, replace(config, split_k=1)).kernels[-1]
    binary = compile_source(render(kernel), machine.target.arch)
    code = disassemble(binary.cubin)
    assert re.search(opcode, code) and "LDGSTS" in code
    assert (binary.spill_bytes, binary.stack_bytes) == (0, 0)
