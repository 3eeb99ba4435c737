"""Repacked weights: their bytes, the way back, and every place that takes a stored weight."""

import copy
import io
import pickle
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import mxgen
from mxgen import QTensor, reference
from mxgen.codegen import render
from mxgen.compiler import compile_source
from mxgen.formats import get_format, swizzled_size
from mxgen.ops import chunks
from mxgen.ops.gemm import call as matmul_call
from mxgen.ops.gemm.call import forced
from mxgen.ops.qtensor import to_numpy, to_reference
from mxgen.plan.cast.repack import plan_repack
from mxgen.plan.placement import PlacedOperand
from mxgen.plan.program import Buffer, Pointer
from mxgen.targets import TARGETS, Machine
from tests.support.multiplying import (
    HAS_GPU,
    assert_exact,
    integers,
    offsets,
    one_config_per_family,
    placed,
    relaid,
    same_bits,
    stored,
)
from tests.support.watching import watching

CPU = torch.device("cpu")
NANS = {"e8m0": [0xFF], "e4m3": [0x7F, 0xFF]}
each_layout = pytest.mark.parametrize("layout", ["plain", "swizzled"])


@pytest.fixture(params=["reference", "kernels"])
def place(request):
    return CPU if request.param == "reference" else request.getfixturevalue("device")


def sparse(name, *shape):
    """Any scale codes, over blocks of which many are zeros of either sign, and many have one other code."""
    random, q = np.random.default_rng(0), integers(name, *shape)
    codes = np.where(random.random(shape) < 0.7 / q.format.group_k, 0.5, 0.0) * random.choice([-1, 1], shape)
    return replace(stored(name, codes), scale=random.integers(0, 256, q.scale.shape, np.uint8))


def expected_bytes(q):
    """Block by block, from the definition."""
    number, group, rows = q.format.scale, q.format.group_k, q.shape[-2]
    codes = reference.decode(reference.unpack(q.data, q.format.element, q.k), q.format.element)
    tops = np.zeros((*q.shape[:-2], -(-rows // 128) * 128), np.uint8)
    for (*row, column), code in np.ndenumerate(q.scale):
        if codes[(*row, slice(column * group, (column + 1) * group))].any() and code not in NANS[number.name]:
            tops[tuple(row)] = max(tops[tuple(row)], code % 128 if number.signed else code)
    return np.concatenate([reference.swizzle_scales(q.scale), tops], -1)


def assert_same(got, expected):
    assert (got.format, got.shape, got.scale_layout) == (expected.format, expected.shape, expected.scale_layout)
    assert same_bits(got.data.cpu(), expected.data.cpu()) and same_bits(got.scale.cpu(), expected.scale.cpu())


@pytest.mark.parametrize(
    ("name", "layout", "shape"),
    [
        ("nvfp4", "plain", (2, 131, 83)),
        ("nvfp4", "swizzled", (3, 2200)),
        ("mxfp4", "plain", (2, 2, 5, 160)),
        ("mxfp6_e2m3", "swizzled", (2, 130, 70)),
        ("e5m2_e8m0_128", "plain", (128, 512)),
    ],
)
def test_bytes_and_the_way_back(place, name, layout, shape):
    q = sparse(name, *shape)
    w = placed(q, place, layout, pad=3, offset=1)
    r = w.repack()
    assert r.scale_layout == "repacked" and r.data is w.data and r.scale.dtype == w.scale.dtype
    np.testing.assert_array_equal(to_numpy(r.scale), expected_bytes(q), strict=True)
    assert r.scale.untyped_storage().nbytes() == r.scale.numel()
    assert r.repack() is r and w.as_stored() is w
    assert_same(r.as_stored(), w)
    assert (to_reference(r).scale == q.scale).all()


def test_bits_past_the_last_code_are_no_code(place):
    w = placed(stored("mxfp4", np.zeros((2, 33)), 4.0), place)
    w.data[:, -1] = torch.tensor([0x70, 0x01], dtype=torch.uint8)
    assert to_numpy(w.repack().scale)[512:514].tolist() == [0, 129]


def test_swizzled_scales_get_their_padding_and_their_shape_back(place):
    w = placed(integers("nvfp4", 3, 48), place, "swizzled")
    w.scale = torch.arange(512, device=place).to(torch.uint8).view(w.scale.dtype).view(32, 16)
    assert_same(w.repack().to("cpu").to(place).as_stored(), w)


def test_any_strides_give_the_same_bytes(place):
    q = sparse("mxfp4", 2, 3, 5, 96)
    w = placed(q, place)
    for data, scale in [
        (w.data, relaid(w.scale, transposed=True)),
        (relaid(w.data, transposed=True), w.scale),
        tuple(part.view(torch.uint8).transpose(0, 1).contiguous().transpose(0, 1) for part in (w.data, w.scale)),
    ]:
        assert (to_numpy(QTensor(data, scale, "mxfp4").repack().scale) == expected_bytes(q)).all()


def test_the_cpu_works_in_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", 64)
    q = sparse("mxfp6_e3m2", 2, 3, 200)
    assert (to_numpy(placed(q, CPU).repack().scale) == expected_bytes(q)).all()


def test_it_takes_one_launch(device):
    w = placed(integers("mxfp4", 2, 131, 96), device)
    with watching() as launches:
        w.repack()
    assert [launch.kernel.name for launch in launches] == ["repack_mxfp4"]


@each_layout
@pytest.mark.parametrize("shape", [(0, 64), (3, 0), (0, 3, 64)])
def test_empty_weights(place, layout, shape):
    w = mxgen.quantize(torch.zeros(shape), "mxfp4", scale_layout=layout).to(place)
    r = w.repack()
    assert_same(r.as_stored(), w)
    assert mxgen.dequantize(r).shape == shape
    assert not mxgen.gemm(torch.ones((*shape[:-2], 2, shape[-1]), dtype=torch.bfloat16, device=place), r).any()


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(("name", "layout"), [("nvfp4", "plain"), ("mxfp6_e2m3", "swizzled")])
def test_the_kernel_compiles(target, name, layout):
    q = PlacedOperand.dense("q", get_format(name), 128, 128, scale_layout=layout)
    [kernel] = plan_repack(q, Pointer(Buffer("out", 2048)), Machine.typical(TARGETS[target])).kernels
    binary = compile_source(render(kernel), kernel.target.arch)
    assert (binary.spill_bytes, binary.notes) == (0, [])


def test_what_has_no_faster_layout_stays():
    grouped = mxgen.quantize(torch.ones(4, 32), "mxfp8", scale_layout="swizzled", offs=offsets([1, 4], CPU))
    for q in (mxgen.quantize(torch.ones(4, 32), "fp8_row"), mxgen.quantize(torch.ones(32), "mxfp4"), grouped):
        assert q.repack() is q and q.as_stored() is q


def test_the_planner_sees_swizzled_scales_and_tops(device):
    a, w = placed(integers("bf16", 2, 3, 96), device), placed(integers("mxfp4", 2, 131, 96), device).repack()
    with mock.patch.object(matmul_call, "load", wraps=matmul_call.load) as load, forced(None):
        mxgen.gemm(a, w)
    for seen in (
        load.call_args.args[2].w,
        PlacedOperand.dense("w", get_format("mxfp4"), 131, 96, batch=2, scale_layout="repacked"),
    ):
        assert (seen.scale_layout, seen.scale.batch_stride, seen.tops.batch_stride) == ("swizzled", 1280, 1280)
        assert seen.tops.pointer == seen.scale.pointer + 1024


def test_warm_calls_only_launch(device):
    a, w = placed(integers("bf16", 2, 3, 96), device), placed(integers("mxfp4", 2, 131, 96), device).repack()
    first = mxgen.gemm(a, w)
    with mock.patch.object(matmul_call, "arranged", side_effect=AssertionError("checked again")):
        assert same_bits(mxgen.gemm(a, w), first)


@pytest.mark.parametrize(("a", "w"), [("bf16", "nvfp4"), ("mxfp4", "mxfp4")])
def test_every_family_steps_over_the_tops(every_device, a, w):
    """They are only a hint, so here they are NaN's code."""

    def repacked(q):
        if q.scale is None:
            return placed(q, every_device)
        r = placed(q, every_device).repack()
        r.scale.view(torch.uint8)[..., swizzled_size(*q.scale.shape[-2:]) :] = 0xFF
        return r

    qa, qw = integers(a, 2, 3, 512), integers(w, 2, 256, 512, seed=1)
    operands = repacked(qa), repacked(qw)
    for config in one_config_per_family(every_device, a, w, layout="swizzled"):
        with forced(config):
            assert_exact(mxgen.gemm(*operands, out_dtype=torch.float32), reference.matmul(qa, qw))


@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5), (2, 128)])
def test_as_a_stack_that_is_folded(place, shape):
    a, w = integers("mxfp4", *shape, 96), integers("mxfp4", 37, 96, seed=1)
    operands = placed(a, place).repack(), placed(w, place).repack()
    for _ in range(2):
        assert_exact(mxgen.gemm(*operands, out_dtype=torch.float32), reference.matmul(a, w))


@pytest.mark.parametrize(
    ("a", "w", "ends"), [((9,), (2, 40), [4, 9]), ((2, 9), (40,), [16, 40]), ((9,), (40,), [32, 96])]
)
def test_each_grouping(place, a, w, ends):
    operands = placed(integers("mxfp4", *a, 96), place), placed(integers("mxfp4", *w, 96, seed=1), place)
    expected = mxgen.grouped_gemm(*(each.to(CPU) for each in operands), offsets(ends, CPU))
    assert same_bits(mxgen.grouped_gemm(*(each.repack() for each in operands), offsets(ends, place)).cpu(), expected)


def test_moe_and_epilogues():
    x = placed(integers("bf16", 5, 64), CPU)
    ids, weights = torch.tensor([[0, 2]] * 5), torch.ones(5, 2)
    w_in, w_out = (placed(integers("mxfp4", 3, 64, k), CPU, "swizzled") for k in (64, 32))
    assert same_bits(mxgen.moe(x, w_in.repack(), w_out.repack(), ids, weights), mxgen.moe(x, w_in, w_out, ids, weights))
    assert_same(*(mxgen.gemm(x, w, epilogue="swiglu", out_format="mxfp8") for w in (w_in.repack()[1], w_in[1])))


def test_dequantize(place):
    q = integers("nvfp4", 2, 131, 83)
    assert_exact(mxgen.dequantize(placed(q, place).repack(), dtype=torch.float32), reference.dequantize(q))


@each_layout
def test_slices_are_the_repacked_slices(place, layout):
    w, s = placed(sparse("nvfp4", 3, 260, 96), place, layout), slice
    r = w.repack()
    for index in (-1, s(None, None, 2), (0, s(128, 256)), (..., s(32, None)), (s(1, 3), s(3, 9)), (0, s(260, None))):
        assert_same(r[index], w[index].repack())
        assert_same(r[index].as_stored(), w[index])
    assert r[1].scale.data_ptr() == r.scale[1].data_ptr()


@each_layout
def test_what_is_saved_is_the_stored_layout(layout):
    w = placed(integers("nvfp4", 2, 5, 96), CPU, layout)
    r, file = w.repack(), io.BytesIO()
    torch.save(r, file)
    file.seek(0)
    with torch.serialization.safe_globals([QTensor]):
        loaded = torch.load(file, weights_only=True)
    assert_same(loaded, w)
    assert vars(loaded).keys() <= vars(w).keys() and loaded.scale.untyped_storage().nbytes() == w.scale.numel()
    assert b"repacked" not in pickle.dumps(r)
    for twin in (copy.copy(r), copy.deepcopy(r)):
        assert_same(twin, r)
        assert_same(twin.as_stored(), w)
    assert copy.deepcopy(r).data.data_ptr() != r.data.data_ptr()


@each_layout
def test_to_torchao(layout):
    pytest.importorskip("torchao")
    w = placed(integers("mxfp4", 130, 96), CPU, layout)
    assert_same(QTensor.from_torchao(w.repack().to_torchao()), QTensor.from_torchao(w.to_torchao()))


def test_specs_of_either_layout():
    x, w = placed(integers("bf16", 3, 96), CPU), placed(integers("mxfp4", 37, 96), CPU)
    r = w.repack()
    assert same_bits(mxgen.load("weight_mxfp4")(x, r), mxgen.gemm(x, w))
    assert same_bits(mxgen.load("mx_fp4_bf16")(r, r), mxgen.gemm(w, w))
    assert same_bits(mxgen.load("dequantize_mxfp4")(r), mxgen.dequantize(w))


def test_layers_load_it():
    w, layer = placed(integers("mxfp4", 37, 96), CPU), mxgen.nn.Linear(96, 37, bias=False, weight="mxfp4")
    layer.load_state_dict({"weight": w.repack()})
    for each in (layer, mxgen.nn.Linear.from_qtensor(w.repack())):
        assert_same(each.weight.as_stored(), w)


@each_layout
def test_under_torch_compile(device, layout):
    def run(x, w, r):
        both = mxgen.gemm(x, r), mxgen.gemm(x, w.repack()), mxgen.gemm(x, r.as_stored())
        return *both, mxgen.dequantize(r)

    torch._dynamo.reset()
    x, w = placed(integers("bf16", 3, 96), device), placed(integers("mxfp4", 131, 96), device, layout)
    compiled = torch.compile(run, fullgraph=True, backend="inductor" if HAS_GPU else "aot_eager")
    assert all(map(same_bits, compiled(x, w, w.repack()), run(x, w, w.repack())))
    assert w.to("meta").repack().scale.shape == w.repack().scale.shape


def test_wrong_parts_are_refused():
    w = placed(integers("mxfp4", 5, 96), CPU)
    r = w.repack()
    assert_same(QTensor(r.data, r.scale, "mxfp4", scale_layout="repacked").as_stored(), w)
    with pytest.raises(mxgen.ArgumentError, match=r"scale: got shape \(512,\).*repacked scales of shape \(640,\)"):
        QTensor(r.data, r.scale[:512], "mxfp4", scale_layout="repacked")
    with pytest.raises(mxgen.ArgumentError, match="scale_layout: got 'repacked'"):
        mxgen.quantize(torch.ones(5, 96), "mxfp4", scale_layout="repacked")
    r.scale, w.scale = r.scale[:512], w.scale[:4]
    with pytest.raises(mxgen.ArgumentError, match=r"w.scale: got shape \(512,\), expected \(640,\)"):
        mxgen.gemm(torch.ones(1, 96, dtype=torch.bfloat16), r)
    with pytest.raises(mxgen.ArgumentError, match=r"scale: got .* \(4, 3\), expected \(5, 3\)"):
        w.repack()
