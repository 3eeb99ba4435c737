"""Integers, zero points, tables, 16-bit scales and groups of 256: their definitions, QTensors, specs and layers."""

import io
import pickle

import numpy as np
import pytest
import torch

import mxgen
from mxgen import reference
from mxgen.errors import ArgumentError, ArgumentTypeError, SpecError
from mxgen.formats import BF16, FP16, FP32, NF4, Format, get_format
from mxgen.ops import chunks, storage
from mxgen.ops.qtensor import to_reference
from mxgen.reference.codes import nearest
from mxgen.spec import load_spec

VALUES = [0.3, -2.5, 0.0, 1.0, -0.1, 0.7, 3.0, -1.0, 0.05, -0.6, 1.7, -1.9, 2.2, -0.33, 0.5, 1e-3]


def table(values=VALUES, **keys):
    return {"dtype": {"table": values}, "scale_format": "bf16", "group_size": 32} | keys


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def nibbles(q):
    return torch.stack([q.data & 15, q.data >> 4], -1).flatten(-2)[..., : q.k].long()


def by_column(per_group, size, k):
    return per_group.float().repeat_interleave(size, -1)[..., :k]


def exact(q):
    return mxgen.dequantize(q, dtype=torch.float32)


def test_codes_stand_for_what_the_formats_say():
    data = torch.arange(256, dtype=torch.uint8).view(2, 128)
    scale, zeros = normal(2, 2), torch.tensor([[0, 15], [3, 8]], dtype=torch.uint8)
    q, shifted = (mxgen.QTensor(data, scale, "int4_g128", zero_point=each) for each in (None, zeros))
    assert (q.format, shifted.format, q.zero_point) == ("int4_g128", "int4_g128_zp", None)
    assert torch.equal(exact(q), (nibbles(q) - 8) * by_column(scale, 128, 256))
    assert torch.equal(exact(shifted), (nibbles(q) - by_column(zeros, 128, 256)) * by_column(scale, 128, 256))

    signed, by_row, zeros = data.view(torch.int8), torch.tensor([[0.5], [3.0]]), torch.tensor([255, 7]).byte()
    assert torch.equal(exact(mxgen.QTensor(signed, by_row, "int8_row")), signed * by_row)
    got = exact(mxgen.QTensor(signed, by_row, "int8_row", zero_point=zeros))
    assert torch.equal(got, (signed + 128.0 - zeros[:, None]) * by_row)
    assert torch.equal(exact(mxgen.QTensor(data, torch.full((2, 4), 128).byte(), "mxint8")), signed / 32)

    assert torch.equal(exact(mxgen.QTensor(data, torch.ones(2, 4), "nf4")), torch.tensor(NF4.values)[nibbles(q)])
    assert torch.equal(
        exact(mxgen.QTensor(data, torch.ones(2, 8).bfloat16(), table())), torch.tensor(VALUES)[nibbles(q)]
    )


def test_nf4_holds_quantiles_of_the_normal_distribution():
    """QLoRA's construction."""
    below, above = (torch.special.ndtri(torch.linspace(0.9677083, 0.5, n + 1)[:-1].double()) for n in (7, 8))
    expected = torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]
    np.testing.assert_allclose(NF4.values, expected, atol=2e-7)


def test_integers_round_to_even_under_their_scale():
    x = torch.tensor([[7, -7, 0.5, 1.5, 2.5, -0.5, -3.5, 6.4]]) / 4
    q = mxgen.quantize(x, "int4_g32")
    assert q.scale.tolist() == [[0.25]] and (nibbles(q) - 8).tolist() == [[7, -7, 0, 2, 2, 0, -4, 6]]
    q = mxgen.quantize(torch.tensor([[-3.999, 3.999, 2.5 / 32, 1.0]]), "mxint8")
    assert q.scale.float().tolist() == [[2]] and q.data.tolist() == [[-127, 127, 2, 32]]
    q = mxgen.quantize(torch.tensor([[-3.0, 12.0, 0.0, 4.5], [1.0, 15.0, 2.0, 3.0]]), "int4_g32_zp")
    assert q.scale.tolist() == [[1], [1]] and q.zero_point.tolist() == [[3], [0]]
    assert nibbles(q).tolist() == [[0, 15, 3, 7], [1, 15, 2, 3]]


def test_a_table_gives_its_nearest_value():
    x = normal(9, 64, dtype=torch.float32)
    q = mxgen.quantize(x, table(scale_format="fp32"))
    distance = (x / by_column(q.scale, 32, 64))[..., None] - torch.tensor(VALUES)
    assert torch.equal(nibbles(q), distance.abs().argmin(-1))


FORMATS = ["int4_g128_zp", "int8_row_zp", "int8_fp16_256", "int4_e4m3_16", "e2m1_bf16_32", "nf4_e8m0_64", table()]


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: get_format(format).label)
def test_cpu_calls_equal_the_reference_in_any_chunks(format, monkeypatch):
    monkeypatch.setattr(chunks, "ELEMENTS", 200)
    x, w = normal(3, 300), normal(2, 5, 300)
    w[0, 0], w[0, 1, 7] = 0, torch.inf
    q, expected = mxgen.quantize(w, format), reference.quantize(w.float().numpy(), format)
    values = reference.dequantize(expected)
    assert np.array_equal(to_reference(q).data, expected.data) and not values[0, 0].any() and np.isnan(values[0, 1, 7])
    np.testing.assert_array_equal(exact(q).numpy(), values.astype(np.float32))
    got = mxgen.grouped_gemm(x, q, torch.tensor([0, 3], dtype=torch.int32), out_dtype=torch.float32)
    np.testing.assert_allclose(got.numpy(), x.double().numpy() @ values[1].T, rtol=1e-6)
    assert mxgen.quantize(w[:, :0], format).shape == (2, 0, 300)


@pytest.mark.parametrize("wide", [BF16, FP16], ids=lambda number: number.name)
@pytest.mark.parametrize("format", ["int4_g32_zp", "nf4"])
def test_the_bound_allows_one_rounding_and_no_other(format, wide):
    a = reference.quantize(np.eye(64), Format(wide))
    w = reference.quantize(normal(50, 64).float().numpy(), format)
    values = reference.dequantize(w).T
    for right in (values, nearest(values, wide)):
        assert reference.check_matmul(nearest(right, FP32), a, w, out=FP32) is None
    assert reference.check_matmul(nearest(values, wide) * (1 + 2.0**-11), a, w, out=FP32)


def test_zero_points_follow_their_qtensor():
    q = mxgen.quantize(normal(2, 6, 96), "int4_g32_zp")
    assert torch.equal(exact(q[1, 2:5, 32:]), exact(q)[1, 2:5, 32:])
    assert torch.equal(exact(pickle.loads(pickle.dumps(q.to("cpu").repack()))), exact(q))
    assert q.to("meta").zero_point.is_meta


def test_zero_points_reach_every_operator():
    x, q = normal(4, 64), mxgen.quantize(normal(2, 64, 64), "int4_g32_zp")
    dense = exact(q)

    def calls(x, q):
        fixed = mxgen.gemm(x, q[0], epilogue="relu", out_dtype=torch.float32)
        return fixed, mxgen.gemm(q[1], x, out_dtype=torch.float32), exact(q)

    expected = (x.float() @ dense[0].T).relu(), dense[1] @ x.float().T, dense
    for got in (calls(x, q), torch.compile(calls, fullgraph=True, backend="eager")(x, q)):
        torch.testing.assert_close(got, expected)
    cast = mxgen.gemm(x, q[0], epilogue="relu", out_format="int8_row")
    torch.testing.assert_close(exact(cast), expected[0], atol=float(cast.scale.max()), rtol=0)
    op = mxgen.load({"a": "bf16", "b": {"format": "int4_g32", "zero_point": True}, "k": 64})
    assert torch.equal(op(x, q[0]), mxgen.gemm(x, q[0]))
    y = mxgen.moe(x, q, q, torch.ones(4, 1, dtype=torch.int32), torch.ones(4, 1), epilogue=None)
    assert torch.equal(y, mxgen.gemm(mxgen.gemm(x, q[1]), q[1]))


def test_a_zero_point_is_never_dropped():
    x, q = normal(4, 64), mxgen.quantize(normal(8, 64), "int4_g32_zp")
    with pytest.raises(ArgumentError, match="zero_point: got None, expected a uint8 for each scale"):
        mxgen.QTensor(q.data, q.scale, q.format)
    with pytest.raises(ArgumentError, match=r"w\.zero_point: got None"):
        torch.ops.mxgen.gemm(
            x, None, None, q.data, q.scale, None, None, None, None, None, "plain", 0, q.format, "plain", 64, None,
            "exact", False, None,
        )  # fmt: skip
    with pytest.raises(ArgumentError, match="expected int4_g32 with plain scales"):
        mxgen.load({"a": "bf16", "b": "int4_g32"})(x, q)
    layer = mxgen.nn.Linear(64, 8, bias=False, weight="int4_g32")
    for state in ({"weight": q}, {"weight_zero_point": q.zero_point}):
        with pytest.raises(ArgumentError, match=r"weight: got (int4_g32_zp|zero points)"):
            layer.load_state_dict(state, strict=False)
    q.format = "int4_g32"
    with pytest.raises(ArgumentError, match=r"w\.zero_point: got a value"):
        mxgen.gemm(x, q)


@pytest.mark.parametrize(
    ("format", "zero_point", "message"),
    [
        ("int4_g32", torch.full((8, 2), 16, dtype=torch.uint8), "got 16, expected values from 0 to 15"),
        ("int4_g32", torch.zeros(2, 8, dtype=torch.uint8), r"got shape \(2, 8\), expected \(8, 2\)"),
        ("int4_g32", torch.zeros(8, 2, dtype=torch.int32), "got torch.int32, expected torch.uint8"),
        ("int4_g32", 8, "got int, expected a torch.Tensor"),
        ("nf4_bf16_32", torch.zeros(8, 2, dtype=torch.uint8), "got one for nf4_bf16_32, expected it only with int4"),
    ],
)
def test_a_bad_zero_point_is_named(format, zero_point, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=f"zero_point: {message}"):
        mxgen.QTensor(torch.zeros(8, 32, dtype=torch.uint8), normal(8, 2), format, zero_point=zero_point)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (VALUES[:15], "got 15 values, expected a list of 16 numbers"),
        ([float("nan"), *VALUES[1:]], "got nan at index 0, expected finite values"),
        ([*VALUES[:15], 1e30], r"got 1e\+30 at index 15, expected finite values"),
        ([*VALUES[:15], -0.0], "got -0.0 at both index 2 and index 15"),
        ([*VALUES[:15], 0.3 + 1e-12], "got .* at both index 0 and index 15"),
        ([*VALUES[:15], "); evil("], "got .*, expected a.* number"),
        ([value / 1e4 for value in VALUES], "got a largest magnitude of"),
    ],
)
def test_a_bad_table_is_named(values, message):
    with pytest.raises(SpecError, match=rf"b\.dtype\.table: {message}"):
        load_spec({"a": "bf16", "b": table(values)})
    with pytest.raises(ArgumentError, match=rf"format: dtype\.table: {message}"):
        mxgen.quantize(normal(2, 32), table(values))


def test_specs_take_the_keys_that_functions_do():
    for keys in (table(), {"dtype": "int4", "scale_format": "fp16", "group_size": 256, "zero_point": True}):
        format = load_spec({"op": "dequantize"} | keys).a.format
        assert format == get_format(keys) == get_format(format.name)
    assert get_format(table(NF4.values, scale_format="fp32", group_size=64)).name == "nf4"
    assert load_spec({"format": "int8_row", "zero_point": True, "a": "bf16"}).b.format_name == "int8_row_zp"
    for keys in ({"format": "mxfp4"}, {"format": "bf16"}, {"format": "int4_e8m0_32"}):
        with pytest.raises(SpecError, match=r"zero_point: got .*, expected false for"):
            load_spec(keys | {"zero_point": True})


def test_what_is_not_served_is_refused_by_name():
    x, q = normal(4, 64), mxgen.quantize(normal(2, 64, 64), "nf4")
    ids, weights = torch.ones(4, 1, dtype=torch.int32), torch.ones(4, 1)
    odd = mxgen.quantize(x[:, :33], "int4_g32_zp")
    refused = {
        "seed": lambda: mxgen.quantize(x, "int4_g32", seed=1),
        "scale_search": lambda: mxgen.quantize(x, "int4_g32_zp", scale_search=True),
        "square_blocks": lambda: mxgen.quantize(x, "int4_bf16_16_zp", square_blocks=True),
        "out_format": lambda: mxgen.gemm(x, x, out_format="int4_g32_zp"),
        "activation": lambda: mxgen.moe(x, q, q, ids, weights, epilogue=None, activation="int4_g32"),
        "a": lambda: mxgen.gemm(odd, odd),
    }
    for name, call in refused.items():
        with pytest.raises(ArgumentError, match=f"^{name}: got"):
            call()


@pytest.mark.parametrize("format", ["int4_g32_zp", "int8_row_zp", table()], ids=lambda format: get_format(format).label)
def test_layers_hold_save_and_load_them(format):
    x, q = normal(3, 64).requires_grad_(), mxgen.quantize(normal(8, 64), format)
    layer, other = mxgen.nn.Linear.from_qtensor(q).half(), mxgen.nn.Linear(64, 8, bias=False, weight=format)
    expected = mxgen.gemm(x.detach(), q)
    assert not torch.equal(other(x.detach()), expected)
    other.load_state_dict(layer.state_dict(), assign=True)
    torch.save(layer, file := io.BytesIO())
    if "table" in q.format:  # as in a new process
        del storage.FORMATS[q.format], storage._NAMES[q.format]
    for each in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), layer, other):
        assert torch.equal(each(x.detach()), expected) and torch.equal(exact(each.weight), exact(q))
    layer(x).backward(expected)
    assert torch.equal(x.grad, expected @ mxgen.dequantize(q))


def test_a_layer_follows_new_zero_points_and_waits_for_missing_ones():
    x, q = normal(3, 64), mxgen.quantize(normal(8, 64), "int4_g32_zp")
    layer = mxgen.nn.Linear.from_qtensor(q)
    layer(x)
    layer.weight_zero_point.data = torch.full_like(q.zero_point, 8)
    assert torch.equal(layer(x), mxgen.gemm(x, mxgen.QTensor(q.data, q.scale, "int4_g32")))
    layer.load_state_dict({key: part for key, part in layer.state_dict().items() if "zero" not in key}, strict=False)
    with pytest.raises(ArgumentError, match="expected weight_zero_point to be loaded too"):
        layer(x)
