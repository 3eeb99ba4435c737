"""Grouped matmuls in all four layouts, on generated kernels and on the CPU path."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import ScalingType, SwizzleType

import mxgen
from mxgen import reference
from mxgen.ops.gemm.call import forced
from mxgen.ops.qtensor import to_reference
from tests.support.multiplying import (
    HAS_GPU,
    Guarded,
    assert_exact,
    assert_within_bound,
    configs,
    gaussian,
    integer_bias,
    integers,
    offsets,
    one_config_per_family,
    placed,
    placed_in_groups,
    same_bits,
    values,
    with_global,
)
from tests.support.watching import expecting, running

SWIZZLED = SwizzleType.SWIZZLE_32_4_4
ENDS = {"m": [0, 3, 3, 140, 157], "n": [0, 3, 3, 140, 157], "k": [128, 128, 384, 416]}


@pytest.fixture(params=["kernels", "reference"])
def place(request):
    return request.getfixturevalue("device") if request.param == "kernels" else torch.device("cpu")


def operands(a, w, grouping, ends, k=160):
    """Where rows are cut, the last three belong to no group."""
    g, cut = len(ends), ends[-1] + 3
    shapes = {"m": ((cut, k), (g, 72, k)), "n": ((g, 21, k), (cut, k)), "k": ((21, ends[-1]), (139, ends[-1]))}
    return integers(a, *shapes[grouping][0]), integers(w, *shapes[grouping][1], seed=1)


def expected(a, w, grouping, ends, bias=None):
    left, right = reference.dequantize(a), reference.dequantize(w)
    shape = (len(ends), a.shape[-2], w.shape[-2])
    bias = np.broadcast_to(0.0 if bias is None else values(bias), (shape[0], shape[2]))
    result = np.full(shape if grouping == "k" else shape[1:], np.nan)
    for g, cut in enumerate(slice(*pair) for pair in pairwise([0, *ends])):
        if grouping == "m":
            result[cut] = left[cut] @ right[g].T + bias[g]
        elif grouping == "n":
            result[:, cut] = left[g] @ right[cut].T + bias[g, cut]
        else:
            result[g] = left[:, cut] @ right[:, cut].T + bias[g]
    return result


def check(place, a_name, w_name, grouping, layout="plain", ends=None, k=160):
    ends = ends or ENDS[grouping]
    a, w = operands(a_name, w_name, grouping, ends, k)
    if grouping == "m":
        w = with_global(w, len(ends))
    bias = integer_bias(w.shape[-2]) if grouping == "n" else integer_bias(len(ends), w.shape[-2])
    exact = expected(a, w, grouping, ends, bias)
    guarded = Guarded(exact.shape, torch.float32, place)
    sides = (placed_in_groups(q, place, layout, ends, int(grouping == "k")) for q in (a, w))
    mxgen.grouped_gemm(*sides, offsets(ends, place), bias=bias.to(place), out=guarded.out)
    assert_exact(guarded.values(), exact)


CASES = [
    ("fp8_row", "fp8_row", "plain"),
    ("fp8_1x128", "fp8_128x128", "plain"),
    ("mxfp8", "mxfp8", "swizzled"),
    ("mxfp4", "mxfp4", "swizzled"),
    ("nvfp4", "nvfp4", "plain"),
    ("bf16", "mxfp4", "plain"),
]
MORE_CASES = [
    ("fp8_tensor", "fp8_tensor", "plain"),
    ("fp8_128x128", "fp8_1x128", "plain"),
    ("mxfp6_e2m3", "mxfp6_e3m2", "plain"),
    ("fp16", "nvfp4", "swizzled"),
]


@pytest.mark.parametrize(
    ("a", "w", "layout", "grouping"), [(*c, g) for c in CASES for g in "mnk"] + [(*c, "m") for c in MORE_CASES]
)
def test_empty_and_uneven_groups_in_each_family(device, a, w, layout, grouping):
    for config in one_config_per_family(device, a, w, layout=layout, grouping=grouping, groups=4):
        with forced(config):
            check(device, a, w, grouping, layout)


@pytest.mark.parametrize("grouping", "mnk")
@pytest.mark.parametrize(("a", "w", "layout"), CASES + MORE_CASES)
def test_the_cpu_path(a, w, layout, grouping):
    check(torch.device("cpu"), a, w, grouping, layout)


@pytest.mark.parametrize(("a", "w", "grouping"), [("mxfp4", "mxfp4", "m"), ("mxfp8", "mxfp8", "k")])
def test_each_target(every_device, a, w, grouping):
    check(every_device, a, w, grouping, "swizzled")


@pytest.mark.parametrize(("a", "layout"), [("bf16", "plain"), ("mxfp4", "swizzled")])
def test_ninety_scale_columns(device, a, layout):
    check(device, a, "mxfp4", "m", layout, [1, 1, 700, 1500] if HAS_GPU else [1, 1, 9], k=2880)


@pytest.mark.parametrize(("k", "copied"), [(208, False), (212, True)])
def test_busy_experts_whose_rows_are_not_aligned(hopper, k, copied):
    with expecting("wgmma") as launches:
        check(hopper, "bf16", "nvfp4", "m", ends=[170, 170, 450], k=k)
    assert ("align_rows" in [launch.kernel.name for launch in launches]) == copied


@pytest.mark.parametrize("w", ["mxfp4", "nvfp4", "int4_g128", "mxfp6_e2m3", "mxfp8"])
def test_gemv_reads_the_last_slice_of_short_rows(hopper, w):
    """K ends within a group of scales, and within a lane's part or where one starts."""
    config = next(c for c in configs(hopper, "bf16", w, 4, 72, 4096, grouping="m", groups=3) if c.family == "gemv")
    for past in (32, 16, 136):
        with running(config):
            check(hopper, "bf16", w, "m", ends=[1, 1, 4], k=config.k + past)


def test_many_groups(device):
    check(device, "bf16", "mxfp4", "m", ends=np.cumsum(np.arange(300 if HAS_GPU else 70) % 3).tolist(), k=32)


@pytest.mark.parametrize("stray", [None, 40, 560])
def test_a_few_rows_among_hundreds_of_groups(device, stray):
    """One offset may be out of order. The last rows belong to no group."""
    ends = np.cumsum(np.bincount([31, 31, 31, 32, 300, 511, 512, 570], minlength=600))
    a, w = integers("bf16", 11, 32), integers("mxfp4", len(ends), 8, 32, seed=1)
    if stray:
        ends[stray] = -(2**31)
    exact = expected(a, w, "m", np.maximum.accumulate(ends))
    guarded = Guarded(exact.shape, torch.float32, device)
    with expecting("gemv"):
        mxgen.grouped_gemm(placed(a, device), placed(w, device), offsets(ends.tolist(), device), out=guarded.out)
    assert_exact(guarded.values(), exact)


@pytest.mark.parametrize("grouping", "mnk")
@pytest.mark.parametrize(("a", "w", "layout"), [CASES[1], CASES[3]])
def test_bad_offsets_stay_inside_the_tensors(every_device, a, w, layout, grouping):
    """The emulator checks every read. The swizzled scales have room only for the true groups."""
    ends = ENDS[grouping]
    qa, qw = operands(a, w, grouping, ends)
    sides = [placed_in_groups(q, every_device, layout, ends, int(grouping == "k")) for q in (qa, qw)]
    wild = ([2**31 - 1] * 5, [-(2**31), -5, 128, 10**6, 0], [128, 0, 128, 0, 128], [1, 2, 3, 37, 159])
    for config in one_config_per_family(every_device, a, w, layout=layout, grouping=grouping, groups=4):
        with forced(config):
            for bad in wild:
                guarded = Guarded(expected(qa, qw, grouping, ends).shape, torch.float32, every_device)
                mxgen.grouped_gemm(*sides, offsets(bad[: len(ends)], every_device), out=guarded.out)
                guarded.values()


def test_offsets_are_clamped(place):
    a, w = operands("bf16", "mxfp4", "m", [0, 0, 0, 37])
    got = mxgen.grouped_gemm(placed(a, place), placed(w, place), offsets([-4, 9, 5, 99], place))
    assert_exact(got, expected(a, w, "m", [0, 9, 9, 40]), torch.bfloat16)


def test_no_groups_and_no_rows(place):
    w = placed(integers("mxfp4", 2, 8, 32), place)
    assert mxgen.grouped_gemm(placed(integers("bf16", 0, 32), place), w, offsets([0, 0], place)).shape == (0, 8)
    out = torch.ones(3, 8, device=place)
    none = placed(integers("mxfp4", 0, 8, 32), place)
    mxgen.grouped_gemm(placed(integers("bf16", 3, 32), place), none, offsets([], place), out=out)
    assert (out == 1).all()


@pytest.mark.parametrize("by_group", [False, True])
def test_swizzled_scales_from_a_cast(place, by_group):
    ends, w = [3, 140, 150], gaussian("mxfp8", 3, 40, 96)
    x, offs = placed(gaussian("bf16", 150, 96), place), offsets(ends, place)
    a = mxgen.quantize(x, "mxfp8", scale_layout="swizzled", offs=offs if by_group else None)
    got = mxgen.grouped_gemm(a, placed(w, place, "swizzled"), offs, out_dtype=torch.float32)
    plain = to_reference(mxgen.quantize(x.cpu(), "mxfp8"))
    for g, (start, end) in enumerate(pairwise([0, *ends])):
        rows = reference.Quantized(plain.data[start:end], plain.scale[start:end], plain.format, 96)
        assert_within_bound(got[start:end], rows, reference.Quantized(w.data[g], w.scale[g], w.format, 96))


def test_a_row_does_not_depend_on_the_size_of_its_group(device):
    x, w = placed(gaussian("bf16", 600, 512), device), placed(gaussian("mxfp4", 2, 72, 512), device)
    options = {"out_dtype": torch.float32, "batch_invariant": True}
    alone = mxgen.grouped_gemm(x[-1:], w, offsets([0, 1], device), **options)
    assert same_bits(alone[0], mxgen.grouped_gemm(x, w, offsets([7, 600], device), **options)[-1])


def row_wise_case(place, layout):
    """The arguments of F.scaled_grouped_mm as torch lays them out, and the exact result."""
    ends = [16, 16, 64, 96]
    a, w = {
        "2d-3d": ((96, 64), (4, 48, 64)),
        "3d-2d": ((4, 32, 64), (96, 64)),
        "3d-3d": ((4, 32, 64), (4, 48, 64)),
        "2d-2d": ((32, 96), (48, 96)),
    }[layout]
    a, w = integers("fp8_row", *a), integers("fp8_row", *w, seed=1)
    qa, qw = placed(a, place), placed(w, place)
    scale_a, scale_b = qa.scale.squeeze(-1), qw.scale.squeeze(-1)
    if layout == "3d-3d":
        exact = reference.matmul(a, w)
    else:
        exact = expected(a, w, {"2d-3d": "m", "3d-2d": "n", "2d-2d": "k"}[layout], ends)
    if layout == "2d-2d":
        steps = 2.0 ** torch.arange(4, device=place)
        scale_a, scale_b = torch.outer(steps, scale_a).flatten(), torch.outer(steps, scale_b).flatten()
        exact *= values(steps)[:, None, None] ** 2
    arguments = (qa.data, qw.data.mT, scale_a, ScalingType.RowWise, scale_b, ScalingType.RowWise)
    return arguments, None if layout == "3d-3d" else offsets(ends, place), exact


LAYOUTS = ["2d-3d", "3d-2d", "3d-3d", "2d-2d"]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_row_wise_in_the_layouts_of_torch(place, layout):
    arguments, offs, exact = row_wise_case(place, layout)
    assert_exact(mxgen.scaled_grouped_mm(*arguments, offs=offs), exact, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_row_wise_equals_torch(device, layout):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("torch runs this recipe on Hopper")
    arguments, offs, _ = row_wise_case(device, layout)
    theirs = torch.nn.functional.scaled_grouped_mm(*arguments, offs=offs)
    ours = mxgen.scaled_grouped_mm(*arguments, offs=offs)
    written = [0, 2, 3] if layout == "2d-2d" else slice(None)  # torch may leave an empty K group unwritten
    assert torch.equal(ours[written], theirs[written])


@pytest.mark.parametrize("grouping", "mk")
@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_block_scales_in_the_layouts_of_torch(place, name, grouping):
    ends = [32, 32, 160, 224]
    a, w = (reference.Quantized(q.data, q.scale, q.format, q.k) for q in operands(name, name, grouping, ends))
    qa, qw = (placed_in_groups(q, place, "swizzled", ends, int(grouping == "k")) for q in (a, w))
    scale_a = torch.nn.functional.pad(qa.scale.view(torch.uint8), (0, 1024), value=0xFF).view(qa.scale.dtype)
    scales, offs = (scale_a.view(-1, 4), qw.scale.view(len(ends), -1)), offsets(ends, place)
    exact, recipe, swizzle, alpha = expected(a, w, grouping, ends), ScalingType.BlockWise1x32, SWIZZLED, None
    levels = scales
    if name == "nvfp4":
        half, alpha = torch.full((4,), 0.5, device=place), 2.0 ** torch.arange(4, device=place)
        levels = [scales[0], half], [scales[1], 2 * alpha]
        recipe, swizzle = [ScalingType.BlockWise1x16, ScalingType.TensorWise], [SWIZZLED, SwizzleType.NO_SWIZZLE]
        factors = values(alpha)[np.searchsorted(ends, np.arange(len(exact)), "right") % 4][:, None]
        exact *= values(alpha)[:, None, None] if grouping == "k" else factors
    covered = slice(None) if grouping == "k" else slice(ends[-1])
    data = [q.data if name == "mxfp8" else q.data.view(torch.float4_e2m1fn_x2) for q in (qa, qw)]
    got = mxgen.scaled_grouped_mm(
        data[0], data[1].mT, levels[0], recipe, levels[1], recipe, swizzle, swizzle, offs=offs
    )
    assert_exact(got[covered], exact[covered], torch.bfloat16)
    if name != "mxfp8":
        guarded = Guarded(exact.shape, torch.bfloat16, place)
        assert mxgen.f4f4bf16_grouped_mm(data[0], data[1].mT, *scales, offs, guarded.out, alpha) is guarded.out
        assert_exact(guarded.values(), exact, torch.bfloat16)
