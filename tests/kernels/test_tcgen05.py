"""The tcgen05 family in the emulator: each instruction kind, way of loading scales, and edge."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mxgen import reference
from mxgen.errors import ArgumentError
from mxgen.formats import FP32, get_format
from mxgen.ops.compat.scaled_mm import scaled_grouped_mm
from mxgen.ops.gemm import gemm, grouped_gemm
from mxgen.ops.qtensor import NUMBERS, QTensor, from_reference
from mxgen.plan.gemm.config import Config
from mxgen.plan.gemm.examples import example_problem
from mxgen.plan.gemm.families.tcgen05 import TCGEN05, kind_for
from mxgen.plan.gemm.select import plan_gemm
from mxgen.plan.program import Buffer, Pointer
from mxgen.targets import TARGETS, Machine
from tests.emulator import emulated
from tests.kernels.test_mma import assert_product, check, operand, tensor
from tests.support.watching import running

B200 = Machine.typical(TARGETS["sm_100"])


@pytest.fixture
def place():
    """One SM, so that one block takes every tile and both rings go round."""
    with emulated("sm_100", sms=1) as place:
        yield place


def config(a, w, n=128, split_k=1):
    return Config("tcgen05", 128, n, kind_for(get_format(a), get_format(w)).tile_k, split_k=split_k)


def problem(a, w, m=4096, k=4096, **options):
    return example_problem(get_format(a), get_format(w), m, 4096, k, **options)


def rows_of(q, start, end):
    return replace(q, data=q.data[start:end], scale=q.scale[start:end])


def matrix_of(q, index):
    return replace(q, data=q.data[index], scale=q.scale[index])


@pytest.mark.parametrize(
    ("a", "w", "layout", "n", "k"),
    [
        ("mxfp8", "mxfp8", "swizzled", 128, 400),
        ("mxfp8_e5m2", "mxfp8", "plain", 256, 389),
        ("mxfp4", "mxfp4", "swizzled", 256, 704),
        ("nvfp4", "nvfp4", "swizzled", 256, 560),
        ("nvfp4", "nvfp4", "plain", 128, 576),
        ("mxfp6_e2m3", "mxfp6_e3m2", "swizzled", 128, 384),
        ("mxfp8", "mxfp4", "swizzled", 256, 320),
        ("mxfp4", "mxfp6_e2m3", "plain", 128, 300),
        ("fp8_row", "e5m2_fp32_tensor", "plain", 256, 400),
        ("fp8_1x128", "fp8_128x128", "plain", 128, 400),
        ("fp8_128x128", "fp8_1x128", "plain", 96, 272),
        ("fp8_1x128", "fp8_row", "plain", 32, 144),
    ],
)
def test_kinds(place, a, w, layout, n, k):
    check(place, config(a, w, n), operand(a, 133, k), operand(w, n + 41, k), layout)


@pytest.mark.parametrize(("name", "n", "k", "nan"), [("mxfp8", 128, 160, 0xFF), ("nvfp4", 256, 352, 0x7F)])
def test_nan_in_scale_padding_changes_nothing(place, name, n, k, nan):
    a, w = operand(name, 5, k), operand(name, 70, k)
    operands = [tensor(q, place, "swizzled") for q in (a, w)]
    for q, stored in zip((a, w), operands, strict=True):
        padding = reference.swizzle_scales(np.ones_like(q.scale)) == 0
        stored.scale.view(torch.uint8).view(-1)[torch.from_numpy(padding.ravel())] = nan
    with running(config(name, name, n)):
        assert_product(gemm(*operands, out_dtype=torch.float32), a, w)


def test_nan_scales_reach_their_own_outputs_only(place):
    a, w = operand("mxfp8", 5, 256), operand("mxfp8", 70, 256)
    a.scale[3, 7] = w.scale[33, 0] = 0xFF
    assert check(place, config("mxfp8", "mxfp8"), a, w, "swizzled").isnan().sum() == 5 + 70 - 1


@pytest.mark.parametrize("offset", [1, 16])
def test_operands_at_any_address(place, offset):
    """The padded TMA types need 32 bytes, so a plan for one address must not serve a worse one."""
    a, w = operand("mxfp8", 1, 256), operand("mxfp4", 40, 256)

    def moved(q, offset):
        stored = tensor(q, place, "swizzled")
        data, scale = (
            torch.cat([torch.zeros(offset, dtype=torch.uint8), part.view(torch.uint8).flatten()])[offset:]
            for part in (stored.data, stored.scale)
        )
        return QTensor(data.view(q.data.shape), scale, stored.format, scale_layout="swizzled")

    with running(config("mxfp8", "mxfp4", 256)):
        for each in (0, offset):
            assert_product(gemm(moved(a, each), moved(w, each), out_dtype=torch.float32), a, w)


@pytest.mark.parametrize(("a", "w", "layout"), [("mxfp8", "mxfp8", "swizzled"), ("fp8_1x128", "fp8_128x128", "plain")])
def test_split_and_empty_k(place, a, w, layout):
    check(place, config(a, w, split_k=3), operand(a, 3, 1040), operand(w, 50, 1040), layout)
    check(place, config(a, w), operand(a, 3, 0), operand(w, 50, 0), layout)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_output_types_and_global_scales(dtype):
    a = replace(operand("nvfp4", 2, 7, 96), global_scale=np.float32([0.5, 0.125]))
    w = replace(operand("nvfp4", 2, 33, 96), global_scale=np.linspace(0.1, 1, 66, dtype=np.float32).reshape(2, 33, 1))
    with emulated("sm_103") as place, running(config("nvfp4", "nvfp4")):
        got = gemm(from_reference(a, place, "swizzled"), from_reference(w, place, "plain"), out_dtype=dtype)
    assert reference.check_matmul(got.float().numpy(), a, w, out=NUMBERS[dtype]) is None


@pytest.mark.parametrize(("name", "layout"), [("mxfp8", "swizzled"), ("mxfp6_e3m2", "plain"), ("fp8_1x128", "plain")])
def test_groups_of_rows(place, name, layout):
    ends, k = [3, 3, 140, 150], 160
    a, w = operand(name, 150, k), operand(name, 4, 40, k)
    groups = [rows_of(a, start, end) for start, end in zip([0, *ends], ends, strict=False)]
    stored, offs = tensor(a, place), torch.tensor(ends, dtype=torch.int32)
    if layout == "swizzled":
        scale = np.concatenate([reference.swizzle_scales(group.scale).ravel() for group in groups])
        stored = QTensor._wrap(stored.data, torch.from_numpy(scale), name, None, "grouped", k)
        stored.offs, stored.offs_axis = offs, 0
    with running(config(name, name)):
        got = grouped_gemm(stored, tensor(w, place, layout), offs, out_dtype=torch.float32)
    for index, part in enumerate(got.tensor_split(ends[:-1])):
        assert_product(part, groups[index], matrix_of(w, index))


@pytest.mark.parametrize("ends", [[500, -7, 90], [1, 2, 200]])
def test_bad_offsets_stay_inside_swizzled_scales(place, ends):
    """The scales hold two tiles of rows, fewer than these offsets may ask for. The emulator checks every access."""
    a, w, offs = operand("mxfp8", 200, 128), operand("mxfp8", 3, 24, 128), torch.tensor(ends, dtype=torch.int32)
    whole = tensor(a, place, "swizzled")
    stored = QTensor._wrap(whole.data, whole.scale, "mxfp8", None, "grouped", 128)
    stored.offs, stored.offs_axis = offs, 0
    with running(config("mxfp8", "mxfp8")):
        got = grouped_gemm(stored, tensor(w, place, "swizzled"), offs, out_dtype=torch.float32)
    first = min(max(ends[0], 0), 200)
    assert_product(got[:first], rows_of(a, 0, first), matrix_of(w, 0))


def test_groups_of_columns(place):
    ends, row_wise = [16, 160], torch.nn.functional.ScalingType.RowWise
    a, w = operand("fp8_row", 2, 9, 144), operand("fp8_row", 160, 144)
    qa, qw = tensor(a, place), tensor(w, place)
    with running(config("fp8_row", "fp8_row")):
        got = scaled_grouped_mm(
            *(qa.data, qw.data.T, qa.scale[..., 0], row_wise, qw.scale[..., 0], row_wise),
            offs=torch.tensor(ends, dtype=torch.int32),
            output_dtype=torch.float32,
        )
    for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        assert_product(got[:, start:end], matrix_of(a, index), rows_of(w, start, end))


@pytest.mark.parametrize(("name", "n", "bits"), [("mxfp8", 128, 0x08A00000), ("nvfp4", 256, 0x08400480)])
def test_instruction_descriptors(name, n, bits):
    assert plan_gemm(problem(name, name), B200, config(name, name, n)).kernels[0].plan.instruction == bits


def test_padded_operands_are_copied_only_when_tma_cannot_read_them():
    def launches(m, k, align):
        call = problem("mxfp8", "mxfp4", m, k)
        w = replace(call.w, data=replace(call.w.data, pointer=Pointer(Buffer("w", call.w.nbytes, align))))
        return [kernel.template for kernel in plan_gemm(replace(call, w=w), B200).kernels]

    assert launches(4096, 4096, 32) == ["gemm/tcgen05/kernel.cu.j2"]
    copied = ["gemm/passes/align.cu.j2", "gemm/tcgen05/kernel.cu.j2"]
    assert launches(4096, 4096, 16) == launches(4096, 2880, 32) == copied
    small = launches(16, 2880, 32)
    assert "gemm/mma/kernel.cu.j2" in small and not set(small) & set(copied)


def test_what_it_does_not_serve():
    assert TCGEN05.serves(problem("mxfp8", "mxfp4", out=FP32), B200)
    for a, w in [("bf16", "mxfp4"), ("nvfp4", "mxfp4"), ("mxfp8", "fp8_row"), ("e4m3_fp32_32", "fp8_row")]:
        assert not TCGEN05.serves(problem(a, w), B200)
    assert not TCGEN05.serves(problem("mxfp8", "mxfp8", grouping="k"), B200)
    with pytest.raises(ArgumentError, match=r"K must be 256.*nearest tiles that fit are \[128, 128, 256\]"):
        plan_gemm(problem("mxfp4", "mxfp4", tile=(128, 128, 128)), B200)
